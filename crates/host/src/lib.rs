//! The lowest layer: system calls and programs, with no idea of what a volume is.
//!
//! Every call passes through one gate, which gives each failure its context and is where
//! tests inject faults. Nothing here decides whether an action is safe.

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

pub use block::{BlockDevice, DeviceNumber};
pub use error::{HostError, Result};
pub use expiring::ExpiringMap;
pub use lock::Lock;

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

/// The time since the kernel started. It is the same in every process, and never jumps.
pub fn uptime() -> std::time::Duration {
    sys::uptime()
}

/// Differs after each start of the kernel.
pub fn boot_id() -> Result<String> {
    let id = files::read("/proc/sys/kernel/random/boot_id".as_ref(), 64)?;
    Ok(String::from_utf8_lossy(&id.unwrap_or_default()).trim().to_owned())
}
