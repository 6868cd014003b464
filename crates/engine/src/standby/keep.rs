//! This module creates, grows and removes a standby and its journal.
//!
//! A journal is allocated like a volume, so its pool counts its space and wipes it afterwards. Its
//! id has the standby's key, so the standby's lock covers it.

use std::time::{Duration, SystemTime};

use holdfast_model::parameters::{Key, Parameters};
use holdfast_model::{
    Access, Change, Commit, CommitId, Contents, Description, Ownership, Record, ReplicaStatus,
    SizeRange, State, VolumeId, usual_journal_bytes,
};
use holdfast_pools::Pool;

use crate::status::sizing::choose_in;
use crate::store::{Volume, locate, read_record};
use crate::{Engine, Error, Result};

/// A journal that has grown keeps its size for at least this long.
const KEEP_LARGE_JOURNAL_FOR: Duration = Duration::from_secs(3600);

fn is_old(time: SystemTime) -> bool {
    time.elapsed().is_ok_and(|age| age > KEEP_LARGE_JOURNAL_FOR)
}

fn is_oversized(journal: &Record, volume_bytes: u64) -> bool {
    journal.size_bytes / 2 >= usual_journal_bytes(volume_bytes) && is_old(journal.created_at)
}

impl Engine {
    /// Creates the standby that the ownership names, or grows it to its source's size.
    pub fn keep_standby(&self, source: &Description, ownership: Ownership) -> Result<()> {
        let Description { pool_name, record: source } = source;
        self.check_new_volume(source.access, &source.parameters)?;
        self.reconcile_temporary(source.id, ownership)?;
        self.finish_commit(source.id)?;
        self.with_reclaim(|| {
            let open = self.pools.open();
            let pool = self.pool_named(&open, pool_name)?;
            if ownership.standby != Some(pool.uuid()) {
                return Err(Error::OwnershipChanged);
            }
            let mut name_lock = self.lock_name(&open, source.id.key())?;
            if let Some(holder) = locate(&open, source.id)? {
                let mut earlier = self.load(name_lock.take(&*holder, source.id)?)?;
                match earlier.reconcile(ownership)? {
                    ReplicaStatus::Nothing => name_lock.give_back(earlier.locked),
                    _ if earlier.record.standby().is_some() => {
                        return earlier.make_room_for(source);
                    }
                    _ => return Err(Error::OwnershipChanged),
                }
            }
            let (locked, state) =
                (name_lock.take(&*pool, source.id)?, State::Standby(Default::default()));
            let mut standby = self.create_replica(locked, source, ownership.epoch, state)?;
            let made = standby.make_room_for(source);
            standby.undo_create_after(made)
        })
    }

    /// Shrinks the journal of a standby whose volume is idle, since no commit comes to do so.
    pub(crate) fn shrink_idle_journal(&self, pool: &dyn Pool, record: &Record) -> Result<()> {
        let last = record.standby().and_then(|standby| standby.latest());
        let is_idle = last.is_some_and(|commit| is_old(commit.instant));
        let is_large = |journal: Record| is_oversized(&journal, record.size_bytes);
        if !is_idle || !read_record(pool, record.id.journal())?.is_some_and(is_large) {
            return Ok(());
        }
        let ids = [record.id];
        let (_alone, mut volume) = (self.begin_receiving(&ids)?, self.lock(record.id)?);
        match volume.record.standby() {
            Some(standby) if standby.pending.is_none() => volume.shrink_journal(0),
            _ => Ok(()),
        }
    }

    /// Destroys a standby that its user has turned off, or whose volume has been deleted. It leaves
    /// alone a standby that a later ownership has named.
    pub fn remove_standby(&self, id: VolumeId, ownership: Ownership) -> Result<()> {
        let is_meant = |volume: &Volume| {
            volume.record.standby().is_some()
                && volume.record.epoch <= ownership.epoch
                && volume.pool().uuid() != ownership.pool
        };
        self.lock_if_present(id)?.filter(is_meant).map_or(Ok(()), |mut standby| standby.destroy())
    }
}

impl Volume {
    /// Gives the standby its source's size, and a journal.
    pub(super) fn make_room_for(&mut self, source: &Record) -> Result<()> {
        self.storage()?;
        self.grow_to(source.size_bytes)?;
        let usual_bytes = usual_journal_bytes(source.size_bytes);
        let is_usable = self.with_journal(|journal| {
            let is_usable = journal.record.state == State::Journal && journal.storage().is_ok();
            if is_usable { journal.grow_to(usual_bytes) } else { journal.destroy() }
                .map(|()| is_usable)
        })?;
        if is_usable == Some(true) { Ok(()) } else { self.create_journal(usual_bytes) }
    }

    fn create_journal(&mut self, bytes: u64) -> Result<()> {
        let size = SizeRange { required: Some(bytes), limit: None };
        let provisioning =
            self.record.parameters.to_text().remove_entry(&Key::Provisioning.to_string());
        let parameters = Parameters::parse(provisioning)?;
        let record = Record {
            created_at: SystemTime::now(),
            size_bytes: choose_in(size, self.pool(), Access::Block, &parameters)?,
            access: Access::Block,
            contents: Contents::Blank { format_begun: false },
            created_with: parameters.clone(),
            parameters,
            workload: Default::default(),
            source: None,
            growing_to_bytes: None,
            changing_to: None,
            ..self.record.copy_as(self.id().journal(), State::Creating)
        };
        self.pool().records().announce(record.id)?;
        self.with_sibling(record, |journal| journal.finish_create(size, State::Journal))
    }

    /// Runs `work` on the standby's journal, if it has one.
    pub(super) fn with_journal<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let record = read_record(self.pool(), self.id().journal())?;
        record.map(|record| self.with_sibling(record, work)).transpose()
    }

    /// Gives back the space that a rare large commit has taken. The last one used `used_bytes`.
    pub(super) fn shrink_journal(&mut self, used_bytes: u64) -> Result<()> {
        let size_bytes = self.record.size_bytes;
        let has_removed = self.with_journal(|journal| {
            let is_due = is_oversized(&journal.record, size_bytes)
                && used_bytes < journal.record.size_bytes / 8;
            if is_due { journal.destroy().map(|()| true) } else { Ok(false) }
        })?;
        if has_removed == Some(true) {
            self.create_journal(usual_journal_bytes(size_bytes))
        } else {
            Ok(())
        }
    }

    /// Removes the journal of a copy that is no longer a standby. The sweep repeats a failure.
    pub(crate) fn drop_journal(&mut self) {
        if let Err(error) = self.with_journal(Self::destroy) {
            tracing::info!(volume = %self.id(), %error, "its journal stays for now");
        }
    }

    /// Turns the sealed source of a move into the standby of its new owner.
    pub(crate) fn become_standby(&mut self, epoch: u64) -> Result<()> {
        let commit = Commit {
            // No source has this series, so the first commit compares everything.
            id: CommitId { series: 0, number: 0 },
            instant: self.locked.last_commit().unwrap_or(self.record.created_at),
            size_bytes: self.record.size_bytes,
            members: self.locked.standby_group(),
            sealed_at: None,
        };
        self.commit(Change::BecomeStandby(epoch, commit))?;
        tracing::info!(volume = %self.id(), epoch, "is the standby");
        Ok(())
    }
}
