//! The findings that need no orchestrator: pools, tools, the kernel, stray devices.

use std::collections::HashSet;

use holdfast_engine::{Engine, LVM_FILTER};
use holdfast_host::{disk, processes, requirements};
use holdfast_pools::{PoolError, devices};

use crate::proto::Finding;

/// It blocks, and changes nothing.
pub fn of_installation(engine: &Engine) -> holdfast_engine::Result<Vec<Finding>> {
    let mut findings = Vec::new();
    // The engine's messages give the cause, and after a semicolon the fix.
    let mut add = |kind, subject: &str, message: String| {
        let (evidence, remedy) =
            message.split_once("; ").unwrap_or((&message, "check the disk, and the agent's log"));
        findings.push(Finding::new(kind, subject, evidence, remedy));
    };
    for location in engine.unconfigured_pools()? {
        add(
            "unconfigured-pool",
            &location.to_string(),
            PoolError::Unconfigured(location.to_string()).to_string(),
        );
    }
    for pool in engine.pool_statuses() {
        pool.problems()
            .into_iter()
            .for_each(|problem| add("unhealthy-pool", &pool.spec.name, problem));
    }
    for volume in engine.list(None, usize::MAX, |volume| !volume.problems.is_empty())?.volumes {
        volume.problems.iter().for_each(|problem| {
            add("unhealthy-volume", &volume.id.to_string(), problem.to_string())
        });
    }
    let lvm_pools =
        engine.pool_specs().iter().filter(|spec| spec.location.directory().is_none()).count();
    for (program, error) in requirements::missing_programs(lvm_pools > 0) {
        add("missing-tool", program, error.to_string());
    }
    let has_file_pools = engine.pool_names().count() > lvm_pools;
    for (feature, message) in requirements::missing_features(engine.io_cgroup(), has_file_pools)? {
        add("missing-kernel-feature", feature, message);
    }
    findings.extend(stray_devices(engine)?);
    findings.extend(activated_groups(engine)?);
    Ok(findings)
}

/// The host's udev activates any volume group that it finds on a loop device. Raw volumes in file
/// pools are loop devices, and kubelet puts one over every raw volume.
fn activated_groups(engine: &Engine) -> holdfast_engine::Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let listing = engine.list(None, usize::MAX, |volume| {
        volume.device.is_some()
            && volume.record.as_ref().is_some_and(|record| record.access.filesystem().is_none())
    })?;
    for volume in listing.volumes {
        let Some(name) = volume.device.as_deref().map(disk::name_behind).transpose()?.flatten()
        else {
            continue;
        };
        let mut logical = Vec::new();
        for upper in disk::resting_on(&disk::device(&name)?)? {
            logical.extend(disk::logical_volume_name(&upper)?.map(|name| (name, upper)));
        }
        if logical.is_empty() {
            continue;
        }
        // A workload such as Ceph activates its own group, and then uses it.
        let namespaces = processes::namespaces()?;
        let is_used = |(_, device): &(String, holdfast_host::BlockDevice)| {
            device.is_claimed().unwrap_or(true)
                || namespaces.iter().any(|one| !one.users_of(device).is_empty())
        };
        if !logical.iter().any(is_used) {
            let names: Vec<_> = logical.iter().map(|(name, _)| name.as_str()).collect();
            let finding = Finding::new(
                "host-activated-group",
                volume.id.to_string(),
                format!(
                    "the logical volumes {names:?} within it are active and unused, and would block its teardown"
                ),
                format!(
                    "remove them with `dmsetup remove`, and put {LVM_FILTER} in the devices section of the host's /etc/lvm/lvm.conf"
                ),
            );
            findings.push(Finding { volume: volume.id.to_string(), ..finding });
        }
    }
    Ok(findings)
}

fn stray_devices(engine: &Engine) -> holdfast_engine::Result<Vec<Finding>> {
    let pools = engine.pool_uuids();
    let mut idle = devices::tagged()?;
    // The kernel also shows those of other agents.
    idle.retain(|(device, id)| {
        device.name.starts_with("loop")
            && (pools.contains(&id.first_pool()) || engine.status(*id).is_ok())
    });
    idle.retain(|(device, _)| device.is_claimed().is_ok_and(|is_claimed| !is_claimed));
    if idle.is_empty() {
        return Ok(Vec::new());
    }
    let mut used = HashSet::new();
    for namespace in processes::namespaces()? {
        used.extend(
            namespace.table.iter().filter_map(|mount| mount.device_file().map(str::to_owned)),
        );
        used.extend(
            namespace
                .opened(&namespace.table.index())
                .filter_map(|opened| Some(opened.raw_device?.to_string())),
        );
    }
    idle.retain(|(device, _)| {
        !used.contains(&device.name) && !used.contains(&device.number.to_string())
    });
    let finding = |(device, id): &(holdfast_host::BlockDevice, holdfast_model::VolumeId)| Finding {
        volume: id.to_string(),
        ..Finding::new(
            "stray-loop-device",
            device.path().to_string_lossy(),
            format!("it is attached for the volume {id}, and nothing has it mounted or open"),
            format!(
                "run `holdfast volume unmount {id}`, or start the agent, which lets go of it within a minute"
            ),
        )
    };
    Ok(idle.iter().map(finding).collect())
}
