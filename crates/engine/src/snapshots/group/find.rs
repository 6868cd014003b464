//! This module finds groups and reads their members. It takes no lock.

use std::time::SystemTime;

use holdfast_model::{Group, Record, State, VolumeId, text};
use holdfast_pools::{OpenPools, Pool};

use crate::store::{locate, read_record, unavailable};
use crate::{Engine, Error, Result};

/// This is a group whose members are all ready.
#[derive(Clone, Debug)]
pub struct GroupSnapshot {
    pub group: Group,
    pub taken_at: SystemTime,
    pub members: Vec<Record>,
}

/// Returns each wanted group once, in any state. It skips unreadable records, since one damaged
/// volume must not stop every call about groups.
pub(super) fn search(open: &OpenPools, wanted: impl Fn(&Group) -> bool) -> Result<Vec<Group>> {
    let mut found = Vec::new();
    for pool in &open.available {
        for key in pool.records().keys()? {
            for id in pool.records().ids(key)? {
                if let Ok(Some(Record { group: Some(group), .. })) = read_record(&**pool, id)
                    && wanted(&group)
                    && !found.contains(&group)
                {
                    found.push(group);
                }
            }
        }
    }
    Ok(found)
}

/// Reads the group from its leader. An unreadable record under the key is an error, since it might
/// be the leader's.
fn read_from_leader(pool: &dyn Pool, id: VolumeId) -> Result<Option<Group>> {
    let mut candidates = pool.records().ids(id.key())?;
    candidates.extend(pool.stored_ids(Some(id.key()))?);
    for candidate in candidates {
        if let Some(Record { group: Some(group), .. }) = read_record(pool, candidate)?
            && group.id == id
        {
            return Ok(Some(group));
        }
    }
    Ok(None)
}

fn read_member(open: &OpenPools, id: VolumeId) -> Result<Option<Record>> {
    locate(open, id)?.map_or(Ok(None), |pool| read_record(&*pool, id))
}

impl Engine {
    /// Returns the group in any state. `None` means that it is certainly not on this node.
    pub fn find_group(&self, id: VolumeId) -> Result<Option<Group>> {
        let open = self.pools.open();
        let home = open.available.iter().find(|pool| pool.uuid() == id.first_pool());
        if let Some(pool) = home
            && let Some(group) = read_from_leader(&**pool, id)?
        {
            return Ok(Some(group));
        }
        // The other members may have outlived the leader's pool.
        match (search(&open, |group| group.id == id)?.pop(), open.failed.first()) {
            (None, Some(failed)) if home.is_none() => Err(unavailable(failed)),
            (found, _) => Ok(found),
        }
    }

    /// Returns the group that has this id or name.
    pub fn resolve_group(&self, id_or_name: &str) -> Result<Group> {
        let (open, id) = (self.pools.open(), VolumeId::parse(id_or_name));
        let mut found = search(&open, |group| Some(group.id) == id || group.name == id_or_name)?;
        let name = text::excerpt(id_or_name);
        if found.len() > 1 {
            let ids = found.iter().map(|group| group.id).collect();
            return Err(Error::AmbiguousGroup { name, ids });
        }
        found.pop().ok_or_else(|| open.failed.first().map_or(Error::NoGroup(name), unavailable))
    }

    /// Reads the members, and fails unless all of them are ready.
    pub fn group_snapshot(&self, group: &Group) -> Result<GroupSnapshot> {
        let open = self.pools.open();
        // The leader is read last, so that a delete that has just begun does not look like damage.
        let mut members = Vec::new();
        for id in group.members.iter().rev() {
            members.extend(read_member(&open, *id)?);
        }
        members.reverse();
        let Some(first) = members.first().filter(|first| first.state == State::Ready) else {
            return Err(Error::NoGroup(group.id.to_string()));
        };
        for id in &group.members {
            let ready = members.iter().find(|one| one.id == *id && one.state == State::Ready);
            let storage = locate(&open, *id)?.map(|pool| pool.storage(*id)).transpose()?.flatten();
            if ready.zip(storage).is_none_or(|(one, storage)| storage.size_bytes < one.size_bytes) {
                return Err(Error::MemberMissing { group: group.name.clone(), member: *id });
            }
        }
        Ok(GroupSnapshot { group: group.clone(), taken_at: first.created_at, members })
    }

    /// Returns whether the snapshot may be used. A member may not while its leader is known to be
    /// unfinished. It may if the leader is lost, since its own data is still good.
    pub fn is_ready_snapshot(&self, record: &Record) -> bool {
        let is_unfinished = |leader| match read_member(&self.pools.open(), leader) {
            Ok(Some(leader)) => leader.state.is_unfinished(),
            Ok(None) | Err(_) => false,
        };
        let leader = record.group.as_ref().and_then(Group::leader);
        record.state == State::Ready
            && !leader.is_some_and(|leader| leader != record.id && is_unfinished(leader))
    }
}
