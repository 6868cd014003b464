//! These modules define what a planned move stores, and where its Pods could run. The leader's part
//! is in `reconcilers::moves`.

pub mod fit;
mod plan;
mod request;
pub mod snapshot;
mod status;

pub use self::plan::{Ending, Member, Plan, Step};
pub use self::request::Request;
pub use self::status::{Phase, Status};

/// This scheduling gate holds back a Pod until its volumes have reached their node.
pub const GATE: &str = "holdfast.csi/moving";
