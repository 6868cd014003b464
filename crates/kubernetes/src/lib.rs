//! What Holdfast does for Kubernetes beyond CSI: the work of the usual sidecars.
//!
//! | Module | Runs in | Job |
//! | --- | --- | --- |
//! | `controller` | each controller | one replica, which runs what follows |
//! | `link` | every process | finding peers, and proving who they are |
//! | `leader` | each controller | choosing the replica that runs the loops |
//! | `admission` | each controller | placing Pods with their volumes |
//! | `failover` | each controller | who owns a volume, and whether that node is lost |
//! | `demand` | each controller, and `doctor` | which volumes a node's Pods need |
//! | `loops` | the leader | claims, PVs, snapshots, capacity, node labels and lost nodes |
//! | `watch`, `facts` | each controller | the caches, and what they keep of each object |
//! | `provision_request`, `sources` | the leader | from a claim and its source to a request and a PV |
//! | `overview` | `kubectl holdfast` | the agents' report, joined with claims |
//! | `adoption` | `kubectl holdfast` | claims and PVs for volumes that have lost them |

mod admission;
pub mod adoption;
mod api;
mod controller;
mod demand;
mod error;
mod events;
mod facts;
mod failover;
mod leader;
mod link;
mod loops;
mod names;
pub mod overview;
mod owner_record;
mod pods;
mod provision_request;
mod quantity;
mod settings;
mod snapshot_api;
mod sources;
mod stopwatches;
mod watch;

pub use admission::{Admission, MissingClaims, Rules};
pub use controller::Controller;
pub use demand::DirectCluster;
pub use error::Error;
pub use link::ClusterIntroducer;
pub use settings::{Gauges, Settings};
