//! These modules create volumes: empty, from a source, mounted, or reserved for a claim.

mod create;
mod reserve;

pub use reserve::{NotReserved, Reserved};
