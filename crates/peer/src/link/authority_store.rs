//! The controller's replicas share one authority, which the orchestrator stores.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::{Authority, Identity, LinkError, Peer};
use crate::{CallResult, Cause};

const POLL_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The orchestrator stores the authority. [`Cause::TryAgain`] means that another replica wrote
/// first.
#[tonic::async_trait]
pub trait AuthorityStore {
    /// Returns the certificate and the key, in PEM, and generates them if there are none.
    async fn read_or_make(&self) -> CallResult<(String, String)>;
    /// Publishes the certificate to those that must trust it.
    async fn publish(&self, certificate: &str) -> CallResult<()>;
}

/// Keeps `latest` equal to the stored authority, and keeps this replica's own certificate valid.
pub async fn keep_authority(
    store: &impl AuthorityStore,
    lifetime: Duration,
    aliases: &[String],
    identity: &Identity,
    latest: watch::Sender<Option<Arc<Authority>>>,
) -> Infallible {
    let renew_after = lifetime.checked_div(3).unwrap_or_default();
    let mut signed_at = Instant::now();
    let mut refresh = async || -> Result<(), LinkError> {
        let (certificate, key) = store.read_or_make().await?;
        let same = |known: &Arc<Authority>| known.certificate_pem() == certificate;
        if !latest.borrow().as_ref().is_some_and(same) || signed_at.elapsed() >= renew_after {
            let authority = Authority::open(&certificate, &key, lifetime)?;
            identity.replace(authority.credentials(Peer::Controller, aliases)?);
            latest.send_replace(Some(authority.into()));
            signed_at = Instant::now();
        }
        Ok(store.publish(&certificate).await?)
    };
    loop {
        let pause = match refresh().await {
            Ok(()) => POLL_INTERVAL.min(renew_after),
            Err(LinkError::Call(error)) if error.cause == Cause::TryAgain => RETRY_AFTER,
            Err(error) => {
                tracing::warn!(%error, "cannot keep the peer link's authority");
                RETRY_AFTER
            }
        };
        tokio::time::sleep(pause).await;
    }
}
