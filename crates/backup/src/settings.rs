//! A repository is described by restic's own variables. They come from the environment, or from a
//! directory with a file for each, which is how Kubernetes mounts a Secret.

use std::path::{Path, PathBuf};

use holdfast_host::files;
use holdfast_model::DEFAULT_REPOSITORY;
use rustic_core::{CredentialOptions, Credentials};

use crate::error::{Error, Result};

const MAX_VALUE_BYTES: u64 = 1 << 20;
const REPOSITORY: &str = "RESTIC_REPOSITORY";
const PASSWORD: &str = "RESTIC_PASSWORD";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RepositorySpec {
    pub name: String,
    /// This takes the place of `RESTIC_REPOSITORY`.
    pub location: Option<String>,
    /// The variables are the files in this directory. Without it, they are those of the process.
    pub secret_directory: Option<PathBuf>,
    /// Each process sends and receives at most this many bytes of data a second.
    pub bandwidth: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub repositories: Vec<RepositorySpec>,
    pub node: String,
    pub cache_directory: PathBuf,
}

impl Settings {
    /// A repository that the environment names takes the name `default`.
    pub fn new(mut repositories: Vec<RepositorySpec>, node: String, state: &Path) -> Self {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if is_set(REPOSITORY) || is_set("RESTIC_REPOSITORY_FILE") {
            let name = DEFAULT_REPOSITORY.to_owned();
            let replaced = repositories.extract_if(.., |spec| spec.name == name).next();
            let bandwidth = replaced.and_then(|spec| spec.bandwidth);
            repositories.insert(0, RepositorySpec { name, bandwidth, ..RepositorySpec::default() });
        }
        Self { repositories, node, cache_directory: state.join("backup-cache") }
    }

    pub fn names(&self) -> Vec<String> {
        self.repositories.iter().map(|spec| spec.name.clone()).collect()
    }
}

/// Reads a file as restic does, without a byte order mark or the space around its text.
fn read_text(path: &Path) -> Result<Option<String>> {
    let Some(bytes) = files::read(path, MAX_VALUE_BYTES)? else { return Ok(None) };
    let text = String::from_utf8(bytes)
        .map_err(|_| Error::Setting(format!("{path:?} is not text; save it as UTF-8")))?;
    Ok(Some(text.trim_start_matches('\u{feff}').trim().to_owned()))
}

impl RepositorySpec {
    /// Returns a variable that is set and not empty. It is read afresh, since a Secret may change.
    pub(crate) fn variable(&self, name: &str) -> Result<Option<String>> {
        let value = match &self.secret_directory {
            Some(directory) => read_text(&directory.join(name))?,
            None => std::env::var(name).ok(),
        };
        Ok(value.filter(|value| !value.is_empty()))
    }

    pub(crate) fn require(&self, name: &str) -> Result<String> {
        self.variable(name)?.ok_or_else(|| self.missing(name))
    }

    fn missing(&self, name: &str) -> Error {
        Error::Setting(match &self.secret_directory {
            Some(directory) => format!(
                "the repository {} has no {name} in {directory:?}; check that its Secret exists, \
                 and has that key",
                self.name
            ),
            None => format!("{name} is not set; set it as for restic"),
        })
    }

    /// Returns the text of the file that a variable names.
    fn file_named_by(&self, name: &str) -> Result<Option<String>> {
        let Some(path) = self.variable(name)? else { return Ok(None) };
        let missing = || Error::Setting(format!("the file that {name} names is missing or empty"));
        read_text(path.as_ref())?.filter(|text| !text.is_empty()).ok_or_else(missing).map(Some)
    }

    pub(crate) fn location(&self) -> Result<String> {
        let given = self.location.clone().or(self.file_named_by("RESTIC_REPOSITORY_FILE")?);
        given.map_or_else(|| self.require(REPOSITORY), Ok)
    }

    pub(crate) fn password(&self) -> Result<String> {
        // A Secret is no place for a command that would run as root on every node.
        if let Some(command) = self.variable("RESTIC_PASSWORD_COMMAND")?
            && self.secret_directory.is_none()
        {
            let options = command.parse().ok().map(|command| {
                let mut options = CredentialOptions::default();
                options.password_command = Some(command);
                options.credentials()
            });
            return match options {
                Some(Ok(Some(Credentials::Password(password)))) if !password.is_empty() => {
                    Ok(password)
                }
                _ => {
                    Err(Error::Setting("RESTIC_PASSWORD_COMMAND gave no password; check it".into()))
                }
            };
        }
        self.file_named_by("RESTIC_PASSWORD_FILE")?.map_or_else(|| self.require(PASSWORD), Ok)
    }

    /// Returns the certificates, in PEM, of a private authority that has signed the store's.
    pub(crate) fn authority(&self) -> Result<Option<String>> {
        match self.secret_directory {
            Some(_) => self.variable("ca.crt"),
            None => self.file_named_by("RESTIC_CACERT"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_works_as_people_save_it_and_a_missing_key_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let secret_directory = Some(directory.path().to_owned());
        let spec = RepositorySpec { name: "r".into(), secret_directory, ..Default::default() };
        assert!(spec.password().unwrap_err().to_string().contains("has no RESTIC_PASSWORD in"));
        std::fs::write(directory.path().join(PASSWORD), "\u{feff}two words\r\n").unwrap();
        std::fs::write(directory.path().join("RESTIC_PASSWORD_COMMAND"), "echo other").unwrap();
        assert_eq!(spec.password().unwrap(), "two words");
    }
}
