use std::path::PathBuf;

use holdfast_model::versioned::FormatError;
use holdfast_peer::link::LinkError;
use holdfast_peer::{CallError, Cause};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not set; run this as a task, from the job files in deploy/nomad")]
    NotInTask(&'static str),
    #[error("{name} cannot be used: {problem}")]
    BadSetting { name: &'static str, problem: String },
    #[error("Nomad cannot be reached at {address}: {why}; check NOMAD_ADDR, or Nomad's agent")]
    Unreachable { address: String, why: String },
    #[error(
        "Nomad does not let this token {0}; apply the policies in deploy/nomad, or check NOMAD_TOKEN"
    )]
    Forbidden(String),
    #[error("a controller or another command has just changed the same Nomad variable; try again")]
    Conflict,
    #[error("Nomad answered {code} to {call}: {message}")]
    Refused { call: String, code: u16, message: String },
    #[error("Nomad's answer to {0} cannot be read: {1}")]
    BadAnswer(String, serde_json::Error),
    #[error("the Nomad variable {0} {1}")]
    BadVariable(String, FormatError),
    #[error(
        "Holdfast's controller has not run in the namespace {0:?}; run its job, or give --namespace"
    )]
    NotInstalled(String),
    #[error("no controller can be reached; check the job holdfast-controller")]
    NoController,
    #[error(
        "{0:?} does not exist; give the task the identity block of deploy/nomad/node.nomad.hcl"
    )]
    NoIdentity(PathBuf),
    #[error("Nomad has no Holdfast volume {0:?}; see `holdfast nomad volumes`")]
    NoVolume(String),
    #[error("{0:?} is a volume in several namespaces; give it as NAMESPACE/ID")]
    Ambiguous(String),
    #[error("{0}")]
    NotMoved(String),
    #[error("{0}")]
    NotPromoted(String),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Host(#[from] holdfast_host::HostError),
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        match error {
            Error::Call(error) => error,
            Error::Conflict => Cause::TryAgain.error(error),
            Error::BadVariable(..) => Cause::Refused.error(error),
            _ => Cause::NoAnswer.error(error),
        }
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        CallError::from(error).into()
    }
}
