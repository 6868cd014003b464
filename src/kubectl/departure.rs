//! This module implements `kubectl holdfast wait`, `abandon` and `promote`.

use std::time::{Duration, Instant};

use holdfast_kubernetes::overview::{Overview, Promotable, Prospect, Remaining};
use indicatif::ProgressBar;

use crate::output::{self, Output, Promotion, quoted};
use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The wait ends after this long without progress. It is enough for the replacement of an evicted
/// Pod to be created and scheduled.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn wait(
    cluster: &Overview,
    node: &str,
    timeout: Option<Duration>,
    to_wipe: bool,
    output: Output,
) -> Result<()> {
    let style = output::progress_style("{wide_bar} {binary_bytes}/{binary_total_bytes} {msg}");
    let bar = ProgressBar::new(0).with_style(style);
    let (started, mut last_progress) = (Instant::now(), Instant::now());
    loop {
        let remaining = cluster.remaining_on(node, to_wipe).await?;
        let may_leave = |volume: &&Remaining| {
            matches!(volume.prospect, Prospect::Moving | Prospect::InUse | Prospect::Unwanted)
        };
        let leaving: Vec<_> = remaining.iter().filter(may_leave).collect();
        if leaving.iter().any(|volume| volume.is_changing) {
            last_progress = Instant::now();
        }
        let is_safe = remaining.iter().all(|volume| volume.prospect.is_safe(to_wipe));
        // The source of a move goes into quarantine a moment after the move.
        let may_be_quarantined = remaining
            .iter()
            .any(|volume| volume.prospect == Prospect::Unclaimed && !volume.snapshot);
        if (leaving.is_empty() && !may_be_quarantined)
            || last_progress.elapsed() > PROGRESS_TIMEOUT
            || timeout.is_some_and(|timeout| started.elapsed() > timeout)
        {
            bar.finish_and_clear();
            output.remaining(node, &remaining, to_wipe)?;
            return match (is_safe, to_wipe) {
                (true, _) => Ok(()),
                (false, true) => Err(Error::NotSafeToWipe),
                (false, false) => Err(Error::NotSafeToStop(leaving.len())),
            };
        }
        let sum = |part: fn(&Remaining) -> u64| {
            leaving.iter().copied().map(part).fold(0, u64::saturating_add)
        };
        let total = sum(|volume| volume.size_bytes);
        let left = sum(|volume| volume.size_bytes.saturating_sub(volume.copied_bytes));
        bar.set_length(bar.length().unwrap_or(0).max(total));
        bar.set_position(bar.length().unwrap_or(0).saturating_sub(left));
        let in_use = leaving.iter().filter(|volume| volume.prospect == Prospect::InUse).count();
        bar.set_message(format!("{} to wait for, {in_use} still in use", leaving.len()));
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub async fn abandon(
    cluster: &Overview,
    namespace: Option<&str>,
    claim: &str,
    is_confirmed: bool,
) -> Result<()> {
    let stranded = cluster.stranded(namespace, claim).await?;
    let name = quoted(claim);
    let outcome = match (stranded.is_movable, stranded.has_standby) {
        (true, false) => "Its Pods restart elsewhere, with an empty volume.",
        (true, true) => {
            "Its Pods restart elsewhere, from its standby if that can be reached, or else empty."
        }
        (false, false) => {
            "The claim and its Pods are deleted; a StatefulSet makes both anew, empty."
        }
        (false, true) => {
            "The claim and its Pods are deleted, though `kubectl holdfast promote` would go on from its standby."
        }
    };
    if !is_confirmed {
        output::confirm(&format!("This gives up the data of {name}. {outcome}"), claim)?;
    }
    cluster.abandon(&stranded).await?;
    output::print(&format!("Abandoned {name}. {outcome}"))
}

pub async fn promote(
    cluster: &Overview,
    (namespace, claim): (Option<&str>, &str),
    is_confirmed: bool,
    output: Output,
) -> Result<()> {
    let found = cluster.promotable(namespace, claim).await?;
    let Promotable { claims, node, instant, latest, left_behind, .. } = &found;
    let promotion =
        Promotion { volumes: claims, node, instant: *instant, latest: *latest, left_behind };
    let notes = promotion.mismatches();
    if !is_confirmed {
        let pods = "The Pods that use them are deleted, to start there.".to_owned();
        output::confirm(&[&[promotion.warning(), pods], &notes[..]].concat().join("\n"), claim)?;
    }
    cluster.promote(&found).await?;
    output.promoted(&promotion, &notes)
}
