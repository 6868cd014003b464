//! This module tells from a mount's path which workload it is for.

use std::path::Path;

use uuid::Uuid;

/// Returns the Pod or the allocation that a mount is for, as the orchestrator has put it in the path.
pub fn user_of(path: &Path) -> Option<String> {
    let parts: Vec<_> = path.to_str()?.split('/').collect();
    let after_marker = parts.windows(2).rev().find_map(|pair| match pair {
        ["pods" | "per-alloc", id] => Some(id),
        _ => None,
    });
    // Kubelet publishes a raw volume at a file that is named after the Pod.
    let id = after_marker.or(parts.last().filter(|_| parts.contains(&"volumeDevices")))?;
    Uuid::try_parse(id).ok().map(|id| id.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_of_a_mount_is_its_pod_or_its_allocation() {
        let (user, other) = (Uuid::new_v4().to_string(), Uuid::new_v4());
        for (path, is_used) in [
            (format!("/mnt/{other}/pods/{user}/volumes/kubernetes.io~csi/pvc-{other}/mount"), true),
            (
                format!("/k/plugins/kubernetes.io/csi/volumeDevices/publish/pvc-{other}/{user}"),
                true,
            ),
            (format!("/n/client/csi/node/holdfast/per-alloc/{user}/{other}/rw-file-system"), true),
            (
                format!("/k/plugins/kubernetes.io/csi/volumeDevices/staging/pvc-{other}/device"),
                false,
            ),
            (format!("/mnt/{other}"), false),
        ] {
            assert_eq!(user_of(path.as_ref()), is_used.then(|| user.clone()), "{path}");
        }
    }
}
