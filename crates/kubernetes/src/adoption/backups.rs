//! This module lists backups, and makes claims that are restored from them. It needs nothing of the
//! cluster that made the backups.

use std::collections::BTreeMap;

use holdfast_control::report::BackupRow;
use holdfast_csi::DRIVER_NAME;
use holdfast_model::parameters::{Key, Parameters};
use holdfast_model::text::excerpt;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::Api;
use serde_json::{Value, json};

use super::agents::agents;
use crate::api::{self, Object};
use crate::error::{Error, Result};
use crate::facts::Class;
use crate::names::{ACCEPTED, is_name};
use crate::overview::Overview;
use crate::sources::{BACKUP_KIND, SourceRef};

/// A broken repository fails on every node, so only this many are asked.
const MAX_NODES_ASKED: usize = 3;

/// Returns the parameters that apply, but for the filesystem, which a restore takes from the backup.
fn in_force(given: &BTreeMap<String, String>) -> Option<BTreeMap<String, String>> {
    let parameters = Parameters::parse(given).ok()?;
    let mut all = parameters.in_force();
    all.insert(Key::Pool.to_string(), parameters.pool_name());
    all.remove(&Key::FsType.to_string());
    Some(all)
}

/// A class that binds at once could put the claims of one Pod on different nodes.
fn suits(class: &Class, backup: &BackupRow) -> bool {
    let filesystem = Parameters::parse(&class.parameters).ok().and_then(|it| it.text(Key::FsType));
    class.waits_for_a_pod
        && in_force(&class.parameters).is_some_and(|own| Some(own) == in_force(&backup.parameters))
        && filesystem.is_none_or(|name| name == backup.kind || backup.kind == "block")
}

/// Returns false if the object exists already.
async fn create<K: Object + serde::Serialize>(api: &Api<K>, object: Value) -> Result<bool> {
    match api
        .create(&Default::default(), &serde_json::from_value(object)?)
        .await
        .map_err(Error::from)
    {
        Err(error) if error.has_status(409) => Ok(false),
        created => created.map(|_| true),
    }
}

impl Overview {
    /// Lists the volumes in the backups of one repository or all, and of one namespace or all.
    pub async fn backups(
        &self,
        namespace: Option<&str>,
        repository: Option<&str>,
    ) -> Result<Vec<BackupRow>> {
        let mut words = vec!["backup", "list"];
        words.extend(repository.into_iter().flat_map(|name| ["--repository", name]));
        let mut agents = agents(self, |_| true).await?;
        agents.sort_by_key(|agent| !agent.is_running);
        let mut listed = Err(Error::NotInstalled("an agent".to_owned()));
        for agent in agents.iter().take(MAX_NODES_ASKED) {
            listed = agent.run::<Vec<BackupRow>>(self, &words).await;
            if listed.is_ok() {
                break;
            }
        }
        let is_wanted =
            |row: &BackupRow| namespace.is_none() || row.namespace.as_deref() == namespace;
        Ok(listed?.into_iter().filter(is_wanted).collect())
    }

    /// Makes a claim for each volume of the backup, which is one of these rows. Returns each claim as
    /// `NAMESPACE/NAME`.
    pub async fn restore(
        &self,
        mut rows: Vec<BackupRow>,
        backup: &str,
        claim: Option<&str>,
        class: Option<&str>,
    ) -> Result<Vec<String>> {
        let refuse = |why: &str| Error::NotRestored(format!("{:?} {why}", excerpt(backup)));
        rows.retain(|row| {
            row.name == backup || row.id == backup || row.group_id.as_deref() == Some(backup)
        });
        let whole = |row: &BackupRow| row.group_id.clone().unwrap_or_else(|| row.id.clone());
        let first = rows
            .first()
            .ok_or_else(|| refuse("is no backup that `kubectl holdfast backups` shows"))?;
        if rows.iter().any(|row| whole(row) != whole(first)) {
            return Err(refuse("is the name of several backups; give an id"));
        }
        if claim.is_some() && rows.len() > 1 {
            return Err(refuse("has several volumes; with --claim, give the id of one"));
        }
        let mut missing = Vec::new();
        let mut keys = Vec::new();
        // Every name is checked first, so that a database does not get some claims from the backup
        // and keep others that it had.
        for row in &rows {
            let Some((namespace, name)) =
                row.namespace.as_deref().zip(claim.or(row.claim.as_deref()))
            else {
                return Err(refuse(
                    "was made outside Kubernetes; import it with a VolumeSnapshotContent",
                ));
            };
            if !is_name(namespace) || !is_name(name) {
                return Err(refuse("cannot have a claim of that name; give another with --claim"));
            }
            let claims = Api::<PersistentVolumeClaim>::namespaced(self.0.clone(), namespace);
            let spec = claims.get_opt(name).await?.map(|it| it.spec.unwrap_or_default());
            match spec.map(|spec| (SourceRef::of(&spec), spec.storage_class_name)) {
                None => missing.push((row, namespace, name, claims)),
                // An earlier run has made this claim, and a claim's class cannot change.
                Some((Ok(Some(SourceRef::Backup(id))), its_class)) if id.to_string() == row.id => {
                    if class.is_some() && class != its_class.as_deref() {
                        return Err(refuse(&format!(
                            "has the claim {namespace}/{name} already, with the class {:?}; delete \
                             that claim if it is still Pending, or give another name with --claim",
                            its_class.unwrap_or_default()
                        )));
                    }
                }
                Some(_) => {
                    return Err(refuse(&format!(
                        "is not restored, since the claim {namespace}/{name} exists; give another name with --claim"
                    )));
                }
            }
            keys.push(format!("{namespace}/{name}"));
        }
        for (row, namespace, name, claims) in missing {
            if api::find::<Namespace>(&self.0, namespace).await?.is_none() {
                create(&api::all::<Namespace>(&self.0), json!({"metadata": {"name": namespace}}))
                    .await?;
            }
            let class = match class {
                Some(class) => class.to_owned(),
                None => self.class_for(row).await?,
            };
            let spec = json!({
                "storageClassName": class,
                "accessModes": ["ReadWriteOnce"],
                "volumeMode": if row.kind == "block" { "Block" } else { "Filesystem" },
                "resources": {"requests": {"storage": row.size_bytes.to_string()}},
                "dataSourceRef": {"apiGroup": DRIVER_NAME, "kind": BACKUP_KIND, "name": row.id},
            });
            let metadata = json!({"name": name, "annotations": {ACCEPTED: "true"}});
            if !create(&claims, json!({"metadata": metadata, "spec": spec})).await? {
                return Err(refuse(&format!(
                    "is not restored whole, since somebody has just made the claim {name}"
                )));
            }
        }
        Ok(keys)
    }

    /// Returns a StorageClass that has the volume's parameters, and makes one if there is none.
    async fn class_for(&self, backup: &BackupRow) -> Result<String> {
        // The repository may have another name than it had in the cluster that made the backup.
        let mut backup = backup.clone();
        let names = [Key::BackupRepository, Key::BackupEvery].map(|key| key.to_string());
        if names.iter().any(|name| backup.parameters.contains_key(name)) {
            backup.parameters.insert(Key::BackupRepository.to_string(), backup.repository.clone());
        }
        let suitable = |class| Class::of(class).filter(|class| suits(class, &backup));
        if let Some(class) = api::list_all(&self.0, suitable).await?.pop() {
            return Ok(class.name);
        }
        if super::objects::is_encrypted(&backup.parameters) {
            return Err(Error::NotRestored(
                "the volume is encrypted, and only a StorageClass can name its Secret; create one \
                 with `encryption: luks`, and give it with --class"
                    .to_owned(),
            ));
        }
        let name = super::agents::derived_name(&backup.id);
        let class = json!({
            "metadata": {"name": name},
            "provisioner": DRIVER_NAME,
            "parameters": backup.parameters,
            "volumeBindingMode": "WaitForFirstConsumer",
            "allowVolumeExpansion": true,
        });
        create(&api::all::<StorageClass>(&self.0), class).await.map(|_| name)
    }
}
