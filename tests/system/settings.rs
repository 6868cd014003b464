//! Pools that have left the node's settings while they held volumes.

use crate::agent::get;
use crate::doctor::kinds;
use crate::support::sandbox::on_disks;
use crate::support::*;

fn change(node: &Node, from: &str, to: &str) {
    let path = node.path("config.toml");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
}

#[test]
fn promise_7_a_mistyped_location_makes_the_agent_unready_and_no_new_pool() {
    isolated(|node| {
        node.configure("httpAddress = '127.0.0.1:0'", "");
        node.run("volume create v --size 16Mi --mount mnt");
        let sum = write_data(&node.path("mnt/data"), 1);
        node.run("volume unmount v");
        let old = format!("file:{}", node.pool().display());

        change(node, "file:pool", "file:polo");
        let agent = node.agent();
        let health = get(&agent, "/healthz");
        assert!(health.starts_with("HTTP/1.0 503") && health.contains(&old), "{health}");
        assert!(get(&agent, "/metrics").contains("holdfast_unconfigured_pools 1"));
        assert!(kinds(node, &[]).contains(&"unconfigured-pool".to_owned()));
        agent.try_claim(request("w", Kind::Ext4, ""), Kind::Ext4).map(drop).unwrap_err();
        node.try_run("volume create w --size 16Mi").unwrap_err();
        assert_eq!(sh("ls -A \"$1\" 2>/dev/null || :", &[&node.path("polo")]), "");

        change(node, "file:polo", "file:pool");
        drop(agent);
        node.run("volume mount v mnt");
        assert_eq!((checksum(&node.path("mnt/data")), kinds(node, &[])), (sum, Vec::new()));
        node.run("volume unmount v");

        // This time the change is meant.
        change(node, "file:pool", "file:other");
        let agent = node.agent();
        node.assert_refuses("pool forget file:/nowhere", "misses no pool");
        node.run(&format!("pool forget {old}"));
        wait_until("it is ready", || get(&agent, "/healthz").starts_with("HTTP/1.0 200"));
        assert_eq!(node.volume_files().iter().filter(|file| file.ends_with(".img")).count(), 1);
    });
}

#[test]
fn a_pool_that_is_empty_or_has_moved_may_leave_the_settings() {
    isolated(|node| {
        node.run("pool list");
        change(node, "file:pool", "file:second");
        node.run("volume create v --size 16Mi");
        std::fs::rename(node.path("second"), node.path("third")).unwrap();
        change(node, "file:second", "file:third");
        let _agent = node.agent();
        assert_eq!(kinds(node, &[]), [] as [String; 0]);
        node.run("volume delete v");
    });
}

#[test]
fn promise_7_a_mistyped_volume_group_takes_no_disk() {
    on_disks(&["1G", "1G"], &[&[0, 1]], |node, _| {
        node.use_lvm("disks.path = '/dev/vda'");
        node.run("volume create v --size 16Mi --block");
        change(node, "lvm:pool", "lvm:polo");
        change(node, "/dev/vda", "/dev/vd*");
        let _agent = node.agent();
        assert!(kinds(node, &[]).contains(&"unconfigured-pool".to_owned()));
        assert_eq!(sh("pvs --noheadings -o pv_name", &[]), "/dev/vda");
    });
}
