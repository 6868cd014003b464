//! These modules give the peer link what it needs from Kubernetes.

mod agents;
mod authority;
mod introducer;
mod reviewer;

pub(crate) use agents::AgentPods;
pub(crate) use authority::SecretAuthorityStore;
pub use introducer::ClusterIntroducer;
pub(crate) use reviewer::TokenReviewer;
