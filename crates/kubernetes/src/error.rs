use holdfast_control::Unroutable;
use holdfast_model::text::BadValue;
use holdfast_model::versioned::FormatError;
use holdfast_peer::link::LinkError;
use holdfast_peer::{CallError, Cause, explain};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no Kubernetes cluster is configured ({0}); run this in a Pod, or set KUBECONFIG")]
    NoCluster(String),
    #[error("Kubernetes: {}", describe(.0))]
    Api(Box<kube::Error>),
    #[error("{0} is missing; install Holdfast's chart, or upgrade it to put that back")]
    NotInstalled(String),
    #[error("the controller has not published its authority yet; check that it runs")]
    NoAuthority,
    #[error("Holdfast's controller does not answer; check its Pods in the namespace {0}")]
    NoController(String),
    #[error("there is no claim {name:?} in the namespace {namespace:?}; check the name and -n")]
    NoSuchClaim { namespace: String, name: String },
    #[error("the claim {name} cannot be abandoned: {why}")]
    NotStranded { name: String, why: &'static str },
    #[error("{0}")]
    NotAdopted(String),
    #[error("{0}")]
    NotMoved(String),
    #[error("{0}")]
    NotRestored(String),
    #[error("{0}")]
    NotPromoted(String),
    #[error("the ConfigMap {0} {1}")]
    BadDocument(String, FormatError),
    #[error("{0}")]
    NotPurged(String),
    #[error("the cluster has no node {0:?}; see `kubectl get nodes`")]
    UnknownNode(String),
    #[error("the command in the agent's Pod on {node} failed: {why}")]
    Command { node: String, why: String },
    #[error("the cluster has no node {0:?}; give this node's name with --node-id")]
    NoSuchNode(String),
    #[error(
        "the node {0:?} is not this machine, by its boot id; check --node-id and the kubeconfig"
    )]
    OtherMachine(String),
    #[error("an object is malformed: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error(transparent)]
    Agent(#[from] CallError),
    #[error(transparent)]
    Size(#[from] BadValue),
    #[error(transparent)]
    Unroutable(#[from] Unroutable),
    #[error("{0}")]
    BadSource(String),
    #[error(transparent)]
    Link(#[from] LinkError),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Api(error.into())
    }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        match error {
            Error::Agent(status) => status,
            other => Cause::NoAnswer.error(other),
        }
    }
}

impl Error {
    pub(crate) fn has_status(&self, code: u16) -> bool {
        matches!(self, Self::Api(error) if matches!(&**error, kube::Error::Api(status) if status.code == code))
    }

    /// Returns the cause, if this is an agent's answer.
    pub(crate) fn cause(&self) -> Option<Cause> {
        if let Self::Agent(error) = self { Some(error.cause) } else { None }
    }

    /// Returns whether somebody else wrote the object first, which is routine.
    pub(crate) fn is_conflict(&self) -> bool {
        matches!(self, Self::Api(error) if matches!(&**error, kube::Error::Api(status) if status.is_conflict()))
    }
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => explain(other),
    }
}
