//! The BPF program and its audit, on the devices of real volumes.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use holdfast_host::tracking::{self, Audit, BLOCK_BYTES, Doubt, Reader, Watch};
use holdfast_host::{DeviceNumber, files};

use crate::support::*;

const GIB: u64 = 1 << 30;
const PATIENCE: Duration = Duration::from_secs(30);

struct Device {
    path: PathBuf,
    number: DeviceNumber,
}

impl Device {
    fn mount(node: &Node, name: &str) -> Self {
        node.run(&format!("volume mount {name} {name}"));
        let path = node.path(name);
        Self { number: files::block_device_at(&path).unwrap().unwrap(), path }
    }

    fn create(node: &Node, name: &str, size: &str) -> Self {
        node.run(&format!("volume create {name} --size {size} --block -p provisioning=thin"));
        Self::mount(node, name)
    }

    fn write(&self, Range { start, end }: Range<u64>) {
        let how = "oflag=direct,seek_bytes conv=notrunc";
        let script =
            format!("dd if=/dev/zero of=\"$1\" {how} seek={start} bs={} count=1", end - start);
        sh(&script, &[&self.path]);
    }

    fn discard(&self, Range { start, end }: Range<u64>) {
        sh(&format!("blkdiscard -f -o {start} -l {} \"$1\"", end - start), &[&self.path]);
    }
}

fn begun(watch: holdfast_host::Result<Watch>) -> Watch {
    let watch = watch.unwrap();
    assert_eq!(watch.audit(PATIENCE).unwrap(), Audit::Failed(Doubt::NoBaseline));
    assert!(watch.set_baseline(PATIENCE).unwrap());
    watch
}

/// Takes the changes as a reader does, and gives their ranges.
fn changes(watch: &mut Watch) -> Vec<(u64, u64)> {
    watch.take().unwrap();
    assert!(matches!(watch.audit(PATIENCE).unwrap(), Audit::Settled(_)));
    let ranges = watch.taken(0..u64::MAX).map(|range| (range.start, range.end)).collect();
    watch.clear_taken();
    ranges
}

fn blocks(ranges: impl IntoIterator<Item = (u64, u64)>, step: u64) -> BTreeSet<u64> {
    let of = |(start, end): (u64, u64)| {
        start / step * step / BLOCK_BYTES..end.next_multiple_of(step) / BLOCK_BYTES
    };
    ranges.into_iter().flat_map(of).collect()
}

fn marks_what_is_written_and_nothing_else(node: &Node) {
    let (device, other) = (Device::create(node, "v", "9Gi"), Device::create(node, "w", "16Mi"));
    let mut watch = begun(Watch::start(device.number));
    other.write(0..4096);
    sh("dd if=\"$1\" of=/dev/null bs=1M count=1 iflag=direct; sync \"$1\"", &[&device.path]);
    assert_eq!(changes(&mut watch), []);

    let mut rng = holdfast_test_support::chance(16);
    for _ in 0..holdfast_test_support::size(8, 300) {
        // Most ranges cross the end of a word, or of an entry.
        let edge = rng.u64(1..32) * [256 << 20, 4 << 20, 4096 * 1021][rng.usize(..3)];
        let start = edge - 4096 * rng.u64(..300);
        let end = start + 4096 * rng.u64(1..600);
        device.write(start..end);
        assert!(watch.has_changed(end - 1..end));
        assert!(!watch.has_changed(end.next_multiple_of(BLOCK_BYTES)..9 * GIB));
        assert_eq!(blocks(changes(&mut watch), BLOCK_BYTES), blocks([(start, end)], BLOCK_BYTES));
    }
    for (start, end) in [(0, 9 * GIB), (255 << 20, 5 * GIB + (1 << 20)), (3 << 20, 9 << 20)] {
        device.discard(start..end);
        let marked = blocks(changes(&mut watch), BLOCK_BYTES);
        assert!(marked.is_superset(&blocks([(start, end)], BLOCK_BYTES)), "{start}..{end}");
        assert!(marked.is_subset(&blocks([(start, end)], 4 << 20)), "{start}..{end}");
    }
    node.run("volume unmount v");
    node.run("volume unmount w");
    assert_eq!(watch.audit(PATIENCE).unwrap(), Audit::Failed(Doubt::DeviceGone));
}

fn pinned_watches_need_no_process(node: &Node) {
    let device = Device::create(node, "p", "64Mi");
    let refusal = Watch::start_pinned(device.number, Reader::Move).err().unwrap();
    assert!(refusal.to_string().contains("mount -t bpf"), "{refusal}");
    sh("mount -t bpf bpf /sys/fs/bpf", &[]);
    let pins = || sh("ls /sys/fs/bpf | grep -c holdfast || true", &[]);
    let start = |reader| drop(begun(Watch::start_pinned(device.number, reader)));
    let find = |reader| Watch::find_pinned(device.number, reader).unwrap().unwrap();

    start(Reader::Standby);
    device.write(0..4096);
    start(Reader::Backup);
    device.write(1 << 20..2 << 20);
    // A reader that dies before it has used what it took gets that again.
    find(Reader::Standby).take().unwrap();
    assert_eq!(changes(&mut find(Reader::Standby)), [(0, BLOCK_BYTES), (1 << 20, 2 << 20)]);
    assert_eq!(changes(&mut find(Reader::Standby)), []);
    assert_eq!(changes(&mut find(Reader::Backup)), [(1 << 20, 2 << 20)]);

    // A write past the end of the bitmap is covered, and later ones are tracked exactly.
    node.run("volume expand p --size 1Gi");
    device.write(GIB - 4096..GIB);
    assert_eq!(changes(&mut find(Reader::Standby)), [(256 << 20, GIB)]);
    device.write(GIB - 4096..GIB);
    assert_eq!(changes(&mut find(Reader::Standby)), [(GIB - BLOCK_BYTES, GIB)]);

    sh("rm /sys/fs/bpf/holdfast-1-link", &[]);
    wait_until("the audit notices that the program is detached", || {
        device.write(0..4096);
        find(Reader::Backup).audit(PATIENCE).unwrap() == Audit::Failed(Doubt::MissedWrites)
    });
    start(Reader::Backup);
    device.write(0..4096);
    assert_eq!(changes(&mut find(Reader::Backup)), [(0, BLOCK_BYTES)]);
    assert_eq!(find(Reader::Standby).audit(PATIENCE).unwrap(), Audit::Failed(Doubt::MissedWrites));

    tracking::stop_pinned(device.number, Reader::Standby).unwrap();
    assert!(Watch::find_pinned(device.number, Reader::Standby).unwrap().is_none());
    assert_eq!(pins(), "2");
    tracking::stop_pinned(device.number, Reader::Backup).unwrap();
    assert_eq!(pins(), "0");

    start(Reader::Move);
    node.run("volume unmount p");
    assert_eq!(Device::mount(node, "p").number, device.number);
    assert_eq!(find(Reader::Move).audit(PATIENCE).unwrap(), Audit::Failed(Doubt::DeviceGone));
    node.run("volume unmount p");
    let _agent = node.agent();
    wait_until("the sweep unpins the watch of a device that is gone", || pins() == "0");
}

#[test]
fn tracking_marks_exactly_the_changed_blocks_of_a_loop_device() {
    isolated(|node| {
        node.configure("", "overcommit = 100");
        marks_what_is_written_and_nothing_else(node);
    });
}

#[test]
fn promise_4_pinned_tracking_outlives_its_process_and_is_unpinned_when_unneeded() {
    isolated(pinned_watches_need_no_process);
}

#[test]
fn tracking_works_on_lvm_with_an_older_kernel() {
    crate::backends::on_lvm(|node| {
        node.use_lvm("disks.path = '/dev/vd*'\novercommit = 100");
        marks_what_is_written_and_nothing_else(node);
        pinned_watches_need_no_process(node);
    });
}
