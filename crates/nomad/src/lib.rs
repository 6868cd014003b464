//! Holdfast on Nomad. Nomad speaks CSI itself; this adds what it leaves out.
//!
//! | Module | Job |
//! | --- | --- |
//! | `host_volume` | the plugin for dynamic host volumes, which needs nothing else here |
//! | `api`, `cluster` | Nomad's HTTP API, and that together with the agents |
//! | `link` | finding peers, and proving which node an agent is on |
//! | `ledger`, `liveness` | who owns an availability volume, and whether that node lives |
//! | `service` | CSI's controller calls, with the ledger kept in step |
//! | `claims` | getting Nomad to let go of lost nodes |
//! | `sweep` | the copies on nodes that have been away |
//! | `leftovers` | the mounts that Nomad leaves on such a node |
//! | `controller` | one replica, which runs all that |
//! | `overview` | the cluster, for the command line |

mod api;
mod claims;
mod cluster;
mod controller;
mod error;
pub mod host_volume;
mod leftovers;
mod link;
mod liveness;
mod overview;
mod owner_store;
mod service;
mod sweep;

pub use controller::Controller;
pub use error::Error;
pub use leftovers::clear_leftovers;
pub use link::TaskIntroducer;
pub use overview::Overview;
