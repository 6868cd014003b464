//! What mount recovery asks of the controller, and tells it.

use std::time::Duration;

use super::controller_link::{ControllerLink, bounded};
use crate::CallResult;
use crate::proto::workloads_client::WorkloadsClient;
use crate::proto::{Demand, DemandRequest, NodeNews};

const DEMAND_LIMIT: Duration = Duration::from_secs(10);
const TELL_LIMIT: Duration = Duration::from_secs(2);

impl ControllerLink {
    pub async fn ask_demand(&self, hashes: Vec<String>) -> CallResult<Demand> {
        let request = DemandRequest { node: self.node.clone(), hashes };
        let call = async { WorkloadsClient::new(self.connect().await?).read(request).await };
        bounded(DEMAND_LIMIT, call).await
    }

    /// Logs it, and makes it an event of the node's if the controller can be reached.
    pub async fn tell(&self, reason: &str, message: String) {
        tracing::warn!(reason, "{}", message.escape_debug());
        let news = NodeNews { node: self.node.clone(), reason: reason.to_owned(), message };
        let call = async { WorkloadsClient::new(self.connect().await?).tell(news).await };
        if let Err(status) = bounded(TELL_LIMIT, call).await {
            tracing::info!(error = status.message, "an event was not written");
        }
    }
}
