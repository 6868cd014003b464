//! A TokenReview proves which node an agent's token belongs to.

use holdfast_csi::DRIVER_NAME;
use holdfast_peer::link::Attestor;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::api::PostParams;
use kube::{Api, Client};
use tonic::Status;

use crate::Error;
use crate::names::AGENT_ACCOUNT;

/// The API server writes this claim into a Pod's token, so the Pod cannot choose it.
const NODE_NAME: &str = "authentication.kubernetes.io/node-name";

pub struct TokenReviewer(pub Client);

#[tonic::async_trait]
impl Attestor for TokenReviewer {
    async fn node_of(&self, token: &str) -> Result<String, Status> {
        let spec = TokenReviewSpec {
            audiences: Some(vec![DRIVER_NAME.into()]),
            token: Some(token.into()),
        };
        let review = TokenReview { spec, ..TokenReview::default() };
        let answer = Api::all(self.0.clone()).create(&PostParams::default(), &review).await;
        let answer = answer.map_err(|error| Status::unavailable(Error::from(error).to_string()))?;
        proven_node(answer.status.unwrap_or_default(), self.0.default_namespace())
    }
}

fn proven_node(verdict: TokenReviewStatus, namespace: &str) -> Result<String, Status> {
    let is_for_us = verdict.audiences.iter().flatten().any(|audience| audience == DRIVER_NAME);
    if verdict.authenticated != Some(true) || !is_for_us {
        let message = format!("the token is not a valid one for the audience {DRIVER_NAME}");
        return Err(Status::unauthenticated(message));
    }
    let user = verdict.user.unwrap_or_default();
    let account = format!("system:serviceaccount:{namespace}:{AGENT_ACCOUNT}");
    if user.username.as_ref() != Some(&account) {
        return Err(Status::permission_denied(format!("only {account} gets a certificate")));
    }
    let node = user.extra.and_then(|mut extra| extra.remove(NODE_NAME)?.pop());
    node.ok_or_else(|| Status::permission_denied("the token is bound to no node; use a Pod's"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_agents_own_token_proves_a_node() {
        let good = json!({
            "authenticated": true,
            "audiences": ["holdfast.csi"],
            "user": {"username": "system:serviceaccount:ours:holdfast-node", "extra": {NODE_NAME: ["n1"]}},
        });
        let judge = |verdict| proven_node(serde_json::from_value(verdict).unwrap(), "ours").ok();
        assert_eq!(judge(good.clone()).unwrap(), "n1");
        for (place, value) in [
            ("/authenticated", json!(false)),
            ("/audiences", json!(["kubernetes"])),
            ("/user/username", json!("system:serviceaccount:theirs:holdfast-node")),
            ("/user/extra", json!({})),
        ] {
            let mut bad = good.clone();
            *bad.pointer_mut(place).unwrap() = value;
            assert_eq!(judge(bad), None, "{place}");
        }
    }
}
