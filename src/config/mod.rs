//! This module builds the settings. The config file overrides the defaults, and flags override
//! both.

mod file;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_backup::RepositorySpec;
use holdfast_engine::{Engine, Settings};
use holdfast_host::files;
use holdfast_kubelet::Policy;
use holdfast_model::DEFAULT_POOL;
use holdfast_model::text::size;
use holdfast_peer::agent::Limits;
use holdfast_pools::{Location, PoolSpec, Pools, Reserve};

use crate::arguments::{NodeFlags, Options, Orchestrator};
use crate::values::LogFormat;
use crate::{Error, Result};

const DEFAULT_FILE: &str = "/etc/holdfast/config.toml";
const DEFAULT_STATE_DIRECTORY: &str = "/var/lib/holdfast-node";

#[derive(Debug, Default, PartialEq)]
pub struct Config {
    pub node_id: Option<String>,
    pub kubelet_directory: Option<PathBuf>,
    pub http_address: Option<SocketAddr>,
    pub peer_address: Option<SocketAddr>,
    pub orchestrator: Orchestrator,
    pub log_level: Option<tracing::Level>,
    pub log_format: Option<LogFormat>,
    pub mount_recovery: Policy,
    pub move_limits: Limits,
    /// This is true if the file or a flag names a pool, so that the default pool is not used.
    pub has_explicit_pools: bool,
    /// This is true if the pools come from the config file, and no flag has changed them.
    pools_are_from_file: bool,
    endpoint: Option<PathBuf>,
    mount_roots: Vec<PathBuf>,
    io_cgroup: Option<PathBuf>,
    state_directory: Option<PathBuf>,
    pools: Vec<PoolSpec>,
    repositories: Vec<RepositorySpec>,
}

impl Config {
    pub fn load(options: &Options) -> Result<Self> {
        let mut config = Self::default();
        config.read_file(options.config.as_deref())?;
        refuse_duplicates(config.pools.iter().map(|spec| &spec.name))?;
        refuse_duplicates(options.pool.iter().map(|(name, _)| name))?;
        for (name, location) in options.pool.iter().cloned() {
            match config.pools.iter_mut().find(|spec| spec.name == name) {
                // A flag that repeats the file's location keeps the file's disk selector.
                Some(spec) if spec.location.to_string() == location.to_string() => {}
                Some(spec) => spec.location = location,
                None => config.pools.push(PoolSpec::new(name, location)),
            }
        }
        config.has_explicit_pools = !config.pools.is_empty();
        config.pools_are_from_file = config.has_explicit_pools && options.pool.is_empty();
        if config.pools.is_empty() {
            let location = Location::Directory("/var/lib/holdfast".into());
            config.pools.push(PoolSpec::new(DEFAULT_POOL.to_owned(), location));
        }
        for spec in &mut config.pools {
            spec.reserve = options.reserve.unwrap_or(spec.reserve);
        }
        config.refuse_overlaps()?;
        config.io_cgroup = options.io_cgroup.clone().or(config.io_cgroup);
        config.state_directory = options.state_dir.clone().or(config.state_directory);
        config.log_level = options.log_level.or(config.log_level);
        config.log_format = options.log_format.or(config.log_format);
        Ok(config)
    }

    fn read_file(&mut self, given: Option<&Path>) -> Result<()> {
        let path = given.unwrap_or(DEFAULT_FILE.as_ref());
        let failed = |problem: String| Error::ConfigFile { path: path.to_owned(), problem };
        match files::read(path, file::MAX_BYTES)? {
            Some(bytes) => file::apply(&bytes, path.parent().unwrap_or(path), self)
                .map_err(|problem| failed(problem.to_string())),
            None if given.is_some() => Err(failed("it does not exist; check the path".to_owned())),
            None => Ok(()),
        }
    }

    /// Returns warnings about settings that are valid, but are probably mistakes.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for PoolSpec { name, reserve, location, .. } in &self.pools {
            let mut check = |key, bytes: Option<u64>| {
                warnings.extend(bytes.and_then(|bytes| {
                    size::lacks_unit(&format!("the {key} of the pool {name}"), bytes)
                }));
            };
            check("reserve", if let Reserve::Bytes(bytes) = reserve { Some(*bytes) } else { None });
            if let Location::Group { disks: Some(selector), .. } = location {
                check("minSize", selector.min_bytes);
                check("maxSize", selector.max_bytes);
            }
        }
        warnings
    }

    fn refuse_overlaps(&self) -> Result<()> {
        let mut rest = &self.pools[..];
        while let [first, others @ ..] = rest {
            if let Some(other) =
                others.iter().find(|other| other.location.to_string() == first.location.to_string())
            {
                return Err(Error::PoolsOverlap(first.name.clone(), other.name.clone()));
            }
            rest = others;
        }
        Ok(())
    }

    #[must_use]
    pub fn with_node_flags(self, flags: NodeFlags) -> Self {
        Self {
            node_id: flags.node_id.or(self.node_id),
            endpoint: flags.endpoint.or(self.endpoint),
            kubelet_directory: flags.kubelet_dir.or(self.kubelet_directory),
            http_address: flags.http_address.or(self.http_address),
            peer_address: flags.peer_address.or(self.peer_address),
            orchestrator: flags.orchestrator,
            mount_roots: if flags.mount_root.is_empty() {
                self.mount_roots
            } else {
                flags.mount_root
            },
            ..self
        }
    }

    pub fn endpoint(&self) -> PathBuf {
        let for_kubelet = self.kubelet_directory.as_deref().map(holdfast_kubelet::default_endpoint);
        self.endpoint.clone().or(for_kubelet).unwrap_or_else(|| "/run/holdfast/csi.sock".into())
    }

    pub fn engine(&self, lock_timeout: Duration) -> Engine {
        if self.pools_are_from_file {
            return self.agent_engine(lock_timeout);
        }
        self.engine_on(self.pool_set(), lock_timeout)
    }

    /// Returns an engine that treats a known pool that is missing from the settings as a likely
    /// typo. A command's flags may name any pools, but the agent's settings name all that the node
    /// has.
    pub fn agent_engine(&self, lock_timeout: Duration) -> Engine {
        self.engine_on(self.pool_set().suspecting_typos(), lock_timeout)
    }

    pub fn backup_settings(&self) -> holdfast_backup::Settings {
        let node = self.node_id.clone().unwrap_or_else(holdfast_host::host_name);
        holdfast_backup::Settings::new(self.repositories.clone(), node, self.state_directory())
    }

    fn state_directory(&self) -> &Path {
        self.state_directory.as_deref().unwrap_or(Path::new(DEFAULT_STATE_DIRECTORY))
    }

    fn pool_set(&self) -> Pools {
        Pools::new(self.pools.clone(), self.state_directory())
    }

    fn engine_on(&self, pools: Pools, lock_timeout: Duration) -> Engine {
        let io_cgroup = self.io_cgroup.clone();
        let mount_roots = self.mount_roots.iter().chain(&self.kubelet_directory).cloned().collect();
        Engine::new(pools, Settings { io_cgroup, mount_roots, lock_timeout })
    }
}

fn refuse_duplicates<'a>(mut names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => Err(Error::PoolTwice(name.clone())),
        None => Ok(()),
    }
}
