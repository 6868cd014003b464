//! Holdfast against the CSI project's own definitions and test suite.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use prost::Message;
use prost_types::{DescriptorProto, FileDescriptorSet};
use serde_json::Value;

use crate::support::*;

/// What csi-sanity v5.6.0 runs for Holdfast's capabilities. It skips the rest: attach,
/// and what CSI 1.13 adds: health calls and snapshots' topology.
const SPECS_THAT_RUN: usize = 85;

fn provided(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable);
    path.unwrap_or_else(|| panic!("{variable} is not set; `cargo xtask test` provides it")).into()
}

fn sanity(node: &Node, access: &str, parameters: &str) {
    let program = provided("HOLDFAST_TEST_CSI_SANITY");
    let _agent = node.agent();
    std::fs::write(node.path("fixed.yaml"), parameters).unwrap();
    std::fs::write(node.path("mutable.yaml"), "readAhead: 256Ki\nlostAfter: 10m\n").unwrap();
    let output = Command::new(program)
        .current_dir(node.path(""))
        .arg(format!("-csi.endpoint=unix://{}", node.path("csi.sock").display()))
        .arg(format!("-csi.mountdir={}", node.path("kubelet/mount").display()))
        .arg(format!("-csi.stagingdir={}", node.path("kubelet/stage").display()))
        .arg(format!("-csi.testvolumeaccesstype={access}"))
        .arg(format!("-csi.testvolumesize={}", 320 * MIB))
        .arg(format!("-csi.testvolumeexpandsize={}", 400 * MIB))
        .args([
            "-csi.testvolumeparameters=fixed.yaml",
            "-csi.testvolumemutableparameters=mutable.yaml",
        ])
        .args(["-ginkgo.json-report=report.json", "-ginkgo.no-color", "-ginkgo.seed=1"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));

    let report: Value =
        serde_json::from_slice(&std::fs::read(node.path("report.json")).unwrap()).unwrap();
    let specs = report[0]["SpecReports"].as_array().unwrap().iter();
    let passed: Vec<_> =
        specs.filter(|spec| spec["LeafNodeType"] == "It" && spec["State"] == "passed").collect();
    let skipped = report[0]["SpecReports"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|spec| spec["State"] == "skipped");
    for spec in skipped {
        let why = spec["Failure"]["Message"].to_string().to_lowercase();
        let lacks = [
            "publish",
            "attach",
            "health",
            "snapshot accessib",
            "snapshot_accessib",
            "snapshotaccessib",
            "snapshotmetadata",
        ];
        assert!(
            lacks.iter().any(|word| why.contains(word)),
            "{} was skipped: {why}",
            spec["LeafNodeText"]
        );
    }
    let about = |topic: &str| {
        let topics = passed.iter().map(|spec| spec["ContainerHierarchyTexts"].to_string());
        topics.filter(|topics| topics.contains(topic)).count()
    };
    assert_eq!(
        [passed.len(), about("ModifyVolume"), about("GroupController")],
        [SPECS_THAT_RUN, 6, 6]
    );
    node.run("pool wipe");
    assert!(node.mounts().is_empty() && node.volume_files().is_empty());
}

#[test]
fn csi_sanity_passes_with_ext4() {
    isolated(|node| sanity(node, "mount", "fsType: ext4\n"));
}

#[test]
fn csi_sanity_passes_with_xfs_and_reflinks() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "16G");
        sanity(node, "mount", "fsType: xfs\n");
    });
}

#[test]
fn csi_sanity_passes_with_block() {
    isolated(|node| sanity(node, "block", "provisioning: thick\n"));
}

#[test]
fn csi_sanity_passes_on_thin_lvm() {
    sandbox::on_disks(&["8G", "8G"], &[&[0, 1]], |node, _| {
        node.use_lvm("disks.path = '/dev/vd*'");
        sanity(node, "mount", "provisioning: thin\n");
    });
}

/// Each fact about the wire, as `(the message or method that it belongs to, the fact)`.
fn facts(set: &FileDescriptorSet) -> BTreeSet<(String, String)> {
    fn of_message(prefix: &str, message: &DescriptorProto, facts: &mut BTreeSet<(String, String)>) {
        let name = format!("{prefix}.{}", message.name());
        facts.insert((name.clone(), "exists".to_owned()));
        for field in &message.field {
            let bare = prost_types::FieldDescriptorProto { options: None, ..field.clone() };
            facts.insert((name.clone(), format!("{bare:?}")));
        }
        for choice in &message.enum_type {
            let fact = |value: &prost_types::EnumValueDescriptorProto| {
                (name.clone(), format!("{}.{} = {}", choice.name(), value.name(), value.number()))
            };
            facts.extend(choice.value.iter().map(fact));
        }
        message.nested_type.iter().for_each(|nested| of_message(&name, nested, facts));
    }
    let file = set.file.iter().find(|file| file.package() == "csi.v1").unwrap();
    let mut facts = BTreeSet::new();
    file.message_type.iter().for_each(|message| of_message("", message, &mut facts));
    for service in &file.service {
        for method in &service.method {
            let streams = (method.client_streaming(), method.server_streaming());
            let fact = format!("{} {} {streams:?}", method.input_type(), method.output_type());
            facts.insert((format!("{}/{}", service.name(), method.name()), fact));
        }
    }
    facts
}

#[test]
fn every_message_that_is_served_is_exactly_the_specifications() {
    let theirs = protox::compile(["csi.proto"], [provided("HOLDFAST_TEST_CSI_SPEC")]).unwrap();
    let ours = facts(&FileDescriptorSet::decode(DESCRIPTORS).unwrap());
    let served: BTreeSet<_> = ours.iter().map(|(owner, _)| owner.clone()).collect();
    let theirs = facts(&theirs).into_iter().filter(|(owner, _)| served.contains(owner)).collect();
    assert_eq!(
        ours.symmetric_difference(&theirs).collect::<Vec<_>>(),
        [] as [&(String, String); 0]
    );
    assert_eq!(served.iter().filter(|owner| owner.contains('/')).count(), 28);
}
