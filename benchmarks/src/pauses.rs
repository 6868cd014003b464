//! How long a move pauses a workload, beside a restart of its Pod in place. The Pod notes when it is
//! told to stop, and its successor how long ago that was.

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, LogParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::cluster::{create, poll};
use crate::timing::{limit_heading, limit_row, median};

const ROUNDS: usize = 5;
const SCRIPT: &str = r#"
    now() { read -r seconds _ </proc/uptime; echo "$seconds"; }
    started=$(now); cd /data; job="--name=w --filename=data --size=${SIZE}g --thread --direct=1 --refill_buffers"
    [ -e stopped ] || { fio $job --rw=write --bs=1m --end_fsync=1 >/dev/null; now >stopped; }
    read -r stopped <stopped
    fio $job --rw=randwrite --bs=4k --rate_iops=1000 --time_based --runtime=1h --randrepeat=0 >/dev/null &
    trap 'now >stopped; exit' TERM; busybox sleep 3; echo "$stopped $started"; wait"#;

/// Waits for a Pod other than `last`, and returns it with the pause before it, in milliseconds.
async fn next_pod(pods: &Api<Pod>, name: &str, last: Option<&Pod>) -> Result<(Pod, f64)> {
    let look = async || {
        let pod = pods.get(name).await.ok().filter(|pod| pod.uid() != last.and_then(Pod::uid))?;
        let log = pods.logs(name, &LogParams::default()).await.ok()?;
        let (stopped, started) = log.trim().split_once(' ')?;
        Some((pod, (started.parse::<f64>().ok()? - stopped.parse::<f64>().ok()?) * 1000.0))
    };
    poll(name, look).await
}

/// Returns the median pauses of a restart and of a move.
async fn pauses(client: &Client, gibibytes: u64) -> Result<(f64, f64)> {
    let sets = Api::<StatefulSet>::default_namespaced(client.clone());
    let claims = Api::<PersistentVolumeClaim>::default_namespaced(client.clone());
    let (name, pods) = (format!("with-{gibibytes}"), Api::default_namespaced(client.clone()));
    let (pod_name, claim) = (format!("{name}-0"), format!("data-{name}-0"));
    let container = json!({
        "name": "main",
        "image": "localhost/fio:lab",
        "command": ["/bin/busybox", "sh", "-ec", SCRIPT],
        "env": [{"name": "SIZE", "value": gibibytes.to_string()}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let resources = json!({"requests": {"storage": format!("{}Gi", gibibytes.saturating_add(1))}});
    let spec = json!({"storageClassName": "holdfast", "accessModes": ["ReadWriteOnce"], "resources": resources});
    let set = json!({
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": spec}],
    });
    create(&sets, json!({"metadata": {"name": name}, "spec": set})).await?;
    let (mut pod, _) = next_pod(&pods, &pod_name, None).await?;
    let (mut restarts, mut moves) = (Vec::new(), Vec::new());
    let mut pause;
    let request = Patch::Merge(json!({"metadata": {"annotations": {"holdfast.csi/move-to": "*"}}}));
    for _ in 0..ROUNDS {
        pods.delete(&pod_name, &DeleteParams::default()).await?;
        (pod, pause) = next_pod(&pods, &pod_name, Some(&pod)).await?;
        restarts.push(pause);
        // The request is made again if the target has yet to destroy its copy from the last round.
        let has_ended = async || {
            let now = claims.get(&claim).await.ok()?;
            let status = now.annotations().get("holdfast.csi/move-status")?;
            (!now.annotations().contains_key("holdfast.csi/move-to"))
                .then(|| status.contains("\"Moved\""))
        };
        let has_moved = async || {
            claims.patch(&claim, &PatchParams::default(), &request).await.ok()?;
            poll("the move", &has_ended).await.ok()?.then_some(())
        };
        poll("a target with room", has_moved).await?;
        (pod, pause) = next_pod(&pods, &pod_name, Some(&pod)).await?;
        moves.push(pause);
    }
    println!(
        "With {gibibytes} GiB, restarts pause for {restarts:.0?} ms, and moves for {moves:.0?} ms."
    );
    sets.delete(&name, &DeleteParams::default()).await?;
    claims.delete(&claim, &DeleteParams::default()).await.context("cannot delete the claim")?;
    Ok((median(restarts), median(moves)))
}

pub async fn run() -> Result<()> {
    let client = Client::try_default().await?;
    let (small, large) = (pauses(&client, 1).await?, pauses(&client, 10).await?);
    limit_heading("What a move adds to the pause of a restart, under 1,000 random writes a second");
    limit_row("1 GiB of data", small.1 - small.0, 2000.0, "ms");
    limit_row("10 GiB of data", large.1 - large.0, 2000.0, "ms");
    Ok(())
}
