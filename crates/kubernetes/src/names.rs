//! The chart or Kubernetes fixes these names.

/// The controller's Service and its Lease have this name.
pub const CONTROLLER: &str = "holdfast-controller";
pub const AGENT_ACCOUNT: &str = "holdfast-node";
pub const AGENT_PODS: &str = "app.kubernetes.io/name=holdfast,app.kubernetes.io/component=node";
/// The peer link's port has this name, on the Service and on the agents' Pods.
pub const PEER_PORT: &str = "peer";
pub const AUTHORITY_SECRET: &str = "holdfast-peer-authority";
pub const TRUST_CONFIG_MAP: &str = "holdfast-peer-trust";
pub const TOMBSTONES_CONFIG_MAP: &str = "holdfast-abandoned";
pub const WEBHOOKS: &str = "holdfast";
pub const TRUST_KEY: &str = "ca.crt";
pub const TOKEN_FILE: &str = "/var/run/secrets/holdfast/token";
/// This annotation of the CSIDriver names the namespace in which Holdfast is installed.
pub const NAMESPACE_ANNOTATION: &str = "holdfast.csi/namespace";

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
/// These finalizers keep a source while a claim is made from it.
pub const KEEPS_CLAIM: &str = "provisioner.storage.kubernetes.io/cloning-protection";
pub const KEEPS_SNAPSHOT: &str =
    "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
/// This annotation of a claim says that its owner knows that the volume lasts only as long as one
/// disk.
pub const ACCEPTED: &str = "holdfast.csi/accept-local-storage";

/// This label marks a Node that runs no agent, so that no volume can go there.
pub const NO_AGENT: &str = "holdfast.csi/no-agent";
/// This annotation of a Node lists, with commas, those of [`KEEP_NODE`] that Holdfast has set.
pub const OWN_ANNOTATIONS: &str = "holdfast.csi/protected-by";
/// These annotations make Karpenter and cluster-autoscaler leave a node alone.
pub const KEEP_NODE: [&str; 2] =
    ["karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/scale-down-disabled"];

/// Cluster-autoscaler and Karpenter put these taints on a node before they evict its Pods.
pub const DRAIN_TAINTS: [&str; 2] = ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"];
/// This annotation of a PV has its reclaim policy while the PV is being replaced.
pub const RECLAIM_POLICY: &str = "holdfast.csi/reclaim-policy";

/// Returns whether an object could have this name, which is then safe as a part of a URL.
pub fn is_name(text: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|letter| is_plain(letter) || "-.".contains(letter))
}
