//! These modules do one node's part in moving a volume, and in giving it up.
//!
//! The caller brings the [`Ownership`](holdfast_model::Ownership) from the orchestrator. Every step
//! is idempotent, and none relies on that ownership being the latest.

mod copy;
mod fence;
mod incoming;
mod lease;
mod reconcile;
mod temporary;

pub use self::lease::Lease;
