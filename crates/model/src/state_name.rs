//! JSON output, metrics and the peer link use these names for a volume's state.

use super::State;

pub const CREATING: &str = "creating";
pub const READY: &str = "ready";
pub const SEALED: &str = "sealed";
pub const INCOMING: &str = "incoming";
pub const STANDBY: &str = "standby";
pub const JOURNAL: &str = "journal";
pub const QUARANTINED: &str = "quarantined";
pub const DELETING: &str = "deleting";
pub const DAMAGED: &str = "damaged";

pub const ALL: [&str; 9] =
    [CREATING, READY, SEALED, INCOMING, STANDBY, JOURNAL, QUARANTINED, DELETING, DAMAGED];

/// `None` stands for a record that cannot be read.
pub fn of(state: Option<&State>) -> &'static str {
    match state {
        Some(State::Creating | State::Filling { .. }) => CREATING,
        Some(State::Ready) => READY,
        Some(State::Sealed) => SEALED,
        Some(State::Incoming(_)) => INCOMING,
        Some(State::Standby(_)) => STANDBY,
        Some(State::Journal) => JOURNAL,
        Some(State::Quarantined(_) | State::Superseded { .. }) => QUARANTINED,
        Some(State::Deleting) => DELETING,
        None => DAMAGED,
    }
}
