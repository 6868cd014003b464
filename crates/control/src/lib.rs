//! This crate is the controller's side of a cluster, for any orchestrator.
//!
//! The controller connects to every agent, keeps their latest states in an [`AgentRegistry`], and
//! sends each call to the node that has the volume's pool. It stores nothing: the pools and the
//! orchestrator hold all state.
//!
//! | Module | Job |
//! | --- | --- |
//! | `agent_client`, `registry` | They call one agent, and know which agent has which pool. |
//! | `backups` | It finds an agent that can reach a backup, and lists backups through it. |
//! | `groups` | It sends the calls about a group snapshot to the node of its volumes. |
//! | `placement` | It decides whether volumes fit on a node. |
//! | `liveness` | It decides whether a node is lost. |
//! | `migration` | It moves a volume, or replaces a lost one. |
//! | `standby` | It gives volumes their standbys, and orders the commits. |
//! | `tombstones` | It finishes the deletes that a node has missed. |
//! | `router` | It serves CSI's controller calls for the whole cluster. |
//! | `report` | It gathers all pools and volumes for the command line. |

mod agent_client;
mod backups;
mod groups;
pub mod liveness;
pub mod migration;
pub mod placement;
mod registry;
pub mod report;
mod router;
pub mod standby;
pub mod tombstones;

pub use agent_client::AgentClient;
pub use groups::common_holder;
pub use registry::{AgentRegistry, Unroutable};
pub use router::Router;
