//! This crate has what Holdfast does for Kubernetes beyond CSI, including the usual sidecars' work.
//!
//! | Module | Runs in | Job |
//! | --- | --- | --- |
//! | `controller`, `settings` | each controller | They run and configure one replica. |
//! | `link` | every process | It finds peers, and proves who they are. |
//! | `leader` | each controller | It elects the replica that runs the reconcilers. |
//! | `admission` | each controller | It places Pods with their volumes, and delays a drain for a move. |
//! | `failover`, `owner_record` | each controller | They store owners, and detect lost nodes. |
//! | `demand` | each controller, and `doctor` | It finds the volumes that a node's Pods need. |
//! | `reconcilers` | the leader | They handle claims, PVs, snapshots, standbys, capacity and nodes. |
//! | `moves`, `documents` | the leader | They define and store the plan of a move. |
//! | `watch`, `facts` | each controller | They cache a few facts of each object. |
//! | `events` | each controller | It writes events in the background. |
//! | `provision_request`, `sources` | the leader | They turn a claim into a request and a PV. |
//! | `overview` | `kubectl holdfast` | It joins the agents' report with claims. |
//! | `adoption` | `kubectl holdfast` | It gives volumes their claims and PVs back. |
//!
//! The modules `api`, `error`, `names`, `pods`, `quantity`, `snapshot_api`, `group_snapshot_api`
//! and `stopwatches` are helpers that these share.

mod admission;
pub mod adoption;
mod api;
mod controller;
mod demand;
mod documents;
mod error;
mod events;
mod facts;
mod failover;
mod group_snapshot_api;
mod leader;
mod link;
mod moves;
mod names;
pub mod overview;
mod owner_record;
mod pods;
mod provision_request;
mod quantity;
mod reconcilers;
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
pub use moves::{Phase as MovePhase, Request as MoveRequest, Status as MoveStatus};
pub use settings::{Gauges, Settings};

fn time_since(then: k8s_openapi::jiff::Timestamp) -> std::time::Duration {
    k8s_openapi::jiff::Timestamp::now().duration_since(then).try_into().unwrap_or_default()
}
