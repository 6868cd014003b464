//! A node to test on, and ways to look at it that do not go through Holdfast.

mod agent;
mod claim;
pub mod names;
mod node;
pub mod sandbox;

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

pub use agent::{Agent, giving_up};
pub use claim::{Claim, Kind, pairs, range, request};
pub use holdfast_csi::v1::volume_capability::access_mode::Mode;
pub use holdfast_csi::v1::*;
pub use node::Node;
pub use sandbox::isolated;
use sha2::{Digest, Sha256};
pub use tonic::Code;

pub const MIB: i64 = 1 << 20;
pub const PASSPHRASE: &str = "first-passphrase";
const DATA_BYTES: u64 = 1 << 20;

/// Runs a script with `$1`, `$2`... set, and gives its output.
pub fn try_sh(script: &str, arguments: &[&Path]) -> Result<String, String> {
    let output = Command::new("sh").args(["-ec", script, "sh"]).args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[track_caller]
pub fn sh(script: &str, arguments: &[&Path]) -> String {
    try_sh(script, arguments).unwrap_or_else(|error| panic!("{script}: {error}"))
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: tonic::Result<T>, code: Code, words: &str) {
    let status = outcome.expect_err("the call should have been refused");
    assert!(status.code() == code && status.message().contains(words), "{status}");
}

/// A process that is killed when this is dropped.
pub struct Background(pub Child);

impl Background {
    /// Runs `script`, and then stays as it left things.
    pub fn after(launcher: &[&str], script: &str, arguments: &[&Path]) -> Self {
        let script = format!("{script}; exec sleep 600");
        let mut command = Command::new("env");
        let child =
            command.args(launcher).args(["sh", "-ec", &script, "sh"]).args(arguments).spawn();
        let process = Self(child.unwrap());
        let name = format!("/proc/{}/comm", process.0.id());
        wait_until("the script has run", || fs::read_to_string(&name).unwrap() == "sleep\n");
        process
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Writes and syncs a mebibyte that depends on `seed`, and gives its checksum.
pub fn write_data(path: &Path, seed: u64) -> String {
    let block = |index: u64| Sha256::digest(format!("{seed} {index}"));
    let mut data = (0..128).flat_map(block).collect::<Vec<u8>>().repeat(256);
    // No two pages are alike.
    (0..=255).zip(data.chunks_mut(4096)).for_each(|(number, page)| page[0] = number);
    let mut file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
    file.write_all(&data).unwrap();
    file.sync_all().unwrap();
    File::open(path.parent().unwrap()).unwrap().sync_all().unwrap();
    digest(&data[..])
}

/// Of what [`write_data`] wrote.
pub fn checksum(path: &Path) -> String {
    digest(File::open(path).unwrap().take(DATA_BYTES))
}

pub fn whole_checksum(path: &Path) -> String {
    digest(File::open(path).unwrap())
}

fn digest(mut reader: impl Read) -> String {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn allocated_bytes(file: &Path) -> i64 {
    rustix::fs::stat(file).unwrap().st_blocks * 512
}

/// This function reads a process's mount table and leaves out the mounts of namespace files. A lab
/// that runs beside the test may delete a network namespace, whose mount then leaves every table.
pub fn mount_table(process: &Path) -> Vec<String> {
    let table = std::fs::read_to_string(process.join("mountinfo")).unwrap();
    table.lines().filter(|line| !line.contains(" - nsfs ")).map(str::to_owned).collect()
}

/// The mount's own options, then its filesystem's.
pub fn mount_options(path: &Path) -> Vec<String> {
    sh("findmnt -nro OPTIONS -M \"$1\"", &[path]).split(',').map(str::to_owned).collect()
}

/// Finds out by freezing the filesystem for an instant.
pub fn is_frozen(mount: &Path) -> bool {
    try_sh("fsfreeze -f \"$1\"; fsfreeze -u \"$1\"", &[mount])
        .is_err_and(|why| why.contains("busy"))
}

/// Ends a stall when it is dropped, so that a test that fails leaves no process waiting.
pub struct Stall(&'static str, std::path::PathBuf);

impl Stall {
    pub fn freeze(mount: &Path) -> Self {
        sh("fsfreeze -f \"$1\"", &[mount]);
        Self("fsfreeze -u \"$1\"", mount.to_owned())
    }

    /// Makes all I/O to a device-mapper device wait.
    pub fn suspend(name: &str) -> Self {
        sh("dmsetup suspend --nolockfs --noflush \"$1\"", &[name.as_ref()]);
        Self("dmsetup resume \"$1\"", name.into())
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        let _ended_already = try_sh(self.0, &[&self.1]);
    }
}
