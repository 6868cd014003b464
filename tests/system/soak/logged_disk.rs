//! A pool's disk whose writes are logged, so that it can be shown as a power cut would leave it.
//!
//! The first disk is written through a log, which lies on the second. The third gets the replay,
//! and the fourth takes what a recovery writes, so that the replay can go on. A fifth can take
//! the log of that recovery.

use std::collections::BTreeMap;
use std::fs::File;

use holdfast_test_support::Rng;

use super::write_log::{self, Entry};
use crate::support::*;

/// It hides the label on the disks beneath from LVM.
const OFFSET_SECTORS: u64 = 1 << 16;

pub struct Disk<'a> {
    pub node: &'a Node,
    pub is_lvm: bool,
}

fn map(name: &str, target: &str) {
    sh(&format!("dmsetup create {name} --table '0 {} {target}'", 768 << 11), &[]);
}

/// This target shows the replay, and keeps what is written apart from it.
fn overlay() -> String {
    format!("snapshot /dev/mapper/lower {} N 8", nth_disk(3))
}

impl Disk<'_> {
    fn show(&self, disk: &str, target: &str) {
        map("lower", &format!("linear {disk} {OFFSET_SECTORS}"));
        map("disk", target);
    }

    fn mount(&self) {
        if !self.is_lvm {
            sh("mkdir -p \"$1\"; mount /dev/mapper/disk \"$1\"", &[&self.node.pool()]);
        }
    }

    /// Makes the pool's filesystem or group, with a first mark after it.
    pub fn begin_log(&self) {
        sh("modprobe -a dm-log-writes dm-snapshot", &[]);
        self.show(&nth_disk(0), &format!("log-writes /dev/mapper/lower {}", nth_disk(1)));
        let make = match self.is_lvm {
            true => "vgcreate -q pool /dev/mapper/disk",
            false => "mkfs.ext4 -q -E nodiscard,assume_storage_prezeroed=1 /dev/mapper/disk",
        };
        sh(make, &[]);
        self.mount();
        mark();
    }

    /// Shows the disk as it was at each of these entries, in order, and passes on the marks up to there.
    pub fn replay(
        &self,
        entries: &[Entry],
        points: &[(usize, usize)],
        mut recover: impl FnMut(usize),
    ) {
        let log = File::open(nth_disk(1)).unwrap();
        let (mut done, replayed) = (0, File::options().write(true).open(nth_disk(2)).unwrap());
        for &(index, marks) in points {
            entries[done..=index]
                .iter()
                .for_each(|entry| entry.replay(&log, &replayed, OFFSET_SECTORS << 9));
            replayed.sync_all().unwrap();
            done = index + 1;
            println!("entry {index}");
            self.show(&nth_disk(2), &overlay());
            self.mount();
            recover(marks);
            self.remove();
        }
    }

    /// Begins the current recovery again, and shows the disk as a second power cut would leave it
    /// at one of that recovery's flushes. Returns false if the recovery has flushed nothing.
    pub fn cut_again(&self, chance: &mut Rng, recover: impl FnOnce()) -> bool {
        self.remove();
        map("lower", &format!("linear {} {OFFSET_SECTORS}", nth_disk(2)));
        map("overlay", &overlay());
        map("disk", &format!("log-writes /dev/mapper/overlay {}", nth_disk(4)));
        self.mount();
        recover();
        mark();
        self.remove();

        let log = File::open(nth_disk(4)).unwrap();
        let mut entries = write_log::read(&log);
        entries.truncate(entries.iter().position(|entry| entry.is_mark).unwrap());
        let flushes: Vec<_> = (0..entries.len()).filter(|at| entries[*at].is_flush_point).collect();
        let cut = chance.choice(flushes);
        self.show(&nth_disk(2), &overlay());
        let disk = File::options().write(true).open("/dev/mapper/disk").unwrap();
        entries
            .iter()
            .take(cut.map_or(0, |at| at + 1))
            .for_each(|entry| entry.replay(&log, &disk, 0));
        disk.sync_all().unwrap();
        drop(disk);
        self.mount();
        cut.is_some()
    }

    pub fn remove(&self) {
        let unmount = "umount \"$1\"/pool \"$1\"/state/groups/pool/records 2>/dev/null || true";
        let mappings = "for name in $(ls -t /dev/mapper | grep ^pool-) ; do dmsetup remove $name 2>/dev/null || true; done";
        let script = format!(
            "{unmount}; {mappings}; {mappings}; {mappings}
             dmsetup remove disk; [ ! -e /dev/mapper/overlay ] || dmsetup remove overlay; dmsetup remove lower
             rm -rf \"$1/state\" /dev/pool"
        );
        sh(&script, &[&self.node.path("")]);
    }
}

pub fn nth_disk(index: usize) -> String {
    std::env::var("VM_DISKS").unwrap().split(' ').nth(index).unwrap().to_owned()
}

pub fn mark() {
    sh("dmsetup message disk 0 mark done", &[]);
}

/// Returns the entries after which a power cut could come, in a log with this many marks.
pub fn flush_points(entries: &[Entry], all_marks: usize) -> BTreeMap<usize, usize> {
    // Each with the marks up to the next write, since those hold for it too.
    let (mut points, mut marks, mut is_new) = (BTreeMap::new(), 0, false);
    let mut last = None;
    for (index, entry) in entries.iter().enumerate() {
        // The kernel adds one at the end.
        marks = all_marks.min(marks + usize::from(entry.is_mark));
        if entry.has_data() {
            (is_new, last) = (true, None);
        }
        if entry.is_flush_point && std::mem::take(&mut is_new) {
            last = Some(index);
        }
        points.extend(last.filter(|_| marks > 0).map(|index| (index, marks)));
    }
    assert!(marks == all_marks && points.len() >= marks, "{marks} marks, {points:?}");
    points
}
