//! This module keeps the status of a volume's standby, on the volume's own node. It is in a file,
//! so that the command line shows what the agent knows.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use holdfast_host::tracking::{self, Reader};
use holdfast_model::VolumeId;
use holdfast_model::text::duration;
use holdfast_model::text::time::{from_unix_millis, to_unix_millis};
use holdfast_model::versioned::{self, Versioned};
use holdfast_pools::{NodeFile, NodeFiles, PoolError};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::store::{Locked, read_record};
use crate::{Engine, Error, Problem, Result};

/// The status of an idle volume is written again only this often.
const IDLE_REFRESH: Duration = Duration::from_secs(60);
/// A standby is behind when its lag exceeds two intervals by this much.
const LAG_ALLOWANCE: Duration = Duration::from_secs(20);

/// This is what the controller has last said of a volume's standby.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    pub node: Option<String>,
    /// The volumes that are committed together have the lowest of their ids here.
    pub group: Option<VolumeId>,
    /// The standby has a commit of this instant.
    pub instant: Option<SystemTime>,
    pub problem: Option<String>,
}

/// The times are in Unix milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Stored {
    node: Option<String>,
    group: Option<VolumeId>,
    instant: Option<u64>,
    /// The standby lacked nothing at this time.
    complete_at: Option<u64>,
    /// The volume has not changed at any check since then.
    idle: bool,
    problem: Option<String>,
    failure: Option<String>,
}

impl Versioned for Stored {}

/// This is the state of the standby of a volume that has `standbyEvery`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protection {
    pub every: Duration,
    pub assignment: Assignment,
    /// The standby has all that was written until this long ago. It is unknown without a commit.
    pub lag: Option<Duration>,
    /// The last commit failed for this reason.
    pub failure: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Statuses {
    writing: Mutex<()>,
    /// Each idle volume was last checked at this time, which may be later than its file says.
    idle_checks: Mutex<HashMap<VolumeId, SystemTime>>,
}

fn read(files: &NodeFiles, id: VolumeId) -> Stored {
    let bytes = files.read(id, NodeFile::Protection).ok().flatten();
    bytes.and_then(|bytes| versioned::decode(&bytes).ok()).unwrap_or_default()
}

pub(super) fn standby_node(files: &NodeFiles, id: VolumeId) -> Option<String> {
    read(files, id).node
}

impl Protection {
    pub(crate) fn read(files: &NodeFiles, id: VolumeId, every: Duration) -> Self {
        Self::at(read(files, id), every, SystemTime::now())
    }

    fn at(stored: Stored, every: Duration, now: SystemTime) -> Self {
        let Stored { node, group, instant, complete_at, idle, problem, failure } = stored;
        let since = |at: u64| {
            let elapsed = now.duration_since(from_unix_millis(at)).unwrap_or_default();
            let is_checked =
                elapsed < every.saturating_add(IDLE_REFRESH).saturating_add(LAG_ALLOWANCE);
            if idle && is_checked { elapsed.min(every) } else { elapsed }
        };
        Self {
            lag: instant.and(complete_at.max(instant)).map(since),
            assignment: Assignment { node, group, instant: instant.map(from_unix_millis), problem },
            every,
            failure,
        }
    }

    pub fn problem(&self) -> Option<Problem> {
        let Assignment { node, problem, .. } = &self.assignment;
        let why = problem.clone().or(self.failure.clone());
        let Some(node) = node.clone() else {
            let unassigned =
                "its standby has no node yet; if that lasts, check that a controller runs";
            return Some(Problem::Unprotected(why.unwrap_or_else(|| unassigned.to_owned())));
        };
        let Some(lag) = self.lag else {
            let why = why.unwrap_or_else(|| "wait for the first copy".to_owned());
            return Some(Problem::Unprotected(format!(
                "its standby on {node} has no commit yet; {why}"
            )));
        };
        let is_late = lag > self.every.saturating_mul(2).saturating_add(LAG_ALLOWANCE);
        let why =
            why.unwrap_or_else(|| "a long commit is under way, or its agent is down".to_owned());
        (is_late || problem.is_some()).then_some(Problem::StandbyBehind { node, lag, why })
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (&self.assignment.node, self.lag) {
            (Some(node), Some(lag)) => {
                write!(formatter, "on {node}, {} behind", duration::rough(lag))
            }
            (Some(node), None) => write!(formatter, "on {node}, with no commit yet"),
            (None, _) => write!(formatter, "none"),
        }
    }
}

impl Locked {
    /// Returns whether the volume has a standby, and so keeps its device while it is unmounted.
    pub(crate) fn has_standby(&self) -> bool {
        standby_node(self.pool.records().node_files(), self.id).is_some()
    }

    /// Returns this volume and those that are committed with it, in the order of their ids.
    pub(crate) fn standby_group(&self) -> Vec<VolumeId> {
        let files = self.pool.records().node_files();
        let group = read(files, self.id).group;
        let mut ids = files.ids(NodeFile::Protection).unwrap_or_default();
        ids.retain(|id| group.is_some() && read(files, *id).group == group);
        ids.push(self.id);
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// Returns the instant of the last commit that this node has sent.
    pub(crate) fn last_commit(&self) -> Option<SystemTime> {
        read(self.pool.records().node_files(), self.id).instant.map(from_unix_millis)
    }
}

impl Engine {
    /// A status that cannot be written shows a growing lag, and is no reason to stop the commits.
    fn change_protection(&self, id: VolumeId, change: impl FnOnce(&mut Stored)) {
        let (files, _alone) = (self.pools.node_files(), self.statuses.writing.lock());
        let before = read(files, id);
        let mut after = before.clone();
        change(&mut after);
        let path = files.path(id, NodeFile::Protection);
        let write = || {
            let bytes =
                versioned::encode(&after).map_err(|error| PoolError::unreadable(error, &path))?;
            files.write(id, NodeFile::Protection, &bytes)
        };
        if after != before
            && let Err(error) = write()
        {
            tracing::warn!(volume = %id, %error, "the status of its standby was not written");
        }
    }

    pub fn note_assignment(&self, id: VolumeId, assignment: &Assignment) {
        let Assignment { node, group, instant, problem } = assignment.clone();
        let has_another_node = standby_node(self.pools.node_files(), id) != node;
        self.change_protection(id, |stored| {
            if stored.node != node || instant.is_none() {
                let failure = stored.failure.take().filter(|_| stored.node == node);
                *stored = Stored { failure, ..Stored::default() };
            }
            (stored.node, stored.group, stored.problem) = (node, group, problem);
            stored.instant = stored.instant.max(instant.map(to_unix_millis));
        });
        if has_another_node {
            self.complete_groups.forget();
        }
    }

    pub fn note_failure(&self, id: VolumeId, why: &str) {
        self.change_protection(id, |stored| {
            (stored.failure, stored.idle) = (Some(why.to_owned()), false);
        });
    }

    pub(super) fn note_commit(&self, id: VolumeId, instant: SystemTime) {
        self.change_protection(id, |stored| {
            let at = Some(to_unix_millis(instant));
            (stored.instant, stored.complete_at, stored.idle, stored.failure) =
                (at, at, false, None);
        });
        self.statuses.idle_checks.lock().remove(&id);
    }

    pub(super) fn note_check(&self, id: VolumeId, at: SystemTime, is_idle: bool) {
        let last_idle =
            if is_idle { Some(at) } else { self.statuses.idle_checks.lock().remove(&id) };
        self.statuses.idle_checks.lock().extend(is_idle.then_some((id, at)));
        let is_old = |then: u64| {
            at.duration_since(from_unix_millis(then)).is_ok_and(|age| age >= IDLE_REFRESH)
        };
        self.change_protection(id, |stored| {
            if stored.idle != is_idle || stored.complete_at.is_none_or(is_old) {
                stored.complete_at = stored.complete_at.max(last_idle.map(to_unix_millis));
            }
            stored.idle = is_idle;
            stored.failure.take_if(|_| is_idle);
        });
    }

    /// Stops tracking the volumes that no longer need a standby, and releases their idle devices.
    pub fn tidy_protection(&self) -> Result<()> {
        let mut ids = self.pools.node_files().ids(NodeFile::Protection)?;
        ids.extend(self.trackers.ids());
        ids.sort_unstable();
        ids.dedup();
        // The pool of a volume that cannot be read reports that itself.
        let has_ended =
            |id: &VolumeId| match self.pool_of(*id).and_then(|pool| read_record(&*pool, *id)) {
                Ok(record) => record.is_none_or(|record| record.protected_every().is_none()),
                Err(error) => matches!(error, Error::NotFound(_)),
            };
        let ended = ids.into_iter().filter(has_ended).filter(|id| self.trackers.forget(*id));
        ended.map(|id| self.end_protection(id)).fold(Ok(()), Result::and)
    }

    fn end_protection(&self, id: VolumeId) -> Result<()> {
        let volume = self.lock_if_present(id)?;
        if let Some(stack) = volume.as_ref().map(|one| one.locked.stack()).transpose()?.flatten() {
            tracking::stop_pinned(stack.base.number, Reader::Standby)?;
        }
        self.statuses.idle_checks.lock().remove(&id);
        self.pools.node_files().remove(id, NodeFile::Protection)?;
        volume.map_or(Ok(()), |one| one.locked.release_if_abandoned(one.record.access))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(seconds: u64, stored: &Stored) -> Protection {
        let now = from_unix_millis(1_000_000).checked_add(Duration::from_secs(seconds)).unwrap();
        Protection::at(stored.clone(), Duration::from_secs(5), now)
    }

    #[test]
    fn the_lag_of_an_idle_volume_grows_only_when_nothing_checks_it() {
        let sample = include_bytes!("../../golden/format-1/protection.json");
        let idle: Stored = versioned::decode(sample).unwrap();
        assert_eq!(versioned::encode(&idle).unwrap(), sample);
        let lags = [2, 60, 90].map(|seconds| after(seconds, &idle).lag.unwrap().as_secs());
        assert_eq!(lags, [2, 5, 90]);
        assert_eq!(after(60, &idle).problem(), None);
        assert!(matches!(after(90, &idle).problem(), Some(Problem::StandbyBehind { .. })));

        let busy = Stored { idle: false, ..idle };
        assert_eq!(after(30, &busy).problem(), None);
        assert!(matches!(after(31, &busy).problem(), Some(Problem::StandbyBehind { .. })));
        let empty = Stored { instant: None, ..busy };
        assert!(matches!(after(0, &empty).problem(), Some(Problem::Unprotected(_))));
    }
}
