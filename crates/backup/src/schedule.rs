//! This module makes the backups that `backupEvery` asks for, and prunes what they have replaced.
//! It runs in the agent, so backups go on without the controller and the orchestrator.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use holdfast_engine::{BackupStatus, Engine, VolumeStatus, user_of};
use holdfast_model::parameters::workload;
use holdfast_model::text::time::rfc3339;
use holdfast_model::{BackupKind, BackupRequest, MAX_GROUP_MEMBERS, VolumeId, joined};

use crate::maintenance::{PRUNE_ATTEMPT_INTERVAL, UPLOADS_KEPT_FOR};
use crate::worker::Workers;

const SCAN_INTERVAL: Duration = Duration::from_secs(5);
/// A failed backup is tried again after its interval, or after this long if that is sooner.
const MAX_RETRY_DELAY: Duration = Duration::from_mins(2);
/// A backup that was asked for waits behind no more than this many scheduled ones.
const MAX_RUNNING: usize = 2;

struct Member {
    id: VolumeId,
    label: String,
    repository: String,
    /// These name the Pods or allocations that use the volume, or else its last group.
    users: Vec<String>,
    status: BackupStatus,
}

impl Member {
    fn of(volume: VolumeStatus) -> Option<Self> {
        let (record, status) = (volume.record?, volume.backup?);
        let mut users: Vec<_> =
            volume.mounts.iter().filter_map(|mount| user_of(&mount.path)).collect();
        if users.is_empty() {
            users.extend(status.group.map(|group| group.to_string()));
        }
        let claim =
            record.workload.get(workload::NAMESPACE).zip(record.workload.get(workload::CLAIM));
        let label =
            claim.map_or(record.name.clone(), |(namespace, claim)| format!("{namespace}.{claim}"));
        Some(Self {
            id: record.id,
            label,
            repository: record.parameters.backup_repository(),
            users,
            status,
        })
    }

    /// Returns for how long a backup has been due. One from the future is from a wrong clock.
    fn lateness(&self) -> Option<Duration> {
        match self.status.scheduled_at.and_then(|at| at.elapsed().ok()) {
            Some(age) => age.checked_sub(self.status.every?),
            None => Some(Duration::MAX),
        }
    }
}

/// Returns the volumes to back up together, the most overdue first.
fn due_groups(members: Vec<Member>) -> Vec<Vec<Member>> {
    let keys =
        |one: &Member| one.users.iter().map(|user| format!("{} {user}", one.repository)).collect();
    let mut due = Vec::new();
    for mut group in joined(members, keys) {
        group.sort_by_key(|member| member.id);
        while !group.is_empty() {
            due.push(group.drain(..group.len().min(MAX_GROUP_MEMBERS)).collect::<Vec<_>>());
        }
    }
    let lateness = |group: &Vec<Member>| group.iter().filter_map(Member::lateness).max();
    due.retain(|group| lateness(group).is_some());
    due.sort_by_cached_key(|group| std::cmp::Reverse(lateness(group)));
    due
}

fn request_for(group: &[Member]) -> Option<BackupRequest> {
    let Member { label, repository, .. } = group.iter().min_by_key(|member| &member.label)?;
    let label = &label[..label.floor_char_boundary(100)];
    let time = rfc3339(SystemTime::now()).replace(['-', ':'], "");
    Some(BackupRequest {
        repository: repository.clone(),
        // Several clusters may share a repository.
        name: format!("{label}-{time}-{:04x}", rand::random::<u16>()),
        kind: BackupKind::Scheduled,
        volumes: group.iter().map(|member| member.id).collect(),
    })
}

#[derive(Default)]
struct Schedule {
    running: Vec<(Vec<VolumeId>, Duration, JoinHandle<()>)>,
    /// Each of these volumes had an attempt that ended at this time, and waits this long for the next.
    pauses: HashMap<VolumeId, (Instant, Duration)>,
    pruning: HashMap<String, (Instant, JoinHandle<()>)>,
}

/// Runs the schedule on a thread of its own, for as long as the process lives.
pub fn start(engine: Arc<Engine>, workers: Arc<Workers>) {
    if engine.repository_names().is_empty() {
        return;
    }
    let mut schedule = Schedule::default();
    thread::spawn(move || {
        loop {
            thread::sleep(SCAN_INTERVAL);
            if let Err(error) = schedule.back_up(&engine) {
                tracing::warn!(%error, "the volumes cannot be checked for backups that are due");
            }
            schedule.prune(&workers);
        }
    });
}

impl Schedule {
    fn back_up(&mut self, engine: &Arc<Engine>) -> holdfast_engine::Result<()> {
        for (volumes, pause, _) in self.running.extract_if(.., |(.., thread)| thread.is_finished())
        {
            self.pauses.extend(volumes.into_iter().map(|id| (id, (Instant::now(), pause))));
        }
        self.pauses.retain(|_, (since, pause)| since.elapsed() < *pause);
        let members = engine.scheduled_volumes()?.into_iter().filter_map(Member::of).collect();
        for group in due_groups(members) {
            let is_waiting = |Member { id, .. }: &Member| {
                self.pauses.contains_key(id)
                    || self.running.iter().any(|(ids, ..)| ids.contains(id))
            };
            if self.running.len() >= MAX_RUNNING || group.iter().any(is_waiting) {
                continue;
            }
            let Some(request) = request_for(&group) else { continue };
            let intervals = group.iter().filter_map(|member| member.status.every);
            let pause =
                intervals.map(|every| every.div_f32(2.0)).fold(MAX_RETRY_DELAY, Duration::min);
            let (volumes, engine) = (request.volumes.clone(), Arc::clone(engine));
            let thread = thread::spawn(move || match engine.back_up(&request, &|_, _| {}) {
                Ok(_) => tracing::info!(name = request.name, "backed up"),
                Err(error) => {
                    tracing::warn!(name = request.name, %error, "a scheduled backup failed")
                }
            });
            self.running.push((volumes, pause, thread));
        }
        Ok(())
    }

    /// A prune keeps recent uploads, so it is repeated until those of a deleted backup are old enough.
    fn prune(&mut self, workers: &Arc<Workers>) {
        self.pruning.retain(|_, (at, thread)| {
            !thread.is_finished() || at.elapsed() < PRUNE_ATTEMPT_INTERVAL
        });
        let mut deletions = workers.deletions.lock();
        deletions.retain(|_, at| at.elapsed() < UPLOADS_KEPT_FOR.saturating_mul(2));
        for repository in deletions.keys() {
            self.pruning.entry(repository.clone()).or_insert_with(|| {
                let (repository, workers) = (repository.clone(), Arc::clone(workers));
                let prune = move || {
                    if let Err(error) = workers.prune(&repository) {
                        tracing::warn!(repository, %error, "the repository is pruned later");
                    }
                };
                (Instant::now(), thread::spawn(prune))
            });
        }
    }
}
