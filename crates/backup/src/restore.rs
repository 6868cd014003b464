//! This module reads one volume out of a backup, in a single pass from its start to its end.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc;

use bytes::Bytes;
use holdfast_engine::{Frame, FrameStream, SEGMENT_BYTES};
use holdfast_model::{BackupVolume, VolumeId};
use pariter::IteratorExt;
use rustic_core::IndexedFullStatus;
use rustic_core::repofile::BlobType;

use crate::error::{Error, Result};
use crate::layout::{File, Folders, segment_of};
use crate::lock::Lock;
use crate::repository::{LOCK_PATIENCE, Listed, READS_AT_ONCE, Repository, Session};
use crate::segments::index;
use crate::sha256;

/// A block of this size that is all zeros stays a hole.
const BLOCK_BYTES: usize = 64 << 10;

struct Restore {
    session: Session<IndexedFullStatus>,
    folders: Folders,
    volume: BackupVolume,
    _lock: Option<Lock>,
}

/// This waits for the reading thread, so that the lock is gone when the stream is.
struct Frames(
    Option<(mpsc::Receiver<holdfast_engine::Result<Frame>>, std::thread::JoinHandle<()>)>,
);

impl Iterator for Frames {
    type Item = holdfast_engine::Result<Frame>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.as_ref()?.0.recv().ok()
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        if let Some((frames, reader)) = self.0.take() {
            drop(frames);
            let _reported_its_own_panic = reader.join();
        }
    }
}

impl Repository {
    pub fn read(&self, member: VolumeId, offset: u64) -> Result<FrameStream> {
        let _lock = match self.lock(false, LOCK_PATIENCE) {
            // The keys may only allow reading. A prune can then fail the restore, but not falsify it.
            Err(error @ Error::Store { .. }) => {
                tracing::info!(%error, "restoring without a lock");
                None
            }
            lock => Some(lock?),
        };
        let session = self.session(None)?;
        let is_it =
            |Listed { backup, snapshot }| Some((backup.member(member)?.clone(), snapshot.tree));
        let (volume, root) =
            self.backups(&session)?.into_iter().find_map(is_it).ok_or(Error::NotFound)?;
        let Session { rustic, backend } = session;
        let session = Session { rustic: backend.explain(rustic.to_indexed())?, backend };
        let folders = Folders::read(&session, root, volume.id)?;
        let restore = Restore { session, folders, volume, _lock };
        let (channel, frames) = mpsc::sync_channel(4);
        let reader = std::thread::spawn(move || {
            let send = |frame| channel.send(Ok(frame)).map_err(|_| Error::Incomplete);
            let sent = restore.send(offset, &send);
            let end = restore.volume.size_bytes;
            drop(restore);
            let _the_receiver_has_stopped =
                channel.send(sent.map(|()| Frame::Commit(end)).map_err(Into::into));
        });
        let frames = Box::new(Frames(Some((frames, reader))));
        Ok(FrameStream { frames, cancellation: Default::default() })
    }
}

fn damaged(what: &str) -> Error {
    Error::Damaged(what.to_owned())
}

impl Restore {
    /// Sends everything from `position` on, and fails unless the backup has all of its files.
    fn send(&self, mut position: u64, send: &impl Fn(Frame) -> Result<()>) -> Result<()> {
        let (mut found, size_bytes) = ((0_u64, 0_u64), self.volume.size_bytes);
        for number in self.folders.numbers() {
            let mut segments = BTreeMap::<_, Vec<_>>::new();
            for file in self.folders.files(&self.session, number, |_| true)? {
                found = (found.0.saturating_add(1), found.1.saturating_add(file.node.meta.size));
                segments.entry(segment_of(file.range.start)).or_default().push(file);
            }
            let wanted = segments.split_off(&segment_of(position)).into_iter();
            std::thread::scope(|scope| {
                let threads =
                    |options: pariter::ParallelMapBuilder<_>| options.threads(READS_AT_ONCE);
                let read = |(start, files): (u64, Vec<File>)| self.segment(start, &files);
                for frame in wanted.parallel_map_scoped_custom(scope, threads, read) {
                    for (range, bytes) in frame? {
                        position = pass(position, range, bytes, send)?;
                    }
                }
                Result::Ok(())
            })?;
        }
        if found != (self.volume.files, self.volume.bytes) {
            return Err(damaged("the backup lacks some of its files"));
        }
        if position < size_bytes { send(Frame::Zero(position..size_bytes)) } else { Ok(()) }
    }

    /// Puts a segment together from its files, and returns the parts that are not zeros.
    fn segment(&self, start: u64, files: &[File]) -> Result<Vec<(Range<u64>, Bytes)>> {
        let length = self.volume.size_bytes.saturating_sub(start).min(SEGMENT_BYTES);
        let mut segment = vec![0; index(length)];
        for File { range, node } in files {
            let within =
                index(range.start.saturating_sub(start))..index(range.end.saturating_sub(start));
            let mut rest =
                segment.get_mut(within).ok_or_else(|| damaged("a file is out of place"))?;
            for id in node.content.iter().flatten() {
                let blob = self.session.cat_blob(BlobType::Data, id.to_hex().as_str());
                let blob = self.session.backend.explain(blob)?;
                let place = rest.split_off_mut(..blob.len()).filter(|_| sha256(&blob) == **id);
                place
                    .ok_or_else(|| damaged("a blob is not what it should be"))?
                    .copy_from_slice(&blob);
            }
            if !rest.is_empty() {
                return Err(damaged("a file is incomplete"));
            }
        }
        let (segment, mut parts) = (Bytes::from(segment), Vec::<Range<usize>>::new());
        for (at, block) in (0_usize..).step_by(BLOCK_BYTES).zip(segment.chunks(BLOCK_BYTES)) {
            let end = at.saturating_add(block.len());
            match parts.last_mut() {
                _ if block == &[0; BLOCK_BYTES][..block.len()] => {}
                Some(last) if last.end == at => last.end = end,
                _ => parts.push(at..end),
            }
        }
        let offset = |at: usize| start.saturating_add(at as u64);
        Ok(parts
            .into_iter()
            .map(|part| (offset(part.start)..offset(part.end), segment.slice(part)))
            .collect())
    }
}

/// Sends what the receiver lacks up to the end of this data, and returns its new position.
fn pass(
    position: u64,
    range: Range<u64>,
    bytes: Bytes,
    send: &impl Fn(Frame) -> Result<()>,
) -> Result<u64> {
    if range.end <= position {
        return Ok(position);
    }
    if position < range.start {
        send(Frame::Zero(position..range.start))?;
    }
    let bytes = bytes.slice(index(position.saturating_sub(range.start))..);
    send(Frame::Data {
        offset: position.max(range.start),
        checksum: crc32fast::hash(&bytes),
        bytes,
    })?;
    Ok(range.end)
}
