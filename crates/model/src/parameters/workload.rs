//! These keys of the orchestrator name a volume's workload. Its other keys may name secrets, and
//! are not kept.

/// Each of the orchestrator's keys has this prefix in a request, but not in a record.
pub const PREFIX: &str = "csi.storage.k8s.io/";

pub const CLAIM: &str = "pvc/name";
pub const NAMESPACE: &str = "pvc/namespace";
pub const VOLUME: &str = "pv/name";
/// Only a volume that ends with its Pod has this key.
pub const POD: &str = "pod/name";

pub(super) const KEYS: [&str; 4] = [CLAIM, NAMESPACE, VOLUME, POD];

pub fn parameter((key, name): (&str, String)) -> (String, String) {
    (format!("{PREFIX}{key}"), name)
}
