//! From the engine's types to the fields of responses.

use std::collections::HashMap;

use holdfast_engine::parameters::Key;
use holdfast_engine::{Problem, Record, VolumeId};
use uuid::Uuid;

use crate::owner::{FIRST_POOL_KEY, MODE_KEY};
use crate::topology;
use crate::v1::{Volume, VolumeCondition};

pub(crate) const TOKEN_PREFIX: &str = "after-";

/// Asks for the volumes that come after this one, on any node.
pub fn page_token(last: impl std::fmt::Display) -> String {
    format!("{TOKEN_PREFIX}{last}")
}

pub(crate) fn signed(bytes: u64) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}

/// The orchestrator stores this for the volume's life, so it holds only what never changes.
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
        capacity_bytes: record.map_or(0, |record| signed(record.size_bytes)),
        volume_id: id.to_string(),
        volume_context: record.map(context).unwrap_or_default(),
        content_source: None,
        accessible_topology: vec![topology::of_pool(pool)],
    }
}

pub fn created_volume(record: &Record) -> Volume {
    volume(record.id, record.id.first_pool(), Some(record))
}

pub(crate) fn condition(problems: &[Problem]) -> VolumeCondition {
    let messages: Vec<_> = problems.iter().map(Problem::to_string).collect();
    VolumeCondition {
        abnormal: !problems.is_empty(),
        message: if problems.is_empty() { "healthy".to_owned() } else { messages.join(". ") },
    }
}
