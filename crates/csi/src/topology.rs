//! Where volumes are. A volume is where its pool is: a node's name identifies no data.

use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::Plugin;
use crate::v1::Topology;

const NODE_KEY: &str = "holdfast.csi/node";
const MOST_VALUE_BYTES: usize = 63;

pub(crate) fn of_pool(pool: Uuid) -> Topology {
    Topology { segments: [(format!("holdfast.csi/pool-{pool}"), "true".to_owned())].into() }
}

/// The node's id if that is a valid topology value, or else a stable stand-in.
fn node_value(node_id: &str) -> String {
    let plain = |letter: char| letter.is_ascii_alphanumeric();
    if node_id.len() <= MOST_VALUE_BYTES
        && node_id.starts_with(plain)
        && node_id.ends_with(plain)
        && node_id.chars().all(|letter| plain(letter) || "-_.".contains(letter))
    {
        return node_id.to_owned();
    }
    let digest: String =
        Sha256::digest(node_id).iter().take(8).map(|b| format!("{b:02x}")).collect();
    node_id.chars().filter(|letter| plain(*letter)).take(47).chain(digest.chars()).collect()
}

impl Plugin {
    pub(crate) fn topology(&self) -> Topology {
        let pools = self.engine.pool_uuids().into_iter().flat_map(|pool| of_pool(pool).segments);
        let node = (NODE_KEY.to_owned(), node_value(&self.node_id));
        Topology { segments: pools.chain([node]).collect() }
    }

    /// Whether this node is within any of these places.
    pub(crate) fn is_within(&self, places: &[Topology]) -> bool {
        let here = self.topology().segments;
        // Keys ignore letter case, by the specification.
        let has = |(key, value): (&String, &String)| here.get(&key.to_lowercase()) == Some(value);
        places.iter().any(|place| place.segments.iter().all(has))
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
