//! This crate serves the Container Storage Interface for one node. It translates calls for the
//! engine, and decides nothing about volumes.
//!
//! | Module | Job |
//! | --- | --- |
//! | `connections` | It serves HTTP and gRPC on a bounded number of connections. |
//! | `server`, `metrics` | They dispatch, log and measure every call. |
//! | `identity`, `controller`, `snapshots`, `groups`, `node` | They implement the CSI calls. |
//! | `requests`, `responses` | They convert between CSI messages and the engine's types. |
//! | `codes` | It chooses the gRPC code for each error. |
//! | `late_failures` | It keeps the failure of a snapshot whose caller had stopped waiting. |
//! | `backups`, `uploads` | They answer the snapshot calls that concern a backup, which outlasts its call. |
//! | `owner` | It checks that this node may mount a volume. |
//! | `topology` | It describes nodes and pools as topology segments. |

mod backups;
mod codes;
pub mod connections;
mod controller;
mod groups;
mod identity;
mod late_failures;
mod metrics;
mod node;
pub mod owner;
mod requests;
mod responses;
mod server;
mod snapshots;
pub mod topology;
mod uploads;

use std::sync::Arc;

use holdfast_engine::Engine;
use tokio::sync::watch;

pub use backups::snapshots as backup_snapshots;
pub use codes::{Kind, status_of};
pub use controller::{controller_capabilities, create_request, page_size};
pub use groups::{group_controller_capabilities, group_sources};
pub use identity::{plugin_capabilities, plugin_info};
pub use late_failures::LateFailures;
pub use metrics::CallMetrics;
pub use requests::page_token;
pub use responses::{content_source, created_volume};
pub use server::{MAX_REQUEST_BYTES, ServeError, Service, serve, serve_grpc};
pub use uploads::Uploads;

pub mod v1 {
    #![allow(clippy::all, clippy::restriction)]
    tonic::include_proto!("csi.v1");

    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/csi.descriptors"));
}

pub const DRIVER_NAME: &str = "holdfast.csi";

/// A `Plugin` implements all four CSI services for the pools of one node.
pub struct Plugin {
    pub engine: Arc<Engine>,
    pub node_id: String,
    pub metrics: CallMetrics,
    /// This is `None` on a node that has no controller.
    pub controller_link: Option<Arc<dyn owner::OwnershipClient>>,
    /// This reads clone sources on other nodes. It is `None` on a node that has no controller.
    pub remote_sources: Option<Arc<dyn holdfast_engine::RemoteSources>>,
    /// This hook gets the path of each stage and publish before anything is mounted there, and may
    /// refuse it.
    pub before_mount: Option<fn(&std::path::Path) -> holdfast_engine::Result<()>>,
    /// This counts the calls that may have changed a pool's available capacity.
    pub changes: watch::Sender<u64>,
    pub late_failures: LateFailures,
    pub uploads: Uploads,
}

impl Plugin {
    pub fn note_change(&self) {
        self.changes.send_modify(|count| *count = count.wrapping_add(1));
    }
}
