//! The command line inspects the cluster through this module, which joins the peer link as a
//! controller would.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use holdfast_control::AgentRegistry;
use holdfast_control::migration::OwnerEntry;
use holdfast_control::report::{self, BackupRow, NodeFinding, PoolRow, VolumeRow};
use holdfast_model::VolumeId;
use holdfast_model::text::time::{from_unix_millis, rfc3339};
use holdfast_peer::link::{Authority, Identity, Peer};
use holdfast_peer::proto::Finding;

use crate::api::{Group, Job, Nomad, Volume};
use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::link::read_authority;
use crate::moves::{Move, Progress};
use crate::owner_store::OWNER_RECORDS;
use crate::promotion::Promotable;

/// A move may take this long, and reconnect at any time.
const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(24);

pub struct Overview(Cluster);

impl Overview {
    /// Connects to the agents. `namespace` is that of Holdfast's jobs.
    pub async fn connect(namespace: String) -> Result<Self> {
        let (nomad, identity) = (Nomad::for_cli(namespace)?, Identity::default());
        let (certificate, key) = read_authority(&nomad).await?;
        let authority = Authority::open(&certificate, &key, CERTIFICATE_LIFETIME)?;
        identity.replace(authority.credentials(Peer::Controller, &[])?);
        let cluster = Cluster::new(nomad, AgentRegistry::new(identity));
        cluster.connect().await?;
        Ok(Self(cluster))
    }

    pub async fn pools(&self) -> Vec<PoolRow> {
        report::gather(&self.0.registry).await.iter().flat_map(PoolRow::all_of).collect()
    }

    pub async fn backups(&self) -> Result<Vec<BackupRow>> {
        Ok(self.0.registry.backups().await?.iter().flat_map(BackupRow::all_of).collect())
    }

    pub async fn volumes(&self) -> Result<Vec<VolumeRow>> {
        let (records, mut rows) = (self.0.nomad.versions(OWNER_RECORDS).await?, Vec::new());
        for volume in self.0.nomad.volumes().await? {
            let Some(id) = VolumeId::parse(&volume.handle) else { continue };
            let entry =
                if records.contains_key(&volume.handle) { self.0.entry(id).await? } else { None };
            let record = entry.as_ref().map(|entry| &entry.record);
            let time = |unix_millis| rfc3339(from_unix_millis(unix_millis));
            let emptied_at = record.and_then(|it| Some(time(it.emptied_at?.saturating_mul(1000))));
            let promoted_from = record.and_then(|it| it.promoted_from.map(time));
            let problem = "no node that can be reached has this volume; see `holdfast nomad pools`";
            rows.push(VolumeRow {
                standby_pools: entry
                    .iter()
                    .flat_map(|entry| entry.ownership().standbys())
                    .collect(),
                promoted_from,
                owner: Some(entry.map_or(id.first_pool(), |entry| entry.ownership().pool)),
                phase: Some(if volume.is_claimed() { "Claimed" } else { "Registered" }.to_owned()),
                emptied_at,
                id: volume.handle,
                namespace: Some(volume.namespace),
                claim: Some(volume.id),
                problems: vec![problem.into()],
                ..VolumeRow::default()
            });
        }
        Ok(report::join(rows, &report::gather(&self.0.registry).await))
    }

    /// Returns a volume's id, and its `NAMESPACE/ID`. `name` is one of those, or its id in Nomad.
    async fn resolve(&self, name: &str) -> Result<(VolumeId, String)> {
        let mut volumes = self.0.nomad.volumes().await?;
        volumes.retain(|volume| volume.id == name || volume.key() == name || volume.handle == name);
        let missing = || Error::NoVolume(name.to_owned());
        match &volumes[..] {
            [] => Err(missing()),
            [only] => Ok((VolumeId::parse(&only.handle).ok_or_else(missing)?, only.key())),
            _ => Err(Error::Ambiguous(name.to_owned())),
        }
    }

    /// Changes a volume's parameters, and returns its `NAMESPACE/ID`.
    pub async fn modify(&self, name: &str, changes: &BTreeMap<String, String>) -> Result<String> {
        let (id, key) = self.resolve(name).await?;
        self.0.modify(id, changes).await?;
        Ok(key)
    }

    /// Moves a volume once its allocation has stopped, and returns its `NAMESPACE/ID`.
    pub async fn move_volume(
        &self,
        name: &str,
        (node, pool): (&str, Option<&str>),
        progress: Progress<'_>,
    ) -> Result<String> {
        let (id, key) = self.resolve(name).await?;
        Move { cluster: &self.0, id, node, pool }.run(progress).await.map(|()| key)
    }

    /// An earlier attempt may have deregistered the volume, so its own id is taken as it is.
    pub async fn promotable(&self, name: &str) -> Result<Promotable> {
        match VolumeId::parse(name) {
            Some(id) => self.0.promotable(id).await,
            None => self.0.promotable(self.resolve(name).await?.0).await,
        }
    }

    pub async fn promote(&self, promotable: &Promotable) -> Result<()> {
        self.0.promote(promotable).await
    }

    pub async fn findings(&self) -> Result<Vec<NodeFinding>> {
        let (nomad, mut findings) = (&self.0.nomad, report::findings(&self.0.registry).await);
        let (records, mut movable) = (nomad.versions(OWNER_RECORDS).await?, Vec::new());
        for volume in nomad.volumes().await? {
            let id =
                VolumeId::parse(&volume.handle).filter(|_| records.contains_key(&volume.handle));
            let Some(id) = id else { continue };
            let entry = self.0.entry(id).await?;
            movable
                .extend(entry.filter(|entry| entry.parameters.is_availability()).map(|_| volume));
        }
        let namespaces: HashSet<_> = movable.iter().map(|volume| &volume.namespace).collect();
        let mut jobs = nomad.jobs().await?;
        // Nomad allows `stop_on_client_after` only in these types of job.
        jobs.retain(|job| ["service", "batch"].contains(&job.r#type.as_str()));
        for job in jobs.iter().filter(|job| !job.stop && namespaces.contains(&job.namespace)) {
            for group in nomad
                .full_job(&job.namespace, &job.id)
                .await?
                .iter()
                .flat_map(|job| &job.task_groups)
            {
                let finding = movable.iter().find_map(|one| missing_stop_rule(job, group, one));
                if let Some(finding) = finding {
                    findings.push(NodeFinding { finding, ..NodeFinding::default() });
                }
            }
        }
        Ok(findings)
    }
}

/// Returns a finding if the group uses the volume, and would keep running on a disconnected client.
fn missing_stop_rule(job: &Job, group: &Group, volume: &Volume) -> Option<Finding> {
    let stop_after = group.disconnect.as_ref().and_then(|rules| rules.stop_on_client_after);
    let stops = stop_after.is_some_and(|span| span > 0);
    let mut requests = group.volumes.as_ref()?.values().filter(|request| request.r#type == "csi");
    let uses_it = requests.any(|request| {
        volume.id.strip_prefix(&request.source).is_some_and(|rest| {
            if request.per_alloc { rest.starts_with('[') } else { rest.is_empty() }
        })
    });
    (uses_it && !stops && volume.namespace == job.namespace).then(|| Finding {
        volume: volume.handle.clone(),
        ..Finding::new(
            "runs-on-when-cut-off",
            format!("{}/{}/{}", job.namespace, job.id, group.name),
            format!("the group uses the availability volume {}, and on a client that is cut off it would write on beside its successor", volume.id),
            "give the group disconnect.stop_on_client_after, shorter than the volume's lostAfter",
        )
    })
}
