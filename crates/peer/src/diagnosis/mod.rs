//! This module produces the findings of `holdfast doctor`.

mod installation;

use std::collections::HashSet;
use std::time::Duration;

use tonic::Status;

pub use self::installation::of_installation;
use crate::proto::Finding;

/// The delay outlasts the transient states of an ordinary mount or unmount.
const RECHECK_AFTER: Duration = Duration::from_secs(3);

/// An agent runs this when the controller asks for its findings.
#[tonic::async_trait]
pub trait Examiner: Send + Sync {
    async fn examine(&self) -> Result<Vec<Finding>, Status>;
}

impl Finding {
    pub fn new(
        kind: &str,
        subject: impl AsRef<str>,
        evidence: impl AsRef<str>,
        remedy: impl AsRef<str>,
    ) -> Self {
        Self {
            kind: kind.to_owned(),
            subject: subject.as_ref().to_owned(),
            evidence: evidence.as_ref().to_owned(),
            remedy: remedy.as_ref().to_owned(),
            ..Self::default()
        }
    }

    /// Returns a key that stays the same for one fault from one check to the next.
    pub fn key(&self) -> (String, String, String) {
        (self.kind.clone(), self.subject.clone(), self.pod.clone())
    }
}

/// Runs `check` twice, a moment apart, and returns the findings that both runs report.
pub async fn lasting<F: Future<Output = Result<Vec<Finding>, E>>, E>(
    check: impl Fn() -> F,
) -> Result<Vec<Finding>, E> {
    let first: HashSet<_> = check().await?.iter().map(Finding::key).collect();
    if first.is_empty() {
        return Ok(Vec::new());
    }
    tokio::time::sleep(RECHECK_AFTER).await;
    Ok(check().await?.into_iter().filter(|finding| first.contains(&finding.key())).collect())
}
