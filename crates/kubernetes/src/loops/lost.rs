//! The volumes of nodes that are silent or lost. None of this calls such a node.
//!
//! It frees the Pods that can go elsewhere. Their volumes follow when they are staged.

use std::collections::HashSet;
use std::time::Duration;

use holdfast_control::liveness::Liveness;
use holdfast_csi::topology::{pool_key, pool_of_key};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use uuid::Uuid;

use super::Loops;
use super::queue::Next;
use crate::api;
use crate::error::Result;
use crate::facts::{Node, Volume, claims_of};
use crate::failover::{can_be_replaced, liveness};
use crate::owner_record::Tenure;

const LOOK_EVERY: Duration = Duration::from_secs(60);

impl Loops<'_> {
    /// Wakes the PVs whose owner is not live, or was not when they were last looked at.
    pub(super) fn find_silent_owners(&self) -> Next {
        let mut live = HashSet::new();
        for (name, node) in self.caches.nodes.select(Node::is_live) {
            let labelled = node.labels.keys().filter_map(|key| pool_of_key(key));
            live.extend(
                labelled.filter(|pool| liveness::has_pool(self.directory, &name, &node, *pool)),
            );
        }
        let needs_a_look = |volume: &Volume| {
            volume.tenure.as_ref().is_some_and(|tenure| {
                !live.contains(&tenure.ownership.pool)
                    || tenure.silent_since.is_some()
                    || tenure.is_abandoned
            })
        };
        for (name, volume) in self.caches.volumes.select(needs_a_look) {
            let pool = volume.tenure.as_ref().map(|tenure| tenure.ownership.pool);
            // Each has a timer of its own while it is silent.
            if pool.is_some_and(|pool| live.contains(&pool))
                || self.silent.get(&name).is_none_or(|seen| seen != volume)
            {
                self.silent.insert(name.clone(), volume, LOOK_EVERY);
                self.queues.lost.add(&name);
            }
        }
        Next::Done
    }

    pub(super) async fn attend_to_silent_owner(&self, name: &str) -> Result<Next> {
        let Some(object) = self.volume_api().get_opt(name).await? else { return Ok(Next::Done) };
        let Some(Volume { tenure: Some(tenure), phase, claim, .. }) = Volume::of(&object) else {
            return Ok(Next::Done);
        };
        let liveness = self.liveness(&object, &tenure).await?;
        let claim = match claim.filter(|_| phase == "Bound" && liveness != Liveness::Live) {
            Some(key) => self.read_claim(&key).await?,
            None => None,
        };
        let holder = object.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.uid.clone());
        let claim = claim.filter(|claim| claim.uid() == holder);
        match (liveness, &claim) {
            (Liveness::Live, _) => {
                self.silent.remove(&name.to_owned());
                return Ok(Next::Done);
            }
            (Liveness::Silent(left), _) => {
                return Ok(Next::After(
                    left.saturating_add(Duration::from_millis(50)).min(LOOK_EVERY),
                ));
            }
            (Liveness::Undecided, _) => {
                let message = "the volume's node is silent, but so are or were most nodes, so it is not given \
                    up on; check the control plane and the network. If the node is really off, taint it with \
                    node.kubernetes.io/out-of-service";
                claim.inspect(|claim| self.events.warning(claim, "VolumeNodeSilent", message));
                return Ok(Next::After(tenure.timeouts.lost_after().min(LOOK_EVERY)));
            }
            (Liveness::Lost, None) => self.queues.reclaim.add(name),
            (Liveness::Lost, Some(claim)) if tenure.is_movable => {
                self.free_pods(claim, &pool_key(tenure.ownership.pool)).await?
            }
            (Liveness::Lost, Some(claim)) if tenure.is_abandoned => {
                self.give_up_claim(claim).await?
            }
            (Liveness::Lost, Some(claim)) => {
                let (pool, name) = (tenure.ownership.pool, claim.name_any());
                let first = self.pool_failure(pool).unwrap_or_else(|| {
                    format!("the node that has the pool {pool} is lost; bring it back, or attach its disks to another")
                });
                let message = format!(
                    "{first}. The volume waits until its disks return, under any node name. Only to give up its \
                     data, run `kubectl holdfast abandon {name}`"
                );
                self.events.warning(claim, "VolumeNodeLost", message);
            }
        }
        Ok(Next::After(LOOK_EVERY))
    }

    pub(super) async fn liveness(
        &self,
        object: &PersistentVolume,
        tenure: &Tenure,
    ) -> Result<Liveness> {
        liveness::observe(self.client, self.directory, &self.caches.nodes, object, tenure).await
    }

    /// What the agent says, if the pool's node is there and cannot read one of its pools.
    fn pool_failure(&self, pool: Uuid) -> Option<String> {
        let (node, _) =
            self.caches.nodes.select(|node| node.labels.contains_key(&pool_key(pool))).pop()?;
        let member = self.directory.member(&node).ok()?;
        member.pool_failures().next().map(|why| format!("on {node}, {why}"))
    }

    async fn users_of(&self, claim: &PersistentVolumeClaim) -> Result<(Api<Pod>, Vec<Pod>)> {
        let pods = Api::namespaced(self.client.clone(), &claim.namespace().unwrap_or_default());
        let uses_it =
            |pod: Pod| claims_of(&pod).any(|name| name == claim.name_any()).then(|| pod.clone());
        let users = api::list(&pods, ListParams::default(), uses_it).await?;
        Ok((pods, users))
    }

    /// A lost node cannot confirm that a Pod has ended, and nothing would replace it until then.
    async fn remove_pod(&self, pods: &Api<Pod>, pod: &Pod) -> Result<()> {
        let node =
            pod.spec.as_ref().and_then(|spec| self.caches.nodes.get(spec.node_name.as_ref()?));
        let how = if node.is_some_and(|node| node.is_live()) {
            DeleteParams::default()
        } else {
            DeleteParams::default().grace_period(0)
        };
        tracing::warn!(
            namespace = pod.namespace(),
            pod = pod.name_any(),
            "deleting a Pod whose volume's node is lost, with no unmount"
        );
        api::delete(pods, pod, how).await
    }

    async fn free_pods(&self, claim: &PersistentVolumeClaim, pool_label: &str) -> Result<()> {
        let (pods, users) = self.users_of(claim).await?;
        for pod in users.iter().filter(|pod| can_be_replaced(pod)) {
            let node =
                pod.spec.as_ref().and_then(|spec| self.caches.nodes.get(spec.node_name.as_ref()?));
            // Admission may have tied one that has no node yet to the lost one.
            let required = pod.spec.as_ref().and_then(|spec| {
                spec.affinity
                    .as_ref()?
                    .node_affinity
                    .as_ref()?
                    .required_during_scheduling_ignored_during_execution
                    .as_ref()
            });
            let mut rules = required
                .iter()
                .flat_map(|selector| &selector.node_selector_terms)
                .flat_map(|term| term.match_expressions.iter().flatten());
            let is_stuck = node.map_or_else(
                || rules.any(|rule| rule.key == pool_label),
                |node| node.labels.contains_key(pool_label),
            );
            if is_stuck && self.has_only_lost_movable_volumes(pod).await? {
                self.remove_pod(&pods, pod).await?;
                self.events.warning(
                    claim,
                    "VolumeNodeLost",
                    format!(
                        "the volume's node is lost; the Pod {} is deleted, to start elsewhere",
                        pod.name_any()
                    ),
                );
            }
        }
        Ok(())
    }

    /// Of Holdfast's. With any other, its successor could only wait.
    async fn has_only_lost_movable_volumes(&self, pod: &Pod) -> Result<bool> {
        let keys: Vec<_> = claims_of(pod)
            .map(|name| format!("{}/{name}", pod.namespace().unwrap_or_default()))
            .collect();
        let is_its = |volume: &Volume| {
            volume.phase == "Bound" && volume.claim.as_ref().is_some_and(|key| keys.contains(key))
        };
        for (name, _) in self.caches.volumes.select(is_its) {
            let object = self.volume_api().get(&name).await?;
            let tenure = Volume::of(&object)
                .and_then(|volume| volume.tenure)
                .filter(|tenure| tenure.is_movable);
            let Some(tenure) = tenure else { return Ok(false) };
            if matches!(
                self.liveness(&object, &tenure).await?,
                Liveness::Silent(_) | Liveness::Undecided
            ) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The claim goes first, so that no new Pod is placed with it.
    async fn give_up_claim(&self, claim: &PersistentVolumeClaim) -> Result<()> {
        self.events.warning(
            claim,
            "VolumeAbandoned",
            "an operator has given up its data; the claim and its Pods are deleted",
        );
        api::delete(&self.claim_api(claim), claim, DeleteParams::default()).await?;
        let (pods, users) = self.users_of(claim).await?;
        for pod in &users {
            self.remove_pod(&pods, pod).await?;
        }
        Ok(())
    }
}
