//! The cluster from `tests/lab/nomad-lab`. One test has it at a time, and leaves it empty.

use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

pub use crate::waiting::{check, eventually, text};

pub const NODES: [&str; 2] = ["node1", "node2"];
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct Lab(MutexGuard<'static, bool>);

pub fn other(node: &str) -> &'static str {
    NODES[usize::from(node == NODES[0])]
}

/// The commands that the manual gives under this heading.
pub fn manual(heading: &str) -> &'static str {
    let (_, section) =
        include_str!("../../docs/nomad.md").split_once(&format!("# {heading}\n")).unwrap();
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
}

impl Lab {
    pub fn take() -> Self {
        Self::take_with_jobs_of(ROOT)
    }

    pub fn take_with_jobs_of(checkout: &str) -> Self {
        static IS_INSTALLED: Mutex<bool> = Mutex::new(false);
        let is_named = std::env::var_os("NOMAD_LAB_NAME").is_some();
        assert!(is_named, "there is no cluster to test on; run `cargo xtask nomad-test`");
        let mut lab = Self(IS_INSTALLED.lock().unwrap_or_else(PoisonError::into_inner));
        if !*lab.0 {
            lab.sh(&format!("cd '{checkout}'\n{}", manual("CSI")));
            *lab.0 = true;
        }
        lab.wait_for_plugin();
        lab
    }

    pub fn wait_for_plugin(&self) {
        eventually(|| {
            let plugin = self.try_json("nomad operator api /v1/plugin/csi/holdfast")?;
            check(plugin["ControllersHealthy"] == 2 && plugin["NodesHealthy"] == 2, plugin)?;
            let pools = self.try_json("holdfast nomad pools -o json")?;
            check(pools[0]["healthy"] == true && pools[1]["healthy"] == true, pools)
        });
    }

    /// Standard output, or else both outputs.
    pub fn verb(&self, words: &[&str]) -> Result<String, String> {
        let output =
            Command::new("tests/lab/nomad-lab").args(words).current_dir(ROOT).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        let printed = text(&output.stdout);
        if output.status.success() { Ok(printed) } else { Err(printed + &text(&output.stderr)) }
    }

    /// In the checkout, as the operator.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        let built = Path::new(env!("CARGO_BIN_EXE_holdfast")).parent().unwrap().to_str().unwrap();
        self.verb(&[
            "exec",
            "control",
            "timeout",
            "240",
            "sh",
            "-ec",
            &format!("PATH=$0:$PATH\n{script}"),
            built,
        ])
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|error| panic!("{script}: {error}"))
    }

    #[track_caller]
    pub fn assert_refuses(&self, script: &str, words: &str) {
        let error = self.try_sh(script).expect_err(script);
        assert!(error.contains(words), "{script}: {error}");
    }

    pub fn try_json(&self, script: &str) -> Result<Value, String> {
        self.try_sh(script).map(|json| serde_json::from_str(&json).unwrap())
    }

    #[track_caller]
    pub fn list(&self, script: &str) -> Vec<Value> {
        self.try_json(script).unwrap().as_array().cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn on_node(&self, node: &str, script: &str) -> String {
        self.verb(&["exec", node, "sh", "-ec", script])
            .unwrap_or_else(|error| panic!("{script}: {error}"))
    }

    pub fn node_id(&self, node: &str) -> String {
        let nodes = self.list("nomad operator api /v1/nodes");
        text(&nodes.iter().find(|one| one["Name"] == node).unwrap()["ID"]).to_owned()
    }

    /// By the node's own account.
    pub fn volumes_on(&self, node: &str) -> Vec<Value> {
        serde_json::from_str(&self.on_node(node, "holdfast volume list -o json")).unwrap()
    }

    /// Runs an example's specification, after these `sed` commands, with its volume on this node.
    pub fn create_on(&self, node: &str, example: &str, edits: &str) -> Result<String, String> {
        self.create_with("preferred", node, example, edits)
    }

    /// `wish` is `preferred` or `required`.
    pub fn create_with(
        &self,
        wish: &str,
        node: &str,
        example: &str,
        edits: &str,
    ) -> Result<String, String> {
        let place = format!(
            r#"topology_request {{ {wish} {{ topology {{ segments {{ "holdfast.csi/node" = "{node}" }} }} }} }}"#
        );
        self.try_sh(&format!("{{ sed '{edits}' examples/nomad/{example}.volume.hcl; echo '{place}'; }} | nomad volume create -"))
    }

    pub fn start(&self, volume: &str) {
        self.sh(&format!(
            "nomad job run -detach -var volume={volume} examples/nomad/writer.nomad.hcl"
        ));
    }

    pub fn running(&self, job: &str) -> Option<Value> {
        let mut all =
            self.list(&format!("nomad operator api /v1/job/{job}/allocations")).into_iter();
        all.find(|one| one["ClientStatus"] == "running" && one["DesiredStatus"] == "run")
    }

    #[track_caller]
    pub fn wait_until_on(&self, job: &str, node: &str) {
        eventually(|| {
            check(
                self.running(job).is_some_and(|one| one["NodeName"] == node),
                format!("{job} is not on {node}"),
            )
        });
    }

    /// Runs a script in the job's task, as soon as that is possible.
    #[track_caller]
    pub fn in_task(&self, job: &str, script: &str) -> String {
        eventually(|| {
            let allocation = self.running(job).ok_or(format!("{job} does not run"))?;
            self.try_sh(&format!(
                "nomad alloc exec -i=false {} /bin/sh -ec '{script}'",
                text(&allocation["ID"])
            ))
        })
    }

    /// Gives the checksum.
    pub fn write(&self, job: &str) -> String {
        self.in_task(job, "test $(id -u) = 65534; dd if=/dev/urandom of=/data/file bs=1M count=8 conv=fsync; sync /data");
        self.checksum(job)
    }

    pub fn checksum(&self, job: &str) -> String {
        self.in_task(job, "if test -e /data/file; then sha256sum /data/file; fi")
    }

    /// How many mebibytes the task can write before its volume is full.
    pub fn room(&self, job: &str) -> u64 {
        let script = "! dd if=/dev/zero of=/data/fill bs=1M count=2000 2>/dev/null; stat -c %s /data/fill; rm /data/fill";
        self.in_task(job, script).parse::<u64>().unwrap() >> 20
    }

    /// Restarts the task of one of Holdfast's jobs on this node, as soon as that is possible.
    pub fn restart(&self, job: &str, node: &str) {
        let all = self
            .list(&format!("nomad operator api '/v1/job/{job}/allocations?namespace=holdfast'"));
        let is_it = |one: &&Value| one["NodeName"] == node && one["ClientStatus"] == "running";
        let id = text(&all.iter().find(is_it).unwrap()["ID"]);
        eventually(|| self.try_sh(&format!("nomad alloc restart -namespace holdfast {id}")));
    }

    pub fn cut_power(&self, node: &str) {
        // Nomad does not sync the key that a client is known by.
        self.on_node(node, "sync --file-system /");
        self.verb(&["node-stop", node]).unwrap();
    }

    pub fn power_on(&self, node: &str) {
        self.verb(&["node-start", node]).unwrap();
    }

    /// `task` is `node` or `controller`.
    pub fn log_of(&self, task: &str, node: &str) -> String {
        self.on_node(node, &format!("cat /opt/nomad/data/alloc/*/alloc/logs/{task}.stderr.*"))
    }

    /// Deletes every job and volume, after which nothing of theirs may be left.
    fn empty(&self) {
        for job in self.list("nomad operator api /v1/jobs") {
            self.sh(&format!("nomad job stop -detach -purge {}", text(&job["ID"])));
        }
        for kind in ["csi", "host"] {
            for volume in self.list(&format!("nomad operator api '/v1/volumes?type={kind}'")) {
                eventually(|| {
                    self.try_sh(&format!(
                        "nomad volume delete -type {kind} {}",
                        text(&volume["ID"])
                    ))
                });
            }
        }
        for node in NODES {
            // A standby that was busy during the delete is left to the sweep.
            let left = eventually(|| {
                let left = self.volumes_on(node);
                check(left.iter().all(|one| one["state"] != "standby"), &left).map(|()| left)
            });
            for volume in left {
                assert_eq!(volume["state"], "quarantined", "{volume}");
                self.on_node(
                    node,
                    &format!("holdfast volume delete --purge {}", text(&volume["id"])),
                );
            }
            assert_eq!(
                self.on_node(
                    node,
                    "grep ' /opt/nomad.* /dev/loop' /proc/1/mountinfo | grep -v /alloc/ || true"
                ),
                ""
            );
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return self.empty();
        }
        for node in NODES {
            let logs = "cd /opt/nomad/data/alloc; sort */alloc/logs/[cn]*.stderr.0 | tail -n 20 | cut -c 25-300";
            drop(["node-start", "heal"].map(|verb| self.verb(&[verb, node])));
            println!(
                "{}",
                self.verb(&["exec", node, "sh", "-c", logs]).unwrap_or_else(|error| error)
            );
        }
        println!("{:?}", self.try_sh("nomad node status; nomad job status -namespace '*'"));
    }
}
