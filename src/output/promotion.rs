//! This module asks before a standby is promoted, and prints the outcome.

use std::time::SystemTime;

use holdfast_model::text::duration;
use holdfast_model::text::time::rfc3339;
use serde_json::json;

use super::{Output, printable, quoted};
use crate::Result;

/// These standbys share a node, and have all writes up to this instant.
pub struct Promotion<'a> {
    pub volumes: &'a [String],
    pub node: &'a str,
    pub instant: SystemTime,
    /// They were committed separately, the last of them at this time.
    pub latest: Option<SystemTime>,
    /// These belong with them, and cannot be promoted beside them.
    pub left_behind: &'a [String],
}

impl Promotion<'_> {
    fn subject(&self) -> String {
        let names: Vec<_> = self.volumes.iter().map(|name| quoted(name)).collect();
        format!("{} on {}", names.join(" and "), quoted(self.node))
    }

    /// Returns a sentence for each reason why a workload's volumes may not show one instant.
    pub fn mismatches(&self) -> Vec<String> {
        let differ = |latest| {
            format!(
                "These standbys were committed separately, the last as of {}. If their workload wrote in \
                 between, they do not fit together, and a backup is the safer choice.",
                rfc3339(latest)
            )
        };
        let stays = |name: &String| {
            format!(
                "{} is not promoted with them, so their workload waits for it. It keeps its later writes, \
                 which may not fit the promoted data.",
                quoted(name)
            )
        };
        self.latest.map(differ).into_iter().chain(self.left_behind.iter().map(stays)).collect()
    }

    /// Returns what an operator must know before going on.
    pub fn warning(&self) -> String {
        format!(
            "This promotes the standby of {}, which has the data as of {} ({} ago).\n\
             Whatever was written later is lost. Make sure that the old node is off, or its workload runs on.",
            self.subject(),
            rfc3339(self.instant),
            duration::rough(self.instant.elapsed().unwrap_or_default()),
        )
    }
}

impl Output {
    /// `next_steps` are sentences that say what is left to do.
    pub fn promoted(self, promotion: &Promotion, next_steps: &[String]) -> Result<()> {
        let (Promotion { volumes, node, .. }, instant) = (promotion, rfc3339(promotion.instant));
        let outcome =
            json!({"volumes": volumes, "node": node, "instant": instant, "nextSteps": next_steps});
        self.render(&outcome, |_| {
            let done = format!("Promoted {}, with the data as of {instant}.", promotion.subject());
            next_steps.iter().fold(done, |text, step| format!("{text}\n{}", printable(step)))
        })
    }
}
