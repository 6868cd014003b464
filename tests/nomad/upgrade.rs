//! From the first release to this checkout, under writers, and through each mix of the two.

use std::fs;

use crate::lab::*;

const COUNT: &str =
    "n=0; while :; do n=$((n + 1)); echo $n >>/data/lines; sync /data/lines; sleep 0.2; done";

/// Runs the example's job on this node, with `script` in place of its own.
fn start_on(lab: &Lab, node: &str, volume: &str, kind: &str, script: &str) {
    let job = include_str!("../../examples/nomad/writer.nomad.hcl")
        .replace("date >>/data/starts; while sleep 1; do :; done", &format!("set -e; {script}"))
        .replace("  update {", &format!("constraint {{\nattribute = \"${{node.unique.name}}\"\nvalue = \"{node}\"\n}}\nupdate {{"));
    lab.sh(&format!(
        "nomad job run -detach -var volume={volume} -var type={kind} - <<'END'\n{job}END"
    ));
    lab.wait_until_on(volume, node);
}

fn visit(lab: &Lab, node: &str, volume: &str, work: fn(&Lab, &str) -> String) -> String {
    start_on(lab, node, volume, "csi", "while sleep 0.2; do :; done");
    let sum = work(lab, volume);
    lab.sh(&format!("nomad job stop -detach -purge {volume}"));
    eventually(|| {
        let claims =
            lab.try_json(&format!("nomad operator api /v1/volume/csi/{volume}"))?["WriteAllocs"]
                .take();
        check(claims.as_object().is_none_or(serde_json::Map::is_empty), claims)
    });
    sum
}

/// Makes a volume on each node, moves it to the other, grows it and deletes it.
fn assert_everything_old_works(lab: &Lab) {
    lab.wait_for_plugin();
    for node in NODES {
        eventually(|| lab.create_on(node, "cache", "s/cache/trial/"));
        let written = visit(lab, node, "trial", Lab::write);
        assert_eq!(visit(lab, other(node), "trial", Lab::checksum), written);
        lab.create_on(node, "cache", "s/cache/trial/; s/64MiB/80MiB/").unwrap();
        lab.sh("holdfast nomad modify trial readAhead=1Mi");
        eventually(|| lab.try_sh("nomad volume delete trial"));
    }
}

fn assert_a_new_parameter_works_only_on(lab: &Lab, new_nodes: &[&str]) {
    for node in NODES {
        let edits = r#"s/cache/inodes/; s/^  uid/bytesPerInode = "4Ki"\nuid/"#;
        let create = || lab.create_with("required", node, "cache", edits);
        if new_nodes.contains(&node) {
            eventually(create);
            lab.sh("nomad volume delete inodes");
        } else {
            let refusal = create().unwrap_err();
            assert!(refusal.contains("bytesPerInode"), "{refusal}");
        }
    }
}

#[test]
#[ignore = "`cargo xtask upgrade-test` builds the release and runs this"]
fn upgrade_the_jobs_under_writers() {
    let lab = Lab::take_with_jobs_of(&std::env::var("HOLDFAST_TEST_RELEASED").unwrap());
    lab.create_on("node1", "database", "").unwrap();
    lab.create_on("node2", "cache", "").unwrap();
    lab.sh("nomad volume create examples/nomad/scratch.volume.hcl");
    let has_scratch = |node: &&str| {
        lab.volumes_on(node).iter().any(|one| text(&one["name"]).starts_with("nomad-"))
    };
    let writers = [
        ("node1", "database", "csi"),
        ("node2", "cache", "csi"),
        (NODES.into_iter().find(has_scratch).unwrap(), "scratch", "host"),
    ];
    for (node, volume, kind) in writers {
        start_on(&lab, node, volume, kind, COUNT);
    }
    lab.create_on("node1", "cache", "s/cache/moved/").unwrap();
    let superseded = visit(&lab, "node1", "moved", Lab::write);
    let snapshotted = visit(&lab, "node2", "moved", Lab::write);
    lab.sh("nomad volume snapshot create moved kept");

    for node in NODES {
        let directory =
            format!("/var/tmp/{}/{node}/conf/bin", std::env::var("NOMAD_LAB_NAME").unwrap());
        fs::copy(env!("CARGO_BIN_EXE_holdfast"), format!("{directory}/new")).unwrap();
        fs::rename(format!("{directory}/new"), format!("{directory}/holdfast")).unwrap();
    }
    lab.restart("holdfast-node", "node2");
    assert_everything_old_works(&lab);
    assert_a_new_parameter_works_only_on(&lab, &[]);
    for node in NODES {
        lab.restart("holdfast-controller", node);
    }
    assert_everything_old_works(&lab);
    assert_a_new_parameter_works_only_on(&lab, &["node2"]);
    lab.restart("holdfast-node", "node1");
    lab.sh(manual("CSI"));
    lab.wait_for_plugin();
    assert_a_new_parameter_works_only_on(&lab, &NODES);

    // A task that had been restarted would have counted from 1 again.
    for (_, volume, _) in writers {
        let lines = lab.in_task(volume, "cat /data/lines");
        assert!(
            lines.lines().map(|line| line.parse::<usize>().unwrap()).eq(1..=lines.lines().count()),
            "{volume}"
        );
        eventually(|| check(lab.in_task(volume, "cat /data/lines").len() > lines.len(), volume));
    }
    let snapshot =
        lab.sh("nomad volume snapshot list -plugin holdfast -verbose | awk 'NR == 2 { print $1 }'");
    let edits = format!(r#"s/cache/restored/; 1a snapshot_id = "{snapshot}""#);
    lab.create_on("node1", "cache", &edits).unwrap();
    for volume in ["moved", "restored"] {
        assert_eq!(visit(&lab, "node1", volume, Lab::checksum), snapshotted);
    }
    lab.sh(&format!("nomad volume snapshot delete holdfast {snapshot}"));
    let is_old_copy =
        |one: &serde_json::Value| one["name"] == "moved" && one["state"] == "quarantined";
    let old = lab.volumes_on("node1").into_iter().find(is_old_copy).unwrap();
    let read = format!(
        "holdfast volume undelete {} --as old >&2; holdfast volume mount old /data >&2; sha256sum /data/file
         holdfast volume unmount old >&2; holdfast volume delete old >&2",
        text(&old["id"])
    );
    assert_eq!(lab.on_node("node1", &read), superseded);
}
