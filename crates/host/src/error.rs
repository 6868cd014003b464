use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, HostError>;

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error("cannot {action} {subject:?}: {source}{}", remedy(.source))]
    Call { action: &'static str, subject: PathBuf, source: io::Error },
    #[error("{program} is not installed; install the package {package}")]
    ProgramMissing { program: &'static str, package: &'static str },
    #[error("{program} failed ({status}): {output}")]
    ProgramFailed { program: &'static str, status: std::process::ExitStatus, output: String },
    #[error("{program} was stopped after {} s; check the health of the disk", limit.as_secs())]
    ProgramTimedOut { program: &'static str, limit: Duration },
    #[error(
        "the kernel refused the mount option {option:?} ({reason}); \
         remove it, or see `man 5 {filesystem}` for the valid ones"
    )]
    MountOptionRefused { option: String, filesystem: &'static str, reason: String },
    #[error(
        "the filesystem was thawed before the copy was done, by somebody else or at the limit of \
         {} s, so the copy was discarded; try again, or stop the workload first",
        limit.as_secs()
    )]
    FreezeEnded { limit: Duration },
    #[error("{device:?} does not answer; check the disk, or the server that it is on")]
    NoAnswer { device: PathBuf },
    #[error("{device:?} is still open")]
    DeviceBusy { device: PathBuf },
    #[error("all of the loop devices {numbers:?} are taken by others; detach one of them")]
    NoLoopSlot { numbers: Vec<u32> },
}

/// Returns what an operator can do about an error that the kernel gave only as a number.
fn remedy(error: &io::Error) -> &'static str {
    let Some(errno) = Errno::from_io_error(error) else { return "" };
    match errno {
        Errno::NOSPC | Errno::DQUOT => {
            "; free space or inodes on its filesystem (`df -h`, `df -i`)"
        }
        Errno::ROFS => "; look in `dmesg` for a disk error, and mount its filesystem read-write",
        Errno::IO | Errno::NXIO | Errno::NODEV => "; check the disk, and look in `dmesg`",
        Errno::UCLEAN | Errno::BADMSG => "; the filesystem is damaged, so unmount and repair it",
        Errno::PERM | Errno::ACCESS => {
            "; run as root or in a privileged container, and check for an immutable file (`lsattr`)"
        }
        Errno::MFILE | Errno::NFILE => "; raise the limit on open files",
        Errno::NOMEM | Errno::AGAIN => "; raise the limits on memory and processes, and try again",
        Errno::BUSY => "; find what uses it with `fuser -vm`, and try again",
        Errno::NOENT | Errno::NOTDIR | Errno::ISDIR | Errno::EXIST | Errno::LOOP => {
            "; check what is at that path"
        }
        _ => "; `dmesg` may have the kernel's reason",
    }
}

impl HostError {
    fn errno(&self) -> Option<Errno> {
        match self {
            Self::Call { source, .. } => Errno::from_io_error(source),
            _ => None,
        }
    }

    /// Returns whether the kernel or a program declined the request, as opposed to failing at it.
    pub fn is_refusal(&self) -> bool {
        let declined = [Errno::INVAL, Errno::PERM, Errno::FBIG, Errno::NOSPC, Errno::OPNOTSUPP];
        matches!(self, Self::ProgramFailed { .. })
            || self.errno().is_some_and(|errno| declined.contains(&errno))
    }

    /// Returns whether a mount failed because of what the kernel found on the device.
    pub fn is_damaged_filesystem(&self) -> bool {
        matches!(self, Self::Call { action: "mount", .. })
            && matches!(self.errno(), Some(Errno::UCLEAN | Errno::BADMSG | Errno::INVAL))
    }

    /// Returns whether a program was ended by a signal, as happens when it runs out of memory.
    pub fn is_killed_program(&self) -> bool {
        matches!(self, Self::ProgramFailed { status, .. } if status.code().is_none())
    }

    /// Returns the kernel's or the program's own message, without the remedy.
    pub fn cause(&self) -> String {
        if let Self::Call { source, .. } = self { source.to_string() } else { self.to_string() }
    }

    /// Returns the message without the general remedy, for a caller that knows a better one.
    pub fn without_remedy(&self) -> String {
        match self {
            Self::Call { action, subject, source } => {
                format!("cannot {action} {subject:?}: {source}")
            }
            other => other.to_string(),
        }
    }

    pub fn is_failed_thaw(&self) -> bool {
        matches!(self, Self::Call { action: "thaw", .. })
    }

    pub fn is_missing(&self) -> bool {
        matches!(self.errno(), Some(Errno::NOENT | Errno::NOTDIR))
    }

    pub fn is_busy(&self) -> bool {
        self.errno() == Some(Errno::BUSY)
    }

    pub fn is_read_only(&self) -> bool {
        self.errno() == Some(Errno::ROFS)
    }

    pub fn is_failed_io(&self) -> bool {
        self.errno() == Some(Errno::IO)
    }

    pub fn is_out_of_space(&self) -> bool {
        matches!(self.errno(), Some(Errno::NOSPC | Errno::DQUOT))
    }
}
