//! The agent as a process: its socket, logs, metrics and health.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use holdfast_kubelet::pluginregistration::registration_client::RegistrationClient;
use holdfast_kubelet::pluginregistration::{InfoRequest, RegistrationStatus};
use serde_json::Value;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use crate::support::*;

pub fn log_lines(agent: &Agent) -> Vec<Value> {
    agent.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn get(agent: &Agent, path: &str) -> String {
    let line = log_lines(agent).into_iter().rfind(|line| line["address"].is_string()).unwrap();
    let mut stream = TcpStream::connect(line["address"].as_str().unwrap()).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn the_socket_is_its_owners_and_is_taken_over_only_when_dead() {
    isolated(|node| {
        let agent = Agent::start(node, &["sh", "-c", "umask 0; exec \"$0\" \"$@\""]);
        let socket = node.path("csi.sock");
        assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
        node.assert_refuses("node", "another process is serving");
        agent.probe(ProbeRequest {}).unwrap();
        assert!(agent.terminate().success() && !socket.exists());
        fs::write(&socket, "mine").unwrap();
        node.assert_refuses("node", "not a socket");
    });
}

#[test]
fn reflection_lists_the_services() {
    isolated(|node| {
        let agent = node.agent();
        let message_request = Some(MessageRequest::ListServices(String::new()));
        let request = ServerReflectionRequest { host: String::new(), message_request };
        let answer = agent.runtime.block_on(async {
            let mut client = ServerReflectionClient::new(agent.channel());
            let answers = client.server_reflection_info(tokio_stream::once(request)).await;
            format!("{:?}", answers.unwrap().into_inner().message().await.unwrap())
        });
        assert!(
            ["Identity", "Controller", "Node"]
                .iter()
                .all(|s| answer.contains(&format!("csi.v1.{s}")))
        );
    });
}

#[test]
fn a_request_past_a_limit_is_refused_and_makes_nothing() {
    isolated(|node| {
        let (agent, base) = (node.agent(), request("v", Kind::Ext4, ""));
        let long = |bytes: usize| pairs(&format!("pool={}", "x".repeat(bytes)));
        for (request, words) in [
            (
                CreateVolumeRequest { secrets: long(1 << 20), ..base.clone() },
                "the limit is: 1048576",
            ),
            (CreateVolumeRequest { parameters: long(4096), ..base.clone() }, "4096 bytes"),
            (CreateVolumeRequest { name: "v".repeat(129), ..base }, "128 bytes"),
        ] {
            let refusal = agent.create_volume(request).unwrap_err();
            assert!(
                refusal.message().contains(words) && refusal.message().len() < 300,
                "{refusal}"
            );
        }
        assert!(node.volume_files().is_empty());
    });
}

#[test]
fn logs_are_json_and_hold_no_secret() {
    isolated(|node| {
        node.configure("logLevel = 'debug'", "");
        let agent = node.agent();
        let secrets = pairs("password=hunter2");
        let request = CreateVolumeRequest { secrets, ..request("a\n\"b", Kind::Ext4, "") };
        let claim = agent.try_claim(request, Kind::Ext4).unwrap();
        claim.with(Mode::SingleNodeWriter, &["password=hunter2"]).stage().unwrap_err();
        let lines = log_lines(&agent);
        assert!(lines.iter().any(|line| line["message"] == "created" && line["name"] == "a\n\"b"));
        let failed = lines.iter().find(|line| line["message"] == "call failed").unwrap();
        assert_eq!(
            [&failed["span"]["method"], &failed["span"]["volume"]],
            ["NodeStageVolume", &claim.id]
        );
        assert!(!agent.log().contains("hunter2"));
        assert_eq!(try_sh("grep -rl hunter2 \"$1\"", &[&node.pool()]), Err(String::new()));
    });
}

#[test]
fn metrics_and_health_follow_the_node() {
    isolated(|node| {
        node.configure("httpAddress = '127.0.0.1:0'", "");
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        claim.start();
        claim.delete().unwrap_err();
        let metrics = get(&agent, "/metrics");
        for line in [
            "holdfast_csi_calls_total{method=\"CreateVolume\",code=\"Ok\"} 1",
            "holdfast_csi_calls_total{method=\"DeleteVolume\",code=\"FailedPrecondition\"} 1",
            "holdfast_csi_call_duration_seconds_count{method=\"NodeStageVolume\"} 1",
            "holdfast_pool_up{pool=\"default\"} 1",
            "holdfast_pool_reserve_bytes{pool=\"default\"} 16777216",
            "holdfast_volumes{pool=\"default\",state=\"ready\"} 1",
            "holdfast_volumes{pool=\"default\",state=\"quarantined\"} 0",
            "holdfast_mounts{pool=\"default\"} 2",
            &format!(
                "holdfast_volume_size_bytes{{pool=\"default\",volume=\"{}\"}} 16777216",
                claim.id
            ),
        ] {
            assert!(metrics.lines().any(|found| found == line), "no {line} in {metrics}");
        }
        let manual = include_str!("../../docs/monitoring.md");
        for line in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
            assert!(manual.contains(line.split(' ').next().unwrap()), "{line} is not documented");
        }
        assert!(get(&agent, "/healthz").starts_with("HTTP/1.0 200"));
        claim.finish();

        fs::rename(node.pool(), node.path("away")).unwrap();
        let health = get(&agent, "/healthz");
        assert!(health.starts_with("HTTP/1.0 503") && health.contains("not mounted"), "{health}");
        assert!(get(&agent, "/metrics").contains("holdfast_pool_up{pool=\"default\"} 0"));
    });
}

/// The test plays kubelet, in order to refuse. `tests/cluster` has the real one.
#[test]
fn a_refused_registration_shows_in_health_and_is_offered_again() {
    isolated(|node| {
        node.configure("httpAddress = '127.0.0.1:0'\nkubeletDir = 'kubelet'", "");
        fs::create_dir(node.path("kubelet/plugins_registry")).unwrap();
        let agent = node.agent();
        let socket = node.path("kubelet/plugins_registry/holdfast.csi@reg.sock");
        for (error, health) in [("no such label", "no such label"), ("", "200 OK")] {
            wait_until("it offers itself", || {
                get(&agent, "/healthz").contains("has not asked") && socket.exists()
            });
            agent.runtime.block_on(async {
                let mut kubelet =
                    RegistrationClient::connect(format!("unix://{}", socket.display()))
                        .await
                        .unwrap();
                let info = kubelet.get_info(InfoRequest {}).await.unwrap().into_inner();
                assert_eq!(node.path("csi.sock").to_str(), Some(&*info.endpoint));
                let status =
                    RegistrationStatus { plugin_registered: error.is_empty(), error: error.into() };
                kubelet.notify_registration_status(status).await.unwrap();
            });
            assert!(get(&agent, "/healthz").contains(health));
        }
        assert!(agent.terminate().success() && !socket.exists());
    });
}
