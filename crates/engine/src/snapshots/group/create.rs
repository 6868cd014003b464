//! This module takes a group snapshot.

use holdfast_model::{BadGroup, Group, NameKey, Record, Source, VolumeId, text};
use holdfast_pools::OpenPools;

use super::GroupSnapshot;
use super::delete::destroy_together;
use super::find::search;
use crate::store::{NameLock, Volume, named, refuse_if_sick};
use crate::{Engine, Error, Progress, Result};

/// This is the locked name of a member that does not exist yet.
struct MemberName {
    source: VolumeId,
    name: String,
    lock: NameLock,
}

impl Engine {
    /// Takes a snapshot of each volume in its own pool, all at one instant. It is idempotent for
    /// each name.
    pub fn snapshot_group(
        &self,
        name: &str,
        sources: &[VolumeId],
        progress: Progress,
    ) -> Result<GroupSnapshot> {
        text::check_volume_name(name)?;
        let sources = Group::sort_sources(sources.to_vec())?;
        self.with_reclaim(|| {
            let open = self.pools.open();
            for earlier in search(&open, |group| group.name == name)? {
                earlier
                    .members
                    .iter()
                    .try_for_each(|id| self.refuse_if_filling(&open, id.key()))?;
            }
            let _name_lock = self.lock_name(&open, NameKey::of_group(name))?;
            let group = match self.earlier_group(&open, name, &sources)? {
                Some(earlier) => earlier,
                None => self.take_group(&open, name, &sources, progress)?,
            };
            // The records are read back, so that a retry returns exactly the same time.
            self.group_snapshot(&group)
        })
    }

    /// Returns the finished group of this name, and removes an unfinished one.
    fn earlier_group(
        &self,
        open: &OpenPools,
        name: &str,
        sources: &[VolumeId],
    ) -> Result<Option<Group>> {
        for group in search(open, |group| group.name == name)? {
            let members = self.lock_members(&group, &group.members)?;
            let Some(first) = members.first() else { continue };
            if group.leader() == Some(first.id()) && first.record.state.is_unfinished() {
                self.remove_group(&group, members)?;
                continue;
            }
            let is_wanted = |member: &Volume| {
                member.record.source.is_some_and(|source| sources.contains(&source.id()))
            };
            if group.members.len() != sources.len() || !members.iter().all(is_wanted) {
                return Err(Error::GroupExists(text::excerpt(name)));
            }
            return Ok(Some(group));
        }
        Ok(None)
    }

    fn take_group(
        &self,
        open: &OpenPools,
        name: &str,
        sources: &[VolumeId],
        progress: Progress,
    ) -> Result<Group> {
        let mut names = self.lock_member_names(open, name, sources)?;
        let mut planned = Vec::new();
        for MemberName { source, name, lock } in &mut names {
            let origin = self.lock_source(Source::Volume(*source))?;
            refuse_if_sick(origin.pool(), |_| true)?;
            let record = origin.record.snapshot(name, origin.pool().uuid());
            planned.push((lock.take(origin.pool(), record.id)?, record, origin));
        }
        planned.sort_by_key(|(locked, ..)| locked.id);
        let group = Group::new(name, planned.iter().map(|(locked, ..)| locked.id).collect())?;

        let mut members = Vec::new();
        let take = || {
            let mut origins = Vec::new();
            for (locked, record, origin) in planned {
                let record = Record { group: Some(group.clone()), ..record };
                let member = Volume::new(locked, record, &self.settings);
                member.announce()?;
                members.push(member);
                members.last_mut().map(|member| member.begin_filling(None)).transpose()?;
                origins.push(origin);
            }
            let pairs = origins.into_iter().zip(&mut members).collect();
            let taken_at = self.take_together(pairs, progress)?;
            let mut leader_last = members.iter_mut().rev();
            leader_last.try_for_each(|one| one.mark_ready(one.record.size_bytes, taken_at))
        };
        let taken = { take }();
        if taken.is_err()
            && let Err(error) = destroy_together(&mut members)
        {
            tracing::warn!(group = %group.id, %error, "a group that failed is not yet removed");
        }
        taken.map(|()| group)
    }

    /// Locks the name of each source's member, and returns them in the order of the sources.
    fn lock_member_names(
        &self,
        open: &OpenPools,
        group: &str,
        sources: &[VolumeId],
    ) -> Result<Vec<MemberName>> {
        let mut wanted: Vec<(NameKey, String, VolumeId)> = Vec::new();
        for source in sources {
            let volume = self.record(*source)?.name;
            let name = Group::member_name(group, &volume);
            // Pools that were brought together on one node may have volumes of one name.
            if wanted.iter().any(|(_, other, _)| *other == name) {
                return Err(BadGroup::Twice(volume).into());
            }
            wanted.push((NameKey::of_snapshot(&name), name, *source));
        }
        wanted.sort();
        let mut names = Vec::new();
        for (key, name, source) in wanted {
            let mut lock = self.lock_name(open, key)?;
            for (pool, record) in named(open, key, &name)? {
                match &record.group {
                    // The search for the group could not read this record a moment ago.
                    Some(other) if other.name == group => return Err(Error::Busy),
                    None if record.is_snapshot && record.state.is_unfinished() => {}
                    _ => return Err(Error::MemberNameTaken(name)),
                }
                let mut interrupted = self.load(lock.take(&*pool, record.id)?)?;
                interrupted.finish_removal()?;
                lock.give_back(interrupted.locked);
            }
            names.push(MemberName { source, name, lock });
        }
        names.sort_by_key(|name| name.source);
        Ok(names)
    }
}

impl Volume {
    /// Leaves the first trace of a new member, in place of any that an interrupted create left.
    fn announce(&self) -> Result<()> {
        let (records, key) = (self.pool().records(), self.id().key());
        if records.is_untidy(key)? {
            records.tidy(key)?;
        }
        Ok(records.announce(self.id())?)
    }
}
