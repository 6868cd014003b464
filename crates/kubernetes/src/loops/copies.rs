//! The copies of availability volumes on a node, held against their PVs.

use holdfast_cluster::peer::VolumeReport;
use holdfast_cluster::{Member, handover};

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
        if handover::is_settled(member, copy, cached.ownership, &cached.timeouts) {
            return Ok(());
        }
        let Some(object) = self.volume_api().get_opt(name).await? else { return Ok(()) };
        let tenure = Volume::of(&object).and_then(|volume| volume.tenure);
        let Some(Tenure { id, ownership, timeouts, .. }) = tenure.filter(|now| now.id == cached.id)
        else {
            return Ok(());
        };
        let swap = async |next| Ok(tenure::swap(self.client, &object, next).await?);
        let stalled_after = self.controller.settings.orphan_grace_period;
        Ok(handover::settle_copy(member, copy, (id, ownership, &timeouts), stalled_after, swap)
            .await?)
    }
}
