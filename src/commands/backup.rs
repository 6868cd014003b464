//! This module implements `holdfast backup`.

use holdfast_backup::{Direct, Pruning};
use holdfast_control::report::BackupRow;
use holdfast_engine::{BackupFault, Engine, Prefer};
use holdfast_model::text::{self, BadValue};
use holdfast_model::{
    Backup, BackupKind, BackupRequest, BackupVolume, DEFAULT_REPOSITORY, VolumeId,
};

use crate::arguments::{BackupCommand, BackupFlags};
use crate::output::{self, Check, Output, with_progress};
use crate::{Error, Result};

pub fn run(engine: &Engine, direct: &Direct, flags: BackupFlags, output: Output) -> Result<()> {
    let BackupFlags { repository, command } = flags;
    let given = repository.as_deref();
    match command {
        BackupCommand::Create { volume, name } => {
            engine.assemble_pools();
            let record = engine.record(engine.resolve(&volume.volume, Prefer::Ready)?)?;
            let repository = repository.unwrap_or_else(|| record.parameters.backup_repository());
            let request = BackupRequest {
                repository,
                name,
                kind: BackupKind::Single,
                volumes: vec![record.id],
            };
            let (backup, is_new) = with_progress(|progress| engine.back_up(&request, progress))?;
            output.backup(&backup, is_new)
        }
        BackupCommand::List => output
            .backups(&list(engine, given)?.iter().flat_map(BackupRow::all_of).collect::<Vec<_>>()),
        BackupCommand::Delete { backup: name } => {
            let backup = find(engine, given, &name)?;
            if backup.volumes.len() > 1
                && VolumeId::parse(&name).is_some_and(|id| backup.member(id).is_some())
            {
                return Err(Error::PartOfBackup(backup.name));
            }
            engine.delete_backup(&backup)?;
            if let Err(error) = direct.prune(&backup.repository, Pruning::Now) {
                output::remark(&format!(
                    "warning: its space is not free until `backup prune`: {error}"
                ));
            }
            output.deleted(backup.id, &backup.name, None)
        }
        BackupCommand::Check { quick } => {
            let check = |repository: &str| {
                let (backups, problems) = direct.check(repository, !quick)?;
                Ok(Check {
                    repository: repository.to_owned(),
                    backups,
                    healthy: problems.is_empty(),
                    problems,
                })
            };
            output.checks(&in_each(engine, given, check)?)
        }
        BackupCommand::Prune => {
            let prune = |name: &str| direct.prune(name, Pruning::Now).map(|()| name.to_owned());
            output.render(&in_each(engine, given, prune)?, |names| {
                format!("Pruned {}.", names.join(", "))
            })
        }
    }
}

/// Works on the given repository, or on all. One that has had no backup yet is passed over, unless
/// that leaves none.
fn in_each<T>(
    engine: &Engine,
    given: Option<&str>,
    work: impl Fn(&str) -> holdfast_engine::Result<T>,
) -> Result<Vec<T>> {
    let names = given.map_or_else(|| engine.repository_names(), |name| vec![name.to_owned()]);
    engine.require_repository(names.first().map_or(DEFAULT_REPOSITORY, String::as_str))?;
    let (mut outcomes, mut missing) = (Vec::new(), Vec::new());
    for name in names {
        match work(&name) {
            Err(
                error @ holdfast_engine::Error::Backup { fault: BackupFault::NoRepository, .. },
            ) => missing.push(error),
            outcome => outcomes.push(outcome?),
        }
    }
    let failure = missing.pop_if(|_| outcomes.is_empty());
    missing.iter().for_each(|error| output::remark(&format!("warning: {error}")));
    failure.map_or(Ok(outcomes), |error| Err(error.into()))
}

fn list(engine: &Engine, repository: Option<&str>) -> Result<Vec<Backup>> {
    Ok(in_each(engine, repository, |name| engine.backups(name))?.concat())
}

fn ambiguous(name: &str, ids: impl Iterator<Item = VolumeId>) -> Error {
    let ids = ids.map(|id| id.to_string()).collect::<Vec<_>>().join(", ");
    Error::AmbiguousBackup { name: text::excerpt(name), ids }
}

/// Returns the one backup that has this name or id, or a volume with this id.
fn find(engine: &Engine, repository: Option<&str>, name: &str) -> Result<Backup> {
    // An id says which repository it is in, so the others need not be reachable.
    let id = VolumeId::parse(name).filter(|id| id.is_backup());
    let by_id = engine
        .repository_names()
        .into_iter()
        .find(|name| id.is_some_and(|id| id.is_in_repository(name)));
    let all = list(engine, repository.or(by_id.as_deref()))?;
    let is_it = |backup: &&Backup| backup.name == name || id.is_some_and(|id| backup.has_id(id));
    match all.iter().filter(is_it).collect::<Vec<_>>()[..] {
        [only] => Ok(only.clone()),
        [] => {
            let likely = text::nearest(name, all.iter().map(|backup| backup.name.as_str()));
            let bad = BadValue::new(name, "a backup that `holdfast backup list` shows");
            Err(bad.suggesting(likely.map(str::to_owned)).into())
        }
        ref several => {
            Err(ambiguous(name, several.iter().flat_map(|one| one.members()).map(|(id, _)| id)))
        }
    }
}

/// Returns the one volume in a backup that this name or id stands for.
pub fn find_volume(engine: &Engine, name: &str) -> Result<(VolumeId, BackupVolume)> {
    let backup = find(engine, None, name)?;
    let is_it =
        |(id, _): &(VolumeId, _)| backup.volumes.len() == 1 || VolumeId::parse(name) == Some(*id);
    let found = backup.members().find(is_it).map(|(id, volume)| (id, volume.clone()));
    found.ok_or_else(|| ambiguous(name, backup.members().map(|(id, _)| id)))
}
