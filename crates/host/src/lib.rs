//! The lowest layer: system calls and programs, with no idea of what a volume is.
//!
//! Every call passes through one gate, which gives each failure its context and is where
//! tests inject faults. Nothing here decides whether an action is safe.

mod block;
pub mod cgroup;
mod error;
#[cfg(feature = "fault-injection")]
mod faults;
pub mod files;
pub mod filesystem;
pub mod image;
mod lock;
pub mod loop_device;
pub mod mount;
pub mod mount_table;
pub mod processes;
mod program;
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
