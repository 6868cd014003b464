//! These modules change a volume's record and storage.

mod allocate;
mod change;
mod delete;
mod reclaim;
mod supersede;
mod undelete;

pub use allocate::Created;
pub use delete::{Deleted, Deletion};
