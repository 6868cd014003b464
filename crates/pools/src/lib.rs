//! Pools: storage for volumes, and room for their records on the same disks.
//!
//! A pool allocates, grows, attaches and frees. It keeps records without reading them, and
//! holds nothing in memory, so any number of processes may work on one pool.

pub mod devices;
mod documents;
mod error;
mod file;
mod host_view;
mod identity;
mod lvm;
mod memory;
mod node_files;
mod pool;
mod records;
mod set;
mod sickness;
mod spare;
mod spec;
mod unconfigured;

pub use error::{PoolError, Result, Unsuitable};
pub use lvm::disks::{Objection, Selector};
pub use lvm::plan::Verdict;
pub use node_files::{NodeFile, NodeFiles};
pub use pool::{
    Allocator, Attacher, Capacity, Capture, Maintainer, Pool, Snapshotter, Space, Storage,
};
pub use records::{Document, Records};
pub use set::{OpenPools, Pools};
pub use sickness::Sickness;
pub use spec::{Location, Overcommit, PoolSpec, Reserve};
