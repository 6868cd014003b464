//! The agent's loop: it reports what kubelet has forgotten, and cleans up where it may.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use holdfast_csi::DRIVER_NAME;
use holdfast_peer::agent::ControllerLink;
use holdfast_peer::proto::Finding;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::cleanup::clean_up;
use crate::error::Result;
use crate::orphans::{Obstacle, Orphan};
use crate::survey::Survey;

const PAUSES: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(60);
/// Longer than kubelet's longest pause between two attempts at a teardown.
const KUBELET_RETRIES_WITHIN: Duration = Duration::from_secs(150);

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// If not, the agent only reports.
    pub is_enabled: bool,
    pub grace_period: Duration,
    /// Whose volumes to clean up, besides Holdfast's.
    pub drivers: Vec<String>,
}

impl Default for Policy {
    fn default() -> Self {
        Self { is_enabled: true, grace_period: Duration::from_secs(120), drivers: Vec::new() }
    }
}

impl Policy {
    pub(crate) fn covers(&self, orphan: &Orphan) -> bool {
        let is_named =
            |driver: &String| self.drivers.iter().any(|named| named.eq_ignore_ascii_case(driver));
        orphan
            .volume
            .driver
            .as_ref()
            .is_some_and(|driver| driver == DRIVER_NAME || is_named(driver))
    }
}

/// When each thing was first seen, of those that every look since has shown.
#[derive(Default)]
struct Ages {
    earlier: HashMap<String, Instant>,
    now: HashMap<String, Instant>,
}

impl Ages {
    /// From the end of the first look to the start of this one. `None` the first time.
    fn see(&mut self, key: String, began: Instant) -> Option<Duration> {
        let first = self.earlier.get(&key).copied();
        self.now.insert(key, first.unwrap_or_else(Instant::now));
        first.map(|first| began.saturating_duration_since(first))
    }
}

type Counts = Family<[(&'static str, String); 2], Counter>;

pub struct Sweeper {
    root: PathBuf,
    policy: Policy,
    controller_link: ControllerLink,
    ages: Ages,
    /// So that what stays as it is makes one event.
    told: HashSet<String>,
    still_true: HashSet<String>,
    findings: Counts,
    recoveries: Counts,
    orphans: Gauge,
}

impl Sweeper {
    pub fn new(
        root: PathBuf,
        policy: Policy,
        controller_link: ControllerLink,
        registry: &mut Registry,
    ) -> Self {
        let (ages, told, still_true, findings, recoveries, orphans) = Default::default();
        let sweeper = Self {
            root,
            policy,
            controller_link,
            ages,
            told,
            still_true,
            findings,
            recoveries,
            orphans,
        };
        registry.register(
            "mount_findings",
            "Orphaned mounts and unreadable records",
            sweeper.findings.clone(),
        );
        registry.register(
            "mount_recoveries",
            "Attempts to clean up an orphaned volume",
            sweeper.recoveries.clone(),
        );
        registry.register(
            "orphaned_volumes",
            "Volumes that have been orphaned for the grace period",
            sweeper.orphans.clone(),
        );
        sweeper
    }

    pub async fn run(mut self) -> Infallible {
        let pause = self.policy.grace_period.div_f32(2.0).clamp(PAUSES.start, PAUSES.end);
        self.controller_link.enrolled().await;
        loop {
            if let Err(error) = self.sweep().await
                && self.is_news(error.to_string())
            {
                tracing::warn!(%error, "orphaned mounts cannot be looked for");
            }
            self.ages.earlier = std::mem::take(&mut self.ages.now);
            self.told = std::mem::take(&mut self.still_true);
            tokio::time::sleep(pause).await;
        }
    }

    fn is_news(&mut self, key: String) -> bool {
        let is_news = !self.told.contains(&key);
        self.still_true.insert(key) && is_news
    }

    async fn sweep(&mut self) -> Result<()> {
        let began = Instant::now();
        let mut survey = Survey::take(&self.root, &self.controller_link).await?;
        let grace_period = self.policy.grace_period;
        for finding in survey.unreadable_records() {
            if self.ages.see(finding.subject.clone(), began) >= Some(grace_period) {
                self.report("UnreadableMountRecord", &finding).await;
            }
        }
        let mut due = Vec::new();
        for orphan in survey.orphans.clone() {
            if let Some(Obstacle::NoApi(why)) = &orphan.obstacle {
                if self.is_news(why.clone()) {
                    tracing::warn!(
                        error = why,
                        "mounts are left alone while the API server cannot be asked"
                    );
                }
                continue;
            }
            let age = self.ages.see(orphan.fingerprint(), began);
            due.extend(age.filter(|age| *age >= grace_period).map(|age| (orphan, age)));
        }
        self.orphans.set(i64::try_from(due.len()).unwrap_or(i64::MAX));
        for (orphan, age) in due {
            let is_allowed = self.policy.covers(&orphan);
            for finding in orphan.findings(is_allowed) {
                self.report("OrphanedMount", &finding).await;
            }
            let keep_records =
                orphan.kubelet_may_finish() && (orphan.is_mounted || age < KUBELET_RETRIES_WITHIN);
            let is_idle = keep_records && !orphan.is_mounted;
            if self.policy.is_enabled
                && is_allowed
                && orphan.obstacle.is_none()
                && !is_idle
                && survey.confirms(&orphan, &self.controller_link).await?
            {
                self.recover(&survey, &orphan, keep_records).await;
            }
        }
        Ok(())
    }

    async fn report(&mut self, reason: &str, finding: &Finding) {
        let Finding { kind, subject, evidence, remedy, source, .. } = finding;
        if self.is_news(format!("{kind} {subject}")) {
            let source = if source.is_empty() { "none" } else { source };
            self.findings
                .get_or_create(&[("kind", kind.clone()), ("source", source.to_owned())])
                .inc();
            self.controller_link
                .tell(reason, format!("{subject}: {evidence} (identity: {source}); {remedy}"))
                .await;
        }
    }

    async fn recover(&mut self, survey: &Survey, orphan: &Orphan, keep_records: bool) {
        let outcome = clean_up(&survey.root, orphan, keep_records).await;
        let (volume, source) = (&orphan.volume, orphan.volume.source.name());
        let label = if outcome.is_ok() { "cleaned" } else { "failed" };
        self.recoveries
            .get_or_create(&[("outcome", label.to_owned()), ("source", source.to_owned())])
            .inc();
        let driver = volume.driver.as_deref().unwrap_or_default();
        let name = volume
            .handle
            .as_ref()
            .map_or("a volume".to_owned(), |handle| format!("the volume {handle:?}"));
        let subject = format!("{name} of {driver} (identity: {source})");
        match outcome {
            Ok(()) => {
                self.controller_link
                    .tell("MountRecovered", format!("cleaned up what kubelet left of {subject}"))
                    .await
            }
            Err(error) => {
                let message = format!("cannot clean up {subject}: {error}");
                if self.is_news(message.clone()) {
                    self.controller_link.tell("MountRecoveryFailed", message).await;
                }
            }
        }
    }
}
