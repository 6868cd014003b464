//! This module implements `holdfast snapshot`.

use holdfast_engine::{Engine, Prefer};
use holdfast_model::text::excerpt;
use holdfast_model::{BadGroup, Group, VolumeId};

use crate::Result;
use crate::arguments::SnapshotCommand;
use crate::output::{Output, quoted, with_progress};

pub fn run(engine: &Engine, command: SnapshotCommand, output: Output) -> Result<()> {
    engine.assemble_pools();
    if !matches!(command, SnapshotCommand::List) {
        engine.recover_copies();
    }
    match command {
        SnapshotCommand::Create { volume, name } => {
            let source = engine.resolve(&volume.volume, Prefer::Ready)?;
            let id =
                with_progress(|progress| engine.snapshot(source, &name, progress))?.record().id;
            let message = format!("{} is a snapshot of {}.", quoted(&name), quoted(&volume.volume));
            output.snapshot(&engine.snapshot_status(id)?, &message)
        }
        SnapshotCommand::CreateGroup { name, volumes } => {
            let sources = resolve_sources(engine, &volumes)?;
            let taken = with_progress(|progress| engine.snapshot_group(&name, &sources, progress))?;
            let members = taken.members.iter().map(|member| engine.snapshot_status(member.id));
            output.group(&taken, &members.collect::<holdfast_engine::Result<Vec<_>>>()?)
        }
        SnapshotCommand::DeleteGroup { group: name } => {
            let group = engine.resolve_group(&name)?;
            engine.delete_group(&group)?;
            output.deleted(group.id, &name, None)
        }
        SnapshotCommand::List => {
            let mut listing = engine.list_snapshots(None, usize::MAX, |_| true)?;
            let name_of = |id| Some(engine.status(id).ok()?.record?.name);
            output.snapshots(&listing.volumes, name_of)?;
            listing.failures.pop().map_or(Ok(()), |failure| Err(failure.into()))
        }
        SnapshotCommand::Delete { snapshot } => {
            let id = engine.resolve_snapshot(&snapshot)?;
            engine.delete_snapshot(id)?;
            output.deleted(id, &snapshot, None)
        }
    }
}

fn resolve_sources(engine: &Engine, volumes: &[String]) -> holdfast_engine::Result<Vec<VolumeId>> {
    Group::check_size(volumes.len())?;
    let mut sources = Vec::new();
    for volume in volumes {
        let id = engine.resolve(volume, Prefer::Ready)?;
        if sources.contains(&id) {
            return Err(BadGroup::Twice(excerpt(volume)).into());
        }
        sources.push(id);
    }
    Ok(sources)
}
