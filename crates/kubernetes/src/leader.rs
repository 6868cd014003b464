//! Choosing one replica, with a Lease. Two leaders at once waste work but harm nothing: each
//! step of the loops bears repeating.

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

const TERM: Duration = Duration::from_secs(15);
/// Sooner than another replica may take over.
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);
const TRY_EVERY: Duration = Duration::from_secs(2);

pub struct Candidate {
    client: Client,
    name: String,
    /// The Lease's version, and when that was first seen. Clocks of other nodes are not trusted.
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
        while !self.claim_or_complain().await {
            sleep(TRY_EVERY).await;
        }
    }

    /// Returns when the Lease could not be renewed in time.
    pub async fn hold(&mut self) {
        let mut renewed = Instant::now();
        loop {
            sleep(TRY_EVERY).await;
            let (began, left) = (Instant::now(), GIVE_UP_AFTER.saturating_sub(renewed.elapsed()));
            match timeout(left, self.claim_or_complain()).await {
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
            let vacant = api::if_unchanged(&lease, json!({"spec": {"holderIdentity": null}}));
            api::patch(&self.leases(), &lease, vacant).await?;
        }
        Ok(())
    }

    async fn claim_or_complain(&mut self) -> bool {
        self.claim().await.unwrap_or_else(|error| {
            if !error.is_conflict() {
                tracing::warn!(%error, "cannot take part in the election");
            }
            false
        })
    }

    async fn claim(&mut self) -> Result<bool> {
        let spec = json!({
            "holderIdentity": self.name,
            "leaseDurationSeconds": TERM.as_secs(),
            "renewTime": MicroTime(Timestamp::now()),
        });
        let Some(lease) = self.leases().get_opt(CONTROLLER).await? else {
            let owner = api::installation(&self.client).await?;
            let lease =
                json!({"metadata": {"name": CONTROLLER, "ownerReferences": [owner]}, "spec": spec});
            return match self
                .leases()
                .create(&PostParams::default(), &serde_json::from_value(lease)?)
                .await
            {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(false),
                created => Ok(created.map(|_| true)?),
            };
        };
        if self.seen.0 != lease.metadata.resource_version {
            self.seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        if holder(&lease).is_some_and(|holder| *holder != self.name) && self.seen.1.elapsed() < TERM
        {
            return Ok(false);
        }
        api::patch(&self.leases(), &lease, api::if_unchanged(&lease, json!({"spec": spec})))
            .await?;
        Ok(true)
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|holder| !holder.is_empty())
}
