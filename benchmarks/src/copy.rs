//! Moving a volume between two agents over the peer link, beside a plain TCP copy of its bytes.
//! Both start from a cold cache, and end when the bytes are on disk.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_control::AgentRegistry;
use holdfast_csi::{CallMetrics, Plugin};
use holdfast_engine::{Deletion, Engine, MountRequest, Settings};
use holdfast_model::parameters::Parameters;
use holdfast_model::{
    CreateRequest, DEFAULT_POOL, Ownership, ReplicaStatus, SizeRange, VolumeId, WantedAccess,
};
use holdfast_peer::agent::{self, ControllerLink};
use holdfast_peer::link::{Authority, Identity, Peer};
use holdfast_peer::proto::Source;
use holdfast_pools::{Location, Overcommit, PoolSpec, Pools, Reserve};
use tokio::runtime::Runtime;

use crate::first_mount::program;
use crate::timing::{self, Samples};

const ROUNDS: usize = 5;
const DATA_MEBIBYTES: usize = 1024;

struct Node {
    engine: Arc<Engine>,
    address: String,
}

fn identity(authority: &Authority, peer: Peer) -> Result<Identity> {
    let identity = Identity::default();
    identity.replace(authority.credentials(peer, &[])?);
    Ok(identity)
}

async fn start(
    name: &str,
    scratch: &Path,
    authority: &Authority,
    directory: &AgentRegistry,
) -> Result<Node> {
    let mut spec = PoolSpec::new(DEFAULT_POOL.into(), Location::Directory(scratch.join(name)));
    (spec.reserve, spec.overcommit) =
        (Reserve::Bytes(0), Overcommit::new(1000).context("no such overcommit")?);
    let settings =
        Settings { io_cgroup: None, mount_roots: Vec::new(), lock_timeout: Duration::from_secs(5) };
    let engine = Arc::new(Engine::new(Pools::new(vec![spec], &scratch.join("state")), settings));
    engine.prepare_pool(DEFAULT_POOL)?;
    let metrics = CallMetrics::register(&mut Default::default());
    let plugin = Plugin {
        before_mount: None,
        remote_sources: None,
        engine: Arc::clone(&engine),
        node_id: name.into(),
        metrics,
        controller_link: None,
        changes: Default::default(),
        late_failures: Default::default(),
        uploads: Default::default(),
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(agent::serve(
        plugin.into(),
        listener,
        ControllerLink::new(
            name.into(),
            identity(authority, Peer::Node(name))?,
            Duration::ZERO,
            Default::default(),
        ),
        None,
    ));
    directory.locate(name, Some(address));
    while directory.agent(name).is_err() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(Node { engine, address: address.to_string() })
}

fn write_data(path: &Path, mebibytes: usize) -> Result<()> {
    let mut file = File::create(path)?;
    let part: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    (0..mebibytes).try_for_each(|_| file.write_all(&part))?;
    Ok(file.sync_all()?)
}

fn make_volume(
    engine: &Engine,
    scratch: &Path,
    gibibytes: u64,
    data_mebibytes: usize,
) -> Result<VolumeId> {
    let size = SizeRange { required: gibibytes.checked_mul(1 << 30), limit: None };
    let parameters =
        Parameters::parse([("failoverMode", "availability"), ("provisioning", "thin")])?;
    let request = CreateRequest {
        name: "v".into(),
        source: None,
        size,
        access: WantedAccess::Filesystem(None),
        parameters,
    };
    let path = scratch.join("source");
    let mount = MountRequest::at(path.clone());
    let id = engine.create_mounted(&request, &mount)?.record().id;
    write_data(&path.join("data"), data_mebibytes)?;
    engine.unmount(id, None)?;
    Ok(id)
}

async fn copy(directory: &AgentRegistry, id: VolumeId, address: &str) -> Result<()> {
    let (ownership, target) = (Ownership::first(id), directory.agent("to")?);
    let sealed = directory.agent("from")?.seal(id, ownership, "to").await?;
    let source = || Some(Source { node: "from".into(), address: address.into() });
    while !target.prepare(&sealed, ownership, false, source()).await?.1.is_complete() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// The volume is idle, so that this measures the first round. A mounted one would show in the
/// target's mount table too.
async fn copy_ahead(directory: &AgentRegistry, id: VolumeId, address: &str) -> Result<()> {
    let (ownership, from) = (Ownership::first(id), directory.agent("from")?);
    let ReplicaStatus::Current(volume) =
        from.reconcile(id, ownership, &Parameters::default()).await?
    else {
        anyhow::bail!("the source does not have the volume");
    };
    while !from.offer(id, ownership, "to").await?.has_caught_up {
        let source = Source { node: "from".into(), address: address.into() };
        directory.agent("to")?.copy_ahead(&volume, ownership, source).await?;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    copy(directory, id, address).await
}

fn copy_plainly(from: &Path, to: &Path) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut socket, mut source) = (TcpStream::connect(listener.local_addr()?)?, File::open(from)?);
    std::thread::spawn(move || std::io::copy(&mut source, &mut socket));
    let mut target = File::create(to)?;
    std::io::copy(&mut listener.accept()?.0, &mut target)?;
    Ok(target.sync_all()?)
}

pub fn run(scratch: &Path) -> Result<()> {
    let runtime = Runtime::new()?;
    let (certificate, key) = Authority::generate()?;
    let authority = Authority::open(&certificate, &key, Duration::from_secs(3600))?;
    let directory = AgentRegistry::new(identity(&authority, Peer::Controller)?);
    let from = runtime.block_on(start("from", scratch, &authority, &directory))?;
    let to = runtime.block_on(start("to", scratch, &authority, &directory))?;
    let (plain, copied) = (scratch.join("plain"), scratch.join("copied"));
    write_data(&plain, DATA_MEBIBYTES)?;
    let mut samples = Samples::default();
    for _ in 0..ROUNDS {
        program("dd".as_ref(), "if=plain iflag=nocache count=0", scratch)?;
        samples.time("plain", || copy_plainly(&plain, &copied))?;
        std::fs::remove_file(&copied)?;
        for (name, gibibytes, data) in [
            ("full", 2, DATA_MEBIBYTES),
            ("ahead", 2, DATA_MEBIBYTES),
            ("small", 1, 128),
            ("large", 100, 128),
        ] {
            let id = make_volume(&from.engine, scratch, gibibytes, data)?;
            samples.time(name, || match name {
                "ahead" => runtime.block_on(copy_ahead(&directory, id, &from.address)),
                _ => runtime.block_on(copy(&directory, id, &from.address)),
            })?;
            [&from, &to]
                .into_iter()
                .try_for_each(|node| node.engine.delete(id, &Deletion::Purge).map(drop))?;
        }
    }
    let medians: Vec<_> = samples.medians().map(|(_, time)| time).collect();
    let [plain, full, ahead, small, large] = medians[..] else {
        anyhow::bail!("nothing was measured")
    };
    timing::heading(
        "Move a volume with 1 GiB of data (0.85 of the speed is 1.18 of the time)",
        "plain TCP",
        "holdfast",
    );
    timing::row("sealed", plain, full, 1.0 / 0.85);
    timing::row("in rounds", plain, ahead, 1.0 / 0.85);
    timing::heading("Move a volume with 128 MiB of data", "of 1 GiB", "of 100 GiB");
    timing::row("copy", small, large, 1.5);
    Ok(())
}
