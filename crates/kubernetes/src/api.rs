//! Clients of the API server, and what most calls have in common.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::client::ClientBuilder;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::limit::RateLimitLayer;

use crate::error::{Error, Result};
use crate::names::{CONTROLLER, TRUST_CONFIG_MAP};

const MAX_CALLS_A_SECOND: u64 = 200;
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
    let limit = RateLimitLayer::new(MAX_CALLS_A_SECOND, Duration::from_secs(1));
    Ok(ClientBuilder::try_from(config)?.with_layer(&limit).build())
}

/// Connects as kubectl would, with this kubeconfig and context if they are given.
pub async fn for_person(file: Option<PathBuf>, context: Option<String>) -> Result<Client> {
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
    // With retries, it would try for minutes to reach a controller that is not running.
    config.default_retry = false;
    config.reset_reader_on_write = true;
    Ok(config.try_into()?)
}

/// Returns the API for all objects of a kind.
pub fn all<K: Object>(client: &Client) -> Api<K> {
    Api::all(client.clone())
}

/// Returns the API for the objects of a kind that are in the same namespace as `neighbour`.
pub fn beside<K: Object<Scope = k8s_openapi::NamespaceResourceScope>>(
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
pub async fn find_node(
    client: &Client,
    name: &str,
) -> Result<Option<k8s_openapi::api::core::v1::Node>> {
    let selection = ListParams::default().fields(&format!("metadata.name={name}"));
    Ok(all(client).list(&selection).await?.items.pop())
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

/// Lists all objects of a kind, in all namespaces.
pub async fn list_all<K: Object, T>(
    client: &Client,
    keep: impl FnMut(K) -> Option<T>,
) -> Result<Vec<T>> {
    list(&all(client), ListParams::default(), keep).await
}

/// An object of the chart's. What it owns goes when Holdfast is uninstalled.
pub async fn installation(client: &Client) -> Result<OwnerReference> {
    let found =
        Api::<ConfigMap>::default_namespaced(client.clone()).get_opt(TRUST_CONFIG_MAP).await?;
    let owner = found.and_then(|config_map| config_map.owner_ref(&()));
    owner.ok_or_else(|| Error::NotInstalled(format!("the ConfigMap {TRUST_CONFIG_MAP}")))
}
