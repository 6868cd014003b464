//! Each operation among 1,000 volumes, beside the same among 10. It calls the engine itself,
//! so that the fixed cost of a process or a gRPC call hides nothing.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_engine::{Caller, Deletion, Engine, MountRequest, Settings, Sharing};
use holdfast_model::parameters::Parameters;
use holdfast_model::{CreateRequest, DEFAULT_POOL, SizeRange, VolumeId, WantedAccess};
use holdfast_pools::{Location, PoolSpec, Pools, Reserve};

use crate::first_mount::program;
use crate::timing::{self, Samples};

const FILESYSTEM: WantedAccess = WantedAccess::Filesystem(None);
const ROUNDS: usize = 41;
const TARGET: f64 = 1.5;
const UNTIL_NEXT_CHECK: Duration = Duration::from_millis(25);

struct Node {
    engine: Engine,
    directory: PathBuf,
    volumes: Vec<VolumeId>,
}

fn mebibytes(count: u64) -> SizeRange {
    SizeRange { required: count.checked_mul(1 << 20), limit: None }
}

pub fn engine_in(directory: &Path) -> Result<Engine> {
    let mut spec = PoolSpec::new(DEFAULT_POOL.into(), Location::Directory(directory.join("pool")));
    spec.reserve = Reserve::Bytes(0);
    let lock_timeout = Duration::from_secs(60);
    let settings = Settings { io_cgroup: None, mount_roots: Vec::new(), lock_timeout };
    let engine = Engine::new(Pools::new(vec![spec], &directory.join("state")), settings);
    engine.prepare_pool(DEFAULT_POOL)?;
    Ok(engine)
}

impl Node {
    /// Half of the volumes are thick and half thin.
    fn with_volumes(scratch: &Path, count: usize) -> Result<Self> {
        let directory = scratch.join(count.to_string());
        let engine = engine_in(&directory)?;
        std::fs::create_dir(directory.join("pods"))?;
        let mut node = Self { engine, directory, volumes: Vec::new() };
        for (index, provisioning) in (0..count).zip(["thick", "thin"].into_iter().cycle()) {
            node.volumes.push(node.create(&index.to_string(), provisioning)?);
        }
        Ok(node)
    }

    fn create(&self, name: &str, provisioning: &str) -> Result<VolumeId> {
        let parameters = Parameters::parse([("provisioning", provisioning)])?;
        let request = CreateRequest {
            name: name.into(),
            source: None,
            size: mebibytes(8),
            access: FILESYSTEM,
            parameters,
        };
        Ok(self.engine.create(&request)?.record().id)
    }

    fn at(&self, name: &str) -> MountRequest {
        MountRequest::at(self.directory.join(name))
    }

    /// In parallel, since most of the time goes in waiting for the kernel.
    fn for_each_volume(&self, work: impl Fn(VolumeId) -> Result<()> + Sync) -> Result<()> {
        std::thread::scope(|scope| {
            let parts = self.volumes.chunks(64);
            let threads: Vec<_> = parts
                .map(|part| scope.spawn(|| part.iter().copied().try_for_each(&work)))
                .collect();
            threads.into_iter().try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }

    /// Times a call just after a check that the pool responds. Otherwise the length of the call
    /// before it would decide whether it pays for such a check.
    fn time<T, E: Into<anyhow::Error>>(
        &self,
        samples: &mut Samples,
        name: &'static str,
        call: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        std::thread::sleep(UNTIL_NEXT_CHECK);
        self.engine.confirm(*self.volumes.first().context("the node has no volume")?)?;
        samples.time(name, call)
    }

    fn life_cycle(&self, samples: &mut Samples) -> Result<()> {
        self.life_cycle_for(Caller::ThisProcess, samples)
    }

    fn life_cycle_for(&self, caller: Caller, samples: &mut Samples) -> Result<()> {
        let engine = &self.engine;
        let [stage, target] = ["stage", "target"]
            .map(|name| MountRequest { caller, ..self.at(&format!("pods/{name}")) });
        let change = Parameters::parse([("readAhead", "64Ki")])?;
        let id = self.time(samples, "create", || self.create("measured", "thick"))?;
        self.time(samples, "get", || engine.status(id))?;
        self.time(samples, "stage", || engine.stage(id, FILESYSTEM, &stage))?;
        self.time(samples, "publish", || {
            engine.publish(id, FILESYSTEM, &stage.path, Sharing::Shared, &target)
        })?;
        self.time(samples, "stats", || engine.stats(id, &target.path))?;
        self.time(samples, "modify", || engine.modify(id, &change))?;
        self.time(samples, "expand", || engine.expand(id, mebibytes(16), None))?;
        self.time(samples, "unpublish", || engine.unpublish(Some(id), &target.path, caller))?;
        self.time(samples, "unstage", || engine.unstage(id, &stage.path, caller))?;
        self.time(samples, "delete", || engine.delete(id, &Deletion::AsConfigured))?;
        Ok(())
    }

    fn surveys(&self, samples: &mut Samples) -> Result<()> {
        // Then the first call checks that the pool responds, and the second relies on that.
        std::thread::sleep(UNTIL_NEXT_CHECK);
        for name in ["capacity", "capacity, at once again"] {
            samples.time(name, || self.engine.capacity_for(FILESYSTEM, &Parameters::default()))?;
        }
        samples.time("list, for each volume", || self.engine.list(None, usize::MAX, |_| true))?;
        Ok(())
    }

    /// From starting the program until its socket takes a connection, which is after recovery.
    fn start_agent(&self, holdfast: &Path) -> Result<f64> {
        let (mut samples, socket) = (Samples::default(), self.directory.join("csi.sock"));
        for _ in 0..5 {
            let mut agent = samples.time("start", || -> Result<_> {
                let mut command = Command::new(holdfast);
                command.args(crate::FILE_POOL.split(' ')).args(["node", "--endpoint"]).arg(&socket);
                let mut agent =
                    command.current_dir(&self.directory).stderr(Stdio::null()).spawn()?;
                while UnixStream::connect(&socket).is_err() {
                    ensure!(agent.try_wait()?.is_none(), "the agent has ended");
                    std::thread::sleep(Duration::from_millis(1));
                }
                Ok(agent)
            })?;
            agent.kill().and_then(|()| agent.wait())?;
        }
        Ok(samples.medians().next().map_or(f64::NAN, |(_, median)| median))
    }

    /// The caller is in another mount namespace, as kubelet is to an agent.
    fn measure_for_a_neighbour(&self, samples: &mut Samples) -> Result<()> {
        let mut neighbour = Command::new("unshare")
            .args(["--mount", "--propagation", "unchanged", "sh", "-c", "echo; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        neighbour.stdout.take().context("it has no output")?.read_exact(&mut [0])?;
        let caller = Caller::Process(neighbour.id());
        let measured = (0..ROUNDS).try_for_each(|_| self.life_cycle_for(caller, samples));
        neighbour.wait()?;
        measured
    }

    /// The mount table is the namespace's, so two nodes cannot take turns here.
    fn measure_while_mounted(&self, holdfast: &Path) -> Result<(Samples, f64)> {
        let mut samples = Samples::default();
        let measured = self
            .for_each_volume(|id| Ok(self.engine.mount(id, &self.at(&id.to_string()))?))
            .and_then(|()| self.measure_for_a_neighbour(&mut samples))
            .and_then(|()| (0..ROUNDS).try_for_each(|_| self.surveys(&mut samples)))
            .and_then(|()| self.start_agent(holdfast));
        self.for_each_volume(|id| Ok(self.engine.unmount(id, None).map(drop)?))?;
        measured.map(|start| (samples, start))
    }
}

fn report(title: &str, [few, many]: [Samples; 2]) {
    timing::heading(title, "among 10", "among 1,000");
    for ((name, base), (_, measured)) in few.medians().zip(many.medians()) {
        let (few, many) = if name.ends_with("each volume") { (10.0, 1000.0) } else { (1.0, 1.0) };
        timing::row(name, base / few, measured / many, TARGET);
    }
}

pub fn run(holdfast: &Path, scratch: &Path) -> Result<()> {
    let nodes = [Node::with_volumes(scratch, 10)?, Node::with_volumes(scratch, 1000)?];
    let mut samples = <[Samples; 2]>::default();
    for measure in [Node::life_cycle, Node::surveys] {
        for _ in 0..ROUNDS {
            nodes
                .iter()
                .zip(&mut samples)
                .try_for_each(|(node, samples)| measure(node, samples))?;
        }
    }
    report("One operation among other volumes", samples);
    let [few, many] = &nodes;
    let idle = many.start_agent(holdfast)?;
    program(
        "mount".as_ref(),
        &format!("--bind --make-shared {0} {0}", scratch.display()),
        "/".as_ref(),
    )?;
    let ((few, _), (many, mounted)) =
        (few.measure_while_mounted(holdfast)?, many.measure_while_mounted(holdfast)?);
    program("umount".as_ref(), &scratch.to_string_lossy(), "/".as_ref())?;
    report("The same, with all of them mounted", [few, many]);
    timing::limit_heading("An agent's start with 1,000 volumes");
    timing::limit_row("none mounted", idle, 1000.0, "ms");
    timing::limit_row("all mounted", mounted, 1000.0, "ms");
    Ok(())
}
