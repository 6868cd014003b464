//! This module finds the standbys that would be promoted for a claim, and asks for that.

use std::time::{Duration, Instant, SystemTime};

use holdfast_control::report::NodeReport;
use holdfast_model::Ownership;
use holdfast_model::text::time::from_unix_millis;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use serde_json::json;
use uuid::Uuid;

use super::Overview;
use crate::error::{Error, Result};
use crate::facts::{Volume, bound_volume};
use crate::owner_record::{OwnerRecord, PROMOTE};
use crate::{api, pods};

const POLL_INTERVAL: Duration = Duration::from_millis(300);
const PROMOTION_TIMEOUT: Duration = Duration::from_secs(120);

/// These standbys share an instant or a Pod, and are promoted together.
pub struct Promotable {
    pub node: String,
    /// This is the earliest of their instants.
    pub instant: SystemTime,
    /// They were committed separately, the last of them at this time.
    pub latest: Option<SystemTime>,
    /// The claims are given as `NAMESPACE/NAME`.
    pub claims: Vec<String>,
    /// These claims belong with them, but are on a node that is not lost, or have no standby there.
    pub left_behind: Vec<String>,
    volumes: Vec<(PersistentVolume, Ownership)>,
}

/// Returns the instant, the node and the members of the volume's newest standby.
fn newest_standby(
    record: &OwnerRecord,
    report: &[NodeReport],
) -> Option<(u64, String, Vec<String>)> {
    let is_listed =
        |uuid: &str| uuid.parse().is_ok_and(|pool| record.ownership.has_standby_in(pool));
    let nodes = report.iter().filter(|node| node.pools.iter().any(|pool| is_listed(&pool.uuid)));
    let standby_on = |node: &NodeReport| {
        let copy = node.volumes.iter().find(|copy| copy.id == record.id.to_string())?;
        let standby = copy.standby.as_ref()?;
        Some((standby.instant?, node.name.clone(), standby.members.clone()))
    };
    nodes.filter_map(standby_on).max()
}

impl Overview {
    pub async fn promotable(&self, namespace: Option<&str>, name: &str) -> Result<Promotable> {
        let claim = self.claim(namespace, name).await?;
        let refuse =
            |why: &str| Error::NotPromoted(format!("the claim {} {why}", claim.name_any()));
        let name = bound_volume(&claim).ok_or_else(|| refuse("has no volume"))?;
        let object = api::find::<PersistentVolume>(&self.0, name).await?;
        let record = object.as_ref().and_then(Volume::of).and_then(|ours| ours.record);
        let record = record.ok_or_else(|| refuse("is not bound to a volume of Holdfast's"))?;
        if record.ownership.standbys().next().is_none() {
            return Err(refuse("has no standby; `kubectl holdfast describe` says more"));
        }
        if record.silent_since.is_none() {
            return Err(refuse(
                "is on a node that is not silent; to go to its standby and lose nothing, run `kubectl holdfast move`",
            ));
        }
        let report = self.report().await?;
        let (instant, node, members) = newest_standby(&record, &report).ok_or_else(|| {
            refuse(
                "has no standby that can be reached and has had a commit; bring back either node",
            )
        })?;
        let neighbours = pods::neighbours(&self.0, &claim).await?;
        let pools = report.iter().filter(|one| one.name == node).flat_map(|one| &one.pools);
        let pools: Vec<Uuid> = pools.filter_map(|pool| pool.uuid.parse().ok()).collect();
        let related = |object: PersistentVolume| {
            let Volume { record: own, claim, .. } = Volume::of(&object)?;
            let (own, claim) = (own?, claim.unwrap_or_else(|| object.name_any()));
            let standby = newest_standby(&own, &report);
            let is_related = members.contains(&own.id.to_string())
                || standby.iter().any(|(.., others)| others.contains(&record.id.to_string()))
                || (neighbours.contains(&claim) && !own.is_movable);
            // A volume that is on the standby's node has been promoted already.
            (is_related && !pools.contains(&own.ownership.pool))
                .then_some((object, own, claim, standby))
        };
        let (mut claims, mut left_behind, mut volumes) = (Vec::new(), Vec::new(), Vec::new());
        let (mut earliest, mut latest) = (instant, instant);
        for (object, own, claim, standby) in api::list_all(&self.0, related).await? {
            let is_lost = own.silent_since.is_some() || own.ownership.pool == record.ownership.pool;
            // The last commit of a sealed volume turns its standby into a complete copy.
            let is_complete = standby.is_none()
                && members.contains(&own.id.to_string())
                && own.ownership.standbys().any(|pool| pools.contains(&pool));
            let at = standby.filter(|(_, place, _)| *place == node).map(|(at, ..)| at);
            match at.or(is_complete.then_some(instant)).filter(|_| is_lost) {
                Some(at) => {
                    (earliest, latest) = (earliest.min(at), latest.max(at));
                    claims.push(claim);
                    volumes.push((object, own.ownership));
                }
                None => left_behind.push(claim),
            }
        }
        let latest = (latest != earliest).then(|| from_unix_millis(latest));
        Ok(Promotable {
            node,
            instant: from_unix_millis(earliest),
            latest,
            claims,
            left_behind,
            volumes,
        })
    }

    /// Asks for the promotions, and waits for them. The controller refuses them if the node is back.
    pub async fn promote(&self, Promotable { volumes, .. }: &Promotable) -> Result<()> {
        for (object, ownership) in volumes {
            let changes = json!({"metadata": {"annotations": {PROMOTE: ownership.to_string()}}});
            api::patch(&api::all(&self.0), object, changes).await?;
        }
        let began = Instant::now();
        for (object, before) in volumes {
            loop {
                // The PV of a durability volume is absent for a moment, while it is replaced.
                let now = api::find(&self.0, &object.name_any()).await?;
                let why = match now
                    .as_ref()
                    .and_then(OwnerRecord::of)
                    .filter(|it| it.promotion.is_none())
                {
                    Some(record) if record.ownership.since != before.since => break,
                    Some(_) => "the controller has refused",
                    None if began.elapsed() > PROMOTION_TIMEOUT => {
                        "the controller has not finished, and goes on trying"
                    }
                    None => {
                        tokio::time::sleep(POLL_INTERVAL).await;
                        continue;
                    }
                };
                return Err(Error::NotPromoted(format!("{why}; see the claim's events")));
            }
        }
        Ok(())
    }
}
