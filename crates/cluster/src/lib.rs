//! Which node holds what, for any orchestrator.
//!
//! Each agent serves its node over the peer link. The controller connects to all of them,
//! keeps their latest states in a [`Directory`], and sends each call to the node that has the
//! volume's pool. It stores nothing: the pools and the orchestrator have the truth.
//!
//! | Module | Job |
//! | --- | --- |
//! | `link` | certificates, and gRPC over mutual TLS |
//! | `agent` | what a node serves on the link |
//! | `directory` | the connected agents and their pools |
//! | `member`, `wire` | calls to one agent |
//! | `handover` | moving an availability volume, or replacing a lost one |
//! | `placement` | whether volumes fit on a node |
//! | `diagnosis` | findings, and those about Holdfast itself |
//! | `report` | all pools and volumes, for people |
//! | `router` | CSI's controller calls, for the whole cluster |

pub mod agent;
pub mod diagnosis;
mod directory;
pub mod handover;
pub mod link;
mod member;
pub mod placement;
pub mod report;
mod router;
mod wire;

pub use directory::{Directory, Unroutable};
pub use member::{Member, is_uncertain};
pub use router::Router;

pub mod peer {
    #![allow(clippy::all, clippy::restriction)]
    tonic::include_proto!("holdfast.peer.v1");
}

/// An error with its causes, which the transport's errors leave out of their own text.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}
