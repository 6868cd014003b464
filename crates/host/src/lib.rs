//! This crate makes Holdfast's system calls and runs its programs. It knows nothing of volumes.
//!
//! Calls pass through `step`, which adds context to each failure and lets tests inject faults.
//! Nothing here decides whether an action is safe.
//!
//! | Modules | Job |
//! | --- | --- |
//! | `block`, `disk`, `loop_device`, `mapper`, `lvm`, `luks` | They manage block devices. |
//! | `filesystem`, `mount`, `mount_table` | They format, grow, freeze and mount filesystems. |
//! | `files`, `image`, `reflink`, `bulk` | They handle small files, and the data of volumes. |
//! | `tracking` | It tracks the changed blocks of a device. |
//! | `program`, `container`, `processes`, `cgroup` | They run, move, inspect and limit processes. |
//! | `stall`, `requirements` | They detect hung storage, and what the node lacks. |
//! | `lock`, `socket`, `expiring` | They provide file locks, Unix sockets and an expiring map. |
//! | `step`, `error`, `faults`, `sys` | They wrap the calls. Only `sys` has `unsafe`. |

mod block;
pub mod bulk;
pub mod cgroup;
mod container;
pub mod disk;
mod error;
mod expiring;
#[cfg(feature = "fault-injection")]
mod faults;
pub mod files;
pub mod filesystem;
pub mod image;
mod lock;
pub mod loop_device;
pub mod luks;
pub mod lvm;
pub mod mapper;
pub mod mount;
pub mod mount_table;
pub mod processes;
mod program;
pub mod reflink;
pub mod requirements;
pub mod socket;
pub mod stall;
mod step;
mod sys;
pub mod tracking;

pub use block::{BlockDevice, DeviceNumber};
pub use error::{HostError, Result};
pub use expiring::ExpiringMap;
pub use lock::Lock;
pub use sys::{limit_heaps, release_freed_memory, uptime};

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Lets this process open as many files as its hard limit allows.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    // Some programs close every possible descriptor when they start, and children inherit this.
    const ENOUGH: u64 = 1 << 16;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(ENOUGH, |hard| hard.min(ENOUGH));
    if current.is_some_and(|soft| soft < wanted)
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
    {
        tracing::warn!(%error, "the limit on open files stays as it is");
    }
}

/// Returns an id that differs after each boot.
pub fn boot_id() -> Result<String> {
    let id = files::read("/proc/sys/kernel/random/boot_id".as_ref(), 64)?;
    Ok(String::from_utf8_lossy(&id.unwrap_or_default()).trim().to_owned())
}

/// Keeps this thread, and those that it starts, to so many processors. Libraries that start a
/// thread and its buffers for each processor then need little memory on a large node.
pub fn limit_processors(count: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
    let Ok(allowed) = sched_getaffinity(None) else { return };
    // Processes that begin on different processors do not all end up on the first ones.
    let (here, mut chosen) = (sched_getcpu(), CpuSet::new());
    let candidates = (here..CpuSet::MAX_CPU).chain(0..here).filter(|cpu| allowed.is_set(*cpu));
    candidates.take(count).for_each(|cpu| chosen.set(cpu));
    if let Err(error) = sched_setaffinity(None, &chosen) {
        tracing::warn!(%error, "all processors stay in use");
    }
}
