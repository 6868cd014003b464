//! This module zeroes deleted thick volumes. Their extents become free only when that is done.

use std::time::{Duration, Instant};

use holdfast_host::files;
use holdfast_model::versioned::Versioned;
use serde::{Deserialize, Serialize};

use super::{LvmPool, names};
use crate::records::PoolLock;
use crate::{Result, documents};

/// Progress is stored after each step, so at most this much is zeroed again after a power cut.
const STEP_BYTES: u64 = 128 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Progress {
    zeroed_bytes: u64,
}

impl Versioned for Progress {}

impl LvmPool {
    /// Wipes for about `span`, and returns whether that freed any space.
    pub(super) fn wipe_for(&self, span: Duration) -> Result<bool> {
        let began = Instant::now();
        let waiting = || -> Result<Vec<String>> {
            let metadata = self.metadata()?;
            Ok(metadata.volumes.keys().filter(|name| names::is_to_wipe(name)).cloned().collect())
        };
        let count = waiting()?.len();
        if count == 0 {
            return Ok(false);
        }
        let mut outcome = Ok(());
        if let Some(_lock) = PoolLock::Wipe.acquire_within(&self.root, span)? {
            // A volume that fails does not hold up the others.
            for name in waiting()?.iter().take_while(|_| began.elapsed() < span) {
                outcome = outcome.and(self.wipe_one(name, || began.elapsed() < span));
            }
        }
        outcome.and(Ok(waiting()?.len() < count))
    }

    fn wipe_one(&self, name: &str, has_time: impl Fn() -> bool) -> Result<()> {
        let progress_file = self.pending(&format!("{name}.json"));
        let mut group = self.group()?;
        group.metadata.require_all_disks()?;
        let device = group.activate(name)?;
        drop(group);
        // If it were not kept open, it could be deactivated and its number go to a volume in use.
        let open = device.keep_open()?;
        let size_bytes = device.size()?;
        // Unreadable progress only costs the time to start again.
        let progress: Option<Progress> = documents::read(&progress_file).unwrap_or(None);
        let mut zeroed_bytes = progress.map_or(0, |progress| progress.zeroed_bytes);
        while zeroed_bytes < size_bytes {
            let length = STEP_BYTES.min(size_bytes.saturating_sub(zeroed_bytes));
            device.zero(zeroed_bytes, length)?;
            zeroed_bytes = zeroed_bytes.saturating_add(length);
            if zeroed_bytes < size_bytes {
                documents::write(&progress_file, &Progress { zeroed_bytes })?;
                if !has_time() {
                    return Ok(());
                }
            }
        }
        drop(open);
        files::remove_file(&progress_file)?;
        self.group()?.remove(name)?;
        tracing::info!(pool = self.spec.name, size_bytes, "wiped the space of a deleted volume");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use holdfast_model::versioned;

    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let progress: Progress =
            versioned::decode(include_bytes!("../../golden/format-1/wipe.json")).unwrap();
        assert_eq!(progress.zeroed_bytes, 128 << 20);
    }
}
