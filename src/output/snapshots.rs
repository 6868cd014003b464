//! What `snapshot` prints. Programs rely on the JSON: fields may be added, never changed or removed.

use holdfast_engine::{Progress, VolumeStatus};
use holdfast_model::VolumeId;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::tables::{bytes, health, with_problems};
use super::{Output, json};
use crate::Result;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Snapshot {
    id: String,
    name: Option<String>,
    /// The id of the volume, which may have gone since.
    source: Option<String>,
    pool: String,
    state: &'static str,
    #[serde(rename = "type")]
    kind: Option<&'static str>,
    size_bytes: Option<u64>,
    created_at: Option<String>,
    healthy: bool,
    problems: Vec<String>,
}

impl From<&VolumeStatus> for Snapshot {
    fn from(status: &VolumeStatus) -> Self {
        let json::Volume {
            id,
            name,
            source,
            pool,
            state,
            kind,
            size_bytes,
            created_at,
            healthy,
            problems,
            ..
        } = status.into();
        Self { id, name, source, pool, state, kind, size_bytes, created_at, healthy, problems }
    }
}

impl Output {
    pub fn snapshot(self, snapshot: &VolumeStatus, message: &str) -> Result<()> {
        self.either(&Snapshot::from(snapshot), |_| message.to_owned())
    }

    pub fn snapshots(
        self,
        all: &[VolumeStatus],
        name_of: impl Fn(VolumeId) -> Option<String>,
    ) -> Result<()> {
        let mut all: Vec<_> = all.iter().map(Snapshot::from).collect();
        all.sort_by_cached_key(|one| (one.created_at.clone(), one.name.clone()));
        let rows = all.iter().map(|one| {
            let name = one.name.clone().unwrap_or_default();
            let source = one.source.as_deref().and_then(VolumeId::parse).and_then(&name_of);
            let row = [
                name.clone(),
                source.unwrap_or_default(),
                one.pool.clone(),
                bytes(one.size_bytes),
                one.created_at.clone().unwrap_or_default(),
                one.state.to_owned(),
                health(one.healthy),
            ];
            (name, row, &one.problems)
        });
        self.either(&all, |_| {
            with_problems(["NAME", "VOLUME", "POOL", "SIZE", "TAKEN", "STATE", "HEALTH"], rows)
        })
    }
}

/// Shows a bar on a terminal, from the first report on.
pub fn with_progress<T>(work: impl FnOnce(Progress) -> T) -> T {
    let style =
        ProgressStyle::with_template("Copying {wide_bar} {bytes} of {total_bytes}, {eta} left");
    let bar =
        ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let done = work(&|copied_bytes, total_bytes| {
        bar.update(|state| {
            state.set_len(total_bytes);
            state.set_pos(copied_bytes);
        });
    });
    bar.finish_and_clear();
    done
}
