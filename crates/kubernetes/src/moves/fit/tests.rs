use serde_json::{Value, from_value, json};

use super::*;

fn pod(name: &str, node: &str, mut spec: Value) -> Pod {
    spec["nodeName"] = json!(node);
    let metadata = json!({"namespace": "shop", "name": name, "labels": {"app": name}});
    from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn wanting(resources: Value) -> Value {
    json!({"name": "main", "resources": {"requests": resources}})
}

fn near(kind: &str, app: &str, key: &str) -> Value {
    let term = json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key});
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

/// The nodes `a` and `b` share a zone, `b` runs the Pod `other`, and `c` has a taint.
fn nodes_for(spec: Value, other: Value) -> String {
    let host = |(name, zone, taints): (&str, &str, Value)| {
        let node = json!({
            "metadata": {"name": name, "labels": {"host": name, "zone": zone}},
            "spec": {"taints": taints},
            "status": {"allocatable": {"cpu": "2", "memory": "1Gi", "pods": "110"}},
        });
        (name.to_owned(), Host::of(from_value(node).unwrap()).unwrap())
    };
    let soft = json!([{"key": "soft", "effect": "PreferNoSchedule"}]);
    let hard = json!([{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]);
    let cluster = Cluster {
        hosts: [("a", "1", soft), ("b", "1", json!([])), ("c", "2", hard)].map(host).into(),
        pods: Vec::from_iter(PlacedPod::of(&pod("other", "b", other))),
    };
    let moving = [pod("db", "old", spec)];
    let fitting = cluster.hosts.values().filter(|host| cluster.misfit(&moving, host).is_none());
    fitting.map(|host| host.name.as_str()).collect()
}

#[test]
fn selectors_and_taints_rule_out_nodes() {
    let tolerating = |one: Value| json!({"tolerations": [one]});
    let only_b = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "host", "operator": "In", "values": ["b"]}]}]});
    for (spec, nodes) in [
        (json!({}), "ab"),
        (json!({"nodeSelector": {"host": "a"}}), "a"),
        (
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": only_b}}}),
            "b",
        ),
        (tolerating(json!({"operator": "Exists"})), "abc"),
        (tolerating(json!({"key": "gpu", "value": "yes"})), "abc"),
        (tolerating(json!({"key": "gpu", "value": "no"})), "ab"),
        (tolerating(json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"})), "ab"),
    ] {
        assert_eq!(nodes_for(spec.clone(), json!({})), nodes, "{spec}");
    }
}

#[test]
fn requests_and_ports_count_beside_those_of_the_nodes_pods() {
    let port = json!({"name": "main", "ports": [{"containerPort": 80, "hostPort": 80, "protocol": "TCP"}]});
    let other = json!({"containers": [wanting(json!({"cpu": "1500m"})), port]});
    let half = wanting(json!({"cpu": "500m"}));
    let sidecar =
        json!({"name": "side", "restartPolicy": "Always", "resources": half["resources"]});
    for (spec, nodes) in [
        (json!({"containers": [half], "initContainers": [half]}), "ab"),
        (json!({"containers": [half], "initContainers": [sidecar]}), "a"),
        (json!({"containers": [half], "overhead": {"cpu": "1m"}}), "a"),
        (json!({"containers": [wanting(json!({"memory": "1025Mi"}))]}), ""),
        (json!({"containers": [wanting(json!({"example.com/gpu": "1"}))]}), ""),
        (json!({"containers": [port]}), "a"),
    ] {
        assert_eq!(nodes_for(spec.clone(), other.clone()), nodes, "{spec}");
    }
}

#[test]
fn affinities_between_pods_count_in_both_directions() {
    for (spec, other, nodes) in [
        (near("podAntiAffinity", "other", "host"), json!({}), "a"),
        (near("podAntiAffinity", "other", "zone"), json!({}), ""),
        (near("podAntiAffinity", "db", "zone"), json!({}), "ab"),
        (json!({}), near("podAntiAffinity", "db", "host"), "a"),
        (near("podAffinity", "other", "host"), json!({}), "b"),
        (near("podAffinity", "absent", "zone"), json!({}), ""),
        (near("podAffinity", "db", "host"), json!({}), "ab"),
    ] {
        assert_eq!(nodes_for(spec.clone(), other), nodes, "{spec}");
    }
}
