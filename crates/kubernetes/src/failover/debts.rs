//! The volumes and snapshots that were deleted while a node that may have a copy was away. When it returns,
//! this is what tells such a copy from a volume whose PV was lost.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::api;
use crate::error::Result;
use crate::names::DEBTS_CONFIG_MAP;

/// What fits in a ConfigMap. A copy whose entry has gone is kept, and reported.
const MOST_ENTRIES: usize = 8000;

/// Stands for the id of a snapshot whose node never told it.
pub fn of_unseen_snapshot(key: holdfast_model::NameKey) -> String {
    format!("snapshot-{key}")
}

/// By id, the time of the delete, and then the pool that has carried it out, if one has.
pub async fn read(client: &Client) -> Result<BTreeMap<String, String>> {
    let stored = Api::<ConfigMap>::default_namespaced(client.clone()).get(DEBTS_CONFIG_MAP).await?;
    Ok(stored.data.unwrap_or_default())
}

pub async fn clear(client: &Client, id: &str) -> Result<()> {
    let api = Api::<ConfigMap>::default_namespaced(client.clone());
    let stored = api.get(DEBTS_CONFIG_MAP).await?;
    api::patch(&api, &stored, json!({"data": {id: null}})).await.map(drop)
}

pub async fn record(client: &Client, id: &str, deleted_in: Option<Uuid>) -> Result<()> {
    let api = Api::<ConfigMap>::default_namespaced(client.clone());
    let stored = api.get(DEBTS_CONFIG_MAP).await?;
    let mut newest_first: Vec<_> = stored.data.iter().flatten().collect();
    newest_first.sort_by_key(|(_, time)| std::cmp::Reverse(*time));
    let mut data: BTreeMap<_, _> = newest_first
        .iter()
        .skip(MOST_ENTRIES)
        .map(|(old, _)| (old.as_str(), Value::Null))
        .collect();
    let pool = deleted_in.map(|pool| format!(" {pool}")).unwrap_or_default();
    data.insert(id, format!("{:.0}{pool}", Timestamp::now()).into());
    api::patch(&api, &stored, json!({"data": data})).await.map(drop)
}
