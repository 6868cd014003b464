//! This module connects to Nomad's HTTP API, with the settings that Nomad's own command line takes.

use std::error::Error as AnyError;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http_body_util::Full;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::UnixStream;

use super::unverified::AnyCertificate;
use crate::error::{Error, Result};

pub type Failure = Box<dyn AnyError + Send + Sync>;

#[derive(Clone)]
pub enum Transport {
    Socket(PathBuf),
    Http(String),
    Https(String, HttpsConnector<HttpConnector>),
}

pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn invalid<E: ToString>(name: &'static str) -> impl Fn(E) -> Error {
    move |problem| Error::BadSetting { name, problem: problem.to_string() }
}

impl Transport {
    pub fn from_environment() -> Result<Self> {
        let text = setting("NOMAD_ADDR").unwrap_or_else(|| "http://127.0.0.1:4646".to_owned());
        if let Some(path) = text.strip_prefix("unix://") {
            return Ok(Self::Socket(path.into()));
        }
        let expected = || invalid("NOMAD_ADDR")("it must be like https://HOST:4646");
        let url: http::Uri = text.parse().map_err(|_| expected())?;
        let host = url.host().ok_or_else(expected)?;
        let address = |port| format!("{host}:{}", url.port_u16().unwrap_or(port));
        match url.scheme_str() {
            Some("http") => Ok(Self::Http(address(80))),
            Some("https") => {
                Ok(Self::Https(address(443), tls_connector(host.trim_matches(['[', ']']))?))
            }
            _ => Err(expected()),
        }
    }

    pub fn url(&self, path_and_query: &str) -> String {
        match self {
            Self::Socket(_) => format!("http://localhost{path_and_query}"),
            Self::Http(address) => format!("http://{address}{path_and_query}"),
            Self::Https(address, _) => format!("https://{address}{path_and_query}"),
        }
    }

    /// Each request has its own connection, so none can meet a stale one.
    pub fn send(&self, request: http::Request<Full<Bytes>>) -> ResponseFuture {
        let client = Client::builder(TokioExecutor::new());
        match self.clone() {
            Self::Socket(path) => {
                let dial = move |_| UnixStream::connect(path.clone()).map_ok(TokioIo::new).boxed();
                client.build(tower::service_fn(dial)).request(request)
            }
            Self::Http(_) => client.build_http().request(request),
            Self::Https(_, connector) => client.build(connector).request(request),
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Socket(path) => path.display().fmt(formatter),
            Self::Http(address) | Self::Https(address, _) => address.fmt(formatter),
        }
    }
}

fn certificates(name: &'static str) -> Result<Option<Vec<CertificateDer<'static>>>> {
    let read = |path| CertificateDer::pem_file_iter(path)?.collect();
    setting(name).map(read).transpose().map_err(invalid::<rustls::pki_types::pem::Error>(name))
}

/// Returns the trusted roots. As in Nomad's command line, a file takes precedence over a directory,
/// and either replaces the system's roots.
fn trusted_roots() -> Result<Vec<CertificateDer<'static>>> {
    if let Some(given) = certificates("NOMAD_CACERT")? {
        return Ok(given);
    }
    let Some(directory) = setting("NOMAD_CAPATH") else {
        return Ok(rustls_native_certs::load_native_certs().certs);
    };
    let found = rustls_native_certs::load_certs_from_paths(None, Some(directory.as_ref())).certs;
    if found.is_empty() {
        return Err(invalid("NOMAD_CAPATH")(
            "it must be a directory with certificates in PEM files",
        ));
    }
    Ok(found)
}

/// Accepts the same spellings as Nomad's command line.
fn skips_verification() -> Result<bool> {
    match setting("NOMAD_SKIP_VERIFY").map(|text| text.to_ascii_lowercase()).as_deref() {
        Some("1" | "t" | "true") => Ok(true),
        Some("0" | "f" | "false") | None => Ok(false),
        Some(_) => Err(invalid("NOMAD_SKIP_VERIFY")("it must be true or false")),
    }
}

fn tls_connector(host: &str) -> Result<HttpsConnector<HttpConnector>> {
    let provider = holdfast_peer::link::cryptography();
    let builder = ClientConfig::builder_with_provider(Arc::clone(&provider))
        .with_safe_default_protocol_versions()
        .map_err(invalid("TLS"))?;
    let builder = if skips_verification()? {
        let verifier = AnyCertificate(provider.signature_verification_algorithms);
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
    } else {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted_roots()?);
        builder.with_root_certificates(roots)
    };
    let config = match certificates("NOMAD_CLIENT_CERT")? {
        Some(chain) => {
            let key = PrivateKeyDer::from_pem_file(setting("NOMAD_CLIENT_KEY").unwrap_or_default());
            builder
                .with_client_auth_cert(chain, key.map_err(invalid("NOMAD_CLIENT_KEY"))?)
                .map_err(invalid("NOMAD_CLIENT_CERT"))?
        }
        None => builder.with_no_client_auth(),
    };
    let name = setting("NOMAD_TLS_SERVER_NAME").unwrap_or_else(|| host.to_owned());
    let name =
        FixedServerNameResolver::new(name.try_into().map_err(invalid("NOMAD_TLS_SERVER_NAME"))?);
    let connector = HttpsConnectorBuilder::new().with_tls_config(config).https_only();
    Ok(connector.with_server_name_resolver(name).enable_http1().build())
}
