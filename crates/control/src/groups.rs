//! This module sends the calls about a group snapshot to the one node that has all of its members.

use holdfast_csi::v1::group_controller_client::GroupControllerClient;
use holdfast_csi::v1::*;
use holdfast_peer::{CallResult, Cause};
use tonic::Response;
use tonic::transport::Channel;

use crate::AgentClient;

/// Returns the agent that has all of the volumes, each of which is given by the name that the user
/// knows it by.
pub fn common_holder(volumes: &[(String, AgentClient)]) -> CallResult<AgentClient> {
    let Some((first, holder)) = volumes.first() else {
        return Err(Cause::Invalid.error(holdfast_model::BadGroup::Empty));
    };
    match volumes.iter().find(|(_, other)| other.node != holder.node) {
        None => Ok(holder.clone()),
        Some((second, other)) => Err(Cause::Refused.error(format!(
            "{first} is on {} and {second} is on {}, and only the volumes of one node can be taken \
             at one instant; take a group snapshot for each node",
            holder.node, other.node
        ))),
    }
}

impl AgentClient {
    fn groups(&self) -> GroupControllerClient<Channel> {
        GroupControllerClient::new(self.channel.clone())
    }

    /// An agent that lacks the service answers with a code, and no message.
    async fn answer_about_group<T>(
        &self,
        call: impl Future<Output = tonic::Result<Response<T>>>,
    ) -> CallResult<T> {
        self.answer(call).await.map_err(|error| match error.cause {
            Cause::Unsupported => Cause::Refused.error(format!(
                "the agent on {} is of a release without group snapshots; upgrade it",
                self.node
            )),
            _ => error,
        })
    }

    pub async fn create_group(
        &self,
        request: CreateVolumeGroupSnapshotRequest,
    ) -> CallResult<CreateVolumeGroupSnapshotResponse> {
        self.answer_about_group(self.groups().create_volume_group_snapshot(request)).await
    }

    pub async fn get_group(
        &self,
        request: GetVolumeGroupSnapshotRequest,
    ) -> CallResult<GetVolumeGroupSnapshotResponse> {
        self.answer_about_group(self.groups().get_volume_group_snapshot(request)).await
    }

    /// The agent refuses if `snapshot_ids` is neither empty nor the list of the group's members.
    pub async fn delete_group(&self, id: &str, snapshot_ids: Vec<String>) -> CallResult<()> {
        let request = DeleteVolumeGroupSnapshotRequest {
            group_snapshot_id: id.into(),
            snapshot_ids,
            ..Default::default()
        };
        self.answer_about_group(self.groups().delete_volume_group_snapshot(request)).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use tonic::service::Routes;
    use tonic::transport::Endpoint;

    use super::*;

    #[tokio::test]
    async fn an_agent_that_lacks_the_service_is_named_with_the_fix() {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("agent");
        let listener = tokio::net::UnixListener::bind(&socket).unwrap();
        tokio::spawn(holdfast_csi::serve_grpc(Routes::default(), listener, std::future::pending()));
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).unwrap();
        let unused_address = ([0; 4], 0).into();
        let agent =
            AgentClient::new("old", unused_address, Default::default(), endpoint.connect_lazy());
        let error = agent.create_group(Default::default()).await.unwrap_err();
        assert_eq!(
            error.message,
            "the agent on old is of a release without group snapshots; upgrade it"
        );
        assert!(!error.is_uncertain());
    }
}
