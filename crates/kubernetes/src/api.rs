//! This module builds clients of the API server, and has helpers for common calls.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::client::ClientBuilder;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::limit::RateLimitLayer;

use crate::error::{Error, Result};
use crate::names::{CONTROLLER, TRUST_CONFIG_MAP};
use crate::{group_snapshot_api, snapshot_api};

const MAX_CALLS_PER_SECOND: u64 = 200;
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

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

/// Returns a client with its own rate limit. It does not suit watches, which are idle for longer
/// than its timeout.
pub fn for_calls(config: &Config) -> Result<Client> {
    let mut config = config.clone();
    (config.connect_timeout, config.read_timeout) = (Some(CALL_TIMEOUT), Some(CALL_TIMEOUT));
    // Otherwise the time that a connection has been idle counts against the next call on it.
    config.reset_reader_on_write = true;
    let limit = RateLimitLayer::new(MAX_CALLS_PER_SECOND, Duration::from_secs(1));
    Ok(ClientBuilder::try_from(config)?.with_layer(&limit).build())
}

/// Returns a client that does not repeat a call. A disruption budget answers "too many requests",
/// and an eviction that succeeded minutes later would stop a workload whose move has ended.
pub fn for_evictions(config: &Config) -> Result<Client> {
    let mut config = config.clone();
    config.default_retry = false;
    for_calls(&config)
}

/// Connects as kubectl would, with this kubeconfig and context if they are given.
pub async fn for_user(file: Option<PathBuf>, context: Option<String>) -> Result<Client> {
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    let no_cluster = |error: kube::config::KubeconfigError| Error::NoCluster(error.to_string());
    let mut config = match (file, &options.context) {
        (None, None) => configuration().await?,
        (None, Some(_)) => Config::from_kubeconfig(&options).await.map_err(no_cluster)?,
        (Some(file), _) => {
            let read = Kubeconfig::read_from(file).map_err(no_cluster)?;
            Config::from_custom_kubeconfig(read, &options).await.map_err(no_cluster)?
        }
    };
    // With retries, the client would try for minutes to reach a controller that is not running.
    config.default_retry = false;
    config.reset_reader_on_write = true;
    Ok(config.try_into()?)
}

/// Returns the API for all objects of a kind.
pub fn all<K: Object>(client: &Client) -> Api<K> {
    Api::all(client.clone())
}

/// Returns the API for the objects of a kind that are in the same namespace as `neighbour`.
pub fn beside<K: Object<Scope = NamespaceResourceScope>>(
    client: &Client,
    neighbour: &impl Resource,
) -> Api<K> {
    Api::namespaced(client.clone(), &neighbour.namespace().unwrap_or_default())
}

/// Reads an object that has no namespace, and returns `None` if it does not exist.
pub async fn find<K: Object>(client: &Client, name: &str) -> Result<Option<K>> {
    Ok(all(client).get_opt(name).await?)
}

/// Reads a Node by a list, since the controller's account may list Nodes but not get them.
pub async fn find_node(client: &Client, name: &str) -> Result<Option<Node>> {
    let selection = ListParams::default().fields(&format!("metadata.name={name}"));
    Ok(all(client).list(&selection).await?.items.pop())
}

pub fn as_controller() -> PatchParams {
    PatchParams { field_manager: Some(CONTROLLER.to_owned()), ..PatchParams::default() }
}

/// Patches the object with this UID, and never a later one of the same name.
pub async fn patch<K: Object>(api: &Api<K>, object: &K, changes: Value) -> Result<K> {
    let (name, changes) = pinned(object, changes);
    Ok(api.patch(name, &as_controller(), &changes).await?)
}

/// Patches the object, and fails if it has changed since it was read.
pub async fn patch_if_unchanged<K: Object>(api: &Api<K>, object: &K, changes: Value) -> Result<()> {
    patch(api, object, if_unchanged(object, changes)).await.map(drop)
}

pub async fn patch_status<K: Object>(api: &Api<K>, object: &K, changes: Value) -> Result<K> {
    let (name, changes) = pinned(object, changes);
    Ok(api.patch_status(name, &as_controller(), &changes).await?)
}

pub fn has_finalizer(object: &impl Resource, finalizer: &str) -> bool {
    object.finalizers().iter().any(|one| one == finalizer)
}

/// Adds or removes a finalizer, and fails if the object has changed since it was read.
pub async fn set_finalizer<K: Object>(
    api: &Api<K>,
    object: &K,
    finalizer: &str,
    is_wanted: bool,
) -> Result<()> {
    if has_finalizer(object, finalizer) != is_wanted {
        let others = object.finalizers().iter().map(String::as_str).filter(|one| *one != finalizer);
        let all: Vec<_> = others.chain(is_wanted.then_some(finalizer)).collect();
        let changes = if_unchanged(object, serde_json::json!({"metadata": {"finalizers": all}}));
        api.patch(&object.name_any(), &as_controller(), &Patch::Merge(changes)).await?;
    }
    Ok(())
}

/// Deletes the object with this UID, if it still exists.
pub async fn delete<K: Object>(api: &Api<K>, object: &K, how: DeleteParams) -> Result<()> {
    let preconditions = Some(Preconditions { uid: object.uid(), resource_version: None });
    api.delete_opt(&object.name_any(), &DeleteParams { preconditions, ..how }).await?;
    Ok(())
}

/// Makes a patch fail if the object has changed since it was read.
pub fn if_unchanged(object: &impl Resource, mut changes: Value) -> Value {
    changes["metadata"]["resourceVersion"] = object.meta().resource_version.clone().into();
    changes
}

fn pinned<K: Object>(object: &K, mut changes: Value) -> (&str, Patch<Value>) {
    changes["metadata"]["uid"] = object.meta().uid.clone().into();
    // A custom resource takes no strategic patch.
    let is_custom = [snapshot_api::GROUP, group_snapshot_api::GROUP].contains(&&*K::group(&()));
    let kind = if is_custom { Patch::Merge } else { Patch::Strategic };
    (object.meta().name.as_deref().unwrap_or_default(), kind(changes))
}

/// Lists objects in pages, and keeps only what `keep` returns for each.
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

/// Lists all objects of a kind, in all namespaces.
pub async fn list_all<K: Object, T>(
    client: &Client,
    keep: impl FnMut(K) -> Option<T>,
) -> Result<Vec<T>> {
    list(&all(client), ListParams::default(), keep).await
}

/// Returns a reference to an object of the chart. Whatever that owns is deleted when Holdfast is
/// uninstalled.
pub async fn installation(client: &Client) -> Result<OwnerReference> {
    let found =
        Api::<ConfigMap>::default_namespaced(client.clone()).get_opt(TRUST_CONFIG_MAP).await?;
    let owner = found.and_then(|config_map| config_map.owner_ref(&()));
    owner.ok_or_else(|| Error::NotInstalled(format!("the ConfigMap {TRUST_CONFIG_MAP}")))
}
