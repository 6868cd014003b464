//! One test's directories, and the command line on them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use holdfast_model::VolumeId;
use holdfast_pools::devices;
use serde_json::Value;

use super::{Agent, sh};

pub struct Node {
    root: PathBuf,
}

impl Node {
    /// Mounts under the root are shared, as kubelet's are.
    pub fn new(root: PathBuf) -> Self {
        sh(
            "mkdir -p \"$1/kubelet\"; mount --bind \"$1\" \"$1\"; mount --make-shared \"$1\"",
            &[&root],
        );
        let node = Self { root };
        node.configure("", "");
        node
    }

    pub fn existing(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn pool(&self) -> PathBuf {
        self.path("pool")
    }

    /// `pool` goes into the section of the pool `default`, and may add other sections.
    pub fn configure(&self, top: &str, pool: &str) {
        let reserve = if pool.contains("reserve") { "" } else { "reserve = '16Mi'" };
        let text = format!(
            "nodeId = 'n1'\nstateDir = 'state'\nendpoint = {:?}\n{top}\n\
             [pools.default]\nlocation = 'file:pool'\n{reserve}\n{pool}\n",
            self.path("csi.sock")
        );
        fs::write(self.path("config.toml"), text).unwrap();
    }

    /// Makes the pool `default` the volume group `pool`. `settings` go into its section.
    pub fn use_lvm(&self, settings: &str) {
        self.configure("", &format!("reserve = 0\n{settings}"));
        let config = self.path("config.toml");
        fs::write(&config, fs::read_to_string(&config).unwrap().replace("file:pool", "lvm:pool"))
            .unwrap();
    }

    fn group_records(&self) -> PathBuf {
        self.path("state/groups/pool/records")
    }

    /// By LVM's own account, but for the records and the thin pool.
    pub fn logical_volumes(&self) -> Vec<String> {
        let names = sh("lvs --noheadings -o lv_name pool", &[]);
        names
            .split_whitespace()
            .filter(|name| !["holdfast-records", "holdfast-thin"].contains(name))
            .map(str::to_owned)
            .collect()
    }

    /// Puts the pool on a filesystem of its own.
    pub fn give_pool_a_disk(&self, filesystem: &str, size: &str) {
        let reserved = if filesystem == "ext4" { "-m 0" } else { "" };
        let make = format!("truncate -s {size} \"$1\"; mkfs.{filesystem} -q {reserved} \"$1\"");
        sh(&make, &[&self.path("disk")]);
        self.mount_pool_disk();
    }

    pub fn mount_pool_disk(&self) {
        sh("mkdir -p \"$2\"; mount -o loop \"$1\" \"$2\"", &[&self.path("disk"), &self.pool()]);
    }

    pub fn unmount_pool_disk(&self) {
        sh("umount \"$1\"", &[&self.pool()]);
    }

    /// Runs another binary from now on, or with `None` this checkout's again.
    pub fn install(&self, binary: Option<&Path>) {
        let link = self.path("holdfast");
        binary
            .map_or_else(
                || fs::remove_file(&link),
                |binary| std::os::unix::fs::symlink(binary, &link),
            )
            .unwrap();
    }

    pub fn binary(&self) -> PathBuf {
        // A soak runs the release build.
        let own =
            std::env::var("HOLDFAST_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_holdfast").into());
        fs::read_link(self.path("holdfast")).unwrap_or(own.into())
    }

    /// `launcher` is a program, with its arguments, that runs the binary.
    pub fn command(&self, launcher: &[&str]) -> Command {
        let mut command = Command::new("env");
        command.args(launcher).arg(self.binary()).current_dir(&self.root);
        command.env("HOLDFAST_CONFIG", self.path("config.toml"));
        command.env("HOLDFAST_FAULTS", self.path("faults"));
        command
    }

    /// In a mount namespace of its own that is a peer of the test's, like a container's.
    pub fn agent(&self) -> Agent<'_> {
        Agent::start(self, &["unshare", "--mount", "--propagation", "unchanged"])
    }

    /// Standard output, or else standard error. The words are split at spaces.
    pub fn try_run(&self, words: &str) -> Result<String, String> {
        let output = self.command(&[]).args(words.split(' ')).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        self.try_run(words).unwrap_or_else(|error| panic!("holdfast {words}: {error}"))
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{words} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn assert_refuses(&self, words: &str, message: &str) {
        let error = self.try_run(words).expect_err(words);
        assert!(error.contains(message), "holdfast {words}: {error}");
    }

    pub fn id_of(&self, name: &str) -> String {
        self.json(&format!("volume show {name}"))["id"].as_str().unwrap().to_owned()
    }

    /// Makes the step of that number fail, pause or kill its process.
    pub fn arm(&self, fault: &str, step: usize) {
        fs::write(self.path("faults.log"), "").unwrap();
        fs::write(self.path("faults"), format!("{fault} {step}")).unwrap();
    }

    /// The steps that have been reached since [`Self::arm`].
    pub fn steps(&self) -> Vec<String> {
        fs::read_to_string(self.path("faults.log")).unwrap().lines().map(str::to_owned).collect()
    }

    pub fn disarm(&self) {
        fs::remove_file(self.path("faults")).unwrap();
    }

    fn find(&self, name: &str) -> PathBuf {
        sh(&format!("find \"$1\" -name '{name}'"), &[&self.pool()]).into()
    }

    pub fn image(&self, id: &str) -> PathBuf {
        self.find(&format!("{id}.img"))
    }

    pub fn record(&self, id: &str) -> PathBuf {
        self.pool().join(format!("records/{}/{id}.json", &id[..16]))
    }

    /// As it is in the ids of the volumes that it makes.
    pub fn pool_uuid(&self) -> String {
        self.json("pool list")[0]["uuid"].as_str().unwrap().replace('-', "")
    }

    /// The mounts beneath the root, but for the pool's own disk.
    pub fn mounts(&self) -> Vec<PathBuf> {
        let table = super::mount_table(Path::new("/proc/self"));
        let paths = table.iter().map(|line| PathBuf::from(line.split(' ').nth(4).unwrap()));
        let is_volume =
            |path: &PathBuf| ![&self.root, &self.pool(), &self.group_records()].contains(&path);
        paths.filter(|path| path.starts_with(&self.root) && is_volume(path)).collect()
    }

    /// The loop devices on a volume's file, by the kernel's own account, and those on them.
    pub fn loop_devices(&self, id: &str) -> Vec<PathBuf> {
        let backing = |name: &Path| {
            fs::read_to_string(Path::new("/sys/block").join(name).join("loop/backing_file")).ok()
        };
        let names = fs::read_dir("/sys/block").unwrap().map(|entry| entry.unwrap().file_name());
        let is_ours = |name: &std::ffi::OsString| {
            let file = backing(name.as_ref()).unwrap_or_default();
            let lower = Path::new(file.trim()).file_name().and_then(|name| backing(name.as_ref()));
            lower.unwrap_or(file).contains(id)
        };
        names.filter(is_ours).map(|name| Path::new("/dev").join(name)).collect()
    }

    /// Everything in the pool that belongs to some volume.
    pub fn volume_files(&self) -> Vec<String> {
        let is_lvm = self.group_records().exists();
        let directory = if is_lvm { self.group_records() } else { self.pool() };
        let mut found: Vec<_> =
            sh("find \"$1\" -mindepth 2", &[&directory]).lines().map(str::to_owned).collect();
        if is_lvm {
            found.extend(self.logical_volumes());
        }
        found
    }

    /// Whether the volume has no device, not even an unattached one.
    pub fn is_inactive(&self, id: &str) -> bool {
        let mapped = sh("cat /sys/block/*/dm/name 2>/dev/null || true", &[]).replace("--", "-");
        // Volumes share device numbers, so one that is unattached for a moment may be another
        // test's. A leaked one stays.
        let stays_unattached = (0..500).all(|attempt| {
            std::thread::sleep(std::time::Duration::from_millis(attempt.min(10)));
            devices::has_unattached(VolumeId::parse(id).unwrap()).unwrap()
        });
        self.loop_devices(id).is_empty() && !mapped.contains(id) && !stays_unattached
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self, id: &str) {
        if self.group_records().exists() {
            self.run("pool wipe");
        }
        assert!(self.is_inactive(id), "a device is left");
        assert_eq!(self.mounts(), [] as [PathBuf; 0]);
        assert_eq!(self.volume_files(), [] as [String; 0]);
        let made = "find \"$1\" -type f -o -name '*target*'";
        assert_eq!(sh(made, &[&self.path("kubelet")]), "", "mount points are left");
    }
}
