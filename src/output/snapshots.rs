//! This module prints the output of `snapshot`. Programs rely on the JSON, so fields may be added,
//! but never changed or removed.

use holdfast_engine::{GroupSnapshot, Progress, VolumeStatus};
use holdfast_model::VolumeId;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::tables::{bytes, health, text, with_problems};
use super::{Output, json, quoted, time};
use crate::Result;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Snapshot {
    id: String,
    name: Option<String>,
    /// This is the id of the source volume, which may have been deleted since.
    source: Option<String>,
    pool: String,
    state: &'static str,
    #[serde(rename = "type")]
    kind: Option<&'static str>,
    size_bytes: Option<u64>,
    created_at: Option<String>,
    healthy: bool,
    problems: Vec<String>,
    /// These are the name and the id of the group snapshot that this is a member of.
    group: Option<String>,
    group_id: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    id: String,
    name: String,
    created_at: String,
    snapshots: Vec<Snapshot>,
}

impl From<&VolumeStatus> for Snapshot {
    fn from(status: &VolumeStatus) -> Self {
        let volume = json::Volume::from(status);
        let group = status.record.as_ref().and_then(|record| record.group.as_ref());
        Self {
            id: volume.id,
            name: volume.name,
            source: volume.source,
            pool: volume.pool,
            state: volume.state,
            kind: volume.kind,
            size_bytes: volume.size_bytes,
            created_at: volume.created_at,
            healthy: volume.healthy,
            problems: volume.problems,
            group: group.map(|group| group.name.clone()),
            group_id: group.map(|group| group.id.to_string()),
        }
    }
}

impl Output {
    pub fn snapshot(self, snapshot: &VolumeStatus, message: &str) -> Result<()> {
        self.render(&Snapshot::from(snapshot), |_| message.to_owned())
    }

    pub fn group(self, taken: &GroupSnapshot, members: &[VolumeStatus]) -> Result<()> {
        let mut snapshots: Vec<_> = members.iter().map(Snapshot::from).collect();
        snapshots.sort_by(|one, other| one.name.cmp(&other.name));
        let (id, name) = (taken.group.id.to_string(), taken.group.name.clone());
        self.render(&Group { id, name, created_at: time(taken.taken_at), snapshots }, |group| {
            let names: Vec<_> =
                group.snapshots.iter().map(|one| quoted(&text(&one.name))).collect();
            format!(
                "{} is a group snapshot of one instant: {}.",
                quoted(&group.name),
                names.join(", ")
            )
        })
    }

    pub fn snapshots(
        self,
        all: &[VolumeStatus],
        name_of: impl Fn(VolumeId) -> Option<String>,
    ) -> Result<()> {
        let mut all: Vec<_> = all.iter().map(Snapshot::from).collect();
        all.sort_by_cached_key(|one| (one.created_at.clone(), one.name.clone()));
        let rows = all.iter().map(|one| {
            let name = text(&one.name);
            let source = one.source.as_deref().and_then(VolumeId::parse).and_then(&name_of);
            let row = [
                name.clone(),
                source.unwrap_or_default(),
                one.pool.clone(),
                bytes(one.size_bytes),
                text(&one.created_at),
                one.state.to_owned(),
                health(one.healthy),
                text(&one.group),
            ];
            (name, row, &one.problems)
        });
        self.render(&all, |_| {
            let header = ["NAME", "VOLUME", "POOL", "SIZE", "TAKEN", "STATE", "HEALTH", "GROUP"];
            with_problems(header, rows)
        })
    }
}

/// Runs `work`, and shows a progress bar on a terminal once it reports progress.
pub fn with_progress<T>(work: impl FnOnce(Progress) -> T) -> T {
    let style = progress_style("Copying {wide_bar} {bytes} of {total_bytes}, {eta} left");
    let bar = ProgressBar::no_length().with_style(style);
    let done = work(&|copied_bytes, total_bytes| {
        bar.update(|state| {
            state.set_len(total_bytes);
            state.set_pos(copied_bytes);
        });
    });
    bar.finish_and_clear();
    done
}

pub fn progress_style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}
