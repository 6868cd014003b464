//! Snapshots, restores and clones, on every kind of pool.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use holdfast_model::{Source, VolumeId};

use crate::backends::on_lvm;
use crate::faults::step_named;
use crate::support::*;

pub fn from(
    source: fn(VolumeId) -> Source,
    id: &str,
    request: CreateVolumeRequest,
) -> CreateVolumeRequest {
    let source = holdfast_csi::content_source(source(VolumeId::parse(id).unwrap()));
    CreateVolumeRequest { volume_content_source: Some(source), ..request }
}

impl Claim<'_> {
    pub fn snapshot(&self, name: &str) -> tonic::Result<String> {
        let request = CreateSnapshotRequest {
            source_volume_id: self.id.clone(),
            name: name.into(),
            ..Default::default()
        };
        Ok(self.agent.create_snapshot(request)?.snapshot.unwrap().snapshot_id)
    }

    pub fn discard(&self) {
        self.stop();
        self.delete().unwrap();
    }
}

impl Agent<'_> {
    pub fn forget_snapshot(&self, id: &str) -> tonic::Result<()> {
        self.delete_snapshot(DeleteSnapshotRequest { snapshot_id: id.into(), ..Default::default() })
            .map(drop)
    }

    fn room(&self) -> i64 {
        self.get_capacity(Default::default()).unwrap().available_capacity
    }
}

/// Commits one row after another, and counts those that SQLite has acknowledged.
fn write_rows(database: &Path, acknowledged: &AtomicU64, stop: &AtomicBool) {
    let mut sqlite = Command::new("sqlite3");
    let mut sqlite = Background(
        sqlite
            .arg("-bail")
            .arg(database)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let (mut input, mut answers) =
        (sqlite.0.stdin.take().unwrap(), BufReader::new(sqlite.0.stdout.take().unwrap()).lines());
    writeln!(input, "CREATE TABLE t (n INTEGER PRIMARY KEY, x); CREATE INDEX i ON t (x);").unwrap();
    while !stop.load(SeqCst) {
        writeln!(input, "INSERT INTO t (x) VALUES (randomblob(99)); SELECT max(n) FROM t;")
            .unwrap();
        acknowledged.store(answers.next().unwrap().unwrap().parse().unwrap(), SeqCst);
    }
}

fn a_database_restores_whole(agent: &Agent, kind: Kind, parameters: &str) {
    let source = agent.claim("source", kind, parameters);
    source.start();
    let (acknowledged, stop) = (AtomicU64::new(0), AtomicBool::new(false));
    let (rows, snapshot, clone) = std::thread::scope(|scope| {
        let (database, acknowledged, stop) = (source.data(), &acknowledged, &stop);
        scope.spawn(move || write_rows(&database, acknowledged, stop));
        wait_until("there are rows", || acknowledged.load(SeqCst) > 20);
        let rows = acknowledged.load(SeqCst);
        let snapshot = source.snapshot("s");
        let clone = agent
            .try_claim(from(Source::Volume, &source.id, request("clone", kind, parameters)), kind);
        let later = acknowledged.load(SeqCst) + 5;
        wait_until("the writer goes on", || acknowledged.load(SeqCst) > later);
        stop.store(true, SeqCst);
        (rows, snapshot.unwrap(), clone.unwrap())
    });
    let assert_whole = |copy: &Claim| {
        copy.start();
        let query = format!(
            "sqlite3 \"$1\" 'PRAGMA integrity_check; SELECT count(*) FROM t WHERE n <= {rows}'"
        );
        assert_eq!(sh(&query, &[&copy.data()]), format!("ok\n{rows}"));
    };
    assert_whole(&clone);
    clone.discard();
    source.discard();

    let larger = CreateVolumeRequest {
        capacity_range: range(kind.small_size() + 64 * MIB),
        ..request("restored", kind, parameters)
    };
    let restored = agent.try_claim(from(Source::Snapshot, &snapshot, larger), kind).unwrap();
    agent.forget_snapshot(&snapshot).unwrap();
    assert_whole(&restored);
    assert!(restored.visible_bytes() > kind.small_size() - 8 * MIB);
    restored.finish();
}

#[test]
fn a_running_database_restores_whole_from_reflinks() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "2G");
        let agent = node.agent();
        a_database_restores_whole(&agent, Kind::Ext4, "");
        a_database_restores_whole(&agent, Kind::Xfs, "provisioning=thin uid=0 mode=0700");
    });
}

#[test]
fn a_running_database_restores_whole_without_reflinks() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "2G");
        let agent = node.agent();
        a_database_restores_whole(&agent, Kind::Ext4, "provisioning=thin");
        a_database_restores_whole(&agent, Kind::Xfs, "");
    });
}

#[test]
fn a_running_database_restores_whole_on_thin_lvm_and_into_a_file_pool() {
    on_lvm(|node| {
        node.use_lvm(
            "disks.path = '/dev/vd*'\n[pools.files]\nlocation = 'file:files'\nreserve = 0",
        );
        let agent = node.agent();
        a_database_restores_whole(&agent, Kind::Xfs, "provisioning=thin");
        let source = agent.claim("source", Kind::Ext4, "provisioning=thin");
        let sum = source.fill();
        node.run(
            "volume create clone --from source -p pool=files -p provisioning=thin --mount clone",
        );
        assert_eq!(checksum(&node.path("clone/data")), sum);
        assert_eq!(node.logical_volumes().len(), 1);
    });
}

#[test]
fn promise_6_a_running_database_restores_whole_on_thick_lvm_and_leaves_nothing() {
    on_lvm(|node| {
        let agent = node.agent();
        a_database_restores_whole(&agent, Kind::Ext4, "");

        // Without tracking, what is overwritten during the copy lands in a temporary snapshot.
        crate::live_copies::hide_btf();
        let source = agent.claim("source", Kind::Block, "");
        source.start();
        let fill = |word| {
            sh(
                &format!("yes {word} | dd of=\"$1\" bs=1M count=16 iflag=fullblock conv=fsync"),
                &[&source.data()],
            )
        };
        fill("SECRET");
        agent.kill();
        let first_read =
            step_named(node, "look for data", || drop(node.run("snapshot create source s")));
        node.run("snapshot delete s");
        node.run("pool wipe");
        node.arm("pause", first_read);
        let taking = Background(
            node.command(&[]).args(["snapshot", "create", "source", "s"]).spawn().unwrap(),
        );
        wait_until("the copy begins", || node.steps().len() >= first_read);
        assert!(node.logical_volumes().iter().any(|name| name.starts_with("hf-cut-")));
        fill("other");
        drop(taking);
        node.disarm();
        // With no agent to clear the cut away.
        node.run("volume expand source --size 24Mi");
        assert_eq!(node.json("snapshot list"), serde_json::json!([]));
        agent.restart();
        assert_eq!(sh("head -c 5 \"$1\"", &[&source.data()]), "other");
        source.finish();
        assert_eq!(
            sh("for disk in $VM_DISKS; do head -c 400M $disk; done | grep -c SECRET || true", &[]),
            "0"
        );
    });
}

#[test]
fn without_reflinks_a_snapshot_takes_only_the_space_of_what_was_written() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "1G");
        let agent = node.agent();
        for kind in [Kind::Ext4, Kind::Block] {
            let source = agent.claim("source", kind, "");
            let sum = source.fill();
            let in_use = source.snapshot("in use").unwrap();
            assert!(allocated_bytes(&node.image(&in_use)) < 6 * MIB);
            agent.forget_snapshot(&in_use).unwrap();
            source.stop();
            let snapshot = source.snapshot("s").unwrap();
            assert!(allocated_bytes(&node.image(&snapshot)) < 6 * MIB);
            source.start();
            write_data(&source.data(), 2);
            source.discard();
            let restored = agent
                .try_claim(from(Source::Snapshot, &snapshot, request("r", kind, "")), kind)
                .unwrap();
            agent.forget_snapshot(&snapshot).unwrap();
            restored.assert_holds(&sum);
            restored.finish();
        }
    });
}

#[test]
fn a_thick_volume_can_be_overwritten_whole_in_a_pool_that_its_snapshots_have_filled() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "512M");
        let agent = node.agent();
        let of_size = |name, bytes| CreateVolumeRequest {
            capacity_range: range(bytes),
            ..request(name, Kind::Block, "")
        };
        let overwrite = |claim: &Claim| {
            sh(
                "dd if=/dev/urandom of=\"$1\" bs=1M count=64 oflag=direct conv=fsync",
                &[&claim.data()],
            )
        };
        let source = agent.try_claim(of_size("source", 64 * MIB), Kind::Block).unwrap();
        source.start();
        overwrite(&source);
        let (before, sum) = (agent.room(), whole_checksum(&source.data()));
        let snapshot = source.snapshot("s").unwrap();
        let clone = agent
            .try_claim(from(Source::Volume, &source.id, of_size("clone", 64 * MIB)), Kind::Block)
            .unwrap();
        assert!((126 * MIB..130 * MIB).contains(&(before - agent.room())));
        let filler = agent.try_claim(of_size("filler", agent.room()), Kind::Block).unwrap();
        assert_refused(source.snapshot("more"), Code::ResourceExhausted, "has room for");
        clone.start();
        drop([&source, &clone].map(overwrite));
        assert_eq!(whole_checksum(&node.image(&snapshot)), sum);
        agent.forget_snapshot(&snapshot).unwrap();
        clone.discard();
        filler.discard();
        source.finish();
    });
}

#[test]
fn promise_1_a_restored_volume_is_never_formatted_and_a_snapshot_is_no_volume() {
    isolated(|node| {
        node.run("volume create v --size 32Mi -p uid=7");
        let id = node.json("snapshot create v s")["id"].as_str().unwrap().to_owned();
        assert_eq!(node.json("snapshot create v s")["id"], id);
        assert_eq!(node.json("volume create r --from s")["source"], id);
        sh(
            "dd if=/dev/zero of=\"$1\" bs=1M count=32 conv=notrunc",
            &[&node.image(&node.id_of("r"))],
        );
        node.assert_refuses("volume mount r mnt", "it was not formatted");

        node.assert_refuses("snapshot create r s", "of another volume");
        node.assert_refuses("volume create small --from s --size 16Mi", "the source has 32Mi");
        node.assert_refuses("volume create other --from s --fs-type xfs", "ask for ext4");
        node.assert_refuses("volume create r --from v", "another source");
        node.assert_refuses(&format!("volume mount {id} mnt"), "no volume");
        node.assert_refuses("snapshot delete v", "no snapshot");
        let agent = node.agent();
        agent.delete_volume(DeleteVolumeRequest { volume_id: id, ..Default::default() }).unwrap();
        agent.forget_snapshot(&node.id_of("v")).unwrap();
        assert_eq!(node.json("volume list").as_array().unwrap().len(), 2);

        node.run("volume create s --from s --mount mnt");
        assert_eq!(sh("stat -c %u \"$1\"", &[&node.path("mnt")]), "7");
        node.assert_refuses("volume create which --from s", "give one of their ids");
        assert!(node.run("snapshot list").lines().nth(1).unwrap().starts_with("s     v"));
        node.run("snapshot delete s");
        node.run("volume unmount s");
    });
}

#[test]
fn a_snapshot_is_not_deleted_under_a_copy_and_has_what_is_mounted_out_of_sight() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "1G");
        node.configure("", "[pools.other]\nlocation = 'file:other'\nreserve = 0");
        node.run("volume create v --size 16Mi --mount mnt");
        let apart = ["unshare", "--mount", "--propagation", "private"];
        let writer = Background::after(&apart, "echo cached >\"$1/file\"", &[&node.path("mnt")]);
        sh("umount \"$1\"", &[&node.path("mnt")]);
        node.run("snapshot create v s");
        drop(writer);

        let restore = "volume create r --from s -p pool=other";
        node.run("pool list");
        let first_read = step_named(node, "look for data", || drop(node.run(restore)));
        node.run("volume delete r");
        node.arm("pause", first_read);
        std::thread::scope(|scope| {
            scope.spawn(|| node.run(restore));
            wait_until("the copy begins", || node.steps().len() >= first_read);
            let refusal = node.try_run("snapshot delete s");
            node.disarm();
            assert!(refusal.unwrap_err().contains("another call"));
        });
        node.run("snapshot delete s");
        node.run("volume mount r mnt");
        assert_eq!(sh("cat \"$1/file\"", &[&node.path("mnt")]), "cached");
        ["unmount r", "delete r", "delete v"]
            .into_iter()
            .for_each(|words| drop(node.run(&format!("volume {words}"))));
    });
}
