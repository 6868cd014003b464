//! A backup's files are at `/ROUND/VOLUME/GIBIBYTE/OFFSET`, and its manifest is beside the rounds.
//!
//! Round 0 has each segment that is not all zeros. Each later round has what was written while the
//! one before it ran. Writing all of a volume's files at their offsets, in order, gives its image.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use holdfast_engine::SEGMENT_BYTES;
use holdfast_model::VolumeId;
use rustic_core::repofile::{Node, Tree};
use rustic_core::{IndexedTree, TreeId};

use crate::error::{Error, Result};
use crate::repository::Session;

pub const TAG: &str = "holdfast";
pub const MANIFEST: &str = "holdfast.json";
/// Each folder has the files that begin in this much of a volume.
pub const FOLDER_BYTES: u64 = 1 << 30;

pub fn path_of(round: u32, volume: VolumeId, offset: u64) -> PathBuf {
    format!("/{round:04}/{volume}/{:07}/{offset:016}", offset / FOLDER_BYTES).into()
}

pub fn segment_of(offset: u64) -> u64 {
    offset.saturating_sub(offset % SEGMENT_BYTES)
}

/// A file lies within one segment.
pub struct File {
    pub range: Range<u64>,
    pub node: Node,
}

/// This has a volume's folders by their number, each with its tree in every round that has one.
pub struct Folders(BTreeMap<u64, Vec<(u64, TreeId)>>);

fn tree<S: IndexedTree>(session: &Session<S>, id: TreeId) -> Result<Tree> {
    session.backend.explain(session.get_tree(&id))
}

fn numbered(node: &Node) -> Option<(u64, TreeId)> {
    node.name.parse().ok().zip(node.subtree)
}

impl Folders {
    pub fn read<S: IndexedTree>(
        session: &Session<S>,
        root: TreeId,
        volume: VolumeId,
    ) -> Result<Self> {
        let (mut folders, name) = (BTreeMap::<_, Vec<_>>::new(), volume.to_string());
        let rounds: BTreeMap<_, _> =
            tree(session, root)?.nodes.iter().filter_map(numbered).collect();
        for (round, volumes) in rounds {
            let own = tree(session, volumes)?.nodes.into_iter().find(|node| node.name == name);
            let Some(own) = own.and_then(|node| node.subtree) else { continue };
            for (number, folder) in tree(session, own)?.nodes.iter().filter_map(numbered) {
                folders.entry(number).or_default().push((round, folder));
            }
        }
        Ok(Self(folders))
    }

    pub fn numbers(&self) -> Vec<u64> {
        self.0.keys().copied().collect()
    }

    /// Returns a folder's files in the wanted rounds, in the order in which to write them.
    pub fn files<S: IndexedTree>(
        &self,
        session: &Session<S>,
        number: u64,
        is_wanted: impl Fn(u64) -> bool,
    ) -> Result<Vec<File>> {
        let mut files = Vec::new();
        for (_, folder) in
            self.0.get(&number).into_iter().flatten().filter(|(round, _)| is_wanted(*round))
        {
            for node in tree(session, *folder)?.nodes {
                let range =
                    node.name.parse().ok().map(|at: u64| at..at.saturating_add(node.meta.size));
                let range = range.filter(|Range { start, end }| {
                    start / FOLDER_BYTES == number
                        && *end <= segment_of(*start).saturating_add(SEGMENT_BYTES)
                });
                let range =
                    range.ok_or_else(|| Error::Damaged("a backup has a foreign file".into()))?;
                files.push(File { range, node });
            }
        }
        Ok(files)
    }
}
