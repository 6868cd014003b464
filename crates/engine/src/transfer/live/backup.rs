//! This module sets a source up for a backup.

use std::ops::Range;

use holdfast_host::tracking::{Reader, Watch};

use super::LiveSource;
use super::witness::Witness;
use crate::store::Volume;
use crate::{Error, Result};

impl LiveSource {
    /// Returns the source, with the base of its tracked changes if they can be trusted.
    pub fn for_backup(volume: &Volume) -> Result<(Self, Option<(u64, u64)>)> {
        let device = volume.open_stack()?.base.number;
        let last_resort = volume.last_resort()?;
        let pinned = Watch::find_pinned(device, Reader::Backup).ok().flatten();
        let resumed = pinned.map(|watch| Witness::resume(volume, watch)).transpose()?;
        let witness = match resumed {
            Some(witness) if witness.doubt()?.is_none() => witness,
            _ => {
                // Without a bpffs, tracking lasts as long as this backup.
                let watch =
                    Watch::start_pinned(device, Reader::Backup).or_else(|_| Watch::start(device));
                match Witness::begin_with(volume, device, watch) {
                    Err(Error::CannotCopyInUse(why)) if last_resort.is_some() => {
                        Witness::hashed(device, &why)
                    }
                    witness => witness?,
                }
            }
        };
        // An earlier attempt may have read blocks that never reached a backup.
        let base = witness.watch().inspect(|watch| watch.retake_cleared()).and_then(Watch::base);
        let mut source = Self::with(volume, witness)?;
        (source.is_for_backup, source.last_resort) = (true, last_resort);
        Ok((source, base))
    }

    /// The receiver lacks nothing but the tracked changes and these ranges. The first round sends
    /// all of each mebibyte that has a part of them.
    pub fn send_only_changed_segments(&mut self, also: &[Range<u64>]) -> Result<()> {
        // Taking the changes now shows how long the first round will be.
        if let Witness::Tracked { watch, .. } = &mut self.witness {
            watch.take()?;
            also.iter().for_each(|range| watch.take_range(range.clone()));
            watch.widen_taken();
        }
        self.send_only_changes();
        Ok(())
    }

    pub fn set_base(&self, base: (u64, u64)) {
        self.witness.watch().inspect(|watch| watch.set_base(Some(base)));
    }
}
