//! This module implements `holdfast volume`.

use std::path::{Path, PathBuf};

use holdfast_engine::{Created, Deleted, Deletion, Engine, MountRequest, Prefer};
use holdfast_model::parameters::{self, Key, ParameterError, Parameters};
use holdfast_model::text::{BadValue, size};
use holdfast_model::{
    Access, CreateRequest, Passphrases, Record, SizeRange, Source, State, VolumeId, WantedAccess,
};

use super::passphrase;
use crate::arguments::{CreateFlags, MountFlags, Named, VolumeCommand};
use crate::output::{self, ChangedBlocks, Output, quoted, with_progress};
use crate::{Error, Result};

pub fn run(engine: &Engine, command: VolumeCommand, output: Output) -> Result<()> {
    engine.assemble_pools();
    let find = |named: &Named| engine.resolve(&named.volume, Prefer::Ready);
    let (id, message) = match command {
        VolumeCommand::List => {
            let mut listing = engine.list(None, usize::MAX, |_| true)?;
            output.volumes(&mut listing.volumes)?;
            return listing.failures.pop().map_or(Ok(()), |failure| Err(failure.into()));
        }
        VolumeCommand::Show(volume) => {
            let status = engine.status(find(&volume)?)?;
            // A damaged volume must still be shown.
            let changed_blocks = engine.why_untracked(status.id).ok().map(ChangedBlocks::new);
            return output.volume(&status, changed_blocks);
        }
        VolumeCommand::Delete { volume, quarantine, purge, end_quarantine } => {
            let how = match (quarantine, purge) {
                _ if end_quarantine => Deletion::EndQuarantine,
                (true, _) => Deletion::Quarantine { reason: "deleted".to_owned() },
                (_, true) => Deletion::Purge,
                _ => Deletion::AsConfigured,
            };
            return delete(engine, &volume.volume, &how, output);
        }
        VolumeCommand::Create(flags) => create(engine, flags)?,
        VolumeCommand::Mount { volume, path, how } => {
            let id = find(&volume)?;
            let file = how.passphrase_file.as_deref();
            let passphrases = match file {
                Some(_) => passphrase::read_for(&engine.record(id)?.parameters, file)?,
                None => None,
            };
            engine.mount(id, &mount_request(path.clone(), how, passphrases))?;
            (id, format!("Mounted {} at {}.", quoted(&volume.volume), quoted_path(&path)))
        }
        VolumeCommand::Unmount { volume, path } => {
            // By its id, a volume can be unmounted even if its pool has failed.
            let id = find(&volume).or_else(|error| match error {
                holdfast_engine::Error::IdIsAlsoAName { .. } => Err(error),
                error => VolumeId::parse(&volume.volume).ok_or(error),
            })?;
            (id, unmount(engine, id, &volume.volume, path.as_deref())?)
        }
        VolumeCommand::Expand { volume, size } => {
            let id = find(&volume)?;
            warn(size::lacks_unit("--size", size));
            (id, expand(engine, id, size)?)
        }
        VolumeCommand::Modify { volume, mut changes, parameters } => {
            changes.extend(parameters.parameter);
            if changes.is_empty() {
                return Err(ParameterError::Empty.into());
            }
            warn(parameters::warnings(changes.iter().cloned()));
            let changes = Parameters::parse_changes(changes)?;
            let record = engine.modify(find(&volume)?, &changes)?;
            (record.id, format!("Modified {}.", quoted(&record.name)))
        }
        VolumeCommand::ChangePassphrase { volume, passphrase_file, new_passphrase_file } => {
            let (id, previous) = (find(&volume)?, passphrase::read(&passphrase_file)?);
            let current = passphrase::read(&new_passphrase_file)?;
            engine.set_passphrase(id, &Passphrases::new(current, Some(previous)))?;
            let name = quoted(&volume.volume);
            (
                id,
                format!(
                    "{name} has the new passphrase. Its snapshots and backups keep the old one."
                ),
            )
        }
        VolumeCommand::Undelete { volume, name, claim } => {
            // If the volume is given by id, `undelete_as` resumes an interrupted run, so recovery
            // is skipped.
            if VolumeId::parse(&volume.volume).is_none() {
                engine.recover_copies();
            }
            let id = engine.resolve(&volume.volume, Prefer::Quarantined)?;
            let record = name.map_or_else(
                || engine.undelete(id),
                |name| engine.undelete_as(id, &name, claim.as_ref()),
            )?;
            if let Some(claim) = &claim {
                engine.assign(record.id, claim)?;
            }
            let state = match record.state {
                State::Sealed => "is back, and stays sealed until its move has ended",
                _ => "is ready for use",
            };
            (record.id, format!("{} {state}.", quoted(&record.name)))
        }
    };
    output.changed(&message, || Ok(engine.status(id)?))
}

fn warn(warnings: impl IntoIterator<Item = String>) {
    warnings.into_iter().for_each(|warning| output::remark(&format!("warning: {warning}")));
}

/// Runs `attempt`. If the volume is busy, an interrupted copy may still hold it, so this recovers
/// such copies and tries once more.
fn retry_after_recovery<T>(
    engine: &Engine,
    attempt: impl Fn() -> holdfast_engine::Result<T>,
) -> Result<T> {
    match attempt() {
        Err(holdfast_engine::Error::Busy) => engine.recover_copies(),
        outcome => return Ok(outcome?),
    }
    Ok(attempt()?)
}

fn quoted_path(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

fn mount_request(path: PathBuf, how: MountFlags, passphrases: Option<Passphrases>) -> MountRequest {
    let MountFlags { read_only, options, .. } = how;
    MountRequest { options, read_only, passphrases, ..MountRequest::at(path) }
}

fn create(engine: &Engine, flags: CreateFlags) -> Result<(VolumeId, String)> {
    let CreateFlags { name, size, from, from_backup, block, fs_type, mount, how, parameters } =
        flags;
    if mount.is_none() && (how.read_only || !how.options.is_empty()) {
        let flag = if how.read_only { "--read-only" } else { "--options" };
        return Err(BadValue::new(flag, "of use without --mount; add that, or remove it").into());
    }
    warn(size.and_then(|bytes| size::lacks_unit("--size", bytes)));
    warn(parameters::warnings(parameters.parameter.iter().cloned()));
    let fs_type = fs_type.map(|name| ("fsType".to_owned(), name));
    let mut parameters = Parameters::parse(parameters.parameter.into_iter().chain(fs_type))?;
    if from.is_some() || from_backup.is_some() {
        engine.recover_copies();
    }
    let origin = from.map(|from| find_source(engine, &from)).transpose()?;
    if let Some((_, record)) = &origin {
        parameters = parameters.with_defaults(&record.parameters.for_copies());
    }
    let mut origin = origin.map(|(source, record)| (source, record.usable_bytes(), record.access));
    if let Some(backup) = from_backup {
        let (id, volume) = super::backup::find_volume(engine, &backup)?;
        let kept = [Key::Provisioning, Key::Encryption].map(|key| key.to_string());
        let kept = volume.parameters.iter().filter(|(key, _)| kept.contains(key));
        parameters = parameters.with_defaults(&Parameters::parse(kept)?);
        origin = Some((Source::Snapshot(id), volume.usable_bytes(), volume.access));
    }
    let passphrases = passphrase::read_for(&parameters, how.passphrase_file.as_deref())?;
    // Only a copy that is not mounted can do without.
    if parameters.is_encrypted() && passphrases.is_none() && (origin.is_none() || mount.is_some()) {
        return Err(holdfast_engine::Error::NoPassphrase.into());
    }
    let min_size = origin.map_or(0, |(_, size_bytes, _)| size_bytes);
    let (size, source) = (size.unwrap_or(min_size), origin.map(|(source, ..)| source));
    if size < min_size {
        return Err(holdfast_engine::Error::SmallerThanSource { size_bytes: min_size }.into());
    }
    let block = block || origin.is_some_and(|(.., access)| access == Access::Block);
    let access = if block { WantedAccess::Block } else { WantedAccess::Filesystem(None) };
    let pool = parameters.pool_name();
    engine.prepare_pool(&pool)?;
    let size = engine.sizes_about(&pool, size, access.resolve(&parameters), &parameters)?;
    let request = CreateRequest { name, size, access, parameters, source };
    let copied = source
        .map(|_| with_progress(|progress| engine.create_from(&request, None, progress)))
        .transpose()?;
    let created = match &mount {
        Some(path) => {
            engine.create_mounted(&request, &mount_request(path.clone(), how, passphrases))
        }
        None => engine.create(&request).and_then(|created| {
            passphrases
                .map(|given| engine.set_passphrase(created.record().id, &given))
                .transpose()?;
            Ok(created)
        }),
    };
    let created = created.map_err(|error| match error {
        holdfast_engine::Error::WrongPassphrase => Error::CreatedButLocked,
        error => error.into(),
    })?;
    let created = copied.unwrap_or(created);

    let Record { id, name, access, .. } = created.record();
    let name = quoted(name);
    let encrypted = if request.parameters.is_encrypted() { ", encrypted" } else { "" };
    let size = size::rough(created.record().usable_bytes());
    let facts = format!("{size}, {}{encrypted}", access.name());
    let mut message = match created {
        Created::New(_) => format!("Created {name} ({facts})."),
        Created::Already(_) => format!("{name} ({facts}) already exists."),
    };
    if let Some(path) = mount {
        let holdfast = invocation();
        message.push_str(&format!(
            "\nIt is mounted at {}. To remove it, with all of its data:\n  \
             {holdfast} volume unmount {reference} && {holdfast} volume delete {reference}",
            quoted_path(&path),
            // A name that needs quoting, or looks like a flag, is safer as its id.
            reference = if name.starts_with(['\'', '-']) { id.to_string() } else { name },
        ));
    }
    Ok((*id, message))
}

/// Resolves a snapshot or a volume. A name that matches both is refused, since it could mean the
/// wrong data.
fn find_source(engine: &Engine, name: &str) -> Result<(Source, Record)> {
    use holdfast_engine::Error::{Ambiguous, IdIsAlsoAName, NoSnapshot, NotFound};
    match (engine.resolve_snapshot(name), engine.resolve(name, Prefer::Ready)) {
        (Ok(one), Ok(other)) if one != other => {
            Err(Ambiguous { name: name.to_owned(), ids: vec![one, other] }.into())
        }
        (Ok(_), Err(error @ IdIsAlsoAName { .. })) => Err(error.into()),
        (Ok(id), _) => Ok((
            Source::Snapshot(id),
            engine.snapshot_status(id)?.record.ok_or(NoSnapshot(id.to_string()))?,
        )),
        (Err(NoSnapshot(_)), Ok(id)) => Ok((Source::Volume(id), engine.record(id)?)),
        (Err(NoSnapshot(_)), Err(NotFound(name))) => {
            Err(BadValue::new(&name, "a snapshot or a volume of this node").into())
        }
        (Err(NoSnapshot(_)), Err(error)) | (Err(error), _) => Err(error.into()),
    }
}

/// Returns the command line that runs this program again on the same pools.
fn invocation() -> String {
    let mut given = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let sudo = std::env::var_os("SUDO_USER").map(|_| "sudo".to_owned());
    let mut words: Vec<_> = sudo.into_iter().chain(given.next()).collect();
    while let Some(word) = given.next() {
        let (flag, has_value) = word.split_once('=').map_or((&*word, false), |(f, _)| (f, true));
        if ["--pool", "--config", "--state-dir"].contains(&flag) {
            words.push(word);
            words.extend(if has_value { None } else { given.next() });
        }
    }
    words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
}

fn unmount(engine: &Engine, id: VolumeId, name: &str, path: Option<&Path>) -> Result<String> {
    let paths: Vec<_> = engine.unmount(id, path)?.iter().map(|path| quoted_path(path)).collect();
    if !paths.is_empty() {
        return Ok(format!("Unmounted {} from {}.", quoted(name), paths.join(", ")));
    }
    match (engine.status(id)?.mounts.pop(), path) {
        (Some(other), None) => Err(Error::MountedByAnother(other.path)),
        (_, Some(path)) => Ok(format!("{} is not mounted at {}.", quoted(name), quoted_path(path))),
        (None, None) => Ok(format!("{} is not mounted.", quoted(name))),
    }
}

fn expand(engine: &Engine, id: VolumeId, bytes: u64) -> Result<String> {
    let Record { access, parameters, .. } = engine.record(id)?;
    let range = engine.sizes_about(&engine.status(id)?.pool_name, bytes, access, &parameters)?;
    let mut record = retry_after_recovery(engine, || engine.expand(id, range, None))?;
    if record.filesystem_lags()
        && let Some(mount) = engine.status(id)?.mounts.first()
    {
        let grown = engine.grow_filesystem(id, &mount.path, None, SizeRange::default());
        record = grown.map_err(Error::FilesystemNotGrown)?;
    }
    let later =
        if record.filesystem_lags() { " Its filesystem grows at its next mount." } else { "" };
    Ok(format!("{} has {}.{later}", quoted(&record.name), size::rough(record.usable_bytes())))
}

fn delete(engine: &Engine, name: &str, how: &Deletion, output: Output) -> Result<()> {
    let prefer = if *how == Deletion::Purge { Prefer::Neither } else { Prefer::Ready };
    let id = engine.resolve(name, prefer)?;
    let until = match retry_after_recovery(engine, || engine.delete(id, how))? {
        Deleted::Quarantined { until } => Some(until),
        Deleted::Destroyed | Deleted::AlreadyGone => None,
    };
    output.deleted(id, name, until)
}
