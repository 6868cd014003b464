//! This module calls Nomad's HTTP API. No call is answered from a cache or by a follower.

mod objects;
mod transport;
mod unverified;
mod variables;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use holdfast_model::text::excerpt;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

pub use self::objects::*;
use self::transport::{Failure, Transport, setting};
pub use self::variables::{Stored, Version};
use crate::error::{Error, Result};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// Nomad sends a heartbeat every 10 seconds.
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 256 << 20;

type Query<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone)]
pub struct Nomad {
    transport: Arc<Transport>,
    token: Option<String>,
    region: Option<String>,
    /// This is the namespace of Holdfast's jobs and variables.
    pub namespace: String,
}

fn task_variable(name: &'static str) -> Result<String> {
    setting(name).ok_or(Error::NotInTask(name))
}

pub fn secrets_directory() -> Result<PathBuf> {
    task_variable("NOMAD_SECRETS_DIR").map(PathBuf::from)
}

/// Escapes a name for use as one segment of a URL path.
fn escape(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20")
}

impl Nomad {
    /// Returns a client that uses the task's identity, and the socket that Nomad gives every task.
    pub fn for_task() -> Result<Self> {
        Ok(Self {
            transport: Transport::Socket(Path::join(&secrets_directory()?, "api.sock")).into(),
            token: Some(task_variable("NOMAD_TOKEN")?),
            region: None,
            namespace: task_variable("NOMAD_NAMESPACE")?,
        })
    }

    /// Returns a client that uses the same environment variables as Nomad's command line.
    pub fn for_cli(namespace: String) -> Result<Self> {
        let transport = Transport::from_environment()?.into();
        let (token, region) = (setting("NOMAD_TOKEN"), setting("NOMAD_REGION"));
        Ok(Self { transport, token, region, namespace })
    }

    fn unreachable(&self, why: &Failure) -> Error {
        let why = holdfast_peer::explain(&**why);
        Error::Unreachable { address: self.transport.to_string(), why }
    }

    async fn send(
        &self,
        method: &Method,
        path: &str,
        query: Query<'_>,
        body: Option<&Value>,
    ) -> std::result::Result<Response<Incoming>, Failure> {
        let mut request = Request::builder().method(method).uri(self.url(path, query));
        if let Some(token) = &self.token {
            request = request.header("X-Nomad-Token", token);
        }
        let body = body.map(Value::to_string).unwrap_or_default();
        Ok(self.transport.send(request.body(body.into())?).await?)
    }

    fn url(&self, path: &str, query: Query) -> String {
        let mut pairs = form_urlencoded::Serializer::new(String::new());
        pairs.extend_pairs(query).extend_pairs(self.region.iter().map(|region| ("region", region)));
        if query.iter().all(|(key, _)| *key != "namespace") {
            pairs.append_pair("namespace", &self.namespace);
        }
        self.transport.url(&format!("{path}?{}", pairs.finish()))
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        query: Query<'_>,
        body: Option<&Value>,
    ) -> Result<Bytes> {
        let exchange = async {
            let (head, body) = self.send(&method, path, query, body).await?.into_parts();
            Ok((head.status, Limited::new(body, MAX_RESPONSE_BYTES).collect().await?.to_bytes()))
        };
        let answer = timeout(CALL_TIMEOUT, exchange).await.map_err(Failure::from).flatten();
        let call = format!("{method} {path}");
        match answer.map_err(|why| self.unreachable(&why))? {
            (code, body) if code.is_success() => Ok(body),
            (StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED, _) => Err(Error::Forbidden(call)),
            // The body of a conflict is the variable, which may be secret, so the error omits it.
            (StatusCode::CONFLICT, _) => Err(Error::Conflict),
            (code, body) => Err(Error::Refused {
                call,
                code: code.as_u16(),
                message: excerpt(&String::from_utf8_lossy(&body)),
            }),
        }
    }

    async fn get<T: DeserializeOwned>(&self, path: &str, query: Query<'_>) -> Result<T> {
        let body = self.call(Method::GET, path, query, None).await?;
        serde_json::from_slice(&body).map_err(|error| Error::BadAnswer(path.to_owned(), error))
    }

    /// Returns `None` only if Nomad answers 404.
    async fn find<T: DeserializeOwned>(&self, path: &str, query: Query<'_>) -> Result<Option<T>> {
        match self.get(path, query).await {
            Err(Error::Refused { code: 404, .. }) => Ok(None),
            found => found,
        }
    }

    async fn list<T: DeserializeOwned>(&self, path: &str, query: Query<'_>) -> Result<Vec<T>> {
        self.get(path, query).await.map(Option::unwrap_or_default)
    }

    /// Calls `wake` for each event of a node or of a Holdfast service, until the stream ends.
    pub async fn follow_events(&self, wake: impl Fn()) -> Error {
        let follow = async {
            let topics = [("topic", "Node"), ("topic", "Service")];
            let request = self.send(&Method::GET, "/v1/event/stream", &topics, None);
            let (head, mut body) = timeout(STREAM_IDLE_TIMEOUT, request).await??.into_parts();
            while head.status.is_success()
                && let Some(frame) = timeout(STREAM_IDLE_TIMEOUT, body.frame()).await?
            {
                if frame?.data_ref().is_some_and(|data| !matches!(data.trim_ascii(), b"{}" | b"")) {
                    wake();
                }
            }
            Err::<std::convert::Infallible, Failure>(
                format!("its events ended ({})", head.status).into(),
            )
        };
        let Err(why) = follow.await;
        self.unreachable(&why)
    }
}
