//! This module deletes backups, frees the space that none of them uses, and checks a repository.

use std::collections::HashSet;
use std::time::Duration;

use bytesize::ByteSize;
use holdfast_model::VolumeId;
use rustic_core::repofile::IndexFile;
use rustic_core::{CheckOptions, ConfigOptions, Id, LimitOption, PruneOptions, RepairIndexOptions};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::lock::Lock;
use crate::repository::{LOCK_PATIENCE, Listed, Listing, Repository, Session};
use crate::retention;
use crate::store::Object;

/// The times of these objects are those of the agents' last prune, and of their last attempt.
const PRUNED: &str = "holdfast/pruned";
const TRIED: &str = "holdfast/tried";
const PRUNE_INTERVAL: Duration = Duration::from_hours(6);
/// New backups wait while a prune waits for the running ones, so all agents together try only this often.
pub const PRUNE_ATTEMPT_INTERVAL: Duration = Duration::from_mins(15);
const PRUNE_PATIENCE: Duration = Duration::from_mins(3);
const COMMAND_PATIENCE: Duration = Duration::from_secs(30);
/// An agent's prune keeps the uploads of an interrupted backup for this long.
pub const UPLOADS_KEPT_FOR: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pruning {
    /// All that no backup uses is freed at once.
    Now,
    /// Recent uploads are kept, and nothing is done if another agent has pruned lately.
    Routine,
}

impl Repository {
    /// Deletes the backups that `choose` picks, and returns their number.
    fn forget(&self, choose: impl Fn(&[Listed]) -> Vec<VolumeId>) -> Result<usize> {
        let lock = self.lock(false, LOCK_PATIENCE)?;
        let session = self.session(Some(&lock))?;
        let all = self.backups(&session)?;
        let chosen = choose(&all);
        let snapshots = all.iter().filter(|listed| chosen.contains(&listed.backup.id));
        let ids: Vec<_> = snapshots.map(|listed| listed.snapshot.id).collect();
        session.backend.explain(session.delete_snapshots(&ids)).map(|()| ids.len())
    }

    pub fn delete(&self, id: VolumeId) -> Result<()> {
        self.forget(|_| vec![id]).map(drop)
    }

    /// Deletes the scheduled backups that this new one has made surplus, and returns their number.
    pub fn thin_out(&self, newest: VolumeId) -> Result<usize> {
        self.forget(|all| {
            retention::surplus(&all.iter().map(|one| &one.backup).collect::<Vec<_>>(), newest)
        })
    }

    /// Returns the packs that no index names, which are being uploaded or were left by an interruption.
    fn unindexed_packs(&self, session: &Session) -> Result<Vec<(Id, Object)>> {
        let (stored, mut indexed) = (self.store.list("data")?, HashSet::new());
        for index in session.backend.explain(session.stream_files::<IndexFile>())? {
            let (_, IndexFile { packs, packs_to_delete, .. }) = session.backend.explain(index)?;
            indexed.extend(packs.iter().chain(&packs_to_delete).map(|pack| *pack.id));
        }
        let packs =
            stored.into_iter().filter_map(|object| Some((object.name.parse().ok()?, object)));
        Ok(packs.filter(|(id, _)| !indexed.contains(id)).collect())
    }

    /// Indexes what an interrupted backup has uploaded, so that it is not uploaded again.
    pub fn adopt_unindexed_packs(&self, lock: &Lock) -> Result<()> {
        let Session { mut rustic, backend } = self.session(Some(lock))?;
        backend.explain(rustic.apply_config(&ConfigOptions::default().set_append_only(false)))?;
        let session = Session { rustic, backend };
        let packs = self.unindexed_packs(&session)?.into_iter();
        let packs = packs.filter_map(|(id, object)| Some((id, object.bytes.try_into().ok()?)));
        session.backend.view.lock().only_packs = Some(packs.collect());
        session.backend.explain(session.repair_index(&RepairIndexOptions::default(), false))
    }

    pub fn prune(&self, pruning: Pruning) -> Result<()> {
        let is_recent =
            |object: &Object, within| object.modified.elapsed().unwrap_or_default() < within;
        let is_routine = pruning == Pruning::Routine;
        if is_routine {
            let is_too_soon = |mark: &Object| {
                let has_pruned = PRUNED.ends_with(&mark.name);
                is_recent(mark, if has_pruned { PRUNE_INTERVAL } else { PRUNE_ATTEMPT_INTERVAL })
            };
            if self.store.list("holdfast")?.iter().any(is_too_soon) {
                return Ok(());
            }
            self.store.write(TRIED, "")?;
        }
        let lock = self.lock(true, if is_routine { PRUNE_PATIENCE } else { COMMAND_PATIENCE })?;
        let mut session = self.session(Some(&lock))?;
        // restic cannot read the marks by which `rustic_core` would put a deletion off.
        let mut options =
            PruneOptions::default().instant_delete(true).no_resize(true).fast_repack(true);
        options.max_repack = LimitOption::Unlimited;
        if is_routine {
            options.keep_pack = UPLOADS_KEPT_FOR.try_into().unwrap_or_default();
            // A prune keeps all backups waiting, so it rewrites only so much at a time.
            options.max_repack = LimitOption::Size(ByteSize::gib(8));
            let unindexed = self.unindexed_packs(&session)?.into_iter();
            let recent = unindexed.filter(|(_, pack)| is_recent(pack, UPLOADS_KEPT_FOR));
            session.backend.view.lock().hidden_packs = recent.map(|(id, _)| id).collect();
        }
        if session.config().append_only == Some(true) {
            return Ok(());
        }
        let small_packs =
            ConfigOptions::default().set_datapack_size(ByteSize::mib(8)).set_datapack_growfactor(0);
        let changed = session.rustic.apply_config(&small_packs);
        let plan = session.backend.explain(changed.and_then(|_| session.prune_plan(&options)))?;
        lock.lease.confirm()?;
        session.backend.explain(session.prune(&options, plan))?;
        self.store.remove_partial_uploads()?;
        if is_routine { self.store.write(PRUNED, "") } else { Ok(()) }
    }

    /// Returns the number of backups, and what is wrong with the repository.
    pub fn check(&self, reads_data: bool) -> Result<(usize, Vec<String>)> {
        let _lock = self.lock(false, LOCK_PATIENCE)?;
        let session = self.session_with(None, None)?;
        let Listing { backups, foreign, mut problems } = self.list(&session)?;
        let trees = backups.iter().map(|listed| &listed.snapshot).chain(&foreign).map(|it| it.tree);
        let options = CheckOptions::default().read_data(reads_data);
        match session.backend.explain(session.check_with_trees(options, trees.collect())) {
            Ok(results) if results.is_ok().is_ok() => {}
            Ok(results) => problems.extend(results.0.iter().map(|(_, finding)| {
                finding.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
            })),
            Err(crate::error::Error::Damaged(why)) => problems.push(why),
            Err(error) => return Err(error),
        }
        Ok((backups.len(), problems))
    }
}
