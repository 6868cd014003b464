//! This module chooses a volume's size from the range that a caller accepts. Sizes are rounded only
//! here.

use holdfast_model::parameters::Parameters;
use holdfast_model::{Access, SizeRange};
use holdfast_pools::Pool;

use crate::store::Volume;
use crate::{Engine, Error, Result};

const STEP: u64 = 1 << 20;
const DEFAULT_BYTES: u64 = 1 << 30;
const MAX_BYTES: u64 = 1 << 50;

pub(crate) fn smallest(access: Access) -> u64 {
    access.filesystem().map_or(STEP, |filesystem| filesystem.smallest_bytes())
}

pub(crate) fn round_down(bytes: u64) -> u64 {
    bytes.saturating_sub(bytes % STEP)
}

fn round_up(bytes: u64, access: Access) -> u64 {
    bytes.max(smallest(access)).checked_next_multiple_of(STEP).unwrap_or(u64::MAX)
}

pub(crate) fn largest(pool_limit: u64) -> u64 {
    round_down(pool_limit.min(MAX_BYTES))
}

impl Engine {
    /// Returns the range of sizes that `bytes` may round to in a volume with these parameters.
    pub fn sizes_about(
        &self,
        pool: &str,
        bytes: u64,
        access: Access,
        parameters: &Parameters,
    ) -> Result<SizeRange> {
        let pool = self.pool_named(&self.pools.open(), pool)?;
        let (_, widest_step) = pool.size_steps(parameters.layout())?;
        let limit = round_up(bytes, access).saturating_add(widest_step.saturating_sub(1));
        Ok(SizeRange { required: Some(bytes), limit: Some(limit) })
    }
}

impl Volume {
    /// Returns the most storage that leaves the volume's usable size in `range`.
    pub fn storage_limit(&self, range: SizeRange) -> u64 {
        range.limit_bytes().saturating_add(self.record.parameters.header_bytes())
    }
}

/// Returns the smallest storage that the pool can allocate for a usable size in `range`. The pool
/// may go further, up to the limit, to use more stripes.
pub(crate) fn choose_in(
    range: SizeRange,
    pool: &dyn Pool,
    access: Access,
    parameters: &Parameters,
) -> Result<u64> {
    let ((step, _), header_bytes) =
        (pool.size_steps(parameters.layout())?, parameters.header_bytes());
    let rounded = choose(range, access, pool.size_limit()?.saturating_sub(header_bytes))?;
    let stored_bytes =
        rounded.saturating_add(header_bytes).checked_next_multiple_of(step).unwrap_or(u64::MAX);
    let size_bytes = stored_bytes.saturating_sub(header_bytes);
    if size_bytes > range.limit_bytes() {
        return Err(Error::OverLimit { size_bytes, limit_bytes: range.limit_bytes() });
    }
    Ok(stored_bytes)
}

fn choose(range: SizeRange, access: Access, pool_limit: u64) -> Result<u64> {
    let limit_bytes = range.limit_bytes();
    let wanted = range.required.unwrap_or(DEFAULT_BYTES.min(round_down(limit_bytes)));
    let (size_bytes, max_bytes) = (round_up(wanted, access), largest(pool_limit));
    if size_bytes > max_bytes {
        return Err(Error::TooLarge { max_bytes });
    }
    if size_bytes > limit_bytes {
        return Err(Error::OverLimit { size_bytes, limit_bytes });
    }
    Ok(size_bytes)
}

#[cfg(test)]
mod tests {
    use holdfast_model::{Filesystem, SizeRange};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_size_rounds_up_to_a_mebibyte_and_to_what_the_filesystem_needs() {
        let choose =
            |required, limit, access| choose(SizeRange { required, limit }, access, u64::MAX);
        let xfs = Access::Filesystem(Filesystem::Xfs);
        assert_eq!(choose(None, None, xfs).unwrap(), 1 << 30);
        assert_eq!(choose(Some(1), None, xfs).unwrap(), 300 << 20);
        assert_eq!(choose(Some(STEP + 1), None, Access::Block).unwrap(), 2 << 20);
        assert_eq!(choose(None, Some(5 * STEP + 1), Access::Block).unwrap(), 5 << 20);
        assert!(matches!(choose(Some(1), Some(STEP), xfs), Err(Error::OverLimit { .. })));
        assert!(matches!(choose(Some(u64::MAX), None, xfs), Err(Error::TooLarge { .. })));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_chosen_size_is_within_the_range(
            required in prop::option::of(0u64..1 << 32),
            limit in prop::option::of(0u64..1 << 32),
        ) {
            let range = SizeRange { required, limit };
            if let Ok(bytes) = choose(range, Access::Block, u64::MAX) {
                prop_assert!(range.contains(bytes) && bytes.is_multiple_of(STEP) && bytes > 0);
            }
        }
    }
}
