//! This module implements the snapshot calls of the Controller service.

use std::collections::HashMap;

use holdfast_engine::{Caller, Error};
use holdfast_model::parameters::workload;
use holdfast_model::text::excerpt;
use holdfast_model::{NameKey, Record, Source, VolumeId};

use crate::codes::{Failure, Result};
use crate::responses::{self, signed};
use crate::v1::*;
use crate::{Plugin, page_size, requests};

pub(crate) fn snapshot(record: &Record) -> Snapshot {
    let group = record.group.as_ref();
    Snapshot {
        size_bytes: signed(record.size_bytes),
        snapshot_id: record.id.to_string(),
        source_volume_id: record.source.map(|source| source.id().to_string()).unwrap_or_default(),
        creation_time: Some(record.created_at.into()),
        ready_to_use: true,
        group_snapshot_id: group.map(|group| group.id.to_string()).unwrap_or_default(),
    }
}

/// Accepts only the keys by which an orchestrator describes the request.
pub(crate) fn refuse_parameters(parameters: &HashMap<String, String>) -> Result<()> {
    let is_unknown = |key: &&String| !key.trim().to_lowercase().starts_with(workload::PREFIX);
    match parameters.keys().find(is_unknown).map(|key| excerpt(key)) {
        Some(key) => {
            Err(Failure::invalid(format!("a snapshot takes no parameters; remove {key:?}")))
        }
        None => Ok(()),
    }
}

impl Plugin {
    pub(crate) fn create_snapshot(
        &self,
        request: &CreateSnapshotRequest,
        _: Caller,
    ) -> Result<CreateSnapshotResponse> {
        let name = requests::required("name", &request.name)?;
        requests::required("source_volume_id", &request.source_volume_id)?;
        refuse_parameters(&request.parameters)?;
        let Some(source) = VolumeId::parse(&request.source_volume_id) else {
            return Err(Error::NotFound(excerpt(&request.source_volume_id)).into());
        };
        let take = || self.engine.snapshot(source, name, &|_, _| {});
        let id = self.late_failures.report_or(NameKey::of_snapshot(name), take)?.record().id;
        // The record is read back from the pool, so that a retry returns exactly the same time.
        Ok(CreateSnapshotResponse {
            snapshot: self.engine.snapshot_status(id)?.record.as_ref().map(snapshot),
        })
    }

    pub(crate) fn delete_snapshot(
        &self,
        request: &DeleteSnapshotRequest,
        _: Caller,
    ) -> Result<DeleteSnapshotResponse> {
        if let Some(id) = VolumeId::parse(requests::required("snapshot_id", &request.snapshot_id)?)
        {
            self.engine.delete_snapshot(id)?;
        }
        Ok(DeleteSnapshotResponse {})
    }

    pub(crate) fn get_snapshot(
        &self,
        request: &GetSnapshotRequest,
        _: Caller,
    ) -> Result<GetSnapshotResponse> {
        let text = requests::required("snapshot_id", &request.snapshot_id)?;
        let missing = || Error::NoSnapshot(excerpt(text));
        let status = self.engine.snapshot_status(VolumeId::parse(text).ok_or_else(missing)?)?;
        let record = status.record.filter(|record| self.engine.is_ready_snapshot(record));
        let record = record.ok_or_else(missing)?;
        Ok(GetSnapshotResponse { snapshot: Some(snapshot(&record)) })
    }

    pub(crate) fn list_snapshots(
        &self,
        request: &ListSnapshotsRequest,
        _: Caller,
    ) -> Result<ListSnapshotsResponse> {
        let limit = page_size(request.max_entries).map_err(Failure::Request)?;
        let after = requests::page_start(&request.starting_token)?;
        let matches = |wanted: &str, id: Option<VolumeId>| {
            wanted.is_empty() || VolumeId::parse(wanted).is_some_and(|wanted| Some(wanted) == id)
        };
        let mut listing = self.engine.list_snapshots(after, limit, |record| {
            matches(&request.snapshot_id, Some(record.id))
                && matches(&request.source_volume_id, record.source.map(Source::id))
                && self.engine.is_ready_snapshot(record)
        })?;
        if let Some(failure) = listing.failures.pop() {
            return Err(failure.into());
        }
        let entries = listing.volumes.iter().map(|status| list_snapshots_response::Entry {
            snapshot: status.record.as_ref().map(snapshot),
        });
        Ok(ListSnapshotsResponse {
            entries: entries.collect(),
            next_token: responses::next_token(&listing),
        })
    }
}
