//! What no Pod wants any more, and whether it may be taken down. It decides, and touches nothing.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use holdfast_csi::DRIVER_NAME;
use holdfast_host::mount_table::Index;
use holdfast_peer::proto::{Demand, Finding};

use crate::directories::{Publish, Stage, StageKey};
use crate::holders::Holder;
use crate::reconstruction::Volume;
use crate::record::{Record, handle_hash};
use crate::scene::Pods;

/// What the API server says that the node's Pods need.
#[derive(Default)]
pub struct Wanted {
    pods: HashSet<String>,
    keys: HashSet<(String, String)>,
    names: HashSet<String>,
    /// The drivers that serve a wanted PV under a handle that is not known.
    vague: HashSet<String>,
}

impl From<&Demand> for Wanted {
    fn from(demand: &Demand) -> Self {
        let volumes = || demand.volumes.iter();
        Self {
            pods: demand.pods.iter().cloned().collect(),
            keys: volumes()
                .map(|volume| (volume.driver.clone(), handle_hash(&volume.handle)))
                .collect(),
            vague: volumes()
                .filter(|volume| volume.handle.is_empty())
                .map(|volume| volume.driver.clone())
                .collect(),
            names: volumes().map(|volume| volume.name.clone()).collect(),
        }
    }
}

impl Wanted {
    /// A name is enough to keep a volume.
    fn has(&self, volume: &Volume) -> bool {
        let name = volume.stage.as_ref().and_then(|stage| match &stage.key {
            StageKey::Name(name) | StageKey::Block { name, .. } => Some(name),
            StageKey::Hash { .. } => None,
        });
        volume.driver.as_ref().is_some_and(|driver| self.vague.contains(driver))
            || volume.key().is_some_and(|key| self.keys.contains(&key))
            || name.is_some_and(|name| self.names.contains(name))
    }
}

/// The parts of a volume that no Pod wants.
#[derive(Clone, Debug, PartialEq)]
pub struct Orphan {
    pub volume: Volume,
    pub publishes: Vec<Publish>,
    /// Only when nothing else of the volume is wanted.
    pub stage: Option<Stage>,
    pub is_mounted: bool,
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    NoProof,
    InUse(Holder),
    NoApi(String),
    /// A static Pod that has yet to start leaves no other trace.
    MaybeStatic,
    /// It would skip the stage for the next Pod, which only Holdfast makes up for.
    KubeletRemembers,
}

impl Orphan {
    pub fn of(volume: &Volume, wanted: &Wanted, pods: &Pods, mounts: &Index) -> Option<Self> {
        let is_gone = |publish: &&Publish| {
            !wanted.pods.contains(&publish.pod) && !pods.is_running(&publish.pod)
        };
        let publishes: Vec<_> = volume.publishes.iter().filter(is_gone).cloned().collect();
        let stage = volume
            .stage
            .clone()
            .filter(|_| publishes.len() == volume.publishes.len() && !wanted.has(volume));
        let mut orphan =
            Self { volume: volume.clone(), publishes, stage, is_mounted: false, obstacle: None };
        orphan.is_mounted =
            orphan.mount_points().iter().any(|path| mounts.lowest_at(path).is_some());
        // With nothing mounted, Holdfast needs no call. What another driver needs, only it knows.
        let needs_no_handle = volume.driver.as_deref() == Some(DRIVER_NAME) && !orphan.is_mounted;
        orphan.obstacle =
            (volume.handle.is_none() && !needs_no_handle).then_some(Obstacle::NoProof);
        (orphan.stage.is_some() || !orphan.publishes.is_empty()).then_some(orphan)
    }

    /// Asks whether kubelet has restarted since the stage was last changed.
    pub fn consider_kubelet(&mut self, has_forgotten: impl Fn(&Stage) -> bool) {
        if self.volume.driver.as_deref() == Some(DRIVER_NAME)
            || self.obstacle.is_some()
            || self.publishes.is_empty()
        {
            return;
        }
        if self.publishes.iter().any(|publish| !publish.pod.contains('-')) {
            self.obstacle = Some(Obstacle::MaybeStatic);
        } else if self.stage.as_ref().is_some_and(|stage| !has_forgotten(stage)) {
            self.obstacle = Some(Obstacle::KubeletRemembers);
        }
    }

    /// While other Pods keep the volume, they may use it.
    pub fn consider(&mut self, holders: &[Holder]) {
        let keeps_it = |pod: &String| {
            self.stage.is_none()
                && self
                    .volume
                    .publishes
                    .iter()
                    .any(|kept| kept.pod == *pod && !self.publishes.contains(kept))
        };
        let stranger = holders.iter().find(|holder| !holder.pod.as_ref().is_some_and(keeps_it));
        self.obstacle = self.obstacle.take().or(stranger.cloned().map(Obstacle::InUse));
    }

    pub fn mount_points(&self) -> Vec<PathBuf> {
        let stage = self.stage.iter().flat_map(Stage::mount_points);
        self.publishes.iter().flat_map(Publish::mount_points).cloned().chain(stage).collect()
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        let local = self.publishes.iter().filter_map(|publish| publish.record.as_ref());
        local.chain(self.stage.iter().map(|stage| &stage.record))
    }

    /// Whether kubelet may still be retrying the teardown. It would then fail for ever if its
    /// record went.
    pub fn kubelet_may_finish(&self) -> bool {
        let is_whole_block = |stage: &Stage| {
            matches!(stage.key, StageKey::Block { .. }) && stage.record.contents.is_ok()
        };
        self.publishes.iter().any(|publish| publish.is_whole)
            || (self.publishes.is_empty() && self.stage.as_ref().is_some_and(is_whole_block))
    }

    /// The same from one look to the next, unless kubelet or the driver has done something.
    pub fn fingerprint(&self) -> String {
        let written: Vec<_> = self.records().map(|record| record.written).collect();
        format!("{:?} {written:?} {}", self.mount_points(), self.is_mounted)
    }

    /// `is_allowed` says whether its driver's volumes are to be cleaned up.
    pub fn findings(&self, is_allowed: bool) -> Vec<Finding> {
        let driver = self.volume.driver.clone().unwrap_or_default();
        let remedy = match &self.obstacle {
            Some(Obstacle::NoProof) => "nothing proves which volume this is, so nothing is done; find its Pod, unmount it through its driver, and remove what is left with rm and rmdir".to_owned(),
            Some(Obstacle::InUse(holder)) => format!("{holder}; end that use, and it can be cleaned up"),
            Some(Obstacle::NoApi(why)) => format!("a Pod that has yet to start may want it, since the API server cannot be asked ({why}); make that possible, and look again"),
            Some(Obstacle::MaybeStatic) => "a static Pod may be waiting to start with it; if none is, unmount it through its driver".to_owned(),
            Some(Obstacle::KubeletRemembers) => "kubelet may still count it as staged; restart kubelet, and it can be cleaned up".to_owned(),
            None if is_allowed => "run `holdfast doctor --fix`, unless Holdfast's agent cleans it up first".to_owned(),
            None => format!("run `holdfast doctor --fix --driver {driver}`, or add the driver to mountRecovery.drivers"),
        };
        let state = if self.is_mounted {
            "the volume is still mounted"
        } else {
            "its directories are left"
        };
        let finding = |kind, path: &Path, evidence: String| Finding {
            driver: driver.clone(),
            volume: self.volume.handle.clone().unwrap_or_default(),
            source: self.volume.source.name().to_owned(),
            ..Finding::new(kind, path.to_string_lossy(), evidence, &remedy)
        };
        let publishes = self.publishes.iter().map(|publish| Finding {
            pod: publish.pod.clone(),
            ..finding(
                "orphaned-publish",
                &publish.target,
                format!("the Pod {} has ended, and {state}", publish.pod),
            )
        });
        let stage = self.stage.iter().map(|stage| {
            finding(
                "orphaned-stage",
                &stage.target,
                format!("no Pod on the node wants the volume, and {state}"),
            )
        });
        publishes.chain(stage).collect()
    }
}

#[cfg(test)]
mod tests {
    use holdfast_host::mount_table::MountTable;
    use holdfast_host::processes::Process;
    use holdfast_peer::proto::DemandedVolume;

    use super::*;
    use crate::holders::Hold;
    use crate::reconstruction::Source;
    use crate::record::Flaw;

    fn orphan(pods: &[&str], handle: &str) -> Option<Orphan> {
        let publish = |pod: &str| Publish { pod: pod.into(), ..Publish::default() };
        let record = Record { path: PathBuf::new(), contents: Err(Flaw::Missing), written: None };
        let stage = Stage {
            target: "/stage".into(),
            record,
            key: StageKey::Name("pv".into()),
            leftovers: Vec::new(),
        };
        let volume = Volume {
            driver: Some("d".into()),
            handle: Some("h".into()),
            source: Source::PodRecord,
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
        for (pod, is_in_the_way) in [(Some("new"), false), (Some("static"), true), (None, true)] {
            let mut orphan = orphan(&["new", "static"], "h").unwrap();
            orphan.consider(&[Holder {
                process: Process { pid: 2, command: String::new() },
                pod: pod.map(Into::into),
                hold: Hold::Open,
            }]);
            assert_eq!(orphan.obstacle.is_some(), is_in_the_way);
        }
    }
}
