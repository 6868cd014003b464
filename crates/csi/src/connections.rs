//! This module serves HTTP and gRPC on a bounded number of connections.
//!
//! A connection costs a file descriptor, and a client may open any number and send nothing. An idle
//! connection is therefore closed after a minute, or sooner if a new one needs its slot.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::serve::Listener;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout_at};
use tower::ServiceExt;

const MAX_CONNECTIONS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// A new connection has this long to send its request, and a used one to deliver its response.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Activity {
    requests: usize,
    /// This is when the connection was made, or when a request last began or ended.
    since: Instant,
}

impl Activity {
    fn idle_since(self) -> Option<Instant> {
        (self.requests == 0).then_some(self.since)
    }
}

/// This guard counts a request as active until it is dropped.
struct InProgress(watch::Sender<Activity>);

impl InProgress {
    fn begin(activity: watch::Sender<Activity>) -> Self {
        activity.send_modify(|now| now.requests = now.requests.saturating_add(1));
        Self(activity)
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        self.0.send_modify(|now| {
            *now = Activity { requests: now.requests.saturating_sub(1), since: Instant::now() }
        });
    }
}

struct Connection {
    activity: watch::Receiver<Activity>,
    task: JoinHandle<()>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Returns the stream of connections that a listener accepts.
pub fn accepted<L: Listener>(listener: L) -> impl Stream<Item = L::Io> {
    stream::unfold(listener, |mut listener| async { Some((listener.accept().await.0, listener)) })
}

/// Serves until `stop` completes and the requests in progress have been answered. The value that
/// `describe` returns for a connection is added to each of its requests as an extension.
pub async fn serve<T, D>(
    incoming: impl Stream<Item = T>,
    routes: Router,
    describe: fn(&T) -> D,
    stop: impl Future<Output = ()>,
) where
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    D: Clone + Send + Sync + 'static,
{
    let (mut open, closing) = (Vec::new(), watch::Sender::new(false));
    let accept = async {
        let mut incoming = pin!(incoming);
        while let Some(io) = incoming.next().await {
            free_slot(&mut open).await;
            let (sender, activity) =
                watch::channel(Activity { requests: 0, since: Instant::now() });
            let routes = (routes.clone(), describe(&io));
            let task = tokio::spawn(serve_connection(io, routes, sender, closing.subscribe()));
            open.push(Connection { activity, task });
        }
    };
    tokio::select! {
        () = accept => {}
        () = stop => {}
    }
    closing.send_replace(true);
    closing.closed().await;
}

/// Waits for a free slot. At the limit, it closes the connection that has been idle for longest.
async fn free_slot(open: &mut Vec<Connection>) {
    loop {
        open.retain(|connection| !connection.task.is_finished());
        if open.len() < MAX_CONNECTIONS {
            return;
        }
        let idle_since = |connection: &Connection| connection.activity.borrow().idle_since();
        let idle = open.iter().enumerate().filter_map(|(at, one)| Some((idle_since(one)?, at)));
        match idle.min().filter(|(since, _)| since.elapsed() >= GRACE_PERIOD) {
            Some((_, at)) => drop(open.swap_remove(at)),
            None => sleep(Duration::from_millis(10)).await,
        }
    }
}

async fn serve_connection<D: Clone + Send + Sync + 'static>(
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    (routes, description): (Router, D),
    activity: watch::Sender<Activity>,
    mut closing: watch::Receiver<bool>,
) {
    let mut watched = activity.subscribe();
    let service = tower::service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(description.clone());
        let in_progress = InProgress::begin(activity.clone());
        routes.clone().oneshot(request).inspect(|_| drop(in_progress))
    });
    let builder = Builder::new(TokioExecutor::new());
    let mut connection =
        pin!(builder.serve_connection(TokioIo::new(io), TowerToHyperService::new(service)));
    tokio::select! {
        _ = &mut connection => return,
        () = idle_for(&mut watched, IDLE_TIMEOUT) => {}
        _ = closing.changed() => {}
    }
    // The client may have sent a request that has not been read yet.
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = sleep(GRACE_PERIOD).then(|()| idle_for(&mut watched, GRACE_PERIOD)) => {}
    }
}

async fn idle_for(activity: &mut watch::Receiver<Activity>, duration: Duration) {
    loop {
        let idle_since = activity.borrow_and_update().idle_since();
        let changed = match idle_since.and_then(|since| since.checked_add(duration)) {
            Some(end) => timeout_at(end, activity.changed()).await.ok(),
            None => Some(activity.changed().await),
        };
        if !matches!(changed, Some(Ok(()))) {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_connection_is_closed_and_a_slow_request_is_answered() {
        let slow = axum::routing::get(|| sleep(IDLE_TIMEOUT * 10).map(|()| "late"));
        let [(mut silent, one), (mut asking, other)] = [4096; 2].map(tokio::io::duplex);
        let incoming = stream::iter([one, other]).chain(stream::pending());
        let routes = Router::new().route("/", slow);
        tokio::spawn(serve(incoming, routes, |_| (), std::future::pending()));
        asking.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        silent.write_all(b"GET / HT").await.unwrap();

        let (began, mut answer) = (Instant::now(), String::new());
        silent.read_to_string(&mut answer).await.unwrap();
        assert!(answer.is_empty() && (IDLE_TIMEOUT..IDLE_TIMEOUT * 2).contains(&began.elapsed()));
        asking.read_to_string(&mut answer).await.unwrap();
        assert!(answer.ends_with("late"), "{answer}");
    }
}
