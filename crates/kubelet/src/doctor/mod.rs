//! Everything that is wrong with the node's mounts, with the evidence and the remedy.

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
use crate::orphans::Orphan;
use crate::scene::Scene;
use crate::survey::Survey;
use crate::{Cluster, Policy, drivers};

pub struct Doctor<'a> {
    /// Kubelet's directory.
    pub root: &'a Path,
    pub cluster: &'a dyn Cluster,
    pub policy: &'a Policy,
}

impl Doctor<'_> {
    /// One look, which changes nothing. A Pod that is starting or ending may show in it.
    pub async fn examine(&self) -> Result<Vec<Finding>> {
        let survey = Survey::take(self.root, self.cluster).await?;
        let drivers = drivers::registered(&survey.root).await;
        let plugins =
            drivers.into_iter().filter_map(|(name, driver)| Some((driver.pid?, name))).collect();
        let orphans =
            survey.orphans.iter().flat_map(|orphan| orphan.findings(self.policy.covers(orphan)));
        let mut findings: Vec<_> = orphans.chain(survey.unreadable_records()).collect();
        findings.extend(spawn_blocking(move || of_namespaces(&survey, &plugins)).await??);
        Ok(findings)
    }

    /// Cleans up the orphans that the policy covers and that outlast its grace period. Gives their
    /// findings, each as fixed or with the reason why not. `waiting` is called before the wait.
    pub async fn fix(&self, waiting: impl FnOnce(Duration)) -> Result<Vec<Finding>> {
        let may_go = |orphan: &Orphan| orphan.obstacle.is_none() && self.policy.covers(orphan);
        let mut orphans = Survey::take(self.root, self.cluster).await?.orphans;
        orphans.retain(may_go);
        if !orphans.is_empty() {
            waiting(self.policy.grace_period);
            sleep(self.policy.grace_period).await;
        }
        let (mut survey, mut findings) = (Survey::take(self.root, self.cluster).await?, Vec::new());
        for orphan in orphans {
            if !survey.confirms(&orphan, self.cluster).await? {
                continue;
            }
            let keep_records = orphan.kubelet_may_finish();
            let outcome = clean_up(&survey.root, &orphan, keep_records).await;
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

/// `plugins` names the drivers by process.
fn of_namespaces(survey: &Survey, plugins: &BTreeMap<u32, String>) -> Result<Vec<Finding>> {
    let (scene, host) = (Scene::read()?, survey.host.index());
    let mut findings = propagation::of_host(&host, &survey.root);
    findings.extend(propagation::of_services(&scene, &host, &survey.root, plugins));
    findings.extend(propagation::of_publishes(&scene, &host, &survey.volumes));
    findings.extend(host_paths::piled(&survey.host, &host));
    findings.extend(host_paths::read_only(&scene, &survey.host));
    let nested = host_paths::nested(&scene, survey, &host);

    // Each with the Pods that are meant to have it.
    let of_volumes = survey.volumes.iter().map(|volume| {
        (
            volume.mount_points().collect(),
            volume.publishes.iter().map(|publish| publish.pod.as_str()).collect(),
        )
    });
    let of_host_paths = nested.iter().map(|finding| {
        (vec![PathBuf::from(&finding.subject)], HashSet::from([finding.pod.as_str()]))
    });
    let (subjects, owners): (Vec<Vec<PathBuf>>, Vec<HashSet<&str>>) =
        of_volumes.chain(of_host_paths).unzip();
    let holders = holders::find(&scene, &host, &survey.root, &subjects);
    for ((paths, owners), holders) in subjects.iter().zip(owners).zip(holders) {
        let Some(path) = paths.iter().find(|path| host.lowest_at(path).is_some()) else { continue };
        let strangers = holders.into_iter().filter(|holder| {
            // A driver may well have its own mount of a volume, and a process that serves it.
            !matches!(holder.hold, Hold::HostMount(_))
                && !plugins.contains_key(&holder.process.pid)
                && !holder.pod.as_deref().is_some_and(|pod| owners.contains(pod))
        });
        findings.extend(strangers.map(|holder| {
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
