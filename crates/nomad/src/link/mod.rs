//! This module implements what the peer link needs from Nomad.

mod identity;
mod trust;

pub(crate) use identity::IdentityChecker;
pub use trust::TaskIntroducer;
pub(crate) use trust::read_authority;
