//! The binary as Nomad runs it for dynamic host volumes. `tests/nomad` has the real Nomad.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// The answer, or else the error in it.
fn operate(node: &Node, operation: &str, changes: &[(&str, &str)]) -> Result<Value, String> {
    let directory = node.path("volumes");
    fs::create_dir_all(&directory).unwrap();
    let usual = [
        ("OPERATION", operation),
        ("VOLUMES_DIR", directory.to_str().unwrap()),
        ("VOLUME_ID", "a-1"),
        ("PARAMETERS", "null"),
        ("CAPACITY_MIN_BYTES", "33554432"),
        ("CAPACITY_MAX_BYTES", "0"),
    ];
    let variables = usual.iter().chain(changes).map(|(name, value)| (format!("DHV_{name}"), value));
    let output = node.command(&["-u", "PATH"]).arg(operation).envs(variables).output().unwrap();
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
    if output.status.success() {
        Ok(answer)
    } else {
        Err(answer["error"].as_str().unwrap().to_owned())
    }
}

#[test]
fn promise_7_a_host_volume_is_refused_in_nomads_format() {
    isolated(|node| {
        assert_eq!(
            operate(node, "fingerprint", &[]).unwrap()["version"],
            env!("CARGO_PKG_VERSION")
        );
        assert!(operate(node, "shrink", &[]).unwrap_err().contains("create"));
        for (name, value, words) in [
            ("VOLUME_ID", "../a", "DHV_VOLUME_ID"),
            ("PARAMETERS", "[", "DHV_PARAMETERS"),
            ("PARAMETERS", r#"{"failoverMode": "availability"}"#, "use a CSI volume"),
            ("PARAMETERS", r#"{"encryption": "luks"}"#, "cannot be encrypted"),
            ("PARAMETERS", r#"{"standbyEvery": "30s"}"#, "standbyEvery needs an agent"),
            ("PARAMETERS", r#"{"backupEvery": "1h"}"#, "backupEvery needs an agent"),
            ("CAPACITY_MIN_BYTES", "-1", "DHV_CAPACITY_MIN_BYTES"),
            ("CAPACITY_MAX_BYTES", "1", "raise the limit"),
        ] {
            let error = operate(node, "create", &[(name, value)]).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
        assert_eq!(node.json("volume list"), json!([]));
    });
}

#[test]
fn a_host_volume_can_name_a_repository_of_its_client() {
    isolated(|node| {
        node.configure("backupRepositories.far = { location = '/backups', secretDir = 'far' }", "");
        let with = |parameters| operate(node, "create", &[("PARAMETERS", parameters)]);
        let refusal = with(r#"{"backupRepository": "near"}"#).unwrap_err();
        assert!(refusal.contains("a backup repository of this node (far)"), "{refusal}");
        with(r#"{"backupRepository": "far"}"#).unwrap();
        operate(node, "delete", &[]).unwrap();
    });
}

#[test]
fn promise_2_a_host_volume_that_has_vanished_is_not_made_anew() {
    isolated(|node| {
        let (path, made) = (node.path("volumes/a-1"), operate(node, "create", &[]).unwrap());
        assert_eq!(made, json!({"bytes": 32 * MIB, "path": path}));
        let (id, written) = (node.id_of("nomad-a-1"), write_data(&path.join("file"), 1));
        let with = |parameters| operate(node, "create", &[("PARAMETERS", parameters)]);
        assert_eq!(with(r#"{"undeleteWindow": "1h"}"#), Ok(made.clone()));
        assert!(with(r#"{"fsType": "xfs"}"#).unwrap_err().contains("fsType cannot be changed"));
        let user = Background::after(&[], "cd \"$1\"", &[&path]);
        assert!(operate(node, "delete", &[]).unwrap_err().contains("in use"));
        drop(user);
        // Nomad does not see that a task has a volume that it takes `per_alloc`.
        let task = Background::after(
            &["unshare", "--mount", "--propagation", "slave"],
            "mkdir \"$2\"; mount --bind \"$1\" \"$2\"",
            &[&path, &node.path("task")],
        );
        operate(node, "delete", &[]).unwrap_err();
        assert_eq!(checksum(&path.join("file")), written);
        drop(task);

        // As after a reboot.
        sh("umount \"$1\"", &[&path]);
        node.run("volume delete nomad-a-1");
        assert!(with("{}").unwrap_err().contains("undelete"));
        node.run("volume undelete nomad-a-1");
        assert_eq!(with(r#"{"undeleteWindow": "0s"}"#), Ok(made));
        assert_eq!(checksum(&path.join("file")), written);
        for _ in 0..2 {
            operate(node, "delete", &[]).unwrap();
        }
        assert!(!path.exists());
        node.assert_nothing_is_left(&id);
    });
}

#[test]
fn a_host_volume_that_has_become_thick_is_mounted_for_the_request_that_made_it_thin() {
    isolated(|node| {
        let create = || operate(node, "create", &[("PARAMETERS", r#"{"provisioning": "thin"}"#)]);
        let made = create().unwrap();
        node.run("volume modify nomad-a-1 provisioning=thick");
        assert_eq!(create(), Ok(made));
        assert_eq!(node.json("volume show nomad-a-1")["provisioning"], "thick");
        operate(node, "delete", &[]).unwrap();
    });
}

#[test]
fn host_volumes_are_mounted_ahead_of_nomad_and_one_that_fails_holds_up_no_other() {
    isolated(|node| {
        let sums = ["a-1", "b-2"].map(|id| {
            operate(node, "create", &[("VOLUME_ID", id)]).unwrap();
            let path = node.path(&format!("volumes/{id}"));
            let sum = write_data(&path.join("file"), 1);
            sh("umount \"$1\"", &[&path]);
            sum
        });
        fs::create_dir(node.path("volumes/of-another-plugin")).unwrap();
        fs::remove_file(node.image(&node.id_of("nomad-a-1"))).unwrap();
        node.assert_refuses("nomad mount-host-volumes nowhere", "host_volumes_dir");
        node.assert_refuses("nomad mount-host-volumes volumes", "storage is missing");
        assert_eq!(checksum(&node.path("volumes/b-2/file")), sums[1]);

        operate(node, "delete", &[]).unwrap();
        assert_eq!(
            node.json("nomad mount-host-volumes volumes"),
            json!([node.path("volumes/b-2")])
        );
        for operation in ["create", "delete"] {
            operate(node, operation, &[("VOLUME_ID", "b-2")]).unwrap();
        }
    });
}
