//! The lowest layer: system calls and programs, with no idea of what a volume is.
//!
//! Every call passes through one gate, which gives each failure its context and is where
//! tests inject faults. Nothing here decides whether an action is safe.

mod block;
pub mod bulk;
pub mod cgroup;
pub mod disk;
mod error;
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
mod step;
mod sys;

pub use block::{BlockDevice, DeviceNumber};
pub use error::{HostError, Result};
pub use lock::Lock;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Differs after each start of the kernel.
pub fn boot_id() -> Result<String> {
    let id = files::read("/proc/sys/kernel/random/boot_id".as_ref(), 64)?;
    Ok(String::from_utf8_lossy(&id.unwrap_or_default()).trim().to_owned())
}
