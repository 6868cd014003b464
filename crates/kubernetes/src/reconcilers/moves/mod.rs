//! These reconcilers move the volumes of claims that ask for it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `group` | It finds the claims and the Pods that must move together. |
//! | `hosts` | It finds the nodes on which those Pods could run. |
//! | `planning`, `target` | They turn a claim's request into a plan, or say why not. |
//! | `execution` | It takes a plan's next step. |
//! | `members` | It reads where a plan's volumes are now, and which Pods use them. |
//! | `progress` | It measures a move, and shows it on the claims, in events and in metrics. |
//! | `snapshots` | It moves a snapshot or a group snapshot. |
//! | `waiting_pods` | It lets held Pods start, and asks for the move that a drain has missed. |

mod execution;
pub mod group;
pub mod hosts;
mod members;
mod planning;
mod progress;
mod snapshots;
mod target;
mod waiting_pods;

pub use self::execution::Mover;
pub use self::planning::Planner;
pub use self::snapshots::move_snapshot;
pub use self::waiting_pods::{attend_to_pod, wake_gated_pods};
