//! A [`CallError`] says why a call between Holdfast's processes failed, in the terms on which
//! callers act. This file maps each cause to its gRPC code.

use tonic::{Code, Response, Status};

pub type CallResult<T> = Result<T, CallError>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The other end cannot be reached, so the call may have taken effect or not.
    NoAnswer,
    /// The work is still in progress, or another caller came first.
    TryAgain,
    /// This node cannot take the volume, and another might.
    NodeUnsuitable,
    NotFound,
    /// The request is at fault, and nothing was changed.
    Invalid,
    SizeOutOfRange,
    /// The call would work if somebody changed the state of the volume or the node first.
    Refused,
    Denied,
    /// The other end is of an earlier release.
    Unsupported,
    Other(Code),
}

const CODES: [(Cause, Code); 9] = [
    (Cause::NoAnswer, Code::Unavailable),
    (Cause::TryAgain, Code::Aborted),
    (Cause::NodeUnsuitable, Code::ResourceExhausted),
    (Cause::NotFound, Code::NotFound),
    (Cause::Invalid, Code::InvalidArgument),
    (Cause::SizeOutOfRange, Code::OutOfRange),
    (Cause::Refused, Code::FailedPrecondition),
    (Cause::Denied, Code::PermissionDenied),
    (Cause::Unsupported, Code::Unimplemented),
];

impl Cause {
    pub fn error(self, message: impl ToString) -> CallError {
        CallError { cause: self, message: message.to_string() }
    }

    pub fn code(self) -> Code {
        let other = if let Self::Other(code) = self { code } else { Code::Unknown };
        CODES.iter().find(|(cause, _)| *cause == self).map_or(other, |(_, code)| *code)
    }
}

impl CallError {
    /// Returns whether the other end may still be doing what was asked.
    pub fn is_uncertain(&self) -> bool {
        use Code::{Aborted, Cancelled, DeadlineExceeded, Unavailable, Unknown};
        matches!(self.cause.code(), Aborted | Cancelled | DeadlineExceeded | Unavailable | Unknown)
    }
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        let known = CODES.iter().find(|(_, code)| *code == status.code());
        known.map_or(Cause::Other(status.code()), |(cause, _)| *cause).error(status.message())
    }
}

impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        Self::new(error.cause.code(), error.message)
    }
}

/// Turns an outcome into the answer to a gRPC call.
pub fn respond<T>(outcome: CallResult<T>) -> Result<Response<T>, Status> {
    Ok(Response::new(outcome?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_is_passed_on_unchanged() {
        for code in (1..=16).map(Code::from_i32) {
            let status = Status::from(CallError::from(Status::new(code, "why")));
            assert_eq!((status.code(), status.message()), (code, "why"));
        }
    }
}
