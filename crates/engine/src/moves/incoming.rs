//! This module reserves space for a volume that is moving to this node.

use std::time::SystemTime;

use holdfast_model::{
    Access, Contents, Description, IncomingReplica, Ownership, Record, ReplicaRole, ReplicaStatus,
    SizeRange, State, VolumeId,
};
use uuid::Uuid;

use super::temporary::pool_of_temporary;
use crate::status::sizing::choose_in;
use crate::store::{Locked, Volume, locate, refuse_if_sick};
use crate::{Engine, Error, Result};

impl Engine {
    /// Creates the incoming replica. With `is_empty`, nothing will be copied into it. A complete
    /// replica that is already here is kept.
    pub fn prepare_incoming(
        &self,
        description: &Description,
        ownership: Ownership,
        is_empty: bool,
    ) -> Result<(Uuid, IncomingReplica)> {
        let total_bytes = if is_empty { 0 } else { description.record.size_bytes };
        self.prepare(description, ownership, total_bytes)
    }

    /// Creates an open-ended replica, in place of any that is not complete.
    pub fn prepare_ahead(
        &self,
        description: &Description,
        ownership: Ownership,
    ) -> Result<(Uuid, IncomingReplica)> {
        self.prepare(description, ownership, IncomingReplica::OPEN_ENDED)
    }

    /// Returns the replica that would become current at the next epoch, and its pool.
    pub fn incoming(&self, id: VolumeId, ownership: Ownership) -> Result<(Uuid, IncomingReplica)> {
        let volume = self.lock_replica(id)?;
        let pool = volume.pool().uuid();
        match ownership.replica_role(pool, volume.record.epoch, &volume.record.state) {
            ReplicaRole::Awaited(incoming) => Ok((pool, incoming)),
            _ => Err(Error::OwnershipChanged),
        }
    }

    fn prepare(
        &self,
        Description { pool_name, record: source }: &Description,
        ownership: Ownership,
        total_bytes: u64,
    ) -> Result<(Uuid, IncomingReplica)> {
        self.check_new_volume(source.access, &source.parameters)?;
        self.reconcile_temporary(source.id, ownership)?;
        self.finish_commit(source.id)?;
        self.with_reclaim(|| {
            let open = self.pools.open();
            let pool = self.pool_named(&open, pool_name)?;
            let mut name_lock = self.lock_name(&open, source.id.key())?;
            let (mut id, mut holder) = (source.id, locate(&open, source.id)?);
            while let Some(holding) = holder.take() {
                let mut earlier = self.load(name_lock.take(&*holding, id)?)?;
                match earlier.reconcile(ownership)? {
                    ReplicaStatus::Nothing => {}
                    ReplicaStatus::Incoming(pool, incoming) if incoming.serves_for(total_bytes) => {
                        return Ok((pool, incoming));
                    }
                    ReplicaStatus::Incoming(..) | ReplicaStatus::Standby(_, None) => {
                        earlier.destroy()?
                    }
                    ReplicaStatus::Standby(..) => return Err(Error::OwnershipChanged),
                    // The volume moves between two pools of this node.
                    _ if id == source.id && holding.uuid() != pool.uuid() && total_bytes > 0 => {
                        (id, holder) = (id.temporary(), pool_of_temporary(&open, id));
                    }
                    ReplicaStatus::Current(_) | ReplicaStatus::Sealed(_) => {
                        return Err(Error::OwnershipChanged);
                    }
                }
                name_lock.give_back(earlier.locked);
            }
            let locked = name_lock.take(&*pool, id)?;
            let attempt = Uuid::new_v4().as_fields().0;
            let incoming = IncomingReplica { attempt, copied_bytes: 0, total_bytes };
            self.create_replica(
                locked,
                source,
                ownership.renewed().epoch,
                State::Incoming(incoming),
            )?;
            Ok((pool.uuid(), incoming))
        })
    }

    /// Allocates a blank copy of `source`, which begins at this epoch and in this state.
    pub(crate) fn create_replica(
        &self,
        locked: Locked,
        source: &Record,
        epoch: u64,
        state: State,
    ) -> Result<Volume> {
        let pool = locked.pool.clone();
        refuse_if_sick(&*pool, |_| true)?;
        let size = SizeRange { required: Some(source.usable_bytes()), limit: None };
        let is_empty = matches!(state, State::Incoming(incoming) if incoming.is_empty());
        let of_source = (!is_empty).then_some(source.sector_bytes);
        let sector_bytes = pool.sector_bytes(source.access != Access::Block, of_source)?;
        let record = Record {
            id: locked.id,
            state: State::Creating,
            size_bytes: choose_in(size, &*pool, source.access, &source.parameters)?,
            sector_bytes,
            contents: Contents::Blank { format_begun: false },
            // This keeps the backups of an empty replacement from replacing those with the data.
            created_at: if is_empty { SystemTime::now() } else { source.created_at },
            epoch,
            is_tracked: true,
            provisional: false,
            growing_to_bytes: None,
            changing_to: None,
            ..source.clone()
        };
        pool.records().tidy(source.id.key())?;
        pool.records().announce(record.id)?;
        let mut replica = Volume::new(locked, record, &self.settings);
        replica.finish_create(size, state).map(|()| replica)
    }
}
