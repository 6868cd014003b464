//! Volumes are copied while they are written, discarded and grown, and some copies are killed.
//!
//! One writer makes one change after another, so each copy must equal, byte for byte, what the
//! volumes held after some change between the start and the end of its command.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use holdfast_test_support::{Rng, chance, size};
use rustix::fs::{FallocateFlags, fallocate};

use crate::backends::on_lvm;
use crate::support::*;

const PAGE: usize = 4096;
const MIB_PAGES: usize = 256;

/// Each page is zeros, or has its own number and that of the change that wrote it.
fn page(change: u32, number: usize) -> Vec<u8> {
    let number = if change == 0 { 0 } else { number as u64 };
    (u128::from(number) << 64 | u128::from(change)).to_le_bytes().repeat(PAGE / 16)
}

struct Subject {
    name: &'static str,
    is_raw: bool,
    is_thin: bool,
    /// The writer uses this many pages.
    pages: AtomicUsize,
}

impl Subject {
    fn create(node: &Node, name: &'static str, is_raw: bool, parameters: &str) -> Self {
        let kind = if is_raw { "--block --size 16Mi" } else { "--size 48Mi" };
        node.run(&format!("volume create {name} {kind} --mount {name} -p {parameters}"));
        let (is_thin, pages) = (parameters.contains("thin"), (16 * MIB_PAGES).into());
        let subject = Self { name, is_raw, is_thin, pages };
        if !is_raw {
            sh("truncate -s 16M \"$1\"; sync \"$1\"", &[&subject.data(node, name)]);
        }
        subject
    }

    fn data(&self, node: &Node, volume: &str) -> PathBuf {
        node.path(&if self.is_raw { volume.to_owned() } else { format!("{volume}/data") })
    }

    /// Gives the change that wrote each page of a copy.
    fn decode(&self, node: &Node, copy: &str) -> Vec<u32> {
        node.run(&format!("volume mount {copy} {copy}"));
        let mut bytes = Vec::new();
        File::open(self.data(node, copy)).unwrap().read_to_end(&mut bytes).unwrap();
        node.run(&format!("volume unmount {copy}"));
        node.run(&format!("volume delete {copy}"));
        let decode = |(number, bytes): (usize, &[u8])| {
            let change = u32::from_le_bytes(bytes[..4].try_into().unwrap());
            assert!(bytes == page(change, number), "page {number} of {copy} is damaged");
            change
        };
        bytes.chunks(PAGE).enumerate().map(decode).collect()
    }
}

#[derive(Clone)]
struct Change {
    subject: usize,
    pages: Range<usize>,
    /// This is 0 for zeroing and for a discard.
    number: u32,
}

/// A change is logged before it is made, and the one before it is then on disk.
fn write(
    node: &Node,
    subjects: &[Subject],
    log: &Mutex<Vec<Change>>,
    pause: Duration,
    stop: &AtomicBool,
) {
    let open = |one: &Subject| File::options().write(true).open(one.data(node, one.name)).unwrap();
    let (files, mut rng): (Vec<_>, _) = (subjects.iter().map(open).collect(), chance(17));
    for number in (1..).take_while(|_| !stop.load(SeqCst)) {
        let index = rng.usize(..subjects.len());
        let (subject, file, choice) = (&subjects[index], &files[index], rng.u8(..100));
        let (is_discard, is_write) = (choice < 2 && subject.is_thin, choice >= 10);
        let (step, most) = if is_discard { (MIB_PAGES, 6) } else { (1, 24) };
        let limit = subject.pages.load(SeqCst);
        let start = rng.usize(..limit) / step * step;
        let pages = start..limit.min(start + step * rng.usize(1..most));
        let change = Change {
            subject: index,
            pages: pages.clone(),
            number: if is_write { number } else { 0 },
        };
        log.lock().unwrap().push(change);
        let (offset, length) = ((start * PAGE) as u64, (pages.len() * PAGE) as u64);
        let zero = |how| fallocate(file, how | FallocateFlags::KEEP_SIZE, offset, length);
        if is_write {
            let bytes: Vec<_> = pages.map(|at| page(number, at)).collect();
            file.write_all_at(&bytes.concat(), offset).unwrap();
        } else if is_discard && subject.is_raw {
            sh(
                &format!("blkdiscard -f -o {offset} -l {length} \"$1\""),
                &[&node.path(subject.name)],
            );
        } else {
            zero(FallocateFlags::PUNCH_HOLE).or_else(|_| zero(FallocateFlags::ZERO_RANGE)).unwrap();
        }
        file.sync_all().unwrap();
        if is_discard && !subject.is_raw {
            sh("fstrim \"$1\"", &[&node.path(subject.name)]);
        }
        std::thread::sleep(pause);
    }
}

/// Returns whether the copies are as after one of the changes from `first` on, but for the pages of
/// the change that was then under way. A subject that was not copied has no pages.
fn is_an_instant(copies: &[Vec<u32>], log: &[Change], first: usize) -> bool {
    let mut model: Vec<_> = copies.iter().map(|copy| vec![0; copy.len()]).collect();
    let mut differences = copies.iter().flatten().filter(|change| **change != 0).count();
    for (index, Change { subject, pages, number }) in log.iter().enumerate() {
        let (copy, model) = (&copies[*subject], &mut model[*subject]);
        let mut as_before = 0;
        for at in pages.clone().filter(|at| *at < copy.len()) {
            as_before += usize::from(copy[at] == model[at] && copy[at] != *number);
            differences =
                differences + usize::from(copy[at] != *number) - usize::from(copy[at] != model[at]);
            model[at] = *number;
        }
        if index >= first && differences == as_before {
            return true;
        }
    }
    false
}

/// Runs the command, and meanwhile may grow a raw volume or kill the command. Returns whether it
/// has made its copy.
fn disturb(node: &Node, words: &str, subject: &Subject, usual: Duration, rng: &mut Rng) -> bool {
    let mut command = node.command(&[]);
    command.args(words.split(' ')).stdout(Stdio::null()).stderr(Stdio::piped());
    let (mut child, choice) = (command.spawn().unwrap(), rng.u8(..3));
    std::thread::sleep(usual.mul_f32(rng.f32()));
    let pages = subject.pages.load(SeqCst) + 4 * MIB_PAGES;
    if choice == 0 {
        child.kill().unwrap();
    } else if choice == 1 && subject.is_raw && pages <= 64 * MIB_PAGES {
        let grown =
            node.try_run(&format!("volume expand {} --size {}", subject.name, pages * PAGE));
        match grown {
            Ok(_) => subject.pages.store(pages, SeqCst),
            Err(error) => assert!(error.contains("another call"), "{error}"),
        }
    }
    let output = child.wait_with_output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    // A doubt costs only time, and a busy machine can cause one at the start of a copy.
    error.lines().filter(|line| line.contains("hashes")).for_each(|line| println!("{line}"));
    let is_expected = choice == 0 || error.contains("grew") || error.contains("cannot be paused");
    assert!(output.status.success() || is_expected, "{words}: {error}");
    output.status.success()
}

fn campaign(node: &Node, subjects: &[Subject], copies: usize, pause: Duration) {
    let (log, stop, mut rng) = (Mutex::new(Vec::new()), AtomicBool::new(false), chance(18));
    let (mut usual, mut failures) = (Duration::ZERO, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| write(node, subjects, &log, pause, &stop));
        let _stop = Stop(&stop);
        wait_until("there is data", || log.lock().unwrap().len() > 20);
        for round in 0..copies {
            // The rounds begin with all subjects together, and go on with each alone.
            let alone = (round % (subjects.len() + 1)).checked_sub(1);
            let subject = &subjects[alone.unwrap_or_else(|| rng.usize(..subjects.len()))];
            let (name, is_clone) = (subject.name, alone.is_some() && rng.bool());
            let all: Vec<_> = subjects.iter().map(|one| one.name).collect();
            let words = match alone {
                None => format!("snapshot create-group s {}", all.join(" ")),
                Some(_) if is_clone => format!("volume create copy --from {name}"),
                Some(_) => format!("snapshot create {name} s-{name}"),
            };
            let (first, mut began) = (log.lock().unwrap().len() - 1, Instant::now());
            let mut attempts = 0..20;
            while !disturb(node, &words, subject, usual, &mut rng) {
                assert!(attempts.next().is_some(), "{words} never succeeds");
                (failures, began) = (failures + 1, Instant::now());
            }
            usual = began.elapsed();
            let changes = log.lock().unwrap().clone();
            let decode = |(index, one): (usize, &Subject)| {
                if alone.is_some_and(|alone| alone != index) {
                    return Vec::new();
                }
                if !is_clone {
                    node.run(&format!("volume create copy --from s-{}", one.name));
                }
                one.decode(node, "copy")
            };
            let decoded: Vec<_> = subjects.iter().enumerate().map(decode).collect();
            assert!(is_an_instant(&decoded, &changes, first), "round {round}: {words}");
            match alone {
                None => drop(node.run("snapshot delete-group s")),
                Some(_) if is_clone => {}
                Some(_) => drop(node.run(&format!("snapshot delete s-{name}"))),
            }
        }
    });
    let changes = log.into_inner().unwrap().len();
    println!(
        "{copies} exact copies among {changes} changes, after {failures} killed or refused ones"
    );
    for Subject { name, .. } in subjects {
        node.run(&format!("volume unmount {name}"));
        node.run(&format!("volume delete {name}"));
    }
    assert_eq!(node.json("snapshot list"), serde_json::json!([]));
    assert_eq!(node.json("volume list"), serde_json::json!([]));
}

/// This ends the writer even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn in_a_file_pool(filesystem: &str) {
    isolated(|node| {
        node.give_pool_a_disk(filesystem, "2G");
        for (raw, mounted) in [("thin", "thick"), ("thick", "thin")] {
            let subjects = [
                Subject::create(node, "a", true, &format!("provisioning={raw}")),
                Subject::create(node, "b", false, &format!("provisioning={mounted}")),
            ];
            campaign(node, &subjects, size(4, 150), Duration::from_millis(2));
        }
        let subjects =
            ["a", "b"].map(|name| Subject::create(node, name, false, "provisioning=thin"));
        campaign(node, &subjects, size(1, 60), Duration::ZERO);
    });
}

#[test]
fn copies_in_use_are_exact_on_ext4() {
    in_a_file_pool("ext4");
}

#[test]
fn copies_in_use_are_exact_on_xfs() {
    in_a_file_pool("xfs");
}

#[test]
fn copies_in_use_are_exact_on_lvm() {
    on_lvm(|node| {
        for (raw, mounted) in [("thick", "thin"), ("thin", "thick")].into_iter().take(size(1, 2)) {
            let subjects = [
                Subject::create(node, "a", true, &format!("provisioning={raw}")),
                Subject::create(node, "b", false, &format!("provisioning={mounted}")),
            ];
            campaign(node, &subjects, size(2, 15), Duration::from_millis(100));
        }
    });
}

#[test]
fn a_copy_that_mixes_two_instants_or_lacks_an_acknowledged_change_is_found() {
    let change = |subject, pages, number| Change { subject, pages, number };
    let log = [change(0, 0..1, 1), change(1, 0..2, 2), change(0, 0..1, 3), change(1, 0..1, 0)];
    assert!(is_an_instant(&[vec![1], vec![2, 0]], &log, 0));
    assert!(is_an_instant(&[vec![3], vec![0, 2]], &log, 3));
    assert!(!is_an_instant(&[vec![3], vec![2, 0]], &log, 0));
    assert!(!is_an_instant(&[vec![1], vec![2, 2]], &log, 3));
}
