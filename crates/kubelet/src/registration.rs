//! This module registers with kubelet, which queries each socket that appears in
//! `plugins_registry`.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_csi::DRIVER_NAME;
use holdfast_engine::Engine;
use holdfast_host::{files, socket};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::pluginregistration::registration_server::{self, RegistrationServer};
use crate::pluginregistration::*;

const POLL_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotRegistered {
    #[error("kubelet has not asked about {0:?} yet; check that it runs, and check --kubelet-dir")]
    Waiting(PathBuf),
    #[error("kubelet refused to register Holdfast: {0}")]
    Refused(String),
    #[error("cannot register with kubelet: {0}; check --kubelet-dir")]
    NoSocket(String),
}

/// Returns the path at which kubelet expects a driver's socket, and so can certainly reach it.
pub fn default_endpoint(kubelet_directory: &Path) -> PathBuf {
    kubelet_directory.join("plugins").join(DRIVER_NAME).join("csi.sock")
}

#[derive(Clone)]
pub struct Registration {
    socket: PathBuf,
    endpoint: PathBuf,
    state: watch::Sender<Result<(), NotRegistered>>,
}

impl Registration {
    /// Both paths must be the same here as they are for kubelet.
    pub fn new(kubelet_directory: &Path, endpoint: &Path) -> Self {
        // Kubelet sends this path as the HTTP/2 authority, which parses only if it has an `@`.
        let socket = kubelet_directory.join(format!("plugins_registry/{DRIVER_NAME}@reg.sock"));
        let state = watch::Sender::new(Err(NotRegistered::Waiting(socket.clone())));
        Self { socket, endpoint: endpoint.to_owned(), state }
    }

    /// Returns the outcome of the latest attempt to register.
    pub fn check(&self) -> Result<(), NotRegistered> {
        self.state.borrow().clone()
    }

    /// Registers, and registers again whenever the registration has failed or gone stale. The CSI
    /// socket must be listening already. Dropping the future deregisters.
    pub async fn maintain(&self, engine: Arc<Engine>) -> Infallible {
        loop {
            if let Err(error) = self.serve_socket(&engine).await {
                tracing::error!(%error, "not registered");
                let _previous =
                    self.state.send_replace(Err(NotRegistered::NoSocket(error.to_string())));
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Serves one socket, until a new one is needed to make kubelet ask again.
    async fn serve_socket(
        &self,
        engine: &Arc<Engine>,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let pools = || {
            let engine = Arc::clone(engine);
            tokio::task::spawn_blocking(move || engine.pool_uuids())
        };
        // Kubelet reads the topology only when it registers a driver.
        let registered_pools = pools().await?;
        let listener = UnixListener::from_std(socket::listen_privately(&self.socket)?)?;
        let _removal = RemoveOnDrop(&self.socket);
        let _previous = self.state.send_replace(Err(NotRegistered::Waiting(self.socket.clone())));
        let routes = Routes::new(RegistrationServer::new(self.clone()));
        let server = holdfast_csi::serve_grpc(routes, listener, std::future::pending());
        tokio::pin!(server);
        loop {
            tokio::select! {
                () = &mut server => return Ok(()),
                () = tokio::time::sleep(POLL_INTERVAL) => {}
            }
            if matches!(self.check(), Err(NotRegistered::Refused(_)))
                || files::kind(&self.socket)?.is_none()
                || pools().await?.iter().any(|pool| !registered_pools.contains(pool))
            {
                return Ok(());
            }
        }
    }
}

struct RemoveOnDrop<'a>(&'a Path);

impl Drop for RemoveOnDrop<'_> {
    fn drop(&mut self) {
        if let Err(error) = files::remove_file(self.0) {
            tracing::warn!(%error, "the registration socket stays until the next start");
        }
    }
}

#[tonic::async_trait]
impl registration_server::Registration for Registration {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "CSIPlugin".to_owned(),
            name: DRIVER_NAME.to_owned(),
            endpoint: self.endpoint.to_string_lossy().into_owned(),
            // Kubelet uses this version string for every CSI 1.x.
            supported_versions: vec!["1.0.0".to_owned()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        let state = if plugin_registered { Ok(()) } else { Err(NotRegistered::Refused(error)) };
        match &state {
            Ok(()) => tracing::info!("registered with kubelet"),
            Err(error) => tracing::error!(%error, "not registered"),
        }
        let _previous = self.state.send_replace(state);
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
