//! This module verifies a workload identity, and finds the node that it belongs to.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use holdfast_csi::DRIVER_NAME;
use holdfast_peer::link::Attestor;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;

use crate::api::{Nomad, SigningKey};
use crate::cluster::{AGENTS, now};

#[derive(Deserialize)]
struct Header {
    kid: String,
}

#[derive(Deserialize)]
struct Claims {
    /// The audience is one string, or a list of them.
    aud: Value,
    exp: u64,
    nomad_namespace: String,
    nomad_job_id: String,
    nomad_allocation_id: String,
}

pub struct IdentityChecker(pub Nomad);

#[tonic::async_trait]
impl Attestor for IdentityChecker {
    async fn node_of(&self, token: &str) -> Result<String, Status> {
        let claims = verified(token, &self.0.signing_keys().await?).ok_or_else(|| {
            Status::unauthenticated("the token is no identity that Nomad has signed with a ttl")
        })?;
        claims.require_agent(&self.0.namespace, now())?;
        match self.0.allocation(&claims.nomad_allocation_id).await? {
            Some(allocation) if !allocation.has_ended() => Ok(allocation.node_name),
            _ => Err(Status::permission_denied("the token's allocation has ended")),
        }
    }
}

/// Returns the token's claims if its signature is valid. The algorithm is always RS256, whatever
/// the header says.
fn verified(token: &str, keys: &[SigningKey]) -> Option<Claims> {
    let bytes = |text: &str| URL_SAFE_NO_PAD.decode(text).ok();
    let (signed, signature) = token.rsplit_once('.')?;
    let (header, claims) = signed.split_once('.')?;
    let Header { kid } = serde_json::from_slice(&bytes(header)?).ok()?;
    let key = keys.iter().find(|key| key.kid == kid)?;
    let key = RsaPublicKeyComponents { n: bytes(&key.n)?, e: bytes(&key.e)? };
    key.verify(&RSA_PKCS1_2048_8192_SHA256, signed.as_bytes(), &bytes(signature)?).ok()?;
    serde_json::from_slice(&bytes(claims)?).ok()
}

impl Claims {
    fn require_agent(&self, namespace: &str, now: u64) -> Result<(), Status> {
        let audiences = self.aud.as_array().map_or(std::slice::from_ref(&self.aud), Vec::as_slice);
        if self.exp <= now || !audiences.iter().any(|audience| audience == DRIVER_NAME) {
            return Err(Status::unauthenticated(format!(
                "the token is not a valid one for the audience {DRIVER_NAME}"
            )));
        }
        let rest = self.nomad_job_id.strip_prefix(AGENTS);
        if self.nomad_namespace != namespace
            || !rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        {
            return Err(Status::permission_denied(format!(
                "only the jobs {AGENTS} and {AGENTS}-* in {namespace} get a certificate"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_agents_own_identity_proves_a_node() {
        for (key, value, is_accepted) in [
            ("exp", json!(11), true),
            ("exp", json!(10), false),
            ("aud", json!(["other", "holdfast.csi"]), true),
            ("aud", json!("nomadproject.io"), false),
            ("nomad_namespace", json!("default"), false),
            ("nomad_job_id", json!("holdfast-node-nvme"), true),
            ("nomad_job_id", json!("holdfast-nodes"), false),
        ] {
            let mut claims = json!({
                "aud": "holdfast.csi", "exp": 11, "nomad_namespace": "ours",
                "nomad_job_id": "holdfast-node", "nomad_allocation_id": "a",
            });
            claims[key] = value;
            let claims: Claims = serde_json::from_value(claims).unwrap();
            assert_eq!(claims.require_agent("ours", 10).is_ok(), is_accepted, "{key}");
        }
    }
}
