//! This module removes the mounts that Nomad leaves behind.
//!
//! When a client that was down comes back with no reboot, Nomad stops its tasks and its agent at
//! the same moment, and never unpublishes their volumes.

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_csi::{Kind, status_of};
use holdfast_engine::{Caller, Engine, VolumeStatus, staged_device};
use holdfast_host::processes;
use holdfast_model::VolumeId;
use holdfast_peer::agent::{self, ControllerLink};
use holdfast_peer::link::require_node;
use holdfast_peer::proto::workloads_server::Workloads;
use holdfast_peer::proto::{Demand, DemandRequest, Empty, NodeNews};
use holdfast_pools::devices::DeviceSet;
use tonic::{Request, Response, Status};

use crate::cluster::Cluster;

const BACKOFF: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(60);

/// This is a volume that Nomad has mounted, and that no task uses.
struct IdleVolume {
    id: VolumeId,
    /// Each target path comes with the id of its allocation.
    publishes: Vec<(PathBuf, String)>,
    stages: Vec<PathBuf>,
}

/// Returns `NAME` from a path that ends in `FOLDER/NAME/VOLUME/MODE`.
fn name_under<'a>(folder: &str, path: &'a Path) -> Option<&'a str> {
    let named = path.ancestors().nth(2)?;
    named.parent()?.ends_with(folder).then(|| named.file_name()?.to_str())?
}

impl IdleVolume {
    fn of(volume: &VolumeStatus) -> Self {
        let paths = || volume.mounts.iter().map(|mount| mount.path.as_path());
        let publish =
            |path: &Path| Some((path.to_owned(), name_under("per-alloc", path)?.to_owned()));
        let stage = |path: &Path| {
            let staging = path.parent().filter(|up| staged_device(up) == path).unwrap_or(path);
            name_under("staging", staging).map(|_| staging.to_owned())
        };
        Self {
            id: volume.id,
            publishes: paths().filter_map(publish).collect(),
            stages: paths().filter_map(stage).collect(),
        }
    }
}

fn find_idle(engine: &Engine) -> holdfast_engine::Result<Vec<IdleVolume>> {
    let mounted = engine.list(None, usize::MAX, |volume| !volume.mounts.is_empty())?.volumes;
    if mounted.is_empty() {
        return Ok(Vec::new());
    }
    let own: HashSet<_> =
        mounted.iter().flat_map(|volume| &volume.mounts).map(|mount| &mount.path).collect();
    let (namespaces, mut idle) = (processes::namespaces()?, Vec::new());
    // A container that binds the host's root shows Holdfast's own mounts under some prefix.
    let is_own = |path: &Path| {
        path.ancestors().any(|top| {
            path.strip_prefix(top).is_ok_and(|rest| own.contains(&Path::new("/").join(rest)))
        })
    };
    let task_mounts: Vec<_> = namespaces
        .iter()
        .flat_map(|namespace| namespace.table.iter())
        .filter(|mount| !is_own(&mount.path))
        .collect();
    for volume in mounted.iter().map(IdleVolume::of) {
        if volume.stages.is_empty() && volume.publishes.is_empty() {
            continue;
        }
        let device_set = DeviceSet::of(volume.id)?;
        if !task_mounts.iter().any(|mount| device_set.is_in(mount)) {
            idle.push(volume);
        }
    }
    Ok(idle)
}

/// Removes the mounts that no allocation claims. That is safe because an allocation claims a volume
/// before it mounts it, and a publish stages again if it must.
fn tear_down(
    engine: &Engine,
    volume: &IdleVolume,
    claimants: &[String],
) -> holdfast_engine::Result<()> {
    for (path, allocation) in
        volume.publishes.iter().filter(|(_, allocation)| !claimants.contains(allocation))
    {
        tracing::warn!(volume = %volume.id, allocation, "unpublishing what Nomad has left behind");
        engine.unpublish(Some(volume.id), path, Caller::ThisProcess)?;
    }
    let mut stages = volume.stages.iter().filter(|_| claimants.is_empty());
    stages.try_for_each(|path| engine.unstage(volume.id, path, Caller::ThisProcess))
}

async fn blocking<T: Send + 'static>(
    engine: &Arc<Engine>,
    work: impl FnOnce(&Engine) -> holdfast_engine::Result<T> + Send + 'static,
) -> Result<T, Status> {
    agent::blocking(engine, |engine| work(engine).map_err(|error| status_of(Kind::Unmount, &error)))
        .await
}

async fn sweep(engine: &Arc<Engine>, controller_link: &ControllerLink) -> Result<(), Status> {
    let mut outcome = Ok(());
    for volume in blocking(engine, find_idle).await? {
        let claimants = controller_link.ask_demand(vec![volume.id.to_string()]).await?.pods;
        let torn_down = blocking(engine, move |engine| tear_down(engine, &volume, &claimants));
        outcome = outcome.and(torn_down.await);
    }
    outcome
}

/// Sweeps for leftover mounts on an agent, most often just after its start.
pub async fn clear_leftovers(engine: Arc<Engine>, controller_link: ControllerLink) -> Infallible {
    controller_link.enrolled().await;
    let mut pause = BACKOFF.start;
    loop {
        if let Err(status) = sweep(&engine, &controller_link).await {
            tracing::warn!(
                error = status.message(),
                "mounts that Nomad may have left stay for now"
            );
        }
        tokio::time::sleep(pause).await;
        pause = pause.mul_f32(1.3).min(BACKOFF.end);
    }
}

#[tonic::async_trait]
impl Workloads for Cluster {
    async fn read(&self, request: Request<DemandRequest>) -> tonic::Result<Response<Demand>> {
        let DemandRequest { node, hashes: volumes } = request.get_ref();
        require_node(&request, node)?;
        let mut demand = Demand::default();
        for id in volumes.iter().filter_map(|id| VolumeId::parse(id)) {
            let mut claimants = self.nomad.claimants_of(id).await?;
            claimants.retain(|one| one.node_name == *node && !one.has_ended());
            demand.pods.extend(claimants.into_iter().map(|one| one.id));
        }
        Ok(Response::new(demand))
    }

    async fn tell(&self, _: Request<NodeNews>) -> tonic::Result<Response<Empty>> {
        Err(Status::unimplemented("Nomad takes no events"))
    }
}
