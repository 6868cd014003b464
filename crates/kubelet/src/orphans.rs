//! This module decides which mounts no Pod wants, and whether they may be torn down. It changes
//! nothing.

use std::collections::HashSet;
use std::path::PathBuf;

use holdfast_csi::DRIVER_NAME;
use holdfast_host::mount_table::Index;
use holdfast_peer::proto::{Demand, Finding};

use crate::directories::{Publish, Stage, StageKey};
use crate::holders::Holder;
use crate::namespaces::Pods;
use crate::reconstruction::Volume;
use crate::record::{KubeletRecord, handle_hash};

/// `Wanted` holds what the node's Pods need, according to the API server.
#[derive(Default)]
pub struct Wanted {
    pods: HashSet<String>,
    keys: HashSet<(String, String)>,
    names: HashSet<String>,
    /// These drivers serve a wanted PV whose handle is not known.
    drivers_without_handle: HashSet<String>,
}

impl From<&Demand> for Wanted {
    fn from(demand: &Demand) -> Self {
        let mut wanted = Self { pods: demand.pods.iter().cloned().collect(), ..Self::default() };
        for volume in &demand.volumes {
            wanted.keys.insert((volume.driver.clone(), handle_hash(&volume.handle)));
            wanted.names.insert(volume.name.clone());
            if volume.handle.is_empty() {
                wanted.drivers_without_handle.insert(volume.driver.clone());
            }
        }
        wanted
    }
}

impl Wanted {
    /// Returns whether a Pod may want the volume. A matching name is enough to keep it.
    fn has(&self, volume: &Volume) -> bool {
        let name = volume.stage.as_ref().and_then(|stage| match &stage.key {
            StageKey::Name(name) | StageKey::Block { name, .. } => Some(name),
            StageKey::Hash { .. } => None,
        });
        volume.driver.as_ref().is_some_and(|driver| self.drivers_without_handle.contains(driver))
            || volume.key().is_some_and(|key| self.keys.contains(&key))
            || name.is_some_and(|name| self.names.contains(name))
    }
}

/// An `Orphan` is the parts of a volume that no Pod wants.
#[derive(Clone, Debug, PartialEq)]
pub struct Orphan {
    pub volume: Volume,
    pub publishes: Vec<Publish>,
    /// The stage is included only when nothing else of the volume is wanted.
    pub stage: Option<Stage>,
    pub is_mounted: bool,
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Blocker {
    UnknownHandle,
    InUse(Holder),
    NoApi(String),
    /// The volume may belong to a static Pod that has yet to start, which leaves no other trace.
    MaybeStatic,
    /// Kubelet may still count the volume as staged, and would skip the stage for the next Pod.
    /// Only Holdfast compensates for that.
    KubeletRemembers,
}

impl Orphan {
    pub fn of(volume: &Volume, wanted: &Wanted, pods: &Pods, mounts: &Index) -> Option<Self> {
        let is_gone = |publish: &&Publish| {
            !wanted.pods.contains(&publish.pod) && !pods.is_running(&publish.pod)
        };
        let publishes: Vec<_> = volume.publishes.iter().filter(is_gone).cloned().collect();
        let is_unwanted = publishes.len() == volume.publishes.len() && !wanted.has(volume);
        let stage = if is_unwanted { volume.stage.clone() } else { None };
        let mut orphan =
            Self { volume: volume.clone(), publishes, stage, is_mounted: false, blocker: None };
        orphan.is_mounted =
            orphan.mount_points().iter().any(|path| mounts.lowest_at(path).is_some());
        // If nothing is mounted, Holdfast's own volume needs no CSI call and so no handle. Another
        // driver may still need the call.
        let needs_no_handle = volume.driver.as_deref() == Some(DRIVER_NAME) && !orphan.is_mounted;
        orphan.blocker =
            (volume.handle.is_none() && !needs_no_handle).then_some(Blocker::UnknownHandle);
        (orphan.stage.is_some() || !orphan.publishes.is_empty()).then_some(orphan)
    }

    /// Blocks the cleanup of another driver's volume if kubelet may still use it. `has_forgotten`
    /// returns whether kubelet has restarted since the stage was last changed.
    pub fn check_kubelet(&mut self, has_forgotten: impl Fn(&Stage) -> bool) {
        if self.volume.driver.as_deref() == Some(DRIVER_NAME)
            || self.blocker.is_some()
            || self.publishes.is_empty()
        {
            return;
        }
        if self.publishes.iter().any(|publish| !publish.pod.contains('-')) {
            self.blocker = Some(Blocker::MaybeStatic);
        } else if self.stage.as_ref().is_some_and(|stage| !has_forgotten(stage)) {
            self.blocker = Some(Blocker::KubeletRemembers);
        }
    }

    /// Blocks the cleanup if the volume is in use, except by a Pod whose own publish remains.
    pub fn check_holders(&mut self, holders: &[Holder]) {
        let keeps_it = |pod: &String| {
            let is_kept =
                |publish: &Publish| publish.pod == *pod && !self.publishes.contains(publish);
            self.stage.is_none() && self.volume.publishes.iter().any(is_kept)
        };
        let outsider = holders.iter().find(|holder| !holder.pod.as_ref().is_some_and(keeps_it));
        self.blocker = self.blocker.take().or(outsider.cloned().map(Blocker::InUse));
    }

    pub fn mount_points(&self) -> Vec<PathBuf> {
        let stage = self.stage.iter().flat_map(Stage::mount_points);
        self.publishes.iter().flat_map(Publish::mount_points).cloned().chain(stage).collect()
    }

    pub fn records(&self) -> impl Iterator<Item = &KubeletRecord> {
        let local = self.publishes.iter().filter_map(|publish| publish.record.as_ref());
        local.chain(self.stage.iter().map(|stage| &stage.record))
    }

    /// Returns whether kubelet may still be retrying the teardown. It would then fail for ever if
    /// its record were removed.
    pub fn kubelet_may_finish(&self) -> bool {
        let is_intact_block = |stage: &Stage| {
            matches!(stage.key, StageKey::Block { .. }) && stage.record.contents.is_ok()
        };
        self.publishes.iter().any(|publish| publish.is_intact)
            || (self.publishes.is_empty() && self.stage.as_ref().is_some_and(is_intact_block))
    }

    /// Returns a value that stays the same between scans, unless kubelet or the driver has acted.
    pub fn fingerprint(&self) -> String {
        let written: Vec<_> = self.records().map(|record| record.written).collect();
        format!("{:?} {written:?} {}", self.mount_points(), self.is_mounted)
    }

    /// Returns a finding for each part. `is_allowed` says whether the policy covers the driver.
    pub fn findings(&self, is_allowed: bool) -> Vec<Finding> {
        let driver = self.volume.driver.clone().unwrap_or_default();
        let remedy = match &self.blocker {
            Some(Blocker::UnknownHandle) => "nothing proves which volume this is, so nothing is done; find its Pod, unmount it through its driver, and remove what is left with rm and rmdir".to_owned(),
            Some(Blocker::InUse(holder)) => format!("{holder}; end that use, and it can be cleaned up"),
            Some(Blocker::NoApi(why)) => format!("a Pod that has yet to start may want it, since the API server cannot be asked ({why}); make that possible, and look again"),
            Some(Blocker::MaybeStatic) => "a static Pod may be waiting to start with it; if none is, unmount it through its driver".to_owned(),
            Some(Blocker::KubeletRemembers) => "kubelet may still count it as staged; restart kubelet, and it can be cleaned up".to_owned(),
            None if is_allowed => "run `holdfast doctor --fix`, unless Holdfast's agent cleans it up first".to_owned(),
            None => format!("run `holdfast doctor --fix --driver {driver}`, or add the driver to mountRecovery.drivers"),
        };
        let state = if self.is_mounted {
            "the volume is still mounted"
        } else {
            "its directories are left"
        };
        let mut findings = Vec::new();
        for Publish { pod, target, .. } in &self.publishes {
            let evidence = format!("the Pod {pod} has ended, and {state}");
            let finding = self.volume.finding("orphaned-publish", target, &evidence, &remedy);
            findings.push(Finding { pod: pod.clone(), ..finding });
        }
        if let Some(stage) = &self.stage {
            let evidence = format!("no Pod on the node wants the volume, and {state}");
            findings.push(self.volume.finding("orphaned-stage", &stage.target, &evidence, &remedy));
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use holdfast_host::mount_table::MountTable;
    use holdfast_host::processes::Process;
    use holdfast_peer::proto::DemandedVolume;

    use super::*;
    use crate::holders::Hold;
    use crate::reconstruction::IdentitySource;
    use crate::record::Defect;

    fn orphan(pods: &[&str], handle: &str) -> Option<Orphan> {
        let publish = |pod: &str| Publish { pod: pod.into(), ..Publish::default() };
        let record =
            KubeletRecord { path: PathBuf::new(), contents: Err(Defect::Missing), written: None };
        let stage = Stage {
            target: "/stage".into(),
            record,
            key: StageKey::Name("pv".into()),
            leftovers: Vec::new(),
        };
        let volume = Volume {
            driver: Some("d".into()),
            handle: Some("h".into()),
            source: IdentitySource::PodRecord,
            stage: Some(stage),
            publishes: vec![publish("old"), publish("new")],
        };
        let demand = Demand {
            pods: pods.iter().map(ToString::to_string).collect(),
            volumes: vec![DemandedVolume {
                name: "other".into(),
                driver: "d".into(),
                handle: handle.into(),
            }],
            ..Demand::default()
        };
        Orphan::of(
            &volume,
            &Wanted::from(&demand),
            &Pods::default(),
            &MountTable::default().index(),
        )
    }

    #[test]
    fn a_stage_stays_for_a_pod_that_has_it_or_waits_for_it() {
        let parts = |orphan: Option<Orphan>| {
            orphan.map(|orphan| (orphan.publishes.len(), orphan.stage.is_some()))
        };
        assert_eq!(parts(orphan(&[], "x")), Some((2, true)));
        assert_eq!(parts(orphan(&["starting"], "h")), Some((2, false)));
        assert_eq!(parts(orphan(&["new"], "x")), Some((1, false)));
        assert_eq!(parts(orphan(&["old", "new"], "h")), None);
    }

    #[test]
    fn only_a_pod_that_keeps_the_volume_may_hold_it() {
        for (pod, is_blocked) in [(Some("new"), false), (Some("static"), true), (None, true)] {
            let mut orphan = orphan(&["new", "static"], "h").unwrap();
            orphan.check_holders(&[Holder {
                process: Process { pid: 2, command: String::new() },
                pod: pod.map(Into::into),
                hold: Hold::Open,
            }]);
            assert_eq!(orphan.blocker.is_some(), is_blocked);
        }
    }
}
