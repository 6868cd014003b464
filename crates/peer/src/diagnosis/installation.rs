//! These checks need no orchestrator. They cover pools, tools, the kernel and stray devices.

use std::collections::HashSet;

use holdfast_engine::{Engine, LVM_FILTER, VolumeStatus};
use holdfast_host::mapper::Mapping;
use holdfast_host::{BlockDevice, disk, processes, requirements};
use holdfast_model::VolumeId;
use holdfast_pools::{PoolError, devices};

use crate::proto::Finding;

/// Returns the faults of this node's installation. It blocks, and changes nothing.
pub fn of_installation(engine: &Engine) -> holdfast_engine::Result<Vec<Finding>> {
    let mut findings = Vec::new();
    // The engine's messages give the cause, and after a semicolon the fix.
    let mut add = |kind, subject: &str, message: String| {
        let (evidence, remedy) =
            message.split_once("; ").unwrap_or((&message, "check the disk, and the agent's log"));
        findings.push(Finding::new(kind, subject, evidence, remedy));
    };
    for location in engine.unconfigured_pools()?.iter().map(ToString::to_string) {
        add("unconfigured-pool", &location, PoolError::Unconfigured(location.clone()).to_string());
    }
    for pool in engine.pool_statuses() {
        for problem in pool.problems() {
            add("unhealthy-pool", &pool.spec.name, problem);
        }
    }
    let is_encrypted = |volume: &VolumeStatus| {
        volume.record.as_ref().is_some_and(|record| record.parameters.is_encrypted())
    };
    let matters = |volume: &VolumeStatus| !volume.problems.is_empty() || is_encrypted(volume);
    let volumes = engine.list(None, usize::MAX, matters)?.volumes;
    for volume in &volumes {
        for problem in &volume.problems {
            add("unhealthy-volume", &volume.id.to_string(), problem.to_string());
        }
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
    if volumes.iter().any(is_encrypted)
        && let Err(error) = holdfast_engine::check_encryption()
    {
        add("missing-kernel-feature", "dm-crypt", error.to_string());
    }
    findings.extend(stray_devices(engine)?);
    findings.extend(activated_groups(engine)?);
    Ok(findings)
}

/// Finds the unused volume groups that the host has activated inside raw volumes. The host's udev
/// activates any group that it finds on a loop device. Raw volumes in file pools are loop devices,
/// and kubelet puts one over every raw volume.
fn activated_groups(engine: &Engine) -> holdfast_engine::Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let listing = engine.list(None, usize::MAX, |volume| {
        volume.device.is_some()
            && volume.record.as_ref().is_some_and(|record| record.access.filesystem().is_none())
    })?;
    for volume in listing.volumes {
        let Some(path) = &volume.device else { continue };
        let Some(name) = disk::name_behind(path)? else { continue };
        let mut logical = Vec::new();
        for upper in disk::resting_on(&disk::device(&name)?)? {
            logical.extend(disk::logical_volume_name(&upper)?.map(|name| (name, upper)));
        }
        if logical.is_empty() {
            continue;
        }
        // A workload such as Ceph activates its own group, and then uses it.
        let namespaces = processes::namespaces()?;
        let is_used = |(_, device): &(String, BlockDevice)| {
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
    // The kernel also lists the devices of other agents.
    idle.retain(|(device, id)| {
        let is_unlocked = || {
            let mapping = Mapping::named(&devices::crypt_name(*id)).ok().flatten();
            mapping.is_some_and(|mapping| mapping.number == device.number)
        };
        (device.name.starts_with("loop") || is_unlocked())
            && (pools.contains(&id.first_pool()) || engine.status(*id).is_ok())
    });
    idle.retain(|(device, _)| device.is_claimed().is_ok_and(|is_claimed| !is_claimed));
    if idle.is_empty() {
        return Ok(Vec::new());
    }
    let mut used = HashSet::new();
    for namespace in processes::namespaces()? {
        let table = &namespace.table;
        used.extend(table.iter().filter_map(|mount| mount.device_file().map(str::to_owned)));
        for opened in namespace.opened(&table.index()) {
            used.extend(opened.raw_device.map(|number| number.to_string()));
        }
    }
    idle.retain(|(device, _)| {
        !used.contains(&device.name) && !used.contains(&device.number.to_string())
    });
    let finding = |(device, id): &(BlockDevice, VolumeId)| Finding {
        volume: id.to_string(),
        ..Finding::new(
            if device.name.starts_with("loop") { "stray-loop-device" } else { "stray-mapping" },
            device.path().to_string_lossy(),
            format!("it is attached for the volume {id}, and nothing has it mounted or open"),
            format!(
                "run `holdfast volume unmount {id}`, or start the agent, which lets go of it within a minute"
            ),
        )
    };
    Ok(idle.iter().map(finding).collect())
}
