//! The controller keeps what must outlast a leader in ConfigMaps of its own namespace, one document
//! in each.

use holdfast_model::NameKey;
use holdfast_model::versioned::{self, Versioned};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api;
use crate::error::{Error, Result};

const LABEL: &str = "holdfast.csi/document";
const KEY: &str = "document.json";

pub trait Document: Versioned + Serialize + DeserializeOwned {
    /// This is the value of the label, and a part of the name.
    const KIND: &str;

    fn selector() -> String {
        format!("{LABEL}={}", Self::KIND)
    }

    /// Returns the name of the ConfigMap for the document about this subject.
    fn name_for(subject: &str) -> String {
        format!("holdfast-{}-{}", Self::KIND, NameKey::of(subject))
    }
}

/// This is a document as it was read.
pub struct Stored<D> {
    pub document: D,
    object: ConfigMap,
}

pub fn api(client: &Client) -> Api<ConfigMap> {
    Api::default_namespaced(client.clone())
}

fn data(name: &str, document: &impl Document) -> Result<Value> {
    let bytes = versioned::encode(document).map_err(|why| Error::BadDocument(name.into(), why))?;
    Ok(json!({KEY: String::from_utf8_lossy(&bytes)}))
}

impl<D: Document> Stored<D> {
    pub fn of(object: ConfigMap) -> Result<Self> {
        let text = object.data.as_ref().and_then(|data| data.get(KEY));
        let document = versioned::decode(text.map_or(&[], String::as_bytes))
            .map_err(|why| Error::BadDocument(object.name_any(), why))?;
        Ok(Self { document, object })
    }

    /// Returns the document for a cache, which omits one that cannot be read.
    pub fn facts(object: ConfigMap) -> Option<D> {
        let warn = |error: &Error| tracing::warn!(%error, "a document is ignored");
        Self::of(object).inspect_err(warn).ok().map(|stored| stored.document)
    }

    pub async fn read(client: &Client, name: &str) -> Result<Option<Self>> {
        api(client).get_opt(name).await?.map(Self::of).transpose()
    }

    pub async fn list(client: &Client) -> Result<Vec<D>> {
        api::list(&api(client), ListParams::default().labels(&D::selector()), Self::facts).await
    }

    pub async fn create(client: &Client, name: &str, document: &D) -> Result<()> {
        let metadata = json!({"name": name, "labels": {LABEL: D::KIND}});
        let object = json!({"metadata": metadata, "data": data(name, document)?});
        api(client).create(&PostParams::default(), &serde_json::from_value(object)?).await?;
        Ok(())
    }

    /// Fails if the document has changed since it was read.
    pub async fn replace(&self, client: &Client, next: &D) -> Result<()> {
        let changes = json!({"data": data(&self.object.name_any(), next)?});
        api::patch_if_unchanged(&api(client), &self.object, changes).await
    }

    pub async fn remove(&self, client: &Client) -> Result<()> {
        api::delete(&api(client), &self.object, DeleteParams::default()).await
    }
}
