//! This module delays an eviction from a node that is being drained, until the Pod's volumes have
//! been copied ahead to another node. Every delay has an end, so no drain waits for good.

use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::Api;
use serde_json::Value;

use super::{Admission, Verdict};
use crate::error::Result;
use crate::facts::{Volume, bound_volume};
use crate::moves::{Request, Status};
use crate::names::{CONTROLLER, is_name};
use crate::{api, pods, time_since};

/// A request that no leader has taken up within this time delays nothing.
const PICKUP_TIMEOUT: Duration = Duration::from_secs(60);
/// After a move has failed, the drain goes ahead without another for this long.
const FAILURE_COUNTS_FOR: Duration = Duration::from_secs(600);
const JUST_BEGUN: &str = "the move is about to begin";

#[derive(Debug, PartialEq)]
enum Answer {
    Evict,
    Wait(String),
    AskForMove,
}

fn answer(claims: &[PersistentVolumeClaim], max_delay: Duration) -> Answer {
    let statuses: Vec<_> = claims.iter().filter_map(Status::of).collect();
    if let Some(status) = statuses.iter().find(|status| !status.phase.has_ended()) {
        let is_in_time = status.started_at.is_some_and(|at| time_since(at) < max_delay);
        let waits = is_in_time && !status.phase.holds_pods();
        return if waits { Answer::Wait(status.to_string()) } else { Answer::Evict };
    }
    match claims.iter().find_map(Request::of).map(|request| request.drained_at) {
        Some(Some(at)) if time_since(at) < PICKUP_TIMEOUT => Answer::Wait(JUST_BEGUN.to_owned()),
        Some(_) => Answer::Evict,
        None if statuses.iter().any(|one| one.has_failed_within(FAILURE_COUNTS_FOR)) => {
            Answer::Evict
        }
        None => Answer::AskForMove,
    }
}

impl Admission {
    pub(super) async fn decide_eviction(
        &self,
        namespace: &str,
        request: &Value,
        eviction: &Value,
    ) -> Result<Verdict> {
        let own_account =
            format!("system:serviceaccount:{}:{CONTROLLER}", self.client.default_namespace());
        let is_dry_run =
            request["dryRun"] == true || eviction["deleteOptions"]["dryRun"].is_array();
        let name = request["name"].as_str().filter(|name| is_name(name));
        let is_delayable = request["userInfo"]["username"] != own_account
            && !is_dry_run
            && !self.rules.max_drain_delay.is_zero();
        let Some(name) = name.filter(|_| is_delayable) else { return Ok(Verdict::Allow) };
        let pod = Api::<Pod>::namespaced(self.client.clone(), namespace).get_opt(name).await?;
        let Some(pod) = pod else { return Ok(Verdict::Allow) };
        let claims = self.claims_to_take_along(&pod).await?;
        let Some(first) = claims.first() else { return Ok(Verdict::Allow) };
        let why = match answer(&claims, self.rules.max_drain_delay) {
            Answer::Evict => return Ok(Verdict::Allow),
            Answer::Wait(why) => why,
            Answer::AskForMove => match Request::for_drain().make(&self.client, first).await {
                // The eviction of another Pod with the same claim came first.
                Err(error) if !error.is_conflict() => return Err(error),
                _ => JUST_BEGUN.to_owned(),
            },
        };
        Ok(Verdict::Delay(format!("Holdfast moves the Pod's volumes first: {why}")))
    }

    /// Returns the Pod's claims of Holdfast's, if its node is being drained and all of them may
    /// leave it.
    async fn claims_to_take_along(&self, pod: &Pod) -> Result<Vec<PersistentVolumeClaim>> {
        // A drain evicts at once after its cordon, which the cache may not have seen.
        let is_at_work =
            pods::is_running(pod) && !pods::is_pending(pod) && !pods::is_tied_to_its_node(pod);
        let node =
            pods::node_of(pod).filter(|_| is_at_work && pods::lasting_claims(pod).next().is_some());
        let Some(node) = node else { return Ok(Vec::new()) };
        let node = api::find_node(&self.client, node).await?.and_then(crate::facts::Node::of);
        if !node.is_some_and(|node| node.is_being_drained && node.is_live()) {
            return Ok(Vec::new());
        }
        let mut claims = Vec::new();
        for name in pods::lasting_claims(pod).take(super::MAX_CLAIMS) {
            let Some(claim) = api::beside(&self.client, pod).get_opt(name).await? else { continue };
            let Some(volume) = bound_volume(&claim) else { continue };
            let volume = api::find(&self.client, volume).await?;
            match volume.as_ref().and_then(Volume::of).and_then(|ours| ours.record) {
                Some(record) if record.is_movable || record.moves_on_drain => claims.push(claim),
                Some(_) => return Ok(Vec::new()),
                None => {}
            }
        }
        Ok(claims)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;
    use serde_json::json;

    use super::*;
    use crate::moves::Phase;

    const HOUR: Duration = Duration::from_secs(3600);

    fn ago(seconds: u64) -> Option<Timestamp> {
        Timestamp::now().checked_sub(Duration::from_secs(seconds)).ok()
    }

    fn after(annotations: Value) -> Answer {
        let claim = serde_json::from_value(json!({"metadata": {"annotations": annotations}}));
        answer(&[PersistentVolumeClaim::default(), claim.unwrap()], HOUR)
    }

    fn in_phase(phase: Phase, seconds: u64) -> Answer {
        let status =
            Status { phase, started_at: ago(seconds), ended_at: ago(seconds), ..Status::default() };
        after(json!({Status::ANNOTATION: serde_json::to_string(&status).unwrap()}))
    }

    #[test]
    fn an_eviction_waits_only_while_a_copy_is_gaining_and_never_for_good() {
        assert_eq!(after(json!({})), Answer::AskForMove);
        for phase in [Phase::Waiting, Phase::Copying] {
            assert!(matches!(in_phase(phase, 3500), Answer::Wait(_)));
            assert_eq!(in_phase(phase, 3700), Answer::Evict);
        }
        for phase in [Phase::Stopping, Phase::Switching, Phase::Failed] {
            assert_eq!(in_phase(phase, 1), Answer::Evict);
        }
        for (phase, seconds) in [(Phase::Moved, 1), (Phase::Cancelled, 1), (Phase::Failed, 700)] {
            assert_eq!(in_phase(phase, seconds), Answer::AskForMove);
        }
        let asked = |seconds| {
            after(json!({"holdfast.csi/move-to": "*", "holdfast.csi/drained-at": ago(seconds)}))
        };
        assert_eq!((asked(5), asked(70)), (Answer::Wait(JUST_BEGUN.into()), Answer::Evict));
    }
}
