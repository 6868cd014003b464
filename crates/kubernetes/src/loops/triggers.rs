//! Which change wakes which loop.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use holdfast_csi::topology::pool_key;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};

use super::capacity::{NEW_NODE, Offer};
use super::snapshots::Task;
use super::{Caches, Forever, Loops, reclaim};
use crate::facts::{Attributes, Claim, Class, Node, Volume, WaitingPod};
use crate::snapshot_api::VolumeSnapshot;
use crate::sources::KEEPS_SNAPSHOT;

/// Time for the scheduler to place a Pod, before its wait needs explaining.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);

/// Time for other PVs to be rebound too, since a sweep looks at all of a node's volumes.
const SWEEP_AFTER: Duration = Duration::from_secs(2);

impl Loops<'_> {
    pub(super) fn triggers(&self, client: &Client) -> Vec<Forever<'_>> {
        let Caches {
            claims,
            volumes,
            classes,
            attributes,
            nodes,
            pods,
            offers,
            contents,
            kept_snapshots,
        } = &self.caches;
        let (all, client) = (Config::default, || client.clone());
        let on_claim = |key: &str, claim: &Claim| self.wake_claim(key, claim);
        let on_volume = |name: &str, volume: &Volume| {
            if reclaim::step(volume).is_some() {
                self.queues.reclaim.add(name);
            }
            if volume.is_rebound
                && let Some(tenure) = &volume.tenure
                && let Ok(holder) = self.directory.holder_of_pool(tenure.ownership.pool)
            {
                self.queues.orphans.add_after(&holder.node, SWEEP_AFTER);
            }
            self.note_pv(name);
            self.wake_owners();
            if let Some((key, claim)) =
                volume.claim.as_ref().and_then(|key| Some((key, claims.get(key)?)))
            {
                self.wake_claim(key, &claim);
            }
        };
        let on_class = |_: &str, _: &Class| {
            self.wake_claims(|claim| claim.unbound().is_some());
            self.queues.capacity.add(NEW_NODE);
            self.directory.nodes().iter().for_each(|(node, _)| self.queues.capacity.add(node));
        };
        let on_attributes = |_: &str, _: &Attributes| self.wake_claims(|_| true);
        let on_node = |name: &str, _: &Node| {
            self.silent.clear();
            self.wake_owners();
            self.queues.labels.add(name);
            self.queues.protection.add(name);
            self.queues.capacity.add(name);
        };
        let on_pod = |_: &str, pod: &WaitingPod| {
            pod.claims.iter().for_each(|claim| self.queues.explain.add_after(claim, EXPLAIN_AFTER));
        };
        let on_offer = |_: &str, offer: &Offer| self.queues.capacity.add(&offer.node);
        let on_content = |name: &str, task: &Task| {
            if *task != Task::Nothing {
                self.queues.contents.add(name);
            }
        };
        let is_kept = |snapshot: VolumeSnapshot| {
            snapshot.finalizers().iter().any(|own| own == KEEPS_SNAPSHOT).then_some(())
        };
        let on_kept = |key: &str, (): &()| self.queues.kept_snapshots.add(key);
        let waiting = all().fields(WaitingPod::SELECTOR);
        let offered = all().labels(Offer::SELECTOR);
        vec![
            claims.follow(Api::all(client()), all(), Claim::of, on_claim).boxed_local(),
            volumes
                .follow(Api::all(client()), all(), |pv| Volume::of(&pv), on_volume)
                .boxed_local(),
            classes.follow(Api::all(client()), all(), Class::of, on_class).boxed_local(),
            attributes
                .follow(Api::all(client()), all(), Attributes::of, on_attributes)
                .boxed_local(),
            nodes.follow(Api::all(client()), all(), Node::of, on_node).boxed_local(),
            pods.follow(Api::all(client()), waiting, WaitingPod::of, on_pod).boxed_local(),
            offers
                .follow(Api::default_namespaced(client()), offered, Offer::of, on_offer)
                .boxed_local(),
            contents
                .follow(Api::all(client()), all(), |content| Task::of(&content), on_content)
                .boxed_local(),
            kept_snapshots.follow(Api::all(client()), all(), is_kept, on_kept).boxed_local(),
            self.follow_agents().boxed_local(),
        ]
    }

    /// Not at once, since it looks at every PV.
    fn wake_owners(&self) {
        self.queues.owners.add_after("all", Duration::from_millis(300));
    }

    fn wake_claim(&self, key: &str, claim: &Claim) {
        match claim {
            Claim::Unbound(_) => {
                self.queues.provision.add(key);
                self.queues.explain.add_after(key, EXPLAIN_AFTER);
            }
            Claim::Changing { volume, growth, wanted_class, is_kept } => {
                let is_ours = self.caches.volumes.get(volume).is_some();
                if is_ours && *is_kept {
                    self.queues.kept_claims.add(key);
                }
                if is_ours && growth.is_some() {
                    self.queues.expand.add(key);
                }
                if is_ours && wanted_class.is_some() {
                    self.queues.modify.add(key);
                }
            }
        }
    }

    fn wake_claims(&self, wanted: impl Fn(&Claim) -> bool) {
        self.caches
            .claims
            .select(wanted)
            .iter()
            .for_each(|(key, claim)| self.wake_claim(key, claim));
    }

    async fn follow_agents(&self) -> Infallible {
        let mut known_pools = HashMap::new();
        let mut changes = self.directory.changes();
        let everyone = || self.directory.nodes().into_iter().map(|(node, _)| node).collect();
        let mut changed: Vec<String> = everyone();
        loop {
            for node in changed {
                self.queues.capacity.add(&node);
                self.queues.protection.add(&node);
                let Ok(member) = self.directory.member(&node) else {
                    self.queues.labels.add(&node);
                    known_pools.remove(&node);
                    continue;
                };
                let pools: Vec<_> =
                    member.state.pools.iter().map(|pool| pool.uuid.clone()).collect();
                if known_pools.insert(node.clone(), pools.clone()) != Some(pools) {
                    self.wake_owners();
                    self.queues.capacity.add(NEW_NODE);
                    self.queues.orphans.add(&node);
                    self.queues.labels.add(&node);
                    for label in member.pools().map(pool_key) {
                        let labelled =
                            self.caches.nodes.select(|node| node.labels.contains_key(&label));
                        labelled.iter().for_each(|(name, _)| self.queues.labels.add(name));
                    }
                }
            }
            // An error means that some changes were missed.
            changed = changes.recv().await.map_or_else(|_| everyone(), |node| vec![node]);
        }
    }
}
