//! `holdfast volume` and `holdfast pool`.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn the_first_command_says_where_the_volume_is_and_its_way_to_remove_it_works() {
    isolated(|node| {
        let said =
            node.run("volume create data --size 1Gi --mount mnt/data --pool default=file:pool");
        let id = node.id_of("data");
        assert!(said.contains(node.path("mnt/data").to_str().unwrap()), "{said}");
        write_data(&node.path("mnt/data/file"), 1);
        node.assert_refuses("volume delete data", "mnt/data");
        let script = format!(
            "cd \"$1\"; export HOLDFAST_CONFIG=config.toml; {}",
            said.lines().last().unwrap()
        );
        sh(&script.replace("sudo ", ""), &[&node.path("")]);
        node.assert_nothing_is_left(&id);
        assert!(!node.path("mnt/data").exists());
    });
}

#[test]
fn json_has_the_documented_fields() {
    isolated(|node| {
        let mut volume =
            node.json("volume create v --size 400MB --fs-type XFS --mount m -p readAhead=4Ki");
        assert_eq!(node.json("volume list")[0]["id"], volume["id"]);
        for varying in ["id", "poolUuid", "createdAt", "device"] {
            assert!(volume.as_object_mut().unwrap().remove(varying).unwrap().is_string());
        }
        let expected = json!({
            "name": "v", "pool": "default", "state": "ready", "type": "xfs", "provisioning": "thick",
            "sizeBytes": 382 * MIB, "allocatedBytes": 382 * MIB, "quarantinedUntil": null,
            "filesystemGrowthPending": false, "epoch": 1, "provisional": false, "source": null, "quarantineReason": null,
            "parameters": {"readAhead": "4Ki"}, "pendingParameters": null, "workload": {},
            "mounts": [{"path": node.path("m"), "readOnly": false}], "healthy": true, "problems": [],
            "directIo": true,
        });
        assert_eq!(volume, expected);
        let pools = node.json("pool list");
        let keys: Vec<_> = pools[0].as_object().unwrap().keys().cloned().collect();
        assert_eq!(
            keys.join(" "),
            "availableBytes availableThinBytes freeBytes healthy keepMovedFor location name \
             problems quarantineFor reserveBytes sizeBytes uuid wipingBytes"
        );

        assert_eq!(node.json("volume expand v --size 1Gi")["sizeBytes"], 1024 * MIB);
        assert!(rustix::fs::statvfs(node.path("m")).unwrap().f_blocks * 4096 > 900 << 20);
        node.assert_refuses("volume expand v --size 500Mi", "cannot shrink");
        assert_eq!(node.json("volume unmount v")["mounts"], json!([]));
        assert_eq!(node.json("volume delete v")["state"], "deleted");
    });
}

#[test]
fn a_deleted_volume_comes_back_within_its_window_and_goes_after_it() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "64M");
        node.run("volume create v --size 24Mi --mount m -p undeleteWindow=1h");
        let (id, sum) = (node.id_of("v"), write_data(&node.path("m/data"), 1));
        node.run("volume unmount v");
        assert_eq!(node.json("volume delete v")["state"], "quarantined");
        node.assert_refuses("volume mount v m", "undelete");
        node.assert_refuses("volume create w --size 24Mi", "has room for");
        assert!(node.agent().list_volumes(Default::default()).unwrap().entries.is_empty());

        node.run("volume create v --size 1Mi --block");
        node.assert_refuses("volume undelete v", "now belongs to");
        node.assert_refuses("volume delete v --purge", "several volumes");
        node.run("volume delete v");
        assert_eq!(node.json("volume undelete v")["id"], id);
        node.run("volume mount v m --read-only");
        assert_eq!(checksum(&node.path("m/data")), sum);
        node.run("volume unmount v");

        let expire = |name: &str| {
            let id = node.json(&format!("volume delete {name} --quarantine"))["id"].clone();
            sh(
                "sed -i 's/\"until\": \"..../\"until\": \"2000/' \"$1\"",
                &[&node.record(id.as_str().unwrap())],
            );
        };
        expire("v");
        node.run("volume create w --size 24Mi");
        expire("w");
        drop(node.agent());
        node.assert_nothing_is_left(&id);
        node.unmount_pool_disk();
    });
}

#[test]
fn commands_are_safe_beside_each_other_and_the_agent() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "256M");
        let at_once = |words: &(dyn Fn(usize) -> String + Sync)| {
            std::thread::scope(|scope| {
                let runs: Vec<_> =
                    (0..8).map(|n| scope.spawn(move || node.try_run(&words(n)))).collect();
                runs.into_iter().map(|run| run.join().unwrap()).collect::<Vec<_>>()
            })
        };
        let same = at_once(&|_| "volume create v --size 16Mi --mount m".to_owned());
        let made = same.into_iter().filter(|said| said.as_ref().unwrap().starts_with("Created"));
        assert_eq!((made.count(), node.mounts().len()), (1, 1));

        let agent = node.agent();
        let fitting = node.json("pool list")[0]["availableBytes"].as_i64().unwrap() / (50 * MIB);
        let thinness = |n: usize| ["thin", "thick"][n % 2];
        let many =
            at_once(&|n| format!("volume create v{n} --size 50Mi -p provisioning={}", thinness(n)));
        assert_eq!(many.iter().flatten().count() as i64, fitting, "{many:?}");
        assert_eq!(
            agent.list_volumes(Default::default()).unwrap().entries.len() as i64,
            fitting + 1
        );

        let sum = write_data(&node.path("m/data"), 1);
        let claim = agent.claim_existing("v");
        claim.assert_holds(&sum);
        assert_eq!(checksum(&node.path("m/data")), sum);
        claim.start();
        node.run("volume unmount v");
        node.assert_refuses("volume unmount v", "name the path");
        assert_eq!(checksum(&claim.data()), sum);
        claim.stop();
        node.unmount_pool_disk();
    });
}

#[test]
fn a_mistake_is_named_and_leaves_nothing() {
    isolated(|node| {
        sh("mkdir \"$1\"; touch \"$1/file\"", &[&node.path("full")]);
        for (words, message) in [
            ("volume create v --size 10m", "did you mean \"10Mi\""),
            ("volume create v --size 0", "above zero"),
            ("volume create v --size 8Mi --fs-type btrfs", "ext4, xfs"),
            ("volume create v --size 8Mi --mount full", "would hide files"),
            ("volume create v --size 8Mi --mount m --options nonsense", "nonsense"),
            ("volume create v --size 8Mi --read-only", "without --mount"),
            ("volume show v", "there is no volume"),
            ("volume list --config missing.toml", "does not exist"),
            ("volume list --config /dev/zero", "larger than the limit"),
            ("volume list --pool a=file:x --pool A=file:y", "given twice"),
        ] {
            node.assert_refuses(words, message);
        }
        assert!(
            node.volume_files().is_empty() && node.mounts().is_empty() && !node.path("m").exists()
        );
    });
}

#[test]
fn a_name_is_only_ever_text() {
    isolated(|node| {
        let name = "../../$(reboot)\r\n\u{202e}'-x";
        for verb in ["create", "show"] {
            let size = if verb == "create" { " --size 1Mi --block" } else { "" };
            let said = node.run(&format!("volume {verb} {name}{size}")) + &node.run("volume list");
            assert!(!said.contains(['\r', '\u{202e}']), "{said}");
        }
        assert_eq!(node.json("volume list")[0]["name"], name);
        assert!(node.volume_files().iter().all(|file| !file.contains("reboot")));
        node.assert_refuses("volume create a\u{1b}[2J --size 1Mi", "a\\u{1b}[2J");
    });
}

#[test]
fn without_root_it_says_so_but_still_gives_completions() {
    isolated(|node| {
        // The checkout may be closed to other users.
        fs::copy(env!("CARGO_BIN_EXE_holdfast"), node.path("holdfast")).unwrap();
        let as_nobody = |words: &str| {
            let script = format!("chmod 755 \"$1\"; setpriv --reuid 65534 \"$1/holdfast\" {words}");
            try_sh(&script, &[&node.path("")])
        };
        assert!(as_nobody("volume create v --size 1Gi").unwrap_err().contains("needs root"));
        for shell in ["bash", "zsh", "fish"] {
            assert!(as_nobody(&format!("completions {shell}")).unwrap().contains("undelete"));
        }
    });
}
