//! This module finds what is wrong with the node's mounts, and gives the evidence and the remedy.

mod host_paths;
mod propagation;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_peer::proto::Finding;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::cleanup::clean_up;
use crate::error::Result;
use crate::holders::{self, Hold};
use crate::namespaces::Namespaces;
use crate::orphans::Orphan;
use crate::scan::Scan;
use crate::{Cluster, Policy, drivers};

pub struct Doctor<'a> {
    /// This is kubelet's directory.
    pub root: &'a Path,
    pub cluster: &'a dyn Cluster,
    pub policy: &'a Policy,
}

impl Doctor<'_> {
    /// Scans the node once, and changes nothing. A Pod that is starting or ending may cause a
    /// finding.
    pub async fn examine(&self) -> Result<Vec<Finding>> {
        let scan = Scan::run(self.root, self.cluster).await?;
        let drivers = drivers::registered(&scan.root).await;
        let plugins =
            drivers.into_iter().filter_map(|(name, driver)| Some((driver.pid?, name))).collect();
        let orphans =
            scan.orphans.iter().flat_map(|orphan| orphan.findings(self.policy.covers(orphan)));
        let mut findings: Vec<_> = orphans.chain(scan.unreadable_records()).collect();
        findings.extend(spawn_blocking(move || of_namespaces(&scan, &plugins)).await??);
        Ok(findings)
    }

    /// Cleans up the orphans that the policy covers and that outlast its grace period. Returns
    /// their findings, each marked as fixed or with the reason that it is not. `on_wait` is called
    /// before the wait.
    pub async fn fix(&self, on_wait: impl FnOnce(Duration)) -> Result<Vec<Finding>> {
        let is_removable = |orphan: &Orphan| orphan.blocker.is_none() && self.policy.covers(orphan);
        let mut orphans = Scan::run(self.root, self.cluster).await?.orphans;
        orphans.retain(is_removable);
        if !orphans.is_empty() {
            on_wait(self.policy.grace_period);
            sleep(self.policy.grace_period).await;
        }
        let (mut scan, mut findings) = (Scan::run(self.root, self.cluster).await?, Vec::new());
        for orphan in orphans {
            if !scan.confirms(&orphan, self.cluster).await? {
                continue;
            }
            let keep_records = orphan.kubelet_may_finish();
            let outcome = clean_up(&scan.root, &orphan, keep_records).await;
            let remedy = match &outcome {
                Ok(()) if keep_records => "it is unmounted, and its records are whole; restart kubelet if it does not remove them within three minutes".to_owned(),
                Ok(()) => "it has been cleaned up".to_owned(),
                Err(error) => format!("it could not be cleaned up: {error}"),
            };
            let fixed = outcome.is_ok() && !keep_records;
            findings.extend(orphan.findings(true).into_iter().map(|finding| Finding {
                fixed,
                remedy: remedy.clone(),
                ..finding
            }));
        }
        Ok(findings)
    }
}

/// Returns the findings about propagation and held mounts. `plugins` maps PIDs to driver names.
fn of_namespaces(scan: &Scan, plugins: &BTreeMap<u32, String>) -> Result<Vec<Finding>> {
    let (namespaces, host) = (Namespaces::read()?, scan.host.index());
    let mut findings = propagation::of_host(&host, &scan.root);
    findings.extend(propagation::of_services(&namespaces, &host, &scan.root, plugins));
    findings.extend(propagation::of_publishes(&namespaces, &host, &scan.volumes));
    findings.extend(host_paths::stacked(&scan.host, &host));
    findings.extend(host_paths::read_only(&namespaces, &scan.host));
    let nested = host_paths::nested(&namespaces, scan, &host);

    // Each subject is paired with the Pods that are meant to use it.
    let of_volumes = scan.volumes.iter().map(|volume| {
        let pods = volume.publishes.iter().map(|publish| publish.pod.as_str());
        (volume.mount_points().collect(), pods.collect())
    });
    let of_host_paths = nested.iter().map(|finding| {
        (vec![PathBuf::from(&finding.subject)], HashSet::from([finding.pod.as_str()]))
    });
    let (subjects, owners): (Vec<Vec<PathBuf>>, Vec<HashSet<&str>>) =
        of_volumes.chain(of_host_paths).unzip();
    let holders = holders::find(&namespaces, &host, &scan.root, &subjects);
    for ((paths, owners), holders) in subjects.iter().zip(owners).zip(holders) {
        let Some(path) = paths.iter().find(|path| host.lowest_at(path).is_some()) else { continue };
        let outsiders = holders.into_iter().filter(|holder| {
            // A driver may have its own mount of a volume, and a process that serves it.
            !matches!(holder.hold, Hold::HostMount(_))
                && !plugins.contains_key(&holder.process.pid)
                && !holder.pod.as_deref().is_some_and(|pod| owners.contains(pod))
        });
        findings.extend(outsiders.map(|holder| {
            let remedy = match holder.hold {
                Hold::PrivateCopy(_) => "give that container's hostPath volume mountPropagation: HostToContainer, and restart it",
                _ => "end that process or Pod before the mount is to go",
            };
            Finding { pod: holder.pod.clone().unwrap_or_default(), ..Finding::new("held-mount", path.to_string_lossy(), holder.to_string(), remedy) }
        }));
    }
    findings.extend(nested);
    Ok(findings)
}
