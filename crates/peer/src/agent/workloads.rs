//! Mount recovery uses these calls to ask the controller about workloads, and to emit events.

use std::time::Duration;

use super::controller_link::{ControllerLink, with_timeout};
use crate::CallResult;
use crate::proto::workloads_client::WorkloadsClient;
use crate::proto::{Demand, DemandRequest, NodeNews};

const DEMAND_TIMEOUT: Duration = Duration::from_secs(10);
const EVENT_TIMEOUT: Duration = Duration::from_secs(2);

impl ControllerLink {
    pub async fn ask_demand(&self, hashes: Vec<String>) -> CallResult<Demand> {
        let request = DemandRequest { node: self.node.clone(), hashes };
        let call = async { WorkloadsClient::new(self.connect().await?).read(request).await };
        with_timeout(DEMAND_TIMEOUT, call).await
    }

    /// Logs the message, and emits it as an event on the node if the controller can be reached.
    pub async fn emit(&self, reason: &str, message: String) {
        tracing::warn!(reason, "{}", message.escape_debug());
        let event = NodeNews { node: self.node.clone(), reason: reason.to_owned(), message };
        let call = async { WorkloadsClient::new(self.connect().await?).tell(event).await };
        if let Err(error) = with_timeout(EVENT_TIMEOUT, call).await {
            tracing::info!(error = error.message, "an event was not written");
        }
    }
}
