//! This module asks for the moves of all that a node holds, and counts how they fare.

use std::collections::{HashMap, HashSet};

use holdfast_csi::DRIVER_NAME;
use holdfast_csi::topology::pool_of_key;
use holdfast_model::VolumeId;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use serde_json::json;
use uuid::Uuid;

use super::Overview;
use super::moves::status_of;
use crate::api;
use crate::error::Result;
use crate::facts::Volume;
use crate::group_snapshot_api::VolumeGroupSnapshotContent;
use crate::moves::snapshot::{MOVE_ERROR, MOVE_TO, OTHER_POOL, is_moving, pool_in, pool_of};
use crate::moves::{Phase, Request};
use crate::owner_record::{self, STANDBY_LEAVES};
use crate::reconcilers::Content;
use crate::snapshot_api::VolumeSnapshotContent;
use crate::watch::key_of;

/// The controller limits the moves of volumes itself.
const SNAPSHOTS_AT_ONCE: usize = 2;

pub struct Evacuation<'a> {
    cluster: &'a Overview,
    request: Request,
    pools: Vec<Uuid>,
    /// A move has been asked for, or seen in progress, for the objects with these UIDs.
    asked: HashSet<Option<String>>,
}

#[derive(Default)]
pub struct Tally {
    /// This many volumes, standbys and snapshots have yet to leave, and may do so.
    pub moving: usize,
    pub left_bytes: u64,
    /// This is the status of one move that has something to say.
    pub news: Option<String>,
    /// Each of these says why something stays.
    pub failures: Vec<String>,
    snapshots_in_flight: usize,
}

impl Overview {
    /// Cordons the node, so that no Pod and no volume goes there meanwhile.
    pub async fn begin_evacuation(
        &self,
        name: &str,
        evicts_bare_pods: bool,
    ) -> Result<Evacuation<'_>> {
        let node = self.require_node(Some(name)).await?.unwrap_or_default();
        api::patch::<Node>(&api::all(&self.0), &node, json!({"spec": {"unschedulable": true}}))
            .await?;
        Ok(Evacuation {
            cluster: self,
            request: Request { evicts_bare_pods, ..Request::elsewhere() },
            pools: node.labels().keys().filter_map(|key| pool_of_key(key)).collect(),
            asked: HashSet::new(),
        })
    }
}

fn unless_conflict(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.is_conflict() => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

impl Evacuation<'_> {
    /// Asks once for the move of each claim, standby and snapshot that is still on the node.
    pub async fn advance(&mut self) -> Result<Tally> {
        let mut tally = Tally::default();
        self.advance_claims(&mut tally).await?;
        self.advance_standbys(&mut tally).await?;
        self.advance_contents::<VolumeGroupSnapshotContent>(&mut tally, |_| true).await?;
        let is_single = |content: &VolumeSnapshotContent| !content.is_group_member();
        self.advance_contents(&mut tally, is_single).await?;
        Ok(tally)
    }

    async fn advance_claims(&mut self, tally: &mut Tally) -> Result<()> {
        let client = &self.cluster.0;
        // The claims are read first, so that a request fails if its volume has moved since.
        let lasting = |claim: PersistentVolumeClaim| {
            claim.owner_references().iter().all(|owner| owner.kind != "Pod").then_some(claim)
        };
        let claims = api::list_all(client, lasting).await?;
        let here = |object: PersistentVolume| {
            let Volume { record, claim, phase, .. } = Volume::of(&object)?;
            let size_bytes = crate::quantity::storage(object.spec?.capacity.as_ref())?;
            (phase == "Bound" && self.pools.contains(&record?.ownership.pool))
                .then_some((claim?, size_bytes))
        };
        let sizes: HashMap<_, _> = api::list_all(client, here).await?.into_iter().collect();
        for claim in &claims {
            let (key, status) = (key_of(claim), status_of(claim));
            let (is_active, was_asked) = (
                status.as_ref().is_none_or(|it| !it.phase.has_ended()),
                self.asked.contains(&claim.uid()),
            );
            let Some(size_bytes) =
                sizes.get(&key).copied().or((is_active && was_asked).then_some(0))
            else {
                continue;
            };
            let status = status.unwrap_or_default();
            if was_asked && matches!(status.phase, Phase::Failed | Phase::Cancelled) {
                tally.failures.push(format!("{key}: {status}"));
                continue;
            }
            if is_active || unless_conflict(self.request.make(client, claim).await)? {
                self.asked.insert(claim.uid());
            }
            let is_measured = is_active && status.total_bytes > 0;
            let left_bytes = match is_measured {
                false => size_bytes,
                true if status.requested_by == claim.name_any() => status.left_bytes,
                true => 0,
            };
            tally.moving = tally.moving.saturating_add(1);
            tally.left_bytes = tally.left_bytes.saturating_add(left_bytes);
            if is_measured && (tally.news.is_none() || status.message.is_some()) {
                tally.news = Some(format!("{key}: {status}"));
            }
        }
        Ok(())
    }

    /// The controller makes another standby first. With nowhere to put one, it gives this one up.
    async fn advance_standbys(&self, tally: &mut Tally) -> Result<()> {
        let here = |object: PersistentVolume| {
            let Volume { record, claim, .. } = Volume::of(&object)?;
            let record = record?;
            let pool = record.ownership.standbys().find(|pool| self.pools.contains(pool))?;
            Some((claim.unwrap_or_else(|| object.name_any()), object, record, pool))
        };
        for (name, object, record, pool) in api::list_all(&self.cluster.0, here).await? {
            if record.silent_since.is_some() {
                let why = "its node is silent, so its standby here may be its only copy";
                tally.failures.push(format!("{name}: {why}"));
                continue;
            }
            if record.standby_leaves != Some(pool) {
                let changes = json!({STANDBY_LEAVES: pool});
                unless_conflict(owner_record::annotate(&self.cluster.0, &object, changes).await)?;
            }
            tally.moving = tally.moving.saturating_add(1);
            tally
                .news
                .get_or_insert_with(|| format!("{name}: its standby is being made elsewhere"));
        }
        Ok(())
    }

    async fn advance_contents<C: Content>(
        &mut self,
        tally: &mut Tally,
        is_wanted: impl Fn(&C) -> bool,
    ) -> Result<()> {
        let here = |content: C| {
            let pool = pool_of(&content, VolumeId::parse(content.handle()?)?);
            let is_here = pool_in(&content, OTHER_POOL)
                .into_iter()
                .chain([pool])
                .any(|pool| self.pools.contains(&pool));
            let is_ours =
                content.driver() == DRIVER_NAME && content.meta().deletion_timestamp.is_none();
            (is_here && is_ours && content.is_ready() && is_wanted(&content)).then_some(content)
        };
        let mut contents = match api::list_all(&self.cluster.0, here).await {
            // A cluster need not have the CRDs.
            Err(error) if error.has_status(404) => return Ok(()),
            listed => listed?,
        };
        contents.sort_by_key(|content| !is_moving(content));
        for content in contents {
            if !is_moving(&content) && self.asked.contains(&content.uid()) {
                let why = content
                    .annotations()
                    .get(MOVE_ERROR)
                    .map_or("its move was cancelled", String::as_str);
                tally.failures.push(format!("{}: {why}", content.name_any()));
                continue;
            }
            tally.moving = tally.moving.saturating_add(1);
            let changes = json!({"metadata": {"annotations": {MOVE_TO: Request::ELSEWHERE}}});
            let api = api::all(&self.cluster.0);
            if is_moving(&content)
                || (tally.snapshots_in_flight < SNAPSHOTS_AT_ONCE
                    && unless_conflict(api::patch_if_unchanged(&api, &content, changes).await)?)
            {
                tally.snapshots_in_flight = tally.snapshots_in_flight.saturating_add(1);
                self.asked.insert(content.uid());
            }
        }
        Ok(())
    }
}
