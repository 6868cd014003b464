//! This module resolves a claim's `dataSource`. It uses no cache.

use holdfast_csi::DRIVER_NAME;
use holdfast_model::text::size;
use holdfast_model::{Source, VolumeId};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use kube::{Api, Client, ResourceExt};
use uuid::Uuid;

use crate::error::{Error, Result};
use crate::facts::{Volume, claim_uid, named};
use crate::names::{KEEPS_CLAIM, KEEPS_SNAPSHOT};
use crate::owner_record::OwnerRecord;
use crate::snapshot_api::{GROUP, VolumeSnapshot, VolumeSnapshotContent};
use crate::{api, quantity};

/// A claim names a backup by this kind, in the driver's group. No object has the kind.
pub const BACKUP_KIND: &str = "Backup";
const MAY_CHANGE_MODE: &str = "snapshot.storage.kubernetes.io/allow-volume-mode-change";

/// A claim refers to its source by a name in its own namespace.
#[derive(Clone, Debug, PartialEq)]
pub enum SourceRef {
    Claim(String),
    Snapshot(String),
    /// The name is the id of a volume in a backup.
    Backup(VolumeId),
    /// The source is of this kind, which a populator handles.
    Other(String),
}

impl SourceRef {
    pub fn of(spec: &PersistentVolumeClaimSpec) -> Result<Option<Self>, String> {
        let (group, kind, name) = match (&spec.data_source, &spec.data_source_ref) {
            (Some(source), _) => (&source.api_group, &source.kind, &source.name),
            (None, Some(source)) => (&source.api_group, &source.kind, &source.name),
            (None, None) => return Ok(None),
        };
        let is_elsewhere =
            spec.data_source_ref.as_ref().is_some_and(|source| named(&source.namespace).is_some());
        match (kind.as_str(), named(group)) {
            ("PersistentVolumeClaim" | "VolumeSnapshot", _) if is_elsewhere => {
                Err("a source must be in the claim's namespace; remove dataSourceRef.namespace"
                    .to_owned())
            }
            ("PersistentVolumeClaim", None) => Ok(Some(Self::Claim(name.clone()))),
            ("VolumeSnapshot", Some(GROUP)) => Ok(Some(Self::Snapshot(name.clone()))),
            ("VolumeSnapshot", _) => {
                Err(format!("a VolumeSnapshot's apiGroup is {GROUP}; correct dataSource"))
            }
            (BACKUP_KIND, Some(DRIVER_NAME)) => match VolumeId::parse(name) {
                Some(id) if id.is_backup() => Ok(Some(Self::Backup(id))),
                _ => Err("the source's name is not an id that `kubectl holdfast backups` shows; correct it".to_owned()),
            },
            _ => Ok(Some(Self::Other(kind.clone()))),
        }
    }
}

pub enum Resolved {
    Claim(Box<PersistentVolumeClaim>, Box<OwnerRecord>),
    /// The snapshot has this id, and is in this pool.
    Snapshot(Box<VolumeSnapshot>, VolumeId, Uuid),
    /// Nobody has checked yet whose backup this is.
    Backup(VolumeId),
}

impl Resolved {
    pub fn source(&self) -> Source {
        match self {
            Self::Claim(_, record) => Source::Volume(record.id),
            Self::Snapshot(_, id, _) | Self::Backup(id) => Source::Snapshot(*id),
        }
    }

    /// A backup is in no pool.
    pub fn pool(&self) -> Option<Uuid> {
        match self {
            Self::Claim(_, record) => Some(record.ownership.pool),
            Self::Snapshot(_, id, pool) => (!id.is_backup()).then_some(*pool),
            Self::Backup(_) => None,
        }
    }
}

/// Resolves the source, or returns `None` if the claim has none of a kind that Holdfast handles.
pub async fn find(
    client: &Client,
    namespace: &str,
    spec: &PersistentVolumeClaimSpec,
) -> Result<Option<Resolved>> {
    Ok(match SourceRef::of(spec).map_err(Error::BadSource)? {
        Some(SourceRef::Claim(name)) => Some(find_claim(client, namespace, &name, spec).await?),
        Some(SourceRef::Snapshot(name)) => {
            Some(find_snapshot(client, namespace, &name, spec).await?)
        }
        Some(SourceRef::Backup(id)) => Some(Resolved::Backup(id)),
        Some(SourceRef::Other(_)) | None => None,
    })
}

fn is_deleting(object: &impl ResourceExt, finalizer: &str) -> bool {
    object.meta().deletion_timestamp.is_some() && !api::has_finalizer(object, finalizer)
}

fn mode(spec: &PersistentVolumeClaimSpec) -> &str {
    spec.volume_mode.as_deref().unwrap_or("Filesystem")
}

fn too_small(source_bytes: u64) -> String {
    format!("has {}; ask for at least that", size::exact(source_bytes))
}

fn requested(spec: &PersistentVolumeClaimSpec) -> u64 {
    quantity::storage(spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()))
        .unwrap_or(0)
}

async fn find_claim(
    client: &Client,
    namespace: &str,
    name: &str,
    wanted: &PersistentVolumeClaimSpec,
) -> Result<Resolved> {
    let bad_source = |why: &str| Error::BadSource(format!("the source claim {name} {why}"));
    let claim =
        Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace).get_opt(name).await?;
    let claim = claim
        .filter(|claim| !is_deleting(claim, KEEPS_CLAIM))
        .ok_or_else(|| bad_source("does not exist, or is being deleted"))?;
    let spec = claim.spec.clone().unwrap_or_default();
    let volume = named(&spec.volume_name).ok_or_else(|| bad_source("is not bound yet"))?;
    let volume = api::find(client, volume).await?.filter(|pv| claim_uid(pv) == claim.uid());
    let record = volume.as_ref().and_then(Volume::of).and_then(|volume| volume.record);
    let record = record.ok_or_else(|| bad_source("is not bound to a volume of Holdfast's"))?;
    if mode(&spec) != mode(wanted) {
        return Err(bad_source(&format!("has the volumeMode {}; ask for the same", mode(&spec))));
    }
    if requested(wanted) < requested(&spec) {
        return Err(bad_source(&too_small(requested(&spec))));
    }
    Ok(Resolved::Claim(claim.into(), record.into()))
}

async fn find_snapshot(
    client: &Client,
    namespace: &str,
    name: &str,
    wanted: &PersistentVolumeClaimSpec,
) -> Result<Resolved> {
    let bad_source = |why: &str| Error::BadSource(format!("the snapshot {name} {why}"));
    let snapshot =
        Api::<VolumeSnapshot>::namespaced(client.clone(), namespace).get_opt(name).await?;
    let snapshot = snapshot
        .filter(|snapshot| !is_deleting(snapshot, KEEPS_SNAPSHOT))
        .ok_or_else(|| bad_source("does not exist, or is being deleted"))?;
    let bound = named(&snapshot.status.bound_volume_snapshot_content_name)
        .filter(|_| snapshot.status.ready_to_use);
    let bound = bound.ok_or_else(|| bad_source("is not ready yet"))?;
    let is_its_own = |VolumeSnapshotContent { spec, .. }: &VolumeSnapshotContent| {
        spec.volume_snapshot_ref.uid == snapshot.uid() && spec.driver == DRIVER_NAME
    };
    let not_ours = || bad_source("is not bound to a snapshot of Holdfast's");
    let content = api::find(client, bound).await?.filter(is_its_own).ok_or_else(not_ours)?;
    let handle = content.status.snapshot_handle.as_deref();
    let id = handle.and_then(VolumeId::parse).ok_or_else(not_ours)?;
    let may_change = content.annotations().get(MAY_CHANGE_MODE).is_some_and(|word| word == "true");
    if let Some(own) = named(&content.spec.source_volume_mode)
        && own != mode(wanted)
        && !may_change
    {
        return Err(bad_source(&format!(
            "is of a volume with the volumeMode {own}; ask for the same"
        )));
    }
    if requested(wanted) < content.status.restore_size {
        return Err(bad_source(&too_small(content.status.restore_size)));
    }
    Ok(Resolved::Snapshot(snapshot.into(), id, crate::moves::snapshot::pool_of(&content, id)))
}
