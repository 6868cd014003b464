//! This module gathers the nodes' findings for `kubectl holdfast doctor`.

use holdfast_control::report::{FINDINGS_PATH, NodeFinding};
use holdfast_csi::topology::pool_of_key;
use holdfast_peer::proto::Finding;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::ListParams;

use super::Overview;
use crate::api;
use crate::demand::name_pods;
use crate::error::Result;

impl Overview {
    /// Returns what `holdfast doctor` finds on every node that has an agent, or should have one.
    pub async fn findings(&self, node: Option<&str>) -> Result<Vec<NodeFinding>> {
        self.require_node(node).await?;
        // The report comes first, or an agent that starts meanwhile would pass for examined.
        let report = self.report().await?;
        let mut findings: Vec<NodeFinding> = self.ask_controller(FINDINGS_PATH).await?;
        let unexamined = |object: Node| {
            let name = object.name_any();
            let is_due =
                node == Some(&name) || object.labels().keys().any(|key| pool_of_key(key).is_some());
            let remedy = "see why with `kubectl describe` on the agent's Pod or DaemonSet";
            (is_due && report.iter().all(|one| one.name != name)).then(|| NodeFinding {
                finding: Finding::new("not-examined", &name, "no agent runs on the node", remedy),
                node: name,
                pod_name: String::new(),
            })
        };
        match api::list_all(&self.0, unexamined).await {
            Ok(more) => findings.extend(more),
            // The agents' own findings need no right to list Nodes.
            Err(error) if error.has_status(403) => {}
            Err(error) => return Err(error),
        }
        findings.retain(|found| node.is_none_or(|node| node == found.node));
        name_pods(&self.0, ListParams::default(), &mut findings).await;
        Ok(findings)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use holdfast_control::report::REPORT_PATH;
    use serde_json::json;

    use super::*;
    use crate::names::NAMESPACE_ANNOTATION;

    /// Returns a cluster of one node, whose agent starts after this many calls to the controller.
    fn cluster(mut calls_before_start: usize) -> Overview {
        let server = tower::service_fn(move |request: http::Request<_>| {
            let (path, has_agent) = (request.uri().path(), calls_before_start == 0);
            let node = json!({"metadata": {"name": "a"}});
            let answer = if path.contains("/proxy/") {
                calls_before_start = calls_before_start.saturating_sub(1);
                json!(Vec::from_iter(
                    (has_agent && path.ends_with(REPORT_PATH)).then(|| json!({"name": "a"}))
                ))
            } else if path.contains("/csidrivers/") {
                json!({"metadata": {"annotations": {NAMESPACE_ANNOTATION: "holdfast"}}})
            } else if path.ends_with("/nodes") {
                json!({"metadata": {}, "items": [node]})
            } else {
                node
            };
            let body = kube::client::Body::from(answer.to_string().into_bytes());
            std::future::ready(Ok::<_, Infallible>(http::Response::new(body)))
        });
        Overview(kube::Client::new(server, "default"))
    }

    #[tokio::test]
    async fn a_node_is_sound_only_if_its_agent_ran_before_the_findings_were_gathered() {
        for (calls_before_start, expected) in [(0, 0), (1, 1), (2, 1)] {
            let findings = cluster(calls_before_start).findings(Some("a")).await.unwrap();
            let unexamined = findings.iter().filter(|found| found.finding.kind == "not-examined");
            assert_eq!(unexamined.count(), expected, "{calls_before_start}");
        }
    }
}
