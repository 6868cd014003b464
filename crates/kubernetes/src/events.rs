//! Events are written in the background, so that no volume waits for one.

use std::convert::Infallible;
use std::time::Duration;

use holdfast_csi::DRIVER_NAME;
use holdfast_host::ExpiringMap;
use k8s_openapi::api::core::v1::{Event, Node, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PostParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::mpsc;

use crate::api::{self, Object};
use crate::error::Result;

const MAX_WAITING: usize = 2048;
const MAX_MESSAGE_CHARS: usize = 1000;
const MIN_REPEAT_INTERVAL: Duration = Duration::from_secs(60);
/// This is less than the hour for which the API server keeps an event.
const COUNT_REPEATS_FOR: Duration = Duration::from_secs(20 * 60);

pub struct Pending {
    subject: ObjectReference,
    kind: &'static str,
    reason: &'static str,
    message: String,
}

#[derive(Clone)]
pub struct Events(mpsc::Sender<Pending>);

impl Events {
    /// Returns the handle, and the future that writes its events.
    pub fn new(client: Client) -> (Self, impl Future<Output = Infallible>) {
        let (sender, queue) = mpsc::channel(MAX_WAITING);
        (Self(sender), write_all(client, queue))
    }

    pub fn normal(&self, subject: &impl Object, reason: &'static str, message: impl ToString) {
        self.send(subject, "Normal", reason, &message.to_string());
    }

    pub fn warning(&self, subject: &impl Object, reason: &'static str, message: impl ToString) {
        self.send(subject, "Warning", reason, &message.to_string());
    }

    fn send(&self, subject: &impl Object, kind: &'static str, reason: &'static str, message: &str) {
        let subject = subject.object_ref(&());
        let message = message.chars().take(MAX_MESSAGE_CHARS).collect();
        if self.0.try_send(Pending { subject, kind, reason, message }).is_err() {
            tracing::debug!(reason, "too many events are waiting; one is dropped");
        }
    }
}

/// Writes a warning, and returns once it is stored.
pub async fn warn_now(
    client: &Client,
    subject: &impl Object,
    reason: &'static str,
    message: String,
) -> Result<()> {
    let pending = Pending { subject: subject.object_ref(&()), kind: "Warning", reason, message };
    write(client, &pending, None).await.map(drop)
}

/// This is the last event that was written for one object and reason.
#[derive(Clone)]
struct Written {
    name: String,
    message: String,
    count: u32,
}

async fn write_all(client: Client, mut queue: mpsc::Receiver<Pending>) -> Infallible {
    let written: ExpiringMap<_, Written> = ExpiringMap::default();
    while let Some(pending) = queue.recv().await {
        let topic = (pending.subject.uid.clone(), pending.reason);
        let earlier = written
            .get_with_time_left(&topic)
            .filter(|(earlier, _)| earlier.message == pending.message);
        let is_recent = |left| COUNT_REPEATS_FOR.saturating_sub(left) < MIN_REPEAT_INTERVAL;
        if pending.kind == "Warning" && earlier.as_ref().is_some_and(|(_, left)| is_recent(*left)) {
            continue;
        }
        let ObjectReference { namespace, name, .. } = &pending.subject;
        tracing::info!(namespace, name, reason = pending.reason, "{}", pending.message);
        written.remove(&topic);
        match write(&client, &pending, earlier.map(|(earlier, _)| earlier)).await {
            Ok(event) if pending.kind == "Warning" => {
                written.insert(topic, event, COUNT_REPEATS_FOR)
            }
            Ok(_) => {}
            Err(error) => tracing::info!(%error, "an event was not written"),
        }
    }
    std::future::pending().await
}

async fn write(client: &Client, pending: &Pending, earlier: Option<Written>) -> Result<Written> {
    let Pending { subject, kind, reason, message } = pending;
    let namespace = subject.namespace.as_deref().unwrap_or("default");
    let events = Api::<Event>::namespaced(client.clone(), namespace);
    let now = Time(Timestamp::now());
    if let Some(earlier) = earlier {
        let count = earlier.count.saturating_add(1);
        let again = Patch::Merge(json!({"count": count, "lastTimestamp": now}));
        events.patch(&earlier.name, &api::as_controller(), &again).await?;
        return Ok(Written { count, ..earlier });
    }
    // Timestamps have whole seconds, so the name gives the order within a second.
    let name = format!("holdfast.{:x}", now.0.as_nanosecond());
    let event = json!({
        "metadata": {"name": name},
        "involvedObject": subject,
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": DRIVER_NAME},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    events.create(&PostParams::default(), &serde_json::from_value(event)?).await?;
    Ok(Written { name, message: message.clone(), count: 1 })
}

/// Returns a Node as the subject of events. Its UID is its name, since `kubectl describe node`
/// looks for events by that.
pub fn node(name: &str) -> Node {
    let name = Some(name.to_owned());
    let metadata = ObjectMeta { uid: name.clone(), name, ..ObjectMeta::default() };
    Node { metadata, ..Node::default() }
}
