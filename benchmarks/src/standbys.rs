//! What a standby costs a workload and its agent, and how far behind it is. Both nodes share this
//! machine's disk and processors, which real nodes do not.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{DeleteParams, ListParams, LogParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::cluster::{agent_file, create, mebibytes, poll};
use crate::timing::{limit_heading, limit_row, median};

const WRITING: Duration = Duration::from_secs(60);
const MANY: usize = 100;

/// The first copy has 30 seconds. The report has the bytes written and the longest write.
const FIO: &str = r#"
    cd /v0; job="--name=w --filename=data --size=1g --thread --direct=1 --refill_buffers"
    fio $job --rw=write --bs=1m --end_fsync=1 >/dev/null; echo filled; busybox sleep 30; echo writing
    fio $job --rw=randwrite --bs=4k --rate_iops=1000 --time_based --runtime=60 --output-format=json
    echo done"#;

/// The first database has no standby. The second is warmed up for one interval, so that each commit
/// during its measurement has a whole interval's changes.
const PGBENCH: &str = r#"
    export PGHOST=/tmp PGUSER=postgres
    for n in 0 1; do
        initdb -D /v$n/pg -A trust -U postgres; pg_ctl -D /v$n/pg -o "-k /tmp -p 543$n" -l /tmp/log -w start
        pgbench -p 543$n -iqs 20
    done >/dev/null 2>&1
    run() { pgbench -p "543$1" -nc4 -T "$2" | busybox awk '/^tps/ { print $3 }'; }
    busybox sleep 35; run 0 10 >/dev/null; before=$(run 0 45); run 1 30 >/dev/null; with=$(run 1 90)
    busybox sleep 35; echo "$before $with $(run 0 45)"; echo done"#;

const TRICKLE: &str = r#"
    for round in $(seq 20); do
        for at in /v*[0-9]; do dd if=/dev/urandom of=$at/$round bs=64k count=4 conv=fsync 2>/dev/null; done
        sleep 2
    done; echo done"#;

struct Bench {
    client: Client,
    pods: Api<Pod>,
    claims: Api<PersistentVolumeClaim>,
}

impl Bench {
    /// Starts a Pod on `node1`, with a claim of each class at `/v0`, `/v1` and so on.
    async fn start(&self, name: &str, mut container: Value, claims: &[(&str, &str)]) -> Result<()> {
        let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
        for (index, (class, size)) in claims.iter().enumerate() {
            let claim = format!("{name}-{index}");
            let spec = json!({
                "storageClassName": class,
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": size}},
            });
            create(&self.claims, json!({"metadata": {"name": claim}, "spec": spec})).await?;
            volumes.push(json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}}));
            mounts.push(json!({"name": claim, "mountPath": format!("/v{index}")}));
        }
        (container["name"], container["volumeMounts"]) = ("main".into(), mounts.into());
        let on_node1 =
            json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1"]});
        let preference = json!({"weight": 100, "preference": {"matchExpressions": [on_node1]}});
        let spec = json!({
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}},
            "containers": [container],
            "securityContext": {"runAsUser": 1000, "fsGroup": 1000},
            "terminationGracePeriodSeconds": 0,
            "volumes": volumes,
        });
        create(&self.pods, json!({"metadata": {"name": name}, "spec": spec})).await
    }

    /// Returns the Pod's log up to this line.
    async fn log_until(&self, pod: &str, line: &str) -> Result<String> {
        let look = async || {
            let log = self.pods.logs(pod, &LogParams::default()).await.ok()?;
            Some(log.split_once(&format!("{line}\n"))?.0.to_owned())
        };
        match poll(pod, &look).await {
            Err(_) => poll(pod, &look).await,
            found => found,
        }
    }

    async fn node_of(&self, pod: &str) -> Result<String> {
        self.pods.get(pod).await?.spec.and_then(|spec| spec.node_name).context("no node")
    }

    /// Returns the values of one metric of the node's agent.
    async fn metric(&self, node: &str, name: &str) -> Result<Vec<f64>> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = Api::<Pod>::namespaced(self.client.clone(), "holdfast").list(&on_node).await?;
        let agent = pods.iter().map(Pod::name_any).find(|name| !name.contains("controller"));
        let agent = agent.context("no agent runs")?;
        let path = format!("/api/v1/namespaces/holdfast/pods/{agent}:9809/proxy/metrics");
        let text = self.client.request_text(http::Request::get(path).body(Vec::new())?).await?;
        let value = |line: &str| line.strip_prefix(name)?.rsplit(' ').next()?.parse().ok();
        Ok(text.lines().filter_map(value).collect())
    }

    async fn sent_bytes(&self, node: &str) -> Result<f64> {
        let counters = agent_file(&self.pods, node, "net/dev").await?;
        let line = counters.lines().find(|line| line.contains("eth0:")).context("no interface")?;
        Ok(line.split_whitespace().nth(9).context("no count of sent bytes")?.parse()?)
    }

    async fn clear(&self) -> Result<()> {
        self.pods.delete_collection(&DeleteParams::default(), &Default::default()).await?;
        self.claims.delete_collection(&DeleteParams::default(), &Default::default()).await?;
        let is_clear = async || {
            self.claims.list(&Default::default()).await.ok()?.items.is_empty().then_some(())
        };
        poll("the claims to go", is_clear).await
    }

    async fn under_random_writes(&self) -> Result<()> {
        self.start("fio", program("localhost/fio:lab", FIO), &[("every-5s", "2Gi")]).await?;
        self.log_until("fio", "filled").await?;
        let node = self.node_of("fio").await?;
        tokio::time::sleep(Duration::from_secs(25)).await;
        let sent_before = self.sent_bytes(&node).await?;
        self.log_until("fio", "writing").await?;
        let (began, mut lags) = (Instant::now(), Vec::new());
        while began.elapsed() < WRITING {
            lags.extend(self.metric(&node, "holdfast_volume_standby_lag_seconds").await?);
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let log = self.log_until("fio", "done").await?;
        let report: Value = serde_json::from_str(log.trim_start_matches(|letter| letter != '{'))?;
        let writes = &report["jobs"][0]["write"];
        let (written, longest) = (writes["io_bytes"].as_f64(), writes["lat_ns"]["max"].as_f64());
        let (written, longest) = written.zip(longest).context("fio gave no report")?;
        let sent = self.sent_bytes(&node).await? - sent_before;
        limit_heading("A standby every 5 s, under 1,000 random writes of 4 KiB a second in 1 GiB");
        // The metric is rounded down.
        limit_row(
            "the largest lag",
            lags.iter().fold(0.0, |most, lag| lag.max(most)) + 1.0,
            10.0,
            "s",
        );
        println!(
            "The median lag is {:.0} s, and the longest write takes {:.0} ms. {:.1} bytes are sent for each one written.",
            median(lags),
            longest / 1e6,
            sent / written
        );
        self.clear().await
    }

    async fn under_pgbench(&self, postgresql: &str) -> Result<()> {
        let mut container = program("localhost/postgres:lab", PGBENCH);
        container["env"] = json!([{"name": "PATH", "value": format!("{postgresql}/bin:/bin")}, {"name": "TZ", "value": "GMT"}]);
        self.start("pg", container, &[("holdfast", "2Gi"), ("every-30s", "2Gi")]).await?;
        let rates = self.log_until("pg", "done").await?;
        let rates = rates.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        let [before, with, after] = rates[..] else { anyhow::bail!("pgbench gave {rates:?}") };
        let ratio = with / f64::midpoint(before, after);
        let verdict = if ratio >= 0.9 { "met" } else { "MISSED" };
        println!(
            "\nWith a standby every 30 s, pgbench makes {with:.0} transactions a second, between {before:.0} and {after:.0} \
             without: {ratio:.2} (target 0.90): {verdict}"
        );
        self.clear().await
    }

    async fn with_many_volumes(&self) -> Result<()> {
        let names: Vec<_> = (0..MANY / 4).map(|number| format!("many-{number}")).collect();
        let is_cordoned =
            |is: bool| kube::api::Patch::Merge(json!({"spec": {"unschedulable": is}}));
        let nodes = Api::<k8s_openapi::api::core::v1::Node>::all(self.client.clone());
        nodes.patch("node2", &Default::default(), &is_cordoned(true)).await?;
        for name in &names {
            let script = format!("echo started; sleep 60; {TRICKLE}");
            self.start(name, program("localhost/busybox:lab", &script), &[("every-5s", "32Mi"); 4])
                .await?;
        }
        for name in &names {
            self.log_until(name, "started").await?;
        }
        nodes.patch("node2", &Default::default(), &is_cordoned(false)).await?;
        for name in &names {
            self.log_until(name, "done").await?;
        }
        let are_protected = async || {
            let values = self.metric("node1", "holdfast_volume_protected").await.ok()?;
            (values.iter().filter(|value| **value > 0.0).count() == MANY).then_some(())
        };
        poll("a commit of each volume", are_protected).await?;
        limit_heading(
            "An agent with 100 protected volumes, all written, and the one with their standbys",
        );
        for (role, node) in [("source", "node1"), ("standby", "node2")] {
            let status = agent_file(&self.pods, node, "status").await?;
            limit_row(&format!("{role}, peak"), mebibytes(&status, "VmHWM:")?, 64.0, "MiB");
            limit_row(&format!("{role}, afterwards"), mebibytes(&status, "VmRSS:")?, 64.0, "MiB");
        }
        self.clear().await
    }
}

fn program(image: &str, script: &str) -> Value {
    let script = format!("{script}; exec busybox sleep 3600");
    json!({"image": image, "command": ["/bin/busybox", "sh", "-ec", script]})
}

/// `postgresql` is the directory of its installation, which is also in the image.
pub async fn run(postgresql: &str) -> Result<()> {
    let client = Client::try_default().await?;
    for every in ["5s", "30s"] {
        let class = json!({
            "metadata": {"name": format!("every-{every}")},
            "provisioner": "holdfast.csi",
            "volumeBindingMode": "WaitForFirstConsumer",
            "parameters": {"standbyEvery": every},
        });
        create(&Api::<StorageClass>::all(client.clone()), class).await?;
    }
    let (pods, claims) =
        (Api::default_namespaced(client.clone()), Api::default_namespaced(client.clone()));
    let bench = Bench { client, pods, claims };
    // The peak of an agent's memory cannot be reset, so this comes first.
    bench.with_many_volumes().await?;
    bench.under_random_writes().await?;
    bench.under_pgbench(postgresql).await
}
