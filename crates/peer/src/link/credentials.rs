//! Credentials say who a process is on the link, and whom it trusts.

use std::net::SocketAddr;
use std::sync::Arc;

use rcgen::KeyPair;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use sha2::{Digest, Sha256};
use tokio::sync::{Notify, watch};

use super::{Clients, LinkError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer<'a> {
    Controller,
    Node(&'a str),
}

impl Peer<'_> {
    /// Returns the name in the peer's certificate, which is never resolved. A node's name need not
    /// be a valid DNS name, so its digest is used.
    pub(super) fn dns_name(self) -> String {
        let Self::Node(name) = self else { return "controller.holdfast".to_owned() };
        let digest = Sha256::digest(name).first_chunk().copied().map_or(0, u128::from_be_bytes);
        format!("{digest:032x}.node.holdfast")
    }

    pub(super) fn server_name(self) -> Result<ServerName<'static>, LinkError> {
        Ok(self.dns_name().try_into()?)
    }

    pub(super) fn is_named_in(self, certificate: &CertificateDer) -> bool {
        let named = || -> Result<(), LinkError> {
            let parsed = ParsedCertificate::try_from(certificate)?;
            Ok(rustls::client::verify_server_name(&parsed, &self.server_name()?)?)
        };
        named().is_ok()
    }
}

#[allow(
    deprecated,
    reason = "kube brings this provider, and a second would cost every agent memory"
)]
pub fn cryptography() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub struct Credentials {
    roots: Arc<RootCertStore>,
    own: Option<(CertificateDer<'static>, PrivateKeyDer<'static>)>,
}

impl Credentials {
    pub(super) fn new(
        authority_pem: &str,
        own: Option<(CertificateDer<'static>, KeyPair)>,
    ) -> Result<Self, LinkError> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority_pem.as_bytes())?)?;
        Ok(Self { roots: roots.into(), own: own.map(|(signed, key)| (signed, key.into())) })
    }

    /// Returns credentials without a certificate, which suffice to enroll.
    pub fn anonymous(authority_pem: &str) -> Result<Self, LinkError> {
        Self::new(authority_pem, None)
    }

    pub(super) fn for_client(&self) -> Result<ClientConfig, LinkError> {
        let builder = ClientConfig::builder_with_provider(cryptography())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(Arc::clone(&self.roots));
        let mut config = match &self.own {
            Some((signed, key)) => {
                builder.with_client_auth_cert(vec![signed.clone()], key.clone_key())?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".into()];
        Ok(config)
    }

    pub(super) fn for_server(&self, clients: Clients) -> Result<ServerConfig, LinkError> {
        let (signed, key) = self.own.as_ref().ok_or(LinkError::NoCertificate)?;
        let certified =
            WebPkiClientVerifier::builder_with_provider(Arc::clone(&self.roots), cryptography());
        let verifier = match clients {
            Clients::Https => WebPkiClientVerifier::no_client_auth(),
            Clients::Anybody => certified.allow_unauthenticated().build()?,
            Clients::Certified => certified.build()?,
        };
        let mut config = ServerConfig::builder_with_provider(cryptography())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![signed.clone()], key.clone_key())?;
        config.alpn_protocols =
            vec![if clients == Clients::Https { "http/1.1" } else { "h2" }.into()];
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

/// This holds the credentials of this process. Each new connection uses the latest.
#[derive(Clone, Default)]
pub struct Identity {
    current: watch::Sender<Option<Arc<Credentials>>>,
    /// This is the address at which an agent last found the controller.
    pub(super) controller: watch::Sender<Option<SocketAddr>>,
    /// This is notified when a connection fails, perhaps because the authority or the controller has
    /// changed.
    pub(crate) link_failed: Arc<Notify>,
}

impl Identity {
    pub fn replace(&self, credentials: Credentials) {
        self.current.send_replace(Some(credentials.into()));
    }

    pub fn current(&self) -> Result<Arc<Credentials>, LinkError> {
        self.current.borrow().clone().ok_or(LinkError::NoCertificate)
    }

    pub(crate) fn controller(&self) -> Result<SocketAddr, LinkError> {
        self.controller.borrow().ok_or(LinkError::NoCertificate)
    }

    pub async fn ready(&self) {
        // The sender is ours, so the channel cannot close.
        let _ = self.current.subscribe().wait_for(Option::is_some).await;
    }
}
