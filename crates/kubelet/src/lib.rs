//! This crate registers the agent with kubelet, and finds the mounts that kubelet has forgotten.
//! It has no client of the API server, and asks a [`Cluster`] instead.
//!
//! | Module | Job |
//! | --- | --- |
//! | `registration` | It registers Holdfast as a kubelet plugin. |
//! | `record`, `directories` | They read kubelet's files for the volumes of every CSI driver. |
//! | `reconstruction` | It proves which volume each directory belongs to. |
//! | `namespaces`, `holders` | They read the mount namespaces, and find who uses a volume. |
//! | `scan`, `orphans` | They find what no Pod wants, and decide whether it may be removed. |
//! | `drivers`, `cleanup` | They tear an orphan down through its driver. |
//! | `sweep` | It is the agent's loop, which scans, reports and cleans up. |
//! | `doctor` | It reports orphans and faults of mount propagation to a person. |

mod cleanup;
mod directories;
pub mod doctor;
mod drivers;
mod error;
mod holders;
mod namespaces;
mod orphans;
mod reconstruction;
mod record;
mod registration;
mod scan;
mod sweep;

pub use error::Error;
pub use record::{handle_hash, is_driver_name, sync_record};
pub use registration::{NotRegistered, Registration, default_endpoint};
pub use scan::Cluster;
pub use sweep::{Policy, Sweeper};

pub mod pluginregistration {
    #![allow(clippy::all, clippy::restriction)]
    tonic::include_proto!("pluginregistration");
}
