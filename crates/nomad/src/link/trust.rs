//! This module stores the authority that the replicas share, and lets an agent find it and them.

use std::error::Error as AnyError;
use std::time::Duration;

use futures_util::future::select_ok;
use holdfast_model::versioned::Versioned;
use holdfast_peer::CallResult;
use holdfast_peer::link::{Authority, AuthorityStore, Introducer, Introduction};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::api::{Nomad, Service, secrets_directory};
use crate::error::{Error, Result};

const AUTHORITY: &str = "authority";
/// This variable holds only the certificate, so agents may read it.
const TRUST: &str = "trust";
const CONTROLLERS: &str = "holdfast-controller";
const IDENTITY_FILE: &str = "nomad_holdfast.jwt";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct KeyPair {
    certificate: String,
    key: String,
}

impl Versioned for KeyPair {}

#[derive(Serialize, Deserialize)]
struct Trust {
    certificate: String,
}

impl Versioned for Trust {}

/// Returns the authority's certificate and key.
pub async fn read_authority(nomad: &Nomad) -> Result<(String, String)> {
    let stored = nomad.read::<KeyPair>(AUTHORITY).await?;
    let pair = stored.ok_or_else(|| Error::NotInstalled(nomad.namespace.clone()))?.document;
    Ok((pair.certificate, pair.key))
}

#[tonic::async_trait]
impl AuthorityStore for Nomad {
    async fn read_or_make(&self) -> CallResult<(String, String)> {
        if self.read::<KeyPair>(AUTHORITY).await?.is_none() {
            let (certificate, key) = Authority::generate().map_err(Error::from)?;
            self.write_once(AUTHORITY, &KeyPair { certificate, key }).await?;
        }
        Ok(read_authority(self).await?)
    }

    async fn publish(&self, certificate: &str) -> CallResult<()> {
        let stored = self.read::<Trust>(TRUST).await?;
        if stored.as_ref().is_none_or(|trust| trust.document.certificate != certificate) {
            let found = stored.map(|trust| trust.version).unwrap_or_default();
            self.write(TRUST, &Trust { certificate: certificate.to_owned() }, found).await?;
        }
        Ok(())
    }
}

pub struct TaskIntroducer(Nomad);

impl TaskIntroducer {
    pub fn new() -> Result<Self> {
        Nomad::for_task().map(Self)
    }
}

#[tonic::async_trait]
impl Introducer for TaskIntroducer {
    async fn introduce(
        &self,
    ) -> std::result::Result<Introduction, Box<dyn AnyError + Send + Sync>> {
        let trust = self.0.read::<Trust>(TRUST).await?.ok_or(Error::NoController)?;
        // Nomad lists a replica for a while after its node has died.
        let reach =
            |address| Box::pin(async move { TcpStream::connect(address).await.map(|_| address) });
        let controllers = self.0.services(CONTROLLERS).await?;
        let tries: Vec<_> = controllers.iter().filter_map(Service::address).map(reach).collect();
        if tries.is_empty() {
            return Err(Error::NoController.into());
        }
        let first =
            timeout(CONNECT_TIMEOUT, select_ok(tries)).await.ok().and_then(std::io::Result::ok);
        let file = secrets_directory()?.join(IDENTITY_FILE);
        let token = Introduction::read_token(&file)?.ok_or(Error::NoIdentity(file))?;
        let (controller, _) = first.ok_or(Error::NoController)?;
        Ok(Introduction { controller, authority_pem: trust.document.certificate, token })
    }
}

#[cfg(test)]
mod tests {
    use holdfast_model::versioned::decode;

    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let pair: KeyPair = decode(include_bytes!("../../golden/format-1/authority.json")).unwrap();
        let trust: Trust = decode(include_bytes!("../../golden/format-1/trust.json")).unwrap();
        assert_eq!((pair.certificate, &*pair.key), (trust.certificate, "a key in PEM"));
    }
}
