//! One look at the node: its directories first, then the API server, then who uses what.
//!
//! In that order, a Pod that the API server did not show has yet to write its records.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use holdfast_host::files;
use holdfast_host::mount_table::MountTable;
use holdfast_peer::agent::ControllerLink;
use holdfast_peer::proto::{Demand, Finding};
use holdfast_pools::devices;
use tokio::task::spawn_blocking;

use crate::directories::Directories;
use crate::error::{Error, Result};
use crate::holders;
use crate::orphans::{Obstacle, Orphan, Wanted};
use crate::reconstruction::{Known, Volume, place_of, reconstruct};
use crate::scene::{Pods, Scene, host_table};

/// Nothing is taken down on the word of an older look.
const STALE_AFTER: Duration = Duration::from_secs(15);

/// The API server.
#[tonic::async_trait]
pub trait Cluster: Send + Sync {
    /// What this node's Pods need now, never from a cache, with the handles that have these hashes.
    async fn demand(&self, hashes: Vec<String>) -> std::result::Result<Demand, String>;
}

#[tonic::async_trait]
impl Cluster for ControllerLink {
    async fn demand(&self, hashes: Vec<String>) -> std::result::Result<Demand, String> {
        self.ask_demand(hashes).await.map_err(|status| status.message)
    }
}

pub struct Survey {
    /// Kubelet's directory, as the mount table spells it.
    pub root: PathBuf,
    pub host: MountTable,
    pub volumes: Vec<Volume>,
    pub orphans: Vec<Orphan>,
    directories: Directories,
    known: Known,
    began: Instant,
}

impl Survey {
    /// Asks the cluster only if the node by itself gives cause.
    pub async fn take(root: &Path, cluster: &dyn Cluster) -> Result<Self> {
        let root = root.to_owned();
        let mut survey = spawn_blocking(move || Self::of_the_node(&root)).await??;
        if survey.orphans.is_empty() {
            return Ok(survey);
        }
        let unknown = survey
            .orphans
            .iter()
            .map(|orphan| &orphan.volume)
            .filter(|volume| volume.handle.is_none());
        let demand =
            cluster.demand(unknown.filter_map(|volume| Some(volume.key()?.1)).collect()).await;
        spawn_blocking(move || survey.weigh(demand).map(|()| survey)).await?
    }

    /// Whether this is still an orphan as it was, by a new look if this one has grown old.
    pub async fn confirms(&mut self, orphan: &Orphan, cluster: &dyn Cluster) -> Result<bool> {
        if self.began.elapsed() >= STALE_AFTER {
            *self = Self::take(&self.root, cluster).await?;
        }
        Ok(self.orphans.contains(orphan))
    }

    fn of_the_node(root: &Path) -> Result<Self> {
        let root = files::canonical(root)?.ok_or_else(|| Error::NoDirectory(root.to_owned()))?;
        let began = Instant::now();
        let (directories, host) = (Directories::read(&root), host_table()?);
        let place =
            |table: &MountTable| table.covering(&root).and_then(|mount| place_of(mount, &root));
        if place(&host) != place(&MountTable::read()?) {
            return Err(Error::OtherDirectory(root));
        }
        let mut survey = Self {
            root,
            host,
            volumes: Vec::new(),
            orphans: Vec::new(),
            directories,
            known: Known::default(),
            began,
        };
        survey.reconstruct();
        if survey.volumes.iter().any(|volume| volume.handle.is_none()) {
            for (device, id) in devices::tagged()? {
                survey.known.add_device(device.name, id.to_string());
            }
            survey.reconstruct();
        }
        if !survey.volumes.is_empty() {
            survey.find_orphans(&Wanted::default(), &Pods::read()?);
        }
        Ok(survey)
    }

    fn reconstruct(&mut self) {
        self.volumes = reconstruct(&self.directories, &self.host.index(), &self.known);
    }

    fn find_orphans(&mut self, wanted: &Wanted, pods: &Pods) {
        let mounts = self.host.index();
        self.orphans = self
            .volumes
            .iter()
            .filter_map(|volume| Orphan::of(volume, wanted, pods, &mounts))
            .collect();
    }

    fn weigh(&mut self, demand: std::result::Result<Demand, String>) -> Result<()> {
        demand.iter().flat_map(|demand| &demand.handles).for_each(|handle| self.known.add(handle));
        self.reconstruct();
        self.find_orphans(&demand.as_ref().map(Wanted::from).unwrap_or_default(), &Pods::read()?);
        if self.orphans.is_empty() {
            return Ok(());
        }
        let subjects: Vec<_> =
            self.orphans.iter().map(|orphan| orphan.volume.mount_points().collect()).collect();
        let scene = Scene::read()?;
        if demand.as_ref().is_ok_and(|demand| !demand.pods.is_empty()) && scene.pods.is_empty() {
            return Err(Error::Blind);
        }
        let changed = |path: &Path| files::modified(path).ok().flatten();
        // Kubelet makes this socket anew at each start.
        let kubelet_started = changed(&self.root.join("pod-resources/kubelet.sock"));
        let holders = holders::find(&scene, &self.host.index(), &self.root, &subjects);
        for (orphan, holders) in self.orphans.iter_mut().zip(holders) {
            orphan.obstacle =
                demand.as_ref().err().cloned().map(Obstacle::NoApi).or(orphan.obstacle.take());
            orphan.consider(&holders);
            orphan.consider_kubelet(|stage| {
                stage.record.path.parent().and_then(changed) < kubelet_started
            });
        }
        Ok(())
    }

    pub fn unreadable_records(&self) -> Vec<Finding> {
        let remedy = "kubelet cannot take the volume down without it; restart kubelet while the Pod is wanted, or run `holdfast doctor --fix` once it has gone";
        let records = self.volumes.iter().flat_map(|volume| {
            volume.records().filter_map(move |record| {
                let evidence = format!("kubelet's record {}", record.contents.as_ref().err()?);
                Some(Finding {
                    driver: volume.driver.clone().unwrap_or_default(),
                    volume: volume.handle.clone().unwrap_or_default(),
                    source: volume.source.name().to_owned(),
                    ..Finding::new(
                        "unreadable-record",
                        record.path.to_string_lossy(),
                        evidence,
                        remedy,
                    )
                })
            })
        });
        let directories = self.directories.failures.iter().map(|(path, why)| {
            Finding::new(
                "unreadable-record",
                path.to_string_lossy(),
                why,
                "check the disk, and that this is a directory",
            )
        });
        records.chain(directories).collect()
    }
}
