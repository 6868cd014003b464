//! Objects that are put back or rebound, as Velero, populators and a restore of etcd do it.

use serde_json::{Value, json};

use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;
use crate::workloads::*;

#[test]
fn one_current_copy_is_found_again_when_the_pv_is_older_than_a_move() {
    let lab = Lab::take();
    lab.apply(&[
        claim("data", "holdfast-availability", "64Mi"),
        on("node1", pod("data", &["data"])),
    ]);
    lab.shell("data", WRITE);
    let pv = format!("pv/{}", text(&lab.volume_of("data")["persistentVolume"]));
    let saved = lab.get(&pv)["metadata"]["annotations"].take();
    lab.run("kubectl delete pod data");
    lab.apply(&[on("node2", pod("data", &["data"]))]);
    let newest = lab.shell("data", WRITE);
    lab.run("kubectl delete pod data");
    eventually(|| check(quarantined_on(&lab, "node1")?.len() == 1, "the old copy is not kept"));

    lab.patch(&pv, json!({"metadata": {"annotations": {"holdfast.csi/owner": null}}}));
    lab.patch(&pv, json!({"metadata": {"annotations": saved}}));
    lab.apply(&[on("node1", pod("data", &["data"]))]);
    lab.wait_for_event("data", "VolumeOwnerOutOfDate", "kubectl holdfast adopt");
    lab.wait_for_plugin("describe data", "node2 has a newer copy");
    assert_eq!(lab.get("pod/data")["status"]["phase"], "Pending");
    assert_eq!(lab.plugin_json("adopt").unwrap().len(), 1);
    assert_eq!(lab.shell("data", READ), newest);
    assert!(lab.plugin_json("adopt").unwrap().is_empty());
}

#[test]
fn a_populators_claim_keeps_its_node_and_its_volume_takes_the_name_of_the_final_claim() {
    let lab = Lab::take();
    let parameters = json!({"parameters": {"undeleteWindow": "1h"}});
    let selected =
        json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "node1"}}});
    lab.fill("node1", 16 << 20);
    lab.apply(&[
        class("populated", "WaitForFirstConsumer", parameters),
        with(claim("prime", "populated", "64Mi"), selected),
    ]);
    lab.wait_for_event("prime", "ProvisioningFailed", "this is tried again");
    lab.run("kubectl delete pvc filler");
    let bound = lab.wait("pvc/prime", "/status/phase", "Bound");
    let (name, id) = (text(&bound["spec"]["volumeName"]), lab.volume_of("prime")["id"].take());

    lab.apply(&[claim("data", "populated", "64Mi")]);
    let uid = lab.get("pvc/data")["metadata"]["uid"].take();
    let reference = json!({"name": "data", "uid": uid, "resourceVersion": null});
    lab.patch(&format!("pv/{name}"), json!({"spec": {"claimRef": reference}}));
    lab.wait("pvc/data", "/status/phase", "Bound");
    lab.run("kubectl delete pvc prime");
    let label = format!(r#"volume="{}",claim_namespace="default",claim="data""#, text(&id));
    eventually(|| check(lab.agent_metrics().contains(&label), "the metric has the old claim"));

    lab.run("kubectl delete pvc data");
    eventually(|| check(lab.list("pv").is_empty(), "the PV is still there"));
    lab.plugin("undelete prime").unwrap_err();
    lab.plugin("undelete data").unwrap();
    lab.stop_retaining();
}

#[test]
fn a_saved_pod_can_be_created_again_for_a_volume_in_another_pool() {
    let lab = Lab::take();
    let place_on = |node: &str| {
        lab.apply(&[class(node, "Immediate", only_on(node)), claim("data", node, "64Mi")]);
        lab.wait("pvc/data", "/status/phase", "Bound");
    };
    place_on("node1");
    let own = json!({"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]});
    let required = json!({"nodeSelectorTerms": [{"matchExpressions": [own]}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    let given = with(pod("data", &["data"]), json!({"spec": {"affinity": affinity}}));
    let saved = eventually(|| {
        let saved = lab.admit("default", &given)?;
        check(saved["spec"]["affinity"] != affinity, &saved).map(|()| saved)
    });
    lab.run("kubectl delete pvc data");

    place_on("node2");
    let metadata = json!({"name": "data", "annotations": saved["metadata"]["annotations"]});
    let restored: Value =
        with(with(saved, json!({"metadata": null})), json!({"metadata": metadata}));
    // The first release left no note of its rules.
    let unnoted = with(restored.clone(), json!({"metadata": {"annotations": null}}));
    let [admitted, expected] = [&unnoted, &restored]
        .map(|pod| lab.admit("default", pod).unwrap()["spec"]["affinity"].take());
    assert_eq!(admitted, expected);
    lab.apply(&[restored]);
    let running = lab.wait("pod/data", "/status/phase", "Running");
    assert_eq!(running["spec"]["nodeName"], "node2");
    assert!(running["spec"]["affinity"].to_string().contains("kubernetes.io/os"));
}
