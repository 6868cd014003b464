//! An operator's mistakes with pools must show as mistakes, and cost no data.

use serde_json::json;

use crate::kubelet::find;
use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;
use crate::workloads::*;

#[test]
fn never_destroy_on_a_guess_after_a_typo_in_a_pools_location() {
    let lab = Lab::take();
    let class = impatient("impatient-cache", json!({"failoverMode": "availability"}));
    start_on_node1(&lab, &[class, stateful_set("cache", "impatient-cache")]);
    let (written, pod) = (lab.shell("cache-0", WRITE), lab.get("pod/cache-0"));

    lab.start_helm_upgrade(&["--set", "pools.default.location=file:/var/lib/holdfats"]);
    let said = lab.wait_for_plugin("doctor --node node1", "unconfigured-pool");
    assert!(said.contains("file:/var/lib/holdfast") && said.contains("typo"), "{said}");
    lab.wait_for_plugin("describe data-cache-0", "put that location back");
    // This takes well over the volume's `lostAfter`.
    lab.attempt("kubectl -n holdfast rollout status daemonset/holdfast-node --timeout=20s")
        .unwrap_err();
    assert_eq!(lab.get("pod/cache-0")["metadata"]["uid"], pod["metadata"]["uid"]);
    assert!(lab.get("pod/cache-0")["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(lab.on_node("ls -A /var/lib/holdfats"), "");

    // A Pod elsewhere waits for the data.
    lab.run("kubectl cordon node1");
    lab.run("kubectl delete pod cache-0 --force");
    lab.wait_for_event("cache-0", "FailedMount", "");
    // If node1's agent were corrected first, the volume would move into node2's mistyped pool.
    lab.run("kubectl scale statefulset cache --replicas=0");
    lab.run("kubectl delete pod cache-0 --force --ignore-not-found");
    lab.helm_upgrade(&[]);
    lab.run("kubectl scale statefulset cache --replicas=1");
    runs_on(&lab, "cache", "node2");
    lab.run("kubectl uncordon node1");
    assert_eq!(lab.shell("cache-0", READ), written);
}

#[test]
fn a_disk_that_is_mounted_late_above_the_pool_is_seen_and_the_harmless_remedy_comes_first() {
    let lab = Lab::take();
    let parameters = json!({"pool": "extra"});
    lab.apply(&[impatient("extra", parameters), claim("data", "extra", "64Mi")]);
    lab.apply(&[pod("data", &["data"])]);
    let written = lab.shell("data", WRITE);
    lab.run("kubectl delete pod data");
    let on_node2 = |script| lab.try_run(&["exec", "node2", "sh", "-ec", script], "").unwrap();
    let restart_agent = || {
        let name = lab.agent_pod("node2")["metadata"]["name"].take();
        lab.run(&format!("kubectl -n holdfast delete pod {}", text(&name)));
    };
    on_node2("mv /srv /disk; mkdir /srv");
    restart_agent();

    let comes_first = |said: &str, harmless: &str, harmful: &str| {
        let place = |words| said.find(words).unwrap_or_else(|| panic!("no {words}: {said}"));
        assert!(place(harmless) < place(harmful), "{said}");
    };
    comes_first(&lab.wait_for_plugin("describe data", "not mounted"), "mount it", "pool forget");
    let findings = lab.findings();
    let remedy = text(&find(&findings, "unhealthy-pool", "extra")["remedy"]);
    comes_first(remedy, "mount it", "pool forget");
    lab.wait_for_event("data", "VolumeNodeLost", "mount it");
    let events = lab.list("events --field-selector reason=VolumeNodeLost");
    comes_first(text(&events.last().unwrap()["message"]), "mount it", "abandon");

    let agent = lab.agent_pod("node2");
    on_node2("mount --bind /disk /srv");
    lab.wait_for_agents();
    lab.apply(&[pod("data", &["data"])]);
    assert_eq!(lab.shell("data", READ), written);
    let now = lab.agent_pod("node2");
    assert_eq!(now["metadata"]["uid"], agent["metadata"]["uid"]);
    assert_eq!(now["status"]["containerStatuses"][0]["restartCount"], 0);

    lab.run("kubectl delete pod/data pvc/data");
    eventually(|| check(lab.list("pv").is_empty(), "the PV is still there"));
    on_node2("umount -l /srv; rm -r /srv; mv /disk /srv");
    restart_agent();
}
