//! What is deleted, and what never is.

use serde_json::{Value, json};

use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

const WRITE: &str =
    "head -c 1000000 /dev/urandom >/data/file; sync /data/file; sha256sum /data/file";

fn write_pv_and_claim(lab: &Lab, name: &str, volume: &Value) {
    let shown = lab
        .holdfast(text(&volume["node"]), &format!("volume show {}", text(&volume["id"])))
        .unwrap();
    let example = include_str!("../../examples/existing-volume.yaml").replace("NAME", name);
    lab.apply_text(
        &example
            .replace("VOLUME_ID", text(&shown["id"]))
            .replace("POOL_UUID", text(&shown["poolUuid"])),
    );
    lab.wait(&format!("pvc/{name}"), "/status/phase", "Bound");
}

fn set_policy(lab: &Lab, pv: &str, policy: &str) {
    lab.patch(&format!("pv/{pv}"), json!({"spec": {"persistentVolumeReclaimPolicy": policy}}));
    eventually(|| {
        let finalizers = lab.get(&format!("pv/{pv}"))["metadata"]["finalizers"].to_string();
        check(finalizers.contains("external-provisioner") == (policy == "Delete"), finalizers)
    });
}

#[test]
fn never_destroy_on_a_guess_a_volume_outlives_its_pv_and_a_new_pv_finds_its_data() {
    let lab = Lab::take();
    lab.apply(&[claim("data", "holdfast", "1Gi"), pod("files", &["data"])]);
    let written = lab.shell("files", WRITE);
    let volume = lab.volume_of("data");
    let pv = text(&volume["persistentVolume"]);
    set_policy(&lab, pv, "Retain");
    lab.run("kubectl delete pod/files pvc/data");
    lab.wait(&format!("pv/{pv}"), "/status/phase", "Released");
    // As after the loss of etcd: neither claim nor PV.
    lab.run(&format!("kubectl delete pv {pv}"));
    lab.wait_for_event(text(&volume["node"]), "VolumeWithoutPV", text(&volume["id"]));
    assert!(lab.plugin("volumes").unwrap().contains("no PV"));

    write_pv_and_claim(&lab, "data", &volume);
    lab.apply(&[pod("files", &["data"])]);
    assert_eq!(lab.shell("files", "sha256sum /data/file"), written);
    set_policy(&lab, "data", "Delete");
    // A PV that is deleted before its claim still takes its volume along, but only afterwards.
    lab.run("kubectl delete pv data --wait=false");
    assert_eq!(lab.shell("files", "sha256sum /data/file"), written);
}

#[test]
fn never_destroy_on_a_guess_a_volume_that_another_pv_names_is_kept() {
    let lab = Lab::take();
    lab.apply(&[class("anywhere", "Immediate", json!({})), claim("first", "anywhere", "1Gi")]);
    let volume = lab.volume_of("first");
    write_pv_and_claim(&lab, "second", &volume);
    lab.run("kubectl delete pvc first");
    lab.wait_for_event(
        text(&volume["persistentVolume"]),
        "VolumeFailedDelete",
        "the PV second names the same volume",
    );
    assert_eq!(lab.volume_of("second")["state"], "ready");
    set_policy(&lab, "second", "Delete");
}
