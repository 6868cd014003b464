//! Which node a claim gets, and what the scheduler is told.

use serde_json::{Value, json};

use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

const GIB: u64 = 1 << 30;

fn offered(lab: &Lab, class: &str, node: &str) -> Option<u64> {
    let is_it = |offer: &Value| {
        offer["storageClassName"] == class
            && offer["metadata"]["annotations"]["holdfast.csi/node"] == node
    };
    let offer = lab.list("csistoragecapacities -n holdfast").into_iter().find(is_it)?;
    Some(holdfast_model::text::size::parse(text(&offer["capacity"])).unwrap())
}

#[test]
fn claims_that_fit_only_apart_on_one_node_both_go_to_a_node_with_room() {
    let lab = Lab::take();
    lab.fill("node1", 3 * GIB);
    eventually(|| {
        check(
            offered(&lab, "holdfast", "node1").is_some_and(|room| room.abs_diff(3 * GIB) < GIB / 2),
            "stale",
        )
    });
    let node1 =
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node1"]}]});
    let preference = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": node1}]});
    let database = with(
        pod("database", &["data", "wal"]),
        json!({"spec": {"affinity": {"nodeAffinity": preference}}}),
    );
    lab.apply(&[claim("data", "holdfast", "2Gi"), claim("wal", "holdfast", "2Gi"), database]);
    assert_eq!(lab.wait("pod/database", "/status/phase", "Running")["spec"]["nodeName"], "node2");
    lab.wait_for_event("wal", "ProvisioningFailed", "node1 cannot take all of the Pod's claims");
    assert_eq!(lab.default_pool("node1")["volumes"], 1);
    assert_eq!(lab.default_pool("node2")["volumes"], 2);
}

#[test]
fn an_immediate_claim_goes_where_most_room_is_among_the_allowed_nodes() {
    let lab = Lab::take();
    lab.fill("node1", 3 * GIB);
    lab.apply(&[
        class("anywhere", "Immediate", json!({})),
        claim("roomy", "anywhere", "1.2Gi"),
        claim("confined", "only-node1", "1Gi"),
    ]);
    assert_eq!(lab.volume_of("roomy")["node"], "node2");
    assert_eq!(lab.volume_of("confined")["node"], "node1");
    lab.apply(&[claim("too-large", "only-node1", "5Gi")]);
    lab.wait_for_event(
        "too-large",
        "ProvisioningFailed",
        "fits on no node (node1: it has room for",
    );
    lab.run("kubectl delete pvc filler");
    lab.wait("pvc/too-large", "/status/phase", "Bound");
}

#[test]
fn a_class_is_offered_only_where_its_pool_is() {
    let lab = Lab::take();
    let extra = class("extra", "WaitForFirstConsumer", json!({"parameters": {"pool": "extra"}}));
    lab.apply(&[extra, claim("data", "extra", "64Mi"), pod("files", &["data"])]);
    let volume = lab.volume_of("data");
    assert_eq!([&volume["node"], &volume["pool"]], ["node2", "extra"]);
    assert_eq!(offered(&lab, "extra", "node1"), None);
    lab.run("kubectl delete csistoragecapacities -n holdfast --all --wait=false");
    eventually(|| check(offered(&lab, "extra", "node2").is_some(), "not made again"));
    lab.run("kubectl delete storageclass extra");
    eventually(|| check(offered(&lab, "extra", "node2").is_none(), "still offered"));
}

#[test]
fn a_pools_label_is_on_its_node_and_on_no_other() {
    let lab = Lab::take();
    let label = format!("holdfast.csi/pool-{}", text(&lab.default_pool("node1")["uuid"]));
    lab.run(&format!("kubectl label node node2 {label}=true"));
    lab.run(&format!("kubectl label node node1 {label}-"));
    eventually(|| {
        let labelled = lab.run(&format!("kubectl get nodes -l {label} -o name"));
        check(labelled == "node/node1", labelled)
    });
}

#[test]
fn never_fail_silently_a_pending_claim_says_why() {
    let lab = Lab::take();
    lab.apply(&[
        class("misspelt", "WaitForFirstConsumer", json!({"parameters": {"provisoning": "thin"}})),
        claim("misspelt", "misspelt", "1Gi"),
        claim("unused", "holdfast", "1Gi"),
        claim("classless", "absent", "1Gi"),
        claim("huge", "holdfast", "1Ti"),
        pod("huge", &["huge"]),
        claim("bypassed", "holdfast", "1Gi"),
        with(pod("bypassed", &["bypassed"]), json!({"spec": {"nodeName": "node1"}})),
    ]);
    lab.wait_for_event("huge", "ProvisioningFailed", "node2: it has room for");
    for (claim, why) in [
        ("misspelt", "did you mean \"provisioning\""),
        ("unused", "no Pod uses it yet"),
        ("classless", "the StorageClass absent does not exist"),
        ("huge", "the claim fits on no node"),
        ("bypassed", "sets nodeName"),
    ] {
        eventually(|| {
            lab.plugin(&format!("describe {claim}"))
                .and_then(|said| check(said.contains(why), said))
        });
    }
    assert!(lab.list("pv").is_empty());
}
