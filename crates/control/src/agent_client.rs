//! The controller calls one connected agent through an [`AgentClient`].

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_csi::v1::controller_client::ControllerClient;
use holdfast_csi::v1::*;
use holdfast_host::ExpiringMap;
use holdfast_model as model;
use holdfast_model::parameters::Parameters;
use holdfast_model::{Ownership, VolumeId};
use holdfast_peer::proto::agent_client::AgentClient as AgentStub;
use holdfast_peer::proto::moves_client::MovesClient;
use holdfast_peer::proto::standbys_client::StandbysClient;
use holdfast_peer::proto::*;
use holdfast_peer::{CallError, CallResult, Cause, wire};
use tonic::Response;
use tonic::transport::Channel;
use uuid::Uuid;

/// A measurement expires, since an obstacle can come or go while the pools' state stays the same.
const CAPACITY_TTL: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct AgentClient {
    pub node: String,
    pub(crate) address: SocketAddr,
    pub state: Arc<NodeState>,
    pub(crate) channel: Channel,
    /// This caches the capacities that were measured in this state, by volume parameters.
    capacities: Arc<ExpiringMap<BTreeMap<String, String>, Room>>,
}

fn about(id: VolumeId, ownership: Ownership) -> SettleRequest {
    SettleRequest {
        volume_id: id.to_string(),
        ownership: ownership.to_string(),
        ..Default::default()
    }
}

impl AgentClient {
    /// The timeout covers a node that answers pings while its disk hangs. The call itself continues
    /// on the node.
    pub const CALL_TIMEOUT: Duration = Duration::from_secs(30);

    pub(crate) fn new(node: &str, address: SocketAddr, state: NodeState, channel: Channel) -> Self {
        let (node, state) = (node.to_owned(), Arc::new(state));
        Self { node, address, state, channel, capacities: Arc::default() }
    }

    /// Returns the pools that the agent can read.
    pub fn pools(&self) -> impl Iterator<Item = Uuid> {
        self.state.pools.iter().filter_map(|pool| pool.uuid.parse().ok())
    }

    pub fn has_pool(&self, pool: Uuid) -> bool {
        self.pools().any(|held| held == pool)
    }

    pub fn pool_name(&self, pool: Uuid) -> Option<&str> {
        let found = self.state.pools.iter().find(|held| held.uuid.parse() == Ok(pool));
        found.map(|pool| pool.name.as_str())
    }

    pub fn as_source(&self) -> Source {
        Source { node: self.node.clone(), address: self.address.to_string() }
    }

    /// Returns whether the agent's settings omit one of its pools, which may then be any pool that
    /// it does not report.
    pub fn is_misconfigured(&self) -> bool {
        self.state.pools.iter().any(|pool| pool.unconfigured)
    }

    /// Returns the problem of each unreadable pool. If a pool is unconfigured, only such pools are
    /// reported, since that explains the others.
    pub fn pool_failures(&self) -> impl Iterator<Item = &str> {
        let is_root_cause =
            |pool: &&Pool| pool.uuid.is_empty() && pool.unconfigured == self.is_misconfigured();
        self.state.pools.iter().filter(is_root_cause).map(|pool| pool.problem.as_str())
    }

    pub(crate) fn topology(&self) -> Topology {
        holdfast_csi::topology::of_node(&self.node, self.pools())
    }

    pub fn csi(&self) -> ControllerClient<Channel> {
        ControllerClient::new(self.channel.clone())
    }

    pub(crate) fn stub(&self) -> AgentStub<Channel> {
        AgentStub::new(self.channel.clone())
    }

    fn moves(&self) -> MovesClient<Channel> {
        MovesClient::new(self.channel.clone())
    }

    fn unreported_pool(&self) -> CallError {
        Cause::NoAnswer.error(format!("{} named a pool that it has not reported", self.node))
    }

    /// Awaits a call with a timeout, and separates failures of the link from the node's own errors.
    pub async fn answer<T>(
        &self,
        call: impl Future<Output = tonic::Result<Response<T>>>,
    ) -> CallResult<T> {
        let no_answer = |why: String| {
            Cause::NoAnswer.error(format!("the agent on {} did not answer: {why}", self.node))
        };
        let outcome = tokio::time::timeout(Self::CALL_TIMEOUT, call).await;
        match outcome.map_err(|elapsed| no_answer(elapsed.to_string()))? {
            Ok(response) => Ok(response.into_inner()),
            Err(status) => Err(match std::error::Error::source(&status) {
                Some(cause) => no_answer(holdfast_peer::explain(cause)),
                None => status.into(),
            }),
        }
    }

    /// Returns the node's capacity for volumes with these parameters.
    pub async fn measure(&self, parameters: &BTreeMap<String, String>) -> CallResult<Room> {
        if let Some(capacity) = self.capacities.get(parameters) {
            return Ok(capacity);
        }
        let request = MeasureRequest { parameters: parameters.clone().into_iter().collect() };
        let capacity = self.answer(self.stub().measure(request)).await?;
        self.capacities.insert(parameters.clone(), capacity.clone(), CAPACITY_TTL);
        Ok(capacity)
    }

    pub async fn reserve(&self, volumes: Vec<CreateVolumeRequest>) -> CallResult<Vec<Volume>> {
        let answer = self.answer(self.stub().reserve(ReserveRequest { volumes })).await;
        self.capacities.clear();
        Ok(answer?.volumes)
    }

    pub async fn delete(&self, id: &str) -> CallResult<()> {
        let request = DeleteVolumeRequest { volume_id: id.into(), ..Default::default() };
        self.answer(self.csi().delete_volume(request)).await.map(drop)
    }

    pub async fn expand(&self, id: &str, bytes: u64) -> CallResult<ControllerExpandVolumeResponse> {
        let required_bytes = i64::try_from(bytes).unwrap_or(i64::MAX);
        let request = ControllerExpandVolumeRequest {
            volume_id: id.into(),
            capacity_range: Some(CapacityRange { required_bytes, limit_bytes: 0 }),
            ..Default::default()
        };
        self.answer(self.csi().controller_expand_volume(request)).await
    }

    pub async fn modify(&self, id: &str, changes: &BTreeMap<String, String>) -> CallResult<()> {
        let request = ControllerModifyVolumeRequest {
            volume_id: id.into(),
            mutable_parameters: changes.clone().into_iter().collect(),
            ..Default::default()
        };
        self.answer(self.csi().controller_modify_volume(request)).await.map(drop)
    }

    pub async fn confirm(&self, id: &str) -> CallResult<()> {
        self.answer(self.stub().confirm(VolumeReference { volume_id: id.into() })).await.map(drop)
    }

    /// Records the volume's claim. An agent of an earlier release cannot do so, and learns of the
    /// claim after its upgrade.
    pub async fn assign(&self, id: &str, namespace: &str, claim: &str) -> CallResult<()> {
        let request = AssignRequest {
            volume_id: id.into(),
            claim_namespace: namespace.into(),
            claim_name: claim.into(),
        };
        match self.answer(self.stub().assign(request)).await {
            Err(error) if error.cause != Cause::Unsupported => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn quarantine_orphan(&self, id: &str, keep_for: Option<Duration>) -> CallResult<()> {
        let keep_seconds = keep_for.map(|span| span.as_secs());
        let request = QuarantineRequest { volume_id: id.into(), keep_seconds };
        self.answer(self.stub().quarantine_orphan(request)).await.map(drop)
    }

    pub async fn has_volume_named(&self, name: &str) -> CallResult<bool> {
        Ok(self.answer(self.stub().find(FindRequest { name: name.into() })).await?.exists)
    }

    pub async fn reconcile(
        &self,
        id: VolumeId,
        ownership: Ownership,
        timeouts: &Parameters,
    ) -> CallResult<model::ReplicaStatus> {
        self.settle(id, ownership, timeouts, false).await
    }

    /// With `has_moved`, a sealed copy or a replaced standby is kept only for its pool's `keepMovedFor`.
    pub(crate) async fn settle(
        &self,
        id: VolumeId,
        ownership: Ownership,
        timeouts: &Parameters,
        has_moved: bool,
    ) -> CallResult<model::ReplicaStatus> {
        let timeouts = timeouts.to_text().into_iter().collect();
        let request = SettleRequest { timeouts, has_moved, ..about(id, ownership) };
        Ok(wire::replica_status_in(self.answer(self.moves().settle(request)).await?)?)
    }

    pub async fn seal(
        &self,
        id: VolumeId,
        ownership: Ownership,
        reader: &str,
    ) -> CallResult<model::Description> {
        let (volume_id, ownership) = (id.to_string(), ownership.to_string());
        let request = SealRequest { volume_id, ownership, reader: reader.into() };
        Ok(wire::description_in(self.answer(self.moves().seal(request)).await?)?)
    }

    /// Allows the reader to follow the volume, and returns how far behind it is.
    pub async fn offer(&self, id: VolumeId, ownership: Ownership, reader: &str) -> CallResult<Lag> {
        let (volume_id, ownership) = (id.to_string(), ownership.to_string());
        self.answer(self.moves().offer(SealRequest { volume_id, ownership, reader: reader.into() }))
            .await
    }

    pub async fn copy_ahead(
        &self,
        volume: &model::Description,
        ownership: Ownership,
        source: Source,
    ) -> CallResult<()> {
        let request = PrepareRequest {
            description: Some(wire::description(volume)?),
            ownership: ownership.to_string(),
            is_empty: false,
            source: Some(source),
        };
        self.answer(self.moves().copy_ahead(request)).await.map(drop)
    }

    pub async fn prepare(
        &self,
        volume: &model::Description,
        ownership: Ownership,
        is_empty: bool,
        source: Option<Source>,
    ) -> CallResult<(Uuid, model::IncomingReplica)> {
        let request = PrepareRequest {
            description: Some(wire::description(volume)?),
            ownership: ownership.to_string(),
            is_empty,
            source,
        };
        let (pool, incoming) =
            wire::incoming_in(self.answer(self.moves().prepare(request)).await?)?;
        if !self.has_pool(pool) {
            return Err(self.unreported_pool());
        }
        Ok((pool, incoming))
    }

    fn standbys(&self) -> StandbysClient<Channel> {
        StandbysClient::new(self.channel.clone())
    }

    /// Creates or grows the standby, and lets the node `source` commit to it.
    pub async fn keep_standby(
        &self,
        volume: &model::Description,
        ownership: Ownership,
        source: &str,
    ) -> CallResult<()> {
        let (description, ownership) = (Some(wire::description(volume)?), ownership.to_string());
        let request = KeepRequest { description, ownership, source: source.into() };
        let kept = self.answer(self.standbys().keep(request)).await;
        self.capacities.clear();
        kept.map(drop)
    }

    /// Stops the commits to the standby, and reconciles it.
    pub async fn hold_standby(
        &self,
        id: VolumeId,
        ownership: Ownership,
    ) -> CallResult<model::ReplicaStatus> {
        let held = self.answer(self.standbys().hold(about(id, ownership))).await?;
        Ok(wire::replica_status_in(held)?)
    }

    pub async fn remove_standby(&self, id: VolumeId, ownership: Ownership) -> CallResult<()> {
        self.answer(self.standbys().remove(about(id, ownership))).await.map(drop)
    }

    pub async fn protect(&self, groups: Vec<ProtectedGroup>) -> CallResult<()> {
        self.answer(self.standbys().protect(ProtectRequest { groups })).await.map(drop)
    }

    pub async fn discard(&self, id: &str) -> CallResult<()> {
        self.answer(self.moves().forsake(VolumeReference { volume_id: id.into() })).await.map(drop)
    }

    /// Allows this agent to create a volume from a source that `holder` has.
    pub async fn expect(&self, source: VolumeId, holder: &Self) -> CallResult<()> {
        let (source_id, is_here) = (source.to_string(), holder.node == self.node);
        if !is_here {
            let request = LendRequest { source_id: source_id.clone(), reader: self.node.clone() };
            holder.answer(holder.moves().lend(request)).await?;
        }
        let lender = (!is_here).then(|| holder.as_source());
        self.answer(self.moves().expect(ExpectRequest { source_id, lender })).await.map(drop)
    }

    /// Starts to copy the snapshot from `holder`, and returns whether this node has all of it.
    /// `together` has all members of its group, if it has one.
    pub async fn import_snapshot(
        &self,
        (snapshot, together): (&VolumeReport, &[VolumeReport]),
        holder: &Self,
    ) -> CallResult<bool> {
        self.expect(wire::id_in(&snapshot.id)?, holder).await?;
        let request = ImportRequest {
            snapshot_id: snapshot.id.clone(),
            pool: snapshot.pool.clone(),
            group_id: snapshot.group_id.clone(),
            group_name: snapshot.group_name.clone(),
            members: together.iter().map(|member| member.id.clone()).collect(),
        };
        Ok(self.answer(self.moves().import_snapshot(request)).await?.exists)
    }

    pub async fn delete_snapshot(&self, id: &str) -> CallResult<()> {
        let request = DeleteSnapshotRequest { snapshot_id: id.into(), ..Default::default() };
        self.answer(self.csi().delete_snapshot(request)).await.map(drop)
    }

    pub async fn copy_of(&self, id: VolumeId) -> CallResult<VolumeReport> {
        let request = InventoryRequest { only: id.to_string(), ..Default::default() };
        Ok(self.answer(self.stub().inventory(request)).await?.volumes.pop().unwrap_or_default())
    }

    /// Returns the ownership under which this agent's copy is current, for a volume that has no
    /// owner record.
    pub async fn ownership_of(&self, id: VolumeId) -> CallResult<Ownership> {
        let copy = self.copy_of(id).await?;
        let pool = self.state.pools.iter().find(|pool| pool.name == copy.pool);
        let pool = pool.and_then(|pool| pool.uuid.parse().ok());
        let pool = pool.ok_or_else(|| self.unreported_pool())?;
        Ok(Ownership::new(pool, copy.epoch))
    }

    pub async fn examine(&self) -> CallResult<Vec<Finding>> {
        Ok(self.answer(self.stub().examine(Empty {})).await?.findings)
    }

    pub async fn inventory(&self, with_usage: bool) -> CallResult<Vec<VolumeReport>> {
        self.all_pages(InventoryRequest { with_usage, ..Default::default() }).await
    }

    pub async fn snapshots(&self) -> CallResult<Vec<VolumeReport>> {
        self.all_pages(InventoryRequest { snapshots: true, ..Default::default() }).await
    }

    async fn all_pages(&self, first: InventoryRequest) -> CallResult<Vec<VolumeReport>> {
        let mut volumes: Vec<VolumeReport> = Vec::new();
        loop {
            let after = volumes.last().map(|last| last.id.clone()).unwrap_or_default();
            let request = InventoryRequest { after, ..first.clone() };
            let page = self.answer(self.stub().inventory(request)).await?;
            if page.snapshots != first.snapshots {
                return Err(
                    Cause::Unsupported.error("the agent cannot list its snapshots; upgrade it")
                );
            }
            let is_last = !page.has_more || page.volumes.is_empty();
            volumes.extend(page.volumes);
            if is_last {
                return Ok(volumes);
            }
        }
    }
}
