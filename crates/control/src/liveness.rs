//! This module decides whether the node that has a pool is live, silent or lost. Each orchestrator
//! supplies the facts.

use std::time::Duration;

use uuid::Uuid;

use crate::AgentRegistry;

/// The orchestrator says whether a node is up. An agent that is down never makes its node lost,
/// but one that reports other pools shows that the pool is no longer there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Live,
    /// The node is silent, and will be lost after this much more time.
    Silent(Duration),
    /// The node has been silent for long enough, but so have most nodes, so the fault may lie
    /// elsewhere.
    Undecided,
    Lost,
}

/// Returns whether a node has the pool. While its agent is unreachable or misconfigured, the answer
/// falls back on `had_it`.
pub fn has_pool(registry: &AgentRegistry, node: &str, pool: Uuid, had_it: bool) -> bool {
    registry
        .agent(node)
        .map_or(had_it, |agent| agent.has_pool(pool) || (had_it && agent.is_misconfigured()))
}

/// Returns whether so many nodes are silent that the control plane or the network is more likely at
/// fault.
pub fn is_outage(silent_nodes: usize, other_nodes: usize) -> bool {
    silent_nodes > other_nodes.max(1)
}

/// `silence` is `None` for a live node. `is_given_up` says that an operator has declared it lost.
/// `is_outage` is awaited only if the verdict depends on it.
pub async fn judge<E>(
    silence: Option<Duration>,
    is_given_up: bool,
    lost_after: Duration,
    is_outage: impl Future<Output = Result<bool, E>>,
) -> Result<Liveness, E> {
    Ok(match silence {
        None => Liveness::Live,
        Some(_) if is_given_up => Liveness::Lost,
        Some(silence) if silence < lost_after => {
            Liveness::Silent(lost_after.saturating_sub(silence))
        }
        Some(_) if is_outage.await? => Liveness::Undecided,
        Some(_) => Liveness::Lost,
    })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_an_operator_gives_a_node_up_during_an_outage() {
        let judge = |silence: Option<u64>, is_given_up, is_outage| {
            let (silence, lost_after) =
                (silence.map(Duration::from_secs), Duration::from_secs(300));
            judge(silence, is_given_up, lost_after, async { Ok::<_, ()>(is_outage) }).now_or_never()
        };
        for (silence, is_given_up, is_outage, expected) in [
            (None, true, false, Liveness::Live),
            (Some(299), false, true, Liveness::Silent(Duration::from_secs(1))),
            (Some(300), false, false, Liveness::Lost),
            (Some(9000), false, true, Liveness::Undecided),
            (Some(0), true, true, Liveness::Lost),
        ] {
            assert_eq!(judge(silence, is_given_up, is_outage), Some(Ok(expected)));
        }
    }
}
