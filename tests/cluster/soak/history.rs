//! What a ring's writers have reported, and which of their acknowledged writes were later missing.

use std::collections::BTreeMap;

use holdfast_test_support::ring::Position;

/// Times are in milliseconds since 1970.
pub type Millis = u64;

#[derive(Default)]
struct Run {
    began: Millis,
    found: Position,
    acknowledged: BTreeMap<u64, Millis>,
}

/// A writer started on an image that lacked acknowledged writes.
#[derive(Debug, PartialEq)]
pub struct Rollback {
    /// It happened between the starts of two runs.
    pub between: [Millis; 2],
    pub first_lost_at: Millis,
    pub lost: usize,
    pub is_to_empty: bool,
}

/// The runs are in the order of their starts, each with its id.
pub struct History(Vec<(u64, Run)>);

impl History {
    /// Fails if any writer has found a torn image.
    pub fn of(reports: &[Vec<String>]) -> Self {
        let mut runs = BTreeMap::<u64, Run>::new();
        for words in reports {
            assert!(words[0] != "torn", "{}", words.join(" "));
            let numbers: Vec<u64> = words[1..].iter().map(|word| word.parse().unwrap()).collect();
            let own = runs.entry(numbers[0]).or_default();
            match numbers[1..] {
                [at, number, run] => (own.began, own.found) = (at, Position { number, run }),
                [at, number] => drop(own.acknowledged.insert(number, at)),
                _ => panic!("{words:?}"),
            }
        }
        let mut runs: Vec<_> = runs.into_iter().collect();
        runs.sort_by_key(|(_, run)| run.began);
        Self(runs)
    }

    pub fn starts(&self) -> usize {
        self.0.len()
    }

    pub fn writes(&self) -> usize {
        self.0.iter().map(|(_, run)| run.acknowledged.len()).sum()
    }

    pub fn first_found(&self) -> Position {
        self.0[0].1.found
    }

    /// Fails if a writer has started on a copy that another had replaced.
    pub fn rollbacks(&self) -> Vec<Rollback> {
        // These hold for the current copy: the run that wrote from each number on, and when.
        let (mut authors, mut durable) = (BTreeMap::new(), BTreeMap::new());
        let (mut rollbacks, mut since) = (Vec::new(), 0);
        for (id, Run { began, found, acknowledged }) in &self.0 {
            let next = found.number + 1;
            authors.split_off(&next);
            let author = authors.last_key_value().map_or(0, |(_, run)| *run);
            assert_eq!(author, found.run, "at {began}, a writer found {found:?} on an old copy");
            let lost: BTreeMap<u64, Millis> = durable.split_off(&next);
            rollbacks.extend(lost.values().min().map(|first_lost_at| Rollback {
                between: [since, *began],
                first_lost_at: *first_lost_at,
                lost: lost.len(),
                is_to_empty: found.number == 0,
            }));
            authors.insert(next, *id);
            durable.entry(found.number).or_insert(*began);
            durable.extend(acknowledged);
            since = *began;
        }
        rollbacks
    }

    /// Returns whether the ring was at this position at some time from `instant` on.
    pub fn was_at_or_after(&self, position: Position, instant: Millis) -> bool {
        let first = self.0.iter().rposition(|(_, run)| run.began < instant).unwrap_or(0);
        self.0[first..].iter().any(|(id, run)| {
            let is_its_own = position.run == *id && position.number > run.found.number;
            let mut later = run.acknowledged.range(position.number + 1..);
            (is_its_own || position == run.found) && later.all(|(_, at)| *at >= instant)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(text: &str) -> History {
        let words = |line: &str| line.split(' ').map(str::to_owned).collect();
        History::of(&text.split(", ").map(words).collect::<Vec<_>>())
    }

    const FIRST: &str = "found 7 10 0 0, wrote 7 11 1, wrote 7 12 2, wrote 7 13 3";

    #[test]
    fn only_a_start_that_lacks_an_acknowledged_write_is_a_rollback() {
        assert_eq!(history(&format!("{FIRST}, found 8 20 3 7, found 9 30 4 8")).rollbacks(), []);
        let lost = Rollback { between: [10, 20], first_lost_at: 12, lost: 2, is_to_empty: false };
        assert_eq!(history(&format!("{FIRST}, found 8 20 1 7")).rollbacks(), [lost]);
    }

    #[test]
    #[should_panic = "on an old copy"]
    fn a_return_to_a_replaced_copy_fails() {
        history(&format!("{FIRST}, found 8 20 1 7, wrote 8 21 2, found 9 30 3 7")).rollbacks();
    }

    #[test]
    fn a_copy_must_not_be_older_than_its_request() {
        let all = history(&format!("{FIRST}, found 8 20 1 7, wrote 8 21 2"));
        let was_at = |number, run, instant| all.was_at_or_after(Position { number, run }, instant);
        assert!(was_at(2, 7, 13) && was_at(1, 7, 14) && was_at(2, 8, 14));
        assert!(!was_at(2, 7, 14) && !was_at(3, 7, 22) && !was_at(1, 7, 22) && !was_at(2, 5, 0));
    }
}
