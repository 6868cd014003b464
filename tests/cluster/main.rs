//! The agent under a real kubelet. `cargo xtask cluster-test` runs these.
#![allow(clippy::restriction)]

mod lab;

use serde_json::Value;

use crate::lab::{Lab, eventually};

const WORKLOAD: &str = include_str!("workload.yaml");
/// Each container, and where it keeps its data.
const PLACES: [(&str, &str); 2] = [("files", "/data/file"), ("raw", "/dev/raw")];

fn holdfast(lab: &Lab, words: &str) -> Result<Value, String> {
    let command =
        format!("kubectl -n kube-system exec ds/holdfast-node -- holdfast {words} -o json");
    lab.attempt(&command).map(|json| serde_json::from_str(&json).unwrap())
}

fn claim_new_volume(lab: &Lab, name: &str, flags: &str, mode: &str) {
    let volume = holdfast(lab, &format!("volume create {name} --size 1Gi{flags}")).unwrap();
    lab.apply(
        &include_str!("../../examples/existing-volume.yaml")
            .replace("NAME", name)
            .replace("VOLUME_ID", volume["id"].as_str().unwrap())
            .replace("POOL_UUID", volume["poolUuid"].as_str().unwrap())
            .replace("Filesystem", mode),
    );
}

fn in_workload(lab: &Lab, script: impl Fn(&str) -> String) -> [String; 2] {
    PLACES.map(|(container, path)| {
        let words =
            ["kubectl", "exec", "workload", "-c", container, "--", "/bin/sh", "-ec", &script(path)];
        eventually(|| lab.try_run(&words, ""))
    })
}

fn checksums(lab: &Lab) -> [String; 2] {
    in_workload(lab, |path| format!("test -e {path}; head -c 1048576 {path} | sha256sum"))
}

fn write_new_data(lab: &Lab) -> [String; 2] {
    in_workload(lab, |path| format!("dd if=/dev/urandom of={path} bs=4k count=256 conv=fsync"));
    checksums(lab)
}

fn replace_workload(lab: &Lab) {
    lab.run("kubectl delete pod workload --timeout=120s");
    lab.apply(WORKLOAD);
}

#[test]
fn data_survives_restarts_of_the_pod_kubelet_the_agent_and_the_node() {
    let lab = Lab::up(1);
    lab.apply(include_str!("../../examples/node-agent.yaml"));
    lab.run("kubectl -n kube-system rollout status ds/holdfast-node --timeout=120s");
    claim_new_volume(&lab, "files", " --fs-type xfs", "Filesystem");
    claim_new_volume(&lab, "raw", " --block", "Block");
    lab.apply(WORKLOAD);

    let disturbances: [(&str, &dyn Fn()); 4] = [
        ("nothing", &|| {}),
        ("a kubelet restart", &|| drop(lab.run("restart-kubelet node1"))),
        ("a new agent", &|| {
            lab.run("kubectl -n kube-system delete pod -l app=holdfast-node --timeout=120s");
        }),
        ("a power cut", &|| {
            drop(["node-stop node1", "node-start node1"].map(|verb| lab.run(verb)))
        }),
    ];
    for (name, disturb) in disturbances {
        // The network plugin does not sync its cache, and would strand the Pod after a power cut.
        lab.run("kubectl wait --for=condition=Ready pod/workload --timeout=120s");
        lab.run("exec node1 sync --file-system /");
        let written = write_new_data(&lab);
        disturb();
        assert_eq!(checksums(&lab), written, "after {name}");
        replace_workload(&lab);
        assert_eq!(checksums(&lab), written, "in a new Pod after {name}");
    }

    holdfast(&lab, "volume expand files --size 2Gi").unwrap();
    let blocks = lab.run("kubectl exec workload -c files -- /bin/stat -fc %b /data");
    assert!(blocks.parse::<u64>().unwrap() * 4096 > 3 << 29);
    assert!(holdfast(&lab, "volume delete raw").unwrap_err().contains("in use"));

    lab.run("kubectl delete pod workload --timeout=120s");
    for name in ["files", "raw"] {
        eventually(|| match holdfast(&lab, &format!("volume show {name}"))? {
            volume if volume["device"].is_null() => Ok(()),
            volume => Err(format!("still staged: {volume}")),
        });
        holdfast(&lab, &format!("volume delete {name}")).unwrap();
    }
    let mounts = lab.run("exec node1 cat /proc/1/mountinfo");
    assert!(
        !mounts.contains("kubernetes.io/csi") && !mounts.contains("kubernetes.io~csi"),
        "{mounts}"
    );
}
