//! This module scans the node. It reads kubelet's directories first, then asks the API server, and
//! then finds who uses each mount.
//!
//! The order matters: a Pod that the API server did not list had not yet written its records when
//! the directories were read.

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
use crate::namespaces::{Namespaces, Pods, host_table};
use crate::orphans::{Blocker, Orphan, Wanted};
use crate::reconstruction::{KnownHandles, Volume, reconstruct, source_of_path};

/// Nothing is torn down on the basis of a scan that is older than this.
const STALE_AFTER: Duration = Duration::from_secs(15);

/// A `Cluster` answers questions for the API server.
#[tonic::async_trait]
pub trait Cluster: Send + Sync {
    /// Returns what this node's Pods need now, never from a cache, and the volume handles that have
    /// these hashes.
    async fn demand(&self, hashes: Vec<String>) -> std::result::Result<Demand, String>;
}

#[tonic::async_trait]
impl Cluster for ControllerLink {
    async fn demand(&self, hashes: Vec<String>) -> std::result::Result<Demand, String> {
        self.ask_demand(hashes).await.map_err(|status| status.message)
    }
}

pub struct Scan {
    /// This is kubelet's directory, as the mount table spells it.
    pub root: PathBuf,
    pub host: MountTable,
    pub volumes: Vec<Volume>,
    pub orphans: Vec<Orphan>,
    directories: Directories,
    known: KnownHandles,
    started: Instant,
}

impl Scan {
    /// Scans the node. It asks the cluster only if the node's own state shows a possible orphan.
    pub async fn run(root: &Path, cluster: &dyn Cluster) -> Result<Self> {
        let root = root.to_owned();
        let mut scan = spawn_blocking(move || Self::read_node(&root)).await??;
        if scan.orphans.is_empty() {
            return Ok(scan);
        }
        let volumes = scan.orphans.iter().map(|orphan| &orphan.volume);
        let unknown = volumes.filter(|volume| volume.handle.is_none());
        let hashes = unknown.filter_map(|volume| Some(volume.key()?.1)).collect();
        let demand = cluster.demand(hashes).await;
        spawn_blocking(move || scan.apply_demand(demand).map(|()| scan)).await?
    }

    /// Returns whether the orphan is unchanged. It scans again first if this scan is stale.
    pub async fn confirms(&mut self, orphan: &Orphan, cluster: &dyn Cluster) -> Result<bool> {
        if self.started.elapsed() >= STALE_AFTER {
            *self = Self::run(&self.root, cluster).await?;
        }
        Ok(self.orphans.contains(orphan))
    }

    fn read_node(root: &Path) -> Result<Self> {
        let root = files::canonical(root)?.ok_or_else(|| Error::NoDirectory(root.to_owned()))?;
        let started = Instant::now();
        let (directories, host) = (Directories::read(&root), host_table()?);
        let mount_source = |table: &MountTable| {
            table.covering(&root).and_then(|mount| source_of_path(mount, &root))
        };
        if mount_source(&host) != mount_source(&MountTable::read()?) {
            return Err(Error::OtherDirectory(root));
        }
        let mut scan = Self {
            root,
            host,
            volumes: Vec::new(),
            orphans: Vec::new(),
            directories,
            known: KnownHandles::default(),
            started,
        };
        scan.reconstruct();
        if scan.volumes.iter().any(|volume| volume.handle.is_none()) {
            for (device, id) in devices::tagged()? {
                scan.known.add_device(device.name, id.to_string());
            }
            scan.reconstruct();
        }
        if !scan.volumes.is_empty() {
            scan.find_orphans(&Wanted::default(), &Pods::read()?);
        }
        Ok(scan)
    }

    fn reconstruct(&mut self) {
        self.volumes = reconstruct(&self.directories, &self.host.index(), &self.known);
    }

    fn find_orphans(&mut self, wanted: &Wanted, pods: &Pods) {
        let mounts = self.host.index();
        let orphan_of = |volume| Orphan::of(volume, wanted, pods, &mounts);
        self.orphans = self.volumes.iter().filter_map(orphan_of).collect();
    }

    fn apply_demand(&mut self, demand: std::result::Result<Demand, String>) -> Result<()> {
        demand.iter().flat_map(|demand| &demand.handles).for_each(|handle| self.known.add(handle));
        self.reconstruct();
        self.find_orphans(&demand.as_ref().map(Wanted::from).unwrap_or_default(), &Pods::read()?);
        if self.orphans.is_empty() {
            return Ok(());
        }
        let subjects: Vec<_> =
            self.orphans.iter().map(|orphan| orphan.volume.mount_points().collect()).collect();
        let namespaces = Namespaces::read()?;
        if demand.as_ref().is_ok_and(|demand| !demand.pods.is_empty()) && namespaces.pods.is_empty()
        {
            return Err(Error::NoHostPid);
        }
        let modified = |path: &Path| files::modified(path).ok().flatten();
        // Kubelet recreates this socket at each start.
        let kubelet_started = modified(&self.root.join("pod-resources/kubelet.sock"));
        let holders = holders::find(&namespaces, &self.host.index(), &self.root, &subjects);
        for (orphan, holders) in self.orphans.iter_mut().zip(holders) {
            if let Err(why) = &demand {
                orphan.blocker = Some(Blocker::NoApi(why.clone()));
            }
            orphan.check_holders(&holders);
            orphan.check_kubelet(|stage| {
                stage.record.path.parent().and_then(modified) < kubelet_started
            });
        }
        Ok(())
    }

    pub fn unreadable_records(&self) -> Vec<Finding> {
        let remedy = "kubelet cannot take the volume down without it; restart kubelet while the Pod is wanted, or run `holdfast doctor --fix` once it has gone";
        let (kind, mut findings) = ("unreadable-record", Vec::new());
        for volume in &self.volumes {
            for record in volume.records() {
                let Err(defect) = &record.contents else { continue };
                let evidence = format!("kubelet's record {defect}");
                findings.push(volume.finding(kind, &record.path, &evidence, remedy));
            }
        }
        for (path, why) in &self.directories.failures {
            let remedy = "check the disk, and that this is a directory";
            findings.push(Finding::new(kind, path.to_string_lossy(), why, remedy));
        }
        findings
    }
}
