//! These modules carry out the controller's orders about standbys. An agent that restarts forgets
//! them, and the controller repeats them. They do not expire, so commits go on without a controller.
//!
//! | Module | Job |
//! | --- | --- |
//! | `service` | It takes the orders. |
//! | `schedule`, `committer` | They decide when each group of volumes is committed, and do so. |
//! | `grants` | It knows which node may commit to each standby, and receives the commits. |
//! | `link` | It carries a commit's messages over a gRPC stream. |

mod committer;
mod grants;
mod link;
mod schedule;
mod service;

pub(super) use self::committer::Committers;
pub(super) use self::grants::Grants;
pub(super) use self::service::Standbys;
