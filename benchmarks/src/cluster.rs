//! Holdfast on Kubernetes, installed by its chart on the cluster that KUBECONFIG names.
//! Each time is taken when a watch delivers the change, or from the container's first log line.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, LogParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::timing::{limit_heading, limit_row, median};

const ROUNDS: usize = 15;
const BURST: usize = 50;

/// By claim, when something was first seen.
#[derive(Clone, Default)]
pub struct Sightings(Arc<Mutex<HashMap<String, SystemTime>>>);

impl Sightings {
    fn of<K>(api: Api<K>, claim_of: fn(K) -> Option<String>) -> Self
    where
        K: Resource + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
    {
        let sightings = Self::default();
        let seen = Arc::clone(&sightings.0);
        tokio::spawn(watcher(api, watcher::Config::default()).applied_objects().for_each(
            move |object| {
                if let Some(claim) = object.ok().and_then(claim_of) {
                    seen.lock()
                        .unwrap_or_else(PoisonError::into_inner)
                        .entry(claim)
                        .or_insert_with(SystemTime::now);
                }
                async {}
            },
        ));
        sightings
    }

    pub async fn time(&self, claim: &str) -> Result<SystemTime> {
        poll(claim, async || self.0.lock().ok()?.get(claim).copied()).await
    }
}

pub async fn poll<T>(what: &str, look: impl AsyncFn() -> Option<T>) -> Result<T> {
    for _ in 0..600 {
        if let Some(found) = look().await {
            return Ok(found);
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    bail!("gave up waiting for {what}")
}

fn milliseconds(from: SystemTime, to: SystemTime) -> f64 {
    to.duration_since(from).unwrap_or_default().as_secs_f64() * 1000.0
}

pub async fn create<K>(api: &Api<K>, object: Value) -> Result<()>
where
    K: Clone + DeserializeOwned + Serialize + std::fmt::Debug,
{
    Ok(api.create(&PostParams::default(), &serde_json::from_value(object)?).await.map(drop)?)
}

fn claim(name: &str, class: &str) -> Value {
    let resources = json!({"requests": {"storage": "128Mi"}});
    json!({"metadata": {"name": name}, "spec": {"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": resources}})
}

fn pod(name: &str, script: &str, has_claim: bool) -> Value {
    let container = json!({
        "name": "main",
        "image": "localhost/busybox:lab",
        "command": ["/bin/sh", "-c", format!("{script}; exec sleep 3600")],
        "volumeMounts": has_claim.then(|| json!([{"name": "data", "mountPath": "/data"}])),
    });
    let volumes =
        has_claim.then(|| json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]));
    json!({"metadata": {"name": name}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [container], "volumes": volumes}})
}

struct Cluster {
    pods: Api<Pod>,
    claims: Api<PersistentVolumeClaim>,
    volumes: Api<PersistentVolume>,
    selected: Sightings,
    stored: Sightings,
    bound: Sightings,
}

pub async fn run() -> Result<()> {
    let client = Client::try_default().await?;
    let (claims, volumes) = (Api::default_namespaced(client.clone()), Api::all(client.clone()));
    let cluster = Cluster {
        selected: Sightings::of(claims.clone(), |claim: PersistentVolumeClaim| {
            claim
                .annotations()
                .contains_key("volume.kubernetes.io/selected-node")
                .then(|| claim.name_any())
        }),
        bound: Sightings::of(claims.clone(), |claim| {
            claim
                .status
                .filter(|status| status.phase.as_deref() == Some("Bound"))
                .and(claim.metadata.name)
        }),
        stored: Sightings::of(volumes.clone(), |volume: PersistentVolume| {
            volume.spec?.claim_ref?.name
        }),
        pods: Api::default_namespaced(client.clone()),
        claims,
        volumes,
    };
    cluster.on_holdfast("warm-up").await?;
    let (mut local, mut ours, mut provisioning) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        local.push(cluster.on_a_local_pv(&format!("local-{round}")).await?);
        let name = format!("holdfast-{round}");
        ours.push(cluster.on_holdfast(&name).await?);
        provisioning.push(milliseconds(
            cluster.selected.time(&name).await?,
            cluster.stored.time(&name).await?,
        ));
    }
    let burst = cluster.burst().await?;
    let (resident, anonymous) = cluster.largest_agent().await?;
    let (local, ours) = (median(local), median(ours));
    limit_heading("On Kubernetes");
    limit_row("node selected to PV", median(provisioning), 40.0, "ms");
    limit_row("last PV of 50", burst, 1500.0, "ms");
    limit_row("later Pod start", ours - local, 1150.0, "ms");
    limit_row("agent, resident", resident, 26.0, "MiB");
    limit_row("agent, anonymous", anonymous, 8.0, "MiB");
    println!(
        "A Pod starts in {ours:.0} ms, {:.2} times the {local:.0} ms on a local PV.",
        ours / local
    );
    cluster.pods.delete_collection(&DeleteParams::default(), &Default::default()).await?;
    crate::many_claims::run(&client, &cluster.bound).await
}

impl Cluster {
    async fn log(&self, pod: &str, timestamps: bool) -> Result<String> {
        let how = LogParams { timestamps, ..LogParams::default() };
        poll(pod, async || {
            self.pods.logs(pod, &how).await.ok().filter(|log| log.contains("started"))
        })
        .await
    }

    /// From making the Pod until its process runs.
    async fn start_pod(&self, name: &str) -> Result<f64> {
        let began = SystemTime::now();
        create(&self.pods, pod(name, "echo started", true)).await?;
        let log = self.log(name, true).await?;
        let started: k8s_openapi::jiff::Timestamp =
            log.split(' ').next().unwrap_or_default().parse()?;
        self.pods.delete(name, &DeleteParams::default()).await?;
        // So that taking it down does not slow the next.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        Ok(milliseconds(began, started.into()))
    }

    async fn on_holdfast(&self, name: &str) -> Result<f64> {
        create(&self.claims, claim(name, "holdfast")).await?;
        self.start_pod(name).await
    }

    async fn on_a_local_pv(&self, name: &str) -> Result<f64> {
        let any_node =
            json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]});
        let spec = json!({
            "capacity": {"storage": "128Mi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": "/tmp"},
            "claimRef": {"namespace": "default", "name": name},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [any_node]}},
        });
        create(&self.claims, claim(name, "")).await?;
        create(&self.volumes, json!({"metadata": {"name": name}, "spec": spec})).await?;
        self.bound.time(name).await?;
        self.start_pod(name).await
    }

    /// From the last selection to the last PV. Returns once every Pod runs.
    async fn burst(&self) -> Result<f64> {
        let names: Vec<_> = (0..BURST).map(|number| format!("burst-{number}")).collect();
        try_join_all(names.iter().map(|name| create(&self.claims, claim(name, "holdfast"))))
            .await?;
        try_join_all(names.iter().map(|name| create(&self.pods, pod(name, "echo started", true))))
            .await?;
        let last = async |sightings: &Sightings| {
            let times = try_join_all(names.iter().map(|name| sightings.time(name))).await?;
            times.into_iter().max().context("there are no claims")
        };
        let took = milliseconds(last(&self.selected).await?, last(&self.stored).await?);
        for name in &names {
            self.log(name, false).await?;
        }
        Ok(took)
    }

    /// Resident and anonymous MiB.
    async fn largest_agent(&self) -> Result<(f64, f64)> {
        let mut largest = (0.0_f64, 0.0_f64);
        for node in ["node1", "node2"] {
            let status = agent_file(&self.pods, node, "status").await?;
            largest.0 = largest.0.max(mebibytes(&status, "VmRSS:")?);
            largest.1 = largest.1.max(mebibytes(&status, "RssAnon:")?);
        }
        Ok(largest)
    }
}

/// Reads a file in the `/proc` directory of the node's agent.
pub async fn agent_file(pods: &Api<Pod>, node: &str, file: &str) -> Result<String> {
    let script = format!(
        "for id in $(pidof holdfast); do grep -q node-id /proc/$id/cmdline && cat /proc/$id/{file}; done; echo started"
    );
    let mut reader = pod("", &script, false);
    reader["metadata"] = json!({"generateName": "reader-"});
    (reader["spec"]["hostPID"], reader["spec"]["nodeName"]) = (true.into(), node.into());
    let name =
        pods.create(&PostParams::default(), &serde_json::from_value(reader)?).await?.name_any();
    let log = async || {
        pods.logs(&name, &LogParams::default()).await.ok().filter(|log| log.contains("started"))
    };
    poll(&name, log).await
}

/// Returns a field of a process's `status` file.
pub fn mebibytes(status: &str, field: &str) -> Result<f64> {
    let line = status.lines().find_map(|line| line.strip_prefix(field)).context("no agent runs")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}
