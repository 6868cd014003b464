//! The Container Storage Interface for one node. It translates calls for the engine, and
//! decides nothing about volumes.

mod codes;
mod controller;
mod identity;
mod metrics;
mod node;
mod requests;
mod responses;
mod server;
mod topology;

use std::sync::Arc;

use holdfast_engine::Engine;

pub use metrics::CallMetrics;
pub use server::{ServeError, serve};

pub mod v1 {
    #![allow(clippy::all, clippy::restriction)]
    tonic::include_proto!("csi.v1");

    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/csi.descriptors"));
}

pub const DRIVER_NAME: &str = "holdfast.csi";

/// A complete plugin for the pools of one node.
pub struct Plugin {
    pub engine: Arc<Engine>,
    pub node_id: String,
    pub metrics: CallMetrics,
}
