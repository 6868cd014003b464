//! Choosing the node for a volume that a CSI caller asks for.

use std::cmp::Reverse;

use futures_util::future::{join_all, try_join_all};
use holdfast_csi::v1::{CreateVolumeRequest, TopologyRequirement, Volume};
use holdfast_model::Source;
use holdfast_peer::proto::Room;
use holdfast_peer::{CallError, CallResult, Cause};
use tonic::Code;

use super::Router;
use crate::{Member, Unroutable, placement};

impl Router {
    /// Gives the node too. `lender` is the one that has the request's source, if the caller knows.
    pub async fn create(
        &self,
        request: CreateVolumeRequest,
        lender: Option<Member>,
    ) -> CallResult<(Member, Volume)> {
        let router = self.clone();
        // A task of its own keeps the turn if the caller gives up.
        let created = tokio::spawn(async move { router.create_in_turn(request, lender).await });
        created.await.map_err(|error| Cause::Other(Code::Internal).error(error))?
    }

    async fn create_in_turn(
        &self,
        request: CreateVolumeRequest,
        lender: Option<Member>,
    ) -> CallResult<(Member, Volume)> {
        let source = holdfast_csi::create_request(&request)?.source;
        let lender = match (source, lender) {
            (None, _) => Ok(None),
            (Some(source), Some(lender)) => Ok(Some((source.id(), lender))),
            (Some(Source::Snapshot(id)), None) => {
                self.directory.holder(id).map(|lender| Some((id, lender))).map_err(CallError::from)
            }
            (Some(Source::Volume(id)), None) => {
                self.holder(&id.to_string()).await.map(|lender| Some((id, lender)))
            }
        };
        let ask = async |member: &Member| {
            if let Ok(Some((id, lender))) = &lender {
                member.expect(*id, lender).await?;
            }
            let volume = match self.makes_provisional {
                true => member.reserve(vec![request.clone()]).await?.pop(),
                false => member.answer(member.csi().create_volume(request.clone())).await?.volume,
            };
            Ok::<_, CallError>((member.clone(), volume.unwrap_or_default()))
        };
        let mut uncertain = self.turn_for(&request.name).lock_owned().await;
        let earlier = uncertain.as_ref().map(|node| self.directory.member(node));
        if let Some(Err(silent @ Unroutable::Unreachable { .. })) = earlier {
            return Err(silent.into());
        }
        let mut note = |member: &Member, outcome: &CallResult<_>| {
            *uncertain =
                outcome.as_ref().is_err_and(CallError::is_uncertain).then(|| member.node.clone());
        };
        let members = self.directory.members();
        let found =
            try_join_all(members.iter().map(|member| member.has_volume_named(&request.name)));
        if let Some((holder, _)) = members.iter().zip(found.await?).find(|(_, exists)| *exists) {
            // It may be done, and its source gone.
            let outcome = ask(holder).await;
            note(holder, &outcome);
            return outcome;
        }
        let near = lender.clone()?.map(|(_, lender)| lender.node);
        let mut refusals = Vec::new();
        for (member, obstacle) in candidates(&members, &request, near).await {
            let why = match obstacle {
                Some(obstacle) => obstacle,
                None => match ask(member).await {
                    Err(full) if full.cause == Cause::NodeUnsuitable => full.to_string(),
                    outcome => {
                        note(member, &outcome);
                        return outcome;
                    }
                },
            };
            refusals.push((member.node.clone(), why));
        }
        let reasons = placement::summarize(&refusals);
        Err(Cause::NodeUnsuitable.error(format!("the volume fits on no node ({reasons})")))
    }
}

/// The nodes within the requisite topology: the preferred first, then the one that has the source,
/// then those with most room.
async fn candidates<'a>(
    members: &'a [Member],
    request: &CreateVolumeRequest,
    near: Option<String>,
) -> Vec<(&'a Member, Option<String>)> {
    let TopologyRequirement { requisite, preferred } =
        request.accessibility_requirements.clone().unwrap_or_default();
    let allowed = members
        .iter()
        .filter(|member| requisite.is_empty() || member.topology().is_within(&requisite));
    let parameters = &request.parameters.clone().into_iter().collect();
    let mut measured = join_all(allowed.map(|member| async move {
        let room = member.measure(parameters).await;
        (
            member,
            room.unwrap_or_else(|status| Room {
                obstacle: status.to_string(),
                ..Default::default()
            }),
        )
    }))
    .await;
    measured.sort_by_cached_key(|(member, room)| {
        let here = member.topology();
        let rank = preferred.chunks(1).position(|place| here.is_within(place));
        (
            rank.unwrap_or(usize::MAX),
            near.as_ref() != Some(&member.node),
            Reverse(room.available_bytes),
        )
    });
    measured
        .into_iter()
        .map(|(member, room)| (member, Some(room.obstacle).filter(|why| !why.is_empty())))
        .collect()
}
