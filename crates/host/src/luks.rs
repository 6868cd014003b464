//! This module runs `cryptsetup` on the LUKS2 header of a device.
//!
//! A passphrase goes to it in a file that is only in memory, and never among its arguments.

use std::ffi::OsStr;
use std::time::Duration;

use holdfast_model::{HEADER_BYTES, Passphrase};

use crate::program::{MemoryFile, Program};
use crate::step::step;
use crate::{BlockDevice, Lock, Result, mapper, requirements};

const CRYPTSETUP: Program = Program {
    name: "cryptsetup",
    package: "cryptsetup-bin",
    timeout: Duration::from_secs(600),
    good_statuses: &[0],
    // In a container it would wait for ever for an answer from the host's udev.
    environment: &[("DM_DISABLE_UDEV", "1")],
    outlives_container: false,
};
/// Status 2 means that the passphrase opens no key slot.
const TRYING: Program = Program { good_statuses: &[0, 2], ..CRYPTSETUP };

/// Left to itself, `cryptsetup` would take up to a gibibyte for each volume that starts, by a
/// measurement that depends on the node's load.
const KEY_DERIVATION: [&str; 4] = [
    "--pbkdf=argon2id",
    "--pbkdf-memory=65536",
    "--pbkdf-force-iterations=4",
    "--pbkdf-parallel=1",
];

/// Before this version, reads that bypass the work queue may use tasklets, which corrupt memory.
const FIRST_WITHOUT_TASKLETS: (u32, u32) = (6, 8);

/// Fails if this node cannot open encrypted volumes.
pub fn check() -> Result<()> {
    mapper::require_target("crypt")?;
    CRYPTSETUP.locate().map(drop)
}

/// Gives the mapping the size that its device now allows. It needs no passphrase.
pub fn resize(name: &str, lock: &Lock) -> Result<()> {
    CRYPTSETUP.output(&["resize", "--disable-locks", name].map(OsStr::new), Some(lock)).map(drop)
}

/// This is the header of a device, with the lock of the device's volume.
pub struct Header<'a> {
    pub device: &'a BlockDevice,
    pub lock: &'a Lock,
}

impl Header<'_> {
    /// Writes a new header with a new key, whatever the device holds.
    pub fn format(&self, passphrase: &Passphrase, sector_bytes: u32) -> Result<()> {
        let offset = format!("--offset={}", HEADER_BYTES / 512);
        let sector = format!("--sector-size={sector_bytes}");
        let layout =
            ["--type=luks2", "--cipher=aes-xts-plain64", "--key-size=512", &offset, &sector];
        // Unused key slots are filled with noise, which every backup would have to store.
        let words = [&layout[..], &["--luks2-keyslots-size=2m"], &KEY_DERIVATION].concat();
        self.run(&CRYPTSETUP, "luksFormat", passphrase, &words).map(drop)
    }

    pub fn is_readable(&self) -> Result<bool> {
        let path = self.device.path();
        let words = ["isLuks", "--disable-locks", "--type=luks2"].map(OsStr::new);
        let words = [&words[..], &[path.as_os_str()]].concat();
        let asking = Program { good_statuses: &[0, 1], ..CRYPTSETUP };
        asking.output(&words, Some(self.lock)).map(|(status, _)| status == 0)
    }

    pub fn accepts(&self, passphrase: &Passphrase) -> Result<bool> {
        self.run(&TRYING, "open", passphrase, &["--type=luks2", "--test-passphrase"])
    }

    /// Creates the mapping of this name, or returns `false` if the passphrase is wrong.
    pub fn open(&self, passphrase: &Passphrase, name: &str, with_discards: bool) -> Result<bool> {
        // With the key in the kernel's keyring, a resize would need the passphrase.
        let mut words =
            vec![name, "--type=luks2", "--disable-keyring", "--perf-no_write_workqueue"];
        let has_no_tasklets = requirements::kernel_is_at_least(FIRST_WITHOUT_TASKLETS);
        words.extend(has_no_tasklets.then_some("--perf-no_read_workqueue"));
        words.extend(with_discards.then_some("--allow-discards"));
        words.extend(self.device.is_read_only()?.then_some("--readonly"));
        self.run(&TRYING, "open", passphrase, &words)
    }

    /// Adds a key slot for `new`, or returns `false` if `known` is wrong.
    pub fn add(&self, known: &Passphrase, new: &Passphrase) -> Result<bool> {
        let file = self.file_with(new)?;
        let path = file.path();
        self.run(&TRYING, "luksAddKey", known, &[&[path.as_str()][..], &KEY_DERIVATION].concat())
    }

    /// Destroys a key slot of the passphrase, even the last, or returns `false` if it has none.
    pub fn remove(&self, passphrase: &Passphrase) -> Result<bool> {
        self.run(&TRYING, "luksRemoveKey", passphrase, &[])
    }

    fn file_with(&self, passphrase: &Passphrase) -> Result<MemoryFile> {
        step("pass on the passphrase of", &self.device.path(), || {
            MemoryFile::with(passphrase.expose())
        })
    }

    /// Returns whether the program has ended with status 0.
    fn run(
        &self,
        program: &Program,
        action: &str,
        passphrase: &Passphrase,
        rest: &[&str],
    ) -> Result<bool> {
        let (file, device) = (self.file_with(passphrase)?, self.device.path());
        let key_file = format!("--key-file={}", file.path());
        // The volume's lock stands in for that of `cryptsetup`, which needs a writable `/run`.
        let first = [action, "--batch-mode", "--disable-locks", &key_file].map(OsStr::new);
        let rest = rest.iter().map(OsStr::new);
        let words: Vec<_> = first.into_iter().chain([device.as_os_str()]).chain(rest).collect();
        program.status(&words, self.lock).map(|status| status == 0)
    }
}
