use std::path::PathBuf;

use holdfast_host::HostError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("kubelet's directory {0:?} does not exist; give it with --kubelet-dir")]
    NoDirectory(PathBuf),
    #[error(
        "{0:?} is another place on the host, perhaps a link; set kubeletDir to kubelet's real directory"
    )]
    OtherDirectory(PathBuf),
    #[error(
        "the node's processes cannot be seen from this container; give it the host's PID namespace (hostPID: true)"
    )]
    NoHostPid,
    #[error("the driver {0} is not registered with kubelet, or does not answer; start it")]
    NoDriver(String),
    #[error("the driver refused {call}: {}", .status.message())]
    Refused { call: &'static str, status: Box<tonic::Status> },
    #[error("{0:?} is still mounted")]
    StillMounted(PathBuf),
    #[error("{0:?} holds files that are in no volume; move them away")]
    NotEmpty(PathBuf),
    #[error("kubelet has written {0:?} again, so it is setting the volume up")]
    Rewritten(PathBuf),
    #[error("a look at the node was cut short: {0}")]
    Task(#[from] tokio::task::JoinError),
    #[error(transparent)]
    Pool(#[from] holdfast_pools::PoolError),
    #[error(transparent)]
    Host(#[from] HostError),
}
