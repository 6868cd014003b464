//! This module decides when a group's next commit is due, and what to tell a move that waits for it.
//! It does no I/O.

use std::time::{Duration, Instant};

/// A move counts as waiting for this long after it has last asked.
const MOVE_PATIENCE: Duration = Duration::from_secs(5);
const MIN_PAUSE: Duration = Duration::from_millis(200);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(30);
/// A volume that outruns its commits is frozen in vain by each attempt.
const MAX_OUTRUN_PAUSE: Duration = Duration::from_secs(300);
/// A move may stop the workload once a commit takes no longer than this, or after this many.
const SHORT_COMMIT: Duration = Duration::from_secs(2);
const ENOUGH_COMMITS: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    Outrun,
    /// The standby's node cannot take the commit, for this reason.
    Unsuitable(String),
    Other(String),
}

#[derive(Clone, Copy)]
struct WaitingMove {
    since: Instant,
    asked_at: Instant,
    commits: u32,
    has_caught_up: bool,
}

#[derive(Default)]
pub(super) struct Schedule {
    failures: u32,
    last_failure: Option<Failure>,
    waiting: Option<WaitingMove>,
}

impl Schedule {
    fn waiting(&mut self, now: Instant) -> Option<&mut WaitingMove> {
        self.waiting.take_if(|waiting| now.duration_since(waiting.asked_at) > MOVE_PATIENCE);
        self.waiting.as_mut()
    }

    /// Notes that a move waits, and returns whether it has just begun to.
    pub fn hurry(&mut self, now: Instant) -> bool {
        let is_new = self.waiting(now).is_none();
        let first = WaitingMove { since: now, asked_at: now, commits: 0, has_caught_up: false };
        self.waiting.get_or_insert(first).asked_at = now;
        is_new
    }

    pub fn has_caught_up(&self) -> bool {
        self.waiting.is_some_and(|waiting| waiting.has_caught_up)
    }

    /// A single failure is not reported, since any change of epoch causes one.
    pub fn lasting_failure(&self) -> Option<&Failure> {
        self.last_failure.as_ref().filter(|_| self.failures > 1)
    }

    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    /// Notes the outcome of a turn, and returns the pause before the next.
    pub fn end_turn(
        &mut self,
        (began, now): (Instant, Instant),
        every: Duration,
        failure: Option<Failure>,
    ) -> Duration {
        self.failures = if failure.is_some() { self.failures.saturating_add(1) } else { 0 };
        self.last_failure = failure;
        let factor = 2_u32.saturating_pow(self.failures.saturating_sub(1));
        let took = now.duration_since(began);
        let usual = match self.last_failure {
            None => every.saturating_sub(took),
            Some(Failure::Outrun) => every.saturating_mul(factor).min(every.max(MAX_OUTRUN_PAUSE)),
            Some(_) => Duration::from_secs(factor.into()).min(every).min(MAX_RETRY_PAUSE),
        };
        let has_failed = self.is_failing();
        let Some(waiting) = self.waiting(now).filter(|_| !has_failed) else { return usual };
        if began >= waiting.since {
            waiting.commits = waiting.commits.saturating_add(1);
            waiting.has_caught_up |= took <= SHORT_COMMIT || waiting.commits >= ENOUGH_COMMITS;
        }
        // Each commit may freeze, so a move that waits for long gets fewer of them.
        now.duration_since(waiting.since).div_f32(30.0).max(MIN_PAUSE).min(usual)
    }
}

#[cfg(test)]
#[allow(clippy::arithmetic_side_effects)]
mod tests {
    use super::*;

    const EVERY: Duration = Duration::from_secs(30);

    fn turn(
        schedule: &mut Schedule,
        began: Instant,
        seconds: u64,
        failure: Option<Failure>,
    ) -> u64 {
        schedule.end_turn((began, began + Duration::from_secs(seconds)), EVERY, failure).as_secs()
    }

    #[test]
    fn commits_begin_an_interval_apart_and_failures_back_off() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        assert_eq!([4, 45].map(|took| turn(&mut schedule, now, took, None)), [26, 0]);
        let pauses =
            [(); 7].map(|()| turn(&mut schedule, now, 0, Some(Failure::Other("down".into()))));
        assert_eq!(pauses, [1, 2, 4, 8, 16, 30, 30]);
        assert_eq!(turn(&mut schedule, now, 0, None), 30);
        let pauses = [(); 6].map(|()| turn(&mut schedule, now, 9, Some(Failure::Outrun)));
        assert_eq!(pauses, [30, 60, 120, 240, 300, 300]);
    }

    #[test]
    fn a_move_has_caught_up_only_after_a_short_commit_that_began_while_it_waited() {
        let (mut schedule, before) = (Schedule::default(), Instant::now());
        let now = before + Duration::from_millis(1);
        assert!(schedule.hurry(now) && !schedule.hurry(now));
        for (began, took, has_caught_up) in [(before, 1, false), (now, 3, false), (now, 1, true)] {
            assert_eq!(turn(&mut schedule, began, took, None), 0);
            assert_eq!(schedule.has_caught_up(), has_caught_up);
        }
        assert_eq!(turn(&mut schedule, now + EVERY, 1, None), 29);
        assert!(!schedule.has_caught_up());
    }
}
