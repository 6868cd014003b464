//! Choosing the node for a volume that a CSI caller asks for.

use std::cmp::Reverse;

use futures_util::future::{join_all, try_join_all};
use holdfast_csi::v1::{CreateVolumeRequest, CreateVolumeResponse, TopologyRequirement};
use tonic::{Code, Status};

use super::Router;
use crate::peer::Room;
use crate::{Member, Unroutable, is_uncertain, placement};

impl Router {
    pub(super) async fn create(
        &self,
        request: CreateVolumeRequest,
    ) -> Result<CreateVolumeResponse, Status> {
        holdfast_csi::create_request(&request)?;
        let mut uncertain = self.creating.lock().await;
        match uncertain.get(&request.name).map(|node| self.directory.member(node)) {
            Some(Err(silent @ Unroutable::Unreachable { .. })) => return Err(silent.into()),
            _ => uncertain.remove(&request.name),
        };
        let members = self.directory.members();
        let found =
            try_join_all(members.iter().map(|member| member.has_volume_named(&request.name)));
        if let Some((holder, _)) = members.iter().zip(found.await?).find(|(_, exists)| *exists) {
            return holder.answer(holder.csi().create_volume(request)).await;
        }
        let mut refusals = Vec::new();
        for (member, obstacle) in candidates(&members, &request).await {
            let why = match obstacle {
                Some(obstacle) => obstacle,
                None => match member.answer(member.csi().create_volume(request.clone())).await {
                    Err(full) if full.code() == Code::ResourceExhausted => {
                        full.message().to_owned()
                    }
                    outcome => {
                        if outcome.as_ref().is_err_and(is_uncertain) {
                            uncertain.insert(request.name, member.node.clone());
                        }
                        return outcome;
                    }
                },
            };
            refusals.push((member.node.clone(), why));
        }
        let reasons = placement::summarize(&refusals);
        Err(Status::resource_exhausted(format!("the volume fits on no node ({reasons})")))
    }
}

/// The nodes within the requisite topology: the preferred first, then those with most room.
async fn candidates<'a>(
    members: &'a [Member],
    request: &CreateVolumeRequest,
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
                obstacle: status.message().to_owned(),
                ..Default::default()
            }),
        )
    }))
    .await;
    measured.sort_by_cached_key(|(member, room)| {
        let here = member.topology();
        let rank = preferred.chunks(1).position(|place| here.is_within(place));
        (rank.unwrap_or(usize::MAX), Reverse(room.available_bytes))
    });
    measured
        .into_iter()
        .map(|(member, room)| (member, Some(room.obstacle).filter(|why| !why.is_empty())))
        .collect()
}
