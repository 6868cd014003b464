//! Volumes side by side on one agent, under calls that are repeated, out of order and given up,
//! checked against the model.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use holdfast_model::Source;
use holdfast_test_support::{Rng, chance, size};

use super::model::{Call, Model};
use crate::snapshots::from;
use crate::support::*;

const AT_ONCE: usize = 4;

#[derive(Debug, Default)]
struct Counts {
    calls: AtomicUsize,
    given_up: AtomicUsize,
    refused: AtomicUsize,
    checksums: AtomicUsize,
    copies: AtomicUsize,
    kills: AtomicUsize,
}

struct Life<'a> {
    agent: &'a Agent<'a>,
    counts: &'a Counts,
    chance: Rng,
    name: String,
    history: Vec<Call>,
}

impl<'a> Life<'a> {
    /// As an orchestrator: it may lose patience, tries until it has an answer, and may ask again.
    fn ask<T: PartialEq + std::fmt::Debug>(
        &mut self,
        call: impl Fn() -> tonic::Result<T>,
    ) -> Result<T, Code> {
        if self.chance.u8(..5) == 0 {
            let end = Instant::now() + Duration::from_micros(self.chance.u64(..20_000));
            let first = giving_up(move |_| Instant::now() > end, &call);
            let is_given_up = first.is_err_and(|status| status.code() == Code::Cancelled);
            self.counts.given_up.fetch_add(is_given_up.into(), SeqCst);
        }
        let until_answered = || {
            let began = Instant::now();
            loop {
                self.counts.calls.fetch_add(1, SeqCst);
                match call() {
                    Err(status)
                        if holdfast_peer::CallError::from(status.clone()).is_uncertain() =>
                    {
                        assert!(began.elapsed().as_secs() < 120, "{}: {status}", self.name);
                        std::thread::sleep(Duration::from_millis(10));
                    }
                    answer => return answer.map_err(|status| status.code()),
                }
            }
        };
        let answer = until_answered();
        if self.chance.u8(..5) == 0 {
            assert_eq!(
                until_answered(),
                answer,
                "{} repeated, after {:?}",
                self.name,
                self.history
            );
        }
        answer
    }

    fn create(&mut self, request: CreateVolumeRequest, kind: Kind) -> Claim<'a> {
        let agent = self.agent;
        let id = self.ask(|| agent.try_claim(request.clone(), kind).map(|claim| claim.id));
        agent.claim_for(id.unwrap(), kind)
    }

    fn step(&mut self, claim: &Claim, model: &mut Model, call: Call) {
        self.history.push(call);
        let answer = self.ask(|| match call {
            Call::Stage => claim.stage(),
            Call::Publish => claim.publish(),
            Call::Unpublish => claim.unpublish(),
            Call::Unstage => claim.unstage(),
            Call::Expand(bytes) => claim.expand(bytes).map(drop),
            Call::Modify(seconds) => claim.modify(&format!("lostAfter={seconds}s")),
            Call::Delete => claim.delete(),
        });
        let context = format!("{} ({:?}) after {:?}", self.name, claim.kind, self.history);
        assert_eq!(answer.err().unwrap_or(Code::Ok), model.apply(call), "{context}");
        self.counts.refused.fetch_add(answer.is_err().into(), SeqCst);

        let mounts = self.agent.node.mounts();
        let layers = |path: &Path| mounts.iter().filter(|at| at.starts_with(path)).count();
        let expected = [model.is_staged, model.is_published].map(usize::from);
        assert_eq!([layers(&claim.staging), layers(&claim.target)], expected, "{context}");
        let stored = fs::read(self.agent.node.record(&claim.id)).ok().map(|bytes| {
            let record: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
            (
                record["sizeBytes"].as_i64(),
                record["parameters"]["lostAfter"].as_str().map(str::to_owned),
            )
        });
        let lost_after = model.lost_after_seconds.map(|seconds| format!("{seconds}s"));
        assert_eq!(
            stored,
            (!model.is_deleted).then_some((Some(model.size_bytes), lost_after)),
            "{context}"
        );
        if let Some(expected) =
            model.checksum.as_ref().filter(|_| call == Call::Publish && model.is_published)
        {
            assert_eq!(&checksum(&claim.data()), expected, "{context}");
            self.counts.checksums.fetch_add(1, SeqCst);
        }
    }

    fn end(&mut self, claim: &Claim, model: &mut Model) {
        for call in [Call::Publish, Call::Unpublish, Call::Unstage, Call::Delete] {
            self.step(claim, model, call);
        }
        // This fails if a mount point is left.
        fs::remove_dir(&claim.staging).unwrap();
        fs::remove_dir(claim.staging.parent().unwrap()).unwrap();
    }

    fn run(&mut self) {
        let kind = match self.chance.u8(..20) {
            0 => Kind::Xfs,
            1..8 => Kind::Block,
            _ => Kind::Ext4,
        };
        let parameters = if self.chance.bool() { "provisioning=thin" } else { "" };
        let claim = self.create(request(&self.name, kind, parameters), kind);
        let mut model = Model { size_bytes: kind.small_size(), ..Model::default() };
        let mut snapshot = None;
        let copy =
            |source, id: &str, name: String| from(source, id, request(&name, kind, parameters));
        let fresh = |model: &Model| Model {
            size_bytes: model.size_bytes,
            checksum: model.checksum.clone(),
            ..Model::default()
        };
        for _ in 0..self.chance.u8(2..8) {
            let call = model.any_call(&mut self.chance);
            self.step(&claim, &mut model, call);
            if model.is_published && (model.checksum.is_none() || self.chance.u8(..4) == 0) {
                model.checksum = Some(write_data(&claim.data(), self.chance.u64(..)));
            }
            match self.chance.u8(..40) {
                0 if !model.is_deleted && snapshot.is_none() => {
                    let name = self.name.clone();
                    snapshot = Some((self.ask(|| claim.snapshot(&name)).unwrap(), fresh(&model)));
                }
                1 if !model.is_deleted => {
                    let clone = self.create(
                        copy(Source::Volume, &claim.id, format!("{}-clone", self.name)),
                        kind,
                    );
                    self.end(&clone, &mut fresh(&model));
                    self.counts.copies.fetch_add(1, SeqCst);
                }
                _ => {}
            }
        }
        self.end(&claim, &mut model);
        if let Some((id, mut model)) = snapshot {
            let restored =
                self.create(copy(Source::Snapshot, &id, format!("{}-restored", self.name)), kind);
            let agent = self.agent;
            self.ask(|| agent.forget_snapshot(&id)).unwrap();
            self.end(&restored, &mut model);
            self.counts.copies.fetch_add(1, SeqCst);
        }
    }
}

/// The agent's open descriptors and mounts, and its anonymous memory in KiB.
fn resource_use(agent: &Agent) -> ([usize; 2], usize) {
    let process = Path::new("/proc").join(agent.process_id().to_string());
    let descriptors = || fs::read_dir(process.join("fd")).unwrap().count();
    // A sweep, or a connection that is closing, has a few for a moment.
    let fewest =
        (0..50).map(|_| (std::thread::sleep(Duration::from_millis(10)), descriptors()).1).min();
    let mounts = mount_table(&process).len();
    let memory = sh("awk '/^RssAnon/ { print $2 }' \"$1/status\"", &[&process]);
    ([fewest.unwrap(), mounts], memory.parse().unwrap())
}

#[test]
fn life_cycles_follow_the_model_and_leave_nothing() {
    isolated(|node| {
        node.give_pool_a_disk("xfs", "16G");
        let (agent, counts) = (node.agent(), Counts::default());
        let (next, total, lives) = (AtomicUsize::new(0), size(100, 10_000), Cell::new(0));
        let live_until = |end: usize, with_kills: bool| {
            next.store(lives.replace(end), SeqCst);
            let has_failed = AtomicBool::new(false);
            let work = || {
                let numbers = std::iter::repeat_with(|| next.fetch_add(1, SeqCst));
                for number in numbers.take_while(|number| *number < end && !has_failed.load(SeqCst))
                {
                    let (chance, name) = (chance(number as u64), format!("v{number}"));
                    Life { agent: &agent, counts: &counts, chance, name, history: Vec::new() }
                        .run();
                }
            };
            std::thread::scope(|scope| {
                let workers: Vec<_> = (0..AT_ONCE).map(|_| scope.spawn(work)).collect();
                let mut chance = chance(u64::MAX);
                while !workers.iter().any(|worker| worker.is_finished()) {
                    std::thread::sleep(Duration::from_millis(chance.u64(100..800)));
                    if with_kills {
                        agent.restart();
                        counts.kills.fetch_add(1, SeqCst);
                    }
                }
                has_failed.store(true, SeqCst);
            });
            assert_eq!((node.mounts(), node.volume_files()), Default::default());
            assert_eq!(node.loop_devices(&node.pool_uuid()), [] as [std::path::PathBuf; 0]);
        };
        live_until(total * 3 / 10, true);
        // From here on it is one process.
        agent.restart();
        live_until(total * 4 / 10, false);
        let (handles, memory) = resource_use(&agent);
        live_until(total, false);
        let after = resource_use(&agent);
        println!("{total} life cycles: {counts:?}");
        println!("descriptors and mounts: {handles:?}, then {:?}", after.0);
        println!("anonymous KiB: {memory}, then {}", after.1);
        assert_eq!(handles, after.0);
        // A short run ends before the allocator has settled.
        assert!(total < 10_000 || after.1 < memory * 3 / 2);
        assert!(
            [&counts.given_up, &counts.refused, &counts.checksums, &counts.copies, &counts.kills]
                .iter()
                .all(|count| count.load(SeqCst) > 0)
        );
    });
}
