//! This module builds and stores the claim and the PV of an adopted volume.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_csi::owner::{FIRST_POOL_KEY, MODE_KEY};
use holdfast_csi::{topology, v1};
use holdfast_model::parameters::Parameters;
use holdfast_model::text::size;
use k8s_openapi::api::core::v1::{
    Namespace, PersistentVolume, PersistentVolumeClaim, SecretReference,
};
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::ClaimName;
use super::agents::VolumeCopy;
use crate::api;
use crate::error::{Error, Result};
use crate::facts::{Class, named};
use crate::names::{ACCEPTED, is_name};
use crate::overview::Overview;
use crate::owner_record::OWNER;
use crate::provision_request::{ProvisionRequest, secrets};

/// These objects have passed the checks, and are ready to be stored.
pub(super) struct Objects {
    client: Client,
    pub volume_name: String,
    /// The claim has a UID if it already exists.
    claim: PersistentVolumeClaim,
    mount_options: Vec<String>,
    /// This is set if the volume is encrypted.
    secret: Option<SecretReference>,
}

impl Overview {
    pub(super) async fn prepare(
        &self,
        copy: &VolumeCopy,
        wanted: &ClaimName,
        volume_name: &str,
    ) -> Result<Objects> {
        let refuse = |why: String| Err(Error::NotAdopted(why));
        let (client, ClaimName { namespace, name }) = (self.0.clone(), wanted);
        if !is_name(namespace) || !is_name(name) {
            let given = wanted.to_string();
            return refuse(format!("{given:?} is no claim's name; give one with --claim"));
        }
        if api::find::<Namespace>(&client, namespace).await?.is_none() {
            return refuse(format!("the namespace {namespace} does not exist; create it"));
        }
        if api::find::<PersistentVolume>(&client, volume_name).await?.is_some() {
            return refuse(format!("the PV {volume_name} exists, with another volume"));
        }
        let classes = api::list_all(&client, Class::of).await?;
        let class = best_class(&classes, copy);
        let mode = if copy.kind == "block" { "Block" } else { "Filesystem" };
        let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
        let claim = match claims.get_opt(name).await? {
            Some(claim) => claim,
            None => serde_json::from_value(json!({
                "metadata": {"namespace": namespace, "name": name, "annotations": {ACCEPTED: "true"}},
                "spec": {
                    "storageClassName": class.map_or("", |class| &class.name),
                    "accessModes": ["ReadWriteOnce"],
                    "volumeMode": mode,
                    "volumeName": volume_name,
                    "resources": {"requests": {"storage": size::exact(copy.size_bytes)}},
                },
            }))?,
        };
        let spec = claim.spec.clone().unwrap_or_default();
        if named(&spec.volume_name).is_some_and(|other| other != volume_name)
            || claim.metadata.deletion_timestamp.is_some()
            || spec.volume_mode.as_deref() != Some(mode)
        {
            return refuse(format!(
                "the claim {wanted} is for another volume; give this one's id, and a new name with --claim"
            ));
        }
        let class =
            classes.iter().find(|class| Some(&class.name) == spec.storage_class_name.as_ref());
        let secret = match class {
            Some(class) if is_encrypted(&class.parameters) && !is_encrypted(&copy.parameters()) => {
                return refuse(format!(
                    "the claim {wanted} asks for encryption, and the volume is not encrypted; give \
                     its id, and a new name with --claim"
                ));
            }
            _ if !is_encrypted(&copy.parameters()) => None,
            Some(class) if is_encrypted(&class.parameters) => Some(
                secrets::passphrase_secret(&class.parameters, &claim, volume_name)
                    .map_err(Error::NotAdopted)?,
            ),
            _ => {
                return refuse(format!(
                    "the volume is encrypted, and only a StorageClass can name its Secret; create \
                     one for the pool {} with `encryption: luks`, and give it to the claim if that exists",
                    copy.pool
                ));
            }
        };
        let class = class.filter(|class| agrees(class, copy));
        let mount_options = class.map(|class| class.mount_options.clone()).unwrap_or_default();
        Ok(Objects { client, volume_name: volume_name.to_owned(), claim, mount_options, secret })
    }
}

pub(super) fn is_encrypted(parameters: &BTreeMap<String, String>) -> bool {
    Parameters::parse(parameters).is_ok_and(|read| read.is_encrypted())
}

/// Returns whether the volume has every parameter that the class gives.
fn agrees(class: &Class, copy: &VolumeCopy) -> bool {
    let both =
        Parameters::parse(&class.parameters).ok().zip(Parameters::parse(copy.parameters()).ok());
    both.is_some_and(|(given, own)| own.overlaid_with(&given).difference(&own).is_none())
}

/// Returns the class that fits the volume best. A record does not name its class, but a claim
/// cannot grow without one.
fn best_class<'a>(classes: &'a [Class], copy: &VolumeCopy) -> Option<&'a Class> {
    let kind = |parameters| {
        let read = Parameters::parse(parameters).ok()?;
        Some((read.pool_name(), read.is_availability(), read.is_encrypted()))
    };
    let alike =
        classes.iter().filter(|class| kind(class.parameters.clone()) == kind(copy.parameters()));
    alike.min_by_key(|class| (!agrees(class, copy), std::cmp::Reverse(class.parameters.len())))
}

impl Objects {
    /// The claim comes first, and names its PV, so that no new volume is made for it.
    pub async fn store(&self, copy: &VolumeCopy) -> Result<()> {
        let namespace = self.claim.namespace().unwrap_or_default();
        let claims = Api::namespaced(self.client.clone(), &namespace);
        let claim = match self.claim.uid() {
            None => claims.create(&PostParams::default(), &self.claim).await?,
            Some(_) => {
                let changes = json!({"spec": {"volumeName": self.volume_name}});
                api::patch(&claims, &self.claim, changes).await?
            }
        };
        let volume = self.persistent_volume(claim, copy)?;
        Ok(Api::all(self.client.clone()).create(&PostParams::default(), &volume).await.map(drop)?)
    }

    fn persistent_volume(
        &self,
        mut claim: PersistentVolumeClaim,
        copy: &VolumeCopy,
    ) -> Result<PersistentVolume> {
        let spec = claim.spec.get_or_insert_default();
        // These fields apply only to the creation of a volume.
        (spec.data_source, spec.data_source_ref) = (None, None);
        (spec.selector, spec.volume_attributes_class_name) = (None, None);
        let secret = self.secret.iter().flat_map(secrets::parameters_for);
        let class = Class {
            name: spec.storage_class_name.clone().unwrap_or_default(),
            parameters: copy.parameters().into_iter().chain(secret).collect(),
            // The original reclaim policy is not known.
            reclaim_policy: "Retain".to_owned(),
            mount_options: self.mount_options.clone(),
            ..Class::default()
        };

        let request = ProvisionRequest::new(&claim, Arc::new(class), |_| None)
            .map_err(|rejection| Error::NotAdopted(rejection.into_message()))?;
        let mode = if copy.is_availability() { "availability" } else { "durability" };
        let context = [(MODE_KEY, mode.into()), (FIRST_POOL_KEY, copy.id.first_pool().to_string())];
        let volume = v1::Volume {
            capacity_bytes: copy.size_bytes.try_into().unwrap_or(i64::MAX),
            volume_id: copy.id.to_string(),
            volume_context: context.map(|(key, value)| (key.to_owned(), value)).into(),
            accessible_topology: vec![topology::of_pool(copy.pool_uuid)],
            content_source: None,
        };
        let mut object = request.persistent_volume(&self.volume_name, &volume)?;
        if copy.is_availability() || copy.epoch > 1 {
            object.annotations_mut().insert(OWNER.into(), copy.ownership().to_string());
        }
        Ok(object)
    }
}
