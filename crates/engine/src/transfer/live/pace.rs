//! This module decides when a copy freezes its sources, and when it gives up.

use std::time::Duration;

/// Rounds go on for as long as they shrink, until one would take no longer than this.
const SHORT_ROUND: Duration = Duration::from_millis(100);
/// A round that is expected to be short is given this long before the sources are thawed.
const SHORT_FREEZE: Duration = Duration::from_millis(300);
/// Once the rounds have stopped shrinking, the last one may take this long.
const LONG_FREEZE: Duration = Duration::from_secs(3);
/// The rounds have stopped shrinking when this many in a row were not a tenth smaller than an earlier one.
const STALLS: u32 = 3;
/// Short rounds are cheap, and each is another chance to find a raw volume still.
const MAX_STALLS: u32 = 50;
const MAX_FREEZES: u32 = 6;
const MAX_LONG_WAITS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Run,
    FreezeFor(Duration),
    GiveUp,
}

#[derive(Default)]
pub(super) struct Pace {
    /// A copy that is repeated may freeze for less than the usual limit.
    freeze_limit: Option<Duration>,
    smallest_bytes: Option<u64>,
    stalls: u32,
    freezes: u32,
    long_waits: u32,
    has_only_waited: bool,
}

impl Pace {
    pub fn freezing_at_most(limit: Duration) -> Self {
        Self { freeze_limit: Some(limit.min(LONG_FREEZE)), ..Self::default() }
    }

    pub fn restart(&mut self) {
        *self = Self { freeze_limit: self.freeze_limit, ..Self::default() };
    }

    /// Notes that no round could begin, because writes were always in flight.
    pub fn count_long_wait(&mut self) {
        self.long_waits = self.long_waits.saturating_add(1);
        self.has_only_waited = true;
    }

    /// The next round has `bytes` to read, and should take `expected` for that. Progress is judged
    /// by the bytes, since the time for scattered blocks is unknown until some have been read.
    pub fn next(&mut self, bytes: u64, expected: Duration, can_freeze: bool) -> Next {
        if self.smallest_bytes.is_none_or(|least| bytes < least.saturating_sub(least / 10)) {
            (self.smallest_bytes, self.stalls) = (Some(bytes), 0);
        } else if !self.has_only_waited {
            self.stalls = self.stalls.saturating_add(1);
        }
        self.has_only_waited = false;
        let long_freeze = self.freeze_limit.unwrap_or(LONG_FREEZE);
        let (has_stalled, would_fit) =
            (self.stalls >= STALLS, expected.saturating_mul(2) <= long_freeze);
        if (has_stalled && !would_fit)
            || self.stalls > MAX_STALLS
            || self.freezes >= MAX_FREEZES
            || self.long_waits >= MAX_LONG_WAITS
        {
            return Next::GiveUp;
        }
        if !can_freeze || (expected > SHORT_ROUND && !has_stalled) {
            return Next::Run;
        }
        self.freezes = self.freezes.saturating_add(1);
        let is_long = has_stalled || self.freezes > STALLS;
        Next::FreezeFor(if is_long { long_freeze } else { SHORT_FREEZE })
    }
}

#[cfg(test)]
mod tests {
    use super::Next::{FreezeFor, GiveUp, Run};
    use super::*;

    fn steps<const N: usize>(milliseconds: [u64; N], can_freeze: bool) -> [Next; N] {
        let mut pace = Pace::default();
        milliseconds
            .map(|expected| pace.next(expected, Duration::from_millis(expected), can_freeze))
    }

    #[test]
    fn a_copy_freezes_briefly_once_little_is_left() {
        assert_eq!(steps([9000, 900, 200, 60], true), [Run, Run, Run, FreezeFor(SHORT_FREEZE)]);
    }

    #[test]
    fn a_copy_that_stops_gaining_freezes_for_longer_or_gives_up() {
        assert_eq!(steps([800, 790, 810, 800], true), [Run, Run, Run, FreezeFor(LONG_FREEZE)]);
        assert_eq!(steps([5000, 4900, 5100, 4800], true), [Run, Run, Run, GiveUp]);
    }

    #[test]
    fn a_repeated_copy_gives_up_rather_than_freeze_for_longer_than_its_limit() {
        let last = |expected| {
            let mut pace = Pace::freezing_at_most(Duration::from_secs(1));
            pace.restart();
            [(); 4].map(|()| pace.next(9, Duration::from_millis(expected), true))[3]
        };
        assert_eq!([last(400), last(800)], [FreezeFor(Duration::from_secs(1)), GiveUp]);
    }

    #[test]
    fn a_copy_goes_on_while_its_rounds_shrink_however_slow_they_turn_out() {
        let mut pace = Pace::default();
        for (bytes, seconds) in [(900, 2), (700, 20), (500, 15), (400, 12), (300, 9)] {
            assert_eq!(pace.next(bytes, Duration::from_secs(seconds), true), Run);
        }
    }

    #[test]
    fn a_raw_volume_has_several_chances_to_be_still() {
        let mut pace = Pace::default();
        let next = |()| (pace.next(9, Duration::MAX, false), pace.count_long_wait()).0;
        assert_eq!([(); 5].map(next), [Run, Run, Run, Run, GiveUp]);
    }

    #[test]
    fn every_copy_ends_after_few_freezes() {
        let mut rng = holdfast_test_support::chance(4);
        for _ in 0..200 {
            let (mut pace, can_freeze, most) = (Pace::default(), rng.bool(), 1 << rng.u8(..24));
            let next =
                || pace.next(rng.u64(..most), Duration::from_micros(rng.u64(..most)), can_freeze);
            let all: Vec<_> =
                std::iter::repeat_with(next).take_while(|n| *n != GiveUp).take(9999).collect();
            let freezes = all.iter().filter(|next| **next != Run).count();
            assert!(all.len() < 9999 && freezes <= if can_freeze { 6 } else { 0 });
        }
    }
}
