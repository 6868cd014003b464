//! The orchestrator's keys that name a volume's workload. Its others may name secrets, and are not kept.

/// Before each of the orchestrator's keys in a request, though not in a record.
pub const PREFIX: &str = "csi.storage.k8s.io/";

pub const CLAIM: &str = "pvc/name";
pub const NAMESPACE: &str = "pvc/namespace";
pub const VOLUME: &str = "pv/name";
/// Only of a volume that ends with its Pod.
pub const POD: &str = "pod/name";

pub(super) const KEYS: [&str; 4] = [CLAIM, NAMESPACE, VOLUME, POD];

pub fn parameter((key, name): (&str, String)) -> (String, String) {
    (format!("{PREFIX}{key}"), name)
}
