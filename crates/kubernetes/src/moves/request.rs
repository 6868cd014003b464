//! A user asks for a move with annotations of the claim. The controller removes them at its end.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Status;
use super::snapshot::MOVE_TO as TO;
use crate::api;
use crate::error::Result;

const TO_POOL: &str = "holdfast.csi/move-to-pool";
const BARE_PODS: &str = "holdfast.csi/move-bare-pods";
const DRAINED_AT: &str = "holdfast.csi/drained-at";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Request {
    /// This is a node's name, or [`Self::ELSEWHERE`]. Without it, the volume stays on its node if
    /// that has the pool.
    pub node: Option<String>,
    pub pool: Option<String>,
    /// A Pod that nothing would recreate may be evicted.
    pub evicts_bare_pods: bool,
    /// A drain has caused the request, and does the evicting.
    pub drained_at: Option<Timestamp>,
}

impl Request {
    pub const ELSEWHERE: &str = "*";

    pub fn elsewhere() -> Self {
        Self { node: Some(Self::ELSEWHERE.to_owned()), ..Self::default() }
    }

    pub(crate) fn for_drain() -> Self {
        Self { drained_at: Some(Timestamp::now()), ..Self::elsewhere() }
    }

    pub(crate) fn of(claim: &PersistentVolumeClaim) -> Option<Self> {
        let text = |key| claim.annotations().get(key).map(|text| text.trim().to_lowercase());
        let given = |key| text(key).filter(|text| !text.is_empty());
        let request = Self {
            node: given(TO),
            pool: given(TO_POOL),
            evicts_bare_pods: text(BARE_PODS).is_some_and(|word| word == "true"),
            drained_at: text(DRAINED_AT).and_then(|time| time.parse().ok()),
        };
        (request.node.is_some() || request.pool.is_some()).then_some(request)
    }

    /// Returns the patch of the annotations that stores this request. The default one removes any.
    pub(crate) fn annotations(&self) -> Value {
        json!({
            TO: self.node,
            TO_POOL: self.pool,
            BARE_PODS: self.evicts_bare_pods.then_some("true"),
            DRAINED_AT: self.drained_at,
        })
    }

    /// Stores the request in place of the last move's status. It fails if the claim has changed
    /// since it was read.
    pub(crate) async fn make(&self, client: &Client, claim: &PersistentVolumeClaim) -> Result<()> {
        let mut annotations = self.annotations();
        annotations[Status::ANNOTATION] = Value::Null;
        let changes = json!({"metadata": {"annotations": annotations}});
        api::patch_if_unchanged(&api::beside(client, claim), claim, changes).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(annotations: Value) -> Option<Request> {
        let mut annotations = annotations.as_object().unwrap().clone();
        annotations.retain(|_, value| !value.is_null());
        Request::of(
            &serde_json::from_value(json!({"metadata": {"annotations": annotations}})).unwrap(),
        )
    }

    #[test]
    fn a_request_is_read_as_it_was_stored_and_as_people_type_it() {
        let full =
            Request { pool: Some("fast".into()), evicts_bare_pods: true, ..Request::for_drain() };
        assert_eq!(read(full.annotations()), Some(full));
        assert_eq!(read(Request::default().annotations()), None);
        assert_eq!(read(json!({TO: " Node2\n"})).unwrap().node.unwrap(), "node2");
        assert_eq!(read(json!({TO: " ", BARE_PODS: "true"})), None);
    }
}
