//! This module judges whether a move's copy is close enough to its source for the workload to stop.

use std::time::Duration;

/// A copy whose rounds take no longer than this has caught up.
const SHORT_ROUND: Duration = Duration::from_secs(1);
/// Once the rounds have stopped shrinking, they may take this long.
const LONG_ROUND: Duration = Duration::from_secs(30);
/// The rounds have stopped shrinking when this many in a row were not a tenth shorter than an
/// earlier one.
const STALLS: u32 = 3;
/// If no round can begin, this much may be left for the last one.
const MAX_BACKLOG_BYTES: u64 = 1 << 30;

/// This says how far a copy is behind its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lag {
    /// The copy has read this much in all of its rounds.
    pub read_bytes: u64,
    pub left_bytes: u64,
    pub standing: Standing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Gaining,
    /// Further rounds would not make the last one much shorter.
    CaughtUp,
    /// The volume changes as fast as it is copied, and the last round would be long.
    Outrun,
}

#[derive(Default)]
pub(super) struct Judge {
    shortest: Option<Duration>,
    stalls: u32,
}

impl Judge {
    fn has_stalled(&self) -> bool {
        self.stalls >= STALLS
    }

    /// Judges a round that has taken this long so far, or in all.
    pub fn standing(&self, round: Duration) -> Standing {
        match self.has_stalled() {
            _ if round <= SHORT_ROUND => Standing::CaughtUp,
            true if round <= LONG_ROUND => Standing::CaughtUp,
            true => Standing::Outrun,
            false => Standing::Gaining,
        }
    }

    pub fn end_round(&mut self, round: Duration) -> Standing {
        if round <= SHORT_ROUND {
            *self = Self::default();
        } else if self.shortest.is_none_or(|shortest| round < shortest.mul_f32(0.9)) {
            *self = Self { shortest: Some(round), stalls: 0 };
        } else {
            self.stalls = self.stalls.saturating_add(1);
        }
        self.standing(round)
    }

    /// Judges a source that always has writes in flight, so that no round can begin.
    pub fn without_rounds(backlog_bytes: u64) -> Standing {
        if backlog_bytes <= MAX_BACKLOG_BYTES { Standing::CaughtUp } else { Standing::Outrun }
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::{CaughtUp, Gaining, Outrun};
    use super::*;

    fn after<const N: usize>(seconds: [u64; N]) -> [Standing; N] {
        let mut judge = Judge::default();
        seconds.map(|round| judge.end_round(Duration::from_secs(round)))
    }

    #[test]
    fn a_copy_has_caught_up_when_its_rounds_are_short_or_as_short_as_they_get() {
        assert_eq!(after([900, 80, 7, 1]), [Gaining, Gaining, Gaining, CaughtUp]);
        assert_eq!(after([90, 9, 9, 9, 9]), [Gaining, Gaining, Gaining, Gaining, CaughtUp]);
    }

    #[test]
    fn a_copy_that_is_outrun_says_so_until_the_writer_slows_down() {
        assert_eq!(
            after([90, 90, 90, 90, 20, 0]),
            [Gaining, Gaining, Gaining, Outrun, Gaining, CaughtUp]
        );
    }

    #[test]
    fn a_burst_after_a_quiet_time_is_no_stall() {
        assert_eq!(after([0, 80, 60, 40, 35]), [CaughtUp, Gaining, Gaining, Gaining, Gaining]);
    }
}
