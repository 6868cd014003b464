//! Nothing is left over or made twice, whenever the controller dies.

use std::collections::BTreeSet;

use holdfast_csi::v1::volume_capability::access_mode::Mode;
use holdfast_csi::v1::volume_capability::{AccessMode, AccessType};
use holdfast_csi::v1::{CreateVolumeRequest, VolumeCapability};
use holdfast_peer::link::Peer;
use holdfast_peer::proto::ReserveRequest;
use holdfast_peer::proto::agent_client::AgentClient;
use serde_json::{Value, json};

use crate::lab::{Lab, NODES, check, eventually, text};
use crate::link;
use crate::objects::*;

fn leader(lab: &Lab) -> Value {
    eventually(|| {
        let lease = lab.get("lease/holdfast-controller -n holdfast");
        let mut pods = lab.list("pods -n holdfast").into_iter();
        pods.find(|pod| pod["metadata"]["name"] == lease["spec"]["holderIdentity"])
            .ok_or(lease.to_string())
    })
}

#[test]
fn never_leak_when_the_leader_is_killed_in_a_burst_of_claims() {
    let lab = Lab::take();
    let old_leader = leader(&lab);
    let mut objects = vec![class("anywhere", "Immediate", json!({}))];
    for number in 0..12 {
        let fate = ["stays", "goes"][number % 2];
        let names = ["data", "wal", "loose", "spare", "pod"].map(|role| format!("{role}-{number}"));
        let [data, wal, loose, spare, name] = names.each_ref().map(String::as_str);
        let group = [
            claim(data, "holdfast", "32Mi"),
            claim(wal, "holdfast", "32Mi"),
            claim(loose, "anywhere", "32Mi"),
            claim(spare, "anywhere", "32Mi"),
            pod(name, &[data, wal]),
        ];
        objects.extend(
            group.map(|object| with(object, json!({"metadata": {"labels": {"fate": fate}}}))),
        );
    }
    std::thread::scope(|scope| {
        let applying = scope.spawn(|| lab.apply(&objects));
        while lab.run("kubectl get pv -o name").is_empty() {
            assert!(!applying.is_finished() || !lab.list("pvc").is_empty());
        }
        lab.kill(&old_leader);
        lab.run(&format!(
            "kubectl -n holdfast delete pod {} --force",
            text(&old_leader["metadata"]["name"])
        ));
    });
    assert!(lab.list("pv").len() < 48, "the leader died only after the burst");
    lab.run("kubectl delete pods,pvc -l fate=goes --force --wait=false");
    lab.run("kubectl wait --for=condition=Ready pods -l fate=stays --timeout=180s");
    assert_ne!(leader(&lab)["metadata"]["name"], old_leader["metadata"]["name"]);

    eventually(|| {
        let claims = lab.list("pvc");
        check(
            claims.len() == 24 && claims.iter().all(|claim| claim["status"]["phase"] == "Bound"),
            "unbound",
        )?;
        let wanted: BTreeSet<_> =
            claims.iter().map(|claim| text(&claim["spec"]["volumeName"])).collect();
        let volumes: Vec<_> =
            NODES.iter().map(|node| lab.holdfast(node, "volume list")).collect::<Result<_, _>>()?;
        let all = volumes.iter().flat_map(|volumes| volumes.as_array().unwrap());
        let mut live: Vec<_> = all
            .filter(|volume| volume["state"] != "quarantined")
            .map(|volume| text(&volume["name"]))
            .collect();
        live.sort_unstable();
        check(live.iter().eq(&wanted) && lab.list("pv").len() == 24, (live, wanted))
    });
    // These still have their volumes mounted when their claims go.
    lab.run("kubectl delete pods,pvc --all --force --wait=false");
}

#[test]
fn never_leak_a_volume_whose_claim_vanished_in_flight_goes_into_quarantine() {
    let lab = Lab::take();
    lab.apply(&[claim("waiting", "holdfast", "1Gi")]);
    let waiting = format!("pvc-{}", text(&lab.get("pvc/waiting")["metadata"]["uid"]));
    let request = |name: &str, claim: &str| CreateVolumeRequest {
        name: name.into(),
        volume_capabilities: vec![VolumeCapability {
            access_type: Some(AccessType::Block(Default::default())),
            access_mode: Some(AccessMode { mode: Mode::SingleNodeWriter.into() }),
        }],
        parameters: [("name", claim), ("namespace", "default")]
            .map(|(key, value)| (format!("csi.storage.k8s.io/pvc/{key}"), value.into()))
            .into(),
        ..Default::default()
    };
    // What a leader leaves that dies between reserving and storing the PVs.
    let volumes = vec![request(&waiting, "waiting"), request("pvc-vanished", "vanished")];
    let (address, credentials) =
        (link::agent_address(&lab, "node1"), link::controller_credentials(&lab));
    link::on_the_labs_network(async || {
        let channel =
            holdfast_peer::link::dial(address, Peer::Node("node1"), &credentials).await.unwrap();
        AgentClient::new(channel).reserve(ReserveRequest { volumes }).await.unwrap();
    });
    lab.wait_for_event("node1", "OrphanQuarantined", "default/vanished");
    let show = |name: &str| lab.holdfast("node1", &format!("volume show {name}"));
    assert_eq!(show("pvc-vanished").unwrap()["state"], "quarantined");
    // Its claim may need the room, so this one is not kept for days.
    lab.wait_for_event("node1", "OrphanQuarantined", "default/waiting");
    eventually(|| {
        check(show(&waiting).is_err_and(|error| error.contains("no volume")), "still there")
    });
    assert_eq!(show("pvc-vanished").unwrap()["state"], "quarantined");
}
