//! This module reads and writes the objects of a repository. Its calls block, and repeat a request
//! that has failed for a passing reason. An object appears whole or not at all.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_speed_limit::Limiter;
use bytes::Bytes;
use futures_util::TryStreamExt;
use holdfast_host::files;
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    BackoffConfig, Certificate, ClientOptions, ObjectStore, ObjectStoreExt, PutMode, PutPayload,
    RetryConfig,
};
use tokio::runtime::Runtime;

use crate::RepositorySpec;
use crate::error::{Error, Result};
use crate::location::Location;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The first request is small, so a server that hangs is noticed after this long.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(45);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_CAUSE_CHARS: usize = 500;

pub struct Store {
    pub location: Location,
    objects: Arc<dyn ObjectStore>,
    runtime: Runtime,
    limiter: Option<Limiter>,
    /// A server's error may quote the request.
    secrets: Vec<String>,
}

pub struct Object {
    pub name: String,
    pub bytes: u64,
    /// This time is by the store's own clock.
    pub modified: SystemTime,
}

fn bucket(
    spec: &RepositorySpec,
    (endpoint, bucket, prefix): (&str, &str, &str),
    secrets: &mut Vec<String>,
) -> Result<Arc<dyn ObjectStore>> {
    let refused = |what: &str| Error::Setting(format!("{what} cannot be used; correct it"));
    #[allow(deprecated, reason = "the peer link uses the same provider")]
    let _installed_already = rustls::crypto::ring::default_provider().install_default();
    let (is_plain, authority) = (endpoint.starts_with("http:"), spec.authority()?);
    let mut options = ClientOptions::new()
        .with_allow_http(is_plain)
        .with_no_system_certificates(is_plain || authority.is_some())
        .with_connect_timeout(CONNECT_TIMEOUT)
        .with_timeout(REQUEST_TIMEOUT);
    if let Some(pem) = authority {
        let all = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|all| !all.is_empty());
        let all = all.ok_or_else(|| refused("the authority's certificate"))?;
        options = all.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    // Without keys, the client would ask a cloud's metadata service for the node's own.
    let mut secret = |name, is_required| -> Result<Option<String>> {
        let value = if is_required { Some(spec.require(name)?) } else { spec.variable(name)? };
        let value = value.map(|value| value.trim().to_owned());
        if value
            .as_ref()
            .is_some_and(|value| value.contains(|letter: char| !letter.is_ascii_graphic()))
        {
            return Err(refused(name));
        }
        secrets.extend(value.clone());
        Ok(value)
    };
    let in_host = endpoint.strip_suffix(".amazonaws.com").and_then(|host| host.split_once("//s3."));
    let region = secret("AWS_DEFAULT_REGION", false)?.or(secret("AWS_REGION", false)?);
    let in_host = in_host.and_then(|(_, rest)| rest.rsplit('.').next());
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(5), ..Default::default() };
    let mut builder = AmazonS3Builder::new()
        .with_endpoint(endpoint)
        .with_bucket_name(bucket)
        .with_region(region.as_deref().or(in_host).unwrap_or("us-east-1"))
        .with_access_key_id(secret("AWS_ACCESS_KEY_ID", true)?.unwrap_or_default())
        .with_secret_access_key(secret("AWS_SECRET_ACCESS_KEY", true)?.unwrap_or_default())
        .with_client_options(options)
        .with_disable_bulk_delete(true)
        .with_retry(RetryConfig { backoff, max_retries: 10, retry_timeout: REQUEST_TIMEOUT });
    if let Some(token) = secret("AWS_SESSION_TOKEN", false)? {
        builder = builder.with_token(token);
    }
    secrets.retain(|secret| Some(secret) != region.as_ref());
    let prefix = Path::parse(prefix).map_err(|_| refused("the prefix in RESTIC_REPOSITORY"))?;
    let client = builder.build().map_err(|error| {
        Error::Setting(format!(
            "no client for {endpoint} can be made; check the system's certificates: {error}"
        ))
    })?;
    Ok(Arc::new(PrefixStore::new(client, prefix)))
}

impl Store {
    pub fn open(spec: &RepositorySpec, may_create: bool) -> Result<Self> {
        let (location, mut secrets) = (Location::parse(&spec.location()?)?, Vec::new());
        let failed = |cause: &dyn ToString| Error::Store {
            location: location.to_string(),
            cause: cause.to_string(),
        };
        let objects = match &location {
            Location::Bucket { endpoint, bucket: name, prefix } => {
                bucket(spec, (endpoint, name, prefix), &mut secrets)?
            }
            Location::Directory(path) => {
                match files::kind(path)? {
                    None if may_create => files::make_durable_directory(path)?,
                    None => return Err(Error::NoRepository(location.to_string())),
                    Some(_) => {}
                }
                let directory = LocalFileSystem::new_with_prefix(path).map_err(|e| failed(&e))?;
                Arc::new(directory.with_fsync(true))
            }
        };
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        let limiter = spec.bandwidth.map(|bytes| Limiter::new(bytes as f64));
        Ok(Self { objects, runtime: runtime.map_err(|e| failed(&e))?, limiter, secrets, location })
    }

    fn failed(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        let root = std::iter::successors(Some(error), |error| error.source()).last();
        let mut cause = error.to_string();
        // The innermost cause says most, and the rest may be cut off.
        if let Some(root) = root.map(ToString::to_string).filter(|root| !cause.contains(root)) {
            cause = format!("{root}: {cause}");
        }
        let cause = self.secrets.iter().fold(cause, |text, secret| text.replace(secret, "***"));
        let cause = cause.split_whitespace().collect::<Vec<_>>().join(" ");
        Error::Store {
            location: self.location.to_string(),
            cause: cause.chars().take(MAX_CAUSE_CHARS).collect(),
        }
    }

    /// Returns `None` if the object does not exist.
    fn call<T>(&self, call: impl Future<Output = object_store::Result<T>>) -> Result<Option<T>> {
        match self.runtime.block_on(call) {
            Ok(answer) => Ok(Some(answer)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed(&error)),
        }
    }

    pub fn throttle(&self, bytes: usize) {
        self.limiter.iter().for_each(|limiter| limiter.blocking_consume(bytes));
    }

    /// A missing bucket is an error, and not an empty list.
    pub fn list(&self, directory: &str) -> Result<Vec<Object>> {
        let all = self.objects.list(Some(&directory.into())).map_ok(|found| Object {
            name: found.location.filename().unwrap_or_default().to_owned(),
            bytes: found.size,
            modified: found.last_modified.into(),
        });
        self.runtime.block_on(all.try_collect()).map_err(|error| self.failed(&error))
    }

    pub fn read(&self, path: &str) -> Result<Option<Bytes>> {
        self.call(async { self.objects.get(&path.into()).await?.bytes().await })
    }

    /// Does the same as [`Self::read`], for a small object, and does not wait long.
    pub fn read_promptly(&self, path: &str) -> Result<Option<Bytes>> {
        let read = async { self.objects.get(&path.into()).await?.bytes().await };
        let timed = async { tokio::time::timeout(FIRST_ANSWER_TIMEOUT, read).await };
        let outcome = self.runtime.block_on(timed).map_err(|elapsed| self.failed(&elapsed))?;
        self.call(async { outcome })
    }

    pub fn read_range(&self, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.call(self.objects.get_range(&path.into(), range))
    }

    pub fn write(&self, path: &str, content: impl Into<PutPayload>) -> Result<()> {
        let written = self.runtime.block_on(self.objects.put(&path.into(), content.into()));
        written.map(drop).map_err(|error| self.failed(&error))
    }

    /// Leaves an existing object as it is.
    pub fn write_once(&self, path: &str, content: Bytes) -> Result<()> {
        let path = path.into();
        match self.runtime.block_on(self.objects.put_opts(
            &path,
            content.into(),
            PutMode::Create.into(),
        )) {
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
            Err(error) => Err(self.failed(&error)),
        }
    }

    pub fn remove(&self, path: &str) -> Result<()> {
        self.call(self.objects.delete(&path.into())).map(drop)
    }

    /// Removes what killed uploads have left in a directory. No upload may be running.
    pub fn remove_partial_uploads(&self) -> Result<()> {
        let Location::Directory(root) = &self.location else { return Ok(()) };
        let (root, name) = (glob::Pattern::escape(&root.to_string_lossy()), "[0-9a-f]".repeat(64));
        for directory in ["data/??", "index", "snapshots"] {
            let found = glob::glob(&format!("{root}/{directory}/{name}#*")).into_iter();
            found.flatten().flatten().try_for_each(|file| files::remove_file(&file))?;
        }
        Ok(())
    }
}
