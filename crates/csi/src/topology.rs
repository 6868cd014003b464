//! This module builds CSI topologies. A volume's topology is its pool's UUID, because a node's name
//! does not identify any data.

use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::Plugin;
use crate::v1::Topology;

pub const NODE_KEY: &str = "holdfast.csi/node";
const POOL_PREFIX: &str = "holdfast.csi/pool-";
const MAX_VALUE_BYTES: usize = 63;

pub fn pool_key(pool: Uuid) -> String {
    format!("{POOL_PREFIX}{pool}")
}

pub fn pool_of_key(key: &str) -> Option<Uuid> {
    key.strip_prefix(POOL_PREFIX)?.parse().ok()
}

pub fn of_pool(pool: Uuid) -> Topology {
    Topology { segments: [(pool_key(pool), "true".to_owned())].into() }
}

pub fn of_node(node_id: &str, pools: impl IntoIterator<Item = Uuid>) -> Topology {
    let pools = pools.into_iter().flat_map(|pool| of_pool(pool).segments);
    Topology { segments: pools.chain([(NODE_KEY.to_owned(), node_value(node_id))]).collect() }
}

impl Topology {
    pub fn is_within(&self, topologies: &[Self]) -> bool {
        // The specification makes keys case-insensitive.
        let has = |(key, value): (&String, &String)| {
            self.segments.get(&key.to_lowercase()) == Some(value)
        };
        topologies.iter().any(|topology| topology.segments.iter().all(has))
    }
}

/// Returns the node's id if that is a valid topology value, and otherwise a stable substitute.
pub fn node_value(node_id: &str) -> String {
    let is_alphanumeric = |letter: char| letter.is_ascii_alphanumeric();
    if node_id.len() <= MAX_VALUE_BYTES
        && node_id.starts_with(is_alphanumeric)
        && node_id.ends_with(is_alphanumeric)
        && node_id.chars().all(|letter| is_alphanumeric(letter) || "-_.".contains(letter))
    {
        return node_id.to_owned();
    }
    let digest: String =
        Sha256::digest(node_id).iter().take(8).map(|b| format!("{b:02x}")).collect();
    node_id
        .chars()
        .filter(|letter| is_alphanumeric(*letter))
        .take(47)
        .chain(digest.chars())
        .collect()
}

impl Plugin {
    pub(crate) fn topology(&self) -> Topology {
        of_node(&self.node_id, self.engine.pool_uuids())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_node_id_gives_a_valid_value_of_its_own() {
        assert_eq!(node_value("ip-10-0-0-1.internal"), "ip-10-0-0-1.internal");
        let long = "n".repeat(100);
        let values =
            [format!("{long}1"), format!("{long}2"), "a b".into()].map(|id| node_value(&id));
        assert_ne!(values[0], values[1]);
        assert!(values.iter().all(|value| node_value(value) == *value));
    }
}
