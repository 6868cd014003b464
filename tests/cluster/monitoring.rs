//! The chart's alerts and dashboard, in a real Prometheus that scrapes the real Pods.

use std::fs;

use serde_json::{Value, json};

use crate::lab::{Beside, Lab, ROOT, check, eventually, text};
use crate::objects::*;
use crate::snapshots::backups::Store;

/// Of the line that the chart renders under this key.
fn rendered(lab: &Lab, key: &str) -> Value {
    let all = "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.team=1";
    let chart = format!("{ROOT}/charts/holdfast");
    let words = [
        "exec",
        "control",
        "helm",
        "template",
        &chart,
        "-s",
        "templates/monitoring.yaml",
        "--set",
        all,
    ];
    let manifest = lab.try_run(&words, "").unwrap();
    assert_eq!(manifest.matches("    team: \"1\"").count(), 3, "{manifest}");
    serde_json::from_str(manifest.lines().find_map(|line| line.strip_prefix(key)).unwrap()).unwrap()
}

fn query(lab: &Lab, expression: &str) -> Result<Vec<Value>, String> {
    let escaped: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let answer = lab.attempt(&format!(
        "exec control busybox wget -Y off -qO- http://127.0.0.1:9090/api/v1/query?query={escaped}"
    ))?;
    Ok(serde_json::from_str::<Value>(&answer).unwrap()["data"]["result"]
        .as_array()
        .unwrap()
        .clone())
}

#[track_caller]
fn has_series(lab: &Lab, expression: &str) -> Vec<Value> {
    eventually(|| {
        query(lab, expression)
            .and_then(|series| check(!series.is_empty(), expression).map(|()| series))
    })
}

#[test]
fn the_alerts_and_the_dashboard_use_metrics_that_are_exported() {
    let lab = Lab::take();
    let home = tempfile::tempdir().unwrap();
    let _store = Store::start(&lab, home.path());
    let parameters = json!({"standbyEvery": "5s", "backupEvery": "1h"});
    let class = class("safe", "WaitForFirstConsumer", json!({"parameters": parameters}));
    lab.run("kubectl cordon node2");
    lab.apply(&[class, claim("data", "safe", "64Mi"), pod("data", &["data"])]);
    lab.shell("data", "true");
    lab.run("kubectl uncordon node2");
    let (rules, directory) = (rendered(&lab, "spec: "), tempfile::tempdir().unwrap());
    let target = |pod: &Value| {
        let address =
            std::net::SocketAddr::new(text(&pod["status"]["podIP"]).parse().unwrap(), 9809);
        json!({"targets": [address], "labels": {"node": pod["spec"]["nodeName"]}})
    };
    let targets: Vec<_> = lab.list("pods -n holdfast").iter().map(target).collect();
    let settings = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [{"job_name": "holdfast", "static_configs": targets}],
    });
    fs::write(directory.path().join("rules.json"), rules.to_string()).unwrap();
    fs::write(directory.path().join("prometheus.yml"), settings.to_string()).unwrap();
    let program = std::env::var("HOLDFAST_TEST_PROMETHEUS").unwrap();
    let _prometheus =
        Beside::start(&[&program, "--web.listen-address=127.0.0.1:9090"], directory.path());

    let dashboard: Value =
        serde_json::from_str(text(&rendered(&lab, "  holdfast.json: "))).unwrap();
    for target in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression =
            text(&target["expr"]).replace("$node", "node1").replace("$__rate_interval", "1m");
        let series = has_series(&lab, &expression);
        for label in target["legendFormat"].as_str().unwrap_or_default().split("{{").skip(1) {
            assert!(series[0]["metric"][label.split_once('}').unwrap().0].is_string(), "{target}");
        }
    }
    let manual = include_str!("../../docs/monitoring.md");
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        assert!(manual.contains(text(&rule["alert"])), "{rule}");
    }
    let join = manual.split_once("```promql\n").unwrap().1.lines().next().unwrap();
    assert_eq!(has_series(&lab, join)[0]["metric"]["claim"], "data");
    let all = format!("{rules} {dashboard}");
    let words = all.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let metrics: std::collections::BTreeSet<_> =
        words.filter(|word| word.starts_with("holdfast_")).collect();
    assert!(metrics.len() > 15);
    metrics.into_iter().for_each(|metric| drop(has_series(&lab, metric)));

    eventually(|| query(&lab, "ALERTS").and_then(|alerts| check(alerts.is_empty(), alerts)));
    let id = lab.volume_of("data")["id"].take();
    lab.run("kubectl delete pod data");
    lab.run(&format!("exec node1 rm /var/lib/holdfast/thick/{}.img", text(&id)));
    let alert = has_series(&lab, "ALERTS{severity='critical'}").remove(0)["metric"].take();
    assert_eq!(
        [&alert["alertname"], &alert["node"], &alert["volume"]],
        [&json!("HoldfastVolumeUnhealthy"), &json!("node1"), &id]
    );
}
