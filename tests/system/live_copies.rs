//! Copies of volumes in use, when tracking lies or is missing, and when the volume changes under
//! the copy. The randomised test is in `soak/live_copies.rs`.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use holdfast_engine::Frame;
use holdfast_host::tracking::faults::blind;
use holdfast_model::VolumeId;

use crate::backends::on_lvm;
use crate::support::*;

/// Without the kernel's types no process in this mount namespace can track changes.
pub fn hide_btf() {
    sh("mount -t tmpfs none /sys/kernel/btf", &[]);
}

/// The volume `v` is mounted, and has 40 MiB of data.
struct Source<'a> {
    node: &'a Node,
    is_raw: bool,
    /// A snapshot has copied the start of the data at this step, and not yet the end.
    midway: usize,
}

impl<'a> Source<'a> {
    fn new(node: &'a Node, is_raw: bool) -> Self {
        let flags = if is_raw { " --block" } else { "" };
        node.run(&format!("volume create v --size 64Mi --mount v{flags}"));
        let mut source = Self { node, is_raw, midway: 0 };
        sh("dd if=/dev/urandom of=\"$1\" bs=1M count=40 conv=fsync", &[&source.data("v")]);
        node.arm("fail", 0);
        node.run("snapshot create v s");
        node.disarm();
        let steps = node.steps();
        let copying = steps.iter().enumerate().skip_while(|(_, step)| *step != "look for data in");
        source.midway = copying.filter(|(_, step)| *step == "write").nth(15).unwrap().0;
        node.run("snapshot delete s");
        source
    }

    fn data(&self, volume: &str) -> PathBuf {
        self.node.path(&if self.is_raw { volume.to_owned() } else { format!("{volume}/data") })
    }

    /// A copy that noticed neither of these writes would have the second without the first.
    fn overwrite_both_ends(path: &Path) {
        let write = "dd if=/dev/urandom of=\"$1\" bs=4k count=1 oflag=direct conv=notrunc,fsync";
        sh(&format!("{write}; {write} seek=10239"), &[path]);
    }

    /// Takes the snapshot `s`, runs `meanwhile` with the id of its process, and gives its log.
    fn snapshot(&self, meanwhile: impl FnOnce(u32)) -> Result<String, String> {
        let node = self.node;
        node.arm("pause", self.midway);
        let mut command = node.command(&[]);
        command.args(["snapshot", "create", "v", "s"]).stdout(Stdio::null()).stderr(Stdio::piped());
        let child = command.spawn().unwrap();
        wait_until("the copy is midway", || node.steps().len() >= self.midway);
        meanwhile(child.id());
        node.disarm();
        let output = child.wait_with_output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        if output.status.success() { Ok(log) } else { Err(log) }
    }

    #[track_caller]
    fn assert_exact(&self, log: Result<String, String>, doubt: Option<&str>) {
        let log = log.unwrap();
        assert!(doubt.map_or(!log.contains("hashes"), |doubt| log.contains(doubt)), "{log}");
        self.node.run("volume create r --from s --mount r");
        sh("cmp \"$1\" \"$2\"", &[&self.data("v"), &self.data("r")]);
        for words in ["volume unmount r", "volume delete r", "snapshot delete s"] {
            self.node.run(words);
        }
    }

    fn remove(self) {
        self.node.run("volume unmount v");
        self.node.run("volume delete v");
    }
}

#[test]
fn a_copy_is_exact_when_tracking_lies() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "1G");
        for is_raw in [true, false] {
            let source = Source::new(node, is_raw);
            let write = || Source::overwrite_both_ends(&source.data("v"));
            source.assert_exact(source.snapshot(|_| write()), None);
            // First a few writes go unseen, and then the program never sees the device again.
            for is_for_good in [false, true] {
                let log =
                    source.snapshot(|pid| assert_eq!(blind(pid, is_for_good, write).unwrap(), 1));
                source.assert_exact(log, Some("writes that tracking did not see"));
            }
            if is_raw {
                let file = node.image(&node.id_of("v"));
                let log = source.snapshot(|_| Source::overwrite_both_ends(&file));
                sh("blockdev --flushbufs \"$1\"", &[&source.data("v")]);
                source.assert_exact(log, Some("another program has written"));
            }
            source.remove();
        }
    });
}

#[test]
fn without_tracking_a_copy_compares_hashes_and_says_so() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "1G");
        let method = || node.json("volume show v")["changedBlocks"]["method"].take();
        let source = Source::new(node, false);
        let write = |_| Source::overwrite_both_ends(&source.data("v"));
        assert_eq!(method(), "tracking");
        node.run("doctor");

        let device = node.json("volume show v")["device"].as_str().unwrap().replace("/dev/", "");
        sh("echo 0 >\"/sys/block/$1/queue/iostats\"", &[device.as_ref()]);
        assert!(node.run("volume show v").contains("its queue/iostats is 0"));
        source.assert_exact(source.snapshot(write), None);
        source.remove();

        hide_btf();
        let source = Source::new(node, true);
        assert_eq!(method(), "hashes");
        let findings = node.command(&[]).arg("doctor").output().unwrap().stdout;
        assert!(String::from_utf8(findings).unwrap().contains("use a kernel with BTF"));
        let log = source.snapshot(|_| Source::overwrite_both_ends(&source.data("v")));
        source.assert_exact(log, None);
        source.remove();
    });
}

/// Writes to a raw volume without a pause, until it is dropped.
fn restless_writer(device: &Path) -> Background {
    let script = "exec fio --name=w --filename=\"$1\" --thread --rw=randwrite --direct=1 \
        --refill_buffers --size=8M --time_based --runtime=600 --output=/dev/null";
    let before = checksum(device);
    let writer = std::process::Command::new("sh").args(["-c", script, "sh"]).arg(device).spawn();
    let writer = Background(writer.unwrap());
    wait_until("it writes", || {
        sh("blockdev --flushbufs \"$1\"", &[device]).is_empty() && checksum(device) != before
    });
    writer
}

#[test]
fn promise_7_a_copy_that_cannot_keep_up_says_why_and_leaves_nothing() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "1G");
        node.run("volume create v --size 64Mi --block --mount v");
        hide_btf();
        let writer = restless_writer(&node.path("v"));
        node.assert_refuses(
            "snapshot create v s",
            "changes are not tracked: cannot read the kernel's",
        );
        node.assert_refuses("volume create c --from v", "or stop its workload first");
        drop(writer);
        let id = node.id_of("v");
        node.run("volume unmount v");
        node.run("volume delete v");
        node.assert_nothing_is_left(&id);
    });
}

#[test]
fn promise_4_a_fault_at_any_step_of_a_copy_in_use_leaves_nothing_and_nothing_frozen() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "1G");
        node.run("volume create v --size 16Mi -p provisioning=thin --mount v");
        let mut faults = 0;
        // The stride is odd, so that the short form has both faults in all parts of the copy.
        for step in (1..).step_by(holdfast_test_support::size(7, 1)) {
            for fault in ["fail", "kill"]
                .into_iter()
                .cycle()
                .skip(step % 2)
                .take(holdfast_test_support::size(1, 2))
            {
                let sum = write_data(&node.path("v/data"), step as u64);
                node.arm(fault, step);
                let outcome = node.try_run("snapshot create v s");
                node.disarm();
                wait_until("the volume is thawed", || !is_frozen(&node.path("v")));
                node.run("snapshot create v s");
                node.run("volume create r --from s --mount r");
                assert_eq!(checksum(&node.path("r/data")), sum, "{fault} {step}: {outcome:?}");
                for words in ["volume unmount r", "volume delete r", "snapshot delete s"] {
                    node.run(words);
                }
                faults += 1;
            }
            if node.steps().len() < step {
                break;
            }
        }
        println!("{faults} faults");
        assert!(faults > 10, "faults are not being injected");
        let id = node.id_of("v");
        node.run("volume unmount v");
        node.run("volume delete v");
        node.assert_nothing_is_left(&id);
    });
}

#[test]
fn a_node_that_knows_no_rounds_is_sent_none() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "1G");
        node.run("volume create v --size 16Mi --mount v");
        let source = holdfast_model::Source::Volume(VolumeId::parse(&node.id_of("v")).unwrap());
        let engine = crate::moves::in_files(node, "pool");
        let refusal = engine.export(source, false).err().unwrap();
        assert!(refusal.to_string().contains("has yet to be upgraded"), "{refusal}");
        node.run("volume unmount v");
        let frames: Vec<_> =
            engine.export(source, false).unwrap().stream.frames.map(Result::unwrap).collect();
        assert_eq!(frames.last(), Some(&Frame::Commit(16 << 20)));
        assert!(!frames.contains(&Frame::Round));
    });
}

#[test]
fn a_snapshot_takes_no_space_that_a_thin_volume_has_a_claim_on() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "512M");
        let source = Source::new(node, true);
        let log = source.snapshot(|_| {
            sh("dd if=/dev/urandom of=\"$1\" bs=1M count=64 oflag=direct", &[&source.data("v")]);
            let room = node.json("pool list")[0]["availableBytes"].as_i64().unwrap() / MIB - 4;
            node.run(&format!("volume create filler --size {room}Mi --block -p provisioning=thin"));
        });
        assert!(log.unwrap_err().contains("has room for"));
        assert_eq!(node.json("snapshot list"), serde_json::json!([]));
        source.remove();
    });
}

fn a_volume_can_be_unmounted_and_grown_under_a_copy(node: &Node) {
    let source = Source::new(node, false);
    let (id, data) = (node.id_of("v"), source.data("v"));
    let log = source.snapshot(|_| {
        Source::overwrite_both_ends(&data);
        node.run("volume unmount v");
    });
    assert!(node.is_inactive(&id));
    node.run("volume mount v v");
    source.assert_exact(log, None);

    let log = source.snapshot(|_| {
        node.run("volume unmount v");
        node.run("volume mount v v");
        Source::overwrite_both_ends(&data);
    });
    source.assert_exact(log.map(|_| String::new()), None);

    let log = source.snapshot(|_| {
        node.run("volume unmount v");
        node.run("volume expand v --size 96Mi");
    });
    assert!(log.unwrap_err().contains("the volume grew meanwhile"));
    assert_eq!(node.json("snapshot list"), serde_json::json!([]));
    node.run("volume delete v");
    node.assert_nothing_is_left(&id);
}

#[test]
fn a_copy_of_a_file_holds_up_no_unmount() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "1G");
        a_volume_can_be_unmounted_and_grown_under_a_copy(node);
    });
}

#[test]
fn a_copy_on_thick_lvm_holds_up_no_unmount_and_falls_back_on_a_temporary_snapshot() {
    on_lvm(|node| {
        a_volume_can_be_unmounted_and_grown_under_a_copy(node);

        node.run("volume create v --size 16Mi --block --mount v");
        let writer = restless_writer(&node.path("v"));
        let mut command = node.command(&[]);
        command.args(["snapshot", "create", "v", "s"]).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            let _it_may_have_ended = blind(child.id(), true, || ());
        }
        drop(writer);
        let output = child.wait_with_output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && log.contains("reading a temporary snapshot"), "{log}");
        node.run("pool wipe");
        assert_eq!(node.logical_volumes().len(), 2);
    });
}
