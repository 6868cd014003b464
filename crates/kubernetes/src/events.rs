//! Events, written in the background so that no volume waits for one.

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
const MAX_MESSAGE_LETTERS: usize = 1000;
const REPEAT_AT_MAX_EVERY: Duration = Duration::from_secs(60);
/// Less than the hour for which the API server keeps an event.
const COUNT_REPEATS_FOR: Duration = Duration::from_secs(20 * 60);

pub struct Note {
    subject: ObjectReference,
    kind: &'static str,
    reason: &'static str,
    message: String,
}

#[derive(Clone)]
pub struct Events(mpsc::Sender<Note>);

impl Events {
    /// With what writes them.
    pub fn new(client: Client) -> (Self, impl Future<Output = Infallible>) {
        let (sender, notes) = mpsc::channel(MAX_WAITING);
        (Self(sender), write_all(client, notes))
    }

    pub fn normal(&self, subject: &impl Object, reason: &'static str, message: impl ToString) {
        self.send(subject.object_ref(&()), "Normal", reason, &message.to_string());
    }

    pub fn warning(&self, subject: &impl Object, reason: &'static str, message: impl ToString) {
        self.send(subject.object_ref(&()), "Warning", reason, &message.to_string());
    }

    fn send(
        &self,
        subject: ObjectReference,
        kind: &'static str,
        reason: &'static str,
        message: &str,
    ) {
        let message = message.chars().take(MAX_MESSAGE_LETTERS).collect();
        if self.0.try_send(Note { subject, kind, reason, message }).is_err() {
            tracing::debug!(reason, "too many events are waiting; one is dropped");
        }
    }
}

/// Returns once it is stored.
pub async fn warn_now(
    client: &Client,
    subject: &impl Object,
    reason: &'static str,
    message: String,
) -> Result<()> {
    write(
        client,
        &Note { subject: subject.object_ref(&()), kind: "Warning", reason, message },
        None,
    )
    .await
    .map(drop)
}

/// The last event about an object for a reason.
#[derive(Clone)]
struct Written {
    name: String,
    message: String,
    count: u32,
}

async fn write_all(client: Client, mut notes: mpsc::Receiver<Note>) -> Infallible {
    let written: ExpiringMap<_, Written> = ExpiringMap::default();
    while let Some(note) = notes.recv().await {
        let topic = (note.subject.uid.clone(), note.reason);
        let earlier = written
            .get_with_time_left(&topic)
            .filter(|(earlier, _)| earlier.message == note.message);
        let is_recent = |left| COUNT_REPEATS_FOR.saturating_sub(left) < REPEAT_AT_MAX_EVERY;
        if note.kind == "Warning" && earlier.as_ref().is_some_and(|(_, left)| is_recent(*left)) {
            continue;
        }
        let ObjectReference { namespace, name, .. } = &note.subject;
        tracing::info!(namespace, name, reason = note.reason, "{}", note.message);
        written.remove(&topic);
        match write(&client, &note, earlier.map(|(earlier, _)| earlier)).await {
            Ok(event) if note.kind == "Warning" => written.insert(topic, event, COUNT_REPEATS_FOR),
            Ok(_) => {}
            Err(error) => tracing::info!(%error, "an event was not written"),
        }
    }
    std::future::pending().await
}

async fn write(client: &Client, note: &Note, earlier: Option<Written>) -> Result<Written> {
    let Note { subject, kind, reason, message } = note;
    let namespace = subject.namespace.as_deref().unwrap_or("default");
    let (events, now) =
        (Api::<Event>::namespaced(client.clone(), namespace), Time(Timestamp::now()));
    if let Some(earlier) = earlier {
        let count = earlier.count.saturating_add(1);
        let again = Patch::Merge(json!({"count": count, "lastTimestamp": now}));
        events.patch(&earlier.name, &api::as_controller(), &again).await?;
        return Ok(Written { count, ..earlier });
    }
    // Times have whole seconds, so the name tells the order within one.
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

/// `kubectl describe node` finds the events whose UID is the node's name.
pub fn node(name: &str) -> Node {
    let name = Some(name.to_owned());
    Node {
        metadata: ObjectMeta { uid: name.clone(), name, ..ObjectMeta::default() },
        ..Node::default()
    }
}
