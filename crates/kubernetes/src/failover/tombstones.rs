//! Tombstones are stored as the entries of a ConfigMap. Each has the time of the delete, and then
//! the pool that has carried it out, if one has.

use std::collections::{BTreeMap, HashSet};

use holdfast_control::tombstones::{Tombstone, Tombstones};
use holdfast_model::NameKey;
use holdfast_peer::CallResult;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::api;
use crate::error::{Error, Result};
use crate::facts::Volume;
use crate::names::TOMBSTONES_CONFIG_MAP;

/// This many entries fit in a ConfigMap. A copy whose tombstone was evicted is kept, and reported.
const MAX_ENTRIES: usize = 8000;

/// Returns the tombstone key for a snapshot whose node never reported its id.
pub fn of_unseen_snapshot(key: NameKey) -> String {
    format!("snapshot-{key}")
}

/// Returns the tombstone key for a group snapshot whose node never reported its id.
pub fn of_unseen_group(name: &str) -> String {
    format!("group-{}", NameKey::of_group(name))
}

/// Each piece of work needs its own map, since a map lists the PVs only once.
pub struct TombstoneMap {
    api: Api<ConfigMap>,
    handles: OnceCell<HashSet<String>>,
}

impl TombstoneMap {
    pub fn new(client: &Client) -> Self {
        Self { api: Api::default_namespaced(client.clone()), handles: OnceCell::new() }
    }

    pub async fn read(&self) -> Result<BTreeMap<String, Tombstone>> {
        let parse = |(id, text): (String, String)| {
            let deleted_in = text.split_once(' ').and_then(|(_, pool)| pool.parse().ok());
            (id, Tombstone { deleted_in })
        };
        let stored = self.api.get(TOMBSTONES_CONFIG_MAP).await?;
        Ok(stored.data.into_iter().flatten().map(parse).collect())
    }

    pub async fn clear(&self, id: &str) -> Result<()> {
        let stored = self.api.get(TOMBSTONES_CONFIG_MAP).await?;
        api::patch(&self.api, &stored, json!({"data": {id: null}})).await.map(drop)
    }
}

#[tonic::async_trait]
impl Tombstones for TombstoneMap {
    async fn record(&self, id: &str, tombstone: Tombstone) -> CallResult<()> {
        let stored = self.api.get(TOMBSTONES_CONFIG_MAP).await.map_err(Error::from)?;
        let mut newest_first: Vec<_> = stored.data.iter().flatten().collect();
        newest_first.sort_by_key(|(_, time)| std::cmp::Reverse(*time));
        let oldest = newest_first.iter().skip(MAX_ENTRIES);
        let mut data: BTreeMap<_, _> = oldest.map(|(old, _)| (old.as_str(), Value::Null)).collect();
        let pool = tombstone.deleted_in.map(|pool| format!(" {pool}")).unwrap_or_default();
        data.insert(id, format!("{:.0}{pool}", Timestamp::now()).into());
        Ok(api::patch(&self.api, &stored, json!({"data": data})).await.map(drop)?)
    }

    async fn is_referenced(&self, id: &str) -> CallResult<bool> {
        let client = self.api.clone().into_client();
        let handle = |pv| Some(Volume::of(&pv)?.handle);
        let list = async || api::list_all(&client, handle).await.map(HashSet::from_iter);
        Ok(self.handles.get_or_try_init(list).await?.contains(id))
    }
}
