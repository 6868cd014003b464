//! This module implements `kubectl holdfast move` and `evacuate`.

use std::time::{Duration, Instant};

use clap::Args;
use holdfast_kubernetes::overview::{Overview, Tally};
use holdfast_kubernetes::{MovePhase, MoveRequest, MoveStatus};
use holdfast_model::text;

use super::{bare, departure};
use crate::output::{self, MoveBar, Output, printable, quoted};
use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// This is enough for a new leader to be elected.
const PICKUP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct MoveFlags {
    /// The name of a PersistentVolumeClaim
    claim: String,
    /// [default: the standby's node, or else the one with the most room on which the claim's Pods can run]
    #[arg(long, value_name = "NODE", value_parser = crate::values::node_id)]
    to: Option<String>,
    /// Without --to, the volume stays on its node if that has this pool [default: the name of its pool now]
    #[arg(long, value_name = "POOL", value_parser = text::pool_name)]
    to_pool: Option<String>,
    /// Evict a Pod that no controller would recreate, too
    #[arg(long)]
    evict_bare_pods: bool,
    /// Return at once; `describe` shows how the move goes
    #[arg(long)]
    no_wait: bool,
    /// Call off the claim's move, unless its volume has already changed hands
    #[arg(long, conflicts_with_all = ["to", "to_pool", "evict_bare_pods"])]
    cancel: bool,
}

pub async fn move_claim(
    cluster: &Overview,
    namespace: Option<&str>,
    flags: MoveFlags,
    output: Output,
) -> Result<()> {
    let claim = bare(&flags.claim, "pvc/");
    if flags.cancel {
        cluster.cancel_move(namespace, claim).await?;
    } else {
        let node = flags.to.map(|node| bare(&node, "node/").to_lowercase());
        let node = node.or(MoveRequest::elsewhere().node.filter(|_| flags.to_pool.is_none()));
        let request = MoveRequest {
            node,
            pool: flags.to_pool,
            evicts_bare_pods: flags.evict_bare_pods,
            drained_at: None,
        };
        cluster.request_move(namespace, claim, &request).await?;
    }
    if flags.no_wait {
        let status = MoveStatus { requested_by: claim.to_owned(), ..MoveStatus::default() };
        return output.render(&status, |_| {
            format!("`kubectl holdfast describe {}` shows how it goes.", quoted(claim))
        });
    }
    let (mut bar, began) = (MoveBar::default(), Instant::now());
    let status = loop {
        match cluster.move_status(namespace, claim).await? {
            Some(status) if status.phase.has_ended() => break status,
            Some(status) => bar.show(status.left_bytes, status.total_bytes, &status.to_string()),
            None if began.elapsed() > PICKUP_TIMEOUT => return Err(Error::MoveNotTakenUp),
            None => {}
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    drop(bar);
    let is_as_asked =
        status.phase == if flags.cancel { MovePhase::Cancelled } else { MovePhase::Moved };
    if is_as_asked || output.is_json() {
        output.render(&status, |status| printable(&format!("{claim}: {status}.")))?;
    }
    if is_as_asked { Ok(()) } else { Err(Error::MoveEnded(format!("{claim}: {status}"))) }
}

pub async fn evacuate(
    cluster: &Overview,
    node: &str,
    evicts_bare_pods: bool,
    output: Output,
) -> Result<()> {
    let mut evacuation = cluster.begin_evacuation(node, evicts_bare_pods).await?;
    output::remark(&format!("{node} is cordoned"));
    let (mut bar, mut total_bytes) = (MoveBar::default(), 0);
    let failures = loop {
        let Tally { moving, left_bytes, news, failures, .. } = evacuation.advance().await?;
        if moving == 0 {
            break failures;
        }
        total_bytes = left_bytes.max(total_bytes);
        let news = news.map(|news| format!("; {news}")).unwrap_or_default();
        bar.show(left_bytes, total_bytes, &format!("{moving} left to move{news}"));
        tokio::time::sleep(Duration::from_secs(2)).await;
    };
    drop(bar);
    failures.iter().for_each(|failure| output::remark(failure));
    let timeout = (!failures.is_empty()).then_some(Duration::ZERO);
    departure::wait(cluster, node, timeout, true, output).await
}
