//! The copies of availability volumes on a node: settling those that are behind, and calling off
//! moves that nobody wants any more.

use holdfast_cluster::Member;
use holdfast_cluster::peer::VolumeReport;
use holdfast_engine::Holding;

use super::Loops;
use crate::error::Result;
use crate::facts::Volume;
use crate::failover::tenure::{self, Tenure};

impl Loops<'_> {
    /// `name` and `cached` are of the copy's PV.
    pub(super) async fn settle_copy(
        &self,
        member: &Member,
        copy: &VolumeReport,
        name: &str,
        cached: &Tenure,
    ) -> Result<()> {
        let is_home = member.pools().any(|pool| pool == cached.ownership.pool);
        let has_timeouts = cached
            .timeouts
            .to_text()
            .iter()
            .all(|(key, value)| copy.timeouts.get(key) == Some(value));
        if is_home && has_timeouts && copy.state == "ready" && copy.epoch == cached.ownership.epoch
        {
            return Ok(());
        }
        let Some(object) = self.volume_api().get_opt(name).await? else { return Ok(()) };
        let tenure = Volume::of(&object).and_then(|volume| volume.tenure);
        let Some(Tenure { id, ownership, timeouts, .. }) = tenure.filter(|now| now.id == cached.id)
        else {
            return Ok(());
        };
        let holding = member.settle(id, ownership, &timeouts).await?;
        // A stage that wants it asks every few seconds.
        let is_stalled =
            copy.idle_seconds > self.controller.settings.orphan_grace_period.as_secs().max(30);
        if is_stalled && matches!(holding, Holding::Sealed(_) | Holding::Incoming(..)) {
            tracing::info!(volume = %id, "calling off a move that no Pod waits for");
            tenure::swap(self.client, &object, ownership.renewed()).await?;
            member.settle(id, ownership.renewed(), &timeouts).await?;
        }
        Ok(())
    }
}
