//! This module is the agent's loop that reports orphaned mounts, and cleans them up where it may.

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
use crate::orphans::{Blocker, Orphan};
use crate::scan::Scan;

const INTERVAL_RANGE: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(60);
/// This is longer than kubelet's longest backoff between two attempts at a teardown.
const KUBELET_RETRY_WINDOW: Duration = Duration::from_secs(150);

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// If this is false, the agent only reports.
    pub is_enabled: bool,
    pub grace_period: Duration,
    /// The volumes of these drivers are cleaned up too, besides Holdfast's.
    pub drivers: Vec<String>,
}

impl Default for Policy {
    fn default() -> Self {
        Self { is_enabled: true, grace_period: Duration::from_secs(120), drivers: Vec::new() }
    }
}

impl Policy {
    pub(crate) fn covers(&self, orphan: &Orphan) -> bool {
        let Some(driver) = &orphan.volume.driver else { return false };
        driver == DRIVER_NAME || self.drivers.iter().any(|name| name.eq_ignore_ascii_case(driver))
    }
}

/// `Ages` tracks when each key was first seen. It forgets a key that one scan does not show.
#[derive(Default)]
struct Ages {
    previous: HashMap<String, Instant>,
    current: HashMap<String, Instant>,
}

impl Ages {
    /// Returns the time from the end of the first scan that showed the key to the start of this
    /// scan, or `None` if the key is new.
    fn observe(&mut self, key: String, started: Instant) -> Option<Duration> {
        let first = self.previous.get(&key).copied();
        self.current.insert(key, first.unwrap_or_else(Instant::now));
        first.map(|first| started.saturating_duration_since(first))
    }
}

/// `Reported` deduplicates messages, so that a condition that persists makes only one event.
#[derive(Default)]
struct Reported {
    previous: HashSet<String>,
    current: HashSet<String>,
}

impl Reported {
    /// Records the key, and returns whether neither this scan nor the previous one had it.
    fn is_new(&mut self, key: String) -> bool {
        let is_new = !self.previous.contains(&key);
        self.current.insert(key) && is_new
    }
}

type Counts = Family<[(&'static str, String); 2], Counter>;

pub struct Sweeper {
    root: PathBuf,
    policy: Policy,
    controller_link: ControllerLink,
    ages: Ages,
    reported: Reported,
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
        let (findings, recoveries) = (Counts::default(), Counts::default());
        let orphans = Gauge::default();
        let help = "Orphaned mounts and unreadable records";
        registry.register("mount_findings", help, findings.clone());
        let help = "Attempts to clean up an orphaned volume";
        registry.register("mount_recoveries", help, recoveries.clone());
        let help = "Volumes that have been orphaned for the grace period";
        registry.register("orphaned_volumes", help, orphans.clone());
        let (ages, reported) = Default::default();
        Self { root, policy, controller_link, ages, reported, findings, recoveries, orphans }
    }

    pub async fn run(mut self) -> Infallible {
        let interval =
            self.policy.grace_period.div_f32(2.0).clamp(INTERVAL_RANGE.start, INTERVAL_RANGE.end);
        self.controller_link.enrolled().await;
        loop {
            if let Err(error) = self.sweep().await
                && self.reported.is_new(error.to_string())
            {
                tracing::warn!(%error, "orphaned mounts cannot be looked for");
            }
            self.ages.previous = std::mem::take(&mut self.ages.current);
            self.reported.previous = std::mem::take(&mut self.reported.current);
            tokio::time::sleep(interval).await;
        }
    }

    async fn sweep(&mut self) -> Result<()> {
        let started = Instant::now();
        let mut scan = Scan::run(&self.root, &self.controller_link).await?;
        let grace_period = self.policy.grace_period;
        for finding in scan.unreadable_records() {
            if self.ages.observe(finding.subject.clone(), started) >= Some(grace_period) {
                self.report("UnreadableMountRecord", &finding).await;
            }
        }
        let mut due = Vec::new();
        for orphan in scan.orphans.clone() {
            if let Some(Blocker::NoApi(why)) = &orphan.blocker {
                if self.reported.is_new(why.clone()) {
                    tracing::warn!(
                        error = why,
                        "mounts are left alone while the API server cannot be asked"
                    );
                }
                continue;
            }
            let age = self.ages.observe(orphan.fingerprint(), started);
            due.extend(age.filter(|age| *age >= grace_period).map(|age| (orphan, age)));
        }
        self.orphans.set(i64::try_from(due.len()).unwrap_or(i64::MAX));
        for (orphan, age) in due {
            let is_allowed = self.policy.covers(&orphan);
            for finding in orphan.findings(is_allowed) {
                self.report("OrphanedMount", &finding).await;
            }
            let keep_records =
                orphan.kubelet_may_finish() && (orphan.is_mounted || age < KUBELET_RETRY_WINDOW);
            let is_idle = keep_records && !orphan.is_mounted;
            if self.policy.is_enabled
                && is_allowed
                && orphan.blocker.is_none()
                && !is_idle
                && scan.confirms(&orphan, &self.controller_link).await?
            {
                self.recover(&scan, &orphan, keep_records).await;
            }
        }
        Ok(())
    }

    async fn report(&mut self, reason: &str, finding: &Finding) {
        let Finding { kind, subject, evidence, remedy, source, .. } = finding;
        if self.reported.is_new(format!("{kind} {subject}")) {
            let source = if source.is_empty() { "none" } else { source };
            self.findings
                .get_or_create(&[("kind", kind.clone()), ("source", source.to_owned())])
                .inc();
            self.controller_link
                .emit(reason, format!("{subject}: {evidence} (identity: {source}); {remedy}"))
                .await;
        }
    }

    async fn recover(&mut self, scan: &Scan, orphan: &Orphan, keep_records: bool) {
        let outcome = clean_up(&scan.root, orphan, keep_records).await;
        let (volume, source) = (&orphan.volume, orphan.volume.source.name());
        let label = if outcome.is_ok() { "cleaned" } else { "failed" };
        self.recoveries
            .get_or_create(&[("outcome", label.to_owned()), ("source", source.to_owned())])
            .inc();
        let driver = volume.driver.as_deref().unwrap_or_default();
        let name = match &volume.handle {
            Some(handle) => format!("the volume {handle:?}"),
            None => "a volume".to_owned(),
        };
        let subject = format!("{name} of {driver} (identity: {source})");
        match outcome {
            Ok(()) => {
                self.controller_link
                    .emit("MountRecovered", format!("cleaned up what kubelet left of {subject}"))
                    .await
            }
            Err(error) => {
                let message = format!("cannot clean up {subject}: {error}");
                if self.reported.is_new(message.clone()) {
                    self.controller_link.emit("MountRecoveryFailed", message).await;
                }
            }
        }
    }
}
