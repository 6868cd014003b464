//! This module joins the nodes' snapshots with their VolumeSnapshots.

use std::collections::HashMap;

use holdfast_control::report::SnapshotRow;
use holdfast_csi::DRIVER_NAME;
use holdfast_model::VolumeId;
use k8s_openapi::api::core::v1::PersistentVolume;

use super::Overview;
use crate::api;
use crate::error::Result;
use crate::facts::Volume;
use crate::snapshot_api::VolumeSnapshotContent;

impl Overview {
    /// Lists the snapshots. A namespace limits the list to those of its VolumeSnapshots.
    pub async fn snapshots(
        &self,
        namespace: Option<&str>,
        node: Option<&str>,
    ) -> Result<Vec<SnapshotRow>> {
        let named = |content: VolumeSnapshotContent| {
            let handle = content.status.snapshot_handle.or(content.spec.source.snapshot_handle)?;
            let is_backup = VolumeId::parse(&handle).is_some_and(VolumeId::is_backup);
            (content.spec.driver == DRIVER_NAME && !is_backup)
                .then_some((handle, content.spec.volume_snapshot_ref))
        };
        let mut objects: HashMap<_, _> = match api::list_all(&self.0, named).await {
            // A cluster need not have the CRDs.
            Err(error) if error.has_status(404) => HashMap::new(),
            listed => listed?.into_iter().collect(),
        };
        let claim = |object: PersistentVolume| {
            Volume::of(&object).and_then(|volume| Some((volume.handle, volume.claim?)))
        };
        let claims: HashMap<_, _> = api::list_all(&self.0, claim).await?.into_iter().collect();
        let mut rows: Vec<_> =
            self.report_of(node).await?.iter().flat_map(SnapshotRow::all_of).collect();
        for row in &mut rows {
            let object = objects.remove(&row.id).unwrap_or_default();
            (row.namespace, row.name) = (object.namespace, object.name);
            row.source_claim = row.source.as_ref().and_then(|source| claims.get(source)).cloned();
        }
        let problem = "no node that can be reached has this snapshot; see `kubectl holdfast pools`";
        for (id, object) in objects.into_iter().filter(|_| node.is_none()) {
            let (namespace, name, problems) = (object.namespace, object.name, vec![problem.into()]);
            rows.push(SnapshotRow { id, namespace, name, problems, ..SnapshotRow::default() });
        }
        rows.retain(|row| namespace.is_none() || row.namespace.as_deref() == namespace);
        rows.sort_by_key(|row| (row.namespace.clone(), row.name.clone()));
        Ok(rows)
    }
}
