//! A snapshot can take longer than its caller waits. If it then fails, the caller's retry would
//! begin it again and never learn why, so the failure is kept for that retry.

use std::time::Duration;

use holdfast_host::ExpiringMap;
use holdfast_model::NameKey;
use tonic::Code;

use crate::codes::{Failure, Kind, Result, status_of};

/// Callers back off for up to five minutes between retries.
const KEPT_FOR: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct LateFailures(ExpiringMap<NameKey, String>);

impl LateFailures {
    /// Runs `take`, unless an earlier attempt with this key has failed and nobody has been told.
    pub(crate) fn report_or<T>(
        &self,
        key: NameKey,
        take: impl FnOnce() -> holdfast_engine::Result<T>,
    ) -> Result<T> {
        if let Some(cause) = self.0.get(&key) {
            self.0.remove(&key);
            // The code is not a final one, since yet another attempt may have begun meanwhile.
            return Err(Failure::new(Code::Unavailable, format!("the last try failed: {cause}")));
        }
        let outcome = take();
        if let Err(error) = &outcome
            && holdfast_engine::is_cancelled()
            && status_of(Kind::Create, error).code() != Code::Aborted
        {
            self.0.insert(key, error.to_string(), KEPT_FOR);
        }
        Ok(outcome?)
    }
}

#[cfg(test)]
mod tests {
    use holdfast_engine::{Error, on_behalf_of};
    use tokio_util::sync::CancellationToken;

    use super::*;

    #[test]
    fn a_failure_that_nobody_waited_for_is_reported_once() {
        let (late, key) = (LateFailures::default(), NameKey::of_snapshot("s"));
        let gone = CancellationToken::new();
        gone.cancel();
        let retry = |key| late.report_or(key, || Ok(())).map_err(|e| e.into_status(Kind::Create));

        late.report_or::<()>(key, || Err(Error::CopyDiffers)).unwrap_err();
        on_behalf_of(gone.clone(), || late.report_or::<()>(key, || Err(Error::Busy))).unwrap_err();
        retry(key).unwrap();

        on_behalf_of(gone, || late.report_or::<()>(key, || Err(Error::CopyDiffers))).unwrap_err();
        retry(NameKey::of_snapshot("other")).unwrap();
        assert!(retry(key).unwrap_err().message().contains("check this node's disk"));
        retry(key).unwrap();
    }
}
