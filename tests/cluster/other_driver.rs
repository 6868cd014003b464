//! The volumes of another CSI driver. A second agent, registered under another name, is one.

use holdfast_kubelet::pluginregistration::registration_server::{Registration, RegistrationServer};
use holdfast_kubelet::pluginregistration::*;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response};

use crate::kubelet::find;
use crate::lab::{Lab, eventually, text};
use crate::objects::*;
use crate::recovery::{MANY_SWEEPS, checksums, damage, write};

const NAME: &str = "other.example";
const ENDPOINT: &str = "/var/lib/kubelet/plugins/other.example/csi.sock";
const REGISTRATION: &str = "/var/lib/kubelet/plugins_registry/other@reg.sock";

struct Registrar;

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> tonic::Result<Response<PluginInfo>> {
        Ok(Response::new(PluginInfo {
            r#type: "CSIPlugin".into(),
            name: NAME.into(),
            endpoint: ENDPOINT.into(),
            supported_versions: vec!["1.0.0".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        _: Request<RegistrationStatus>,
    ) -> tonic::Result<Response<RegistrationStatusResponse>> {
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

/// Gives the runtime that serves its registration, and a volume's handle.
fn install(lab: &Lab) -> (Runtime, String) {
    let pool = "--pool=default=file:/srv/pool --state-dir=/srv/state";
    let arguments = format!("node {pool} --node-id=node1 --endpoint=unix://{ENDPOINT}");
    let plugin = json!({"spec": {
        "securityContext": null,
        "containers": [{
            "name": "main",
            "image": "localhost/holdfast:dev",
            "args": arguments.split(' ').collect::<Vec<_>>(),
            "securityContext": {"privileged": true},
            "volumeMounts": [
                {"name": "kubelet", "mountPath": "/var/lib/kubelet", "mountPropagation": "Bidirectional"},
                {"name": "pool", "mountPath": "/srv"},
            ],
        }],
        "volumes": [
            {"name": "kubelet", "hostPath": {"path": "/var/lib/kubelet"}},
            {"name": "pool", "emptyDir": {}},
        ],
    }});
    let driver = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "CSIDriver",
        "metadata": {"name": NAME},
        "spec": {"attachRequired": false, "fsGroupPolicy": "File"},
    });
    lab.apply(&[driver, on("node1", with(pod("plugin", &[]), plugin))]);
    let create =
        format!("kubectl exec plugin -- holdfast volume create data --size 32Mi -o json {pool}");
    let volume: Value = serde_json::from_str(&eventually(|| lab.attempt(&create))).unwrap();

    let (runtime, socket) = (Runtime::new().unwrap(), lab.run("root node1") + REGISTRATION);
    let listener = runtime.block_on(async { tokio::net::UnixListener::bind(socket).unwrap() });
    let server =
        tonic::transport::Server::builder().add_service(RegistrationServer::new(Registrar));
    runtime.spawn(server.serve_with_incoming(UnixListenerStream::new(listener)));
    (runtime, text(&volume["id"]).to_owned())
}

#[test]
fn the_orphans_of_another_driver_are_reported_and_cleaned_up_only_on_request() {
    let lab = Lab::take();
    let (_registration, handle) = install(&lab);
    let volume = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "other"},
        "spec": {
            "capacity": {"storage": "32Mi"},
            "accessModes": ["ReadWriteOnce"],
            "csi": {"driver": NAME, "volumeHandle": handle},
        },
    });
    lab.apply(&[volume, claim("data", "", "32Mi"), on("node1", pod("data", &["data"]))]);
    let written = write(&lab, "data");
    damage(&lab, &[("data", "rm $volume/vol_data.json $stage/vol_data.json")]);
    let traces = lab.traces();
    lab.run("start-kubelet node1");
    lab.wait_for_event("node1", "OrphanedMount", &format!("--fix --driver {NAME}"));
    std::thread::sleep(MANY_SWEEPS);
    let findings = lab.findings();
    let finding = find(&findings, "orphaned-stage", NAME);
    assert_eq!([&finding["volume"], &finding["source"]].map(text), [&handle, "handle-hash"]);
    assert_eq!(lab.traces(), traces);

    lab.helm_upgrade(&["--set", &format!("mountRecovery.drivers={{{NAME}}}")]);
    lab.wait_for_no_traces();
    assert_eq!(checksums(&lab, &["data"]), [written]);
    lab.run("kubectl delete pod/data pvc/data pv/other");
    lab.wait_for_no_traces();
    lab.on_node(&format!("rm {REGISTRATION}"));
}
