//! This module deletes a group, and finishes what a crash interrupted.

use holdfast_model::{Change, Group, State, VolumeId};
use holdfast_pools::Sickness;

use crate::store::{Volume, refuse_if_sick};
use crate::{Engine, Error, Result};

impl Engine {
    /// Deletes all members, or none if one of them cannot be deleted now. Volumes that were made
    /// from them are not affected.
    pub fn delete_group(&self, group: &Group) -> Result<()> {
        self.remove_group(group, self.lock_members(group, &group.members)?)
    }

    /// Removes the rest of the group whose create or delete this leader did not finish, and then
    /// the leader.
    pub(crate) fn finish_group_removal(&self, group: &Group, leader: Volume) -> Result<()> {
        let others = self.lock_members(group, group.members.get(1..).unwrap_or_default())?;
        self.remove_group(group, std::iter::once(leader).chain(others).collect())
    }

    /// Locks those of the members that exist. One that is unreadable, or in an unavailable pool, is
    /// an error.
    pub(super) fn lock_members(&self, group: &Group, ids: &[VolumeId]) -> Result<Vec<Volume>> {
        let mut members = Vec::new();
        for id in ids {
            match self.lock_any(*id) {
                Ok(member) if member.record.group.as_ref() == Some(group) => members.push(member),
                // The list in one record is no proof that another belongs to the group.
                Ok(_) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(members)
    }

    pub(super) fn remove_group(&self, group: &Group, mut members: Vec<Volume>) -> Result<()> {
        for member in &members {
            refuse_if_sick(member.pool(), Sickness::refuses_writes)?;
            member.pool().refuse_if_being_read(member.id())?;
            member.prove_unused()?;
        }
        // A crash may have left the directory of a member that has no record.
        for id in &group.members {
            if members.iter().all(|member| member.id() != *id) {
                self.tidy_after(*id)?;
            }
        }
        destroy_together(&mut members)
    }
}

/// Destroys the members, of which the first is the leader. It stops at the first failure, so that
/// the leader stays to tell the sweep about the rest.
pub(super) fn destroy_together(members: &mut [Volume]) -> Result<()> {
    let Some((leader, others)) = members.split_first_mut() else { return Ok(()) };
    for member in others {
        if leader.record.state != State::Deleting {
            match leader.commit(Change::Delete) {
                // A delete must work on a full disk. The mark is tried again once this member has
                // freed its space.
                Err(Error::Host(error)) if error.is_out_of_space() => {}
                outcome => outcome?,
            }
        }
        member.destroy()?;
    }
    leader.destroy()
}
