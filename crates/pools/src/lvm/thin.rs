//! The thin pool, which Holdfast makes and extends.
//!
//! It always holds what its volumes have a claim on, so thick volumes cannot take that away.
//! It zeroes each block that it hands out, so a thin volume's space needs no wiping.

use holdfast_host::mapper::{self, Mapping};

use super::group::{Group, ON_DEMAND};
use super::metadata::GroupMetadata;
use super::names::{self, THIN_POOL};
use super::placing;
use crate::{Overcommit, Result};

const SMALLEST_CHUNK_BYTES: u64 = 64 << 10;
const METADATA_BYTES_A_CHUNK: u64 = 64;
const LEAST_METADATA_BYTES: u64 = 16 << 20;
/// Half of what the kernel can use, to leave room for disks that join.
const MAX_FIRST_METADATA_BYTES: u64 = 8 << 30;
const MAX_METADATA_BYTES: u64 = 15 << 30;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Usage {
    /// The number of the last change that the kernel has finished.
    pub transaction: Option<u64>,
    /// Blocks used, and blocks in all.
    data: (u64, u64),
    metadata: (u64, u64),
    /// It is full, has failed, or needs a check.
    has_stopped: bool,
    is_full: bool,
}

fn is_over(percent: u64, (used, total): (u64, u64)) -> bool {
    used.saturating_mul(100) > total.saturating_mul(percent)
}

impl Usage {
    /// From a line such as `3 210/4096 12/1600 - rw discard_passdown queue_if_no_space - 1024`.
    fn parse(status: &str) -> Self {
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

/// `None` unless it is active.
pub(super) fn usage(metadata: &GroupMetadata) -> Result<Option<Usage>> {
    let plain = names::mapping(&metadata.name, THIN_POOL);
    let layered = format!("{plain}-tpool");
    let found = Mapping::select(|name| name == plain || name == layered)?;
    let Some(pool) = found.iter().max_by_key(|mapping| mapping.name.len()) else { return Ok(None) };
    Ok(pool.status()?.map(|status| Usage::parse(&status)))
}

/// The thin pool's figures at one moment. They are all zero while there is none.
#[derive(Clone, Copy, Debug)]
pub(super) struct ThinPool {
    pub size_bytes: u64,
    pub used_bytes: u64,
    /// The sum of the thin volumes' sizes.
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
        Ok(Self {
            size_bytes,
            used_bytes,
            promised_bytes: metadata.size_of(|_, volume| volume.is_thin),
            usage,
            overcommit,
        })
    }

    /// The size that it must have, with so many more bytes of volumes.
    pub fn claim(&self, more_bytes: u64) -> u64 {
        let unwritten =
            self.promised_bytes.saturating_add(more_bytes).saturating_sub(self.used_bytes);
        self.used_bytes.saturating_add(self.overcommit.backing(unwritten))
    }

    pub fn is_running_out(&self) -> bool {
        let may_fill = self.promised_bytes > self.size_bytes && is_over(90, self.usage.data);
        may_fill || is_over(85, self.usage.metadata) || self.usage.has_stopped
    }

    /// Whether more room would not be enough to make it work.
    pub fn has_failed(&self) -> bool {
        self.usage.has_stopped && !self.usage.is_full
    }

    /// The size to extend it to ahead of its writers, if they are getting near its end.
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

    /// Takes what the group has, its reserve too: that is what the reserve is for.
    pub fn extend_early(&self, group: &mut Group) -> Result<()> {
        if self.needs_metadata(&group.metadata) {
            let now = group.metadata.thin_metadata_bytes;
            let more =
                now.min(MAX_METADATA_BYTES.saturating_sub(now)).min(group.metadata.free_bytes());
            group.change(
                "lvextend",
                &["--poolmetadatasize", &format!("+{more}b"), &group.path_of(THIN_POOL)],
            )?;
        }
        match self.early_size() {
            Some(wanted) => extend(
                group,
                wanted.min(self.size_bytes.saturating_add(group.metadata.spendable_bytes())),
            ),
            None => Ok(()),
        }
    }
}

/// The chunk and the metadata that would serve if the whole group became thin.
fn geometry(metadata: &GroupMetadata) -> (u64, u64) {
    let most_chunks = MAX_FIRST_METADATA_BYTES / METADATA_BYTES_A_CHUNK;
    let chunk_bytes =
        metadata.total_bytes().div_ceil(most_chunks).next_power_of_two().max(SMALLEST_CHUNK_BYTES);
    let needed =
        metadata.total_bytes().div_ceil(chunk_bytes).saturating_mul(METADATA_BYTES_A_CHUNK);
    (chunk_bytes, metadata.bytes(metadata.extents(needed.max(LEAST_METADATA_BYTES))))
}

/// What the first thin volume costs beside its own space.
pub(super) fn founding_cost(metadata: &GroupMetadata) -> u64 {
    if metadata.volumes.contains_key(THIN_POOL) { 0 } else { geometry(metadata).1 }
}

/// Makes the thin pool, or extends it, to at least this size. The group has the room.
pub(super) fn extend(group: &mut Group, size_bytes: u64) -> Result<()> {
    let metadata = group.metadata.clone();
    let more =
        metadata.extents(size_bytes.saturating_sub(metadata.size_of(|name, _| name == THIN_POOL)));
    if more == 0 {
        return Ok(());
    }
    // The metadata may land on any disk, so each must be able to spare it.
    let metadata_extents = metadata.extents(founding_cost(&metadata));
    let free: Vec<_> =
        metadata.free_extents().iter().map(|free| free.saturating_sub(metadata_extents)).collect();
    let everywhere =
        placing::Placement { disks: (0..free.len()).collect(), stripes: 1, extents: more };
    let placement = placing::widest(&free, more, u64::MAX)
        .filter(|found| found.stripes > 1)
        .unwrap_or(everywhere);
    let pool = group.path_of(THIN_POOL);
    if metadata_extents == 0 {
        return group.place(
            "lvextend",
            &[&pool, "--extents", &format!("+{}", placement.extents)],
            &placement,
        );
    }
    mapper::load("thin-pool")?;
    let (chunk_bytes, metadata_bytes) = geometry(&metadata);
    let sizes = [
        format!("--extents={}", placement.extents),
        format!("--chunksize={chunk_bytes}b"),
        format!("--poolmetadatasize={metadata_bytes}b"),
    ];
    let mut words = vec![
        metadata.name.as_str(),
        "--type=thin-pool",
        "--name",
        THIN_POOL,
        "--poolmetadataspare=n",
        "--zero=y",
        "--discards=passdown",
    ];
    words.extend(sizes.iter().map(String::as_str).chain(ON_DEMAND));
    group.place("lvcreate", &words, &placement)?;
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
