//! These types are the parts of Nomad's objects that Holdfast reads.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use holdfast_csi::DRIVER_NAME;
use holdfast_model::VolumeId;
use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::{Nomad, escape};
use crate::error::Result;

const ALL_NAMESPACES: (&str, &str) = ("namespace", "*");

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub status: String,
    #[serde(default)]
    pub datacenter: String,
    #[serde(default)]
    pub node_pool: String,
    #[serde(default)]
    pub scheduling_eligibility: String,
    /// The time is in Unix seconds. Nomad omits it from a list of nodes.
    #[serde(default)]
    pub status_updated_at: u64,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.status == "ready"
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Service {
    #[serde(rename = "NodeID")]
    pub node_id: String,
    pub create_index: u64,
    address: String,
    port: u16,
}

impl Service {
    pub fn address(&self) -> Option<SocketAddr> {
        self.address.parse().ok().map(|address: IpAddr| (address, self.port).into())
    }
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "NodeID")]
    pub node_id: String,
    pub node_name: String,
    #[serde(default, rename = "JobID")]
    pub job_id: String,
    #[serde(default)]
    pub namespace: String,
    pub client_status: String,
    pub desired_status: String,
}

impl Allocation {
    pub fn has_ended(&self) -> bool {
        ["complete", "failed", "lost"].contains(&self.client_status.as_str())
    }
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Volume {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    #[serde(rename = "ExternalID")]
    pub handle: String,
    #[serde(rename = "PluginID")]
    pub plugin: String,
    pub modify_index: u64,
    provider: String,
    current_readers: u64,
    current_writers: u64,
}

impl Volume {
    pub fn is_claimed(&self) -> bool {
        self.current_readers > 0 || self.current_writers > 0
    }

    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.id)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Job {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    pub r#type: String,
    pub stop: bool,
    /// Each may have wildcards.
    #[serde(default)]
    pub datacenters: Option<Vec<String>>,
    #[serde(default)]
    pub node_pool: String,
    /// Nomad omits the groups from a list of jobs.
    #[serde(default)]
    pub task_groups: Vec<Group>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Group {
    pub name: String,
    pub volumes: Option<HashMap<String, VolumeRequest>>,
    pub disconnect: Option<Disconnect>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeRequest {
    pub r#type: String,
    pub source: String,
    pub per_alloc: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Disconnect {
    pub stop_on_client_after: Option<u64>,
}

/// This is the public half of an RSA key that signs workload identities.
#[derive(Deserialize)]
pub struct SigningKey {
    pub kid: String,
    #[serde(default)]
    pub n: String,
    #[serde(default)]
    pub e: String,
}

impl Nomad {
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        self.list("/v1/nodes", &[]).await
    }

    pub async fn node(&self, id: &str) -> Result<Option<Node>> {
        self.find(&format!("/v1/node/{}", escape(id)), &[]).await
    }

    pub async fn purge_node(&self, id: &str) -> Result<()> {
        let path = format!("/v1/node/{}/purge", escape(id));
        self.call(Method::PUT, &path, &[], None).await.map(drop)
    }

    pub async fn services(&self, name: &str) -> Result<Vec<Service>> {
        self.list(&format!("/v1/service/{name}"), &[]).await
    }

    pub async fn allocation(&self, id: &str) -> Result<Option<Allocation>> {
        self.find(&format!("/v1/allocation/{}", escape(id)), &[]).await
    }

    pub async fn signing_keys(&self) -> Result<Vec<SigningKey>> {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<SigningKey>,
        }
        self.get("/.well-known/jwks.json", &[]).await.map(|set: Set| set.keys)
    }

    /// Returns Holdfast's volumes in every namespace.
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        let mut all: Vec<Volume> =
            self.list("/v1/volumes", &[("type", "csi"), ALL_NAMESPACES]).await?;
        // Nomad forgets a volume's provider while the plugin is away.
        all.retain(|one| one.provider == DRIVER_NAME || VolumeId::parse(&one.handle).is_some());
        Ok(all)
    }

    pub async fn volumes_of(&self, id: VolumeId) -> Result<Vec<Volume>> {
        let filter = format!("ExternalID == \"{id}\"");
        let query = [("type", "csi"), ALL_NAMESPACES, ("filter", &filter)];
        let mut found: Vec<Volume> = self.list("/v1/volumes", &query).await?;
        found.retain(|volume| volume.handle == id.to_string());
        Ok(found)
    }

    /// Returns the allocations that have a claim on the volume.
    pub async fn claimants(&self, volume: &Volume) -> Result<Vec<Allocation>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Claims {
            allocations: Option<Vec<Allocation>>,
        }
        let path = format!("/v1/volume/csi/{}", escape(&volume.id));
        let found: Option<Claims> = self.find(&path, &[("namespace", &volume.namespace)]).await?;
        Ok(found.and_then(|claims| claims.allocations).unwrap_or_default())
    }

    pub async fn claimants_of(&self, id: VolumeId) -> Result<Vec<Allocation>> {
        let mut all = Vec::new();
        for volume in self.volumes_of(id).await? {
            all.extend(self.claimants(&volume).await?);
        }
        Ok(all)
    }

    /// Registers a volume in Holdfast's own namespace, and deregisters it again.
    pub async fn register_and_deregister(&self, plugin: &str, id: &str) -> Result<()> {
        let path = format!("/v1/volume/csi/{id}");
        let capability =
            json!({"AccessMode": "single-node-reader-only", "AttachmentMode": "file-system"});
        let volume = json!({
            "ID": id, "Name": id, "ExternalID": id, "Namespace": self.namespace, "PluginID": plugin,
            "RequestedCapabilities": [capability],
        });
        self.call(Method::PUT, &path, &[], Some(&json!({"Volumes": [volume]}))).await?;
        // Another replica may have deregistered it first. If it remains, the next call removes it.
        let _gone = self.call(Method::DELETE, &path, &[], None).await;
        Ok(())
    }

    /// Deregisters the volume, unless an allocation that has not ended has a claim on it.
    pub async fn deregister(&self, volume: &Volume) -> Result<()> {
        let query = [("namespace", volume.namespace.as_str()), ("force", "true")];
        self.call(Method::DELETE, &format!("/v1/volume/csi/{}", escape(&volume.id)), &query, None)
            .await
            .map(drop)
    }

    pub async fn jobs(&self) -> Result<Vec<Job>> {
        self.list("/v1/jobs", &[ALL_NAMESPACES]).await
    }

    pub async fn full_job(&self, namespace: &str, id: &str) -> Result<Option<Job>> {
        self.find(&format!("/v1/job/{}", escape(id)), &[("namespace", namespace)]).await
    }
}
