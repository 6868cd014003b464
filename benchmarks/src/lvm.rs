//! LVM pools, in a virtual machine that has three blank disks.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_engine::{Engine, Prefer, Settings};
use holdfast_model::parameters::Parameters;
use holdfast_model::{DEFAULT_POOL, WantedAccess};
use holdfast_pools::{Location, Overcommit, PoolSpec, Pools};

use crate::first_mount::program;
use crate::timing::{self, Samples};

const ROUNDS: usize = 15;
const SCRATCH: &str = "/run/bench";
/// It comes first in the machine's PATH.
const COUNTING_LVM: &str = "/run/bin/lvm";

pub fn run(holdfast: &Path) -> Result<()> {
    let scratch = Path::new(SCRATCH);
    std::fs::create_dir_all(scratch.join("by-hand"))?;
    // Programs are slow to load from the host's files.
    std::fs::copy(holdfast, scratch.join("holdfast"))?;
    let tool = |name: &str, words: &str| program(name.as_ref(), words, scratch);
    let holdfast = |words: &str| {
        let settings = "--config /dev/null --pool default=lvm:pool --state-dir state";
        program(&scratch.join("holdfast"), &format!("{settings} {words}"), scratch)
    };
    tool("vgcreate", "pool /dev/vda /dev/vdb")?;
    holdfast("pool list")?;
    timing::heading("Create and mount 1 GiB of ext4 on LVM", "3 programs", "holdfast");
    tool("lvcreate", "--yes --type thin-pool --name theirs --size 1G --stripes 2 pool")?;
    for (provisioning, how) in [
        ("thick", "--size 1G --stripes 2 pool"),
        ("thin", "--virtualsize 1G --thinpool pool/theirs"),
    ] {
        let mut samples = Samples::default();
        for _ in 0..ROUNDS {
            samples.time("programs", || {
                tool("lvcreate", &format!("--yes --name plain {how}"))?;
                tool("mkfs.ext4", "-q -F /dev/pool/plain")?;
                tool("mount", "/dev/pool/plain by-hand")
            })?;
            tool("umount", "by-hand")?;
            tool("lvremove", "--force pool/plain")?;
            let create = format!(
                "volume create v --size 1Gi --mount mounted -p provisioning={provisioning}"
            );
            samples.time(provisioning, || holdfast(&create))?;
            ["volume unmount v", "volume delete v", "pool wipe"]
                .into_iter()
                .try_for_each(|words| holdfast(words).map(drop))?;
        }
        let mut medians = samples.medians();
        let (_, base) = medians.next().context("nothing was measured")?;
        medians.for_each(|(name, measured)| timing::row(name, base, measured, 1.25));
    }

    tool("mkfs.ext4", "-q -E lazy_itable_init=0 /dev/vdc")?;
    tool("mount", "--mkdir /dev/vdc bare")?;
    crate::data_path::run("I/O on LVM", scratch, &holdfast, "stripes=1")?;

    holdfast("volume create v --size 1Gi --mount mounted -p provisioning=thin")?;
    let (engine, thin) = (engine_in(scratch)?, ("provisioning", "thin"));
    crate::snapshots::compare_sizes("A thin volume that holds 64 MiB", &engine, scratch, thin)?;
    count_commands(&engine, scratch)
}

fn engine_in(scratch: &Path) -> Result<Engine> {
    let mut spec =
        PoolSpec::new(DEFAULT_POOL.into(), Location::Group { name: "pool".into(), disks: None });
    spec.overcommit = Overcommit::new(1000).context("no such overcommit")?;
    let settings =
        Settings { io_cgroup: None, mount_roots: Vec::new(), lock_timeout: Duration::from_secs(5) };
    Ok(Engine::new(Pools::new(vec![spec], &scratch.join("state")), settings))
}

fn count_commands(engine: &Engine, scratch: &Path) -> Result<()> {
    std::fs::write(
        COUNTING_LVM,
        format!("#!/bin/sh\necho >>{SCRATCH}/count\nexec /usr/sbin/lvm \"$@\"\n"),
    )?;
    std::fs::set_permissions(COUNTING_LVM, PermissionsExt::from_mode(0o755))?;
    let id = engine.resolve("v", Prefer::Ready)?;
    let calls: [(&str, &dyn Fn() -> holdfast_engine::Result<()>); 4] = [
        ("list", &|| engine.list(None, usize::MAX, |_| true).map(drop)),
        ("capacity", &|| {
            engine.capacity_for(WantedAccess::Block, &Parameters::default()).map(drop)
        }),
        ("stats", &|| engine.stats(id, &scratch.join("mounted")).map(drop)),
        ("the sweep, to compare", &|| engine.review_pool(DEFAULT_POOL)),
    ];
    println!("\nLVM commands that a call runs");
    for (name, call) in calls {
        std::fs::write(scratch.join("count"), "")?;
        call()?;
        println!("{name:<22}{:>4}", std::fs::read(scratch.join("count"))?.len());
    }
    Ok(())
}
