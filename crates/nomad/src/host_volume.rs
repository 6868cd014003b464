//! This is the plugin for dynamic host volumes. Nomad repeats `create` to grow a volume, and for
//! every volume when its client starts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use holdfast_engine::{Deletion, Engine, MountRequest, Prefer};
use holdfast_host::files;
use holdfast_model::parameters::{self, Key, ParameterError, Parameters};
use holdfast_model::text::BadValue;
use holdfast_model::{CreateRequest, Record, SizeRange, State, VolumeId, WantedAccess};

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("DHV_{0}: {1}")]
    BadVariable(&'static str, BadValue),
    #[error("a host volume stays on its node; leave failoverMode out, or use a CSI volume")]
    CannotMove,
    #[error("a host volume has no secrets, so it cannot be encrypted; use a CSI volume")]
    CannotEncrypt,
    #[error("{0} needs an agent, and a host volume has none; leave it out, or use a CSI volume")]
    NeedsAgent(Key),
    #[error("{0:?} does not exist; give the client's host_volumes_dir")]
    NoDirectory(PathBuf),
    #[error(
        "the volume was mounted at {0:?}, but is in none of this node's pools; bring back its \
         disk, undelete it, or run `chattr -i` and `rmdir` on that directory to start it empty"
    )]
    Vanished(PathBuf),
    #[error(transparent)]
    Parameter(#[from] ParameterError),
    #[error(transparent)]
    Engine(#[from] holdfast_engine::Error),
    #[error(transparent)]
    Host(#[from] holdfast_host::HostError),
}

fn variable<T>(
    name: &'static str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T> {
    let text = std::env::var(format!("DHV_{name}")).unwrap_or_default();
    parse(&text).ok_or_else(|| Error::BadVariable(name, BadValue::new(&text, expected)))
}

fn bytes(name: &'static str) -> Result<Option<u64>> {
    let parse = |text: &str| if text.is_empty() { Some(0) } else { text.parse().ok() };
    let bytes = variable(name, "a number of bytes", parse)?;
    Ok((bytes > 0).then_some(bytes))
}

/// Mounts each volume that has a mount point in `directory`, and returns the mount points. A volume
/// that fails does not keep the others from being mounted.
pub fn mount_all(engine: &Engine, directory: &Path) -> Result<Vec<PathBuf>> {
    engine.assemble_pools();
    let mount = |id: String| -> Result<Option<PathBuf>> {
        let volume = HostVolume::new(engine, directory, &id);
        // Other plugins have their volumes in the same directory.
        let Some(record) = volume.find()? else { return Ok(None) };
        volume.mount(record.id).map(|()| Some(volume.path))
    };
    let ids = files::list(directory)?.ok_or_else(|| Error::NoDirectory(directory.to_owned()))?;
    let outcomes: Vec<_> = ids.into_iter().map(mount).filter_map(Result::transpose).collect();
    outcomes.into_iter().collect()
}

/// This is the volume that Nomad's environment variables name.
pub struct HostVolume<'a> {
    engine: &'a Engine,
    name: String,
    /// The mount point exists from the volume's first mount until its deletion.
    pub path: PathBuf,
}

impl<'a> HostVolume<'a> {
    pub fn from_environment(engine: &'a Engine) -> Result<Self> {
        let is_id = |text: &&str| {
            (1..=64).contains(&text.len())
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let id = variable("VOLUME_ID", "a volume's id", |text| {
            Some(text).filter(is_id).map(str::to_owned)
        })?;
        let directory = variable("VOLUMES_DIR", "an absolute path", |text| {
            Some(PathBuf::from(text)).filter(|path| path.is_absolute())
        })?;
        engine.assemble_pools();
        Ok(Self::new(engine, &directory, &id))
    }

    fn new(engine: &'a Engine, directory: &Path, id: &str) -> Self {
        Self { engine, name: format!("nomad-{id}"), path: directory.join(id) }
    }

    fn find(&self) -> Result<Option<Record>> {
        let status = match self.engine.resolve_name(&self.name, Prefer::Ready) {
            Err(holdfast_engine::Error::NotFound(_)) => return Ok(None),
            id => self.engine.status(id?)?,
        };
        match status.record {
            Some(record) => Ok(Some(record).filter(|record| record.state == State::Ready)),
            None => Ok(Some(self.engine.record(status.id)?)),
        }
    }

    /// Creates or updates the volume, mounts it, and returns its size.
    pub fn create(&self) -> Result<u64> {
        let given: Option<BTreeMap<String, String>> =
            variable("PARAMETERS", "a JSON object of texts", |text| {
                if text.is_empty() { Some(None) } else { serde_json::from_str(text).ok() }
            })?;
        let given = given.unwrap_or_default();
        parameters::warnings(&given).iter().for_each(|warning| tracing::warn!("{warning}"));
        let parameters = Parameters::parse(given)?;
        if parameters.is_availability() {
            return Err(Error::CannotMove);
        }
        if parameters.is_encrypted() {
            return Err(Error::CannotEncrypt);
        }
        if parameters.standby_every().is_some() {
            return Err(Error::NeedsAgent(Key::StandbyEvery));
        }
        if parameters.backup_every().is_some() {
            return Err(Error::NeedsAgent(Key::BackupEvery));
        }
        let size = SizeRange {
            required: bytes("CAPACITY_MIN_BYTES")?,
            limit: bytes("CAPACITY_MAX_BYTES")?,
        };
        self.engine.prepare_pool(&parameters.pool_name())?;
        if let Some(record) = self.find()? {
            return self.update(&record, size, &parameters);
        }
        if files::kind(&self.path)?.is_some() {
            return Err(Error::Vanished(self.path.clone()));
        }
        let request = CreateRequest {
            name: self.name.clone(),
            size,
            access: WantedAccess::Filesystem(None),
            parameters,
            source: None,
        };
        let Record { id, size_bytes, .. } = *self.engine.create(&request)?.record();
        if let Err(error) = self.mount(id) {
            // Nomad does not know of the volume yet, and would never delete it.
            self.engine.delete(id, &Deletion::Purge)?;
            return self.remove_mount_point().and(Err(error));
        }
        Ok(size_bytes)
    }

    /// Nomad may start a task on the mount point while nothing is mounted there, so the directory
    /// is made immutable.
    fn mount(&self, id: VolumeId) -> Result<()> {
        if files::kind(&self.path)?.is_none() {
            files::make_durable_directory(&self.path)?;
            files::set_immutable(&self.path, true)?;
        }
        Ok(self.engine.mount(id, &MountRequest::at(self.path.clone()))?)
    }

    fn remove_mount_point(&self) -> Result<()> {
        if files::list(&self.path)?.is_some_and(|names| names.is_empty()) {
            files::set_immutable(&self.path, false)?;
            files::remove_empty_directory(&self.path)?;
        }
        Ok(())
    }

    fn update(&self, record: &Record, size: SizeRange, parameters: &Parameters) -> Result<u64> {
        let id = record.id;
        let (mut changeable, fixed): (Vec<_>, Vec<_>) = parameters
            .to_text()
            .into_iter()
            .partition(|(key, _)| Key::parse(key).is_ok_and(Key::is_changeable));
        if let Some(key) = self.engine.contradiction(record, &Parameters::parse(fixed)?)? {
            return Err(ParameterError::Fixed(key).into());
        }
        // At each start Nomad repeats its last successful request, even if that dates from before
        // the volume became thick.
        let original = record.created_with.text(Key::Provisioning);
        let original = original.map(|value| (Key::Provisioning.to_string(), value));
        changeable.retain(|pair| Some(pair) != original.as_ref());
        let changes = Parameters::parse(changeable)?;
        if record.parameters.overlaid_with(&changes) != record.parameters {
            self.engine.modify(id, &changes)?;
        }
        if size.required > Some(record.size_bytes) {
            self.engine.expand(id, size, None)?;
        }
        self.mount(id)?;
        // Ext4 may have to grow offline.
        if size.required > Some(record.size_bytes) && self.engine.record(id)?.filesystem_lags() {
            let unmounted = self.engine.unmount(id, Some(&self.path));
            self.mount(id)?;
            unmounted?;
        }
        Ok(self.engine.record(id)?.size_bytes)
    }

    pub fn delete(&self) -> Result<()> {
        if let Some(Record { id, .. }) = self.find()? {
            let was_mounted = !self.engine.status(id)?.mounts.is_empty();
            let unmounted = self.engine.unmount(id, Some(&self.path));
            if let Err(error) =
                unmounted.and_then(|_| self.engine.delete(id, &Deletion::AsConfigured))
            {
                // Nomad keeps the volume, and may start a task on it. An unmount that fails because
                // of a task's own mount has still removed ours.
                was_mounted.then(|| self.mount(id)).transpose()?;
                return Err(error.into());
            }
        }
        self.remove_mount_point()
    }
}
