//! This module prints the output of `kubectl holdfast` and `holdfast nomad`.

use holdfast_control::report::{PoolRow, SnapshotRow, SpaceRow, VolumeRow};
use holdfast_kubernetes::adoption::Adoption;
use holdfast_kubernetes::overview::{Description, Prospect, Remaining};
use holdfast_model::state_name::READY;

use super::tables::{bytes, facts, health, pairs, text, with_problems};
use super::{Output, printable};
use crate::{Error, Result};

/// `Wording` holds the terms that differ between orchestrators.
#[derive(Clone, Copy)]
pub struct Wording {
    /// This is the heading for the orchestrator's own object for a volume.
    pub claim: &'static str,
    /// This is the status of a volume that the orchestrator does not know.
    pub unclaimed: &'static str,
}

impl Output {
    pub fn cluster_pools(self, pools: &[PoolRow]) -> Result<()> {
        let rows = pools.iter().map(|pool| {
            let row = [
                pool.node.clone(),
                text(&pool.name),
                bytes(pool.size_bytes),
                bytes(pool.available_bytes),
                pool.volumes.map(|count| count.to_string()).unwrap_or_default(),
                health(pool.healthy),
                text(&pool.uuid),
            ];
            (pool.node.clone(), row, &pool.problems)
        });
        let header = ["NODE", "POOL", "SIZE", "AVAILABLE", "VOLUMES", "HEALTH", "UUID"];
        self.render(&pools, |_| with_problems(header, rows))
    }

    pub fn space(self, pools: &[SpaceRow]) -> Result<()> {
        let rows = pools.iter().map(|pool| {
            let row = [
                pool.node.clone(),
                text(&pool.pool),
                bytes(pool.size_bytes),
                bytes(pool.volume_bytes),
                bytes(pool.snapshot_bytes),
                bytes(pool.quarantine_bytes),
                bytes(pool.reserve_bytes),
                bytes(pool.other_bytes),
                bytes(pool.available_bytes),
            ];
            (pool.node.clone(), row, &pool.problems)
        });
        let header = [
            "NODE",
            "POOL",
            "SIZE",
            "VOLUMES",
            "SNAPSHOTS",
            "QUARANTINE",
            "RESERVE",
            "OTHER",
            "AVAILABLE",
        ];
        self.render(&pools, |_| with_problems(header, rows))
    }

    pub fn cluster_snapshots(self, snapshots: &[SnapshotRow]) -> Result<()> {
        let rows = snapshots.iter().map(|snapshot| {
            let name = snapshot.name.clone().unwrap_or_else(|| snapshot.id.clone());
            let row = [
                text(&snapshot.namespace),
                name.clone(),
                text(&snapshot.source_claim.clone().or(snapshot.source.clone())),
                text(&snapshot.node),
                text(&snapshot.pool),
                bytes(snapshot.size_bytes),
                bytes(snapshot.taken_bytes),
                text(&snapshot.created_at),
                health(snapshot.healthy),
            ];
            (name, row, &snapshot.problems)
        });
        let header = [
            "NAMESPACE",
            "SNAPSHOT",
            "SOURCE",
            "NODE",
            "POOL",
            "SIZE",
            "TAKES",
            "CREATED",
            "HEALTH",
        ];
        self.render(&snapshots, |_| with_problems(header, rows))
    }

    pub fn cluster_volumes(self, volumes: &[VolumeRow], wording: Wording) -> Result<()> {
        let notes: Vec<Vec<_>> = volumes
            .iter()
            .map(|volume| history(volume).into_iter().chain(volume.problems.clone()).collect())
            .collect();
        let rows = volumes.iter().zip(&notes).map(|(volume, notes)| {
            let name = volume.claim.clone().unwrap_or_else(|| volume.id.clone());
            let row = [
                text(&volume.namespace),
                name.clone(),
                text(&volume.node),
                text(&volume.pool),
                bytes(volume.size_bytes),
                bytes(volume.used_bytes),
                text(&volume.kind),
                text(&volume.failover_mode),
                status(volume, wording),
                health(volume.healthy),
                volume.standby.as_ref().map(ToString::to_string).unwrap_or_default(),
                volume.backup.as_ref().map(ToString::to_string).unwrap_or_default(),
            ];
            (name, row, notes)
        });
        let header = [
            "NAMESPACE",
            wording.claim,
            "NODE",
            "POOL",
            "SIZE",
            "USED",
            "TYPE",
            "MODE",
            "STATUS",
            "HEALTH",
            "STANDBY",
            "BACKUP",
        ];
        self.render(&volumes, |_| with_problems(header, rows))
    }

    /// Prints the outcome of each adoption, and fails if any volume was not adopted.
    pub fn adoptions(self, volumes: &[Adoption], is_dry_run: bool) -> Result<()> {
        let rows = volumes.iter().map(|volume| {
            let outcome = match (volume.problems.is_empty(), is_dry_run) {
                (false, _) => "left as it is",
                (true, true) => "would be adopted",
                (true, false) => "adopted",
            };
            let Adoption { id, node, namespace, claim, problems, .. } = volume;
            let row = [text(namespace), text(claim), node.clone(), outcome.to_owned(), text(id)];
            (id.clone().unwrap_or_else(|| node.clone()), row, problems)
        });
        self.render(&volumes, |volumes| match volumes {
            [] => "Every volume that was made for a claim has its PV.".to_owned(),
            _ => with_problems(["NAMESPACE", "CLAIM", "NODE", "OUTCOME", "VOLUME"], rows),
        })?;
        match volumes.iter().filter(|volume| !volume.problems.is_empty()).count() {
            0 => Ok(()),
            count => Err(Error::NotAllAdopted(count)),
        }
    }

    pub fn remaining(self, node: &str, volumes: &[Remaining], to_wipe: bool) -> Result<()> {
        let line = |volume: &Remaining| {
            let why = match volume.prospect {
                Prospect::Moving => "is still moving",
                Prospect::InUse => "is still in use on the node; drain it",
                Prospect::Unwanted => {
                    "does not move by itself, since no Pod on another node uses it; run `kubectl holdfast evacuate`"
                }
                Prospect::Stays if to_wipe => {
                    "is a durability volume, and has its only copy on the node"
                }
                Prospect::Stays => {
                    "stays: it is a durability volume, and its Pods wait for the node"
                }
                Prospect::Unclaimed if volume.snapshot => {
                    "is a snapshot, and has its only copy on the node"
                }
                Prospect::Unclaimed => {
                    "is bound to no claim here, and may have its only copy on the node"
                }
                Prospect::Quarantined => {
                    "is in quarantine, and cannot be brought back after a wipe"
                }
                Prospect::Standby => {
                    "is a standby, and its volume is unprotected after a wipe until it has another"
                }
                Prospect::Unknown => {
                    return format!("Not all that {node} holds is known: {}.", volume.id);
                }
            };
            format!("{} {why}.", if volume.claim.is_empty() { &volume.id } else { &volume.claim })
        };
        let is_safe = volumes.iter().all(|volume| volume.prospect.is_safe(to_wipe));
        let verdict = format!("{node} is safe to {}.", if to_wipe { "wipe" } else { "switch off" });
        let lines = volumes.iter().map(line).chain(is_safe.then_some(verdict));
        self.render(&volumes, |_| lines.map(|line| printable(&line)).collect::<Vec<_>>().join("\n"))
    }

    pub fn claim(self, claim: &Description) -> Result<()> {
        let mut lines = vec![
            ("Claim", Some(format!("{}/{}", claim.namespace, claim.claim))),
            ("Status", Some(claim.phase.clone())),
            ("Class", claim.storage_class.clone()),
            ("Attributes", claim.attributes_class.clone()),
            ("Requested", Some(bytes(claim.requested_bytes))),
        ];
        if let Some(volume) = &claim.volume {
            lines.extend([
                ("PV", volume.persistent_volume.clone()),
                ("Volume", Some(volume.id.clone())),
                ("Node", volume.node.clone()),
                ("Last node", volume.last_node.clone()),
                ("Pool", volume.pool.clone()),
                ("Type", volume.kind.clone()),
                ("Mode", volume.failover_mode.clone()),
                ("Parameters", volume.parameters.as_ref().map(pairs)),
                ("Size", Some(bytes(volume.size_bytes))),
                ("Used", Some(bytes(volume.used_bytes))),
                (
                    "Mounted",
                    volume.mounted.map(|mounted| if mounted { "yes" } else { "no" }.to_owned()),
                ),
                ("Standby", volume.standby.as_ref().map(ToString::to_string)),
                ("Last backup", volume.backup.as_ref().map(ToString::to_string)),
                ("Health", Some(health(volume.healthy))),
            ]);
            lines.extend(volume.problems.iter().map(|problem| ("Problem", Some(problem.clone()))));
        }
        lines.push(("Move", claim.r#move.as_ref().map(ToString::to_string)));
        lines.extend(claim.reasons.iter().map(|reason| ("Why", Some(reason.clone()))));
        self.render(claim, |_| facts(lines))
    }
}

/// Returns the former claim and the quarantine of a volume that has no claim.
fn history(volume: &VolumeRow) -> Option<String> {
    let claim = volume.former_claim.as_ref().map(|claim| format!("it had the claim {claim}"));
    let kept = volume.quarantined_until.as_ref().map(|until| {
        format!("it is in quarantine until {until} ({})", text(&volume.quarantine_reason))
    });
    claim.into_iter().chain(kept).reduce(|claim, kept| format!("{claim}; {kept}"))
}

fn status(volume: &VolumeRow, wording: Wording) -> String {
    match (&volume.phase, volume.state.as_deref()) {
        (Some(phase), _) => match (&volume.emptied_at, &volume.promoted_from) {
            (Some(time), _) => format!("{phase}, emptied {time}"),
            (None, Some(instant)) => format!("{phase}, promoted as of {instant}"),
            (None, None) => phase.clone(),
        },
        (None, Some(READY)) => wording.unclaimed.to_owned(),
        (None, _) => text(&volume.state),
    }
}
