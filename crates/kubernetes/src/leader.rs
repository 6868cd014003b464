//! The replicas elect a leader with a Lease. Two leaders at once waste work but harm nothing,
//! because each step of the reconcilers is idempotent.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::api;
use crate::error::Result;
use crate::names::CONTROLLER;

const LEASE_DURATION: Duration = Duration::from_secs(15);
/// The leader steps down before another replica may take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const TRY_EVERY: Duration = Duration::from_secs(2);

pub struct Candidate {
    client: Client,
    name: String,
    /// This is the Lease's version, and the time when it was first seen. The clocks of other nodes
    /// are not trusted.
    seen: (Option<String>, Instant),
}

impl Candidate {
    pub fn new(client: Client, name: String) -> Self {
        Self { client, name, seen: (None, Instant::now()) }
    }

    fn leases(&self) -> Api<Lease> {
        Api::default_namespaced(self.client.clone())
    }

    pub async fn win(&mut self) {
        while !self.try_acquire().await {
            sleep(TRY_EVERY).await;
        }
    }

    /// Returns when the Lease could not be renewed in time.
    pub async fn hold(&mut self) {
        let mut renewed = Instant::now();
        loop {
            sleep(TRY_EVERY).await;
            let (began, left) = (Instant::now(), RENEW_DEADLINE.saturating_sub(renewed.elapsed()));
            match timeout(left, self.try_acquire()).await {
                Ok(true) => renewed = began,
                Ok(false) => {}
                Err(_) => return,
            }
        }
    }

    /// Lets another replica take over at once.
    pub async fn resign(&self) -> Result<()> {
        let lease = self.leases().get_opt(CONTROLLER).await?;
        if let Some(lease) = lease.filter(|lease| holder(lease) == Some(&self.name)) {
            let vacant = json!({"spec": {"holderIdentity": null}});
            api::patch_if_unchanged(&self.leases(), &lease, vacant).await?;
        }
        Ok(())
    }

    async fn try_acquire(&mut self) -> bool {
        self.acquire().await.unwrap_or_else(|error| {
            if !error.is_conflict() {
                tracing::warn!(%error, "cannot take part in the election");
            }
            false
        })
    }

    async fn acquire(&mut self) -> Result<bool> {
        let spec = json!({
            "holderIdentity": self.name,
            "leaseDurationSeconds": LEASE_DURATION.as_secs(),
            "renewTime": MicroTime(Timestamp::now()),
        });
        let Some(lease) = self.leases().get_opt(CONTROLLER).await? else {
            let owner = api::installation(&self.client).await?;
            let lease =
                json!({"metadata": {"name": CONTROLLER, "ownerReferences": [owner]}, "spec": spec});
            let lease = serde_json::from_value(lease)?;
            return match self.leases().create(&PostParams::default(), &lease).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(false),
                created => Ok(created.map(|_| true)?),
            };
        };
        if self.seen.0 != lease.metadata.resource_version {
            self.seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let is_held_by_another = holder(&lease).is_some_and(|holder| *holder != self.name);
        if is_held_by_another && self.seen.1.elapsed() < LEASE_DURATION {
            return Ok(false);
        }
        api::patch_if_unchanged(&self.leases(), &lease, json!({"spec": spec})).await?;
        Ok(true)
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|holder| !holder.is_empty())
}
