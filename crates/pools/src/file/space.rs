//! This module accounts for the space of the filesystem under a file pool.
//!
//! Thick volumes take their space at once, so the filesystem's own count covers them. Thin volumes
//! have a claim on space that they have not written yet, and reflinks on what they share. Pools
//! that share a filesystem honour each other's claims.

use std::path::Path;

use holdfast_host::files::{self, Persistence, Usage};
use holdfast_host::{Lock, image};
use holdfast_model::{Provisioning, VolumeId, VolumeLayout};

use super::{FilePool, THIN_DIRECTORY, image_ids, image_path, sharing};
use crate::identity::{self, IDENTITY_FILE};
use crate::records::PoolLock;
use crate::{Capacity, Location, PoolError, PoolSpec, Result, Space, Storage, Unsuitable};

/// This file holds an upper bound on the sum of the thin volumes' sizes. While even that leaves
/// enough space, a new volume is admitted without a scan. A missing bound is computed again.
const THIN_BOUND_FILE: &str = "thin-bound";

pub(super) struct Budget<'a> {
    own: &'a PoolSpec,
    directory: &'a Path,
    /// These are all pools on this filesystem, this one included, in the order of their UUIDs.
    sharers: Vec<(&'a PoolSpec, &'a Path)>,
}

#[derive(Default)]
struct ThinVolumes {
    size_bytes: u64,
    unwritten_bytes: u64,
}

impl<'a> Budget<'a> {
    pub fn of(own: &'a PoolSpec, home: &'a Path, all: &'a [PoolSpec]) -> Result<Self> {
        let filesystem = files::filesystem_of(home)?;
        let mut sharers = Vec::new();
        for spec in all {
            let Location::Directory(directory) = &spec.location else { continue };
            // A pool on a failing disk must not stop those on other disks.
            if spec == own || files::filesystem_of(directory).is_ok_and(|at| at == filesystem) {
                match identity::read(directory) {
                    Err(error) if spec == own => return Err(error),
                    Ok(Some(uuid)) => sharers.push((uuid, (spec, directory.as_path()))),
                    Ok(None) | Err(_) => {}
                }
            }
        }
        sharers.sort_by_key(|(uuid, _)| *uuid);
        sharers.dedup_by_key(|(uuid, _)| *uuid);
        let sharers = sharers.into_iter().map(|(_, sharer)| sharer).collect();
        Ok(Self { own, directory: home, sharers })
    }

    pub fn capacity(&self) -> Result<Capacity> {
        // Claims are read first, so a write in between is counted twice, not missed.
        let claimed = self
            .claimed(|directory| Ok(thin_volumes(directory)?.unwritten_bytes), sharing::claimed)?;
        let usage = files::usage(self.directory)?;
        let unclaimed = self.unclaimed(&usage, claimed).unwrap_or(0);
        Ok(Capacity {
            total_bytes: usage.total_bytes,
            free_bytes: usage.available_bytes,
            reserve_bytes: self.own.reserve.of(usage.total_bytes),
            available_thick_bytes: unclaimed,
            available_thin_bytes: self.own.overcommit.thin_capacity(unclaimed),
            wiping_bytes: 0,
            problems: Vec::new(),
        })
    }

    /// Admits `bytes` more of a volume. The returned locks keep other allocations out, and the
    /// caller holds them until it has made its own.
    pub fn admit(&self, bytes: u64, provisioning: Provisioning) -> Result<Vec<Lock>> {
        let locks = self.sharers.iter().map(|(_, directory)| PoolLock::Space.acquire(directory));
        // A pool that is mounted read-only admits nothing, so its lock is not needed.
        let locks = locks
            .filter(|lock| !matches!(lock, Err(PoolError::Host(error)) if error.is_read_only()));
        let locks = locks.collect::<Result<_>>()?;
        let directory = self.directory;
        let cost = match provisioning {
            Provisioning::Thick => bytes,
            Provisioning::Thin => self.own.overcommit.backing(bytes),
        };
        let usage = files::usage(directory)?;
        let claimed = self.claimed(thin_bound, sharing::claimed_at_most)?;
        let surely_fits =
            self.unclaimed(&usage, claimed).is_some_and(|unclaimed| unclaimed >= cost);
        if !surely_fits {
            self.check(bytes, provisioning)?;
        }
        if provisioning == Provisioning::Thin {
            let so_far = if surely_fits {
                thin_bound(directory)?
            } else {
                thin_volumes(directory)?.size_bytes
            };
            let bound = format!("{}\n", so_far.saturating_add(bytes));
            files::replace(
                &directory.join(THIN_BOUND_FILE),
                bound.as_bytes(),
                Persistence::PowerCut,
            )?;
        }
        Ok(locks)
    }

    pub fn check(&self, needed_bytes: u64, provisioning: Provisioning) -> Result<()> {
        let available_bytes = self.capacity()?.available(provisioning);
        if needed_bytes > available_bytes {
            let pool = self.own.name.clone();
            return Err(PoolError::NoSpace { pool, needed_bytes, available_bytes, provisioning });
        }
        Ok(())
    }

    fn claimed(
        &self,
        unwritten: impl Fn(&Path) -> Result<u64>,
        shared: fn(&Path) -> Result<u64>,
    ) -> Result<u64> {
        self.sharers.iter().try_fold(0, |sum: u64, (spec, directory)| {
            Ok(sum
                .saturating_add(spec.overcommit.backing(unwritten(directory)?))
                .saturating_add(shared(directory)?))
        })
    }

    fn unclaimed(&self, usage: &Usage, claimed: u64) -> Option<u64> {
        let reserve = self.own.reserve.of(usage.total_bytes);
        usage.available_bytes.checked_sub(reserve)?.checked_sub(claimed)
    }
}

fn thin_bound(directory: &Path) -> Result<u64> {
    let stored = files::read(&directory.join(THIN_BOUND_FILE), 4096)?;
    match stored.and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok()) {
        Some(bound) => Ok(bound),
        None => Ok(thin_volumes(directory)?.size_bytes),
    }
}

fn thin_volumes(directory: &Path) -> Result<ThinVolumes> {
    let mut sums = ThinVolumes::default();
    for id in image_ids(&directory.join(THIN_DIRECTORY), None)? {
        if let Some(found) = image::inspect(&image_path(directory, id, Provisioning::Thin))? {
            let unwritten = found.length.saturating_sub(found.allocated);
            sums.size_bytes = sums.size_bytes.saturating_add(found.length);
            sums.unwritten_bytes = sums.unwritten_bytes.saturating_add(unwritten);
        }
    }
    Ok(sums)
}

impl Space for FilePool {
    fn capacity(&self) -> Result<Capacity> {
        self.space()?.capacity()
    }

    fn capacity_for(&self, layout: VolumeLayout) -> Result<(u64, u64)> {
        let bytes = self.capacity()?.available(layout.provisioning).saturating_sub(RECORD_BYTES);
        Ok((bytes, bytes))
    }

    fn is_running_out(&self) -> Result<bool> {
        let usage = files::usage(&self.directory)?;
        // The threshold is half the reserve, since a healthy pool that is exactly full is at its
        // reserve.
        Ok(usage.available_bytes <= self.spec.reserve.of(usage.total_bytes) / 2)
    }

    fn size_limit(&self) -> Result<u64> {
        Ok(image::length_limit(&self.directory)?.unwrap_or(u64::MAX))
    }

    fn size_steps(&self, layout: VolumeLayout) -> Result<(u64, u64)> {
        if layout.names_stripes() { Err(Unsuitable::OnlyForLvm.into()) } else { Ok((1, 1)) }
    }

    fn sector_bytes(&self, has_filesystem: bool, of_source: Option<u32>) -> Result<u32> {
        // With smaller sectors, the first snapshot would switch direct I/O off for good.
        let own = if has_filesystem && image::sharing_coarsens_direct_io(&self.directory)? {
            4096
        } else {
            image::sector_bytes(&self.directory.join(IDENTITY_FILE))?
        };
        // A raw volume's user may need the smaller sectors. Holdfast's filesystems take either.
        Ok(of_source.map_or(own, |source| if has_filesystem { source.max(own) } else { source }))
    }

    fn lacks_room_to_overwrite(&self, id: VolumeId, storage: &Storage) -> Result<bool> {
        self.may_fail_to_unshare(id, storage)
    }
}

/// A create writes its record first, and the largest volume on offer must still fit after that.
const RECORD_BYTES: u64 = 128 << 10;
