//! The controller shows a move's progress in an annotation of each of its claims.
//!
//! Programs rely on this type as JSON: fields may be added, never changed or removed.

use std::fmt;
use std::time::Duration;

use holdfast_model::text::{duration, size};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// A node has as many moves as it may.
    #[default]
    Waiting,
    /// The data is being copied while the workload runs.
    Copying,
    /// The workload is being stopped, and the rest is being copied.
    Stopping,
    /// The ownership has been swapped, so the move can no longer be cancelled.
    Switching,
    Moved,
    Failed,
    Cancelled,
}

impl Phase {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Moved | Self::Failed | Self::Cancelled)
    }

    /// Returns whether a new Pod with the claim must wait.
    pub(crate) fn holds_pods(self) -> bool {
        matches!(self, Self::Stopping | Self::Switching)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub phase: Phase,
    /// This claim, in the same namespace, has the request.
    pub requested_by: String,
    pub from: Option<String>,
    pub to: Option<String>,
    /// This says what the move waits for, or why it has failed.
    pub message: Option<String>,
    /// The figures cover all of the volumes that move together.
    pub total_bytes: u64,
    pub left_bytes: u64,
    pub bytes_per_second: Option<u64>,
    pub seconds_left: Option<u64>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
}

impl Status {
    pub(crate) const ANNOTATION: &str = "holdfast.csi/move-status";

    pub(crate) fn of(claim: &PersistentVolumeClaim) -> Option<Self> {
        serde_json::from_str(claim.annotations().get(Self::ANNOTATION)?).ok()
    }

    /// Returns whether a move of the claim has failed within this time.
    pub(crate) fn has_failed_within(&self, span: Duration) -> bool {
        self.phase == Phase::Failed && self.ended_at.is_some_and(|at| crate::time_since(at) < span)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let way = match (&self.from, &self.to) {
            (Some(from), Some(to)) if from == to => format!(" to another pool of {to}"),
            (Some(from), Some(to)) => format!(" from {from} to {to}"),
            _ => String::new(),
        };
        match self.phase {
            Phase::Waiting => write!(formatter, "the move waits")?,
            Phase::Copying | Phase::Stopping => {
                let done = size::rough(self.total_bytes.saturating_sub(self.left_bytes));
                write!(formatter, "copying{way}: {done} of {}", size::rough(self.total_bytes))?;
            }
            Phase::Switching => write!(formatter, "finishing the move{way}")?,
            Phase::Moved if way.is_empty() => write!(formatter, "nothing was moved")?,
            Phase::Moved => write!(formatter, "moved{way}")?,
            Phase::Failed => write!(formatter, "the move{way} has failed")?,
            Phase::Cancelled => write!(formatter, "the move{way} was cancelled")?,
        }
        if let Some((rate, seconds)) = self.bytes_per_second.zip(self.seconds_left) {
            let left = duration::exact(Duration::from_secs(seconds.max(1)));
            write!(formatter, ", {}/s, {left} left", size::rough(rate))?;
        }
        self.message.iter().try_for_each(|message| write!(formatter, "; {message}"))
    }
}
