//! These modules do one node's part in keeping a standby, at either end.
//!
//! The source pushes each commit over a [`Link`]. The standby writes the changes to its journal,
//! and touches its own storage only once the commit is decided. A first commit is written in place.
//!
//! | Module | End | Job |
//! | --- | --- | --- |
//! | `send` | source | It finds what has changed, and sends it as a commit. |
//! | `group` | source | It refuses a commit that lacks one of a workload's volumes. |
//! | `protection` | source | It keeps the status that says how far behind the standby is. |
//! | `keep` | standby | It creates, grows and removes a standby and its journal. |
//! | `receive` | standby | It receives a commit. |
//! | `journal` | standby | It defines the journal's format, and writes and applies a journal. |
//! | `commit` | standby | It decides a commit for all of its volumes, and finishes one after a crash. |

mod commit;
mod group;
mod journal;
mod keep;
mod protection;
mod receive;
mod send;

use std::time::SystemTime;

use holdfast_model::{CommitId, Description};

pub(crate) use self::group::CompleteGroups;
pub(crate) use self::protection::Statuses;
pub use self::protection::{Assignment, Protection};
pub use self::send::Protected;
use crate::transfer::Hash;
use crate::{Frame, Result};

/// A link carries the messages of one commit. Its calls block.
pub trait Link<Out, In>: Send + Sync {
    fn send(&self, message: Out) -> Result<()>;
    fn receive(&self) -> Result<In>;
    /// Makes all calls fail, those that wait included.
    fn close(&self);
    fn is_closed(&self) -> bool;
}

#[derive(Clone, Debug)]
pub enum ToStandby {
    /// The volumes are in the order of their ids. Each has the commit that its tracked changes are
    /// relative to.
    Begin(Vec<(Description, Option<CommitId>)>),
    /// The frame is for the volume at this position.
    Frame(usize, Frame),
    /// The frames show this instant. Each volume's commit belongs to its series.
    Commit { instant: SystemTime, series: Vec<u64> },
}

#[derive(Clone, Debug)]
pub enum FromStandby {
    /// This answers `Begin`, for each volume.
    Needs(Vec<Need>),
    /// These hashes continue those of the volumes that need a comparison, one volume after another.
    Hashes(Vec<Hash>),
    /// The commit has this number, and survives a power cut.
    Committed(u64),
    /// The journal is free for the next commit.
    Applied,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Everything,
    /// The standby sends its hashes, and needs what differs from them.
    Differences,
    Changes,
}

const OUT_OF_ORDER: crate::Error = crate::Error::CopyBroken("a message came out of order");
