//! These modules handle snapshots, and volumes that are made from a snapshot or from another
//! volume.
//!
//! A snapshot has a record and storage as a volume has, in a namespace of its own, and depends on
//! nothing. Either is `filling`, and locked, until all of its data is on disk. One that is found
//! filling and not locked has been given to nobody, and is removed.
//!
//! | Module | Job |
//! | --- | --- |
//! | `export` | It reads a source as it was at one instant. |
//! | `fill` | It populates a new volume or snapshot. |
//! | `take` | It gives snapshots their data. |
//! | `import` | It copies a snapshot from another node. |
//! | `catalog` | It takes, finds and deletes snapshots. |
//! | `group` | It takes, finds and deletes group snapshots. |

mod catalog;
mod export;
mod fill;
mod group;
mod import;
mod take;

pub use self::export::{Export, RemoteSources};
pub use self::fill::{Filling, Progress};
pub use self::group::GroupSnapshot;
