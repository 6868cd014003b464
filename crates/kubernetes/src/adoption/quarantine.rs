//! Naming the claims that volumes once had, and ending a quarantine early.

use holdfast_control::report::VolumeRow;

use super::agents::Survey;
use super::plan::look_further;
use crate::error::{Error, Result};
use crate::overview::Overview;

impl Overview {
    /// Only the agents' Pods tell these names. A user who may not run commands there goes without.
    pub(crate) async fn name_former_claims(&self, rows: &mut [VolumeRow]) {
        let has_unclaimed = |node: &str| {
            rows.iter().any(|row| row.phase.is_none() && row.node.as_deref() == Some(node))
        };
        if rows.iter().all(|row| row.phase.is_some()) {
            return;
        }
        let copies = Survey::take(self, has_unclaimed).await.unwrap_or_default().copies;
        for row in rows.iter_mut().filter(|row| row.phase.is_none()) {
            let copy = copies.iter().find(|copy| copy.id.to_string() == row.id);
            row.former_claim = copy.and_then(|copy| Some(copy.claim()?.to_string()));
        }
    }

    /// Destroys a volume or a copy that is in quarantine, and returns its node.
    pub async fn purge(&self, id: &str) -> Result<String> {
        let survey = Survey::take(self, |_| true).await?;
        let refuse = |why| Err(Error::NotPurged(why));
        let mut copies = survey.copies.iter().filter(|copy| copy.id.to_string() == id);
        let Some(copy) = copies.find(|copy| copy.quarantined_until.is_some()) else {
            return refuse(format!(
                "nothing with the id {id:?} is in quarantine; {}",
                look_further(&survey)
            ));
        };
        if let Some(name) = self.handles().await?.get(id) {
            return refuse(format!("the PV {name} names it; delete that first"));
        }
        copy.end_quarantine(self).await.map(|()| copy.agent.node.clone())
    }
}
