//! This module reads sizes as the API server writes them.

use std::collections::BTreeMap;

use holdfast_model::text::{BadValue, size};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// Fewer thousandths of a byte than this are a misspelling of megabytes.
const MIN_THOUSANDTHS: u128 = 1_000_000_000;

pub fn bytes(Quantity(text): &Quantity) -> Result<u64, BadValue> {
    // The API server rewrites 1.2Gi, which is no whole number of bytes, as 1288490188800m.
    let thousandths = text.strip_suffix('m').and_then(|digits| digits.parse::<u128>().ok());
    match thousandths.filter(|count| *count >= MIN_THOUSANDTHS) {
        Some(count) => size::parse(&count.div_ceil(1000).to_string()),
        None => size::parse(text),
    }
}

/// Returns any resource's amount in thousandths of its unit, which is how processors are counted.
pub fn thousandths(Quantity(text): &Quantity) -> Option<u128> {
    match text.strip_suffix('m') {
        Some(digits) => digits.parse().ok(),
        None => u128::from(size::parse(text).ok()?).checked_mul(1000),
    }
}

/// Returns the `storage` entry of a list of resources, in bytes.
pub fn storage(resources: Option<&BTreeMap<String, Quantity>>) -> Option<u64> {
    bytes(resources?.get("storage")?).ok()
}

pub fn requested(claim: &PersistentVolumeClaim) -> Result<u64, BadValue> {
    let resources = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref());
    let request = resources.and_then(|resources| resources.requests.as_ref()?.get("storage"));
    bytes(request.unwrap_or(&Quantity::default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_is_rounded_up_and_a_misspelling_is_refused() {
        let read = |text: &str| bytes(&Quantity(text.into()));
        assert_eq!(read("1288490188800m"), Ok(1_288_490_189));
        assert_eq!(read("1536Mi"), Ok(3 << 29));
        assert_eq!(read("1500k"), Ok(1_500_000));
        assert_eq!(read("1e9"), Ok(1_000_000_000));
        assert!(read("100m").unwrap_err().to_string().contains("100M"));
        assert_eq!(read(&size::exact(1_288_490_189)), Ok(1_288_490_189));
    }

    #[test]
    fn fuzzed_quantities_are_refused_or_read_back_the_same() {
        holdfast_test_support::fuzz_text(&["10Gi", "1288490188800m", "1e9"], |text| {
            let read = |text: String| bytes(&Quantity(text));
            read(text.into())
                .inspect(|count| assert_eq!(read(size::exact(*count)).unwrap(), *count))
                .is_ok()
        });
    }
}
