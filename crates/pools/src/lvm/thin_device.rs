//! This module reads and removes the thin pool's devices through device-mapper. It runs no LVM.

use holdfast_host::mapper::Mapping;

use super::metadata::GroupMetadata;
use super::names::{self, THIN_POOL};
use crate::{Result, devices};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Usage {
    /// This is the number of the last change that the kernel has finished.
    pub transaction: Option<u64>,
    /// The data and the metadata are each counted in used blocks and total blocks.
    pub data: (u64, u64),
    pub metadata: (u64, u64),
    /// The pool is full, has failed, or needs a check.
    pub has_stopped: bool,
    pub is_full: bool,
}

impl Usage {
    /// Parses a line such as `3 210/4096 12/1600 - rw discard_passdown queue_if_no_space - 1024`.
    pub fn parse(status: &str) -> Self {
        let words: Vec<_> = status.split_whitespace().collect();
        let share = |index: usize| {
            let (used, total) = words.get(index)?.split_once('/')?;
            used.parse().ok().zip(total.parse().ok())
        };
        let has_stopped = words.get(4) != Some(&"rw") || words.contains(&"needs_check");
        Self {
            transaction: words.first().and_then(|word| word.parse().ok()),
            metadata: share(1).unwrap_or_default(),
            data: share(2).unwrap_or_default(),
            has_stopped,
            is_full: words.get(4) == Some(&"out_of_data_space"),
        }
    }
}

/// Returns the thin pool's usage, or `None` if it is not active.
pub(super) fn usage(metadata: &GroupMetadata) -> Result<Option<Usage>> {
    let plain = names::mapping(&metadata.name, THIN_POOL);
    let layered = format!("{plain}-tpool");
    let found = Mapping::select(|name| name == plain || name == layered)?;
    let Some(pool) = found.iter().max_by_key(|mapping| mapping.name.len()) else { return Ok(None) };
    Ok(pool.status()?.map(|status| Usage::parse(&status)))
}

/// Removes the thin pool's devices, from the top down. It fails if one is in use.
pub(super) fn remove_mappings(metadata: &GroupMetadata) -> Result<()> {
    let pool = names::mapping(&metadata.name, THIN_POOL);
    let remove = |layer| devices::remove_named_mapping(&format!("{pool}{layer}"));
    ["", "-tpool", "_tmeta", "_tdata"].into_iter().try_for_each(remove)
}

/// LVM activates the parts of a thin pool before it checks the metadata. If it is killed then, it
/// refuses every later activation for as long as those parts are there.
pub(super) fn clear_interrupted_activation(metadata: &GroupMetadata) -> Result<()> {
    if usage(metadata)?.is_none() { remove_mappings(metadata) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_statuses_are_healthy_only_if_they_say_so() {
        let sample = "3 210/4096 12/1600 - rw discard_passdown queue_if_no_space - 1024";
        holdfast_test_support::fuzz_text(&[sample], |status| {
            let Usage { has_stopped, is_full, .. } = Usage::parse(status);
            assert!(has_stopped || (status.contains("rw") && !is_full));
            !has_stopped
        });
    }
}
