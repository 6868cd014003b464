//! Kubelet's directories on node1, and the damage that makes it forget a volume.

use serde_json::Value;

use crate::lab::{Lab, check, eventually, text};

pub const GLOBAL: &str = "/var/lib/kubelet/plugins/kubernetes.io/csi";

impl Lab {
    #[track_caller]
    pub fn on_node(&self, script: &str) -> String {
        self.try_run(&["exec", "node1", "sh", "-ec", script], "")
            .unwrap_or_else(|error| panic!("{script}: {error}"))
    }

    /// Sets `$volume`, `$link`, `$stage` and `$block` for the Pod and the claim of this name.
    pub fn paths_of(&self, name: &str) -> String {
        let (pod, claim) = (self.get(&format!("pod/{name}")), self.get(&format!("pvc/{name}")));
        let (uid, pv) = (text(&pod["metadata"]["uid"]), text(&claim["spec"]["volumeName"]));
        let source = &self.get(&format!("pv/{pv}"))["spec"]["csi"];
        let hash = holdfast_kubelet::handle_hash(text(&source["volumeHandle"]));
        format!(
            "volume=/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/{pv}
             link=/var/lib/kubelet/pods/{uid}/volumeDevices/kubernetes.io~csi/{pv}
             stage={GLOBAL}/{}/{hash} block={GLOBAL}/volumeDevices/{pv}\n",
            text(&source["driver"])
        )
    }

    /// The mounts, directories and loop devices of CSI volumes.
    pub fn traces(&self) -> Vec<String> {
        let script = format!(
            "cut -d' ' -f5 /proc/1/mountinfo | grep -E 'kubernetes.io.csi|volume-subpaths' || true
             find /var/lib/kubelet/pods -mindepth 4 -maxdepth 4 -path '*~csi/*' || true
             find {GLOBAL} -mindepth 2 -maxdepth 3 ! -name staging ! -name publish || true
             cat /sys/block/loop*/loop/backing_file | grep -E 'volumeDevices|/[0-9a-f-]{{30,}}.img' || true"
        );
        self.on_node(&script).lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn wait_for_no_traces(&self) {
        eventually(|| {
            let traces = self.traces();
            check(traces.is_empty(), traces)
        });
    }

    /// `holdfast doctor` on the node itself, with kubelet's account. Also whether it succeeded.
    pub fn doctor(&self, flags: &str) -> (Vec<Value>, bool) {
        let script = format!(
            "/proc/$(pgrep -of 'holdfast node')/root/usr/bin/holdfast doctor -o json \
             --kubeconfig /etc/lab/kubelet.conf {flags} 2>/dev/null"
        );
        let outcome = self.try_run(&["exec", "node1", "sh", "-c", &script], "");
        let (Ok(printed) | Err(printed)) = &outcome;
        (serde_json::from_str(printed).unwrap(), outcome.is_ok())
    }

    /// `kubectl holdfast doctor`, but for the I/O limits, which the lab's cgroup v1 cannot have.
    pub fn findings(&self) -> Vec<Value> {
        let printed = self.plugin("doctor -o json 2>/dev/null").unwrap_err();
        let mut findings: Vec<Value> = serde_json::from_str(&printed).unwrap();
        let count = findings.len();
        findings.retain(|finding| finding["subject"] != "io.max");
        assert_eq!(findings.len() + 2, count, "{printed}");
        findings
    }

    pub fn agent_metrics(&self) -> String {
        let pod = self.agent_pod("node1");
        let name = text(&pod["metadata"]["name"]);
        self.run(&format!(
            "kubectl get --raw /api/v1/namespaces/holdfast/pods/{name}:9809/proxy/metrics"
        ))
    }
}

#[track_caller]
pub fn find<'a>(findings: &'a [Value], kind: &str, subject: &str) -> &'a Value {
    let is_it = |one: &&Value| one["kind"] == kind && text(&one["subject"]).contains(subject);
    findings.iter().find(is_it).unwrap_or_else(|| panic!("no {kind} {subject}: {findings:#?}"))
}
