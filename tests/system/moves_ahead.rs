//! Moves that copy a volume while it is in use, with two engines as the nodes.

use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;

use holdfast_engine::{Deletion, Engine, Error, Frame, Lag, Standing};
use holdfast_host::tracking::faults::blind;
use holdfast_model::parameters::Parameters;
use holdfast_model::{
    CreateRequest, Description, Ownership, ReplicaStatus, SizeRange, State, VolumeId, WantedAccess,
};
use holdfast_pools::{Location, PoolSpec};

use crate::live_copies::hide_btf;
use crate::moves::{engine, frames, in_files, in_pools, mount, receive, reconcile};
use crate::support::sandbox::on_disks;
use crate::support::*;

/// This durability volume is mounted, and has 24 MiB of data.
struct Volume<'a> {
    node: &'a Node,
    id: VolumeId,
    ownership: Ownership,
    is_raw: bool,
}

/// This copy has begun, and its thread returns the number of bytes that it has received.
struct Ahead<'a> {
    source: &'a Engine,
    target: &'a Engine,
    description: Description,
    receiving: JoinHandle<Result<usize, Error>>,
}

fn shared(engine: Engine) -> &'static Engine {
    Box::leak(Box::new(engine))
}

impl<'a> Volume<'a> {
    fn new(node: &'a Node, engine: &Engine, is_raw: bool, provisioning: &str) -> Self {
        let request = CreateRequest {
            name: "v".into(),
            source: None,
            size: SizeRange { required: Some(64 << 20), limit: None },
            access: if is_raw { WantedAccess::Block } else { WantedAccess::Filesystem(None) },
            parameters: Parameters::parse([("provisioning", provisioning)]).unwrap(),
        };
        let id = engine.create(&request).unwrap().record().id;
        let volume = Self { node, id, ownership: Ownership::first(id), is_raw };
        mount(node, engine, id, None).unwrap();
        sh("dd if=/dev/urandom of=\"$1\" bs=1M count=24 conv=fsync", &[&volume.data()]);
        volume
    }

    fn data(&self) -> PathBuf {
        self.node.path(if self.is_raw { "mounted" } else { "mounted/data" })
    }

    fn sum(&self) -> String {
        sh("dd if=\"$1\" bs=1M iflag=direct | cksum", &[&self.data()])
    }

    fn write(path: &Path) {
        let write = "dd if=/dev/urandom of=\"$1\" bs=4k count=1 oflag=direct conv=notrunc,fsync";
        sh(&format!("{write}; {write} seek=5000"), &[path]);
    }

    fn punch_holes(&self) {
        let script = if self.is_raw {
            "dd if=/dev/zero of=\"$1\" bs=1M seek=2 count=8 oflag=direct"
        } else {
            "fallocate -p -o 2M -l 8M \"$1\"; sync -f \"$1\"; fstrim \"${1%/*}\" 2>/dev/null || true"
        };
        sh(script, &[&self.data()]);
    }

    fn copy_ahead(
        &self,
        source: &'static Engine,
        (target, pool): (&'static Engine, &str),
    ) -> Ahead<'static> {
        let ReplicaStatus::Current(current) = reconcile(source, self.id, self.ownership) else {
            panic!()
        };
        let description = Description { pool_name: pool.into(), ..current };
        let (_, incoming) = target.prepare_ahead(&description, self.ownership).unwrap();
        let (mut stream, sealed_as) = source.send_ahead(self.id, self.ownership.epoch).unwrap();
        let volume = description.clone();
        let receiving = std::thread::spawn(move || {
            let (sender, sizes) = std::sync::mpsc::channel();
            stream.frames = Box::new(stream.frames.inspect(move |frame| {
                if let Ok(Frame::Data { bytes, .. }) = frame {
                    sender.send(bytes.len()).unwrap();
                }
            }));
            target
                .receive_ahead(&volume, incoming, (stream, sealed_as))
                .map(|()| sizes.iter().sum())
        });
        let ahead = Ahead { source, target, description, receiving };
        ahead.catch_up();
        ahead
    }

    /// Unmounts the volume, runs `before_the_seal`, and ends the move. The target must then have
    /// what the source had. Returns how much crossed over.
    fn finish(&mut self, ahead: Ahead, before_the_seal: impl FnOnce() -> Option<String>) -> usize {
        let (source, target, id, sum) = (ahead.source, ahead.target, self.id, self.sum());
        assert!(matches!(source.seal(id, self.ownership), Err(Error::InUse(_) | Error::Busy)));
        assert!(!target.incoming(id, self.ownership).unwrap().1.is_complete());
        source.unmount(id, None).unwrap();
        assert!(source.recover("default").is_empty());
        let sum = before_the_seal().unwrap_or(sum);
        wait_until("it is sealed", || source.seal(id, self.ownership).is_ok());
        let received = ahead.receiving.join().unwrap().unwrap();
        let (pool, incoming) = target.incoming(id, self.ownership).unwrap();
        assert!(incoming.is_complete());
        assert!(matches!(mount(self.node, source, id, None), Err(Error::Moving)));

        self.ownership = self.ownership.moved_to(pool);
        source.retire(id, self.ownership).unwrap();
        assert!(matches!(reconcile(target, id, self.ownership), ReplicaStatus::Current(_)));
        mount(self.node, target, id, None).unwrap();
        assert_eq!(self.sum(), sum);
        assert_eq!(target.status(id).unwrap().problems.len(), 0);
        received
    }

    fn remove(self, owner: &Engine, others: &[&Engine]) {
        owner.unmount(self.id, None).unwrap();
        for engine in others.iter().chain([&owner]) {
            for copy in engine.list(None, 9, |_| true).unwrap().volumes {
                engine.delete(copy.id, &Deletion::Purge).unwrap();
            }
        }
        assert!(self.node.is_inactive(&self.id.to_string()));
    }
}

impl Ahead<'_> {
    fn lag(&self) -> Option<Lag> {
        self.source.lag(self.description.id(), self.description.epoch())
    }

    fn catch_up(&self) {
        let is_idle = |lag: Lag| lag.standing == Standing::CaughtUp && lag.left_bytes == 0;
        wait_until("the copy has caught up", || is_idle(self.lag().expect("the copy has ended")));
    }

    /// Waits until the rounds have read this much in all.
    fn read(&self, bytes: u64) {
        wait_until("the changes are read", || self.lag().unwrap().read_bytes >= bytes);
        self.catch_up();
    }
}

fn two_nodes(node: &Node) -> (&'static Engine, &'static Engine) {
    (shared(in_files(node, "pool")), shared(in_files(node, "second")))
}

fn there_and_back(node: &Node, first: (&'static Engine, &str), second: (&'static Engine, &str)) {
    for (is_raw, provisioning) in [(false, "thin"), (true, "thick"), (false, "thick")] {
        let mut volume = Volume::new(node, first.0, is_raw, provisioning);
        for (from, to) in [(first, second), (second, first)] {
            let ahead = volume.copy_ahead(from.0, to);
            let first_round = ahead.lag().unwrap().read_bytes;
            volume.punch_holes();
            Volume::write(&volume.data());
            ahead.read(first_round + 1);
            Volume::write(&volume.data());
            assert!(volume.finish(ahead, || None) < 36 << 20, "the data was sent twice");
        }
        volume.remove(first.0, &[second.0]);
    }
}

#[test]
fn promises_5_and_8_a_volume_in_use_moves_there_and_back_and_mounts_with_no_controller() {
    isolated(|node| {
        let (first, second) = two_nodes(node);
        there_and_back(node, (first, "default"), (second, "default"));
    });
}

#[test]
fn a_volume_in_use_moves_between_two_pools_of_one_node() {
    isolated(|node| {
        let both = shared(in_pools(node, &["default", "fast"]));
        there_and_back(node, (both, "default"), (both, "fast"));
    });
}

#[test]
fn a_volume_in_use_moves_between_a_file_pool_and_lvm() {
    on_disks(&["2G", "1G"], &[&[0, 1]], |node, _| {
        sh(
            "yes junk | dd of=/dev/vda bs=1M count=400 iflag=fullblock; vgcreate -q pool /dev/vda",
            &[],
        );
        sh("mkfs.ext4 -q /dev/vdb; mkdir \"$1\"; mount /dev/vdb \"$1\"", &[&node.path("first")]);
        let lvm =
            shared(engine(node, "second", Location::Group { name: "pool".into(), disks: None }));
        let files = shared(in_files(node, "first"));
        for (is_raw, provisioning) in [(false, "thick"), (true, "thin")] {
            let mut volume = Volume::new(node, files, is_raw, provisioning);
            for (from, to) in [(files, lvm), (lvm, files)] {
                let ahead = volume.copy_ahead(from, (to, "default"));
                volume.punch_holes();
                Volume::write(&volume.data());
                volume.finish(ahead, || None);
            }
            volume.remove(files, &[lvm]);
        }
    });
}

#[test]
fn the_last_round_reads_only_what_tracking_has_seen() {
    isolated(|node| {
        let (source, target) = two_nodes(node);
        let mut volume = Volume::new(node, source, false, "thick");
        let ahead = volume.copy_ahead(source, (target, "default"));
        let read = || sh(&format!("sed -n 's/^rchar: //p' /proc/{}/io", std::process::id()), &[]);
        let mut before = 0;
        let receiving = &ahead.receiving;
        // The target has read back the first round once it has received two more.
        for _ in 0..3 {
            let read_bytes = ahead.lag().unwrap().read_bytes;
            Volume::write(&volume.data());
            ahead.read(read_bytes + 1);
        }
        source.unmount(volume.id, None).unwrap();
        wait_until("it is sealed", || {
            before = read().parse().unwrap();
            source.seal(volume.id, volume.ownership).is_ok()
        });
        wait_until("it is complete", || receiving.is_finished());
        assert!(read().parse::<u64>().unwrap() - before < 8 << 20);
        volume.ownership = volume.ownership.renewed();
        reconcile(source, volume.id, volume.ownership);
        volume.remove(source, &[target]);
    });
}

#[test]
fn a_move_is_exact_when_tracking_lies_or_is_missing() {
    isolated(|node| {
        let (source, target) = two_nodes(node);
        for case in 0..5 {
            if case == 4 {
                hide_btf();
            }
            let mut volume = Volume::new(node, source, true, "thick");
            let ahead = volume.copy_ahead(source, (target, "default"));
            let (data, file) = (volume.data(), node.image(&volume.id.to_string()));
            let of_file = || Some(sh("cksum <\"$1\"", &[&file]));
            let write = || Volume::write(&data);
            match case {
                0 => assert_eq!(blind(std::process::id(), false, write).unwrap(), 1),
                1 => assert_eq!(blind(std::process::id(), true, write).unwrap(), 1),
                _ => write(),
            }
            volume.finish(ahead, || match case {
                2 => {
                    Volume::write(&file);
                    of_file()
                }
                // Another process makes a device of its own.
                3 => {
                    node.run("volume mount v other");
                    node.run("volume unmount v");
                    node.run("volume mount v other");
                    Volume::write(&node.path("other"));
                    node.run("volume unmount v");
                    of_file()
                }
                _ => None,
            });
            volume.remove(target, &[source]);
        }
    });
}

#[test]
fn promise_5_what_a_broken_copy_has_left_is_never_part_of_a_later_one() {
    isolated(|node| {
        // Two engines would see each other's mounts, and refuse to discard the replica.
        let [source, target] = [shared(in_pools(node, &["default", "fast"])); 2];
        let volume = Volume::new(node, source, true, "thin");
        let (id, ownership) = (volume.id, volume.ownership);
        let ahead = volume.copy_ahead(source, (target, "fast"));
        let size = SizeRange { required: Some(96 << 20), limit: None };
        source.expand(id, size, None).unwrap();
        assert!(
            ahead.receiving.join().unwrap().unwrap_err().to_string().contains("grew meanwhile")
        );

        let ahead = volume.copy_ahead(source, (target, "fast"));
        let (_, first_try) = target.incoming(id, ownership).unwrap();
        let (_, second_try) = target.prepare_ahead(&ahead.description, ownership).unwrap();
        assert_ne!(first_try.attempt, second_try.attempt);
        Volume::write(&volume.data());
        assert!(matches!(ahead.receiving.join().unwrap(), Err(Error::OwnershipChanged)));

        let ahead = volume.copy_ahead(source, (target, "fast"));
        source.expand(id, SizeRange { required: Some(128 << 20), limit: None }, None).unwrap();
        ahead.receiving.join().unwrap().unwrap_err();
        sh("blkdiscard -f -l 8M \"$1\"", &[&volume.data()]);
        let sum = volume.sum();
        source.unmount(id, None).unwrap();
        assert!(node.is_inactive(&id.to_string()));
        let sealed =
            Description { pool_name: "fast".into(), ..source.seal(id, ownership).unwrap() };
        let (pool, arrival) = target.prepare_incoming(&sealed, ownership, false).unwrap();
        receive(target, &sealed, arrival, frames(source, &sealed, arrival)).unwrap();
        reconcile(target, id, ownership.moved_to(pool));
        mount(node, target, id, None).unwrap();
        assert_eq!(volume.sum(), sum);
        volume.remove(target, &[source]);
    });
}

#[test]
fn promise_4_a_move_that_is_called_off_leaves_no_replica_and_no_device() {
    isolated(|node| {
        let (source, other) =
            (shared(in_pools(node, &["default", "fast"])), shared(in_files(node, "second")));
        let mut volume = Volume::new(node, source, false, "thick");
        for (target, pool) in [(other, "default"), (source, "fast")] {
            let (ahead, sum) = (volume.copy_ahead(source, (target, pool)), volume.sum());
            source.unmount(volume.id, None).unwrap();
            volume.ownership = volume.ownership.renewed();
            reconcile(source, volume.id, volume.ownership);
            assert!(matches!(
                ahead.receiving.join().unwrap(),
                Err(Error::OwnershipChanged | Error::NotFound(_))
            ));
            reconcile(target, volume.id, volume.ownership);
            assert!(node.is_inactive(&volume.id.to_string()));
            let copies =
                [source, other].map(|engine| engine.list(None, 9, |_| true).unwrap().volumes.len());
            assert_eq!(copies, [1, 0]);
            mount(node, source, volume.id, None).unwrap();
            assert_eq!(volume.sum(), sum);
        }
        volume.remove(source, &[]);
    });
}

#[test]
fn promise_3_only_the_source_of_a_finished_move_is_kept_for_less() {
    isolated(|node| {
        let spec = PoolSpec {
            keep_moved_for: Some(Duration::ZERO),
            ..PoolSpec::new("default".into(), Location::Directory(node.pool()))
        };
        let (source, target) = (
            shared(crate::moves::engine_of(node, "pool", vec![spec])),
            shared(in_files(node, "second")),
        );
        let kept = || {
            assert!(source.recover("default").is_empty());
            let copies = source.list(None, 9, |_| true).unwrap().volumes;
            copies
                .iter()
                .filter(|copy| matches!(copy.record.as_ref().unwrap().state, State::Quarantined(_)))
                .count()
        };
        let mut volume = Volume::new(node, source, true, "thin");
        let ahead = volume.copy_ahead(source, (target, "default"));
        volume.finish(ahead, || None);
        assert_eq!((kept(), node.volume_files()), (0, Vec::new()));
        volume.remove(target, &[]);

        // A copy that was not sealed, as on a lost node, may have writes that exist nowhere else.
        let volume = Volume::new(node, source, true, "thin");
        source.unmount(volume.id, None).unwrap();
        let taken_over = volume.ownership.moved_to(Default::default());
        source.retire(volume.id, taken_over).unwrap();
        reconcile(source, volume.id, taken_over);
        assert_eq!(kept(), 1);
    });
}
