//! Clients of the API server, and what most calls have in common.

use std::fmt::Debug;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::client::ClientBuilder;
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::limit::RateLimitLayer;

use crate::error::{Error, Result};
use crate::names::{CONTROLLER, TRUST_CONFIG_MAP};

const MOST_CALLS_A_SECOND: u64 = 200;
const CALL_LIMIT: Duration = Duration::from_secs(20);

pub trait Object:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static
{
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static> Object
    for K
{
}

pub async fn configuration() -> Result<Config> {
    Config::infer().await.map_err(|error| Error::NoCluster(error.to_string()))
}

/// For anything but watches, which are silent for longer. Each client has its own rate limit.
pub fn for_calls(config: &Config) -> Result<Client> {
    let mut config = config.clone();
    (config.connect_timeout, config.read_timeout) = (Some(CALL_LIMIT), Some(CALL_LIMIT));
    // Otherwise the time that a connection has been idle counts against the next call on it.
    config.reset_reader_on_write = true;
    let limit = RateLimitLayer::new(MOST_CALLS_A_SECOND, Duration::from_secs(1));
    Ok(ClientBuilder::try_from(config)?.with_layer(&limit).build())
}

pub fn as_controller() -> PatchParams {
    PatchParams { field_manager: Some(CONTROLLER.to_owned()), ..PatchParams::default() }
}

/// Patches this very object, and not a later one of its name.
pub async fn patch<K: Object>(api: &Api<K>, object: &K, changes: Value) -> Result<K> {
    let (name, changes) = pinned(object, changes);
    Ok(api.patch(name, &as_controller(), &changes).await?)
}

pub async fn patch_status<K: Object>(api: &Api<K>, object: &K, changes: Value) -> Result<K> {
    let (name, changes) = pinned(object, changes);
    Ok(api.patch_status(name, &as_controller(), &changes).await?)
}

/// Fails if the object has changed since it was read.
pub async fn set_finalizer<K: Object>(
    api: &Api<K>,
    object: &K,
    finalizer: &str,
    is_wanted: bool,
) -> Result<()> {
    let (own, others): (Vec<_>, Vec<_>) =
        object.finalizers().iter().map(String::as_str).partition(|one| *one == finalizer);
    if own.is_empty() == is_wanted {
        let all: Vec<_> = others.into_iter().chain(is_wanted.then_some(finalizer)).collect();
        let changes = if_unchanged(object, serde_json::json!({"metadata": {"finalizers": all}}));
        api.patch(&object.name_any(), &as_controller(), &Patch::Merge(changes)).await?;
    }
    Ok(())
}

/// Deletes this very object, if it is still there.
pub async fn delete<K: Object>(api: &Api<K>, object: &K, how: DeleteParams) -> Result<()> {
    let preconditions = Some(Preconditions { uid: object.uid(), resource_version: None });
    Ok(api
        .delete_opt(&object.name_any(), &DeleteParams { preconditions, ..how })
        .await
        .map(drop)?)
}

/// Makes a patch fail if the object has changed since it was read.
pub fn if_unchanged(object: &impl Resource, mut changes: Value) -> Value {
    changes["metadata"]["resourceVersion"] = object.meta().resource_version.clone().into();
    changes
}

fn pinned<K: Object>(object: &K, mut changes: Value) -> (&str, Patch<Value>) {
    changes["metadata"]["uid"] = object.meta().uid.clone().into();
    // A custom resource takes no strategic patch.
    let kind =
        if K::group(&()) == crate::snapshot_api::GROUP { Patch::Merge } else { Patch::Strategic };
    (object.meta().name.as_deref().unwrap_or_default(), kind(changes))
}

/// Reads in pages, and keeps only what `keep` makes of each object.
pub async fn list<K: Object, T>(
    api: &Api<K>,
    selection: ListParams,
    mut keep: impl FnMut(K) -> Option<T>,
) -> Result<Vec<T>> {
    let (mut kept, mut page) = (Vec::new(), selection.limit(500));
    loop {
        let listed = api.list(&page).await?;
        kept.extend(listed.items.into_iter().filter_map(&mut keep));
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// An object of the chart's. What it owns goes when Holdfast is uninstalled.
pub async fn installation(client: &Client) -> Result<OwnerReference> {
    let found =
        Api::<ConfigMap>::default_namespaced(client.clone()).get_opt(TRUST_CONFIG_MAP).await?;
    let owner = found.and_then(|config_map| config_map.owner_ref(&()));
    owner.ok_or_else(|| Error::NotInstalled(format!("the ConfigMap {TRUST_CONFIG_MAP}")))
}
