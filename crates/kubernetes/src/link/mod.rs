//! What the peer link needs from Kubernetes.

mod agents;
mod authority;
mod introducer;
mod reviewer;

pub(crate) use agents::AgentPods;
pub(crate) use authority::SecretSafe;
pub use introducer::ClusterIntroducer;
pub(crate) use reviewer::TokenReviewer;
