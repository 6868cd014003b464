//! This module implements the snapshot calls of the Controller service.

use holdfast_engine::{Caller, Error};
use holdfast_model::text::excerpt;
use holdfast_model::{BackupKind, NameKey, Record, Source, VolumeId};

use crate::codes::{Failure, Result};
use crate::responses::{self, signed};
use crate::v1::*;
use crate::{Plugin, backups, page_size, requests};

pub(crate) fn snapshot(record: &Record) -> Snapshot {
    let group = record.group.as_ref();
    Snapshot {
        size_bytes: signed(record.usable_bytes()),
        snapshot_id: record.id.to_string(),
        source_volume_id: record.source.map(|source| source.id().to_string()).unwrap_or_default(),
        creation_time: Some(record.created_at.into()),
        ready_to_use: true,
        group_snapshot_id: group.map(|group| group.id.to_string()).unwrap_or_default(),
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
        let repository = backups::repository_in(&request.parameters)?;
        let Some(source) = VolumeId::parse(&request.source_volume_id) else {
            return Err(Error::NotFound(excerpt(&request.source_volume_id)).into());
        };
        if let Some(repository) = repository {
            let backup = self.back_up((repository, name), BackupKind::Single, vec![source])?;
            let snapshot = backups::snapshots(&backup).next().map(|(_, snapshot)| snapshot);
            return Ok(CreateSnapshotResponse { snapshot });
        }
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
        match VolumeId::parse(requests::required("snapshot_id", &request.snapshot_id)?) {
            Some(id) if id.is_backup() => self.delete_backup_snapshot(id)?,
            Some(id) => self.engine.delete_snapshot(id)?,
            None => {}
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
        let id = VolumeId::parse(text).ok_or_else(missing)?;
        if id.is_backup() {
            return Ok(GetSnapshotResponse {
                snapshot: Some(self.backup_snapshot(id)?.ok_or_else(missing)?),
            });
        }
        let status = self.engine.snapshot_status(id)?;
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
        // A backup belongs to no node, so it is listed only when it is asked for by its id.
        if let Some(id) = VolumeId::parse(&request.snapshot_id).filter(|id| id.is_backup()) {
            let found = self.backup_snapshot(id)?;
            let found = found.filter(|one| {
                matches(&request.source_volume_id, VolumeId::parse(&one.source_volume_id))
            });
            let entries = found.map(|one| list_snapshots_response::Entry { snapshot: Some(one) });
            return Ok(ListSnapshotsResponse {
                entries: entries.into_iter().collect(),
                ..Default::default()
            });
        }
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
