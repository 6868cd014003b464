//! A running `holdfast node`, and a blocking client for it.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::sync::Mutex;

use rustix::process::{Pid, Signal, kill_process};
use tokio::runtime::Runtime;
use tonic::transport::{Channel, Endpoint};

use super::controller_client::ControllerClient;
use super::group_controller_client::GroupControllerClient;
use super::identity_client::IdentityClient;
use super::node_client::NodeClient;
use super::*;

pub struct Agent<'a> {
    pub node: &'a Node,
    pub runtime: Runtime,
    launcher: Mutex<Vec<String>>,
    process: Mutex<Option<Background>>,
}

type Condition = Box<dyn Fn(&Node) -> bool>;

thread_local! {
    static GIVE_UP: RefCell<Option<Condition>> = const { RefCell::new(None) };
}

/// Hangs up in the middle of the call that `call` makes, once `when` holds.
pub fn giving_up<T>(when: impl Fn(&Node) -> bool + 'static, call: impl FnOnce() -> T) -> T {
    GIVE_UP.set(Some(Box::new(when)));
    call()
}

fn new_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

macro_rules! calls {
    ($($client:ident $method:ident($request:ty) -> $response:ty;)*) => {
        $(pub fn $method(&self, request: $request) -> tonic::Result<$response> {
            let call = async { $client::new(self.channel()).$method(request).await };
            self.finish(call).map(tonic::Response::into_inner)
        })*
    };
}

impl<'a> Agent<'a> {
    pub fn start(node: &'a Node, launcher: &[&str]) -> Self {
        let runtime = new_runtime();
        let agent = Self { node, runtime, launcher: Mutex::default(), process: Mutex::default() };
        agent.restart_with(launcher);
        agent
    }

    pub fn restart_with(&self, launcher: &[&str]) {
        *self.launcher.lock().unwrap() = launcher.iter().map(ToString::to_string).collect();
        self.restart();
    }

    pub fn restart(&self) {
        assert!(self.try_restart(), "the agent ended at its start");
    }

    /// Kills the agent, starts another, and tells whether that one came to serve.
    pub fn try_restart(&self) -> bool {
        self.kill();
        let launcher = self.launcher.lock().unwrap();
        let launcher: Vec<_> = launcher.iter().map(String::as_str).collect();
        let log = File::options().create(true).append(true).open(self.node.path("agent.log"));
        let child = self.node.command(&launcher).arg("node").stderr(log.unwrap()).spawn();
        let mut process = Background(child.unwrap());
        wait_until("the agent serves", || {
            self.is_serving() || process.0.try_wait().unwrap().is_some()
        });
        self.process.lock().unwrap().replace(process);
        self.is_serving()
    }

    pub fn kill(&self) {
        self.process.lock().unwrap().take();
        // In a PID namespace of its own, the agent ends a moment after its launcher.
        wait_until("the agent has ended", || !self.is_serving());
    }

    fn is_serving(&self) -> bool {
        UnixStream::connect(self.node.path("csi.sock")).is_ok()
    }

    pub fn terminate(&self) -> ExitStatus {
        let mut process = self.process.lock().unwrap().take().unwrap();
        kill_process(Pid::from_child(&process.0), Signal::TERM).unwrap();
        process.0.wait().unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.node.path("agent.log")).unwrap()
    }

    fn finish<T>(&self, call: impl Future<Output = tonic::Result<T>>) -> tonic::Result<T> {
        let when = GIVE_UP.take();
        let give_up = async {
            let Some(when) = when else { return std::future::pending().await };
            while !when(self.node) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        // The connection closes with the runtime.
        new_runtime().block_on(async {
            tokio::select! {
                answer = call => answer,
                () = give_up => Err(tonic::Status::cancelled("given up")),
            }
        })
    }

    /// With the launchers that replace themselves, that of the agent.
    pub fn process_id(&self) -> u32 {
        self.process.lock().unwrap().as_ref().unwrap().0.id()
    }

    /// Call it within the runtime.
    pub fn channel(&self) -> Channel {
        let socket = format!("unix://{}", self.node.path("csi.sock").display());
        Endpoint::from_shared(socket).unwrap().connect_lazy()
    }

    calls! {
        IdentityClient probe(ProbeRequest) -> ProbeResponse;
        ControllerClient create_volume(CreateVolumeRequest) -> CreateVolumeResponse;
        ControllerClient delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse;
        ControllerClient list_volumes(ListVolumesRequest) -> ListVolumesResponse;
        ControllerClient get_capacity(GetCapacityRequest) -> GetCapacityResponse;
        ControllerClient controller_get_volume(ControllerGetVolumeRequest)
            -> ControllerGetVolumeResponse;
        ControllerClient controller_expand_volume(ControllerExpandVolumeRequest)
            -> ControllerExpandVolumeResponse;
        ControllerClient controller_modify_volume(ControllerModifyVolumeRequest)
            -> ControllerModifyVolumeResponse;
        ControllerClient validate_volume_capabilities(ValidateVolumeCapabilitiesRequest)
            -> ValidateVolumeCapabilitiesResponse;
        ControllerClient create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse;
        ControllerClient delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse;
        ControllerClient list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
        GroupControllerClient create_volume_group_snapshot(CreateVolumeGroupSnapshotRequest)
            -> CreateVolumeGroupSnapshotResponse;
        GroupControllerClient delete_volume_group_snapshot(DeleteVolumeGroupSnapshotRequest)
            -> DeleteVolumeGroupSnapshotResponse;
        GroupControllerClient get_volume_group_snapshot(GetVolumeGroupSnapshotRequest)
            -> GetVolumeGroupSnapshotResponse;
        NodeClient node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse;
        NodeClient node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse;
        NodeClient node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse;
        NodeClient node_unpublish_volume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse;
        NodeClient node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
        NodeClient node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
        NodeClient node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse;
    }
}

impl Drop for Agent<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("{}", lines[lines.len().saturating_sub(12)..].join("\n"));
        }
    }
}
