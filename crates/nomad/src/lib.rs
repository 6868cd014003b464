//! This crate runs Holdfast on Nomad. Nomad speaks CSI itself, and the crate adds what it leaves
//! out.
//!
//! | Module | Job |
//! | --- | --- |
//! | `host_volume` | It is the plugin for dynamic host volumes, and needs nothing else here. |
//! | `api`, `cluster` | They call Nomad's HTTP API, and discover the agents through it. |
//! | `link` | It finds peers, and proves which node an agent is on. |
//! | `owner_store` | It keeps owner records and tombstones in Nomad's variables. |
//! | `liveness` | It decides whether the node that has a pool is lost. |
//! | `service`, `groups` | They serve CSI's controller calls, and keep the owner records up to date. |
//! | `retry` | It repeats a call that has met a busy node or another writer. |
//! | `claims` | It makes Nomad release the claims of lost nodes. |
//! | `sweep` | It reconciles the copies on nodes that have been away. |
//! | `leftovers` | It removes the mounts that Nomad leaves on such a node. |
//! | `controller` | It runs one replica of the controller. |
//! | `standbys` | It gives volumes their standbys. |
//! | `moves`, `promotion` | They move a volume, or promote its standby, for the command line. |
//! | `overview` | It reports on the cluster for the command line. |

mod api;
mod claims;
mod cluster;
mod controller;
mod error;
mod groups;
pub mod host_volume;
mod leftovers;
mod link;
mod liveness;
mod moves;
mod overview;
mod owner_store;
mod promotion;
mod retry;
mod service;
mod standbys;
mod sweep;

pub use controller::Controller;
pub use error::Error;
pub use leftovers::clear_leftovers;
pub use link::TaskIntroducer;
pub use overview::Overview;
pub use promotion::{Promotable, PromotedVolume};
