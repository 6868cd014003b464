use std::process::Command;

use serde_json::json;

use super::{Operator, commands_after};
use crate::lab::{Lab, check, eventually};
use crate::objects::class;
use crate::workloads::*;

const PAGE: &str = include_str!("../../../docs/runbooks/moving-a-disk.md");

/// A loop device, which every node of the lab can open.
struct Disk(String);

impl Disk {
    fn new() -> Self {
        let make = r#"file=$(mktemp -p /var/tmp); trap 'rm "$file"' EXIT
            truncate -s 2G "$file"; mkfs.ext4 -q "$file"; losetup --find --show "$file""#;
        let made = Command::new("sh").args(["-ec", make]).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        Self(String::from_utf8(made.stdout).unwrap().trim().to_owned())
    }

    fn mount_on(&self, lab: &Lab, node: &str) {
        let script = format!("DISK={}\n{}", self.0, commands_after(PAGE, "On the new machine"));
        lab.try_run(&["exec", node, "sh", "-ec", &script], "").unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        drop(Command::new("losetup").args(["--detach", &self.0]).status());
    }
}

#[test]
fn a_disk_takes_its_volumes_to_another_machine() {
    let (disk, lab) = (Disk::new(), Lab::take());
    let operator = Operator::new(&lab);
    let follow =
        |words| operator.sh(&format!("OLD=node1 NEW=node2\n{}", commands_after(PAGE, words)));
    disk.mount_on(&lab, "node1");
    lab.run("kubectl label node node1 disk=nvme");
    let values = operator.home.path().join("values.yaml");
    std::fs::write(&values, PAGE.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0)
        .unwrap();
    lab.helm_upgrade(&["-f", values.to_str().unwrap()]);
    let fast = class("fast", "WaitForFirstConsumer", json!({"parameters": {"pool": "fast"}}));
    lab.apply(&[fast, stateful_set("db", "fast")]);
    runs_on(&lab, "db", "node1");
    let written = lab.shell("db-0", WRITE);

    follow("## Take");
    lab.run("exec node1 sync --file-system /mnt/nvme /");
    lab.run("node-stop node1");
    disk.mount_on(&lab, "node2");
    follow("Then give");
    runs_on(&lab, "db", "node2");
    assert_eq!(lab.shell("db-0", READ), written);

    lab.run("node-start node1");
    eventually(|| {
        let script = format!("OLD=node1\n{}", commands_after(PAGE, "## Bring"));
        let (Ok(said) | Err(said)) = operator.try_sh(&script);
        // The lab's cgroup v1 has no I/O limits, so doctor always has this finding.
        check(said.contains("io.max") && said.ends_with("not fixed: 1"), said)
    });
    eventually(|| check(lab.findings().is_empty(), lab.findings()));

    lab.empty();
    lab.run("kubectl label node node2 disk-");
    lab.helm_upgrade(&[]);
    lab.run("exec node2 umount --lazy /mnt/nvme");
}
