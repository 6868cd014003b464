//! What a fence stops, and which volumes stay under its guard.

use std::fs;
use std::time::Duration;

use holdfast_model::{Ownership, VolumeId};

use crate::moves::{in_files, mount, reconcile};
use crate::support::*;

#[test]
fn promise_5_a_fence_stops_a_filesystem_that_the_workload_mounted_from_its_raw_volume() {
    isolated(|node| {
        let (agent, engine) = (node.agent(), in_files(node, "pool"));
        let claim = agent.claim("v", Kind::Block, "");
        claim.start();
        let (id, inner) = (VolumeId::parse(&claim.id).unwrap(), node.path("inner"));
        let device = node.loop_devices(&claim.id).remove(0);
        let script = "mkfs.ext4 -q \"$1\"; mkdir \"$2\"; mount \"$1\" \"$2\"";
        let workload = Background::after(&["unshare", "--mount"], script, &[&device, &inner]);
        let seen =
            std::path::PathBuf::from(format!("/proc/{}/root{}", workload.0.id(), inner.display()));
        let sum = write_data(&seen.join("data"), 1);

        engine.fence(id).unwrap();
        assert!(is_frozen(&seen));
        assert!(node.run("volume show v").contains("it is fenced"));
        engine.unfence(id).unwrap();
        assert_eq!(node.json("volume show v")["healthy"], true);
        write_data(&seen.join("more"), 2);
        engine.fence(id).and_then(|()| engine.cut_off(id)).unwrap();
        try_sh("echo late | dd of=\"$1/late\" conv=fsync", &[&seen]).unwrap_err();
        drop(workload);
        claim.stop();

        // A workload that ends while it is fenced leaves its filesystem frozen, and mounted nowhere.
        claim.start();
        let device = node.loop_devices(&claim.id).remove(0);
        let workload =
            Background::after(&["unshare", "--mount"], "mount \"$1\" \"$2\"", &[&device, &inner]);
        let seen = format!("/proc/{}/root{}/data", workload.0.id(), inner.display());
        assert_eq!(checksum(seen.as_ref()), sum);
        engine.fence(id).unwrap();
        drop(workload);
        claim.finish();
    });
}

#[test]
fn promise_5_a_lease_outlasts_the_agent_and_a_record_that_cannot_be_read() {
    isolated(|node| {
        node.run("volume create v --size 16Mi -p failoverMode=availability -p fenceAfter=1m");
        let (id, place) = (VolumeId::parse(&node.id_of("v")).unwrap(), node.path("mounted"));
        let engine = in_files(node, "pool");
        reconcile(&engine, id, Ownership::first(id));
        mount(node, &engine, id, Some(1)).unwrap();
        let leases = engine.leases(Vec::new());
        assert_eq!(leases[0].fence_after, Duration::from_secs(60));
        let age = holdfast_host::uptime() / 2;
        engine.renew_lease(&leases[0], age).unwrap();

        let record = node.record(&id.to_string());
        let sound = fs::read(&record).unwrap();
        fs::write(&record, "{").unwrap();
        let restarted = in_files(node, "pool");
        assert_eq!(restarted.leases(Vec::new()), leases);
        assert!(restarted.lease_age(id).unwrap() >= age);
        restarted.fence(id).unwrap();
        assert!(is_frozen(&place));
        fs::write(&record, sound).unwrap();
        restarted.unfence(id).unwrap();
        write_data(&place.join("data"), 1);

        fs::rename(node.pool(), node.path("away")).unwrap();
        assert_eq!(restarted.leases(Vec::new()), leases);
        restarted.fence(id).unwrap();
        assert!(is_frozen(&place));
        fs::rename(node.path("away"), node.pool()).unwrap();
        restarted.unfence(id).and_then(|()| restarted.unmount(id, None)).unwrap();
        assert_eq!(restarted.leases(leases), []);
    });
}

#[test]
fn promise_5_a_fence_stops_writes_through_a_stacked_device_and_in_a_frozen_pool() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "128M");
        let (agent, engine) = (node.agent(), in_files(node, "pool"));
        let claim = agent.claim("v", Kind::Block, "");
        claim.start();
        let id = VolumeId::parse(&claim.id).unwrap();
        let upper = sh("losetup -f --show \"$1\"", &[&node.loop_devices(&claim.id)[0]]);
        let is_read_only = || sh("blockdev --getro \"$1\"", &[upper.as_ref()]) == "1";
        let backup = Stall::freeze(&node.pool());
        engine.fence(id).unwrap();
        assert!(is_read_only());
        drop(backup);
        wait_until("the fence is lifted", || engine.unfence(id).is_ok());
        assert!(!is_read_only());
        sh("losetup -d \"$1\"", &[upper.as_ref()]);
        claim.finish();
    });
}

#[test]
fn promise_4_a_fenced_volume_is_released_though_its_pool_is_gone() {
    isolated(|node| {
        let (agent, engine) = (node.agent(), in_files(node, "pool"));
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        fs::rename(node.pool(), node.path("away")).unwrap();
        engine.fence(VolumeId::parse(&claim.id).unwrap()).unwrap();
        claim.stop();
        assert!(node.is_inactive(&claim.id));
        fs::rename(node.path("away"), node.pool()).unwrap();
        claim.assert_holds(&sum);
    });
}
