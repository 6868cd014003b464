use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, HostError>;

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error("cannot {action} {subject:?}: {source}")]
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
    #[error("{device:?} is still open")]
    DeviceBusy { device: PathBuf },
    #[error("all of the loop devices {numbers:?} are taken by others; detach one of them")]
    NoLoopSlot { numbers: Vec<u32> },
}

impl HostError {
    fn errno(&self) -> Option<Errno> {
        match self {
            Self::Call { source, .. } => Errno::from_io_error(source),
            _ => None,
        }
    }

    /// Whether the kernel or a program declined the request, as opposed to failing at it.
    pub fn is_refusal(&self) -> bool {
        let declined = [Errno::INVAL, Errno::PERM, Errno::FBIG, Errno::NOSPC, Errno::OPNOTSUPP];
        matches!(self, Self::ProgramFailed { .. })
            || self.errno().is_some_and(|errno| declined.contains(&errno))
    }

    pub fn is_failed_io(&self) -> bool {
        self.errno() == Some(Errno::IO)
    }

    pub fn is_out_of_space(&self) -> bool {
        matches!(self.errno(), Some(Errno::NOSPC | Errno::DQUOT))
    }
}
