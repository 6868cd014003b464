//! This crate has the link between Holdfast's processes, and the agent's side of it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `link` | It issues certificates, and runs gRPC over mutual TLS. |
//! | `proto`, `wire`, `error` | They define the messages, and convert them to Holdfast's own types. |
//! | `agent` | It serves a node on the link, transfers volumes, commits them to standbys, and fences them. |
//! | `diagnosis` | It checks Holdfast's own installation for `holdfast doctor`. |

pub mod agent;
pub mod diagnosis;
mod error;
pub mod link;
pub mod wire;

pub use error::{CallError, CallResult, Cause, respond};

pub mod proto {
    #![allow(clippy::all, clippy::restriction)]
    tonic::include_proto!("holdfast.peer.v1");
}

/// Formats an error with its causes, which transport errors leave out of their own text.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}
