//! This module creates and extends the thin pool.
//!
//! The pool is always as large as its volumes' claims, so thick volumes cannot take that space. It
//! zeroes each block that it hands out, so a thin volume's space needs no wiping.

use holdfast_host::mapper;

use super::group::{Group, ON_DEMAND};
use super::metadata::GroupMetadata;
use super::names::THIN_POOL;
use super::placement;
use super::thin_device::{Usage, usage};
use crate::{Overcommit, Result};

const MIN_CHUNK_BYTES: u64 = 64 << 10;
const METADATA_BYTES_PER_CHUNK: u64 = 64;
const MIN_METADATA_BYTES: u64 = 16 << 20;
/// This is half of what the kernel can use, which leaves a margin for disks that join later.
const MAX_FIRST_METADATA_BYTES: u64 = 8 << 30;
const MAX_METADATA_BYTES: u64 = 15 << 30;

fn is_over(percent: u64, (used, total): (u64, u64)) -> bool {
    used.saturating_mul(100) > total.saturating_mul(percent)
}

/// These are the thin pool's figures at one moment. They are all zero while there is no thin pool.
#[derive(Clone, Copy, Debug)]
pub(super) struct ThinPool {
    pub size_bytes: u64,
    pub used_bytes: u64,
    /// This is the sum of the thin volumes' sizes.
    promised_bytes: u64,
    usage: Usage,
    overcommit: Overcommit,
}

impl ThinPool {
    pub fn of(metadata: &GroupMetadata, overcommit: Overcommit) -> Result<Self> {
        let size_bytes = metadata.size_of(|name, _| name == THIN_POOL);
        let inactive = Usage { has_stopped: true, ..Usage::default() };
        let usage =
            if size_bytes == 0 { Usage::default() } else { usage(metadata)?.unwrap_or(inactive) };
        let used = u128::from(size_bytes)
            .saturating_mul(usage.data.0.into())
            .checked_div(usage.data.1.into());
        let used_bytes = used.and_then(|bytes| bytes.try_into().ok()).unwrap_or(size_bytes);
        let promised_bytes = metadata.size_of(|_, volume| volume.is_thin);
        Ok(Self { size_bytes, used_bytes, promised_bytes, usage, overcommit })
    }

    /// Returns the size that the pool must have to back `more_bytes` more of volumes.
    pub fn claim(&self, more_bytes: u64) -> u64 {
        let unwritten =
            self.promised_bytes.saturating_add(more_bytes).saturating_sub(self.used_bytes);
        self.used_bytes.saturating_add(self.overcommit.backing(unwritten))
    }

    pub fn is_running_out(&self) -> bool {
        let may_fill = self.promised_bytes > self.size_bytes && is_over(90, self.usage.data);
        may_fill || is_over(85, self.usage.metadata) || self.usage.has_stopped
    }

    /// Returns whether the pool has stopped for a reason that more space would not fix.
    pub fn has_failed(&self) -> bool {
        self.usage.has_stopped && !self.usage.is_full
    }

    /// Returns the size to extend the pool to ahead of its writers, if they are nearing its end.
    fn early_size(&self) -> Option<u64> {
        let wanted =
            self.claim(0).max(self.used_bytes.saturating_mul(3) / 2).min(self.promised_bytes);
        (is_over(70, self.usage.data) && wanted > self.size_bytes).then_some(wanted)
    }

    fn needs_metadata(&self, metadata: &GroupMetadata) -> bool {
        is_over(70, self.usage.metadata) && metadata.thin_metadata_bytes < MAX_METADATA_BYTES
    }

    pub fn needs_extending(&self, metadata: &GroupMetadata) -> bool {
        (metadata.spendable_bytes() > 0 && self.early_size().is_some())
            || (metadata.free_bytes() > 0 && self.needs_metadata(metadata))
    }

    /// Extends the pool from the group's free space, including the reserve, which is meant for
    /// this.
    pub fn extend_early(&self, group: &mut Group) -> Result<()> {
        if self.needs_metadata(&group.metadata) {
            let now = group.metadata.thin_metadata_bytes;
            let more =
                now.min(MAX_METADATA_BYTES.saturating_sub(now)).min(group.metadata.free_bytes());
            let (more, pool) = (format!("+{more}b"), group.path_of(THIN_POOL));
            group.change("lvextend", &["--poolmetadatasize", &more, &pool])?;
        }
        let Some(wanted) = self.early_size() else { return Ok(()) };
        extend(group, wanted.min(self.size_bytes.saturating_add(group.metadata.spendable_bytes())))
    }
}

/// Returns the chunk size and the metadata size that would serve if the whole group became thin.
fn geometry(metadata: &GroupMetadata) -> (u64, u64) {
    let max_chunks = MAX_FIRST_METADATA_BYTES / METADATA_BYTES_PER_CHUNK;
    let chunk_bytes =
        metadata.total_bytes().div_ceil(max_chunks).next_power_of_two().max(MIN_CHUNK_BYTES);
    let needed =
        metadata.total_bytes().div_ceil(chunk_bytes).saturating_mul(METADATA_BYTES_PER_CHUNK);
    (chunk_bytes, metadata.bytes(metadata.extents(needed.max(MIN_METADATA_BYTES))))
}

/// Returns the space that the first thin volume needs for the thin pool's metadata.
pub(super) fn creation_cost(metadata: &GroupMetadata) -> u64 {
    if metadata.volumes.contains_key(THIN_POOL) { 0 } else { geometry(metadata).1 }
}

/// Creates or extends the thin pool to at least this size. The group must have the space.
pub(super) fn extend(group: &mut Group, size_bytes: u64) -> Result<()> {
    let metadata = group.metadata.clone();
    let more =
        metadata.extents(size_bytes.saturating_sub(metadata.size_of(|name, _| name == THIN_POOL)));
    if more == 0 {
        return Ok(());
    }
    // The metadata may land on any disk, so each must be able to spare it.
    let metadata_extents = metadata.extents(creation_cost(&metadata));
    let free: Vec<_> =
        metadata.free_extents().iter().map(|free| free.saturating_sub(metadata_extents)).collect();
    let everywhere =
        placement::Placement { disks: (0..free.len()).collect(), stripes: 1, extents: more };
    let placement = placement::widest(&free, more, u64::MAX)
        .filter(|found| found.stripes > 1)
        .unwrap_or(everywhere);
    let pool = group.path_of(THIN_POOL);
    if metadata_extents == 0 {
        let extents = format!("+{}", placement.extents);
        return group.place("lvextend", &[&pool, "--extents", &extents], &placement);
    }
    mapper::load("thin-pool")?;
    let (chunk_bytes, metadata_bytes) = geometry(&metadata);
    let sizes = [
        format!("--extents={}", placement.extents),
        format!("--chunksize={chunk_bytes}b"),
        format!("--poolmetadatasize={metadata_bytes}b"),
    ];
    let mut args = vec![metadata.name.as_str(), "--type=thin-pool", "--name", THIN_POOL];
    args.extend(["--poolmetadataspare=n", "--zero=y", "--discards=passdown"]);
    args.extend(sizes.iter().map(String::as_str).chain(ON_DEMAND));
    group.place("lvcreate", &args, &placement)?;
    group.refresh()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(status: &str, promised_bytes: u64) -> ThinPool {
        let usage = Usage::parse(status);
        ThinPool {
            size_bytes: usage.data.1,
            used_bytes: usage.data.0,
            promised_bytes,
            usage,
            overcommit: Overcommit::new(4).unwrap(),
        }
    }

    #[test]
    fn it_is_extended_early_and_runs_out_only_if_writers_could_fill_it() {
        let (calm, filling) = ("0 1/100 50/100 - rw", "0 1/100 95/100 - rw");
        assert_eq!(
            (pool(calm, 400).early_size(), pool(filling, 400).early_size()),
            (None, Some(172))
        );
        assert!(pool(filling, 400).is_running_out() && !pool(filling, 100).is_running_out());
        for status in [
            "0 90/100 1/100 - rw",
            "0 1/100 1/100 - ro",
            "0 1/100 1/100 - rw a b needs_check",
            "Fail",
        ] {
            assert!(pool(status, 100).is_running_out(), "{status}");
        }
    }
}
