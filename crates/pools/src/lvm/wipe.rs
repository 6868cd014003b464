//! Zeroing a deleted thick volume. Its extents become free only when that is done.

use std::time::{Duration, Instant};

use holdfast_host::files;
use holdfast_model::versioned::Versioned;
use serde::{Deserialize, Serialize};

use super::{LvmPool, names};
use crate::records::PoolLock;
use crate::{Result, documents};

/// How much is zeroed again after a power cut.
const STEP_BYTES: u64 = 128 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Progress {
    zeroed_bytes: u64,
}

impl Versioned for Progress {}

impl LvmPool {
    /// Tells whether that freed any space.
    pub(super) fn wipe_for(&self, span: Duration) -> Result<bool> {
        let began = Instant::now();
        let waiting = || -> Result<Vec<String>> {
            Ok(self
                .metadata()?
                .volumes
                .keys()
                .filter(|name| names::is_to_wipe(name))
                .cloned()
                .collect())
        };
        let count = waiting()?.len();
        if count == 0 {
            return Ok(false);
        }
        let mut outcome = Ok(());
        if let Some(_turn) = PoolLock::Wipe.acquire_within(&self.root, span)? {
            // One that fails does not hold up the others.
            for name in waiting()?.iter().take_while(|_| began.elapsed() < span) {
                outcome = outcome.and(self.wipe_one(name, || began.elapsed() < span));
            }
        }
        outcome.and(Ok(waiting()?.len() < count))
    }

    fn wipe_one(&self, name: &str, has_time: impl Fn() -> bool) -> Result<()> {
        let note = self.pending(&format!("{name}.json"));
        let device = self
            .group()
            .and_then(|mut group| group.require_whole().and_then(|()| group.activate(name)))?;
        // Or else somebody could deactivate it, and its number go to a volume that is in use.
        let open = device.keep_open()?;
        let size_bytes = device.size()?;
        // Doubt only costs the time to start again.
        let mut zeroed_bytes = documents::read(&note)
            .ok()
            .flatten()
            .map_or(0, |progress: Progress| progress.zeroed_bytes);
        while zeroed_bytes < size_bytes {
            let length = STEP_BYTES.min(size_bytes.saturating_sub(zeroed_bytes));
            device.zero(zeroed_bytes, length)?;
            zeroed_bytes = zeroed_bytes.saturating_add(length);
            if zeroed_bytes < size_bytes {
                documents::write(&note, &Progress { zeroed_bytes })?;
                if !has_time() {
                    return Ok(());
                }
            }
        }
        drop(open);
        files::remove_file(&note)?;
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
