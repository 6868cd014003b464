//! This module prints the output of `doctor`.

use holdfast_control::report::NodeFinding;

use super::Output;
use super::tables::facts;
use crate::{Error, Result};

fn describe(NodeFinding { node, finding, pod_name }: &NodeFinding) -> String {
    let lines = [
        (if finding.fixed { "Fixed" } else { "Finding" }, &finding.kind),
        ("Node", node),
        ("Subject", &finding.subject),
        ("Pod", if pod_name.is_empty() { &finding.pod } else { pod_name }),
        ("Driver", &finding.driver),
        ("Volume", &finding.volume),
        ("Identity", &finding.source),
        ("Evidence", &finding.evidence),
        ("Remedy", &finding.remedy),
    ];
    facts(
        lines.map(|(label, value)| (label, Some(value.clone()).filter(|value| !value.is_empty()))),
    )
}

impl Output {
    /// Prints the findings, and fails if any is not fixed.
    pub fn findings(self, findings: &[NodeFinding]) -> Result<()> {
        self.render(&findings, |findings| match findings {
            [] => "No findings.".to_owned(),
            _ => findings.iter().map(describe).collect::<Vec<_>>().join("\n\n"),
        })?;
        match findings.iter().filter(|found| !found.finding.fixed).count() {
            0 => Ok(()),
            count => Err(Error::Findings(count)),
        }
    }
}
