//! The controller's memory, work and idle writes with 10,000 claims. The cluster's nodes are on
//! this machine, so their processes show in `/proc`.

use std::fs;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::api::flowcontrol::v1::FlowSchema;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client};
use serde_json::json;

use crate::cluster::{Sightings, create};
use crate::timing::{heading, limit_heading, limit_row, row};

const CLAIMS: u32 = 10_000;
const BATCH: u32 = 500;
/// The kernel's unit of processor time.
const TICK_MILLISECONDS: f64 = 10.0;
/// Longer than the agents' sweeps, and than the controller keeps what it has measured.
const IDLE_FOR: Duration = Duration::from_secs(70);

/// A file of each of the controller's processes.
fn of_controllers(file: &str) -> Result<Vec<String>> {
    let is_controller = |process: &std::path::PathBuf| {
        fs::read_to_string(process.join("cmdline"))
            .is_ok_and(|words| words.contains("holdfast\0controller\0"))
    };
    let processes =
        fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(is_controller);
    Ok(processes.filter_map(|process| fs::read_to_string(process.join(file)).ok()).collect())
}

fn processor_milliseconds() -> Result<f64> {
    let ticks =
        |stat: &String| stat.split(' ').skip(13).take(2).flat_map(str::parse::<f64>).sum::<f64>();
    Ok(of_controllers("stat")?.iter().map(ticks).sum::<f64>() * TICK_MILLISECONDS)
}

fn peak_mebibytes() -> Result<f64> {
    let peak = |status: &String| {
        status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()
    };
    Ok(of_controllers("status")?
        .iter()
        .filter_map(peak)
        .reduce(f64::max)
        .context("no controller runs")?
        / 1024.0)
}

/// Gives the controller's processor time for each.
async fn bind(
    claims: &Api<PersistentVolumeClaim>,
    bound: &Sightings,
    numbers: Range<u32>,
) -> Result<f64> {
    let before = processor_milliseconds()?;
    let names: Vec<_> = numbers.clone().map(|number| format!("many-{number}")).collect();
    let claim = |name: &String| {
        let resources = json!({"requests": {"storage": "1Mi"}});
        let spec = json!({"storageClassName": "at-once", "volumeMode": "Block", "accessModes": ["ReadWriteOnce"], "resources": resources});
        create(claims, json!({"metadata": {"name": name}, "spec": spec}))
    };
    for batch in names.chunks(BATCH as usize) {
        stream::iter(batch).map(claim).buffer_unordered(8).try_collect::<()>().await?;
        for name in batch {
            bound.time(name).await?;
        }
    }
    Ok((processor_milliseconds()? - before) / f64::from(numbers.end.saturating_sub(numbers.start)))
}

/// The API server counts the requests that match a flow schema.
async fn writes_while_idle(client: &Client) -> Result<f64> {
    let subjects = json!([{"kind": "Group", "group": {"name": "system:serviceaccounts:holdfast"}}]);
    let schema = |name: &str, precedence: u32, resources: &str| {
        let verbs = ["create", "update", "patch", "delete", "deletecollection"];
        let rule = json!({"verbs": verbs, "apiGroups": ["*"], "resources": [resources], "namespaces": ["*"], "clusterScope": true});
        let rules = json!([{"subjects": subjects, "resourceRules": [rule]}]);
        json!({"metadata": {"name": name}, "spec": {"matchingPrecedence": precedence, "priorityLevelConfiguration": {"name": "workload-low"}, "rules": rules}})
    };
    let schemas = Api::<FlowSchema>::all(client.clone());
    create(&schemas, schema("holdfast-leases", 10, "leases")).await?;
    create(&schemas, schema("holdfast-writes", 11, "*")).await?;
    tokio::time::sleep(IDLE_FOR).await;
    let metrics = client.request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
    let count = |schema: &str| {
        let start =
            format!("apiserver_flowcontrol_dispatched_requests_total{{flow_schema=\"{schema}\"");
        metrics
            .lines()
            .find(|line| line.starts_with(&start))?
            .rsplit(' ')
            .next()?
            .parse::<f64>()
            .ok()
    };
    count("holdfast-leases").context("not even the leases were counted")?;
    Ok(count("holdfast-writes").unwrap_or(0.0))
}

pub async fn run(client: &Client, bound: &Sightings) -> Result<()> {
    let class = json!({"metadata": {"name": "at-once"}, "provisioner": "holdfast.csi"});
    create(&Api::<StorageClass>::all(client.clone()), class).await?;
    let claims = Api::default_namespaced(client.clone());
    let first = bind(&claims, bound, 0..1000).await?;
    bind(&claims, bound, 1000..9000).await?;
    let last = bind(&claims, bound, 9000..CLAIMS).await?;
    heading("The controller's processor time", "first 1,000", "last 1,000");
    row("for a claim", first, last, 1.5);

    limit_heading("With 10,000 claims");
    limit_row("controller, peak", peak_mebibytes()?, 100.0, "MiB");
    let controllers = ListParams::default().labels("app.kubernetes.io/component=controller");
    Api::<Pod>::namespaced(client.clone(), "holdfast")
        .delete_collection(&DeleteParams::default(), &controllers)
        .await?;
    tokio::time::sleep(Duration::from_secs(5)).await;
    bind(&claims, bound, CLAIMS..CLAIMS.saturating_add(1)).await?;
    tokio::time::sleep(Duration::from_secs(10)).await;
    limit_row("idle API writes", writes_while_idle(client).await?, 0.0, "");
    limit_row("a new leader, peak", peak_mebibytes()?, 100.0, "MiB");
    Ok(())
}
