//! Nomad's variables as versioned documents, changed only by check-and-set.

use std::collections::HashMap;

use holdfast_model::versioned::{self, Versioned};
use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::Nomad;
use crate::error::{Error, Result};

const ROOT: &str = "holdfast/";
const ITEM: &str = "document";

/// A variable's state, as a write must find it. The default is that it does not exist.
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
        let decode = |Variable { path, modify_index: version, items }| {
            let document =
                versioned::decode(items.get(ITEM).map_or(&[], |text: &String| text.as_bytes()));
            Ok(Stored {
                document: document.map_err(|flaw| Error::BadVariable(path, flaw))?,
                version,
            })
        };
        self.find(&format!("/v1/var/{ROOT}{name}"), &[]).await?.map(decode).transpose()
    }

    pub async fn write(&self, name: &str, document: &impl Versioned, found: Version) -> Result<()> {
        let path = format!("{ROOT}{name}");
        let bytes =
            versioned::encode(document).map_err(|flaw| Error::BadVariable(path.clone(), flaw))?;
        let variable = json!({"Path": path, "Items": {ITEM: String::from_utf8_lossy(&bytes)}});
        let check = [("cas", &*found.0.to_string())];
        self.call(Method::PUT, &format!("/v1/var/{path}"), &check, Some(&variable)).await.map(drop)
    }

    /// One that exists stays as it is.
    pub async fn write_once(&self, name: &str, document: &impl Versioned) -> Result<()> {
        match self.write(name, document, Version::default()).await {
            Err(Error::Conflict) => Ok(()),
            written => written,
        }
    }

    pub async fn remove(&self, name: &str, found: Version) -> Result<()> {
        let check = [("cas", &*found.0.to_string())];
        self.call(Method::DELETE, &format!("/v1/var/{ROOT}{name}"), &check, None).await.map(drop)
    }

    /// By what follows the folder's name.
    pub async fn versions(&self, folder: &str) -> Result<HashMap<String, Version>> {
        let prefix = format!("{ROOT}{folder}/");
        let all: Vec<Variable> = self.list("/v1/vars", &[("prefix", &prefix)]).await?;
        let entry =
            |one: Variable| Some((one.path.strip_prefix(&prefix)?.to_owned(), one.modify_index));
        Ok(all.into_iter().filter_map(entry).collect())
    }
}
