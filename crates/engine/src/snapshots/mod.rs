//! Snapshots, and volumes that are made from one or from another volume.
//!
//! A snapshot has a record and storage as a volume has, under names of its own kind, and depends
//! on nothing. Either is `filling`, and locked, until all of its data is on disk. One that is
//! found filling and not locked has been given to nobody, and is removed.
//!
//! | Module | Job |
//! | --- | --- |
//! | `export` | reading a source as it was at one instant |
//! | `fill` | giving a new volume or snapshot its data |
//! | `catalog` | taking, finding and deleting snapshots |

mod catalog;
mod export;
mod fill;

pub use self::export::{Export, RemoteSources};
pub use self::fill::{Filling, Progress};
