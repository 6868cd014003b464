use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use holdfast_host::HostError;
use holdfast_model::parameters::ParameterError;
use holdfast_model::text::BadValue;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Holdfast needs root, to attach loop devices and mount them; run it with sudo")]
    NeedsRoot,
    #[error("the config file {path:?}: {problem}")]
    ConfigFile { path: PathBuf, problem: String },
    #[error("the passphrase file {path:?}: {problem}")]
    PassphraseFile { path: PathBuf, problem: String },
    #[error("the pool {0} is given twice; give each pool a name of its own")]
    PoolTwice(String),
    #[error("the pools {0} and {1} have one location; give each its own")]
    PoolsOverlap(String, String),
    #[error("cannot listen at {address}: {source}; choose another {flag}")]
    Listen { address: SocketAddr, source: io::Error, flag: &'static str },
    #[error(
        "the node is not safe to switch off: {0} of its volumes are in use, or would restart empty"
    )]
    NotSafeToStop(usize),
    #[error("the node is not safe to wipe: it has data that no other node has, or may have")]
    NotSafeToWipe,
    #[error("{0}")]
    MoveEnded(String),
    #[error(
        "the controller has not taken up the request, which stays on the claim; check that it runs, and is of this release"
    )]
    MoveNotTakenUp,
    #[error("volumes or nodes that were left as they are: {0}")]
    NotAllAdopted(usize),
    #[error("{name:?} fits several backups, or volumes of one; give one of the ids {ids}")]
    AmbiguousBackup { name: String, ids: String },
    #[error("{0:?} is a backup of several volumes, which is deleted only whole; give its name")]
    PartOfBackup(String),
    #[error(
        "the repository is damaged; `restic repair` can drop what is lost, and later backups then upload it again"
    )]
    DamagedRepository,
    #[error("findings that are not fixed: {0}")]
    Findings(usize),
    #[error("nothing was changed; type the name, or pass --yes")]
    NotConfirmed,
    #[error("Nomad has given no CSI socket; give the task a csi_plugin block, or pass --endpoint")]
    NoEndpoint,
    #[error("cannot start: {0}")]
    Start(io::Error),
    #[error("cannot write the output: {0}")]
    Output(io::Error),
    #[error(
        "cannot write the manual pages to {directory:?}: {source}; give a directory that exists"
    )]
    ManPages { directory: PathBuf, source: io::Error },
    #[error("the volume is not mounted by `holdfast volume mount`, but is at {0:?}; name the path")]
    MountedByAnother(PathBuf),
    #[error("the volume exists, but the passphrase does not open it; a copy has its source's")]
    CreatedButLocked,
    #[error("the volume has grown, but its filesystem has not yet: {0}")]
    FilesystemNotGrown(holdfast_engine::Error),
    #[error(transparent)]
    BadValue(#[from] BadValue),
    #[error(transparent)]
    Parameter(#[from] ParameterError),
    #[error(transparent)]
    Engine(#[from] holdfast_engine::Error),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Serve(#[from] holdfast_csi::ServeError),
    #[error(transparent)]
    Link(#[from] holdfast_peer::link::LinkError),
    #[error(transparent)]
    Nomad(#[from] holdfast_nomad::Error),
    #[error(transparent)]
    HostVolume(#[from] holdfast_nomad::host_volume::Error),
    #[error(transparent)]
    Kubelet(#[from] holdfast_kubelet::Error),
    #[error(transparent)]
    Kubernetes(#[from] holdfast_kubernetes::Error),
}
