//! Who may call an agent, and what an agent may do.

use std::error::Error;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use holdfast_csi::v1::DeleteVolumeRequest;
use holdfast_csi::v1::controller_client::ControllerClient;
use holdfast_peer::link::{self, Authority, Credentials, Identity, Introducer, Introduction, Peer};
use holdfast_peer::proto::InventoryRequest;
use holdfast_peer::proto::agent_client::AgentClient;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::json;

use crate::lab::{Lab, check, eventually, text};
use crate::objects::*;

pub fn on_the_labs_network<T: Send>(work: impl AsyncFnOnce() -> T + Send) -> T {
    let network = format!("/run/netns/{}-control", std::env::var("KUBE_LAB_NAME").unwrap());
    let inside = || {
        let network = std::fs::File::open(network).unwrap();
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work())
    };
    std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
}

pub fn agent_address(lab: &Lab, node: &str) -> SocketAddr {
    SocketAddr::new(text(&lab.agent_pod(node)["status"]["podIP"]).parse().unwrap(), 9810)
}

fn authority_file(lab: &Lab, name: &str) -> String {
    let template = format!("go-template={{{{index .data \"{name}\" | base64decode}}}}");
    lab.try_run(
        &["kubectl", "-n", "holdfast", "get", "secret/holdfast-peer-authority", "-o", &template],
        "",
    )
    .unwrap()
}

fn credentials_from(certificate: &str, key: &str) -> Credentials {
    Authority::open(certificate, key, Duration::from_secs(600))
        .unwrap()
        .credentials(Peer::Controller, &[])
        .unwrap()
}

pub fn controller_credentials(lab: &Lab) -> Credentials {
    credentials_from(&authority_file(lab, "tls.crt"), &authority_file(lab, "tls.key"))
}

struct Given(SocketAddr, String, String);

#[tonic::async_trait]
impl Introducer for Given {
    async fn introduce(&self) -> Result<Introduction, Box<dyn Error + Send + Sync>> {
        Ok(Introduction {
            controller: self.0,
            authority_pem: self.1.clone(),
            token: self.2.clone(),
        })
    }
}

/// A certificate as node1's agent gets it, with a token of its Pod.
fn enroll_as_node1(lab: &Lab) -> Identity {
    let pod = lab.agent_pod("node1");
    let bound =
        format!("--bound-object-kind Pod --bound-object-name {}", text(&pod["metadata"]["name"]));
    let token = lab.run(&format!(
        "kubectl -n holdfast create token holdfast-node --audience holdfast.csi {bound}"
    ));
    let mut controllers = lab.list("pods -n holdfast -l app.kubernetes.io/component=controller");
    controllers.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    let controller =
        SocketAddr::new(text(&controllers[0]["status"]["podIP"]).parse().unwrap(), 9810);
    let (given, identity) =
        (Given(controller, authority_file(lab, "tls.crt"), token), Identity::default());
    on_the_labs_network(async || {
        let enrolled = async {
            while identity.current().is_err() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            never = link::stay_enrolled(&identity, &given) => match never {},
            outcome = tokio::time::timeout(Duration::from_secs(60), enrolled) => outcome.unwrap(),
        }
    });
    identity
}

/// Asks for the node's volumes, and then for the deletion of one.
fn call(
    address: SocketAddr,
    node: &str,
    credentials: &Credentials,
    volume: &str,
) -> [Result<(), String>; 2] {
    on_the_labs_network(async || {
        let channel = match link::dial(address, Peer::Node(node), credentials).await {
            Ok(channel) => channel,
            Err(error) => return [Err(error.to_string()), Err(error.to_string())],
        };
        let listed = AgentClient::new(channel.clone())
            .inventory(InventoryRequest::default())
            .await
            .map(drop);
        let request = DeleteVolumeRequest { volume_id: volume.into(), ..Default::default() };
        let deleted = ControllerClient::new(channel).delete_volume(request).await.map(drop);
        [listed, deleted].map(|outcome| outcome.map_err(|status| status.to_string()))
    })
}

#[test]
fn a_peer_with_no_certificate_or_with_another_nodes_is_refused() {
    let lab = Lab::take();
    lab.apply(&[class("second", "Immediate", only_on("node2")), claim("data", "second", "64Mi")]);
    let volume = lab.volume_of("data");
    let (id, address) = (text(&volume["id"]), agent_address(&lab, "node2"));

    let nobody = Credentials::anonymous(&authority_file(&lab, "tls.crt")).unwrap();
    assert!(call(address, "node2", &nobody, id).iter().all(Result::is_err));
    for outcome in call(address, "node2", &enroll_as_node1(&lab).current().unwrap(), id) {
        assert!(outcome.unwrap_err().contains("only the controller may call an agent"));
    }
    let controller = controller_credentials(&lab);
    for outcome in call(address, "node1", &controller, id) {
        assert!(outcome.unwrap_err().contains("not valid for name"));
    }
    assert_eq!(lab.volume_of("data")["state"], "ready");
    assert_eq!(call(address, "node2", &controller, id), [Ok(()), Ok(())]);
}

#[test]
fn certificates_and_their_authority_are_renewed_without_a_restart() {
    let lab = Lab::take();
    let (agent, address) = (lab.agent_pod("node1"), agent_address(&lab, "node1"));
    let logs = format!("kubectl -n holdfast logs {}", text(&agent["metadata"]["name"]));
    // By the fifth, the first has expired.
    eventually(|| check(lab.run(&logs).matches("has a new certificate").count() >= 5, "too few"));
    let old = controller_credentials(&lab);
    assert_eq!(call(address, "node1", &old, "none"), [Ok(()), Ok(())]);

    let emptied = json!({"data": null}).to_string();
    lab.try_run(
        &["kubectl", "-n", "holdfast", "patch", "secret/holdfast-peer-authority", "-p", &emptied],
        "",
    )
    .unwrap();
    eventually(|| {
        check(call(address, "node1", &old, "none")[0].is_err(), "the old authority still counts")
    });
    assert_eq!(call(address, "node1", &controller_credentials(&lab), "none"), [Ok(()), Ok(())]);
    assert_eq!(
        lab.agent_pod("node1")["status"]["containerStatuses"],
        agent["status"]["containerStatuses"]
    );
}

#[test]
fn an_agents_account_may_read_two_objects_and_write_none() {
    let lab = Lab::take();
    let rights = |account: &str| {
        let listed = lab.run(&format!(
            "kubectl auth can-i --list -n holdfast --as system:serviceaccount:holdfast:{account}"
        ));
        listed
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect::<Vec<_>>()
    };
    let (mut extra, everybodys) = (rights("holdfast-node"), rights("default"));
    extra.retain(|right| !everybodys.contains(right));
    extra.sort();
    assert_eq!(
        extra,
        ["configmaps [] [holdfast-peer-trust] [get]", "services [] [holdfast-controller] [get]"]
    );
}
