//! A pool stores volumes, and keeps their records on the same disks.
//!
//! It allocates, grows, attaches and frees storage. It keeps records without parsing them, and
//! holds no state in memory, so any number of processes may work on one pool.
//!
//! | Modules | Job |
//! | --- | --- |
//! | `pool`, `spec`, `error` | They define a pool's traits, configuration and errors. |
//! | `file`, `lvm` | They implement the two kinds of pool. |
//! | `set`, `identity`, `host_view` | They find and open a node's pools. |
//! | `known_pools`, `unconfigured` | They notice a pool that has vanished or left the settings. |
//! | `records`, `node_files`, `documents` | They store the small files that describe volumes. |
//! | `sickness`, `spare` | They cope with a read-only, frozen, hung or full filesystem. |
//! | `devices` | It finds a volume's devices without its pool. |

pub mod devices;
mod documents;
mod error;
mod file;
mod host_view;
mod identity;
mod known_pools;
mod lvm;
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
