//! Holdfast stores versioned documents in Nomad's variables, and changes them only by
//! check-and-set.

use std::collections::HashMap;

use holdfast_model::versioned::{self, Versioned};
use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::Nomad;
use crate::error::{Error, Result};

const ROOT: &str = "holdfast/";
const ITEM: &str = "document";

/// A write succeeds only if the variable still has this version. The default means that it does not
/// exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Version(u64);

#[derive(Clone)]
pub struct Stored<T> {
    pub document: T,
    pub version: Version,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Variable {
    path: String,
    modify_index: Version,
    #[serde(default)]
    items: HashMap<String, String>,
}

impl Nomad {
    pub async fn read<T: Versioned>(&self, name: &str) -> Result<Option<Stored<T>>> {
        let found: Option<Variable> = self.find(&format!("/v1/var/{ROOT}{name}"), &[]).await?;
        let Some(Variable { path, modify_index: version, items }) = found else { return Ok(None) };
        let bytes = items.get(ITEM).map_or("", String::as_str).as_bytes();
        let document = versioned::decode(bytes).map_err(|error| Error::BadVariable(path, error))?;
        Ok(Some(Stored { document, version }))
    }

    pub async fn write(
        &self,
        name: &str,
        document: &impl Versioned,
        expected: Version,
    ) -> Result<()> {
        let path = format!("{ROOT}{name}");
        let bytes =
            versioned::encode(document).map_err(|error| Error::BadVariable(path.clone(), error))?;
        let variable = json!({"Path": path, "Items": {ITEM: String::from_utf8_lossy(&bytes)}});
        let check = [("cas", &*expected.0.to_string())];
        self.call(Method::PUT, &format!("/v1/var/{path}"), &check, Some(&variable)).await.map(drop)
    }

    /// Creates the variable, or leaves it unchanged if it exists.
    pub async fn write_once(&self, name: &str, document: &impl Versioned) -> Result<()> {
        match self.write(name, document, Version::default()).await {
            Err(Error::Conflict) => Ok(()),
            written => written,
        }
    }

    pub async fn remove(&self, name: &str, expected: Version) -> Result<()> {
        let check = [("cas", &*expected.0.to_string())];
        self.call(Method::DELETE, &format!("/v1/var/{ROOT}{name}"), &check, None).await.map(drop)
    }

    /// Returns the version of each variable in the folder, by its name within the folder.
    pub async fn versions(&self, folder: &str) -> Result<HashMap<String, Version>> {
        let prefix = format!("{ROOT}{folder}/");
        let all: Vec<Variable> = self.list("/v1/vars", &[("prefix", &prefix)]).await?;
        let entry =
            |one: Variable| Some((one.path.strip_prefix(&prefix)?.to_owned(), one.modify_index));
        Ok(all.into_iter().filter_map(entry).collect())
    }
}
