//! This module measures the pools, volumes and mounts afresh for each scrape.

use holdfast_engine::{Engine, VolumeStatus};
use holdfast_model::parameters::workload;
use holdfast_model::state_name;
use holdfast_pools::Capacity;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

/// `Gauges` is a metric family. Label values are not escaped, so they must need no escaping.
struct Gauges(Family<Vec<(&'static str, String)>, Gauge>);

impl Gauges {
    fn register(registry: &mut Registry, name: &str, help: &str) -> Self {
        let family = Family::default();
        registry.register(name, help, family.clone());
        Self(family)
    }

    fn add(&self, labels: &[(&'static str, &str)], amount: u64) {
        let labels = labels.iter().map(|(key, value)| (*key, (*value).to_owned())).collect();
        self.0.get_or_create(&labels).inc_by(i64::try_from(amount).unwrap_or(i64::MAX));
    }
}

pub fn measure(engine: &Engine) -> Registry {
    let mut registry = Registry::with_prefix("holdfast");
    measure_pools(engine, &mut registry);
    match engine.list(None, usize::MAX, |_| true) {
        Ok(listing) => measure_volumes(engine, &listing.volumes, &mut registry),
        // The metrics are omitted, because a false zero would be worse.
        Err(error) => tracing::warn!(%error, "the volumes cannot be measured"),
    }
    if let Ok(listing) = engine.list_snapshots(None, usize::MAX, |_| true) {
        let counts = Gauges::register(&mut registry, "snapshots", "Snapshots in the pool");
        readable_pools(engine).for_each(|pool| counts.add(&[("pool", pool)], 0));
        listing.volumes.iter().for_each(|snapshot| counts.add(&[("pool", &snapshot.pool_name)], 1));
    }
    registry
}

fn readable_pools(engine: &Engine) -> impl Iterator<Item = &str> {
    engine.pool_names().filter(|name| engine.pool_uuid(name).is_ok())
}

fn measure_pools(engine: &Engine, registry: &mut Registry) {
    type Getter = fn(&Capacity) -> u64;
    let getters: [(&str, &str, Getter); 5] = [
        ("pool_wiping_bytes", "Space of deleted volumes that is yet to be zeroed", |pool| {
            pool.wiping_bytes
        }),
        ("pool_size_bytes", "Size of the filesystem or group under the pool", |pool| {
            pool.total_bytes
        }),
        ("pool_free_bytes", "Unwritten space, the reserve included", |pool| pool.free_bytes),
        ("pool_reserve_bytes", "Space that volumes leave free", |pool| pool.reserve_bytes),
        ("pool_available_bytes", "Room for thick volumes", |pool| pool.available_thick_bytes),
    ];
    let up = Gauges::register(registry, "pool_up", "Whether the pool can be read");
    let help = "Whether nothing is known to be wrong with the pool";
    let healthy = Gauges::register(registry, "pool_healthy", help);
    if let Ok(locations) = engine.unconfigured_pools() {
        let help = "Pools with volumes that the node's settings no longer name";
        Gauges::register(registry, "unconfigured_pools", help).add(&[], locations.len() as u64);
    }
    let getters = getters.map(|(name, help, get)| (Gauges::register(registry, name, help), get));
    for pool in engine.pool_statuses() {
        let labels = [("pool", pool.spec.name.as_str())];
        up.add(&labels, pool.state.is_ok().into());
        let is_healthy =
            pool.state.as_ref().is_ok_and(|(_, capacity)| capacity.problems.is_empty());
        healthy.add(&labels, is_healthy.into());
        if let Ok((_, capacity)) = &pool.state {
            getters.iter().for_each(|(gauges, get)| gauges.add(&labels, get(capacity)));
        }
    }
}

fn measure_volumes(engine: &Engine, volumes: &[VolumeStatus], registry: &mut Registry) {
    let mut gauges = |name, help| Gauges::register(registry, name, help);
    let counts = gauges("volumes", "Volumes in each state");
    let mounts = gauges("mounts", "Mounts of the pool's volumes");
    let sizes = gauges("volume_size_bytes", "The volume's size");
    let allocated = gauges("volume_allocated_bytes", "Space that the volume takes in its pool");
    let healthy = gauges("volume_healthy", "Whether nothing is known to be wrong with the volume");
    let info = gauges("volume_info", "The Kubernetes claim that the volume is for");
    let protected =
        gauges("volume_protected", "Whether the standby that the volume asks for has a commit");
    let lag = gauges("volume_standby_lag_seconds", "How far the volume's standby is behind");
    let interval = gauges("volume_standby_interval_seconds", "The volume's standbyEvery");
    let backup_age =
        gauges("volume_backup_age_seconds", "The age of the volume's last good backup");
    let backup_interval = gauges("volume_backup_interval_seconds", "The volume's backupEvery");
    for pool in readable_pools(engine) {
        mounts.add(&[("pool", pool)], 0);
        state_name::ALL.iter().for_each(|state| counts.add(&[("pool", pool), ("state", state)], 0));
    }
    for volume in volumes {
        let (pool, id) = (("pool", volume.pool_name.as_str()), volume.id.to_string());
        counts.add(&[pool, ("state", volume.state_name())], 1);
        mounts.add(&[pool], volume.mounts.len() as u64);
        let labels = [pool, ("volume", &id)];
        healthy.add(&labels, volume.problems.is_empty().into());
        volume.record.iter().for_each(|record| sizes.add(&labels, record.usable_bytes()));
        let name = |key| {
            let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-.".contains(letter);
            volume.record.as_ref()?.workload.get(key).filter(|name| name.chars().all(is_plain))
        };
        if let Some((namespace, claim)) = name(workload::NAMESPACE).zip(name(workload::CLAIM)) {
            info.add(&[pool, ("volume", &id), ("claim_namespace", namespace), ("claim", claim)], 1);
        }
        if let Some(protection) = &volume.protection {
            protected.add(&labels, protection.lag.is_some().into());
            protection.lag.iter().for_each(|behind| lag.add(&labels, behind.as_secs()));
            interval.add(&labels, protection.every.as_secs());
        }
        if let Some(backup) = &volume.backup {
            backup_age.add(&labels, backup.age.as_secs());
            backup.every.iter().for_each(|every| backup_interval.add(&labels, every.as_secs()));
        }
        volume.allocated_bytes.iter().for_each(|bytes| allocated.add(&labels, *bytes));
    }
}
