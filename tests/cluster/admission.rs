//! Pods are placed with their durable data, and never get it anywhere else.

use serde_json::{Value, json};

use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

#[track_caller]
fn assert_denied(lab: &Lab, object: &Value, words: &str) {
    eventually(|| {
        let outcome = lab.admit("default", object);
        check(outcome.as_ref().is_err_and(|error| error.contains(words)), outcome)
    });
}

fn named(node: &str, pod: Value) -> Value {
    with(pod, json!({"spec": {"nodeName": node}}))
}

fn one_claim_on_each_node(lab: &Lab) {
    for (class_name, node) in [("first", "node1"), ("second", "node2")] {
        lab.apply(&[
            class(class_name, "Immediate", only_on(node)),
            claim(class_name, class_name, "64Mi"),
        ]);
        lab.wait(&format!("pvc/{class_name}"), "/status/phase", "Bound");
    }
}

#[test]
fn the_webhook_places_a_pod_with_its_data_or_denies_it() {
    let lab = Lab::take();
    one_claim_on_each_node(&lab);
    lab.apply(&[claim("unbound", "holdfast", "64Mi")]);
    assert_denied(&lab, &pod("p", &["first", "absent"]), "absent does not exist; create it first");
    assert_denied(
        &lab,
        &pod("p", &["first", "second"]),
        "first is on node1, the claim second is on node2",
    );
    assert_denied(&lab, &named("node2", pod("p", &["first"])), "nodeName is node2");
    assert_denied(&lab, &pod("p", &["unbound", "absent"]), "absent does not exist");
    lab.admit("default", &pod("p", &["absent"])).unwrap();

    let scratch = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim("", "holdfast", "64Mi")["spec"]}}});
    let mut mixed =
        with(pod("p", &["unbound", "first"]), json!({"spec": {"affinity": {"podAffinity": {}}}}));
    mixed["spec"]["volumes"].as_array_mut().unwrap().push(scratch);
    let affinity = lab.admit("default", &mixed).unwrap()["spec"]["affinity"].take();
    let pv = lab.get(&format!("pv/{}", text(&lab.volume_of("first")["persistentVolume"])));
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": pv["spec"]["nodeAffinity"]["required"]});
    assert_eq!(affinity, json!({"nodeAffinity": required, "podAffinity": {}}));
    // An ephemeral volume's claim is found by its name.
    lab.apply(&[claim("p-scratch", "second", "64Mi")]);
    assert_denied(&lab, &mixed, "p-scratch is on node2");

    lab.helm_upgrade(&[
        "--set",
        "admission.requireAcceptance=true,admission.denyMissingClaims=false",
    ]);
    assert_denied(&lab, &claim("new", "holdfast", "64Mi"), "accept-local-storage");
    assert_denied(&lab, &pod("p", &["unbound"]), "accept-local-storage");
    let accepted =
        json!({"metadata": {"annotations": {"holdfast.csi/accept-local-storage": "true"}}});
    lab.admit("default", &with(claim("new", "holdfast", "64Mi"), accepted)).unwrap();
    eventually(|| lab.admit("default", &pod("p", &["first", "absent"])));
    lab.helm_upgrade(&["--set", "admission.denyMissingClaims=true"]);
    assert_denied(&lab, &pod("p", &["absent"]), "absent does not exist");
    lab.admit("holdfast", &pod("p", &["absent"])).unwrap();
    lab.helm_upgrade(&[]);
}

#[test]
fn never_fake_a_volume_on_another_node_or_in_place_of_missing_storage() {
    let lab = Lab::take();
    one_claim_on_each_node(&lab);
    let (first, second) = (lab.volume_of("first"), lab.volume_of("second"));
    // With no topology on the PV either, only staging is left to refuse.
    let example = include_str!("../../examples/existing-volume.yaml").replace("NAME", "bare");
    let (head, rest) = example.split_once("  nodeAffinity:").unwrap();
    let bare = format!("{head}---{}", rest.split_once("---").unwrap().1);
    lab.apply_text(&bare.replace("VOLUME_ID", text(&first["id"])));
    lab.wait("pvc/bare", "/status/phase", "Bound");

    let point_at = |port: u16| {
        let hook =
            json!({"name": "volumes.holdfast.csi", "clientConfig": {"service": {"port": port}}});
        lab.patch("mutatingwebhookconfiguration/holdfast", json!({"webhooks": [hook]}));
    };
    // One after the other, since kubelet takes two PVs of one volume for the same.
    for (name, refusal) in [
        ("first", "NodeAffinity check failed"),
        ("bare", "FailedPrecondition desc = the volume was made in the pool"),
    ] {
        point_at(1);
        eventually(|| {
            lab.try_run(
                &["kubectl", "apply", "-f", "-"],
                &named("node2", pod(name, &[name])).to_string(),
            )
        });
        point_at(9443);
        lab.wait_for_event(name, "FailedMount", refusal);
        lab.run(&format!("kubectl delete pod {name}"));
    }
    assert_eq!(lab.holdfast("node2", "volume list").unwrap().as_array().unwrap().len(), 1);

    let image = format!("/var/lib/holdfast/thick/{}.img", text(&second["id"]));
    lab.run(&format!("exec node2 rm {image}"));
    lab.apply(&[pod("second", &["second"])]);
    lab.wait_for_event("second", "FailedMount", "NotFound desc = the volume's storage is missing");
    lab.attempt(&format!("exec node2 test -e {image}")).unwrap_err();
    lab.run("kubectl delete pods --all");
    lab.run("kubectl delete pvc/bare pv/bare");
}
