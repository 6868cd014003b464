//! The chart: what its values render, what it refuses, and where its Pods end up.

use holdfast_model::parameters::Parameters;
use serde_json::{Value, json};

use crate::lab::{Lab, ROOT, check, eventually, text};
use crate::objects::*;

const CONTROLLERS: &str = "pods -n holdfast -l app.kubernetes.io/component=controller";

/// The values are JSON or YAML.
fn template(lab: &Lab, chart: &str, values: &str, flags: &str) -> Result<String, String> {
    let words = format!("exec control helm template holdfast {chart} -f - {flags}");
    lab.try_run(&words.split_whitespace().collect::<Vec<_>>(), values)
}

fn render(lab: &Lab, values: &str, flags: &str) -> Result<Vec<Value>, String> {
    let manifest = template(lab, &format!("{ROOT}/charts/holdfast"), values, flags)?;
    let words = ["kubectl", "create", "--dry-run=client", "--validate=strict", "-ojson", "-f", "-"];
    let objects = lab.try_run(&words, &manifest)?;
    Ok(serde_json::Deserializer::from_str(&objects).into_iter().map(Result::unwrap).collect())
}

#[track_caller]
fn one<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
    objects.iter().find(is_it).unwrap_or_else(|| panic!("there is no {kind} {name}"))
}

#[test]
fn the_chart_refuses_what_holdfast_would_and_says_why() {
    let lab = Lab::take();
    let refusal = |values: &str| {
        template(&lab, &format!("{ROOT}/charts/holdfast"), values, "").err().unwrap_or_default()
    };
    for (values, words) in [
        (
            "pools: {default: {reserve: 10 gigs}}",
            "pools.default.reserve is \"10 gigs\"; it must be a size",
        ),
        ("pools: {default: {reserve: 120%}}", "a whole percentage below 100"),
        ("pools: {default: {location: /mnt/disk}}", "it must be file:/DIRECTORY or lvm:GROUP"),
        ("pools: {default: {quarantineFor: 7}}", "it must be a duration"),
        (
            "pools: {fast: {location: 'lvm:fast', disks: {minSize: 500gb}}}",
            "pools.fast.disks.minSize is",
        ),
        (
            "storageClass: {parameters: {pool: fsat}}",
            "no node has such a pool; name one of default",
        ),
        ("storageClass: {parameters: {mode: 0770}}", "put the mode in quotes"),
        ("storageClass: {parameters: {fenceAfter: off}}", "\"off\" in quotes"),
        (
            "storageClass: {parameters: {encrypted: 'yes'}}",
            "encrypted is not a parameter; use one of",
        ),
        ("moves: {bandwidth: fast}", "moves.bandwidth is \"fast\"; it must be"),
        ("moves: {bandwidth: 200}", "give a unit, as in 200Mi"),
        ("backupRepositories: {far: {secretName: s, bandwidth: 200}}", "far.bandwidth is \"200\""),
        ("storageClass: {parameters: {backupRepository: far}}", "one of backupRepositories"),
        ("moves: {maxDrainDelay: 7}", "it must be a duration"),
        ("extraStorageClasses: [{name: holdfast}]", "two StorageClasses are named holdfast"),
        ("node: {updateStrategy: {rollingUpdate: {maxSurge: 1}}}", "only one agent at a time"),
    ] {
        assert!(refusal(values).contains(words), "{values}: {}", refusal(values));
    }

    // The program names every parameter when it is given an unknown one, and the chart must know all.
    let all = Parameters::parse([("zzzzzz", "")]).unwrap_err().to_string();
    let known = refusal("storageClass: {parameters: {zzzzzz: a}}");
    let names = |text: &str| {
        let list = text.rsplit("parameter").next().unwrap().lines().next().unwrap();
        let words = list.split(|letter: char| !letter.is_ascii_alphabetic());
        words
            .filter(|word| !["", "use", "one", "of"].contains(word))
            .map(str::to_owned)
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(names(&known), names(&all));

    let samples = [
        "10Gi",
        " 4 KiB",
        "1.5G",
        "1e9",
        "64KB",
        "10gi",
        "10m",
        "1,5Gi",
        "100Mi/s",
        "Unlimited",
        "OFF",
        "90s",
        "1h 30m",
        "1week",
        "5M",
        "0",
        "2",
        "0770",
        "0o755",
        "XFS",
        "thin ",
        "Availability",
        "Move",
        "",
    ];
    let mut accepted = Vec::new();
    for (key, sample) in names(&all).iter().flat_map(|key| samples.map(|sample| (key, sample))) {
        let is_name = ["pool", "backupRepository"].contains(&key.as_str());
        if !is_name && Parameters::parse([(key, sample)]).is_ok() {
            let name = format!("class-{}", accepted.len());
            accepted.push(json!({"name": name, "parameters": {key.to_uppercase(): sample}}));
        }
    }
    assert!(accepted.len() > 50);
    assert_eq!(refusal(&json!({"extraStorageClasses": accepted}).to_string()), "");
    for (key, sample) in
        [("readAhead", "10gi"), ("lostAfter", "5M"), ("fsType", "btrfs"), ("uid", "me")]
    {
        let said = refusal(&json!({"storageClass": {"parameters": {key: sample}}}).to_string());
        assert!(said.contains(&format!("parameters.{key} is {sample:?}; it must be")), "{said}");
    }
}

#[test]
fn the_chart_renders_its_values_and_those_of_its_first_release() {
    let lab = Lab::take();
    let zone = json!({"key": "zone", "operator": "In", "values": ["a"]});
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let affinity =
        json!({"nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}}});
    let extras = json!({"affinity": affinity, "podLabels": {"team": 7, "app.kubernetes.io/name": "mine"}, "podAnnotations": {"note": true}});
    let digest = format!("sha256:{}", "0".repeat(64));
    let values = json!({
        "image": {"digest": digest},
        "node": with(extras.clone(), json!({"updateStrategy": {"type": "OnDelete"}})),
        "controller": extras,
        "nodeGroups": [{"name": "nvme", "nodeSelector": {"disk": "nvme"}, "pools": {"fast": {"location": "lvm:fast"}}}],
        "extraStorageClasses": [{"name": "fast", "parameters": {"pool": "fast", "readIops": 1_000_000}, "mountOptions": ["noatime"]}],
        "networkPolicy": {"enabled": true, "httpFrom": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]},
    });
    let objects = render(&lab, &values.to_string(), "-n holdfast").unwrap();
    for (kind, name) in [("Deployment", "holdfast-controller"), ("DaemonSet", "holdfast-node-nvme")]
    {
        let template = &one(&objects, kind, name)["spec"]["template"];
        let (labels, spec) = (&template["metadata"]["labels"], &template["spec"]);
        assert_eq!([&labels["team"], &labels["app.kubernetes.io/name"]], ["7", "holdfast"]);
        assert_eq!(template["metadata"]["annotations"]["note"], "true");
        assert_eq!(spec["containers"][0]["image"], format!("localhost/holdfast:dev@{digest}"));
        let rules =
            &spec["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"][0]["matchExpressions"];
        assert_eq!((&rules[0], rules[1]["key"] == "disk"), (&zone, kind == "DaemonSet"));
    }
    assert_eq!(
        one(&objects, "DaemonSet", "holdfast-node")["spec"]["updateStrategy"]["type"],
        "OnDelete"
    );
    let class = one(&objects, "StorageClass", "fast");
    assert_eq!(
        [&class["parameters"]["readIops"], &class["mountOptions"][0]],
        ["1000000", "noatime"]
    );
    let policy = one(&objects, "NetworkPolicy", "holdfast");
    assert_eq!(policy["spec"]["ingress"][1]["from"], values["networkPolicy"]["httpFrom"]);
    lab.admit("holdfast", policy).unwrap();

    let as_text = |flags| json!(render(&lab, "", flags).unwrap()).to_string();
    let on_openshift = as_text("-n holdfast -a security.openshift.io/v1");
    assert!(
        !on_openshift.contains("runAsUser") && on_openshift.contains("securitycontextconstraints")
    );
    let shared = as_text("-n kube-system --kube-version 1.30.0");
    assert!(!shared.contains("ResourceQuota") && shared.contains("--label-namespace=false"));

    let copy = tempfile::tempdir().unwrap();
    let chart = format!("{}/holdfast", copy.path().display());
    lab.run(&format!("exec control cp -r {ROOT}/charts/holdfast {chart}"));
    std::fs::write(
        format!("{chart}/values.yaml"),
        include_str!("../golden/first-release/values.yaml"),
    )
    .unwrap();
    let [reused, fresh] = [chart, format!("{ROOT}/charts/holdfast")].map(|chart| {
        template(
            &lab,
            &chart,
            "admission: {denyMissingClaims: true}\ncontroller: {tolerations: []}",
            "-n holdfast",
        )
    });
    assert_eq!(reused.unwrap(), fresh.unwrap());
}

#[test]
fn the_controllers_stay_apart_after_drains_and_serve_on_other_ports() {
    let lab = Lab::take();
    let wait_until_apart = || {
        eventually(|| {
            let pods = lab.list(CONTROLLERS);
            let is_ready = |pod: &&Value| pod["status"]["containerStatuses"][0]["ready"] == true;
            let mut nodes: Vec<_> =
                pods.iter().filter(is_ready).map(|pod| text(&pod["spec"]["nodeName"])).collect();
            nodes.sort_unstable();
            check(nodes == ["node1", "node2"] && pods.len() == 2, nodes)
        });
    };
    wait_until_apart();
    lab.run("kubectl drain node1 --ignore-daemonsets --delete-emptydir-data --timeout=120s");
    let refusal =
        lab.attempt("kubectl drain node2 --ignore-daemonsets --delete-emptydir-data --timeout=3s");
    assert!(refusal.unwrap_err().contains("disruption budget"));
    lab.run("kubectl uncordon node1 node2");
    wait_until_apart();

    // A private GKE cluster lets its API server reach only the first two.
    let ports = "controller.ports.http=443,controller.ports.admission=10250,controller.ports.peer=7001,node.ports.peer=7002";
    let on_host = "controller.hostNetwork=true";
    for values in [ports, on_host] {
        lab.helm_upgrade(&["--set", values]);
        lab.wait_for_agents();
        lab.apply(&[claim("data", "holdfast", "64Mi"), pod("data", &["data"])]);
        lab.shell("data", "true");
        eventually(|| {
            check(
                lab.admit("default", &pod("p", &["data", "absent"]))
                    .is_err_and(|why| why.contains("does not exist")),
                "no webhook",
            )
        });
        lab.run("kubectl delete pod/data pvc/data");
    }
    lab.helm_upgrade(&[]);
}
