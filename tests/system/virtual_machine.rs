//! What needs a kernel of its own: cgroup v2, full capabilities and power cuts.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::sandbox::{cut_power, in_virtual_machine};
use crate::support::*;

const WORKLOADS: &str = "/sys/fs/cgroup/workloads";

fn limits() -> String {
    sh("cut -d ' ' -f 2- \"$1/io.max\"", &[WORKLOADS.as_ref()])
}

/// By the kernel's count for the device.
fn writes_per_second(device: &Path) -> f64 {
    let count =
        || sh("awk '{ print $5 }' \"/sys/block/${1##*/}/stat\"", &[device]).parse::<f64>().unwrap();
    let (began, before) = (Instant::now(), count());
    std::thread::sleep(Duration::from_secs(3));
    (count() - before) / began.elapsed().as_secs_f64()
}

#[test]
fn a_modify_changes_a_running_writers_rate() {
    in_virtual_machine(1, |node, _| {
        node.configure("ioCgroup = '/sys/fs/cgroup'", "");
        node.assert_refuses("volume create v --size 8Mi -p writeIops=10", "below the root");
        node.configure(&format!("ioCgroup = '{WORKLOADS}'"), "");
        sh("mkdir -p \"$1/pod\"", &[WORKLOADS.as_ref()]);
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "writeIops=10 readBandwidth=1Mi");
        claim.fill();
        assert_eq!(limits(), "rbps=1048576 wbps=max riops=max wiops=10");

        let write = "echo $$ >\"$1/pod/cgroup.procs\"; exec perl -MFcntl -e '
            sysopen(F, $ARGV[0], O_WRONLY | O_DIRECT) or die $!;
            $page = syscall(9, 0, 4096, 3, 34, -1, 0);
            syscall(18, fileno(F), $page, 4096, 0) == 4096 or die $! while 1' \"$2\"";
        let writer =
            Command::new("sh").args(["-ec", write, "sh", WORKLOADS]).arg(claim.data()).spawn();
        let writer = Background(writer.unwrap());
        let device = node.loop_devices(&claim.id).remove(0);
        wait_until("the writer writes", || writes_per_second(&device) > 5.0);
        let rate_at = |limit: &str| {
            claim.modify(&format!("writeIops={limit}")).unwrap();
            writes_per_second(&device)
        };
        let [slow, faster, free, slow_again] = ["10", "60", "unlimited", "10"].map(rate_at);
        println!("writes a second: {slow:.0}, {faster:.0}, {free:.0}, {slow_again:.0}");
        assert!(slow < 20.0 && slow_again < 20.0 && faster < 90.0);
        assert!(faster > 2.0 * slow && free > 2.0 * slow);
        drop(writer);

        claim.stop();
        assert_eq!(limits(), "");
        claim.start();
        assert_eq!(limits(), "rbps=1048576 wbps=max riops=max wiops=10");
        sh("rmdir \"$1/pod\" \"$1\"; mkdir \"$1\"", &[WORKLOADS.as_ref()]);
        agent.restart();
        assert_eq!(limits(), "rbps=1048576 wbps=max riops=max wiops=10");
        claim.stop();

        node.configure("", "");
        agent.restart();
        assert_refused(claim.stage(), Code::FailedPrecondition, "cannot enforce");
        claim.modify("writeIops=unlimited readBandwidth=unlimited").unwrap();
        claim.start();
        claim.finish();
    });
}

#[test]
fn ext4_grows_while_mounted_and_keeps_its_reservation() {
    in_virtual_machine(1, |node, _| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        let reader = claim.sibling("reader", true);
        reader.publish().unwrap();
        claim.expand(300 * MIB).unwrap();
        assert_eq!(reader.expand_on_node().unwrap(), 300 * MIB);
        assert!(claim.visible_bytes() > 270 * MIB);
        sh(
            "dd if=/dev/zero of=\"$1/big\" bs=1M count=40 conv=fsync; ! fstrim \"$1\"",
            &[&claim.target],
        );
        reader.unpublish().unwrap();
        claim.stop();

        claim.expand(500 * MIB).unwrap();
        claim.start();
        assert!(claim.visible_bytes() > 450 * MIB && allocated_bytes(&claim.image()) >= 500 * MIB);
        assert_eq!(checksum(&claim.data()), sum);
        claim.stop();
        sh("e2fsck -fn \"$1\"", &[&claim.image()]);
        claim.finish();
    });
}

#[test]
fn synced_data_and_acknowledged_calls_survive_a_power_cut() {
    in_virtual_machine(2, |node, boot| {
        let agent = node.agent();
        let volumes = [(Kind::Ext4, ""), (Kind::Xfs, "provisioning=thin"), (Kind::Block, "")];
        if boot == 1 {
            agent.claim("deleted", Kind::Block, "").delete().unwrap();
            for (kind, parameters) in volumes {
                let claim = agent.claim(&format!("{kind:?}"), kind, parameters);
                let note = format!("{} {}", claim.id, claim.fill());
                // The working directory is the host's, and outlasts the machine.
                fs::write(format!("{kind:?}"), note).unwrap();
            }
            let last = agent.claim("last", Kind::Block, "");
            last.expand(32 * MIB).and_then(|_| last.modify("lostAfter=9m")).unwrap();
            cut_power();
        }
        assert_eq!(agent.list_volumes(Default::default()).unwrap().entries.len(), 4);
        let last = node.json("volume show last");
        assert!(last["sizeBytes"] == 32 * MIB && last["parameters"]["lostAfter"] == "9m", "{last}");
        for (kind, parameters) in volumes {
            let claim = agent.claim(&format!("{kind:?}"), kind, parameters);
            claim.publish().unwrap();
            let found = format!("{} {}", claim.id, checksum(&claim.data()));
            assert_eq!(found, fs::read_to_string(format!("{kind:?}")).unwrap());
        }
    });
}
