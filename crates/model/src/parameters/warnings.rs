//! This module warns of parameters that are accepted, but are probably mistakes.

use super::keys::Value;
use super::{Key, workload};
use crate::text::{self, size};

/// Kubernetes itself defines these keys under the orchestrator's prefix.
const KNOWN: [&str; 10] = [
    "fstype",
    "ephemeral",
    "pod.name",
    "pod.namespace",
    "pod.uid",
    "serviceaccount.name",
    "serviceaccount.tokens",
    "volumesnapshot/name",
    "volumesnapshot/namespace",
    "volumesnapshotcontent/name",
];

/// Returns a sentence for each likely mistake. The values of the orchestrator's keys may name
/// secrets, and are never repeated.
pub fn warnings(
    pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Vec<String> {
    pairs.into_iter().filter_map(|(name, text)| warning(name.as_ref(), text.as_ref())).collect()
}

fn warning(name: &str, text: &str) -> Option<String> {
    let lower = name.trim().to_ascii_lowercase();
    let Some(suffix) = lower.strip_prefix(workload::PREFIX) else {
        let key = Key::parse(name).ok()?;
        return match (key, key.parse_value(text)) {
            (Key::ReadBandwidth | Key::WriteBandwidth, Ok(Value::Bytes(bytes))) => {
                size::lacks_unit(&key.to_string(), bytes)
            }
            _ => None,
        };
    };
    let names_secret = suffix.ends_with("-secret-name") || suffix.ends_with("-secret-namespace");
    if names_secret || KNOWN.contains(&suffix) || workload::KEYS.contains(&suffix) {
        return None;
    }
    let fix = match text::nearest(suffix, KNOWN) {
        Some(likely) => format!("did you mean \"{}{likely}\"?", workload::PREFIX),
        None => "remove it".to_owned(),
    };
    Some(format!("the parameter {:?} is unknown, and has no effect; {fix}", text::excerpt(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_named_and_what_kubernetes_defines_is_not() {
        let given = [
            ("csi.storage.k8s.io/fs-type", "xfs"),
            ("csi.storage.k8s.io/fstype", "xfs"),
            ("csi.storage.k8s.io/pvc/name", "data"),
            ("csi.storage.k8s.io/node-stage-secret-name", "hush"),
            ("writeBandwidth", "100"),
            ("readBandwidth", "100M"),
        ];
        let [key, bandwidth] = &warnings(given)[..] else { panic!("{:?}", warnings(given)) };
        assert!(key.ends_with("did you mean \"csi.storage.k8s.io/fstype\"?"), "{key}");
        assert!(bandwidth.starts_with("writeBandwidth is 100 bytes"), "{bandwidth}");
    }
}
