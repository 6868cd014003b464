//! Power cuts, failing reads and a full thin pool, on LVM.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Command;

use crate::support::sandbox::{cut_power, on_disks};
use crate::support::*;

/// The steps of a command, which is carried out.
fn steps_of(node: &Node, words: &str) -> Vec<String> {
    node.arm("fail", 0);
    node.run(words);
    node.disarm();
    node.steps()
}

/// Cuts the power as soon as the command has taken the first step of this name. `rehearsal` is a
/// command that takes the same steps.
fn cut_power_after(node: &Node, step: &str, rehearsal: &str, words: &str) -> ! {
    let next = steps_of(node, rehearsal).iter().position(|name| name == step).unwrap() + 2;
    node.arm("pause", next);
    let _paused = Background(node.command(&[]).args(words.split(' ')).spawn().unwrap());
    wait_until("the command has got there", || node.steps().len() >= next);
    assert_eq!(node.steps()[next - 2], step);
    cut_power()
}

#[test]
fn promise_4_create_expand_and_delete_converge_after_a_power_cut() {
    on_disks(&["1G", "1G"], &[&[0, 1][..]; 4], |node, boot| {
        node.use_lvm("disks.path = '/dev/vd*'");
        // Its first sweep is all the recovery that there is.
        drop(node.agent());
        let lvs_of = |names: &[&str]| {
            let mut all: Vec<_> =
                names.iter().map(|name| format!("hf-{}", node.id_of(name))).collect();
            all.sort();
            all
        };
        match boot {
            1 => {
                node.run("volume create kept --size 16Mi --mount kept");
                fs::write("sum", write_data(&node.path("kept/data"), 1)).unwrap();
                cut_power_after(
                    node,
                    "run",
                    "volume create twin --size 16Mi",
                    "volume create cut --size 16Mi",
                );
            }
            2 => {
                assert_eq!(node.logical_volumes(), lvs_of(&["kept", "twin"]));
                node.run("volume create cut --size 16Mi");
                node.run("volume mount kept kept");
                node.run("volume mount twin twin");
                cut_power_after(
                    node,
                    "run",
                    "volume expand twin --size 64Mi",
                    "volume expand kept --size 64Mi",
                );
            }
            3 => {
                assert_eq!(node.json("volume show kept")["sizeBytes"], 64 * MIB);
                node.run("volume mount cut cut");
                node.run("volume unmount cut");
                cut_power_after(node, "run", "volume delete cut", "volume delete twin");
            }
            _ => {
                node.run("pool wipe");
                assert_eq!(node.logical_volumes(), lvs_of(&["kept"]));
                node.run("volume mount kept kept");
                assert_eq!(checksum(&node.path("kept/data")), fs::read_to_string("sum").unwrap());
                assert!(
                    sh("stat -fc %b \"$1\"", &[&node.path("kept")]).parse::<i64>().unwrap() * 4096
                        > 48 * MIB
                );
            }
        }
    });
}

#[test]
fn promise_4_a_kill_before_or_after_any_program_leaves_nothing() {
    on_disks(&["1G"], &[&[0]], |node, _| {
        node.use_lvm("disks.path = '/dev/vd*'");
        node.run("volume create first --size 16Mi -p provisioning=thin");
        for provisioning in ["thick", "thin"] {
            let create =
                format!("volume create v --size 16Mi --mount v -p provisioning={provisioning}");
            let life = [
                create.as_str(),
                "volume expand v --size 32Mi",
                "volume unmount v",
                "volume delete v",
            ];
            let programs = life.map(|words| {
                let steps = steps_of(node, words).into_iter().enumerate();
                steps
                    .filter(|(_, name)| name == "run")
                    .flat_map(|(index, _)| [index + 1, index + 2])
                    .collect::<Vec<_>>()
            });
            for round in 0..programs.iter().map(Vec::len).max().unwrap() {
                for (words, steps) in life.iter().zip(&programs) {
                    if let Some(step) = steps.get(round) {
                        node.arm("kill", *step);
                        node.try_run(words).unwrap_err();
                        node.disarm();
                    }
                    node.run(words);
                    if words.contains("expand") {
                        assert_eq!(node.json("volume show v")["sizeBytes"], 32 * MIB);
                    }
                }
            }
        }
        let id = node.id_of("first");
        node.run("volume delete first");
        node.assert_nothing_is_left(&id);
    });
}

#[test]
fn promise_6_no_volume_shows_an_earlier_ones_bytes_even_after_a_power_cut_in_the_wipe() {
    const SIZE: i64 = 300 * MIB;
    on_disks(&["512M", "512M"], &[&[0, 1], &[0, 1]], |node, boot| {
        node.use_lvm("disks.path = '/dev/vd*'");
        let available = || node.json("pool list")[0]["availableBytes"].as_i64().unwrap();
        if boot == 1 {
            node.run(&format!("volume create secret --size {SIZE} --block --mount raw"));
            node.run(&format!("volume create rest --size {} --block", available()));
            let mut device = File::options().write(true).open(node.path("raw")).unwrap();
            let marker = b"a secret".repeat(1 << 17);
            (0..SIZE / MIB).for_each(|_| device.write_all(&marker).unwrap());
            device.sync_all().unwrap();
            drop(device);
            node.run("volume unmount secret");
            node.run("volume delete secret");
            let wiping = node.command(&[]).args(["pool", "wipe"]).spawn();
            let _wiping = Background(wiping.unwrap());
            let pending = node.path("state/groups/pool/records/pending");
            wait_until("a part is zeroed", || {
                fs::read_dir(&pending)
                    .unwrap()
                    .any(|note| note.unwrap().path().extension().unwrap() == "json")
            });
            cut_power();
        }
        assert_eq!(available(), 0);
        assert!(node.json("pool list")[0]["wipingBytes"].as_i64().unwrap() >= SIZE);
        let _agent = node.agent();
        wait_until("the agent has wiped it", || node.logical_volumes().len() == 1);
        node.run(&format!("volume create new --size {} --block --mount raw", available()));
        let (mut device, mut part, zeros) =
            (File::open(node.path("raw")).unwrap(), vec![1; 1 << 20], vec![0; 1 << 20]);
        for number in 0..SIZE / MIB {
            device.read_exact(&mut part).unwrap();
            assert!(part == zeros, "mebibyte {number} is not zeros");
        }
    });
}

#[test]
fn promise_1_nothing_is_formatted_while_reads_fail() {
    on_disks(&["1G", "900M"], &[&[0, 1]], |node, _| {
        let table = |lines: &str| {
            sh(&format!("printf '{lines}' | dmsetup reload flaky; dmsetup resume flaky"), &[])
        };
        let sound = "0 1843200 linear /dev/vdb 0";
        sh(
            &format!(
                "dmsetup create flaky --table '{sound}'; vgcreate -q pool /dev/vda /dev/mapper/flaky"
            ),
            &[],
        );
        node.use_lvm("");
        let agent = node.agent();
        // It goes where most room is, which the records leave on the second disk.
        let claim = agent.claim("v", Kind::Ext4, "stripes=1");
        let sum = claim.fill();
        claim.stop();
        let before = sh("head -c 32M /dev/vdb | tail -c 31M | cksum", &[]);
        let all_but_lvms_metadata =
            "0 2048 linear /dev/vdb 0\\n2048 1841152 flakey /dev/vdb 2048 0 600";
        for failing in [all_but_lvms_metadata, "0 1843200 flakey /dev/vdb 0 0 600"] {
            table(failing);
            claim.stage().unwrap_err();
            assert!(node.mounts().is_empty() && node.is_inactive(&claim.id));
        }
        table(sound);
        agent.restart();
        assert_eq!(sh("head -c 32M /dev/vdb | tail -c 31M | cksum", &[]), before);
        claim.assert_holds(&sum);
        claim.finish();
    });
}

#[test]
fn a_full_thin_pool_is_reported_and_recovers() {
    on_disks(&["640M"], &[&[0]], |node, _| {
        node.use_lvm("overcommit = 4\ndisks.path = '/dev/vd*'");
        let agent = node.agent();
        node.run("volume create filler --size 280Mi --block");
        let of_size = |name, bytes| CreateVolumeRequest {
            capacity_range: range(bytes),
            ..request(name, Kind::Block, "provisioning=thin")
        };
        let claim = agent.try_claim(of_size("v", 160 * MIB), Kind::Block).unwrap();
        assert_refused(
            claim.modify("provisioning=thick"),
            Code::InvalidArgument,
            "cannot become thick",
        );
        let sum = claim.fill();
        let write = format!(
            "if=/dev/zero of={} bs=1M seek=1 count=100 oflag=direct",
            claim.data().display()
        );
        let mut writer = Background(Command::new("dd").args(write.split(' ')).spawn().unwrap());
        // The writer may have to wait for an extension on the way.
        wait_until("it has all of the group but the room for a repair", || {
            sh("vgs --noheadings -o vg_free pool", &[])
                == sh("lvs --noheadings -o lv_metadata_size pool/holdfast-thin", &[])
        });
        wait_until("the thin pool is full", || {
            sh("dmsetup status --noflush pool-holdfast--thin-tpool", &[])
                .contains("out_of_data_space")
        });
        assert!(claim.stats().unwrap().volume_condition.unwrap().message.contains("running out"));
        assert!(
            node.json("pool list")[0]["problems"][0]
                .as_str()
                .unwrap()
                .contains("thin pool is nearly full")
        );
        assert_refused(
            agent.create_volume(of_size("w", MIB)),
            Code::ResourceExhausted,
            "has room for 0",
        );

        node.run("volume delete filler");
        assert!(writer.0.wait().unwrap().success());
        wait_until("it is well again", || node.json("pool list")[0]["healthy"] == true);
        assert_eq!(checksum(&claim.data()), sum);
        claim.finish();
    });
}
