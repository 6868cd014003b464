//! This module finds the Secret that has an encrypted volume's passphrase. The PV names it, and
//! kubelet reads it, so Holdfast needs no right to.

use std::collections::BTreeMap;

use holdfast_model::parameters::workload::PREFIX;
use holdfast_model::text::excerpt;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, SecretReference};
use kube::ResourceExt;

use crate::names::is_name;

/// The first of these that a class gives is used.
const OPERATIONS: [&str; 3] = ["node-stage", "node-publish", "provisioner"];
const MAX_NAME_BYTES: usize = 253;
const MAX_NAMESPACE_BYTES: usize = 63;

type Text = BTreeMap<String, String>;

fn keys(operation: &str) -> [String; 2] {
    ["name", "namespace"].map(|part| format!("{PREFIX}{operation}-secret-{part}"))
}

fn given<'a>(parameters: &'a Text, key: &str) -> Option<&'a str> {
    let found = parameters.iter().find(|(other, _)| other.trim().eq_ignore_ascii_case(key));
    found.map(|(_, template)| template.trim())
}

pub fn names_a_secret(parameters: &Text) -> bool {
    OPERATIONS.into_iter().flat_map(keys).any(|key| given(parameters, &key).is_some())
}

/// Returns the parameters that name this Secret, with no template.
pub fn parameters_for(secret: &SecretReference) -> impl Iterator<Item = (String, String)> {
    let values = [secret.name.clone(), secret.namespace.clone()].map(Option::unwrap_or_default);
    keys("node-stage").into_iter().zip(values)
}

/// Returns the Secret that a class's parameters name for this claim and this PV.
pub fn passphrase_secret(
    parameters: &Text,
    claim: &PersistentVolumeClaim,
    volume_name: &str,
) -> Result<SecretReference, String> {
    let is_given = |keys: &[String; 2]| keys.iter().any(|key| given(parameters, key).is_some());
    let [name_key, namespace_key] =
        OPERATIONS.into_iter().map(keys).find(is_given).unwrap_or_else(|| keys("node-stage"));
    // Whoever writes the claim may choose the Secret's name, but never its namespace.
    let mut values = BTreeMap::from([
        ("pv.name".to_owned(), volume_name.to_owned()),
        ("pvc.namespace".to_owned(), claim.namespace().unwrap_or_default()),
    ]);
    let resolve = |key: &str, values: &Text, max_bytes| {
        let template = given(parameters, key).ok_or_else(|| {
            format!("an encrypted volume needs a Secret with its passphrase; add {key} to the StorageClass")
        })?;
        let name = expand(template, values).map_err(|why| format!("{key}: {why}"))?;
        if is_name(&name) && name.len() <= max_bytes {
            return Ok(name);
        }
        Err(format!("{key} gives {:?}, which is no valid name; correct it", excerpt(&name)))
    };
    let namespace = resolve(&namespace_key, &values, MAX_NAMESPACE_BYTES)?;
    values.insert("pvc.name".to_owned(), claim.name_any());
    for (key, value) in claim.annotations() {
        values.insert(format!("pvc.annotations['{key}']"), value.clone());
    }
    let name = resolve(&name_key, &values, MAX_NAME_BYTES)?;
    Ok(SecretReference { name: Some(name), namespace: Some(namespace) })
}

fn expand(template: &str, values: &Text) -> Result<String, String> {
    let mut pieces = template.split("${");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (variable, rest) = piece.split_once('}').unwrap_or((piece, "${"));
        let value = values.get(variable).ok_or_else(|| {
            format!(
                "{:?} has no value; use pv.name or pvc.namespace, or in a Secret's name also \
                 pvc.name or pvc.annotations['KEY'] with an annotation that the claim has",
                excerpt(variable)
            )
        })?;
        text.extend([value, rest]);
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn secret(pairs: &[(&str, &str)]) -> Result<String, String> {
        let metadata =
            json!({"name": "data", "namespace": "shop", "annotations": {"a.b/key": "k"}});
        let claim = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        let pairs = pairs.iter().map(|(key, value)| (format!("{PREFIX}{key}"), (*value).into()));
        let found = passphrase_secret(&pairs.collect(), &claim, "pvc-1")?;
        Ok(format!("{}/{}", found.namespace.unwrap(), found.name.unwrap()))
    }

    fn staged(name: &str, namespace: &str) -> Result<String, String> {
        secret(&[("node-stage-secret-name", name), ("node-stage-secret-namespace", namespace)])
    }

    #[test]
    fn each_claim_can_have_its_own_secret() {
        assert_eq!(staged("${pvc.name}-key", "${pvc.namespace}").unwrap(), "shop/data-key");
        assert_eq!(staged("${pvc.annotations['a.b/key']}.${pv.name}", "x").unwrap(), "x/k.pvc-1");
        let other = [("provisioner-secret-name", "p"), ("provisioner-secret-namespace", "n")];
        assert_eq!(secret(&other).unwrap(), "n/p");
    }

    #[test]
    fn a_secret_that_cannot_be_named_is_refused_with_the_fix() {
        for (outcome, hint) in [
            (secret(&[]), "add csi.storage.k8s.io/node-stage-secret-namespace"),
            (secret(&[("node-publish-secret-namespace", "n")]), "node-publish-secret-name to"),
            (staged("${pvc.annotations['none']}", "n"), "that the claim has"),
            (staged("key", "${pvc.annotations['a.b/key']}"), "has no value"),
            (staged("key", "${pvc.name}"), "has no value"),
            (staged("${pvc.name", "n"), "no valid name"),
        ] {
            assert!(outcome.clone().unwrap_err().contains(hint), "{outcome:?}");
        }
    }
}
