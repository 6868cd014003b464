//! This module builds the PV of a provisioned volume. Its fields are a stored format.

use holdfast_csi::DRIVER_NAME;
use holdfast_csi::owner::LEDGER_KEY;
use holdfast_csi::v1::{Topology, Volume};
use holdfast_model::Access;
use holdfast_model::text::size;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::Resource;
use serde_json::json;

use super::ProvisionRequest;
use crate::facts::named;
use crate::names::{FINALIZER, PROVISIONED_BY};
use crate::owner_record::PARAMETERS;

impl ProvisionRequest {
    pub fn persistent_volume(
        &self,
        name: &str,
        volume: &Volume,
    ) -> serde_json::Result<PersistentVolume> {
        let Self { claim, class, .. } = self;
        let spec = claim.spec.clone().unwrap_or_default();
        let term = |place: &Topology| {
            let rule = |(key, value)| json!({"key": key, "operator": "In", "values": [value]});
            json!({"matchExpressions": place.segments.iter().map(rule).collect::<Vec<_>>()})
        };
        let terms: Vec<_> = volume.accessible_topology.iter().map(term).collect();
        let mut attributes = volume.volume_context.clone();
        attributes.insert(PARAMETERS.to_owned(), serde_json::to_string(&self.parameters)?);
        attributes.extend(self.is_movable.then(|| (LEDGER_KEY.to_owned(), name.to_owned())));
        serde_json::from_value(json!({
            "metadata": {
                "name": name,
                "annotations": {
                    PROVISIONED_BY: DRIVER_NAME,
                    "volume.kubernetes.io/provisioner-deletion-secret-name": "",
                    "volume.kubernetes.io/provisioner-deletion-secret-namespace": "",
                },
                "finalizers": (class.reclaim_policy == "Delete").then_some([FINALIZER]),
            },
            "spec": {
                "claimRef": claim.object_ref(&()),
                "capacity": {"storage": size::exact(volume.capacity_bytes.try_into().unwrap_or(self.bytes))},
                "accessModes": spec.access_modes,
                "volumeMode": spec.volume_mode,
                "volumeAttributesClassName": named(&spec.volume_attributes_class_name),
                "storageClassName": class.name,
                "persistentVolumeReclaimPolicy": class.reclaim_policy,
                "mountOptions": class.mount_options,
                "csi": {
                    "driver": DRIVER_NAME,
                    "volumeHandle": volume.volume_id,
                    // A volume that has a source has the source's filesystem.
                    "fsType": (self.access != Access::Block && volume.content_source.is_none()).then(|| self.access.name()),
                    "volumeAttributes": attributes,
                    "nodeStageSecretRef": self.secret,
                    // A publish stages the volume again if kubelet has not, as after a reboot.
                    "nodePublishSecretRef": self.secret,
                },
                "nodeAffinity": (!self.is_movable).then(|| json!({"required": {"nodeSelectorTerms": terms}})),
            },
        }))
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;

    use super::*;
    use crate::provision_request::tests::request;

    #[test]
    fn a_pv_is_written_as_in_the_golden_sample() {
        let golden = include_str!("../../golden/persistent-volume-1.json");
        let golden: PersistentVolume = serde_json::from_str(golden).unwrap();
        let source = golden.spec.clone().unwrap().csi.unwrap();
        let pool = holdfast_model::VolumeId::parse(&source.volume_handle).unwrap().first_pool();
        let volume = Volume {
            capacity_bytes: 1 << 30,
            volume_id: source.volume_handle,
            volume_context: source
                .volume_attributes
                .unwrap()
                .into_iter()
                .filter(|(key, _)| key != PARAMETERS)
                .collect(),
            accessible_topology: vec![Topology {
                segments: [(holdfast_csi::topology::pool_key(pool), "true".into())].into(),
            }],
            content_source: None,
        };
        assert_eq!(
            request(json!({})).unwrap().persistent_volume(&golden.name_any(), &volume).unwrap(),
            golden
        );
        assert!(crate::facts::Volume::of(&golden).unwrap().is_ours_to_delete);
    }
}
