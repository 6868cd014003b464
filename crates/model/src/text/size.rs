//! This module parses and prints sizes. They are Kubernetes quantities, and may also have a `B` or
//! a space.

use super::BadValue;

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 6] = ["k", "M", "G", "T", "P", "E"];
const EXPECTED: &str = "a size such as 10Gi, 500M or 1.5G";

/// Returns the size in bytes. A fraction of a byte rounds up, as in Kubernetes.
pub fn parse(text: &str) -> Result<u64, BadValue> {
    let trimmed = text.trim();
    if trimmed.len() > 40 {
        return Err(BadValue::new(text, EXPECTED));
    }
    let (number, unit) = split(trimmed);
    let Some(((digits, divisor), factor)) = decimal(number).zip(factor(unit)) else {
        return Err(BadValue::new(text, EXPECTED).suggesting(likely(number, unit)));
    };
    digits
        .checked_mul(factor)
        .and_then(|scaled| i64::try_from(scaled.div_ceil(divisor)).ok())
        .map(i64::cast_unsigned)
        .ok_or_else(|| BadValue::new(text, "a size below 8Ei"))
}

fn split(text: &str) -> (&str, &str) {
    let text = text.strip_prefix('+').unwrap_or(text);
    let in_number = |letter: char| letter.is_ascii_digit() || ".,".contains(letter);
    let (number, unit) =
        text.split_at(text.find(|letter| !in_number(letter)).unwrap_or(text.len()));
    (number, unit.trim_start())
}

/// Returns the digits, and the power of ten to divide them by.
fn decimal(number: &str) -> Option<(u128, u128)> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}").parse().ok()?;
    Some((digits, 10u128.checked_pow(fraction.len().try_into().ok()?)?))
}

fn factor(unit: &str) -> Option<u128> {
    if let Some(exponent) = unit.strip_prefix(['e', 'E']).and_then(|rest| rest.parse().ok()) {
        return Some(10u128.saturating_pow(exponent));
    }
    let prefix = if unit == "KB" { "k" } else { unit.strip_suffix('B').unwrap_or(unit) };
    let power = |names: [&str; 6], base: u128| {
        names.iter().zip(1..).find(|(name, _)| **name == prefix).map(|(_, power)| base.pow(power))
    };
    if prefix.is_empty() { Some(1) } else { power(BINARY, 1024).or_else(|| power(DECIMAL, 1000)) }
}

fn likely(number: &str, unit: &str) -> Option<String> {
    let groups_thousands = number.split(',').skip(1).all(|group| group.len() == 3);
    let number = number.replace(',', if groups_thousands { "" } else { "." });
    decimal(&number)?;
    if factor(unit).is_some() {
        return Some(format!("{number}{unit}"));
    }
    let initial = unit.get(..1)?.to_ascii_uppercase();
    let binary = BINARY.iter().find(|name| name.starts_with(&initial))?;
    Some(format!("{number}{binary}"))
}

/// Returns a warning for a size so small that its writer has surely left the unit out.
pub fn lacks_unit(what: &str, bytes: u64) -> Option<String> {
    (1..64 << 10).contains(&bytes).then(|| {
        format!("{what} is {bytes} bytes, since a bare number counts bytes; add a unit, as in {bytes}Mi or {bytes}Gi")
    })
}

fn binary_units() -> impl Iterator<Item = (&'static str, u64)> {
    BINARY.into_iter().zip([1 << 10, 1 << 20, 1 << 30, 1 << 40, 1 << 50, 1 << 60]).rev()
}

/// Returns a spelling that [`parse`] turns back into the same number.
pub fn exact(bytes: u64) -> String {
    binary_units()
        .filter(|(_, unit)| bytes > 0 && bytes.is_multiple_of(*unit))
        .find_map(|(name, unit)| Some(format!("{}{name}", bytes.checked_div(unit)?)))
        .unwrap_or_else(|| bytes.to_string())
}

/// Returns the size rounded down to a tenth of its unit, so that a size shown as free really fits.
pub fn rough(bytes: u64) -> String {
    let shown = binary_units().find(|(_, unit)| bytes >= *unit).and_then(|(name, unit)| {
        let tenths = u128::from(bytes).checked_mul(10)?.checked_div(unit.into())?;
        Some(match (tenths / 10, tenths % 10) {
            (whole, 0) => format!("{whole}{name}"),
            (whole, tenth) => format!("{whole}.{tenth}{name}"),
        })
    });
    shown.unwrap_or_else(|| bytes.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes_mean_what_they_mean_in_kubernetes() {
        for (text, bytes) in [
            ("10Gi", 10 << 30),
            ("10GiB", 10 << 30),
            (" 10 GB ", 10_000_000_000),
            ("1.5G", 1_500_000_000),
            ("1e9", 1_000_000_000),
            ("1E3", 1000),
            ("1E", 1_000_000_000_000_000_000),
            (".5Ki", 512),
            ("1.0001k", 1001),
            ("4KB", 4000),
            ("512B", 512),
            ("+7", 7),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn what_could_be_misread_is_refused_with_the_likely_spelling() {
        for (text, likely) in [
            ("10m", Some("10Mi")),
            ("1,5Gi", Some("1.5Gi")),
            ("1,024Mi", Some("1024Mi")),
            ("10gb", Some("10Gi")),
            ("10Gb", Some("10Gi")),
            ("10K", Some("10Ki")),
            ("-1Gi", None),
            ("", None),
            ("Gi", None),
            ("1.2.3", None),
            ("8Ei", None),
            ("1e400", None),
        ] {
            assert_eq!(parse(text).unwrap_err().likely.as_deref(), likely, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn shown_sizes_can_be_typed_back(count in 0u64..1 << 20, shift in 0u32..43) {
            let bytes = count << shift;
            prop_assert_eq!(parse(&exact(bytes)), Ok(bytes));
            prop_assert!(parse(&rough(bytes)).unwrap() <= bytes);
        }

        #[test]
        fn a_suggestion_is_never_itself_misspelt(text in "[0-9.,]{0,6} ?[kKmMgGiIbBé]{0,3}") {
            if let Err(BadValue { likely: Some(likely), .. }) = parse(&text) {
                prop_assert!(parse(&likely).is_ok(), "{likely}");
            }
        }
    }

    #[test]
    fn fuzzed_sizes_are_refused_or_read_back_the_same() {
        holdfast_test_support::fuzz_text(&["10Gi", "1.5G", "1e9", "10 GB", "512"], |text| {
            parse(text).inspect(|bytes| assert_eq!(parse(&exact(*bytes)).unwrap(), *bytes)).is_ok()
        });
    }
}
