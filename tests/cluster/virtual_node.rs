//! The chart on a machine as users have it: NVMe disks, LVM, systemd, udev and cgroup v2.
//!
//! The machine is emulated and takes minutes to boot, so one test does everything.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::changes::{attributes, request};
use crate::lab::{Lab, ROOT, check, text};
use crate::moves::writer::Writer;
use crate::objects::*;
use crate::soak::reports::Reports;
use crate::waiting::within;
use crate::workloads::*;

const NODE: &str = "node3";
const PATIENCE: Duration = Duration::from_secs(600);
const FILES: [&str; 3] = ["/thick/blocks", "/thin/blocks", "/dev/raw"];

/// Each block is a line with its number and a token, and is reported once all three volumes have
/// synced it. A block that was lost after its report would be written again, with another token.
const WRITER: &str = "
    touch /thick/blocks /thin/blocks; sync /thick /thin; n=$(($(stat -c %s /thick/blocks) / 4096))
    while :; do
        read -r token </proc/sys/kernel/random/uuid; printf '%-4095s\\n' \"$n $token\" >/dev/shm/block
        for file in /dev/raw /thin/blocks /thick/blocks; do
            dd if=/dev/shm/block of=$file bs=4096 seek=$n conv=notrunc,fsync 2>/dev/null
        done
        say $n $token; n=$((n + 1)); sleep 0.5
    done";

struct Machine<'a> {
    lab: &'a Lab,
    reports: Reports,
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for words in
                ["kubectl get pods,pvc -A -o wide", "kubectl get events -A", "exec node3 lvs -a"]
            {
                println!("{}", self.lab.attempt(words).unwrap_or_else(|error| error));
            }
        } else {
            self.lab.run("remove-last-node");
            self.lab.helm_upgrade(&[]);
        }
    }
}

impl Machine<'_> {
    fn wait_for_pool(&self) -> Value {
        within(PATIENCE, || {
            let pools = self.lab.plugin_json(&format!("pools --node {NODE}"))?;
            check(pools.len() == 1 && pools[0]["healthy"] == true, &pools)
                .map(|()| pools[0].clone())
        })
    }

    fn wait_until_running(&self, pod: &str) {
        self.lab.run(&format!("kubectl wait --for=condition=Ready pod/{pod} --timeout=600s"));
    }

    fn wait_for_writes(&self) {
        let before = self.reports.of("writer").len();
        within(PATIENCE, || check(self.reports.of("writer").len() > before + 5, "no writes"));
    }

    fn container(&self) -> Value {
        self.lab.get("pod/writer-0")["status"]["containerStatuses"][0]["containerID"].take()
    }

    fn builds_its_pool_from_the_selector(&self) {
        assert!(self.wait_for_pool()["sizeBytes"].as_u64().unwrap() > 3 << 30);
        let disks = self.lab.run(&format!("exec {NODE} pvs --noheadings -o pv_name,vg_name"));
        assert_eq!(
            disks.split_whitespace().collect::<Vec<_>>(),
            ["/dev/nvme0n1", "nvme", "/dev/nvme1n1", "nvme"]
        );
    }

    fn runs_a_stateful_set_on_thick_thin_and_raw_volumes(&self) {
        let thin = json!({"parameters": {"provisioning": "thin", "fsType": "xfs"}});
        let mut template = on(NODE, self.reports.pod("writer", "thick", WRITER));
        let mounts =
            ["thick", "thin"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
        let devices = json!({"volumeMounts": mounts, "volumeDevices": [{"name": "raw", "devicePath": "/dev/raw"}]});
        template["spec"]["containers"][0] = with(template["spec"]["containers"][0].take(), devices);
        let template = with(template, json!({"spec": {"volumes": [], "securityContext": null}}));
        let claims = [
            claim("thick", "holdfast", "64Mi"),
            claim("thin", "thin", "300Mi"),
            block_claim("raw", "64Mi"),
        ];
        let set = with(
            workload("StatefulSet", "writer", template),
            json!({"spec": {"volumeClaimTemplates": claims}}),
        );
        self.lab.apply(&[class("thin", "WaitForFirstConsumer", thin), set]);
        self.wait_for_writes();
        let layouts = self.lab.run(&format!("exec {NODE} lvs --noheadings -o lv_layout nvme"));
        assert_eq!(layouts.matches("thin,sparse").count(), 1, "{layouts}");
    }

    fn grows_ext4_while_it_is_mounted(&self) {
        request(self.lab, "thick-writer-0", "192Mi");
        self.lab.wait_for_event("thick-writer-0", "FileSystemResizeRequired", "");
        self.lab.run("kubectl annotate pod writer-0 look=now");
        self.lab.wait("pvc/thick-writer-0", "/status/capacity/storage", "192Mi");
        let blocks: u64 = self.lab.shell("writer-0", "stat -fc %b /thick").parse().unwrap();
        assert!(blocks * 4096 > 150 << 20, "{blocks}");
    }

    /// Sixty writes cannot take less than ten seconds at five a second, however fast the machine is.
    fn limit_is_in_force(&self) {
        let began = Instant::now();
        self.lab.shell(
            "writer-0",
            "dd if=/dev/zero of=/dev/raw bs=4096 seek=16000 count=60 oflag=direct",
        );
        assert!(began.elapsed() > Duration::from_secs(10), "{:?}", began.elapsed());
        let limits = self.lab.run(&format!("exec {NODE} cat /sys/fs/cgroup/kubepods.slice/io.max"));
        assert!(limits.lines().count() == 1 && limits.contains("wiops=5"), "{limits}");
    }

    fn sets_limit(&self, name: &str, limit: &str) {
        self.lab.apply(&[attributes(name, json!({"writeIops": limit}))]);
        self.lab.patch("pvc/raw-writer-0", json!({"spec": {"volumeAttributesClassName": name}}));
        self.lab.wait("pvc/raw-writer-0", "/status/currentVolumeAttributesClassName", name);
    }

    fn replaces_its_agent(&self) {
        let agent = self.lab.agent_pod(NODE)["metadata"]["name"].take();
        self.lab.run(&format!("kubectl -n holdfast delete pod {}", text(&agent)));
        self.wait_for_writes();
        self.wait_for_pool();
    }

    fn has_every_acknowledged_write(&self) {
        self.wait_for_writes();
        let mut reported = BTreeMap::new();
        for words in self.reports.of("writer") {
            let number: usize = words[0].parse().unwrap();
            assert!(reported.insert(number, words.join(" ")).is_none(), "block {number} was lost");
        }
        let count = reported.last_key_value().unwrap().0 + 1;
        for file in FILES {
            let found = self.lab.shell(
                "writer-0",
                &format!(
                    "dd if={file} bs=4096 count={count} 2>/dev/null | tr -d '\\0' | tr -s ' '"
                ),
            );
            let found: Vec<_> = found.lines().map(str::trim).collect();
            assert!(
                reported.values().all(|line| found.contains(&line.as_str())),
                "{file}: {found:?}"
            );
        }
        println!("{} acknowledged writes are on all three volumes", reported.len());
    }

    fn moves_a_volume_to_a_file_pool_and_back(&self) {
        self.lab.apply(&[claim("data", "holdfast-availability", "64Mi")]);
        let mut written = None;
        for node in [NODE, "node1", NODE] {
            self.lab.apply(&[on(node, pod("data", &["data"]))]);
            self.wait_until_running("data");
            written.inspect(|sum| assert_eq!(&self.lab.shell("data", READ), sum));
            written = Some(self.lab.shell("data", WRITE));
            assert_eq!(self.lab.volume_of("data")["node"], node);
            self.lab.run("kubectl delete pod data");
        }
    }

    fn takes_and_gives_up_the_volumes_of_a_running_pod(&self) {
        self.lab.run("kubectl delete statefulset writer --timeout=600s");
        self.lab.run(&format!("kubectl cordon {NODE}"));
        let writer = Writer::start(self.lab, "db", ["holdfast", "holdfast"]);
        self.lab.run(&format!("kubectl uncordon {NODE}"));
        for node in [NODE, "node1"] {
            self.lab.plugin(&format!("move data-db-0 --to {node}")).unwrap();
            writer.goes_on(node);
        }
        writer.verify();
    }

    fn leaves_nothing(&self) {
        self.lab.run("kubectl delete statefulsets,pods,pvc --all --timeout=600s");
        within(PATIENCE, || check(self.lab.list("pv").is_empty(), "PVs are left"));
        for row in self.lab.plugin_json("volumes").unwrap() {
            self.lab.plugin(&format!("purge {}", text(&row["id"]))).unwrap();
        }
        within(PATIENCE, || {
            let names =
                self.lab.attempt(&format!("exec {NODE} lvs --noheadings -o lv_name nvme"))?;
            check(names.split_whitespace().eq(["holdfast-records", "holdfast-thin"]), names)
        });
        assert_eq!(
            self.lab.run(&format!("exec {NODE} cat /sys/fs/cgroup/kubepods.slice/io.max")),
            ""
        );
    }
}

#[test]
#[ignore = "it is slow; `cargo xtask cluster-test virtual_node` runs it"]
fn the_chart_works_on_nvme_lvm_udev_and_cgroup_v2() {
    let (lab, began) = (Lab::take(), Instant::now());
    lab.helm_upgrade(&["-f", &format!("{ROOT}/tests/cluster/virtual-node.yaml")]);
    let machine = Machine { lab: &lab, reports: Reports::listen(&lab) };
    let step = |name: &str| println!("{:4} s: {name}", began.elapsed().as_secs());
    lab.run("add-virtual-node");
    step("the node is ready");
    machine.builds_its_pool_from_the_selector();
    machine.runs_a_stateful_set_on_thick_thin_and_raw_volumes();
    step("the writer runs");
    let container = machine.container();
    machine.grows_ext4_while_it_is_mounted();
    machine.sets_limit("slow", "5");
    machine.limit_is_in_force();
    machine.replaces_its_agent();
    assert_eq!(machine.container(), container, "the writer has been restarted");
    step("the power is cut");
    lab.run(&format!("node-stop {NODE}"));
    lab.run(&format!("node-start {NODE}"));
    machine.has_every_acknowledged_write();
    machine.limit_is_in_force();
    machine.sets_limit("fast", "unlimited");
    step("the writer runs again");
    machine.moves_a_volume_to_a_file_pool_and_back();
    machine.takes_and_gives_up_the_volumes_of_a_running_pod();
    step("volumes have moved there and back");
    assert_eq!(lab.plugin(&format!("doctor --node {NODE}")), Ok("No findings.".to_owned()));
    machine.leaves_nothing();
    step("nothing is left");
}
