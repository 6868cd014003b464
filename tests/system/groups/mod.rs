//! Group snapshots, on the command line and through CSI.

mod faults;
mod postgres;

use std::fs;

use holdfast_model::Source;
use serde_json::{Value, json};

use crate::backends::on_lvm;
use crate::faults::step_named;
use crate::snapshots::from;
use crate::support::*;

const OTHER_POOL: &str = "[pools.other]\nlocation = 'file:other'\nreserve = 0";

/// Makes the volume `a` in the pool `default` and `b` in `other`, and returns their checksums.
fn two_volumes_in_two_pools(node: &Node) -> [String; 2] {
    node.configure("", OTHER_POOL);
    [("a", "default", 1), ("b", "other", 2)].map(|(name, pool, seed)| {
        node.run(&format!("volume create {name} --size 2Mi --block -p pool={pool} --mount raw"));
        let sum = write_data(&node.path("raw"), seed);
        node.run(&format!("volume unmount {name}"));
        sum
    })
}

fn field(list: &Value, name: &str) -> Vec<String> {
    let all = list.as_array().unwrap().iter();
    let mut values: Vec<_> = all.map(|one| one[name].as_str().unwrap_or("-").to_owned()).collect();
    values.sort();
    values
}

fn restored_checksum(node: &Node, snapshot: &str) -> String {
    node.run(&format!("volume create restored --from {snapshot} --mount raw"));
    let sum = checksum(&node.path("raw"));
    node.run("volume unmount restored");
    node.run("volume delete restored");
    sum
}

impl Agent<'_> {
    fn take_group(&self, name: &str, ids: &[&String]) -> tonic::Result<VolumeGroupSnapshot> {
        let request = CreateVolumeGroupSnapshotRequest {
            name: name.into(),
            source_volume_ids: ids.iter().copied().cloned().collect(),
            ..Default::default()
        };
        Ok(self.create_volume_group_snapshot(request)?.group_snapshot.unwrap())
    }

    fn get_group(&self, id: &str, members: &[String]) -> tonic::Result<VolumeGroupSnapshot> {
        let request = GetVolumeGroupSnapshotRequest {
            group_snapshot_id: id.into(),
            snapshot_ids: members.into(),
            ..Default::default()
        };
        Ok(self.get_volume_group_snapshot(request)?.group_snapshot.unwrap())
    }

    fn delete_group(&self, id: &str, members: &[String]) -> tonic::Result<()> {
        let request = DeleteVolumeGroupSnapshotRequest {
            group_snapshot_id: id.into(),
            snapshot_ids: members.into(),
            ..Default::default()
        };
        self.delete_volume_group_snapshot(request).map(drop)
    }

    fn listed_snapshots(&self) -> Vec<Snapshot> {
        let entries = self.list_snapshots(Default::default()).unwrap().entries;
        entries.into_iter().map(|entry| entry.snapshot.unwrap()).collect()
    }
}

#[test]
fn a_group_spans_pools_is_taken_once_and_is_deleted_only_whole() {
    isolated(|node| {
        let sums = two_volumes_in_two_pools(node);
        let group = node.json("snapshot create-group g a b");
        assert_eq!(node.json("snapshot create-group g b a"), group);
        assert_eq!(
            node.run("snapshot create-group g a b").trim(),
            "g is a group snapshot of one instant: g-a, g-b."
        );
        let listed = node.json("snapshot list");
        assert_eq!(listed, group["snapshots"]);
        assert_eq!(field(&listed, "pool"), ["default", "other"]);
        for (member, of_group) in [("group", "name"), ("groupId", "id"), ("createdAt", "createdAt")]
        {
            assert_eq!(field(&listed, member), [group[of_group].as_str().unwrap(); 2]);
        }
        assert!(node.run("snapshot list").lines().skip(1).all(|line| line.ends_with(" g")));

        node.assert_refuses("snapshot delete g-a", "snapshot delete-group");
        node.assert_refuses("snapshot create a g-a", "is a member of the group snapshot \"g\"");
        node.run("volume delete a");
        assert_eq!(["g-a", "g-b"].map(|member| restored_checksum(node, member)), sums);
        node.run(&format!("snapshot delete-group {}", group["id"].as_str().unwrap()));
        node.assert_refuses("snapshot delete-group g", "no group snapshot \"g\"");
        node.run("volume delete b");
        assert_eq!(faults::files(node), [] as [String; 0]);
    });
}

#[test]
fn a_mistaken_group_is_refused_and_changes_nothing() {
    isolated(|node| {
        let sums = two_volumes_in_two_pools(node);
        node.run("volume create a-b --size 2Mi --block");
        node.run("volume create gone --size 2Mi --block");
        node.run("volume delete gone --quarantine");
        node.run("snapshot create a taken-b");
        node.run("snapshot create-group g a-b");
        let (before, id) = (faults::files(node), node.id_of("a"));
        for (words, message) in [
            ("g", "<VOLUME>"),
            ("h a b a", "\"a\" is in the group twice"),
            (&format!("h a {id}"), "is in the group twice"),
            (&format!("h{}", " a".repeat(33)), "at most 32 volumes, not 33"),
            ("h a missing", "no volume \"missing\""),
            ("h a gone", "was deleted"),
            ("g a", "exists, of other volumes"),
            ("g a-b b", "exists, of other volumes"),
            ("taken a b", "would be named \"taken-b\""),
            ("g-a a b", "would be named \"g-a-b\""),
            (&format!("{} a", "n".repeat(129)), "1 to 128 bytes"),
            ("\u{1b}[2J a", "\\u{1b}[2J"),
        ] {
            node.assert_refuses(&format!("snapshot create-group {words}"), message);
        }
        node.assert_refuses("snapshot delete-group taken-b", "no group snapshot");
        assert_eq!(faults::files(node), before);
        assert_eq!(restored_checksum(node, "taken-b"), sums[0]);

        let longest = "n".repeat(128);
        let group = node.json(&format!("snapshot create-group {longest} a b"));
        let mut restored: Vec<_> = field(&group["snapshots"], "name")
            .iter()
            .map(|one| restored_checksum(node, one))
            .collect();
        restored.sort_by_key(|sum| *sum != sums[0]);
        assert_eq!(restored, sums);
        node.run(&format!("snapshot delete-group {longest}"));
        assert_eq!(faults::files(node), before);
    });
}

#[test]
fn a_group_that_does_not_fit_leaves_no_member() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "512M");
        two_volumes_in_two_pools(node);
        node.run("volume create c --size 16Mi --block --mount raw");
        sh("dd if=/dev/urandom of=\"$1\" bs=1M count=16 conv=fsync", &[&node.path("raw")]);
        node.run("volume unmount c");
        let room = node.json("pool list")[0]["availableBytes"].as_i64().unwrap();
        node.run(&format!("volume create large --block --size {}Mi", room / MIB - 8));
        let before = faults::files(node);
        node.assert_refuses("snapshot create-group g a b c", "has room for");
        assert_eq!(faults::files(node), before);
    });
}

#[test]
fn the_group_controller_service_keeps_to_the_specification() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "1G");
        let agent = node.agent();
        let claims = ["a", "b"].map(|name| agent.claim(name, Kind::Ext4, ""));
        let sums = claims.each_ref().map(|claim| {
            claim.start();
            write_data(&claim.data(), claim.id.bytes().map(u64::from).sum())
        });
        let [a, b] = claims.each_ref().map(|claim| &claim.id);
        assert_refused(agent.take_group("g", &[]), Code::InvalidArgument, "at least one");
        assert_refused(agent.take_group("g", &[a, a]), Code::InvalidArgument, "twice");
        assert_refused(agent.take_group("g", &[a, &"x".into()]), Code::NotFound, "no volume");
        let with_parameter = CreateVolumeGroupSnapshotRequest {
            name: "g".into(),
            source_volume_ids: vec![a.clone()],
            parameters: pairs("speed=high"),
            ..Default::default()
        };
        assert_refused(
            agent.create_volume_group_snapshot(with_parameter),
            Code::InvalidArgument,
            "speed",
        );

        let group = agent.take_group("g", &[a, b]).unwrap();
        let id = &group.group_snapshot_id;
        let members: Vec<_> = group.snapshots.iter().map(|one| one.snapshot_id.clone()).collect();
        assert!(group.ready_to_use && agent.listed_snapshots() == group.snapshots);
        assert_eq!(agent.get_group(id, &members).unwrap(), group);
        assert_refused(agent.take_group("g", &[a]), Code::AlreadyExists, "other volumes");
        assert_refused(agent.forget_snapshot(&members[1]), Code::InvalidArgument, "alone");
        assert_refused(
            agent.get_group(id, &members[..1]),
            Code::InvalidArgument,
            "its members are",
        );
        assert_refused(
            agent.delete_group(id, &members[1..]),
            Code::InvalidArgument,
            "its members are",
        );
        // The id of a member or of a volume is not the id of a group, nor the other way round.
        agent.delete_group(&members[0], &[]).and_then(|()| agent.delete_group(a, &[])).unwrap();
        agent.forget_snapshot(id).unwrap();
        claims.iter().for_each(Claim::discard);
        assert_eq!(agent.take_group("g", &[b, a]).unwrap(), group);

        for (source, sum) in [a, b].into_iter().zip(&sums) {
            let member =
                group.snapshots.iter().find(|one| one.source_volume_id == *source).unwrap();
            assert_eq!(
                (&member.group_snapshot_id, member.creation_time),
                (id, group.creation_time)
            );
            let wanted = from(Source::Snapshot, &member.snapshot_id, request("r", Kind::Ext4, ""));
            let restored = agent.try_claim(wanted, Kind::Ext4).unwrap();
            restored.assert_holds(sum);
            restored.discard();
        }
        agent.delete_group(id, &members).and_then(|()| agent.delete_group(id, &members)).unwrap();
        assert_refused(agent.get_group(id, &members), Code::NotFound, "no group snapshot");
        node.assert_nothing_is_left(a);
    });
}

#[test]
fn a_group_of_running_volumes_spans_thick_and_thin_lvm_and_a_file_pool() {
    on_lvm(|node| {
        node.use_lvm(&format!("disks.path = '/dev/vd*'\n{OTHER_POOL}"));
        let volumes = [
            ("thick", "provisioning=thick"),
            ("thin", "provisioning=thin"),
            ("file", "pool=other"),
        ];
        let mut seeds = 1..;
        let mut write =
            |name: &str| write_data(&node.path(name).join("data"), seeds.next().unwrap());
        let sums = volumes.map(|(name, parameter)| {
            node.run(&format!("volume create {name} --size 16Mi -p {parameter} --mount {name}"));
            write(name)
        });
        node.run("snapshot create-group g thick thin file");
        for ((name, _), sum) in volumes.into_iter().zip(sums) {
            write(name);
            node.run(&format!("volume create r --from g-{name} -p pool=other --mount r"));
            assert_eq!(checksum(&node.path("r/data")), sum);
            for volume in [name, "r"] {
                node.run(&format!("volume unmount {volume}"));
                node.run(&format!("volume delete {volume}"));
            }
        }
        node.run("snapshot delete-group g");
        node.run("pool wipe");
        assert_eq!((node.volume_files(), node.json("snapshot list")), (Vec::new(), json!([])));
    });
}

#[test]
fn a_group_that_is_being_taken_is_not_seen_and_not_swept() {
    isolated(|node| {
        two_volumes_in_two_pools(node);
        let (take, ids) = ("snapshot create-group g a b", ["a", "b"].map(|name| node.id_of(name)));
        step_named(node, "", || drop(node.run(take)));
        // The last new record makes the leader ready, and the other member is ready before it.
        let commit = node.steps().iter().rposition(|step| step.starts_with("write")).unwrap() + 1;
        node.run("snapshot delete-group g");
        node.arm("pause", commit);
        let mut taking = Background(node.command(&[]).args(take.split(' ')).spawn().unwrap());
        wait_until("it is about to commit", || node.steps().len() >= commit);
        let agent = node.agent();
        assert_eq!(field(&node.json("snapshot list"), "state"), ["creating", "ready"]);
        assert_eq!(agent.listed_snapshots(), []);
        assert_refused(agent.take_group("g", &ids.each_ref()), Code::Aborted, "being copied");
        node.disarm();
        assert!(taking.0.wait().unwrap().success());
        assert_eq!(agent.listed_snapshots().len(), 2);
    });
}

#[test]
fn no_member_is_deleted_while_one_is_being_restored() {
    isolated(|node| {
        let sums = two_volumes_in_two_pools(node);
        node.run("snapshot create-group g a b");
        for (member, pool) in [("g-a", "other"), ("g-b", "default")] {
            let restore = format!("volume create r --from {member} -p pool={pool}");
            let first_read = step_named(node, "look for data", || drop(node.run(&restore)));
            node.run("volume delete r");
            node.arm("pause", first_read);
            std::thread::scope(|scope| {
                scope.spawn(|| node.run(&restore));
                wait_until("the copy begins", || node.steps().len() >= first_read);
                let refusal = node.try_run("snapshot delete-group g");
                node.disarm();
                assert!(refusal.unwrap_err().contains("another call"));
            });
            node.run("volume delete r");
        }
        assert_eq!(["g-a", "g-b"].map(|member| restored_checksum(node, member)), sums);
    });
}

#[test]
fn promise_3_a_lost_or_damaged_member_takes_no_other_with_it() {
    isolated(|node| {
        let sums = two_volumes_in_two_pools(node);
        let group = node.json("snapshot create-group g a b");
        let (id, members) = (group["id"].as_str().unwrap(), &group["snapshots"]);
        let agent = node.agent();
        // Each member is the victim once, so one of them is the leader.
        for (victim, pool, survivor) in [(0, "pool", 1), (1, "other", 0)] {
            let assert_survives = || {
                agent.restart();
                let name = members[survivor]["id"].as_str().unwrap();
                let image = sh("find \"$1\" -name \"$2.img\"", &[&node.path(""), name.as_ref()]);
                assert_eq!(checksum(image.as_ref()), sums[survivor]);
            };
            let (lost, away) = (members[victim]["id"].as_str().unwrap(), node.path("away"));
            let record = node.path(pool).join(format!("records/{}/{lost}.json", &lost[..16]));
            let whole = fs::read(&record).unwrap();

            fs::write(&record, "{").unwrap();
            assert_refused(agent.delete_group(id, &[]), Code::FailedPrecondition, "damaged");
            assert_survives();
            fs::remove_file(&record).unwrap();
            assert_refused(agent.delete_group(id, &[]), Code::FailedPrecondition, "no record");
            assert_survives();
            fs::create_dir_all(record.parent().unwrap()).unwrap();
            fs::write(&record, whole).unwrap();

            // An empty directory is what a disk that is not mounted leaves.
            fs::rename(node.path(pool), &away)
                .and_then(|()| fs::create_dir(node.path(pool)))
                .unwrap();
            assert_refused(agent.delete_group(id, &[]), Code::FailedPrecondition, "unavailable");
            assert_survives();
            fs::rename(&away, node.path(pool)).unwrap();

            let image = sh("find \"$1\" -name \"$2.img\"", &[&node.path(pool), lost.as_ref()]);
            sh("mv \"$1\" \"$2\"; truncate -s 1M \"$1\"", &[image.as_ref(), &away]);
            assert_refused(agent.get_group(id, &[]), Code::FailedPrecondition, "lost its member");
            fs::rename(&away, image).unwrap();
            assert_eq!(agent.get_group(id, &[]).unwrap().snapshots.len(), 2);
        }

        let leader = field(members, "id").remove(0);
        sh("find \"$1\" -name \"$2.*\" -delete", &[&node.path(""), leader.as_ref()]);
        agent.restart();
        assert_refused(agent.get_group(id, &[]), Code::FailedPrecondition, "has lost its member");
        node.assert_refuses("snapshot create-group g a b", "has lost its member");
        let [survivor] = &field(&node.json("snapshot list"), "name")[..] else { panic!() };
        assert!(sums.contains(&restored_checksum(node, survivor)));
        agent.delete_group(id, &[]).unwrap();
        assert_eq!(node.json("snapshot list"), json!([]));
    });
}
