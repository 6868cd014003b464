//! This module offers a backup's files to `rustic_core`, as the volumes are read.
//!
//! `rustic_core` takes a file from the parent if its name, size and time are the same. A file that
//! has been read gets a time that no earlier backup has, and one that has not keeps the parent's.

use std::io::Cursor;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use holdfast_engine::{Pieces, Progress, SEGMENT_BYTES};
use holdfast_model::Backup;
use holdfast_model::stored::manifest;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustic_core::repofile::{Metadata, Node, NodeType};
use rustic_core::{IndexedIdsStatus, ReadSource, ReadSourceEntry, RusticResult};

use crate::error::{Error, Result};
use crate::layout::{self, FOLDER_BYTES, File, Folders, MANIFEST};
use crate::repository::Session;
use crate::segments::{Part, Segments, index, split};

type Entry = ReadSourceEntry<Cursor<Bytes>>;

/// This is the end at which `rustic_core` takes the files.
pub struct Source(Mutex<Option<mpsc::Receiver<Entry>>>);

impl ReadSource for Source {
    type Open = Cursor<Bytes>;
    type Iter = Box<dyn Iterator<Item = RusticResult<Entry>> + Send>;

    fn size(&self) -> RusticResult<Option<u64>> {
        Ok(None)
    }

    fn entries(&self) -> Self::Iter {
        Box::new(self.0.lock().take().into_iter().flatten().map(Ok))
    }
}

pub struct Feeder<'a> {
    session: &'a Session<IndexedIdsStatus>,
    entries: mpsc::SyncSender<Entry>,
    stamp: Timestamp,
    backup: Backup,
    volumes: Vec<Volume>,
}

struct Volume {
    segments: Segments,
    parent: Option<Arc<Folders>>,
    /// This is the parent's folder that was read last, with its number.
    folder: Option<(u64, Arc<Vec<File>>)>,
}

impl<'a> Feeder<'a> {
    /// Each of the backup's volumes has a parent if only its changes are read.
    pub fn new(
        session: &'a Session<IndexedIdsStatus>,
        backup: Backup,
        parents: Vec<Option<Folders>>,
    ) -> (Self, Source) {
        let volume = |(volume, parent): (&holdfast_model::BackupVolume, Option<Folders>)| Volume {
            segments: Segments::new(volume.size_bytes),
            parent: parent.map(Arc::new),
            folder: None,
        };
        let volumes = backup.volumes.iter().zip(parents).map(volume).collect();
        let stamp =
            Timestamp::new(Timestamp::now().as_second(), rand::random_range(0..1_000_000_000));
        let (entries, taken) = mpsc::sync_channel(1);
        let stamp = stamp.unwrap_or_else(|_| Timestamp::now());
        (Self { session, entries, stamp, backup, volumes }, Source(Mutex::new(Some(taken))))
    }

    /// Offers all files, and returns the backup with their counts and its instant.
    pub fn feed(mut self, mut pieces: Pieces, progress: Progress) -> Result<Backup> {
        let sizes: Vec<_> = self.backup.volumes.iter().map(|volume| volume.size_bytes).collect();
        let sum = |count| sizes.iter().take(count).copied().fold(0, u64::saturating_add);
        let zeros = Bytes::from(vec![0; index(SEGMENT_BYTES)]);
        while let Some(piece) = pieces.read()? {
            let (round, at) = (piece.round, piece.volume);
            if round == 0 {
                progress(sum(at).saturating_add(piece.range.end), sum(sizes.len()));
            }
            match self.volume(at)?.segments.take(piece)? {
                Some(Part::File(offset, bytes)) => self.offer_new((round, at, offset), bytes)?,
                Some(Part::Unchanged(range)) => self.offer_unchanged(at, range)?,
                Some(Part::Zeros(range)) => {
                    for Range { start, end } in split(range) {
                        if self.volume(at)?.segments.has_files(start) {
                            let length = index(end.saturating_sub(start));
                            self.offer_new((round, at, start), zeros.slice(..length))?;
                        }
                    }
                }
                None => {}
            }
        }
        self.backup.instant = pieces.instant().ok_or(Error::Incomplete)?;
        let manifest = Bytes::from(manifest::encode(&self.backup)?);
        let path = PathBuf::from("/").join(MANIFEST);
        self.send(path, (manifest.len() as u64, Some(self.stamp)), Some(manifest))?;
        Ok(self.backup)
    }

    fn volume(&mut self, at: usize) -> Result<&mut Volume> {
        self.volumes.get_mut(at).ok_or(Error::Incomplete)
    }

    fn offer_new(&mut self, place: (u32, usize, u64), bytes: Bytes) -> Result<()> {
        self.offer(place, (bytes.len() as u64, Some(self.stamp)), Some(bytes))
    }

    fn offer_unchanged(&mut self, at: usize, range: Range<u64>) -> Result<()> {
        let parent = self.volume(at)?.parent.clone().ok_or(Error::Incomplete)?;
        for number in range.start / FOLDER_BYTES..range.end.div_ceil(FOLDER_BYTES) {
            let files = match self.volume(at)?.folder.take().filter(|(last, _)| *last == number) {
                Some((_, files)) => files,
                None => Arc::new(parent.files(self.session, number, |round| round == 0)?),
            };
            for File { range: own, node } in
                files.iter().filter(|file| range.contains(&file.range.start))
            {
                self.offer((0, at, own.start), (node.meta.size, node.meta.mtime), None)?;
            }
            self.volume(at)?.folder = Some((number, files));
        }
        Ok(())
    }

    fn offer(
        &mut self,
        (round, at, offset): (u32, usize, u64),
        (size, mtime): (u64, Option<Timestamp>),
        bytes: Option<Bytes>,
    ) -> Result<()> {
        self.volume(at)?.segments.note_file(offset);
        let volume = self.backup.volumes.get_mut(at).ok_or(Error::Incomplete)?;
        (volume.files, volume.bytes) =
            (volume.files.saturating_add(1), volume.bytes.saturating_add(size));
        let path = layout::path_of(round, volume.id, offset);
        self.send(path, (size, mtime), bytes)
    }

    fn send(
        &self,
        path: PathBuf,
        (size, mtime): (u64, Option<Timestamp>),
        bytes: Option<Bytes>,
    ) -> Result<()> {
        // After a failed upload, `rustic_core` would take all the rest and drop it.
        if self.session.backend.has_failed() {
            return Err(Error::Incomplete);
        }
        let meta = Metadata { mode: Some(0o600), size, mtime, links: 1, ..Metadata::default() };
        let node = Node::new_node(path.file_name().unwrap_or_default(), NodeType::File, meta);
        let entry = ReadSourceEntry { path, node, open: bytes.map(Cursor::new) };
        self.entries.send(entry).map_err(|_| Error::Incomplete)
    }
}
