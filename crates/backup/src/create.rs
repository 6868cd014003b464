//! This module writes a backup.

use std::time::SystemTime;

use bytesize::ByteSize;
use holdfast_engine::{BackupSource, Engine, Progress};
use holdfast_model::stored::manifest;
use holdfast_model::{Backup, BackupRequest, BackupVolume, VolumeId};
use rustic_core::repofile::{Chunker, SnapshotFile};
use rustic_core::{BackupOptions, ConfigOptions, IndexedIdsStatus};

use crate::entries::Feeder;
use crate::error::{Error, Result};
use crate::layout::{Folders, TAG};
use crate::lock::Lock;
use crate::repository::{LOCK_PATIENCE, Listed, Repository, Session};

/// Several packs are in memory at once.
const PACK_SIZE: ByteSize = ByteSize::mib(8);

struct Creation<'a> {
    repository: &'a Repository,
    lock: &'a Lock,
    request: &'a BackupRequest,
    node: &'a str,
    progress: Progress<'a>,
}

impl Repository {
    /// Makes the backup unless it exists, and returns it with whether it is new.
    pub fn back_up(
        &self,
        engine: &Engine,
        (request, node): (&BackupRequest, &str),
        progress: Progress,
    ) -> Result<(Backup, bool)> {
        let lock = self.lock(false, LOCK_PATIENCE)?;
        let existing = || -> Result<(Option<Backup>, Vec<Listed>)> {
            let all = self.backups(&self.session(None)?)?;
            let named =
                all.iter().map(|listed| &listed.backup).find(|one| one.name == request.name);
            let is_it = |one: &Backup| {
                one.kind == request.kind && one.volumes.iter().map(|it| &it.id).eq(&request.volumes)
            };
            match named {
                Some(other) if !is_it(other) => Err(Error::NameTaken(request.name.clone())),
                named => Ok((named.cloned(), all)),
            }
        };
        // The list is read with the volumes' locks, so that a retry sees the attempt that it has
        // waited for. A retry is also answered after the volumes have gone.
        let (source, (named, earlier)) = (engine.open_for_backup(&request.volumes), existing()?);
        if let Some(backup) = named {
            return Ok((backup, false));
        }
        let creation = Creation { repository: self, lock: &lock, request, node, progress };
        let source = source?;
        let has_bases = source.volumes().iter().any(|(_, base)| base.is_some());
        match creation.run(source, &earlier) {
            Err(
                error @ (Error::Incomplete
                | Error::Damaged(_)
                | Error::Engine(holdfast_engine::Error::CopyBroken(_))),
            ) if has_bases => {
                tracing::warn!(%error, "beginning again, and reading everything");
                creation.run(engine.open_for_backup(&request.volumes)?, &[])
            }
            outcome => outcome,
        }
        .map(|backup| (backup, true))
    }
}

impl Creation<'_> {
    fn run(&self, mut source: BackupSource, earlier: &[Listed]) -> Result<Backup> {
        if source.follows_interruption {
            self.repository.adopt_unindexed_packs(self.lock)?;
        }
        let session = self.session()?;
        let mut options = BackupOptions::default().no_scan(true);
        let parents = choose_parents(&session, &mut source, earlier, &mut options)?;
        let (feeder, files) = Feeder::new(&session, self.draft(&source), parents);
        let progress = self.progress;
        let (fed, archived) = source.read(|pieces| {
            std::thread::scope(|scope| {
                let feeding = scope.spawn(move || feeder.feed(pieces, progress));
                let archived =
                    session.archive(&options, &files, SnapshotFile::default(), &["/".into()]);
                drop(files);
                (feeding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), archived)
            })
        });
        let (snapshot, backup) = (session.backend.explain(archived)?, fed?);
        self.save(&session, snapshot, &backup)?;
        source.acknowledge(backup.generation);
        Ok(backup)
    }

    /// The files are cut at fixed offsets already, so looking for boundaries would only cost time.
    fn session(&self) -> Result<Session<IndexedIdsStatus>> {
        let Session { mut rustic, backend } = self.repository.session(Some(self.lock))?;
        let settings = ConfigOptions::default()
            .set_append_only(false)
            .set_chunker(Chunker::FixedSize)
            .set_chunk_size(ByteSize::b(holdfast_engine::SEGMENT_BYTES))
            .set_datapack_size(PACK_SIZE)
            .set_datapack_growfactor(0)
            .set_treepack_growfactor(0);
        backend.explain(rustic.apply_config(&settings))?;
        Ok(Session { rustic: backend.explain(rustic.to_indexed_ids())?, backend })
    }

    fn draft(&self, source: &BackupSource) -> Backup {
        let BackupRequest { repository, name, kind, .. } = self.request.clone();
        Backup {
            id: VolumeId::of_backup(&repository, &name, rand::random()),
            repository,
            name,
            kind,
            instant: SystemTime::now(),
            node: self.node.to_owned(),
            // The number is never zero, and any reader of JSON can hold it.
            generation: rand::random_range(1..1 << 52),
            volumes: source.volumes().iter().map(|(volume, _)| BackupVolume::of(volume)).collect(),
        }
    }

    /// Saves the snapshot if it has every file that was offered.
    fn save(
        &self,
        session: &Session<IndexedIdsStatus>,
        mut snapshot: SnapshotFile,
        backup: &Backup,
    ) -> Result<()> {
        let manifest = manifest::encode(backup)?;
        let offered =
            backup.volumes.iter().fold((1, manifest.len() as u64), |sum: (u64, u64), one| {
                (sum.0.saturating_add(one.files), sum.1.saturating_add(one.bytes))
            });
        let summary = snapshot.summary.as_ref().ok_or(Error::Incomplete)?;
        if (summary.total_files_processed, summary.total_bytes_processed) != offered {
            return Err(Error::Incomplete);
        }
        let instant = jiff::Timestamp::try_from(backup.instant).unwrap_or_default();
        snapshot.time = instant.to_zoned(jiff::tz::TimeZone::UTC);
        snapshot.hostname.clone_from(&backup.node);
        snapshot.program_version = format!("holdfast {}", env!("CARGO_PKG_VERSION"));
        snapshot.description = Some(String::from_utf8_lossy(&manifest).into_owned());
        // restic splits tags at commas.
        [TAG.to_owned(), format!("name={}", backup.name.replace(',', "_"))]
            .into_iter()
            .for_each(|tag| snapshot.tags.add(tag));
        self.lock.lease.confirm()?;
        session.backend.view.lock().saves_snapshots = true;
        session.backend.explain(session.save_snapshots(vec![snapshot]))
    }
}

/// Finds the backup that each volume's tracked changes are relative to, if it is still there.
fn choose_parents(
    session: &Session<IndexedIdsStatus>,
    source: &mut BackupSource,
    earlier: &[Listed],
    options: &mut BackupOptions,
) -> Result<Vec<Option<Folders>>> {
    let mut parents = Vec::new();
    for (at, (volume, base)) in source.volumes().into_iter().enumerate() {
        let is_parent = |Listed { backup, .. }: &&Listed| {
            let is_it = |one: &BackupVolume| {
                (one.id, one.size_bytes) == (volume.id(), volume.record.size_bytes)
            };
            Some(backup.generation) == base && backup.volumes.iter().any(is_it)
        };
        // A snapshot that restic has rewritten may lack files.
        let Some(Listed { snapshot, .. }) =
            earlier.iter().filter(|listed| listed.snapshot.description.is_some()).find(is_parent)
        else {
            parents.push(None);
            continue;
        };
        // Only the parent's first round is taken over, so what its later rounds had is read again.
        let (folders, mut patched) =
            (Folders::read(session, snapshot.tree, volume.id())?, Vec::new());
        for number in folders.numbers() {
            let files = folders.files(session, number, |round| round > 0)?;
            patched.extend(files.into_iter().map(|file| file.range));
        }
        source.read_only_changes(at, &patched)?;
        let id = snapshot.id.to_hex().as_str().to_owned();
        if !options.parent_opts.parents.contains(&id) {
            options.parent_opts.parents.push(id);
        }
        parents.push(Some(folders));
    }
    options.parent_opts.force = options.parent_opts.parents.is_empty();
    Ok(parents)
}
