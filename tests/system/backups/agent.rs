//! Backups through CSI, and on a schedule.

use holdfast_model::Source;

use super::names;
use super::store::{PASSWORD, Store};
use crate::agent::get;
use crate::snapshots::from;
use crate::standbys::pair::mount_bpffs;
use crate::support::*;

fn until_done<T>(call: impl Fn() -> tonic::Result<T>) -> tonic::Result<T> {
    loop {
        match call() {
            Err(status) if status.code() == Code::Aborted => {}
            outcome => return outcome,
        }
    }
}

fn assert_restores(agent: &Agent, snapshot: &Snapshot, expected: &str) {
    let restored = agent
        .try_claim(
            from(Source::Snapshot, &snapshot.snapshot_id, request("restored", Kind::Ext4, "")),
            Kind::Ext4,
        )
        .unwrap();
    restored.assert_holds(expected);
    restored.delete().unwrap();
}

#[test]
fn a_snapshot_or_a_group_with_a_repository_outlasts_its_volumes() {
    isolated(|node| {
        let _store = Store::in_directory(node);
        let agent = node.agent();
        let [a, b] = ["a", "b"].map(|name| agent.claim(name, Kind::Ext4, ""));
        let sums = [(&a, 1), (&b, 2)].map(|(claim, seed)| {
            claim.start();
            (claim.id.clone(), write_data(&claim.data(), seed))
        });
        let take = |id: &str, parameters| {
            let (name, source_volume_id, parameters) =
                ("s".to_owned(), id.to_owned(), pairs(parameters));
            let request =
                CreateSnapshotRequest { name, source_volume_id, parameters, ..Default::default() };
            until_done(|| agent.create_snapshot(request.clone())).map(|it| it.snapshot.unwrap())
        };
        assert_refused(take(&a.id, "backupRepository=defalt"), Code::InvalidArgument, "default");
        let single = take(&a.id, "backupRepository=default").unwrap();
        assert_eq!(take(&a.id, "backupRepository=default").unwrap(), single);
        assert_refused(
            take(&b.id, "backupRepository=default"),
            Code::AlreadyExists,
            "another name",
        );
        let request = CreateVolumeGroupSnapshotRequest {
            name: "g".into(),
            source_volume_ids: vec![a.id.clone(), b.id.clone()],
            parameters: pairs("backupRepository=default"),
            ..Default::default()
        };
        let group = until_done(|| agent.create_volume_group_snapshot(request.clone()));
        let VolumeGroupSnapshot { group_snapshot_id, snapshots, .. } =
            group.unwrap().group_snapshot.unwrap();
        a.stop();
        a.delete().unwrap();
        b.finish();

        for snapshot in snapshots.iter().chain([&single]) {
            let (_, expected) =
                sums.iter().find(|(id, _)| *id == snapshot.source_volume_id).unwrap();
            assert_restores(&agent, snapshot, expected);
        }
        let delete = |one: &Snapshot| {
            agent.delete_snapshot(DeleteSnapshotRequest {
                snapshot_id: one.snapshot_id.clone(),
                ..Default::default()
            })
        };
        assert_refused(delete(&snapshots[0]), Code::InvalidArgument, "group");
        delete(&single).and_then(|_| delete(&single)).unwrap();
        agent
            .delete_volume_group_snapshot(DeleteVolumeGroupSnapshotRequest {
                group_snapshot_id,
                ..Default::default()
            })
            .unwrap();
        assert_eq!(names(node), [] as [String; 0]);
        assert!(!agent.log().contains(PASSWORD));
    });
}

#[test]
fn the_schedule_keeps_the_last_good_backup_and_shows_a_failure() {
    isolated(|node| {
        let store = Store::in_directory(node);
        mount_bpffs();
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let expected = claim.fill();
        assert_refused(
            claim.modify("backupRepository=other"),
            Code::InvalidArgument,
            "of this node",
        );
        claim.modify("backupEvery=10s backupKeep=1").unwrap();
        let count = || agent.log().matches("\"backed up\"").count();
        wait_until("there have been two backups", || count() == 2);
        store.set("RESTIC_PASSWORD", "wrong");
        let condition = || claim.stats().unwrap().volume_condition.unwrap();
        wait_until("the failure shows", || condition().message.contains("check RESTIC_PASSWORD"));
        assert!(
            condition().abnormal && get(&agent, "/metrics").contains("volume_backup_age_seconds{")
        );
        claim.finish();

        store.set("RESTIC_PASSWORD", PASSWORD);
        let [name] = &names(node)[..] else { panic!("{:?}", names(node)) };
        node.run(&format!("volume create copy --from-backup {name} --mount copy"));
        assert_eq!(checksum(&node.path("copy/data")), expected);
        super::remove(node, "copy");
    });
}
