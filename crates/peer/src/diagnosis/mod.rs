//! What doctor finds.

mod installation;

use std::collections::HashSet;
use std::time::Duration;

use tonic::Status;

pub use self::installation::of_installation;
use crate::proto::Finding;

/// Longer than a volume's ordinary set-up or teardown shows.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(3);

/// What an agent runs when the controller asks for its findings.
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

    /// The same for the same fault, from one look to the next.
    pub fn key(&self) -> (String, String, String) {
        (self.kind.clone(), self.subject.clone(), self.pod.clone())
    }
}

/// The findings that two looks, a moment apart, both give.
pub async fn lasting<F: Future<Output = Result<Vec<Finding>, E>>, E>(
    look: impl Fn() -> F,
) -> Result<Vec<Finding>, E> {
    let first: HashSet<_> = look().await?.iter().map(Finding::key).collect();
    if first.is_empty() {
        return Ok(Vec::new());
    }
    tokio::time::sleep(LOOK_AGAIN_AFTER).await;
    Ok(look().await?.into_iter().filter(|finding| first.contains(&finding.key())).collect())
}
