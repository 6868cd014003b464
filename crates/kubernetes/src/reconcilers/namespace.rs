//! This reconciler lets the agents' Pods into a namespace that `helm install --create-namespace`
//! has made. Helm does not label that, and some distributions admit no privileged Pod without a
//! label.

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::queue::Next;
use crate::api;
use crate::error::Result;
use crate::reconcilers::context::Context;

const LEVEL: &str = "pod-security.kubernetes.io/enforce";

/// Allows privileged Pods, unless somebody has already chosen a level.
pub async fn label_namespace(cx: &Context, name: &str) -> Result<Next> {
    let api = Api::<Namespace>::all(cx.client.clone());
    let namespace = api.get(name).await?;
    if !namespace.labels().contains_key(LEVEL) {
        let changes = json!({"metadata": {"labels": {LEVEL: "privileged"}}});
        api::patch_if_unchanged(&api, &namespace, changes).await?;
        tracing::info!(namespace = name, "privileged Pods are now allowed");
    }
    Ok(Next::Done)
}
