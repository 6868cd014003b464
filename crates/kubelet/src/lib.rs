//! One node's dealings with kubelet. It has no client of the API server: a [`Cluster`] answers for it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `registration` | telling kubelet of Holdfast |
//! | `record`, `directories` | reading what kubelet keeps for the volumes of every CSI driver |
//! | `reconstruction` | which volume each directory belongs to, and how that is proved |
//! | `scene`, `holders` | the node's mount namespaces, and who uses a volume in them |
//! | `survey`, `orphans` | what no Pod wants, and whether it may go |
//! | `drivers`, `cleanup` | taking it down through its driver |
//! | `sweep` | the agent's loop over all that |
//! | `doctor` | the same, and mount propagation, as findings for a person |

mod cleanup;
mod directories;
pub mod doctor;
mod drivers;
mod error;
mod holders;
mod orphans;
mod reconstruction;
mod record;
mod registration;
mod scene;
mod survey;
mod sweep;

pub use error::Error;
pub use record::{handle_hash, is_driver_name, sync_record};
pub use registration::{NotRegistered, Registration, default_endpoint};
pub use survey::Cluster;
pub use sweep::{Policy, Sweeper};

pub mod pluginregistration {
    #![allow(clippy::all, clippy::restriction)]
    tonic::include_proto!("pluginregistration");
}
