//! These modules handle group snapshots, which exist whole or not at all.
//!
//! The members may be in several pools, so one record has to decide for all of them. That is the
//! record of the first member, the leader. A create writes the leader first and marks it as ready
//! last. A delete marks the leader first and removes it last. Both hold every member's lock.
//!
//! A leader that is unfinished and not locked therefore proves that the rest of its group is to be
//! removed. Nothing else does: a member that is missing or unreadable leaves the others as they are.
//!
//! | Module | Job |
//! | --- | --- |
//! | `find` | It finds groups and reads their members. |
//! | `delete` | It deletes a group, and finishes what a crash interrupted. |
//! | `create` | It takes a group snapshot. |

mod create;
mod delete;
mod find;

pub use self::find::GroupSnapshot;
