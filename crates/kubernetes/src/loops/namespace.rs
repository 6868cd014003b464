//! Letting the agents' Pods into a namespace that `helm install --create-namespace` has made. Helm
//! gives that no label, and some distributions admit no privileged Pod without one.

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::queue::Next;
use crate::api;
use crate::error::Result;
use crate::loops::context::Context;

const LEVEL: &str = "pod-security.kubernetes.io/enforce";

/// A level that somebody has chosen stays.
pub async fn label_namespace(cx: &Context, name: &str) -> Result<Next> {
    let api = Api::<Namespace>::all(cx.client.clone());
    let namespace = api.get(name).await?;
    if !namespace.labels().contains_key(LEVEL) {
        let changes = json!({"metadata": {"labels": {LEVEL: "privileged"}}});
        api::patch(&api, &namespace, api::if_unchanged(&namespace, changes)).await?;
        tracing::info!(namespace = name, "privileged Pods are now allowed");
    }
    Ok(Next::Done)
}
