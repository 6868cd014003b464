//! This module finds the former claims of volumes, and ends a quarantine early.

use holdfast_control::report::VolumeRow;

use super::agents::Inventory;
use super::plan::search_hint;
use crate::error::{Error, Result};
use crate::overview::Overview;

impl Overview {
    /// Fills in the former claims, which only the agents' Pods reveal. They stay empty for a user
    /// who may not run commands there.
    pub(crate) async fn name_former_claims(&self, rows: &mut [VolumeRow]) {
        let has_unclaimed = |node: &str| {
            rows.iter().any(|row| row.phase.is_none() && row.node.as_deref() == Some(node))
        };
        if rows.iter().all(|row| row.phase.is_some()) {
            return;
        }
        let copies = Inventory::take(self, has_unclaimed).await.unwrap_or_default().copies;
        for row in rows.iter_mut().filter(|row| row.phase.is_none()) {
            let copy = copies.iter().find(|copy| copy.id.to_string() == row.id);
            row.former_claim = copy.and_then(|copy| Some(copy.claim()?.to_string()));
        }
    }

    /// Destroys a volume or a copy that is in quarantine, and returns its node.
    pub async fn purge(&self, id: &str) -> Result<String> {
        let inventory = Inventory::take(self, |_| true).await?;
        let refuse = |why| Err(Error::NotPurged(why));
        let mut copies = inventory.copies.iter().filter(|copy| copy.id.to_string() == id);
        let Some(copy) = copies.find(|copy| copy.quarantined_until.is_some()) else {
            let hint = search_hint(&inventory);
            return refuse(format!("nothing with the id {id:?} is in quarantine; {hint}"));
        };
        if let Some(name) = self.handles().await?.get(id) {
            return refuse(format!("the PV {name} names it; delete that first"));
        }
        copy.end_quarantine(self).await.map(|()| copy.agent.node.clone())
    }
}
