//! The replicas share their certificate authority through a Secret.

use holdfast_peer::link::{Authority, AuthorityStore};
use holdfast_peer::{CallError, CallResult, Cause};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};
use serde_json::json;

use crate::api;
use crate::error::{Error, Result};
use crate::names::{AUTHORITY_SECRET, TRUST_CONFIG_MAP, TRUST_KEY, WEBHOOKS};

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

pub struct SecretAuthorityStore(pub Client);

#[tonic::async_trait]
impl AuthorityStore for SecretAuthorityStore {
    async fn read_or_make(&self) -> CallResult<(String, String)> {
        read_or_make(&self.0).await.map_err(status_of)
    }

    async fn publish(&self, certificate: &str) -> CallResult<()> {
        publish(&self.0, certificate).await.map_err(status_of)?;
        publish_for_admission(&self.0, certificate).await.map_err(status_of)
    }
}

fn status_of(error: Error) -> CallError {
    if error.is_conflict() { Cause::TryAgain.error(error) } else { error.into() }
}

/// The chart creates the Secret empty, so that the controller needs no right to any other Secret.
async fn read_or_make(client: &Client) -> Result<(String, String)> {
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    let secret = secrets.get_opt(AUTHORITY_SECRET).await?;
    let secret =
        secret.ok_or_else(|| Error::NotInstalled(format!("the Secret {AUTHORITY_SECRET}")))?;
    let text = |key| Some(String::from_utf8_lossy(&secret.data.as_ref()?.get(key)?.0));
    if let (Some(certificate), Some(key)) = (text(CERTIFICATE), text(KEY)) {
        return Ok((certificate.into(), key.into()));
    }
    let (certificate, key) = Authority::generate()?;
    let filled = json!({"stringData": {CERTIFICATE: certificate, KEY: key}});
    api::patch_if_unchanged(&secrets, &secret, filled).await?;
    tracing::info!("made a new authority for the peer link");
    Ok((certificate, key))
}

async fn publish(client: &Client, certificate: &str) -> Result<()> {
    let config_maps = Api::<ConfigMap>::default_namespaced(client.clone());
    let trust = config_maps.get(TRUST_CONFIG_MAP).await?;
    let published = trust.data.as_ref().and_then(|data| data.get(TRUST_KEY));
    if published.is_none_or(|published| published != certificate) {
        let changes = json!({"data": {TRUST_KEY: certificate}});
        api::patch_if_unchanged(&config_maps, &trust, changes).await?;
    }
    Ok(())
}

/// The chart may have been installed without the webhook.
async fn publish_for_admission(client: &Client, certificate: &str) -> Result<()> {
    let api = api::all::<MutatingWebhookConfiguration>(client);
    let bundle = ByteString(certificate.into());
    let Some(configuration) = api.get_opt(WEBHOOKS).await? else { return Ok(()) };
    let hooks = configuration.webhooks.iter().flatten();
    let hooks: Vec<_> = hooks
        .filter(|hook| hook.client_config.ca_bundle.as_ref() != Some(&bundle))
        .map(|hook| json!({"name": hook.name, "clientConfig": {"caBundle": bundle}}))
        .collect();
    if !hooks.is_empty() {
        api::patch_if_unchanged(&api, &configuration, json!({"webhooks": hooks})).await?;
    }
    Ok(())
}
