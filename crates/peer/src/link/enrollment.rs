//! An agent enrolls to get its certificate, and again to renew it.

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertificateParams, KeyPair};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Request, Response, Status};

use super::{Authority, Credentials, Identity, Peer, dial};
use crate::CallError;
use crate::proto::enrollment_client::EnrollmentClient;
use crate::proto::enrollment_server::{Enrollment, EnrollmentServer};
use crate::proto::{EnrollRequest, EnrollResponse};

const MAX_TOKEN_BYTES: u64 = 16 << 10;
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// Anybody may ask, and each request costs the orchestrator a call.
const MAX_CONCURRENT: usize = 4;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// The controller uses this to verify an agent's token with the orchestrator.
#[tonic::async_trait]
pub trait Attestor: Send + Sync + 'static {
    /// Returns the node whose agent was given this token.
    async fn node_of(&self, token: &str) -> Result<String, Status>;
}

/// An agent uses this to get from the orchestrator what it needs to enroll.
#[tonic::async_trait]
pub trait Introducer: Send + Sync {
    async fn introduce(&self) -> Result<Introduction, Box<dyn Error + Send + Sync>>;
}

pub struct Introduction {
    pub controller: SocketAddr,
    pub authority_pem: String,
    pub token: String,
}

impl Introduction {
    pub fn read_token(file: &std::path::Path) -> holdfast_host::Result<Option<String>> {
        let token = holdfast_host::files::read(file, MAX_TOKEN_BYTES)?;
        Ok(token.map(|token| String::from_utf8_lossy(&token).trim().to_owned()))
    }
}

struct EnrollmentService<A> {
    authority: watch::Receiver<Option<Arc<Authority>>>,
    attestor: A,
    permits: Semaphore,
}

pub fn enrollment_service(
    authority: watch::Receiver<Option<Arc<Authority>>>,
    attestor: impl Attestor,
) -> EnrollmentServer<impl Enrollment> {
    let service =
        EnrollmentService { authority, attestor, permits: Semaphore::new(MAX_CONCURRENT) };
    EnrollmentServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl<A: Attestor> Enrollment for EnrollmentService<A> {
    async fn enroll(
        &self,
        request: Request<EnrollRequest>,
    ) -> Result<Response<EnrollResponse>, Status> {
        let _permit = self.permits.acquire().await;
        let EnrollRequest { token, signing_request } = request.into_inner();
        let node = self.attestor.node_of(&token).await.inspect_err(|status| {
            tracing::warn!(error = status.message(), "a certificate was refused");
        })?;
        let authority = self.authority.borrow().clone();
        let authority =
            authority.ok_or_else(|| Status::unavailable("the controller is starting"))?;
        let signed = authority.sign_request(Peer::Node(&node), &signing_request);
        let signed = signed.map_err(|error| Status::invalid_argument(error.to_string()))?;
        tracing::info!(node, "issued a certificate");
        let lifetime_seconds = authority.lifetime().as_secs();
        Ok(Response::new(EnrollResponse { certificate: signed.to_vec(), lifetime_seconds }))
    }
}

/// This describes the agent's current certificate.
struct Issued {
    authority_pem: String,
    since: Instant,
    renew_after: Duration,
}

impl Issued {
    fn time_to_renewal(&self) -> Duration {
        self.renew_after.saturating_sub(self.since.elapsed())
    }
}

/// Keeps `identity` valid: renews it after a third of its life, and when the authority changes.
pub async fn stay_enrolled(identity: &Identity, introducer: &dyn Introducer) -> Infallible {
    let (mut issued, mut last_failure) = (None, String::new());
    loop {
        let attempt = timeout(ATTEMPT_TIMEOUT, renew_if_due(identity, introducer, &mut issued));
        let outcome = attempt.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let failure = outcome.err().map(|error| crate::explain(&*error)).unwrap_or_default();
        if !failure.is_empty() && failure != last_failure {
            tracing::warn!(
                error = failure,
                "no new certificate yet; volumes still mount without one"
            );
        }
        sleep(RETRY_AFTER).await;
        if let Some(issued) = issued.as_ref().filter(|_| failure.is_empty()) {
            let _ = timeout(issued.time_to_renewal(), identity.link_failed.notified()).await;
        }
        last_failure = failure;
    }
}

async fn renew_if_due(
    identity: &Identity,
    introducer: &dyn Introducer,
    issued: &mut Option<Issued>,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let Introduction { controller, authority_pem, token } = introducer.introduce().await?;
    identity.controller.send_replace(Some(controller));
    let is_current =
        |own: &Issued| own.authority_pem == authority_pem && !own.time_to_renewal().is_zero();
    if issued.as_ref().is_some_and(is_current) {
        return Ok(());
    }
    let key = KeyPair::generate()?;
    let signing_request = CertificateParams::default().serialize_request(&key)?.der().to_vec();
    let channel =
        dial(controller, Peer::Controller, &Credentials::anonymous(&authority_pem)?).await?;
    let answer =
        EnrollmentClient::new(channel).enroll(EnrollRequest { token, signing_request }).await;
    let EnrollResponse { certificate, lifetime_seconds } =
        answer.map_err(CallError::from)?.into_inner();
    identity.replace(Credentials::new(&authority_pem, Some((certificate.into(), key)))?);
    tracing::info!(lifetime_seconds, "has a new certificate");
    let renew_after = Duration::from_secs(lifetime_seconds / 3);
    *issued = Some(Issued { authority_pem, since: Instant::now(), renew_after });
    Ok(())
}
