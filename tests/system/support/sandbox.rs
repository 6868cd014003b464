//! Runs each test again in a place where it can do no harm: namespaces of its own, or a
//! virtual machine.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use holdfast_host::image;
use holdfast_host::loop_device::LoopDevice;
use holdfast_test_support::SOAK;
use tempfile::TempDir;

use super::{Node, sh};

const ROOT: &str = "HOLDFAST_TEST_ROOT";
const BOOT: &str = "HOLDFAST_TEST_BOOT";

/// Short, for the sake of sockets, and on a disk, for the sake of direct I/O.
fn new_root() -> TempDir {
    let why = "these tests attach loop devices and mount them, so they need root";
    assert!(holdfast_host::is_root(), "{why}");
    tempfile::Builder::new().prefix("holdfast-test-").tempdir_in("/var/tmp").unwrap()
}

fn rerun(command: &mut Command, root: &Path) -> Output {
    let test = std::thread::current().name().unwrap().to_owned();
    let command = command.arg(env::current_exe().unwrap()).args([
        "--exact",
        &test,
        "--nocapture",
        "--include-ignored",
    ]);
    let output = command.env(ROOT, root).env_remove("CSI_ENDPOINT").output().unwrap();
    // Marked, so that nothing takes the inner run's summary for the outer one's.
    let text = [&output.stdout[..], &output.stderr[..]].concat();
    String::from_utf8_lossy(&text).lines().for_each(|line| println!("| {line}"));
    output
}

fn has_passed(output: &Output) -> bool {
    output.status.success() && String::from_utf8_lossy(&output.stdout).contains(" 1 passed")
}

/// Runs `test` in its own mount and PID namespaces. It must leave no loop device.
pub fn isolated(test: impl FnOnce(&Node)) {
    if let Some(root) = env::var_os(ROOT) {
        return test(&Node::new(root.into()));
    }
    let root = new_root();
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    let output = rerun(&mut unshare, root.path());
    let files = sh("find \"$1\" -type f -size +1M", &[root.path()]);
    let left: usize = files.lines().map(|file| detach_from(Path::new(file))).sum();
    assert!(has_passed(&output), "the test failed in its namespaces");
    assert_eq!(left, 0, "the test left loop devices attached");
}

/// The node of the isolated test that started this process.
pub fn node_of_parent() -> Node {
    Node::existing(env::var_os(ROOT).unwrap().into())
}

fn detach_from(file: &Path) -> usize {
    let identity = image::inspect(file).unwrap().unwrap().identity;
    detach_where(&|device| device.backing_file == Some(identity))
}

fn detach_where(is_ours: &dyn Fn(&LoopDevice) -> bool) -> usize {
    let ours: Vec<_> = LoopDevice::all().unwrap().into_iter().filter(is_ours).collect();
    for lower in &ours {
        let number = lower.device.number;
        let raw = rustix::fs::makedev(number.major, number.minor);
        detach_where(&|up| {
            up.backing_device == Some(number)
                || up.backing_file.is_some_and(|file| file.filesystem == raw)
        });
        // The machine's own low-numbered devices are only detached, not removed.
        if number.minor < 8192 {
            let _ = super::try_sh("losetup -d \"$1\"", &[&lower.device.path()]);
        } else {
            let _ = lower.detach();
        }
    }
    ours.len()
}

/// Boots a virtual machine `boots` times on one disk, which holds the pool. Every boot but
/// the last must end with [`cut_power`].
pub fn in_virtual_machine(boots: usize, test: impl FnOnce(&Node, u32)) {
    on_disks(&["2G"], &vec![&[0][..]; boots], |node, boot| {
        let format = if boot == 1 { "mkfs.ext4 -q $VM_DISKS;" } else { "" };
        sh(&format!("{format} mkdir \"$1\"; mount $VM_DISKS \"$1\""), &[&node.pool()]);
        test(node, boot);
    });
}

/// As [`in_virtual_machine`], with blank disks of these sizes. Each boot has those that it
/// lists, as /dev/vda and so on. The working directory outlasts the machine; the node's own does not.
pub fn on_disks(sizes: &[&str], boots: &[&[usize]], test: impl FnOnce(&Node, u32)) {
    let make = |root: &Path| {
        for (index, size) in sizes.iter().enumerate() {
            sh(&format!("truncate -s {size} \"$1/disk{index}\""), &[root]);
        }
    };
    on_disk_images(make, boots, test);
}

/// As [`on_disks`], with the files `disk0` and so on that `make` puts into a directory. Outside the
/// machine it returns that directory.
pub fn on_disk_images(
    make: impl FnOnce(&Path),
    boots: &[&[usize]],
    test: impl FnOnce(&Node, u32),
) -> Option<TempDir> {
    if let (Some(root), Ok(boot)) = (env::var_os(ROOT), env::var(BOOT)) {
        let node = Node::new(PathBuf::from("/run/node"));
        env::set_current_dir(root).unwrap();
        test(&node, boot.parse().unwrap());
        return None;
    }
    let root = new_root();
    make(root.path());
    for (boot, disks) in (1..).zip(boots) {
        let mut machine = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/vm-run"));
        machine.args(disks.iter().flat_map(|index| ["--disk".to_owned(), format!("disk{index}")]));
        machine
            .args(["--timeout", &holdfast_test_support::size(1200, 7200).to_string(), "--"])
            .current_dir(root.path())
            .env(BOOT, boot.to_string());
        machine.env(
            "VM_RUN_ENV",
            format!("{ROOT} {BOOT} HOLDFAST_TEST_CSI_SANITY HOLDFAST_TEST_BINARY HOLDFAST_TEST_RELEASED {SOAK}"),
        );
        let output = rerun(&mut machine, root.path());
        let ended_well = if boot == boots.len() {
            has_passed(&output)
        } else {
            output.status.code() == Some(137)
        };
        assert!(ended_well, "boot {boot} failed (`cargo xtask test` installs the machine)");
    }
    Some(root)
}

/// What the guest has only cached is lost.
pub fn cut_power() -> ! {
    panic!("the power stayed on: {:?}", Command::new("vm-power-cut").status());
}
