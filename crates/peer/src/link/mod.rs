//! The peer link is gRPC over mutual TLS.
//!
//! The controller holds the authority. It signs its own certificate, and one for each agent
//! that proves its node with the orchestrator's token. The orchestrator stores the authority's key;
//! no other key leaves its process.

mod authority;
mod authority_store;
mod credentials;
mod enrollment;
mod transport;

use crate::CallError;
pub use authority::Authority;
pub use authority_store::{AuthorityStore, keep_authority};
pub use credentials::{Credentials, Identity, Peer, cryptography};
pub use enrollment::{Attestor, Introducer, Introduction, enrollment_service, stay_enrolled};
pub use transport::{Clients, accept, dial, require_node, server};
pub(crate) use transport::{require_controller, server_for_copies};

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("a certificate or key is unusable: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("the authority's certificate is not PEM: {0}")]
    Pem(#[from] rustls::pki_types::pem::Error),
    #[error("TLS cannot be set up: {0}")]
    Tls(#[from] rustls::Error),
    #[error("TLS cannot be set up: {0}")]
    Verifier(#[from] rustls::server::VerifierBuilderError),
    #[error(transparent)]
    Name(#[from] rustls::pki_types::InvalidDnsNameError),
    #[error("cannot connect to {address}: {cause}")]
    Connect { address: std::net::SocketAddr, cause: std::io::Error },
    #[error("the peer link failed: {}", crate::explain(.0))]
    Transport(#[from] tonic::transport::Error),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("this process has no certificate yet")]
    NoCertificate,
}
