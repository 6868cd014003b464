//! This module converts the engine's types to the fields of responses.

use std::collections::HashMap;

use holdfast_engine::{Listing, Problem, Protection};
use holdfast_model::parameters::Key;
use holdfast_model::{Record, Source, VolumeId};
use uuid::Uuid;

use crate::owner::{FIRST_POOL_KEY, MODE_KEY};
use crate::topology;
use crate::v1::volume_content_source::{SnapshotSource, Type, VolumeSource};
use crate::v1::{Volume, VolumeCondition, VolumeContentSource};

pub(crate) fn next_token(listing: &Listing) -> String {
    let last = listing.volumes.last().filter(|_| listing.has_more);
    last.map(|last| crate::requests::page_token(last.id)).unwrap_or_default()
}

pub fn content_source(source: Source) -> VolumeContentSource {
    let kind = match source {
        Source::Snapshot(id) => Type::Snapshot(SnapshotSource { snapshot_id: id.to_string() }),
        Source::Volume(id) => Type::Volume(VolumeSource { volume_id: id.to_string() }),
    };
    VolumeContentSource { r#type: Some(kind) }
}

pub(crate) fn signed(bytes: u64) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}

/// Returns the volume context. The orchestrator stores it for the volume's life, so it holds only
/// values that never change.
pub(crate) fn context(record: &Record) -> HashMap<String, String> {
    let mode = record.parameters.text(Key::FailoverMode).unwrap_or_default();
    HashMap::from([
        (MODE_KEY.to_owned(), mode),
        (FIRST_POOL_KEY.to_owned(), record.id.first_pool().to_string()),
    ])
}

/// A volume whose record cannot be read has an unknown size, which the specification writes as 0.
pub(crate) fn volume(id: VolumeId, pool: Uuid, record: Option<&Record>) -> Volume {
    Volume {
        capacity_bytes: record.map_or(0, |record| signed(record.usable_bytes())),
        volume_id: id.to_string(),
        volume_context: record.map(context).unwrap_or_default(),
        content_source: record.and_then(|record| record.source).map(content_source),
        accessible_topology: vec![topology::of_pool(pool)],
    }
}

pub fn created_volume(record: &Record) -> Volume {
    volume(record.id, record.id.first_pool(), Some(record))
}

pub(crate) fn condition(problems: &[Problem], protection: Option<&Protection>) -> VolumeCondition {
    let healthy =
        protection.map_or("healthy".to_owned(), |it| format!("healthy; its standby is {it}"));
    let messages: Vec<_> = problems.iter().map(Problem::to_string).collect();
    VolumeCondition {
        abnormal: !problems.is_empty(),
        message: if problems.is_empty() { healthy } else { messages.join(". ") },
    }
}
