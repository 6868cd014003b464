//! The admission webhook places Pods with their volumes. It fails open, because a PV's own topology
//! and the checks at staging keep data safe without it.

mod affinity;
mod decision;
mod eviction;
mod needs;
mod stale;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use holdfast_model::text::excerpt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, PodSchedulingGate};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

pub(crate) use self::affinity::{matches, with_label};
use self::decision::Need;
pub(crate) use self::stale::{ADDED, own_affinity, pinned_to, required_rules};
use crate::error::Result;
use crate::facts::{Node, named};
use crate::moves::GATE;
use crate::watch::Cache;

const MAX_CLAIMS: usize = 256;

/// This policy applies to a Pod with a claim that does not exist yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingClaims {
    Allow,
    /// The Pod is denied only if it also has a claim of Holdfast's.
    DenyBesideOurs,
    Deny,
}

#[derive(Clone, Copy)]
pub struct Rules {
    pub missing_claims: MissingClaims,
    /// New claims must say that they accept local storage.
    pub require_acceptance: bool,
    /// An eviction waits at most this long for its Pod's volumes to be copied.
    pub max_drain_delay: Duration,
}

#[derive(Clone)]
pub struct Admission {
    pub(crate) client: Client,
    pub(crate) nodes: Arc<Cache<Node>>,
    pub(crate) rules: Rules,
}

enum Verdict {
    Allow,
    Patch(Vec<Value>),
    Deny(String),
    /// The client should try again, as after an eviction that a disruption budget refuses.
    Delay(String),
}

impl Admission {
    /// Answers an AdmissionReview.
    pub async fn review(&self, mut review: Value) -> Value {
        let mut request = review.get_mut("request").map(Value::take).unwrap_or_default();
        let mut response = json!({"uid": request["uid"], "allowed": true});
        match self.decide(&mut request).await {
            Ok(Verdict::Allow) => {}
            Ok(Verdict::Patch(operations)) => {
                response["patchType"] = json!("JSONPatch");
                response["patch"] = json!(ByteString(json!(operations).to_string().into_bytes()));
            }
            Ok(Verdict::Deny(message)) => {
                response["allowed"] = json!(false);
                response["status"] = json!({"code": 403, "message": message});
            }
            Ok(Verdict::Delay(message)) => {
                response["allowed"] = json!(false);
                response["status"] =
                    json!({"code": 429, "reason": "TooManyRequests", "message": message});
            }
            Err(error) => {
                tracing::warn!(%error, "admitted without a look at its volumes");
                let why = excerpt(&error.to_string());
                response["warnings"] =
                    json!([format!("Holdfast could not check the volumes: {why}")]);
            }
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }

    async fn decide(&self, request: &mut Value) -> Result<Verdict> {
        let object = request.get_mut("object").map(Value::take).unwrap_or_default();
        match (request["kind"]["kind"].as_str(), request["namespace"].as_str()) {
            (Some("Pod"), Some(namespace)) => {
                self.decide_pod(namespace, serde_json::from_value(object)?).await
            }
            (Some("Eviction"), Some(namespace)) => {
                self.decide_eviction(namespace, request, &object).await
            }
            (Some("PersistentVolumeClaim"), _) => {
                let claim: PersistentVolumeClaim = serde_json::from_value(object)?;
                if !needs::is_owned_by_pod(&claim) && self.lacks_acceptance(&claim).await? {
                    return Ok(Verdict::Deny(decision::not_accepted(&claim.name_any())));
                }
                Ok(Verdict::Allow)
            }
            _ => Ok(Verdict::Allow),
        }
    }

    /// Returns all nodes, and marks as cordoned those that the Pod's nodeSelector rules out.
    fn nodes_for(&self, selector: Option<&BTreeMap<String, String>>) -> Vec<(String, Arc<Node>)> {
        let mut nodes = self.nodes.select(|_| true);
        for (_, node) in &mut nodes {
            if selector.into_iter().flatten().any(|(key, it)| node.labels.get(key) != Some(it)) {
                Arc::make_mut(node).is_cordoned = true;
            }
        }
        nodes
    }

    async fn decide_pod(&self, namespace: &str, pod: Pod) -> Result<Verdict> {
        let spec = pod.spec.unwrap_or_default();
        let claims = spec.volumes.iter().flatten().filter_map(|volume| {
            match (&volume.persistent_volume_claim, &volume.ephemeral) {
                (Some(source), _) => Some((source.claim_name.clone(), false)),
                // A Pod whose name is yet to be generated has no such claim yet.
                (None, Some(_)) => {
                    Some((format!("{}-{}", named(&pod.metadata.name)?, volume.name), true))
                }
                (None, None) => None,
            }
        });
        let claims: Vec<_> = claims.collect();
        if claims.len() > MAX_CLAIMS {
            return Ok(Verdict::Allow);
        }
        let mut needs = try_join_all(claims.into_iter().map(|(name, is_ephemeral)| async move {
            self.need_of(namespace, &name, is_ephemeral).await.map(|need| (name, need))
        }))
        .await?;
        let is_missing = |(_, need): &(String, Need)| matches!(need, Need::Missing);
        if needs.iter().any(is_missing) && !self.denies_missing(namespace, &needs).await? {
            needs.retain(|need| !is_missing(need));
        }
        for volume in spec.volumes.iter().flatten().take(MAX_CLAIMS) {
            let template =
                volume.ephemeral.as_ref().and_then(|source| source.volume_claim_template.as_ref());
            let need = self.near_source(namespace, template.map(|template| &template.spec)).await;
            needs.push((volume.name.clone(), need));
        }
        self.nodes.filled().await;
        let given = spec.affinity.clone().and_then(|all| all.node_affinity).unwrap_or_default();
        let nodes = self.nodes_for(spec.node_selector.as_ref());
        let annotations = pod.metadata.annotations;
        let annotation = annotations.as_ref().and_then(|all| all.get(stale::ADDED));
        let is_restored = pod.metadata.labels.is_some_and(|all| all.contains_key(stale::RESTORED));
        let has_its_data = |(name, node): &&(String, Arc<Node>)| {
            needs.iter().all(|(_, need)| !matches!(need, Need::Durable(place) if !affinity::matches(place, name, node)))
        };
        let homes: Vec<_> =
            nodes.iter().filter(has_its_data).filter(|_| !is_restored).cloned().collect();
        let own = stale::without(given.clone(), &stale::stale(&given, annotation, &homes));
        let affinity = match decision::decide(own.clone(), named(&spec.node_name), &needs, &nodes) {
            Err(denial) => return Ok(Verdict::Deny(denial.to_string())),
            Ok(affinity) => affinity,
        };
        let added = serde_json::to_string(&stale::added(&own, &affinity))?;
        let add = |path: &str, value| json!({"op": "add", "path": path, "value": value});
        let mut gates = spec.scheduling_gates.unwrap_or_default();
        // The API server refuses a Pod that has both a node and a gate.
        let needs_gate = needs.iter().any(|(_, need)| matches!(need, Need::Arrival))
            && named(&spec.node_name).is_none()
            && gates.iter().all(|gate| gate.name != GATE);
        gates.push(PodSchedulingGate { name: GATE.to_owned() });
        let mut operations =
            Vec::from_iter(needs_gate.then(|| add("/spec/schedulingGates", json!(gates))));
        if affinity == given && annotation.map_or("[]", String::as_str) == added {
            return Ok(if needs_gate { Verdict::Patch(operations) } else { Verdict::Allow });
        }
        let mut annotations = annotations.unwrap_or_default();
        annotations.insert(stale::ADDED.to_owned(), added);
        operations.extend([
            match spec.affinity {
                Some(_) => add("/spec/affinity/nodeAffinity", json!(affinity)),
                None => add("/spec/affinity", json!({"nodeAffinity": affinity})),
            },
            add("/metadata/annotations", json!(annotations)),
        ]);
        Ok(Verdict::Patch(operations))
    }
}
