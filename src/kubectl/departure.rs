//! `kubectl holdfast wait` and `abandon`.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use holdfast_kubernetes::overview::{Overview, Prospect, Remaining};
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::{self, Output, quoted};
use crate::{Error, Result};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Time for an evicted Pod's successor to be made and placed.
const SUCCESSOR_COMES_WITHIN: Duration = Duration::from_secs(15);

pub async fn wait(
    cluster: &Overview,
    node: &str,
    limit: Option<Duration>,
    to_wipe: bool,
    output: Output,
) -> Result<()> {
    let style =
        ProgressStyle::with_template("{wide_bar} {binary_bytes}/{binary_total_bytes} {msg}");
    let bar =
        ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let (began, mut last_hope) = (Instant::now(), Instant::now());
    loop {
        let remaining = cluster.remaining_on(node, to_wipe).await?;
        let may_leave = |volume: &&Remaining| {
            matches!(volume.prospect, Prospect::Moving | Prospect::InUse | Prospect::Unwanted)
        };
        let leaving: Vec<_> = remaining.iter().filter(may_leave).collect();
        if leaving.iter().any(|volume| volume.is_changing) {
            last_hope = Instant::now();
        }
        let is_safe = remaining.iter().all(|volume| volume.prospect.is_safe(to_wipe));
        // The source of a move goes into quarantine a moment after the move.
        let may_settle = remaining
            .iter()
            .any(|volume| volume.prospect == Prospect::Unclaimed && !volume.snapshot);
        if (leaving.is_empty() && !may_settle)
            || last_hope.elapsed() > SUCCESSOR_COMES_WITHIN
            || limit.is_some_and(|limit| began.elapsed() > limit)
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
        let (total, left) = (
            sum(|volume| volume.size_bytes),
            sum(|volume| volume.size_bytes.saturating_sub(volume.copied_bytes)),
        );
        bar.set_length(bar.length().unwrap_or(0).max(total));
        bar.set_position(bar.length().unwrap_or(0).saturating_sub(left));
        let in_use = leaving.iter().filter(|volume| volume.prospect == Prospect::InUse).count();
        bar.set_message(format!("{} to wait for, {in_use} still in use", leaving.len()));
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

pub async fn abandon(
    cluster: &Overview,
    namespace: Option<&str>,
    claim: &str,
    is_sure: bool,
) -> Result<()> {
    let stranded = cluster.stranded(namespace, claim).await?;
    let (name, outcome) = match stranded.is_movable {
        true => (quoted(claim), "Its Pods restart elsewhere, with an empty volume."),
        false => (
            quoted(claim),
            "The claim and its Pods are deleted; a StatefulSet makes both anew, empty.",
        ),
    };
    if !is_sure {
        eprint!("This gives up the data of {name}. {outcome}\nType the claim's name to go on: ");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer).map_err(Error::Output)?;
        if !io::stdin().is_terminal() {
            eprintln!();
        }
        if answer.trim() != claim {
            return Err(Error::NotConfirmed);
        }
    }
    cluster.abandon(&stranded).await?;
    output::print(&format!("Abandoned {name}. {outcome}"))
}
