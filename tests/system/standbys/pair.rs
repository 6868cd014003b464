//! Two engines as a volume's node and its standby's, with channels as the link between them.

use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use holdfast_engine::{
    Assignment, Deletion, Engine, Error, Frame, FromStandby, Link, Protected, ToStandby, Work,
};
use holdfast_model::parameters::Parameters;
use holdfast_model::{
    CreateRequest, Description, Ownership, ReplicaStatus, SizeRange, VolumeId, WantedAccess,
};

use crate::moves::{mount_request, reconcile};
use crate::support::*;

type Tap<Out> = Box<dyn Fn(Out) -> Option<Out> + Send + Sync>;

/// A tap sees each message that is sent, and breaks the link by returning `None`.
struct End<Out, In> {
    outgoing: mpsc::Sender<Out>,
    incoming: Mutex<mpsc::Receiver<In>>,
    is_closed: Arc<AtomicBool>,
    tap: Tap<Out>,
}

const BROKEN: Error = Error::CopyBroken("the link is broken");

impl<Out: Send, In: Send> Link<Out, In> for End<Out, In> {
    fn send(&self, message: Out) -> Result<(), Error> {
        let message = (self.tap)(message).filter(|_| !self.is_closed());
        message
            .and_then(|message| self.outgoing.send(message).ok())
            .ok_or(BROKEN)
            .inspect_err(|_| self.close())
    }

    fn receive(&self) -> Result<In, Error> {
        loop {
            match self.incoming.lock().unwrap().recv_timeout(Duration::from_millis(10)) {
                Err(mpsc::RecvTimeoutError::Timeout) if !self.is_closed() => {}
                outcome => return outcome.or(Err(BROKEN)),
            }
        }
    }

    fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }
}

pub struct Pair<'a> {
    pub node: &'a Node,
    pub source: Engine,
    pub standby: Engine,
    /// The volumes are mounted at `v0`, `v1` and so on, in this order.
    pub ids: Vec<VolumeId>,
    pub ownership: Ownership,
}

/// Pinned watches need a bpffs, and this one ends with the test's namespaces.
pub fn mount_bpffs() {
    sh("mount -t bpf bpf /sys/fs/bpf", &[]);
}

impl<'a> Pair<'a> {
    /// Takes the volumes that the source has already.
    pub fn open(node: &'a Node, [source, standby]: [Engine; 2]) -> Self {
        let mut volumes = source.list(None, 9, |_| true).unwrap().volumes;
        volumes.sort_by_key(|volume| volume.record.clone().unwrap().name);
        let pool = |engine: &Engine| engine.pool_uuid("default").unwrap();
        let ownership = Ownership::new(pool(&source), 1).with_standbys(Some(pool(&standby)), None);
        Self {
            node,
            source,
            standby,
            ids: volumes.iter().map(|volume| volume.id).collect(),
            ownership,
        }
    }

    /// Each volume has its access, its size in MiB and its provisioning, and gets an empty standby.
    pub fn new(
        node: &'a Node,
        engines: [Engine; 2],
        volumes: &[(WantedAccess, u64, &str)],
    ) -> Self {
        for (index, &(access, mebibytes, provisioning)) in volumes.iter().enumerate() {
            let parameters =
                Parameters::parse([("standbyEvery", "5s"), ("provisioning", provisioning)]);
            let size = SizeRange { required: Some(mebibytes << 20), limit: None };
            let request = CreateRequest {
                name: format!("v{index}"),
                source: None,
                size,
                access,
                parameters: parameters.unwrap(),
            };
            engines[0].create(&request).unwrap();
        }
        let pair = Self::open(node, engines);
        pair.mount(&pair.source);
        pair.keep().unwrap();
        pair
    }

    pub fn keep(&self) -> Result<(), Error> {
        self.ids.iter().try_for_each(|id| {
            let (ReplicaStatus::Current(volume) | ReplicaStatus::Sealed(volume)) =
                reconcile(&self.source, *id, self.ownership)
            else {
                panic!("the source is not the owner")
            };
            self.source.note_assignment(
                *id,
                &Assignment {
                    node: Some("n2".into()),
                    group: self.ids.iter().min().copied(),
                    ..Default::default()
                },
            );
            self.standby.keep_standby(
                &Description { pool_name: "default".into(), ..volume },
                self.ownership,
            )
        })
    }

    fn place(&self, index: usize) -> PathBuf {
        self.node.path(&format!("v{index}"))
    }

    pub fn data(&self, index: usize) -> PathBuf {
        if self.place(index).is_dir() { self.place(index).join("data") } else { self.place(index) }
    }

    pub fn mount(&self, engine: &Engine) {
        for (index, id) in self.ids.iter().enumerate() {
            engine.mount(*id, &mount_request(self.place(index))).unwrap();
        }
    }

    pub fn unmount(&self, engine: &Engine) {
        self.ids.iter().for_each(|id| drop(engine.unmount(*id, None).unwrap()));
    }

    /// Writes this many random KiB at this MiB of each volume's data.
    pub fn write(&self, at: u64, kibibytes: u64) {
        let write = format!(
            "dd if=/dev/urandom of=\"$1\" bs={kibibytes}k count=1 seek={at}M iflag=fullblock oflag=direct,seek_bytes conv=notrunc,fsync"
        );
        (0..self.ids.len()).for_each(|index| drop(sh(&write, &[&self.data(index)])));
    }

    /// Returns the checksums of what is mounted.
    pub fn sums(&self) -> Vec<String> {
        let sum = |index| sh("dd if=\"$1\" bs=1M iflag=direct | cksum", &[&self.data(index)]);
        (0..self.ids.len()).map(sum).collect()
    }

    pub fn standby_file(&self, id: VolumeId) -> PathBuf {
        let directory = self.standby.pool_specs()[0].location.directory().unwrap();
        sh(&format!("find \"$1\" -name {id}.img"), &[directory]).into()
    }

    /// Returns the checksums of the standbys' files, which are those of [`Self::sums`] for raw volumes.
    pub fn standby_sums(&self) -> Vec<String> {
        self.ids.iter().map(|id| sh("cksum <\"$1\"", &[&self.standby_file(*id)])).collect()
    }

    fn group(&self) -> Protected {
        self.ids.iter().map(|id| (*id, self.ownership.epoch)).collect()
    }

    pub fn work(&self) -> Work {
        self.source.standby_work(&self.group(), false).unwrap().unwrap()
    }

    /// Returns how many bytes of data have crossed.
    #[track_caller]
    pub fn commit(&self) -> usize {
        self.try_commit(Some, Some).unwrap()
    }

    pub fn try_commit(
        &self,
        to_standby: impl Fn(ToStandby) -> Option<ToStandby> + Send + Sync + 'static,
        from_standby: impl Fn(FromStandby) -> Option<FromStandby> + Send + Sync + 'static,
    ) -> Result<usize, String> {
        let ((up, arriving), (down, answers)) = (mpsc::channel(), mpsc::channel());
        let (is_closed, sent) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
        let counted = Arc::clone(&sent);
        let tap = Box::new(move |message| {
            if let ToStandby::Frame(_, Frame::Data { bytes, .. }) = &message {
                counted.fetch_add(bytes.len(), SeqCst);
            }
            to_standby(message)
        });
        let near = Arc::new(End {
            outgoing: up,
            incoming: answers.into(),
            is_closed: Arc::clone(&is_closed),
            tap,
        });
        let far = End {
            outgoing: down,
            incoming: arriving.into(),
            is_closed,
            tap: Box::new(from_standby),
        };
        let outcomes = std::thread::scope(|scope| {
            let receiving = scope.spawn(|| {
                let received = match far.receive()? {
                    ToStandby::Begin(volumes) => self.standby.receive_commit(&volumes, &far),
                    other => panic!("{other:?}"),
                };
                far.close();
                received
            });
            let outcome = self.source.send_commit(&self.group(), near.clone());
            near.close();
            (outcome, receiving.join().unwrap())
        });
        match outcomes {
            (Ok(()), Ok(())) => Ok(sent.load(SeqCst)),
            (source, standby) => Err(format!(
                "{:?}",
                [source, standby].map(|it| it.map_err(|error| error.to_string()))
            )),
        }
    }

    /// Commits until nothing is left to commit, as happens once a volume is no longer written.
    pub fn settle(&self) {
        wait_until("the volumes are idle", || {
            (self.work() != Work::Nothing).then(|| self.commit()).is_none()
        });
    }

    /// Makes the standbys current, and returns the checksums of their data. The source is unmounted.
    pub fn promote(&mut self) -> Vec<String> {
        self.ownership = self.ownership.replaced_by(self.ownership.standby.unwrap());
        for id in &self.ids {
            let status = reconcile(&self.standby, *id, self.ownership);
            assert!(matches!(status, ReplicaStatus::Current(_)), "{status:?}");
        }
        self.mount(&self.standby);
        let sums = self.sums();
        self.unmount(&self.standby);
        sums
    }

    /// Deletes all copies, after which no journal, no device and no pin may be left.
    pub fn finish(self) {
        for engine in [&self.source, &self.standby] {
            for copy in
                engine.list(None, 99, |copy| copy.state_name() != "journal").unwrap().volumes
            {
                engine.delete(copy.id, &Deletion::Purge).unwrap();
            }
            assert!(engine.recover("default").is_empty());
            assert_eq!(engine.list(None, 99, |_| true).unwrap().volumes.len(), 0);
        }
        assert!(self.ids.iter().all(|id| self.node.is_inactive(&id.to_string())));
        assert_eq!(sh("ls /sys/fs/bpf | grep holdfast || true", &[]), "");
    }
}
