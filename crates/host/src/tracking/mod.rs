//! These modules track the changed blocks of a device, without being in the path of its writes.
//!
//! A BPF program marks the blocks in a bitmap, and counts their sectors. The kernel counts those
//! too, so an audit shows whether a write went unseen.
//!
//! | Modules | Job |
//! | --- | --- |
//! | `btf`, `assembler`, `program` | They build the program for the running kernel. |
//! | `bitmap` | It defines the memory that the program shares with a reader. |
//! | `counters`, `direct_writes` | They give the evidence against which tracking is checked. |
//! | `watch` | It gives a reader the changes, and audits them. |
//! | `pinned` | It keeps watches running with no process alive. |

mod assembler;
mod bitmap;
mod btf;
mod counters;
mod direct_writes;
#[cfg(feature = "fault-injection")]
pub mod faults;
mod pinned;
mod program;
mod watch;

pub use self::counters::Counters;
pub use self::direct_writes::DirectWrites;
pub use self::pinned::{Reader, stop_pinned, stop_pinned_of_removed_devices};
pub use self::watch::{Audit, Doubt, Watch};
use crate::step::step;
use crate::{DeviceNumber, Result};

/// Changes are tracked in blocks of this size.
pub const BLOCK_BYTES: u64 = 64 << 10;

/// Fails with the cause if this process cannot track changes, or not those of this device. It
/// watches nothing.
pub fn check(device: Option<DeviceNumber>) -> Result<()> {
    device.map_or(Ok(()), counters::require_enabled)?;
    let bitmaps = step("make a BPF map for", "a trial".as_ref(), || bitmap::Bitmaps::new(1))?;
    program::attach(&bitmaps, 1).map(drop)
}
