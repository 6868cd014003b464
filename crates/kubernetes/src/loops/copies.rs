//! The copies of availability volumes on a node, held against their PVs.

use holdfast_control::{Member, migration};
use holdfast_peer::proto::VolumeReport;

use crate::error::Result;
use crate::facts::Volume;
use crate::loops::context::Context;
use crate::owner_record::{self, Tenure};

/// `name` and `cached` are of the copy's PV.
pub async fn settle_copy(
    cx: &Context,
    member: &Member,
    copy: &VolumeReport,
    name: &str,
    cached: &Tenure,
) -> Result<()> {
    if migration::is_settled(member, copy, cached.ownership, &cached.timeouts) {
        return Ok(());
    }
    let Some(object) = cx.volume_api().get_opt(name).await? else { return Ok(()) };
    let (tenure, claim) =
        Volume::of(&object).map(|volume| (volume.tenure, volume.claim)).unwrap_or_default();
    let Some(Tenure { id, ownership, timeouts, .. }) = tenure.filter(|now| now.id == cached.id)
    else {
        return Ok(());
    };
    // The PV was read after the copy was, and its epoch never falls but by a restore.
    if copy.is_ahead_of(ownership.epoch) {
        let message = migration::out_of_date(&member.node);
        match cx.read_claim(&claim.unwrap_or_default()).await? {
            Some(claim) => cx.events.warning(&claim, "VolumeOwnerOutOfDate", message),
            None => cx.events.warning(&object, "VolumeOwnerOutOfDate", message),
        }
        return Ok(());
    }
    let swap = async |next| {
        migration::refuse_if_out_of_date(&cx.directory, id, ownership).await?;
        Ok(owner_record::swap(&cx.client, &object, next, None).await?)
    };
    let stalled_after = cx.settings.orphan_grace_period;
    Ok(migration::settle_copy(member, copy, (id, ownership, &timeouts), stalled_after, swap)
        .await?)
}
