//! The calls that make, change, show and remove volumes.

mod change;
mod create;
mod delete;
mod health;
mod inspect;
mod pools;
mod recover;
mod reserve;
mod sizing;
mod undelete;

pub use create::Created;
pub use delete::{Deleted, Deletion};
pub use health::Problem;
pub use inspect::{Listing, MountStatus, Stats, VolumeStatus};
pub use pools::{PoolStatus, Room};
pub use reserve::{NotReserved, Reserved};
pub(crate) use sizing::choose_in;
