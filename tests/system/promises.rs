//! The promises in the README. Those of promise 4 are in `faults`.

use std::fs;
use std::io::{Read, Write};

use crate::faults::step_named;
use crate::support::*;

#[test]
fn promise_1_never_format_data_whose_filesystem_cannot_be_found() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        claim.stop();
        let (image, saved) = (claim.image(), node.path("start"));
        let put = "dd if=\"$1\" of=\"$2\" bs=4k count=1 conv=notrunc,fsync";
        sh(put, &[&image, &saved]);
        sh(put, &["/dev/zero".as_ref(), &image]);
        let damaged = whole_checksum(&image);
        assert_refused(claim.stage(), Code::FailedPrecondition, "it was not formatted");
        assert_refused(claim.publish(), Code::FailedPrecondition, "it was not formatted");
        node.assert_refuses("volume mount v mnt", "it was not formatted");
        assert_eq!(whole_checksum(&image), damaged);

        sh(put, &[&saved, &image]);
        claim.assert_holds(&sum);
        claim.finish();
    });
}

#[test]
fn promise_1_never_format_data_behind_a_record_from_an_old_backup() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let record = node.record(&claim.id);
        let blank = fs::read_to_string(&record).unwrap();
        let sum = claim.fill();
        claim.stop();
        let current = fs::read(&record).unwrap();

        fs::write(&record, &blank).unwrap();
        assert_refused(claim.stage(), Code::FailedPrecondition, "holds data");
        fs::write(&record, blank.replace("\"ready\"", "\"creating\"")).unwrap();
        agent.restart();
        fs::write(&record, current).unwrap();
        claim.assert_holds(&sum);
        claim.finish();
    });
}

#[test]
fn promise_1_never_format_data_in_a_raw_volume() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Block, "");
        let sum = claim.fill();
        claim.stop();
        assert!(fs::read_to_string(node.record(&claim.id)).unwrap().contains("\"raw\""));
        let as_filesystem =
            Claim { kind: Kind::Ext4, ..claim.clone() }.with(Mode::SingleNodeWriter, &[]);
        assert_refused(as_filesystem.stage(), Code::FailedPrecondition, "is a block device");
        claim.assert_holds(&sum);
        claim.finish();
    });
}

#[test]
fn promise_2_never_fake_a_volume_whose_storage_is_missing() {
    isolated(|node| {
        let agent = node.agent();
        for kind in Kind::ALL {
            let claim = agent.claim("v", kind, "");
            let sum = claim.fill();
            claim.stop();
            let (image, away) = (claim.image(), node.path("away"));
            fs::rename(&image, &away).unwrap();
            agent.restart();
            assert_refused(claim.stage(), Code::NotFound, "storage is missing");
            assert_refused(claim.publish(), Code::NotFound, "storage is missing");
            assert_refused(claim.expand(400 * MIB), Code::NotFound, "storage is missing");
            let again = agent.create_volume(request("v", kind, ""));
            assert_refused(again, Code::FailedPrecondition, "storage is missing");
            assert!(claim.get().unwrap().status.unwrap().volume_condition.unwrap().abnormal);
            assert!(!image.exists() && !claim.target.exists() && node.mounts().is_empty());

            fs::write(&image, "").unwrap();
            assert_refused(claim.stage(), Code::FailedPrecondition, "has 0 bytes");
            fs::rename(&away, &image).unwrap();
            claim.assert_holds(&sum);
            claim.finish();
        }
    });
}

#[test]
fn promise_2_never_fake_a_volume_by_publishing_what_is_not_its_stage() {
    isolated(|node| {
        let agent = node.agent();
        let (claim, other) = (agent.claim("v", Kind::Ext4, ""), agent.claim("w", Kind::Ext4, ""));
        let sum = claim.fill();
        claim.stop();

        // As after a reboot, when kubelet publishes without staging.
        claim.publish().unwrap();
        assert_eq!(checksum(&claim.data()), sum);
        claim.unpublish().unwrap();

        other.stage().unwrap();
        let wrong = Claim { staging: other.staging.clone(), ..claim.clone() };
        assert_refused(wrong.publish(), Code::FailedPrecondition, "does not hold this volume");
        sh("mkdir \"$1/part\"; mount --bind \"$1/part\" \"$1\"", &[&claim.staging]);
        assert_refused(claim.publish(), Code::FailedPrecondition, "does not hold this volume");
        assert!(!claim.target.exists());
        other.unstage().and_then(|()| other.delete()).unwrap();
        claim.finish();
    });
}

#[test]
fn promise_3_never_destroy_on_a_guess_what_is_in_use() {
    isolated(|node| {
        let agent = node.agent();
        for kind in Kind::ALL {
            let claim = agent.claim("v", kind, "");
            claim.stage().unwrap();
            assert_refused(claim.delete(), Code::FailedPrecondition, "in use");
            let sum = claim.fill();
            assert_refused(claim.delete(), Code::FailedPrecondition, "in use");
            assert_refused(claim.unstage(), Code::FailedPrecondition, "still published");
            let (image, aside) = (claim.image(), node.path("aside"));
            fs::rename(&image, &aside).unwrap();
            assert_refused(claim.delete(), Code::FailedPrecondition, "in use");
            assert_eq!(checksum(&claim.data()), sum);
            claim.stop();
            fs::rename(&aside, &image).unwrap();
            assert!(node.is_inactive(&claim.id));

            let by_hand = sh("losetup --find --show \"$1\"", &[&claim.image()]);
            assert_refused(claim.delete(), Code::FailedPrecondition, &by_hand);
            assert_refused(claim.stage(), Code::FailedPrecondition, &by_hand);
            sh("losetup --detach \"$1\"", &[by_hand.as_ref()]);
            claim.assert_holds(&sum);
            claim.finish();
        }
    });
}

#[test]
fn promise_3_never_destroy_on_a_guess_what_another_namespace_has_mounted() {
    isolated(|node| {
        for flags in ["", " --block"] {
            node.run(&format!("volume create v --size 16Mi{flags}"));
            let mount = "HOLDFAST_CONFIG=\"$2\" \"$1\" volume mount v \"$3\" >/dev/null";
            let paths =
                [env!("CARGO_BIN_EXE_holdfast").into(), node.path("config.toml"), node.path("m")];
            let holder =
                Background::after(&["unshare", "--mount"], mount, &paths.each_ref().map(|p| &**p));
            let (id, named) = (node.id_of("v"), format!("namespace of process {}", holder.0.id()));
            drop(node.agent());
            node.assert_refuses("volume delete v", &named);
            node.assert_refuses("volume unmount v", &named);
            assert_eq!(node.loop_devices(&id).len(), 1);
            drop(holder);
            node.run("volume unmount v");
            node.run("volume delete v");
            node.assert_nothing_is_left(&id);
        }
    });
}

#[test]
fn promise_3_never_destroy_on_a_guess_what_cannot_be_identified() {
    isolated(|node| {
        let agent = node.agent();
        let (claim, neighbour) =
            (agent.claim("v", Kind::Ext4, ""), agent.claim("w", Kind::Ext4, ""));
        let sum = claim.fill();
        claim.stop();
        let record = node.record(&claim.id);
        let good = fs::read_to_string(&record).unwrap();
        let strangers =
            ["notes.txt", "thick/mine.img", "records/x.partial"].map(|n| node.pool().join(n));
        strangers.iter().for_each(|file| fs::write(file, "mine").unwrap());

        let newer = good.replace("\"format\": 1", "\"format\": 99");
        for (text, words) in
            [(Some(&good[..99]), "damaged"), (Some(&newer), "upgrade"), (None, "no record")]
        {
            text.map_or_else(|| fs::remove_file(&record), |text| fs::write(&record, text)).unwrap();
            agent.restart();
            assert_refused(claim.delete(), Code::FailedPrecondition, words);
            assert!(claim.stage().unwrap_err().message().contains(words));
            assert_eq!(agent.list_volumes(Default::default()).unwrap().entries.len(), 2);
            assert!(node.run("volume list").contains("damaged"));
            neighbour.stage().and_then(|()| neighbour.unstage()).unwrap();
        }
        fs::create_dir_all(record.parent().unwrap()).unwrap();
        fs::write(&record, good).unwrap();
        claim.assert_holds(&sum);
        strangers.iter().for_each(|file| fs::remove_file(file).unwrap());
        neighbour.delete().unwrap();
        claim.finish();
    });
}

#[test]
fn promise_3_never_destroy_on_a_guess_a_new_volume_with_an_old_name() {
    isolated(|node| {
        let agent = node.agent();
        let old = agent.claim("v", Kind::Block, "");
        old.delete().unwrap();
        let new = agent.claim("v", Kind::Block, "");
        let sum = new.fill();
        Claim { id: old.id.clone(), ..new.clone() }.stop();
        assert_eq!(checksum(&new.data()), sum);
        new.stop();
        old.delete().unwrap();
        new.assert_holds(&sum);

        let step = step_named(node, "read", || new.get().map(drop).unwrap());
        node.arm("fail", step);
        assert_refused(new.delete(), Code::FailedPrecondition, "Input/output error");
        node.disarm();
        new.assert_holds(&sum);
        new.finish();
    });
}

#[test]
fn promise_6_no_leftovers() {
    isolated(|node| {
        // So small that each volume must lie on the blocks of the one before.
        node.give_pool_a_disk("ext4", "80M");
        let agent = node.agent();
        for parameters in ["", "provisioning=thin", ""] {
            let claim = agent.claim("v", Kind::Block, parameters);
            claim.start();
            claim.expand(44 * MIB).unwrap();
            let mut bytes = Vec::new();
            fs::File::open(&claim.target).unwrap().read_to_end(&mut bytes).unwrap();
            assert!(bytes == vec![0; 44 << 20], "a new volume is not all zeros");
            let mut device = fs::File::options().write(true).open(&claim.target).unwrap();
            device.write_all(&vec![0xa5; 44 << 20]).and_then(|()| device.sync_all()).unwrap();
            drop(device);
            claim.finish();
        }
        node.unmount_pool_disk();
    });
}

#[test]
fn promise_7_never_fail_silently_on_a_parameter() {
    isolated(|node| {
        let agent = node.agent();
        for (kind, parameters, words) in [
            (Kind::Ext4, "readIop=5", "did you mean \"readIops\""),
            (Kind::Ext4, "stripes=2", "only for LVM"),
            (Kind::Ext4, "pool=defualt", "did you mean \"default\""),
            (Kind::Ext4, "writeIops=100", "set --io-cgroup"),
            (Kind::Ext4, "fenceAfter=5m", "shorter than lostAfter"),
            (Kind::Block, "uid=5", "a block volume has none"),
        ] {
            let outcome = agent.create_volume(request("v", kind, parameters));
            assert_refused(outcome, Code::InvalidArgument, words);
        }
        node.configure("ioCgroup = 'kubelet'", "");
        node.assert_refuses("volume create v --size 1Mi -p writeIops=9", "not in a cgroup v2");
        assert!(node.volume_files().is_empty());
    });
}

#[test]
fn promise_7_never_fail_silently_on_a_mount_option() {
    isolated(|node| {
        let agent = node.agent();
        for (kind, own) in [(Kind::Ext4, "commit=17"), (Kind::Xfs, "logbufs=4")] {
            let plain = agent.claim("v", kind, "");
            let with = |options: &[&str]| plain.with(Mode::SingleNodeMultiWriter, options);
            for option in ["nonsense", "discard", "bind", "norecovery"] {
                assert_refused(with(&[option]).stage(), Code::InvalidArgument, option);
                assert!(node.mounts().is_empty() && node.is_inactive(&plain.id));
            }
            let wanted = ["noatime", "nodev", "nosuid", "noexec", "sync", "lazytime", own];
            let claim = with(&wanted);
            claim.start();
            for path in [&claim.staging, &claim.target] {
                let shown = mount_options(path);
                assert!(
                    wanted.iter().all(|option| shown.contains(&option.to_string())),
                    "{shown:?}"
                );
            }
            assert_refused(plain.stage(), Code::AlreadyExists, "other options");
            let late = with(&["dirsync"]).sibling("late", false);
            assert_refused(late.publish(), Code::FailedPrecondition, "already mounted without");
            node.assert_refuses("volume mount v mnt --options dirsync", "already mounted without");
            claim.finish();
        }
    });
}

#[test]
fn promise_7_never_fail_silently_on_propagation_and_still_tear_down() {
    isolated(|node| {
        let agent = node.agent();
        let own_group = "mount --make-rshared /; exec \"$0\" \"$@\"";
        for (launcher, words) in [
            (&["unshare", "-m", "--propagation", "private"][..], "private propagation"),
            (&["unshare", "-m", "--propagation", "slave"], "slave propagation"),
            (&["unshare", "-m", "sh", "-c", own_group], "not with the caller's"),
        ] {
            for kind in [Kind::Ext4, Kind::Block] {
                agent.restart_with(&["unshare", "-m", "--propagation", "unchanged"]);
                agent.probe(ProbeRequest {}).unwrap();
                let (running, new) = (agent.claim("v", kind, ""), agent.claim("w", kind, ""));
                running.start();

                agent.restart_with(launcher);
                assert_refused(
                    agent.probe(ProbeRequest {}),
                    Code::FailedPrecondition,
                    "Bidirectional",
                );
                assert_refused(new.stage(), Code::FailedPrecondition, words);
                let second = running.sibling("second", false);
                assert_refused(second.publish(), Code::FailedPrecondition, "Bidirectional");
                new.delete().unwrap();
                running.finish();
            }
        }
    });
}

#[test]
fn promise_8_workloads_outlive_holdfast() {
    isolated(|node| {
        let agent = node.agent();
        let claims = Kind::ALL.map(|kind| agent.claim(&format!("{kind:?}"), kind, ""));
        claims.iter().for_each(Claim::start);
        let mounts = node.mounts();
        let hide = format!("mount -t tmpfs none {:?}; exec \"$0\" \"$@\"", node.path("kubelet"));
        let unmounted = format!("umount -l {:?}; exec \"$0\" \"$@\"", node.path(""));
        let blind =
            |script| ["unshare", "-m", "-pf", "--kill-child", "--mount-proc", "sh", "-c", script];
        let disturbances: [&dyn Fn(); 6] = [
            &|| agent.kill(),
            &|| agent.restart(),
            &|| assert!(agent.terminate().success()),
            // Agents that can see neither the workloads' mounts nor their processes.
            &|| agent.restart_with(&blind(&hide)),
            &|| {
                agent.restart_with(&blind(&unmounted));
                claims.iter().for_each(|claim| drop(claim.delete().unwrap_err()));
            },
            &|| agent.restart_with(&[]),
        ];
        for (seed, disturb) in (0..).zip(disturbances) {
            let sums = claims.each_ref().map(|claim| write_data(&claim.data(), seed));
            disturb();
            assert_eq!(node.mounts(), mounts);
            assert_eq!(claims.each_ref().map(|claim| checksum(&claim.data())), sums, "{seed}");
        }
        for claim in &claims[1..] {
            claim.stop();
            claim.delete().unwrap();
        }
        claims[0].finish();
    });
}
