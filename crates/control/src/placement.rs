//! This module decides whether volumes fit on a node, by its last measurement. The node itself
//! makes the final decision.

use std::collections::BTreeMap;

use holdfast_model::state_name::QUARANTINED;
use holdfast_model::text::size::rough;
use holdfast_peer::proto::Room;

use crate::AgentClient;

const WHOLE_POOL: u128 = 1 << 60;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error("{0}")]
    Obstacle(String),
    #[error("it has room for {}, not {}", rough(*.largest_bytes), rough(*.wanted_bytes))]
    TooLarge { wanted_bytes: u64, largest_bytes: u64 },
    #[error(
        "it has room for each of the claims, but not for their {} together",
        rough(*.wanted_bytes)
    )]
    OnlyApart { wanted_bytes: u64 },
}

/// Checks that the volumes fit together. Each is given as its size and the node's capacity for its
/// parameters.
pub fn check(volumes: &[(u64, &Room)]) -> Result<(), Misfit> {
    // Thin and thick volumes cost a pool different amounts, so shares are added and not bytes.
    let mut pools: BTreeMap<&str, (u128, u64)> = BTreeMap::new();
    for &(wanted_bytes, capacity) in volumes {
        if !capacity.obstacle.is_empty() {
            return Err(Misfit::Obstacle(capacity.obstacle.clone()));
        }
        if wanted_bytes > capacity.largest_bytes {
            return Err(Misfit::TooLarge { wanted_bytes, largest_bytes: capacity.largest_bytes });
        }
        let share = u128::from(wanted_bytes)
            .saturating_mul(WHOLE_POOL)
            .checked_div(capacity.available_bytes.into());
        let (shares, bytes) = pools.entry(&capacity.pool_uuid).or_default();
        *shares = shares.saturating_add(share.unwrap_or(0));
        *bytes = bytes.saturating_add(wanted_bytes);
    }
    match pools.into_values().find(|(shares, _)| *shares > WHOLE_POOL) {
        Some((_, wanted_bytes)) => Err(Misfit::OnlyApart { wanted_bytes }),
        None => Ok(()),
    }
}

/// Returns a sentence to add to a lack of room, if the pool would have enough without what it keeps
/// in quarantine.
pub async fn blame_quarantine(
    agent: &AgentClient,
    pool: &str,
    wanted_bytes: u64,
) -> Option<String> {
    let available_bytes = agent.state.pools.iter().find(|one| one.name == pool)?.available_bytes;
    let copies = agent.inventory(false).await.ok()?.into_iter();
    let kept = copies.filter(|copy| copy.state == QUARANTINED && copy.pool == pool);
    let kept_bytes = kept.map(|copy| copy.taken_bytes).fold(0, u64::saturating_add);
    let lacking_bytes = wanted_bytes.saturating_sub(available_bytes);
    (1..=kept_bytes).contains(&lacking_bytes).then(|| {
        format!(
            ", but only because {} are in quarantine there; `kubectl holdfast purge` or `holdfast volume delete --purge` frees that",
            rough(kept_bytes)
        )
    })
}

/// Joins the reasons of the first few nodes into one sentence.
pub fn summarize(reasons: &[(String, String)]) -> String {
    const MAX_NAMED: usize = 4;
    if reasons.is_empty() {
        return "no node that it may use runs Holdfast's agent".to_owned();
    }
    let named = reasons.iter().take(MAX_NAMED).map(|(node, why)| format!("{node}: {why}"));
    let others = reasons.len().checked_sub(MAX_NAMED).filter(|others| *others > 0);
    named.chain(others.map(|others| format!("and {others} more"))).collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capacity(pool: &str, bytes: u64) -> Room {
        Room {
            pool_uuid: pool.into(),
            available_bytes: bytes,
            largest_bytes: bytes,
            ..Room::default()
        }
    }

    #[test]
    fn volumes_of_one_pool_share_its_room() {
        let (thick, thin, other) = (capacity("a", 10), capacity("a", 20), capacity("b", 10));
        assert_eq!(check(&[(5, &thick), (5, &thick)]), Ok(()));
        assert_eq!(check(&[(6, &thick), (5, &thick)]), Err(Misfit::OnlyApart { wanted_bytes: 11 }));
        assert_eq!(check(&[(6, &thick), (6, &other)]), Ok(()));
        assert_eq!(check(&[(5, &thick), (10, &thin)]), Ok(()));
        assert!(check(&[(5, &thick), (11, &thin)]).is_err());
        assert!(matches!(check(&[(11, &thick)]), Err(Misfit::TooLarge { .. })));
    }
}
