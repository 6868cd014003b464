//! The cluster from `tests/lab/kube-lab`. One test has it at a time, and leaves it empty.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};

use crate::objects::{claim, class, only_on, with};
pub use crate::waiting::{check, eventually, text};

pub const NODES: [&str; 2] = ["node1", "node2"];
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A program on the control plane's network, which is killed when this is dropped.
pub struct Beside(Child);

impl Beside {
    pub fn start(words: &[&str], directory: &Path) -> Self {
        let network =
            format!("--net=/run/netns/{}-control", std::env::var("KUBE_LAB_NAME").unwrap());
        let mut command = Command::new("nsenter");
        command.arg(network).args(words).env_clear().current_dir(directory);
        Self(command.stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Beside {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

pub struct Lab {
    is_installed: MutexGuard<'static, bool>,
}

impl Lab {
    /// Leaves the chart to the test, which must be the first.
    pub fn take_bare() -> Self {
        static IS_INSTALLED: Mutex<bool> = Mutex::new(false);
        let is_named = std::env::var_os("KUBE_LAB_NAME").is_some();
        assert!(is_named, "there is no cluster to test on; run `cargo xtask cluster-test`");
        Self { is_installed: IS_INSTALLED.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    pub fn take() -> Self {
        let mut lab = Self::take_bare();
        if !*lab.is_installed {
            lab.helm_upgrade(&[]);
            *lab.is_installed = true;
        }
        lab.wait_for_agents();
        lab
    }

    /// Returns when only the new Pods are left, which is later than Helm's `--wait` does.
    pub fn helm_upgrade(&self, flags: &[&str]) {
        self.start_helm_upgrade(flags);
        self.run("kubectl -n holdfast rollout status deployment,daemonset --timeout=300s");
    }

    pub fn start_helm_upgrade(&self, flags: &[&str]) {
        let (chart, values) =
            (format!("{ROOT}/charts/holdfast"), format!("{ROOT}/tests/cluster/values.yaml"));
        // The upgrade test gives the file to the first release, which has no such value.
        let repository = "backupRepositories.default.secretName=backups";
        let words = "exec control helm upgrade --install --create-namespace -n holdfast holdfast";
        let words: Vec<_> =
            words.split(' ').chain([chart.as_str(), "-f", &values, "--set", repository]).collect();
        self.try_run(&[&words, flags].concat(), "").unwrap();
    }

    /// Kubernetes has them from 1.34.
    pub fn has_attributes_classes(&self) -> bool {
        self.attempt("kubectl get volumeattributesclasses.v1.storage.k8s.io").is_ok()
    }

    /// The object as it would be stored.
    pub fn admit(&self, namespace: &str, object: &Value) -> Result<Value, String> {
        let words = ["kubectl", "create", "-n", namespace, "--dry-run=server", "-ojson", "-f", "-"];
        self.try_run(&words, &object.to_string()).map(|json| serde_json::from_str(&json).unwrap())
    }

    /// Waits until `kubectl holdfast` prints this, whether it succeeds or not, and gives all of it.
    #[track_caller]
    pub fn wait_for_plugin(&self, words: &str, wanted: &str) -> String {
        eventually(|| {
            let (Ok(said) | Err(said)) = self.plugin(words);
            check(said.contains(wanted), &said).map(|()| said)
        })
    }

    pub fn wait_for_agents(&self) {
        eventually(|| {
            let pools = self.plugin_json("pools")?;
            check(
                pools.len() == self.list("nodes -l holdfast.csi/node").len().max(2) + 1
                    && pools.iter().all(|pool| pool["healthy"] == true),
                pools,
            )
        });
    }

    /// Standard output, or else both outputs.
    pub fn try_run(&self, words: &[&str], input: &str) -> Result<String, String> {
        let mut command = Command::new(format!("{ROOT}/tests/lab/kube-lab"));
        command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        let printed = text(&output.stdout);
        if output.status.success() { Ok(printed) } else { Err(printed + &text(&output.stderr)) }
    }

    /// The words are split at spaces.
    pub fn attempt(&self, words: &str) -> Result<String, String> {
        self.try_run(&words.split(' ').collect::<Vec<_>>(), "")
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        self.attempt(words).unwrap_or_else(|error| panic!("{words}: {error}"))
    }

    #[track_caller]
    pub fn apply(&self, objects: &[Value]) {
        self.apply_text(&objects.iter().map(Value::to_string).collect::<String>());
    }

    #[track_caller]
    pub fn apply_text(&self, manifest: &str) {
        let manifest = manifest.replace("busybox:1.37", "localhost/busybox:lab");
        self.try_run(&["kubectl", "apply", "--validate=strict", "-f", "-"], &manifest).unwrap();
    }

    #[track_caller]
    pub fn patch(&self, object: &str, changes: Value) {
        self.try_run(&["kubectl", "patch", object, "-p", &changes.to_string()], "").unwrap();
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl get {what} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        self.get(what)["items"].as_array().unwrap().clone()
    }

    /// Waits until the object has this value at this JSON pointer, and gives the object.
    /// It polls, so the value must be one that lasts.
    #[track_caller]
    pub fn wait(&self, what: &str, pointer: &str, value: &str) -> Value {
        eventually(|| {
            let object: Value =
                serde_json::from_str(&self.attempt(&format!("kubectl get {what} -o json"))?)
                    .unwrap();
            check(object.pointer(pointer).is_some_and(|found| found == value), &object)?;
            Ok(object)
        })
    }

    #[track_caller]
    pub fn wait_for_event(&self, name: &str, reason: &str, text: &str) {
        let words = format!(
            "kubectl get events --field-selector involvedObject.name={name},reason={reason}"
        );
        eventually(|| self.attempt(&words).and_then(|events| check(events.contains(text), events)));
    }

    /// Runs a script in a Pod, as soon as that is possible.
    #[track_caller]
    pub fn shell(&self, pod: &str, script: &str) -> String {
        let ran = eventually(|| {
            match self.try_run(&["kubectl", "exec", pod, "--", "/bin/sh", "-ec", script], "") {
                Err(error) if !error.contains("command terminated with exit code") => Err(error),
                ran => Ok(ran),
            }
        });
        ran.unwrap_or_else(|error| panic!("{script}: {error}"))
    }

    /// `kubectl holdfast`, found by kubectl as users' is.
    pub fn plugin(&self, words: &str) -> Result<String, String> {
        self.plugin_of(env!("CARGO_BIN_EXE_holdfast").as_ref(), words)
    }

    pub fn plugin_of(&self, binary: &Path, words: &str) -> Result<String, String> {
        let directory = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(binary, directory.path().join("kubectl-holdfast")).unwrap();
        let script = format!("PATH=$PATH:$0 kubectl holdfast {words}");
        self.try_run(
            &["exec", "control", "sh", "-c", &script, directory.path().to_str().unwrap()],
            "",
        )
    }

    pub fn plugin_json(&self, words: &str) -> Result<Vec<Value>, String> {
        Ok(serde_json::from_str(&self.plugin(&format!("{words} -o json"))?).unwrap())
    }

    #[track_caller]
    pub fn volume_of(&self, claim: &str) -> Value {
        eventually(|| {
            let mut volumes = self.plugin_json("volumes")?.into_iter();
            volumes
                .find(|volume| volume["claim"] == claim && volume["node"].is_string())
                .ok_or(format!("{claim} has no volume"))
        })
    }

    pub fn default_pool(&self, node: &str) -> Value {
        let mut pools = self.plugin_json("pools").unwrap().into_iter();
        pools.find(|pool| pool["node"] == node && pool["name"] == "default").unwrap()
    }

    /// Takes all but so many bytes of a node, with the claim `filler` of the class `only-NODE`.
    pub fn fill(&self, node: &str, bytes_left: u64) {
        let (size, name) = (
            self.default_pool(node)["availableBytes"].as_u64().unwrap() - bytes_left,
            format!("only-{node}"),
        );
        let filler = with(
            claim("filler", &name, &size.to_string()),
            json!({"spec": {"volumeMode": "Block"}}),
        );
        self.apply(&[class(&name, "Immediate", only_on(node)), filler]);
        assert_eq!(self.volume_of("filler")["node"], node);
    }

    pub fn agent_pod(&self, node: &str) -> Value {
        let agents = "pods -n holdfast -l app.kubernetes.io/component=node";
        eventually(|| {
            self.list(&format!("{agents} --field-selector spec.nodeName={node}"))
                .pop()
                .ok_or("no agent".into())
        })
    }

    /// The command line, in a node's agent.
    pub fn holdfast(&self, node: &str, words: &str) -> Result<Value, String> {
        let pod = self.agent_pod(node);
        let command = format!(
            "kubectl -n holdfast exec {} -- holdfast {words} -o json",
            text(&pod["metadata"]["name"])
        );
        self.attempt(&command).map(|json| serde_json::from_str(&json).unwrap())
    }

    /// Sends SIGKILL to the container of one of Holdfast's Pods.
    pub fn kill(&self, pod: &Value) {
        self.try_kill(pod).unwrap();
    }

    pub fn try_kill(&self, pod: &Value) -> Result<(), String> {
        let id = text(&pod["status"]["containerStatuses"][0]["containerID"])
            .trim_start_matches("containerd://");
        self.attempt(&format!(
            "exec {} ctr -n k8s.io tasks kill -s KILL {id}",
            text(&pod["spec"]["nodeName"])
        ))
        .map(drop)
    }

    /// Makes adopted volumes go with their claims. A PV that was never bound would stay.
    pub fn stop_retaining(&self) {
        for volume in self.run("kubectl get pv -o name").lines() {
            self.wait(volume, "/status/phase", "Bound");
            self.patch(volume, json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
        }
    }

    /// Deletes every workload and claim, after which nothing of theirs may be left.
    pub fn empty(&self) {
        self.run("kubectl delete deployments,statefulsets,pods,pvc --all --timeout=180s");
        eventually(|| check(self.list("pv").is_empty(), self.run("kubectl get pv")));
        self.wait_for_agents();
        for node in NODES {
            eventually(|| {
                let volumes = self.holdfast(node, "volume list")?;
                let all = volumes.as_array().unwrap();
                check(all.iter().all(|volume| volume["state"] == "quarantined"), &volumes)?;
                let purge = |volume: &Value| {
                    self.holdfast(node, &format!("volume delete --purge {}", text(&volume["id"])))
                };
                all.iter().try_for_each(|volume| purge(volume).map(drop))
            });
            eventually(|| {
                let mounts = self.run(&format!("exec {node} cat /proc/1/mountinfo"));
                check(
                    !mounts.contains("kubernetes.io/csi") && !mounts.contains("kubernetes.io~csi"),
                    mounts,
                )
            });
        }
        self.run("kubectl delete events --all --wait=false");
        self.run("kubectl delete storageclasses -l !app.kubernetes.io/name");
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return self.empty();
        }
        for words in [
            "node-start node1",
            "start-kubelet node1",
            "start-kubelet node2",
            "heal node1",
            "kubectl uncordon node1 node2",
            "kubectl delete validatingadmissionpolicybinding steps",
            "kubectl delete pdb --all",
            "kubectl delete volumegroupsnapshots,volumesnapshots --all --wait=false",
            "kubectl get events --field-selector type=Warning",
            "kubectl get pods,pvc,pv -A -o wide",
            "kubectl -n holdfast logs --tail=25 -l app.kubernetes.io/name=holdfast",
            "kubectl delete deployments,statefulsets,pods,pvc,pv --all --timeout=60s",
            "kubectl delete storageclasses -l !app.kubernetes.io/name",
            "kubectl delete events --all --wait=false",
        ] {
            println!("{}", self.attempt(words).unwrap_or_else(|error| error));
        }
        // What is left would fail the tests that follow.
        for row in self.plugin_json("volumes").unwrap_or_default() {
            let words = format!("volume delete --purge {}", text(&row["id"]));
            row["node"].as_str().inspect(|node| drop(self.holdfast(node, &words)));
        }
        *self.is_installed = false;
    }
}
