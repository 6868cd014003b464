//! Commits to a standby, on real devices.

mod faults;
pub mod pair;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use holdfast_engine::{
    Caller, Deletion, Engine, Error, Frame, FromStandby, Sharing, ToStandby, Work,
};
use holdfast_host::tracking::faults::blind;
use holdfast_model::parameters::Parameters;
use holdfast_model::{Filesystem, ReplicaStatus, SizeRange, VolumeId, WantedAccess};
use holdfast_pools::Location;

use self::pair::{Pair, mount_bpffs};
use crate::live_copies::hide_btf;
use crate::moves::{engine, in_files, mount_request, reconcile};
use crate::support::sandbox::on_disks;
use crate::support::*;

const RAW: WantedAccess = WantedAccess::Block;
const EXT4: WantedAccess = WantedAccess::Filesystem(None);
const XFS: WantedAccess = WantedAccess::Filesystem(Some(Filesystem::Xfs));

fn in_file_pools<'a>(node: &'a Node, volumes: &[(WantedAccess, u64, &str)]) -> Pair<'a> {
    mount_bpffs();
    let pair = Pair::new(node, ["source", "pool"].map(|name| in_files(node, name)), volumes);
    pair.write(0, 8 << 10);
    pair
}

fn states(engine: &Engine) -> Vec<&'static str> {
    let volumes = engine.list(None, 99, |_| true).unwrap().volumes;
    let mut states: Vec<_> = volumes.iter().map(|volume| volume.state_name()).collect();
    states.sort_unstable();
    states
}

/// Breaks the link in place of the frame that would be the `count`th with data.
fn cut_at(count: usize) -> impl Fn(ToStandby) -> Option<ToStandby> + Send + Sync {
    let seen = AtomicUsize::new(0);
    move |message| {
        let is_data = matches!(message, ToStandby::Frame(_, Frame::Data { .. }));
        (seen.fetch_add(is_data.into(), SeqCst) + usize::from(is_data) < count).then_some(message)
    }
}

#[test]
fn only_changes_cross_and_an_idle_or_remounted_volume_costs_nothing() {
    isolated(|node| {
        let mut pair =
            in_file_pools(node, &[(EXT4, 64, "thick"), (XFS, 300, "thin"), (RAW, 32, "thin")]);
        let problem = |pair: &Pair| {
            pair.source.status(pair.ids[0]).unwrap().problems.pop().map(|it| it.to_string())
        };
        assert!(problem(&pair).unwrap().contains("its standby on n2 has no commit yet"));
        assert!(pair.commit() >= 24 << 20);
        assert_eq!(problem(&pair), None);
        pair.settle();
        assert_eq!([(); 3].map(|()| pair.work()), [Work::Nothing; 3]);

        pair.write(3, 4);
        sh("fallocate -p -o 4M -l 2M \"$1\"; sync -f \"$1\"; fstrim \"${1%/*}\"", &[&pair.data(1)]);
        assert_eq!(pair.work(), Work::Changes);
        assert!(pair.commit() < 3 << 20);
        pair.unmount(&pair.source);
        assert!(pair.source.recover("default").is_empty());
        pair.mount(&pair.source);
        assert_eq!(pair.work(), Work::Changes);
        sh("echo unsynced >>\"$1\"", &[&pair.data(0)]);
        assert!(pair.commit() < 6 << 20);

        let committed = pair.sums();
        pair.write(1, 4);
        let later = pair.sums();
        pair.unmount(&pair.source);
        assert_eq!(
            states(&pair.standby),
            ["journal", "journal", "journal", "standby", "standby", "standby"]
        );
        assert_eq!(pair.promote(), committed);
        assert_eq!(states(&pair.standby), ["ready"; 3]);

        pair.ids.iter().for_each(|id| {
            assert_eq!(reconcile(&pair.source, *id, pair.ownership), ReplicaStatus::Nothing)
        });
        let mut kept = pair.source.list(None, 9, |_| true).unwrap().volumes;
        kept.sort_by_key(|copy| copy.record.clone().unwrap().name);
        pair.ids = kept.iter().map(|copy| pair.source.undelete(copy.id).unwrap().id).collect();
        pair.mount(&pair.source);
        assert_eq!(pair.sums(), later);
        pair.unmount(&pair.source);
        pair.finish();
    });
}

#[test]
fn promise_5_a_broken_round_leaves_the_previous_commit_and_loses_no_change() {
    isolated(|node| {
        let mut pair = in_file_pools(node, &[(RAW, 32, "thick"), (RAW, 32, "thin")]);
        pair.try_commit(cut_at(12), Some).unwrap_err();
        let status = reconcile(&pair.standby, pair.ids[0], pair.ownership);
        assert!(matches!(status, ReplicaStatus::Standby(_, None)));
        assert!(pair.commit() < 8 << 20, "the first copy did not resume");

        let corrupt = |message| match message {
            ToStandby::Frame(1, Frame::Data { offset, bytes, checksum }) => Some(ToStandby::Frame(
                1,
                Frame::Data { offset, bytes: vec![7; bytes.len()].into(), checksum },
            )),
            other => Some(other),
        };
        let without_end =
            |message| Some(message).filter(|it| !matches!(it, ToStandby::Commit { .. }));
        let previous = pair.sums();
        for case in 0..3 {
            pair.write(10 + case * 3, 2 << 10);
            let error = match case {
                0 => pair.try_commit(cut_at(4), Some),
                1 => pair.try_commit(without_end, Some),
                _ => pair.try_commit(corrupt, Some),
            };
            assert_eq!(error.unwrap_err().contains("read back"), case == 2);
            assert_eq!(pair.standby_sums(), previous);
        }
        let without_answer =
            |message| Some(message).filter(|it| !matches!(it, FromStandby::Committed(_)));
        pair.try_commit(Some, without_answer).unwrap_err();
        assert_eq!(pair.standby_sums(), pair.sums());
        pair.write(30, 4);
        assert_eq!(pair.work(), Work::Changes);
        pair.commit();
        let sums = pair.sums();
        pair.unmount(&pair.source);
        assert_eq!(pair.promote(), sums);
        pair.finish();
    });
}

#[test]
fn a_new_agent_goes_on_with_the_pinned_changes_and_any_doubt_compares_everything() {
    isolated(|node| {
        let mut pair = in_file_pools(node, &[(RAW, 32, "thick")]);
        pair.commit();
        let file = sh("find \"$1\" -name '*.img'", &[&node.path("source")]);
        for case in 0..5 {
            let write = || pair.write(case, 4);
            match case {
                1 => assert_eq!(blind(std::process::id(), false, write).unwrap(), 1),
                2 => drop(sh(
                    "echo beside | dd of=\"$1\" seek=99 conv=notrunc,fsync",
                    &[file.as_ref()],
                )),
                _ => write(),
            }
            if case >= 3 {
                // The pins end with a reboot.
                sh("rm -f /sys/fs/bpf/holdfast-*", &[]);
            }
            if case == 1 || case == 4 {
                sh("umount -l /sys/fs/bpf || true", &[]);
            }
            if case != 1 && case != 2 {
                pair.source = in_files(node, "source");
            }
            assert_eq!(
                pair.work(),
                if case == 0 { Work::Changes } else { Work::Comparison },
                "{case}"
            );
            assert_eq!(pair.commit(), 64 << 10, "{case}");
            assert_eq!((pair.standby_sums(), pair.work()), (pair.sums(), Work::Nothing), "{case}");
        }
        pair.unmount(&pair.source);
        pair.finish();
    });
}

#[test]
fn without_tracking_each_commit_compares_everything_and_an_idle_volume_still_costs_nothing() {
    isolated(|node| {
        hide_btf();
        let pair = in_file_pools(node, &[(RAW, 32, "thick")]);
        pair.commit();
        for at in [3, 20] {
            assert_eq!(pair.work(), Work::Nothing);
            pair.write(at, 4);
            assert_eq!((pair.work(), pair.commit()), (Work::Comparison, 64 << 10));
            assert_eq!(pair.standby_sums(), pair.sums());
        }
        pair.unmount(&pair.source);
        pair.finish();
    });
}

#[test]
fn the_volumes_of_a_commit_show_one_instant_while_they_are_written() {
    isolated(|node| {
        let mut pair = in_file_pools(node, &[(EXT4, 64, "thick"), (EXT4, 64, "thin")]);
        let (files, is_over) =
            ([0, 1].map(|index| pair.data(index).with_file_name("count")), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in (0..60_000).take_while(|_| !is_over.load(SeqCst)) {
                    for file in &files {
                        let mut file =
                            std::fs::File::options().append(true).create(true).open(file).unwrap();
                        std::io::Write::write_all(&mut file, b"x")
                            .and_then(|()| file.sync_all())
                            .unwrap();
                    }
                }
            });
            wait_until("the writer runs", || files[1].exists());
            let committed = [(); 6].map(|()| pair.try_commit(Some, Some));
            is_over.store(true, SeqCst);
            assert!(committed.iter().all(Result::is_ok), "{committed:?}");
        });
        pair.unmount(&pair.source);
        pair.promote();
        pair.mount(&pair.standby);
        let [first, second] = files.map(|file| file.metadata().unwrap().len());
        assert!(second > 0 && (second..=second + 1).contains(&first), "{first} and {second}");
        pair.unmount(&pair.standby);
        pair.finish();
    });
}

#[test]
fn a_journal_grows_within_its_pool_and_a_standby_follows_growth() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "600M");
        let mut pair = in_file_pools(node, &[(RAW, 200, "thick")]);
        let (id, room) = (pair.ids[0], |pair: &Pair| {
            pair.standby.pool_statuses().remove(0).state.unwrap().1.available_thick_bytes
        });
        pair.commit();
        let (previous, before) = (pair.sums(), room(&pair));
        sh(&format!("fallocate -l {} \"$1/filler\"", before - (20 << 20)), &[&node.pool()]);
        pair.write(0, 150 << 10);
        assert!(pair.try_commit(Some, Some).unwrap_err().contains("has room for"));
        assert_eq!(pair.standby_sums(), previous);
        sh("rm \"$1/filler\"; sync -f \"$1\"", &[&node.pool()]);
        pair.commit();
        assert!(
            (86 << 20..140 << 20).contains(&(before - room(&pair))),
            "the journal is not counted"
        );
        assert!(matches!(pair.standby.delete(id.journal(), &Deletion::Purge), Err(Error::Journal)));

        pair.source.expand(id, SizeRange { required: Some(240 << 20), limit: None }, None).unwrap();
        pair.write(230, 4);
        assert_eq!(pair.commit(), 64 << 10);
        let sums = pair.sums();
        pair.unmount(&pair.source);
        assert_eq!(pair.promote(), sums);
        pair.finish();
        node.unmount_pool_disk();
    });
}

#[test]
fn promise_5_a_thin_standby_keeps_its_commit_if_its_pool_has_room_only_for_the_journal() {
    isolated(|node| {
        node.give_pool_a_disk("ext4", "400M");
        let pair = in_file_pools(node, &[(RAW, 100, "thin")]);
        pair.commit();
        let previous = pair.sums();
        let free = pair.standby.pool_statuses().remove(0).state.unwrap().1.free_bytes;
        sh(&format!("fallocate -l {} \"$1/filler\"", free - (60 << 20)), &[&node.pool()]);
        pair.write(20, 40 << 10);
        assert!(pair.try_commit(Some, Some).unwrap_err().contains("has room for"));
        assert_eq!(pair.standby_sums(), previous);
        sh("rm \"$1/filler\"; sync -f \"$1\"", &[&node.pool()]);
        pair.commit();
        assert_eq!(pair.standby_sums(), pair.sums());
        pair.unmount(&pair.source);
        pair.finish();
        node.unmount_pool_disk();
    });
}

#[test]
fn the_sweep_shrinks_the_journal_of_an_idle_volume() {
    isolated(|node| {
        let pair = in_file_pools(node, &[(RAW, 150, "thick")]);
        let journal = pair.ids[0].journal();
        let size = || pair.standby.status(journal).unwrap().record.unwrap().size_bytes;
        pair.commit();
        let usual = size();
        pair.write(0, 70 << 10);
        pair.commit();
        for id in [journal, pair.ids[0]] {
            assert!(pair.standby.recover("default").is_empty() && size() >= 2 * usual);
            let path = node.record(&id.to_string());
            let mut record =
                holdfast_model::stored::decode(id, &std::fs::read(&path).unwrap()).unwrap();
            let long_ago = record.created_at - std::time::Duration::from_secs(7200);
            match &mut record.state {
                holdfast_model::State::Standby(standby) => {
                    standby.commit.as_mut().unwrap().instant = long_ago
                }
                _ => record.created_at = long_ago,
            }
            std::fs::write(path, holdfast_model::stored::encode(&record).unwrap()).unwrap();
        }
        assert!(pair.standby.recover("default").is_empty());
        assert_eq!(size(), usual);
        pair.write(0, 64);
        pair.commit();
        assert_eq!(pair.standby_sums(), pair.sums());
        pair.unmount(&pair.source);
        pair.finish();
    });
}

/// Moves the volumes to their standbys, which must need only the last changes.
fn change_roles(pair: &mut Pair) {
    pair.write(2, 4);
    let sums = pair.sums();
    pair.unmount(&pair.source);
    for id in &pair.ids {
        pair.source.seal(*id, pair.ownership).unwrap();
        assert!(matches!(
            reconcile(&pair.standby, *id, pair.ownership),
            ReplicaStatus::Standby(_, Some(_))
        ));
    }
    assert_eq!(pair.work(), Work::Changes);
    assert!(pair.commit() < 2 << 20);
    assert_eq!(pair.work(), Work::Nothing);
    let moved = pair.ownership.moved_to(pair.ownership.standby.unwrap());
    for id in &pair.ids {
        let status = reconcile(&pair.standby, *id, pair.ownership);
        assert!(matches!(status, ReplicaStatus::Incoming(_, replica) if replica.is_complete()));
        pair.source.retire(*id, moved).unwrap();
        assert!(matches!(reconcile(&pair.source, *id, moved), ReplicaStatus::Standby(_, Some(_))));
    }
    let former = pair.source.status(pair.ids[0]).unwrap().record.unwrap();
    assert_eq!(former.standby().unwrap().latest().unwrap().members.len(), pair.ids.len());
    std::mem::swap(&mut pair.source, &mut pair.standby);
    pair.ownership = moved;
    assert!(pair.standby.recover("default").is_empty());
    pair.keep().unwrap();
    pair.mount(&pair.source);
    assert_eq!(pair.sums(), sums);
    pair.write(5, 4);
    assert!(pair.commit() < 2 << 20);
}

fn there_and_back(mut pair: Pair) {
    pair.write(0, 8 << 10);
    pair.commit();
    change_roles(&mut pair);
    change_roles(&mut pair);
    let sums = pair.sums();
    pair.unmount(&pair.source);
    assert_eq!(pair.promote(), sums);
    pair.finish();
}

#[test]
fn a_move_to_the_standby_needs_one_round_and_leaves_the_old_copy_as_the_standby() {
    isolated(|node| there_and_back(in_file_pools(node, &[(EXT4, 64, "thick"), (RAW, 16, "thin")])));
}

#[test]
fn a_standby_works_between_a_file_pool_and_lvm() {
    on_disks(&["2G", "1G"], &[&[0, 1]], |node, _| {
        sh(
            "yes junk | dd of=/dev/vda bs=1M count=200 iflag=fullblock; vgcreate -q pool /dev/vda",
            &[],
        );
        sh("mkfs.ext4 -q /dev/vdb; mkdir \"$1\"; mount /dev/vdb \"$1\"", &[&node.path("first")]);
        mount_bpffs();
        let lvm = engine(node, "second", Location::Group { name: "pool".into(), disks: None });
        there_and_back(Pair::new(
            node,
            [in_files(node, "first"), lvm],
            &[(EXT4, 32, "thick"), (RAW, 16, "thin")],
        ));
    });
}

#[test]
fn promise_5_a_commit_from_lvm_does_not_count_if_the_volume_has_grown_meanwhile() {
    on_disks(&["1G", "1G"], &[&[0, 1]], |node, _| {
        sh("vgcreate -q pool /dev/vda", &[]);
        sh("mkfs.ext4 -q /dev/vdb; mkdir \"$1\"; mount /dev/vdb \"$1\"", &[&node.path("second")]);
        mount_bpffs();
        let lvm = || engine(node, "first", Location::Group { name: "pool".into(), disks: None });
        let mut pair = Pair::new(node, [lvm(), in_files(node, "second")], &[(RAW, 8, "thick")]);
        pair.commit();
        let (id, other, previous) = (pair.ids[0], lvm(), pair.standby_sums());
        pair.write(0, 64);
        let grow = move |message| {
            if let holdfast_engine::FromStandby::Needs(_) = message {
                other
                    .expand(id, SizeRange { required: Some(16 << 20), limit: None }, None)
                    .unwrap();
            }
            Some(message)
        };
        assert!(pair.try_commit(Some, grow).unwrap_err().contains("grew meanwhile"));
        assert_eq!(pair.standby_sums(), previous);
        pair.commit();
        let sums = pair.sums();
        pair.unmount(&pair.source);
        assert_eq!(pair.promote(), sums);
    });
}

#[test]
fn promise_4_a_standby_that_is_turned_off_leaves_no_journal_no_device_and_no_pin() {
    isolated(|node| {
        let pair = in_file_pools(node, &[(EXT4, 64, "thick")]);
        let id = pair.ids[0];
        pair.commit();
        assert!(matches!(crate::moves::mount(node, &pair.standby, id, None), Err(Error::Standby)));
        pair.unmount(&pair.source);
        assert!(!node.loop_devices(&id.to_string()).is_empty());
        pair.source.modify(id, &Parameters::parse([("standbyEvery", "off")]).unwrap()).unwrap();
        assert!(pair.source.recover("default").is_empty());
        assert!(
            node.is_inactive(&id.to_string())
                && pair.source.status(id).unwrap().problems.is_empty()
        );
        assert_eq!(sh("ls /sys/fs/bpf | grep holdfast || true", &[]), "");

        // A late order must not reach a standby that a later ownership has named.
        let earlier = holdfast_model::Ownership { epoch: 1, ..pair.ownership };
        pair.standby.remove_standby(id, earlier).unwrap();
        assert_eq!(states(&pair.standby), ["journal", "standby"]);
        pair.standby.remove_standby(id, pair.ownership).unwrap();
        assert_eq!(node.volume_files(), [] as [String; 0]);
        pair.finish();
    });
}

#[test]
fn promise_5_no_commit_takes_only_one_of_a_pods_volumes() {
    isolated(|node| {
        let mut pair = in_file_pools(node, &[(EXT4, 32, "thick"), (EXT4, 32, "thick")]);
        let (both, pod) =
            (pair.ids.clone(), node.path("pods/5f0c1b9e-7d2a-4c58-b3e6-1a7f9d04c2e8"));
        pair.unmount(&pair.source);
        std::fs::create_dir_all(&pod).unwrap();
        let paths = |id: &VolumeId| [node.path(&format!("stage-{id}")), pod.join(id.to_string())];
        let publish = |engine: &Engine, id: &VolumeId| {
            let [stage, target] = paths(id);
            engine.stage(*id, EXT4, &mount_request(stage.clone())).unwrap();
            engine.publish(*id, EXT4, &stage, Sharing::Shared, &mount_request(target)).unwrap();
        };
        pair.ids.truncate(1);
        publish(&pair.source, &both[0]);
        pair.commit();
        publish(&pair.source, &both[1]);
        write_data(&paths(&both[0])[1].join("file"), 1);
        let before = pair.standby_sums();
        assert!(pair.try_commit(Some, Some).unwrap_err().contains("yet to group"));
        assert_eq!(pair.standby_sums(), before);

        pair.ids.clone_from(&both);
        pair.commit();
        pair.source.unpublish(Some(both[1]), &paths(&both[1])[1], Caller::ThisProcess).unwrap();
        pair.ids.truncate(1);
        pair.commit();
        for id in &both {
            let [stage, target] = paths(id);
            pair.source.unpublish(Some(*id), &target, Caller::ThisProcess).unwrap();
            pair.source.unstage(*id, &stage, Caller::ThisProcess).unwrap();
        }
        pair.finish();
    });
}
