//! The overview shows the cluster to a user. It reads claims and PVs with the user's own rights.
//!
//! Programs rely on these types as JSON: fields may be added, never changed or removed.

mod claim;
mod departure;
mod evacuation;
mod findings;
mod moves;
mod promotion;
mod snapshots;

use std::path::PathBuf;
use std::time::Duration;

use holdfast_control::report::{NodeReport, PoolRow, REPORT_PATH, SpaceRow, VolumeRow, join};
use holdfast_csi::DRIVER_NAME;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, Service};
use k8s_openapi::api::storage::v1::CSIDriver;
use kube::{Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

pub use self::claim::Description;
pub use self::departure::{Prospect, Remaining, Stranded};
pub use self::evacuation::{Evacuation, Tally};
pub use self::promotion::Promotable;
use crate::error::{Error, Result};
use crate::facts::Volume;
use crate::names::{CONTROLLER, NAMESPACE_ANNOTATION, is_name};
use crate::{api, quantity};

/// This is longer than the controller waits for an agent.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(70);

/// A call is tried this often, a second apart, since the proxy may choose a replica that has just
/// gone.
const TRIES: usize = 10;

pub struct Overview(pub(crate) Client);

impl Overview {
    pub async fn connect(file: Option<PathBuf>, context: Option<String>) -> Result<Self> {
        api::for_user(file, context).await.map(Self)
    }

    pub async fn pools(&self, node: Option<&str>) -> Result<Vec<PoolRow>> {
        Ok(self.report_of(node).await?.iter().flat_map(PoolRow::all_of).collect())
    }

    pub async fn space(&self, node: Option<&str>) -> Result<Vec<SpaceRow>> {
        Ok(self.report_of(node).await?.iter().flat_map(SpaceRow::all_of).collect())
    }

    /// Lists the volumes. A namespace limits the list to the volumes of its claims.
    pub async fn volumes(
        &self,
        namespace: Option<&str>,
        node: Option<&str>,
    ) -> Result<Vec<VolumeRow>> {
        let objects = api::list_all(&self.0, |object| row_of(&object)).await?;
        let mut rows = join(objects, &self.report().await?);
        rows.retain(|row| {
            node.is_none() || row.node.as_deref().or(row.last_node.as_deref()) == node
        });
        // A node that is gone may still be the last one of some volumes.
        if rows.is_empty() {
            self.require_node(node).await?;
        }
        rows.retain(|row| namespace.is_none() || row.namespace.as_deref() == namespace);
        self.name_former_claims(&mut rows).await;
        Ok(rows)
    }

    async fn report(&self) -> Result<Vec<NodeReport>> {
        self.ask_controller(REPORT_PATH).await
    }

    async fn report_of(&self, node: Option<&str>) -> Result<Vec<NodeReport>> {
        let mut report = self.report().await?;
        report.retain(|one| node.is_none_or(|node| node == one.name));
        if report.is_empty() {
            self.require_node(node).await?;
        }
        Ok(report)
    }

    /// A misspelt name must not pass for a node that holds nothing.
    async fn require_node(&self, name: Option<&str>) -> Result<Option<Node>> {
        let Some(name) = name else { return Ok(None) };
        let found = if is_name(name) { api::find(&self.0, name).await? } else { None };
        found.map(Some).ok_or_else(|| Error::UnknownNode(name.to_owned()))
    }

    /// Returns the namespace that Holdfast is installed in.
    pub(crate) async fn home(&self) -> Result<String> {
        let driver = api::find::<CSIDriver>(&self.0, DRIVER_NAME).await?;
        let namespace =
            driver.and_then(|driver| driver.annotations().get(NAMESPACE_ANNOTATION).cloned());
        namespace.ok_or_else(|| Error::NotInstalled(format!("the CSIDriver {DRIVER_NAME}")))
    }

    /// Calls the controller through the API server's proxy, which works from wherever kubectl does.
    async fn ask_controller<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let namespace = self.home().await?;
        let services = Service::url_path(&(), Some(&namespace));
        let path = format!("{services}/{CONTROLLER}:http/proxy{path}");
        for _ in 0..TRIES {
            let request =
                http::Request::get(&path).body(Vec::new()).map_err(kube::Error::HttpError)?;
            match tokio::time::timeout(ANSWER_TIMEOUT, self.0.request(request)).await {
                Ok(Err(kube::Error::Api(status))) if status.code == 503 => {
                    tokio::time::sleep(Duration::from_secs(1)).await
                }
                Ok(answer) => return Ok(answer?),
                Err(_) => break,
            }
        }
        Err(Error::NoController(namespace))
    }
}

/// Returns the row of a PV, as it is shown if no agent reports the volume.
fn row_of(object: &PersistentVolume) -> Option<VolumeRow> {
    let Volume { handle, phase, record, last_node, .. } = Volume::of(object)?;
    let spec = object.spec.as_ref()?;
    let claim = spec.claim_ref.clone().unwrap_or_default();
    Some(VolumeRow {
        id: handle,
        last_node,
        epoch: record.as_ref().map(|record| record.ownership.epoch),
        standby_pools: record.iter().flat_map(|record| record.ownership.standbys()).collect(),
        owner: record.map(|record| record.ownership.pool),
        namespace: claim.namespace,
        claim: claim.name,
        persistent_volume: Some(object.name_any()),
        phase: Some(phase),
        size_bytes: quantity::storage(spec.capacity.as_ref()),
        problems: vec![
            "no node that can be reached has this volume; see `kubectl holdfast pools`".into(),
        ],
        ..VolumeRow::default()
    })
}
