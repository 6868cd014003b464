//! This module turns a claim and its class into the request for a volume.

mod persistent_volume;
pub mod secrets;

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_csi::v1::volume_capability::access_mode::Mode;
use holdfast_csi::v1::volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume};
use holdfast_csi::v1::{CapacityRange, CreateVolumeRequest, VolumeCapability};
use holdfast_model::Access;
use holdfast_model::parameters::{self, workload};
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimSpec, SecretReference,
};
use kube::ResourceExt;

use crate::facts::{Attributes, Class, named};
use crate::names::SELECTED_NODE;
use crate::quantity;
use crate::sources::SourceRef;

/// Returns the name of the claim's volume, which is also that of its PV.
pub fn volume_name(claim: &PersistentVolumeClaim) -> String {
    format!("pvc-{}", claim.uid().unwrap_or_default())
}

/// Returns the parameters that tell a node which workload a volume belongs to.
pub fn workload_of(
    claim: &PersistentVolumeClaim,
    volume: String,
) -> impl Iterator<Item = (String, String)> {
    let pod = claim.owner_references().iter().find(|owner| owner.kind == "Pod");
    let names = [
        (workload::CLAIM, claim.name_any()),
        (workload::NAMESPACE, claim.namespace().unwrap_or_default()),
        (workload::VOLUME, volume),
    ];
    let pod = pod.map(|pod| (workload::POD, pod.name.clone()));
    names.into_iter().chain(pod).map(workload::parameter)
}

/// This is the reason that no node could make a claim's volume.
#[derive(Debug, PartialEq)]
pub enum Rejection {
    /// A populator makes the volume, through a claim of its own.
    Populated(String),
    Invalid(String),
}

impl Rejection {
    pub fn into_message(self) -> String {
        let (Self::Populated(message) | Self::Invalid(message)) = self;
        message
    }
}

pub struct ProvisionRequest {
    pub claim: PersistentVolumeClaim,
    pub class: Arc<Class>,
    pub bytes: u64,
    /// These are the class's parameters, overlaid with those of the VolumeAttributesClass.
    pub parameters: BTreeMap<String, String>,
    pub csi: CreateVolumeRequest,
    access: Access,
    is_movable: bool,
    /// This is set if the volume is encrypted.
    secret: Option<SecretReference>,
}

impl ProvisionRequest {
    pub fn new(
        claim: &PersistentVolumeClaim,
        class: Arc<Class>,
        attributes: impl Fn(&str) -> Option<Arc<Attributes>>,
    ) -> Result<Self, Rejection> {
        let spec = claim.spec.clone().unwrap_or_default();
        refuse_unsupported(&spec)?;
        let changes = match named(&spec.volume_attributes_class_name) {
            Some(name) => attributes(name)
                .map_or_else(|| Err(Attributes::missing(name)), |found| found.0.clone()),
            None => Ok(BTreeMap::new()),
        };
        let bytes =
            quantity::requested(claim).map_err(|bad| Rejection::Invalid(bad.to_string()))?;
        let names = workload_of(claim, volume_name(claim));
        let required_bytes = bytes.try_into().unwrap_or(i64::MAX);
        let modes = spec.access_modes.iter().flatten();
        let request = CreateVolumeRequest {
            name: volume_name(claim),
            capacity_range: Some(CapacityRange { required_bytes, limit_bytes: 0 }),
            volume_capabilities: modes.map(|mode| capability(mode, &spec, &class)).collect(),
            parameters: class.parameters.clone().into_iter().chain(names).collect(),
            mutable_parameters: changes.map_err(Rejection::Invalid)?.into_iter().collect(),
            ..CreateVolumeRequest::default()
        };
        let read = holdfast_csi::create_request(&request)
            .map_err(|status| Rejection::Invalid(status.message().to_owned()))?;
        let secret = read
            .parameters
            .is_encrypted()
            .then(|| secrets::passphrase_secret(&class.parameters, claim, &volume_name(claim)));
        Ok(Self {
            secret: secret.transpose().map_err(Rejection::Invalid)?,
            claim: claim.clone(),
            class,
            bytes,
            parameters: read.parameters.to_text(),
            csi: request,
            access: read.access.resolve(&read.parameters),
            is_movable: read.parameters.is_availability(),
        })
    }

    /// Returns warnings about parameters that are accepted, but are probably mistakes.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings =
            parameters::warnings(self.csi.parameters.iter().chain(&self.csi.mutable_parameters));
        if self.secret.is_none() && secrets::names_a_secret(&self.class.parameters) {
            let warning = "the StorageClass names a Secret, but the volume is not encrypted; \
                           that takes a class with `encryption: luks`";
            warnings.push(warning.to_owned());
        }
        warnings
    }

    pub fn selected_node(&self) -> Option<&str> {
        let node = self.claim.annotations().get(SELECTED_NODE);
        node.map(String::as_str).filter(|node| !node.is_empty())
    }
}

fn refuse_unsupported(spec: &PersistentVolumeClaimSpec) -> Result<(), Rejection> {
    let invalid = |why: &str| Err(Rejection::Invalid(why.to_owned()));
    if let Some(SourceRef::Other(kind)) = SourceRef::of(spec).map_err(Rejection::Invalid)? {
        let message = format!("waiting for the populator of {kind} to fill a volume");
        return Err(Rejection::Populated(message));
    }
    if spec.selector.is_some() {
        return invalid(
            "a claim with a selector binds only to a PV that exists; remove the selector",
        );
    }
    let modes = spec.access_modes.as_deref().unwrap_or_default();
    let has_source = spec.data_source.is_some() || spec.data_source_ref.is_some();
    match modes.iter().find(|mode| mode.ends_with("Many")) {
        // All readers run on the volume's node. Kubelet would go by the first of several modes.
        Some(_) if modes == ["ReadOnlyMany"] && has_source => Ok(()),
        Some(mode) if mode == "ReadOnlyMany" => invalid(
            "ReadOnlyMany must be a claim's only mode, and needs a snapshot or a claim as its \
             dataSource; give one, or use ReadWriteOnce",
        ),
        Some(mode) => invalid(&format!(
            "{mode} is not possible, since a volume is on one node's disks; use ReadWriteOnce"
        )),
        None => Ok(()),
    }
}

fn capability(mode: &str, spec: &PersistentVolumeClaimSpec, class: &Class) -> VolumeCapability {
    let mode = match mode {
        "ReadWriteOncePod" => Mode::SingleNodeSingleWriter,
        _ => Mode::SingleNodeMultiWriter,
    };
    let access_type = match spec.volume_mode.as_deref() {
        Some("Block") => AccessType::Block(BlockVolume {}),
        _ => AccessType::Mount(MountVolume {
            mount_flags: class.mount_options.clone(),
            ..MountVolume::default()
        }),
    };
    let access_mode = Some(AccessMode { mode: mode.into() });
    VolumeCapability { access_type: Some(access_type), access_mode }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub fn request(extra: Value) -> Result<ProvisionRequest, Rejection> {
        let mut spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        spec.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        let metadata = json!({"name": "data", "namespace": "shop", "uid": "0a6b1c52-3c1e-4d0e-9d55-0e6a7c1f2b3d"});
        let claim = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let class = Class {
            name: "holdfast".into(),
            parameters: [("csi.storage.k8s.io/fstype".into(), "xfs".into())].into(),
            reclaim_policy: "Delete".into(),
            mount_options: vec!["noatime".into()],
            ..Class::default()
        };
        ProvisionRequest::new(&claim, class.into(), |_| None)
    }

    #[test]
    fn never_fail_silently_a_claim_that_cannot_be_honoured_gets_no_empty_volume() {
        for (extra, hint) in [
            (json!({"dataSource": {"kind": "VolumeSnapshot", "name": "s"}}), "correct dataSource"),
            (
                json!({"dataSourceRef": {"kind": "PersistentVolumeClaim", "name": "c", "namespace": "n"}}),
                "remove dataSourceRef.namespace",
            ),
            (json!({"dataSourceRef": {"kind": "Backup", "name": "b"}}), "populator of Backup"),
            (json!({"selector": {}}), "remove the selector"),
            (json!({"accessModes": ["ReadWriteMany"]}), "use ReadWriteOnce"),
            (json!({"accessModes": ["ReadOnlyMany"]}), "needs a snapshot or a claim"),
            (json!({"volumeAttributesClassName": "gold"}), "gold does not exist"),
            (json!({"resources": {"requests": {"storage": "500m"}}}), "500M"),
        ] {
            let refusal = format!("{:?}", request(extra).err());
            assert!(refusal.contains(hint), "{refusal}");
        }
    }
}
