//! Mistakes, damage, and kills.

use std::process::Stdio;

use holdfast_test_support::{chance, size};

use super::store::{PASSWORD, SECRET_KEY, Store};
use super::{names, raw_volume, remove, restored_sum, sum, write};
use crate::support::*;

fn start(node: &Node, words: &str) -> Background {
    Background(node.command(&[]).args(words.split(' ')).stdout(Stdio::null()).spawn().unwrap())
}

#[test]
fn a_wrong_password_key_or_bucket_gives_a_clear_error_without_the_secrets() {
    isolated(|node| {
        raw_volume(node, 1);
        node.assert_refuses("backup create v b", "set RESTIC_REPOSITORY");
        let store = Store::on_s3(node);
        node.assert_refuses("backup list", "make the first backup");
        node.run("backup create v nightly");
        node.assert_refuses("volume create w --from-backup nighty", "nightly");
        node.assert_refuses("backup list --repository defalt", "default");
        let location = "s3:http://127.0.0.1:9000/bucket/prefix";
        for (variable, wrong, right, words) in [
            ("RESTIC_PASSWORD", "wrong-password", PASSWORD, "check RESTIC_PASSWORD"),
            ("AWS_SECRET_ACCESS_KEY", "wrong-key", SECRET_KEY, "the keys are right"),
            ("RESTIC_REPOSITORY", "s3:http://127.0.0.1:9000/nowhere", location, "has the bucket"),
        ] {
            store.set(variable, wrong);
            let error = node.try_run("backup create v b --log-level debug").unwrap_err();
            assert!(error.contains(words), "{error}");
            assert!(
                ![PASSWORD, SECRET_KEY, "wrong-"].iter().any(|it| error.contains(it)),
                "{error}"
            );
            store.set(variable, right);
        }
        assert_eq!(names(node), ["nightly"]);
        remove(node, "v");
    });
}

#[test]
fn a_damaged_or_missing_pack_never_gives_a_volume_and_a_full_store_no_backup() {
    isolated(|node| {
        sh("mkdir \"$1\"; mount -t tmpfs -o size=20M none \"$1\"", &[&node.path("repository")]);
        let store = Store::in_directory(node);
        raw_volume(node, 12);
        node.run("backup create v b");
        write(&node.path("v"), 12, 20);
        node.assert_refuses("backup create v large", "has room");
        assert_eq!(names(node), ["b"]);
        node.run("backup prune");
        node.run("backup check");
        remove(node, "v");

        let pack =
            store.packs().into_iter().max_by_key(|pack| pack.metadata().unwrap().len()).unwrap();
        for damage in ["printf damage | dd of=\"$1\" bs=1 seek=99999 conv=notrunc", "rm \"$1\""] {
            sh(damage, &[&pack]);
            node.assert_refuses("volume create w --from-backup b", "damaged");
            node.assert_refuses("backup check", "damaged");
            assert_eq!(node.volume_files(), [] as [String; 0]);
        }
    });
}

#[test]
fn a_killed_backup_is_not_listed_and_repeats_no_upload() {
    isolated(|node| {
        let store = Store::in_directory(node);
        let expected = raw_volume(node, 60);
        store.configure("bandwidth = '8M'");
        let killed = start(node, "backup create v b");
        wait_until("a part is uploaded", || store.stored_mebibytes() >= 16);
        drop(killed);
        store.configure("");
        assert_eq!(names(node), [] as [String; 0]);
        node.run("backup create v b");
        assert_eq!((store.stored_mebibytes(), restored_sum(node, "b")), (60, expected));
        store.with_restic("restic check --read-data");
        remove(node, "v");
    });
}

#[test]
fn a_killed_restore_is_never_mounted_and_goes_on_where_it_was() {
    isolated(|node| {
        let store = Store::in_directory(node);
        node.run("volume create v --size 160Mi --block -p provisioning=thin --mount v");
        write(&node.path("v"), 0, 8);
        node.run("backup create v start");
        let packs_of_the_start = store.packs();
        write(&node.path("v"), 20, 100);
        let expected = sum(&node.path("v"));
        node.run("backup create v b");
        remove(node, "v");
        store.configure("bandwidth = '30M'");
        let killed = start(node, "volume create restored --from-backup b");
        let has_checkpoint = "grep -rqE --include='*.json' 'copiedBytes.: [0-9]{8}' \"$1\"";
        wait_until("a part is restored", || {
            try_sh(has_checkpoint, &[&node.path("pool/records")]).is_ok()
        });
        drop(killed);
        store.configure("");
        node.assert_refuses("volume mount restored early", "copied");

        // This pack has only what is restored already.
        let largest = packs_of_the_start.iter().max_by_key(|pack| pack.metadata().unwrap().len());
        std::fs::remove_file(largest.unwrap()).unwrap();
        assert_eq!(restored_sum(node, "b"), expected);
        node.assert_refuses("volume create again --from-backup b", "damaged");
    });
}

#[test]
fn an_unmounted_volume_can_be_copied_and_mounted_while_it_is_backed_up() {
    isolated(|node| {
        let store = Store::in_directory(node);
        let before = raw_volume(node, 60);
        node.run("volume unmount v");
        store.configure("bandwidth = '8M'");
        let mut backup = start(node, "backup create v b");
        wait_until("a part is uploaded", || store.stored_mebibytes() > 0);
        node.run("snapshot create v s");
        node.run("volume mount v v");
        write(&node.path("v"), 0, 1);
        assert!(backup.0.try_wait().unwrap().is_none() && backup.0.wait().unwrap().success());
        store.configure("");
        assert!([before, sum(&node.path("v"))].contains(&restored_sum(node, "b")));
        node.run("snapshot delete s");
        remove(node, "v");
    });
}

#[test]
fn restic_finds_the_repository_whole_after_backups_kills_and_prunes_that_overlap() {
    isolated(|node| {
        let (store, mut rng) = (Store::on_s3(node), chance(8));
        let mut expected = vec![("b0".to_owned(), raw_volume(node, 20))];
        node.run("backup create v b0");
        for round in 1..=size(3, 40) {
            write(&node.path("v"), rng.u64(..40), 20);
            let name = format!("b{round}");
            let create = format!("backup create v {name}");
            let doomed = [start(node, "backup prune"), start(node, &create)];
            std::thread::sleep(std::time::Duration::from_millis(rng.u64(..2500)));
            drop(doomed);
            let oldest = (expected.len() > 2).then(|| expected.remove(0).0);
            let mut other = start(
                node,
                &oldest.map_or("backup prune".into(), |it| format!("backup delete {it}")),
            );
            node.run(&create);
            assert!(other.0.wait().unwrap().success());
            expected.push((name, sum(&node.path("v"))));
        }
        store.with_restic("restic check --read-data");
        expected.iter().for_each(|(name, sum)| assert_eq!(restored_sum(node, name), *sum));
        remove(node, "v");
    });
}
