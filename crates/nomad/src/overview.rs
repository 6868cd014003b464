//! The cluster for the command line, which joins the peer link as a controller would.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use holdfast_control::AgentRegistry;
use holdfast_control::migration::OwnerEntry;
use holdfast_control::report::{self, NodeFinding, PoolRow, VolumeRow};
use holdfast_model::VolumeId;
use holdfast_peer::link::{Authority, Identity, Peer};
use holdfast_peer::proto::Finding;

use crate::api::{Group, Job, Nomad, Volume};
use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::link::read_authority;
use crate::owner_store::OWNER_RECORDS;

const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(600);

pub struct Overview(Cluster);

impl Overview {
    /// `namespace` is that of Holdfast's jobs.
    pub async fn connect(namespace: String) -> Result<Self> {
        let (nomad, identity) = (Nomad::for_person(namespace)?, Identity::default());
        let (certificate, key) = read_authority(&nomad).await?;
        identity.replace(
            Authority::open(&certificate, &key, CERTIFICATE_LIFETIME)?
                .credentials(Peer::Controller, &[])?,
        );
        let cluster = Cluster::new(nomad, AgentRegistry::new(identity));
        cluster.discover().await?;
        cluster.await_connections().await;
        Ok(Self(cluster))
    }

    pub async fn pools(&self) -> Vec<PoolRow> {
        report::gather(&self.0.registry).await.iter().flat_map(PoolRow::all_of).collect()
    }

    pub async fn volumes(&self) -> Result<Vec<VolumeRow>> {
        let (records, mut rows) = (self.0.nomad.versions(OWNER_RECORDS).await?, Vec::new());
        for volume in self.0.nomad.volumes().await? {
            let Some(id) = VolumeId::parse(&volume.handle) else { continue };
            let entry =
                if records.contains_key(&volume.handle) { self.0.entry(id).await? } else { None };
            let emptied_at = entry.as_ref().and_then(|entry| {
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(entry.record.emptied_at?))
            });
            rows.push(VolumeRow {
                owner: Some(entry.map_or(id.first_pool(), |entry| entry.ownership().pool)),
                phase: Some(if volume.is_claimed() { "Claimed" } else { "Registered" }.to_owned()),
                emptied_at: emptied_at
                    .map(|time| humantime::format_rfc3339_seconds(time).to_string()),
                id: volume.handle,
                namespace: Some(volume.namespace),
                claim: Some(volume.id),
                problems: vec![
                    "no node that can be reached has this volume; see `holdfast nomad pools`"
                        .into(),
                ],
                ..VolumeRow::default()
            });
        }
        Ok(report::join(rows, &report::gather(&self.0.registry).await))
    }

    /// `name` is a volume's id in Nomad, or `NAMESPACE/ID`. Gives the latter.
    pub async fn modify(&self, name: &str, changes: &BTreeMap<String, String>) -> Result<String> {
        let mut volumes = self.0.nomad.volumes().await?;
        volumes.retain(|volume| volume.id == name || volume.key() == name || volume.handle == name);
        let missing = || Error::NoVolume(name.to_owned());
        match &volumes[..] {
            [] => Err(missing()),
            [only] => {
                self.0.modify(VolumeId::parse(&only.handle).ok_or_else(missing)?, changes).await?;
                Ok(only.key())
            }
            _ => Err(Error::Ambiguous(name.to_owned())),
        }
    }

    pub async fn findings(&self) -> Result<Vec<NodeFinding>> {
        let (nomad, mut findings) = (&self.0.nomad, report::findings(&self.0.registry).await);
        let (records, mut movable) = (nomad.versions(OWNER_RECORDS).await?, nomad.volumes().await?);
        movable.retain(|volume| records.contains_key(&volume.handle));
        let namespaces: HashSet<_> = movable.iter().map(|volume| &volume.namespace).collect();
        // Nomad allows the setting only in these.
        let may_lack_it =
            |job: &&Job| !job.stop && ["service", "batch"].contains(&job.r#type.as_str());
        for job in nomad
            .jobs()
            .await?
            .iter()
            .filter(may_lack_it)
            .filter(|job| namespaces.contains(&job.namespace))
        {
            for group in nomad.whole_job(job).await?.iter().flat_map(|job| &job.task_groups) {
                let finding =
                    movable.iter().find_map(|volume| runs_on_when_cut_off(job, group, volume));
                findings.extend(
                    finding.map(|finding| NodeFinding { finding, ..NodeFinding::default() }),
                );
            }
        }
        Ok(findings)
    }
}

fn runs_on_when_cut_off(job: &Job, group: &Group, volume: &Volume) -> Option<Finding> {
    let stops = group
        .disconnect
        .as_ref()
        .and_then(|rules| rules.stop_on_client_after)
        .is_some_and(|span| span > 0);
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
