//! The certificate authority that the replicas share through a Secret.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_cluster::link::{Authority, Identity, Peer};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;

use crate::api;
use crate::error::{Error, Result};
use crate::names::{AUTHORITY_SECRET, CONTROLLER, TRUST_CONFIG_MAP, TRUST_KEY, WEBHOOKS};

const LOOK_EVERY: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

/// Keeps `latest` as the Secret has it, and this replica's own certificate valid.
pub async fn keep_authority(
    client: &Client,
    lifetime: Duration,
    identity: &Identity,
    latest: watch::Sender<Option<Arc<Authority>>>,
) -> Infallible {
    let renew_after = lifetime.checked_div(3).unwrap_or_default();
    let for_admission = [format!("{CONTROLLER}.{}.svc", client.default_namespace())];
    let mut signed_at = Instant::now();
    let mut refresh = async || -> Result<()> {
        let authority = read_or_make(client, lifetime).await?;
        let same = |known: &Arc<Authority>| known.certificate_pem() == authority.certificate_pem();
        let certificate = authority.certificate_pem().to_owned();
        if !latest.borrow().as_ref().is_some_and(same) || signed_at.elapsed() >= renew_after {
            identity.replace(authority.credentials(Peer::Controller, &for_admission)?);
            latest.send_replace(Some(authority.into()));
            signed_at = Instant::now();
        }
        publish(client, &certificate).await?;
        publish_for_admission(client, &certificate).await
    };
    loop {
        let pause = refresh().await.map_or_else(
            |error| {
                if !error.is_conflict() {
                    tracing::warn!(%error, "cannot keep the peer link's authority");
                }
                RETRY_AFTER
            },
            |()| LOOK_EVERY.min(renew_after),
        );
        tokio::time::sleep(pause).await;
    }
}

/// The chart makes the Secret empty, so that the controller needs no right to any other.
async fn read_or_make(client: &Client, lifetime: Duration) -> Result<Authority> {
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    let secret = secrets.get_opt(AUTHORITY_SECRET).await?;
    let secret =
        secret.ok_or_else(|| Error::NotInstalled(format!("the Secret {AUTHORITY_SECRET}")))?;
    let text = |key| Some(String::from_utf8_lossy(&secret.data.as_ref()?.get(key)?.0));
    if let (Some(certificate), Some(key)) = (text(CERTIFICATE), text(KEY)) {
        return Ok(Authority::open(&certificate, &key, lifetime)?);
    }
    let (certificate, key) = Authority::generate()?;
    let filled = json!({"stringData": {CERTIFICATE: certificate, KEY: key}});
    api::patch(&secrets, &secret, api::if_unchanged(&secret, filled)).await?;
    tracing::info!("made a new authority for the peer link");
    Ok(Authority::open(&certificate, &key, lifetime)?)
}

async fn publish(client: &Client, certificate: &str) -> Result<()> {
    let config_maps = Api::<ConfigMap>::default_namespaced(client.clone());
    let trust = config_maps.get(TRUST_CONFIG_MAP).await?;
    let published = trust.data.as_ref().and_then(|data| data.get(TRUST_KEY));
    if published.is_none_or(|published| published != certificate) {
        let changes = api::if_unchanged(&trust, json!({"data": {TRUST_KEY: certificate}}));
        api::patch(&config_maps, &trust, changes).await?;
    }
    Ok(())
}

/// The chart may have been installed without the webhook.
async fn publish_for_admission(client: &Client, certificate: &str) -> Result<()> {
    let (api, bundle) =
        (Api::<MutatingWebhookConfiguration>::all(client.clone()), ByteString(certificate.into()));
    let Some(configuration) = api.get_opt(WEBHOOKS).await? else { return Ok(()) };
    let outdated = configuration
        .webhooks
        .iter()
        .flatten()
        .filter(|hook| hook.client_config.ca_bundle.as_ref() != Some(&bundle));
    let hooks: Vec<_> = outdated
        .map(|hook| json!({"name": hook.name, "clientConfig": {"caBundle": bundle}}))
        .collect();
    if !hooks.is_empty() {
        api::patch(
            &api,
            &configuration,
            api::if_unchanged(&configuration, json!({"webhooks": hooks})),
        )
        .await?;
    }
    Ok(())
}
