//! One node's part in a move, with two engines as the nodes.

use std::time::Duration;

use holdfast_engine::{Deletion, Engine, Error, Frame, FrameStream, MountRequest, Settings};
use holdfast_model::parameters::Parameters;
use holdfast_model::{
    CreateRequest, Description, Filesystem, IncomingReplica, Ownership, ReplicaStatus, SizeRange,
    State, VolumeId, WantedAccess,
};
use holdfast_pools::{Location, PoolSpec, Pools, Reserve};

use crate::support::sandbox::on_disks;
use crate::support::*;

pub fn engine(node: &Node, name: &str, location: Location) -> Engine {
    engine_of(node, name, vec![PoolSpec::new("default".into(), location)])
}

/// This node has several file pools.
pub fn in_pools(node: &Node, names: &[&str]) -> Engine {
    let spec = |name: &&str| {
        PoolSpec::new((*name).into(), Location::Directory(node.path(&format!("pool/{name}"))))
    };
    engine_of(node, "pools", names.iter().map(spec).collect())
}

pub fn engine_of(node: &Node, name: &str, mut specs: Vec<PoolSpec>) -> Engine {
    specs.iter_mut().for_each(|spec| spec.reserve = Reserve::Bytes(0));
    let settings =
        Settings { io_cgroup: None, mount_roots: Vec::new(), lock_timeout: Duration::from_secs(5) };
    let engine =
        Engine::new(Pools::new(specs.clone(), &node.path(&format!("{name}-state"))), settings);
    specs.iter().for_each(|spec| engine.prepare_pool(&spec.name).unwrap());
    engine
}

pub fn in_files(node: &Node, name: &str) -> Engine {
    engine(node, name, Location::Directory(node.path(name)))
}

pub fn reconcile(engine: &Engine, id: VolumeId, ownership: Ownership) -> ReplicaStatus {
    engine.reconcile(id, ownership, &Parameters::default()).unwrap()
}

/// Only an encrypted volume looks at the passphrase.
pub fn mount_request(path: std::path::PathBuf) -> MountRequest {
    let passphrase = holdfast_model::Passphrase::parse(PASSPHRASE.as_bytes()).unwrap();
    let passphrases = Some(holdfast_model::Passphrases::new(passphrase, None));
    MountRequest { passphrases, ..MountRequest::at(path) }
}

pub fn mount(
    node: &Node,
    engine: &Engine,
    id: VolumeId,
    confirmed_epoch: Option<u64>,
) -> Result<(), Error> {
    engine.mount(id, &MountRequest { confirmed_epoch, ..mount_request(node.path("mounted")) })
}

pub fn frames(source: &Engine, sealed: &Description, arrival: IncomingReplica) -> Vec<Frame> {
    let stream = source.send_copy(sealed.id(), sealed.epoch(), arrival.copied_bytes).unwrap();
    stream.frames.map(Result::unwrap).collect()
}

fn data_bytes(frames: &[Frame]) -> i64 {
    frames
        .iter()
        .map(|frame| if let Frame::Data { bytes, .. } = frame { bytes.len() as i64 } else { 0 })
        .sum()
}

pub fn receive(
    target: &Engine,
    sealed: &Description,
    arrival: IncomingReplica,
    frames: Vec<Frame>,
) -> Result<(), Error> {
    let frames = Box::new(frames.into_iter().map(Ok));
    target.receive_copy(sealed, arrival, FrameStream { frames, cancellation: Default::default() })
}

/// With a corrupted try and an interrupted one first.
pub fn move_volume(
    source: &Engine,
    target: &Engine,
    id: VolumeId,
    ownership: Ownership,
) -> Ownership {
    let sealed = source.seal(id, ownership).unwrap();
    assert!(matches!(source.expand(id, SizeRange::default(), None), Err(Error::Moving)));
    let prepare = || target.prepare_incoming(&sealed, ownership, false).unwrap();
    let (pool, arrival) = prepare();
    let whole = frames(source, &sealed, arrival);
    let mut corrupted = whole.clone();
    let data = corrupted.iter_mut().filter_map(|frame| match frame {
        Frame::Data { bytes, .. } => Some(bytes),
        _ => None,
    });
    let mut data: Vec<_> = data.collect();
    assert!(data_bytes(&whole) < 80 * MIB, "zeros were sent");
    *data[0] = vec![7; data[0].len()].into();
    assert!(
        receive(target, &sealed, arrival, corrupted).unwrap_err().to_string().contains("read back")
    );
    assert_eq!(prepare().1, arrival);
    receive(target, &sealed, arrival, whole[..whole.len() - 2].to_vec()).unwrap_err();
    let (_, resumed) = prepare();
    assert!(resumed.copied_bytes > 0 && !resumed.is_complete());
    receive(target, &sealed, resumed, frames(source, &sealed, resumed)).unwrap();

    let moved = ownership.moved_to(pool);
    assert!(matches!(reconcile(target, id, moved), ReplicaStatus::Current(_)));
    moved
}

fn there_and_back(node: &Node, first: &Engine, second: &Engine) {
    let parameters = Parameters::parse([("failoverMode", "availability")]).unwrap();
    let size = SizeRange { required: Some(200 << 20), limit: None };
    let request = CreateRequest {
        name: "v".into(),
        source: None,
        size,
        access: WantedAccess::Block,
        parameters,
    };
    let id = first.create(&request).unwrap().record().id;
    let (device, mut ownership) = (node.path("mounted"), Ownership::first(id));
    let sum = || sh("cksum <\"$1\"", &[&device]);
    reconcile(first, id, ownership);
    assert!(matches!(mount(node, first, id, None), Err(Error::OwnerNotConfirmed)));

    for (round, (source, target)) in [(first, second), (second, first)].into_iter().enumerate() {
        mount(node, source, id, Some(ownership.epoch)).unwrap();
        let fill = format!(
            "yes {round} | head -c 66M >\"$1\"; yes {round} | dd of=\"$1\" bs=4k seek=40000 count=1 conv=fsync"
        );
        sh(&fill, &[&device]);
        let written = sum();
        assert!(matches!(source.seal(id, ownership), Err(Error::InUse(_))));
        source.unmount(id, None).unwrap();

        let old = ownership;
        ownership = move_volume(source, target, id, old);
        assert!(matches!(mount(node, source, id, Some(old.epoch)), Err(Error::Moving)));
        assert_eq!(reconcile(source, id, ownership), ReplicaStatus::Nothing);
        mount(node, target, id, Some(ownership.epoch)).unwrap();
        assert_eq!(sum(), written);
        target.unmount(id, None).unwrap();
    }
    let states = |engine: &Engine| {
        let volumes = engine.list(None, 9, |volume| volume.problems.is_empty()).unwrap().volumes;
        let mut states: Vec<_> =
            volumes.iter().map(|volume| (volume.state_name(), volume.id == id)).collect();
        states.sort_unstable();
        states
    };
    assert_eq!(states(first), [("quarantined", false), ("ready", true)]);
    assert_eq!(states(second), [("quarantined", false)]);

    // A move that is called off leaves the source as it was, and nothing at the target.
    let sealed = first.seal(id, ownership).unwrap();
    second.prepare_incoming(&sealed, ownership, false).unwrap();
    assert!(matches!(reconcile(first, id, ownership.renewed()), ReplicaStatus::Current(_)));
    assert!(matches!(first.seal(id, ownership), Err(Error::OwnershipChanged)));
    assert_eq!(reconcile(second, id, ownership.renewed()), ReplicaStatus::Nothing);
    assert_eq!((first.record(id).unwrap().state, states(second).len()), (State::Ready, 1));
}

fn only_what_is_used_leaves_lvm(node: &Node, lvm: &Engine, files: &Engine, filesystem: &str) {
    for is_clean in [true, false] {
        let parameters =
            Parameters::parse([("failoverMode", "availability"), ("fsType", filesystem)]).unwrap();
        let size = SizeRange { required: Some(300 << 20), limit: None };
        let request = CreateRequest {
            name: "fs".into(),
            source: None,
            size,
            access: WantedAccess::Filesystem(None),
            parameters,
        };
        let (id, place) = (lvm.create(&request).unwrap().record().id, node.path("mounted"));
        mount(node, lvm, id, None).unwrap();
        sh(
            "yes deleted | head -c 60M >\"$1/old\"; sync \"$1/old\"; rm \"$1/old\"; sync -f \"$1\"",
            &[&place],
        );
        let sum = write_data(&place.join("data"), 3);
        if !is_clean {
            // The file is then in the log alone, and its blocks seem free.
            sh("xfs_io -xc shutdown \"$1\"", &[&place]);
        }
        lvm.unmount(id, None).unwrap();

        let ownership = Ownership::first(id);
        let sealed = lvm.seal(id, ownership).unwrap();
        let (pool, arrival) = files.prepare_incoming(&sealed, ownership, false).unwrap();
        let sent = frames(lvm, &sealed, arrival);
        assert_eq!(data_bytes(&sent) < 40 * MIB, is_clean);
        receive(files, &sealed, arrival, sent).unwrap();
        reconcile(files, id, ownership.moved_to(pool));
        mount(node, files, id, Some(2)).unwrap();
        assert_eq!(checksum(&place.join("data")), sum);
        files.unmount(id, None).unwrap();
        let check = if filesystem == "xfs" { "xfs_repair -nf" } else { "e2fsck -fn" };
        sh(&format!("{check} \"$1\""), &[&node.path(&format!("first/thick/{id}.img"))]);
        for engine in [lvm, files] {
            engine.delete(id, &Deletion::Purge).unwrap();
        }
    }
}

/// Makes an availability volume of 300 MiB that is the current copy at epoch 1.
fn tracked(engine: &Engine, access: WantedAccess) -> VolumeId {
    let request = CreateRequest {
        name: "tracked".into(),
        source: None,
        size: SizeRange { required: Some(300 << 20), limit: None },
        access,
        parameters: Parameters::parse([("failoverMode", "availability")]).unwrap(),
    };
    let id = engine.create(&request).unwrap().record().id;
    reconcile(engine, id, Ownership::first(id));
    id
}

/// Moves a volume that is not in use, and returns its new ownership.
fn hand_over(source: &Engine, target: &Engine, id: VolumeId, ownership: Ownership) -> Ownership {
    let sealed = source.seal(id, ownership).unwrap();
    let (pool, arrival) = target.prepare_incoming(&sealed, ownership, false).unwrap();
    receive(target, &sealed, arrival, frames(source, &sealed, arrival)).unwrap();
    let moved = ownership.moved_to(pool);
    drop([target, source].map(|engine| reconcile(engine, id, moved)));
    moved
}

fn a_blank_volume_leaves_the_disks_old_bytes_behind(node: &Node, lvm: &Engine, files: &Engine) {
    let id = tracked(lvm, WantedAccess::Filesystem(None));
    let old_bytes = format!(
        "lvchange -qay -K pool/hf-{id}; yes junk | dd of=/dev/pool/hf-{id} bs=1M seek=1 count=9 iflag=fullblock
        lvchange -qan pool/hf-{id}"
    );
    sh(&old_bytes, &[]);
    hand_over(lvm, files, id, Ownership::first(id));
    mount(node, files, id, Some(2)).unwrap();
    files.unmount(id, None).unwrap();
    let image = node.path(&format!("first/thick/{id}.img"));
    assert_eq!(sh("head -c 16M \"$1\" | grep -c junk || true", &[&image]), "0");
}

#[test]
fn an_undeleted_xfs_copy_mounts_beside_its_live_twin() {
    isolated(|node| {
        let (first, second) = (in_files(node, "pool"), in_files(node, "second"));
        let id = tracked(&first, WantedAccess::Filesystem(Some(Filesystem::Xfs)));
        mount(node, &first, id, Some(1)).unwrap();
        let sum = write_data(&node.path("mounted/data"), 1);
        first.unmount(id, None).unwrap();
        let there = hand_over(&first, &second, id, Ownership::first(id));
        let back = hand_over(&second, &first, id, there);

        node.run("volume undelete tracked --as before");
        node.run("volume mount before before");
        mount(node, &first, id, Some(back.epoch)).unwrap();
        node.run("volume unmount before");
        node.run("volume mount before before");
        assert_eq!(checksum(&node.path("before/data")), sum);
        node.run("volume unmount before");
        first.unmount(id, None).unwrap();
    });
}

#[test]
fn promise_5_delete_and_undelete_break_no_seal() {
    isolated(|node| {
        let source = in_files(node, "pool");
        let id = tracked(&source, WantedAccess::Block);
        source.seal(id, Ownership::first(id)).unwrap();
        node.run("volume delete tracked --quarantine");
        assert!(node.run("volume undelete tracked").contains("stays sealed"));
        assert!(matches!(mount(node, &source, id, Some(1)), Err(Error::Moving)));
        reconcile(&source, id, Ownership::first(id).renewed());
        mount(node, &source, id, Some(2)).unwrap();
        source.unmount(id, None).unwrap();
    });
}

#[test]
fn promise_5_a_copy_is_not_complete_before_its_source_has_checked_the_seal() {
    isolated(|node| {
        let (source, target) = (in_files(node, "first"), in_files(node, "second"));
        let id = tracked(&source, WantedAccess::Block);
        let ownership = Ownership::first(id);
        mount(node, &source, id, Some(1)).unwrap();
        let last_block = "yes | dd of=\"$1\" bs=4k seek=76799 count=1 conv=fsync";
        sh(last_block, &[&node.path("mounted")]);
        source.unmount(id, None).unwrap();
        let sealed = source.seal(id, ownership).unwrap();
        let (_, arrival) = target.prepare_incoming(&sealed, ownership, false).unwrap();

        let stream = source.send_copy(id, sealed.epoch(), 0).unwrap();
        reconcile(&source, id, ownership.renewed());
        let mut sent: Vec<_> = stream.frames.collect();
        assert!(matches!(sent.pop(), Some(Err(Error::OwnershipChanged))));
        let sent = sent.into_iter().map(Result::unwrap).collect();
        receive(&target, &sealed, arrival, sent).unwrap_err();
        assert!(!target.prepare_incoming(&sealed, ownership, false).unwrap().1.is_complete());
    });
}

#[test]
fn promise_5_a_volume_moves_there_and_back_with_one_current_copy() {
    isolated(|node| there_and_back(node, &in_files(node, "first"), &in_files(node, "second")));
}

#[test]
fn promise_5_a_volume_moves_between_a_file_pool_and_lvm() {
    on_disks(&["2G", "1G"], &[&[0, 1]], |node, _| {
        // What was on the disk before must not show in the copy.
        sh(
            "yes junk | dd of=/dev/vda bs=1M seek=350 count=20 iflag=fullblock; vgcreate -q pool /dev/vda",
            &[],
        );
        sh("mkfs.ext4 -q /dev/vdb; mkdir \"$1\"; mount /dev/vdb \"$1\"", &[&node.path("first")]);
        let lvm = engine(node, "second", Location::Group { name: "pool".into(), disks: None });
        let files = in_files(node, "first");
        there_and_back(node, &files, &lvm);
        for filesystem in ["ext4", "xfs"] {
            only_what_is_used_leaves_lvm(node, &lvm, &files, filesystem);
        }
        a_blank_volume_leaves_the_disks_old_bytes_behind(node, &lvm, &files);
    });
}

#[test]
fn a_fence_stops_writers_until_it_is_lifted_and_never_blocks_teardown() {
    isolated(|node| {
        let (agent, engine) = (node.agent(), in_files(node, "pool"));
        for kind in Kind::ALL {
            let claim = agent.claim("v", kind, "");
            let (sum, id) = (claim.fill(), VolumeId::parse(&claim.id).unwrap());
            let write = || {
                try_sh(
                    "dd if=/dev/zero of=\"$1\" bs=4k seek=300 count=1 conv=fsync,notrunc",
                    &[&claim.data()],
                )
            };
            engine.fence(id).unwrap();
            if kind == Kind::Block {
                write().unwrap_err();
            } else {
                assert!(
                    try_sh("fsfreeze -f \"$1\"", &[&claim.target]).unwrap_err().contains("busy")
                );
            }
            engine.unfence(id).unwrap();
            write().unwrap();
            engine.fence(id).unwrap();
            claim.stop();
            claim.start();
            engine.fence(id).and_then(|()| engine.cut_off(id)).unwrap();
            write().unwrap_err();
            claim.stop();
            claim.assert_holds(&sum);
            claim.finish();
        }
    });
}

#[test]
fn promise_2_a_durability_volume_is_staged_only_where_its_recorded_owner_is() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let context = claim.get().unwrap().volume.unwrap().volume_context;
        let stage = |volume_id: &str, volume_context| {
            agent.node_stage_volume(NodeStageVolumeRequest {
                volume_id: volume_id.into(),
                volume_context,
                ..claim.stage_request()
            })
        };
        let elsewhere = format!("{}{}", &claim.id[..26], "0".repeat(32));
        assert_refused(
            stage(&elsewhere, pairs("")),
            Code::FailedPrecondition,
            "which n1 does not have",
        );
        assert_refused(
            stage(&claim.id, pairs("holdfast.csi/failover-mode=durability")),
            Code::FailedPrecondition,
            "records no owner",
        );
        assert_refused(
            stage(&claim.id, pairs("holdfast.csi/ledger=v")),
            Code::FailedPrecondition,
            "only the controller",
        );
        claim.delete().unwrap();
        assert_refused(stage(&claim.id, context), Code::NotFound, "no volume");
        node.assert_nothing_is_left(&claim.id);
    });
}
