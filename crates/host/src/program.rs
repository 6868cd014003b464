//! This module runs other programs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::fs::MemfdFlags;

use crate::step::{poll, step};
use crate::{HostError, Lock, Result, container};

/// `mkfs` and `fsck` can each take hundreds of megabytes, and `cryptsetup` takes tens.
const MAX_CONCURRENT: usize = 4;
const MAX_OUTPUT_BYTES: u64 = 64 << 20;
const MAX_ERROR_CHARS: usize = 4096;
/// These are searched after `PATH`, which some callers do not set and users' shells keep short.
const SYSTEM_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/local/bin", "/usr/bin", "/bin"];

pub(crate) struct Program<'a> {
    pub name: &'static str,
    pub package: &'static str,
    pub timeout: Duration,
    pub good_statuses: &'static [i32],
    pub environment: &'a [(&'a str, &'a str)],
    /// The program runs outside this container's cgroup, so it finishes if the container is killed.
    pub outlives_container: bool,
}

impl Program<'_> {
    pub(crate) fn locate(&self) -> Result<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&path)
            .filter(|directory| directory.is_absolute())
            .chain(SYSTEM_PATH.iter().map(PathBuf::from))
            .map(|directory| directory.join(self.name))
            .find(|file| file.is_file())
            .ok_or(HostError::ProgramMissing { program: self.name, package: self.package })
    }

    /// Runs the program on `subject`. It shares `lock`, so if this process is killed the
    /// program can finish, and nobody touches the volume until it has.
    pub(crate) fn run(&self, arguments: &[&str], subject: &Path, lock: &Lock) -> Result<()> {
        let words: Vec<_> = arguments.iter().map(OsStr::new).chain([subject.as_os_str()]).collect();
        self.status(&words, lock).map(drop)
    }

    /// Works like [`Self::run`], and returns the exit status.
    pub(crate) fn status(&self, arguments: &[&OsStr], lock: &Lock) -> Result<i32> {
        let _permit = Permit::wait(lock.filesystem());
        self.output(arguments, Some(lock)).map(|(status, _)| status)
    }

    /// Runs a program that needs little memory, and returns its exit status and standard output.
    pub(crate) fn output(
        &self,
        arguments: &[&OsStr],
        lock: Option<&Lock>,
    ) -> Result<(i32, String)> {
        let file = self.locate()?;
        let ended = step("run", &file, || {
            let mut command = Command::new(&file);
            let input = lock.map(Lock::for_child).transpose()?;
            command.args(arguments).stdin(input.map_or_else(Stdio::null, Stdio::from));
            self.wait_for(command)
        })?;
        let Some((status, [stdout, stderr])) = ended else {
            lock.inspect(|lock| lock.leave_to_child());
            return Err(HostError::ProgramTimedOut { program: self.name, limit: self.timeout });
        };
        if let Some(code) = status.code().filter(|code| self.good_statuses.contains(code)) {
            return Ok((code, stdout));
        }
        let words: Vec<_> = stderr.split_whitespace().chain(stdout.split_whitespace()).collect();
        let output = words.join(" ").chars().take(MAX_ERROR_CHARS).collect();
        Err(HostError::ProgramFailed { program: self.name, status, output })
    }

    fn wait_for(&self, mut command: Command) -> io::Result<Option<(ExitStatus, [String; 2])>> {
        // The output goes to files, since a pipe would kill the program if this process died.
        let stream = || rustix::fs::memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
        let (stdout, stderr) = (stream()?, stream()?);
        let mut child = command
            .env_clear()
            .envs(self.environment.iter().copied())
            // A process group of its own keeps a terminal's Ctrl-C from reaching it.
            .process_group(0)
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;
        if self.outlives_container {
            container::move_out(child.id());
        }
        let Some(status) = poll(self.timeout, || child.try_wait())? else {
            child.kill()?;
            // A program that waits for a hung disk dies only when the disk answers.
            std::thread::Builder::new().spawn(move || child.wait())?;
            return Ok(None);
        };
        let text = |mut stream: File| -> io::Result<String> {
            let mut bytes = Vec::new();
            stream.rewind()?;
            stream.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Some((status, [text(stdout)?, text(stderr)?])))
    }
}

/// This file is only in memory. Another program can read it by its path while it exists.
pub(crate) struct MemoryFile(File);

impl MemoryFile {
    pub(crate) fn with(bytes: &[u8]) -> io::Result<Self> {
        let mut file = File::from(rustix::fs::memfd_create("input", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes).map(|()| Self(file))
    }

    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

/// Each permit in use is listed by the filesystem of its program's lock. A pool that hangs can
/// therefore use up only the permits of its own filesystem.
static RUNNING: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static PERMIT_FREED: Condvar = Condvar::new();

struct Permit(u64);

impl Permit {
    fn wait(filesystem: u64) -> Self {
        let is_full = |running: &mut Vec<u64>| {
            running.iter().filter(|other| **other == filesystem).count() >= MAX_CONCURRENT
        };
        let mut running = RUNNING.lock();
        PERMIT_FREED.wait_while(&mut running, is_full);
        running.push(filesystem);
        Self(filesystem)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut running = RUNNING.lock();
        if let Some(at) = running.iter().position(|other| *other == self.0) {
            running.swap_remove(at);
        }
        PERMIT_FREED.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_shell(script: &str, timeout: Duration) -> Result<()> {
        let directory = tempfile::tempdir().unwrap();
        let lock = Lock::acquire(&directory.path().join("lock"), 0, Duration::ZERO);
        let shell = Program {
            name: "sh",
            package: "dash",
            timeout,
            good_statuses: &[0],
            environment: &[],
            outlives_container: false,
        };
        shell.run(&["-c", script], directory.path(), &lock.unwrap().unwrap())
    }

    #[test]
    fn a_failure_carries_the_programs_words() {
        let error = run_shell("echo no room >&2; exit 3", Duration::from_secs(60)).unwrap_err();
        assert_eq!(error.to_string(), "sh failed (exit status: 3): no room");
    }

    #[test]
    fn a_program_that_hangs_is_stopped() {
        let error = run_shell("exec /bin/sleep 600", Duration::from_millis(20)).unwrap_err();
        assert!(matches!(error, HostError::ProgramTimedOut { .. }), "{error}");
    }
}
