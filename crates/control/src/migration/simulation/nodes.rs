//! This is the state of the three nodes and the orchestrator, with the checks of the promises.

use std::time::{Duration, SystemTime};

use holdfast_model::{
    Commit, CommitId, IncomingReplica, Ownership, ReplicaRole, ReplicaStatus, Standby, State,
    may_mount,
};
use holdfast_peer::{CallResult, Cause};
use uuid::Uuid;

use crate::liveness::Liveness;

#[derive(Clone, Debug)]
pub struct Replica {
    pub epoch: u64,
    pub state: State,
    /// This lists every write that the replica holds.
    pub data: Vec<u64>,
    pub is_mounted: bool,
}

#[derive(Debug, Default)]
pub struct Counts {
    pub moves: u32,
    pub takeovers: u32,
    pub aborted: u32,
    pub mounts: u32,
    pub copied_ahead: u32,
    pub promotions: u32,
    pub moves_to_standby: u32,
}

pub type Effect = Box<dyn FnOnce(&mut Sim)>;

pub struct Sim {
    pub seed: u64,
    pub random: u64,
    pub has_faults: bool,
    /// A durability volume is mounted without a question to the controller, and is never replaced.
    pub is_durable: bool,
    /// Each node may be following the source of this epoch, into this replica.
    pub following: [Option<(u64, IncomingReplica)>; 3],
    /// Each node's standby takes commits from this node, at this epoch.
    pub grants: [Option<(usize, u64)>; 3],
    pub ownership: Ownership,
    pub copies: [Option<Replica>; 3],
    pub liveness: [Liveness; 3],
    pub is_partitioned: [bool; 3],
    /// These are the ownerships at which the user was warned that the volume restarts empty, or
    /// from its standby.
    pub warned_at: Vec<Ownership>,
    /// These calls are still in flight, though their caller has given up.
    pub delayed: Vec<Effect>,
    pub counts: Counts,
}

pub fn pool(node: usize) -> Uuid {
    Uuid::from_u128(node as u128)
}

pub fn outdated<T>() -> CallResult<T> {
    Err(Cause::TryAgain.error("outdated"))
}

/// The number of writes stands for the instant.
fn committed(data: &[u64], sealed_at: Option<u64>) -> State {
    let instant = SystemTime::UNIX_EPOCH + Duration::from_secs(data.len() as u64);
    let id = CommitId { series: 1, number: 1 };
    let commit = Commit { id, instant, size_bytes: 2, members: Vec::new(), sealed_at };
    State::Standby(Standby { commit: Some(commit), pending: None })
}

impl Sim {
    pub fn below(&mut self, bound: usize) -> usize {
        self.random =
            self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as usize % bound
    }

    pub fn owner(&self) -> usize {
        self.ownership.pool.as_u128() as usize
    }

    /// Checks promise 3: only a copy that never held the whole volume is destroyed.
    pub fn destroy(&mut self, node: usize) {
        let copy = self.copies[node].take().unwrap();
        let is_worthless = matches!(copy.state, State::Incoming(incoming) if !incoming.is_complete() || incoming.is_empty());
        let is_worthless = is_worthless || copy.state == State::Standby(Standby::default());
        assert!(is_worthless && !copy.is_mounted, "seed {}: destroyed {copy:?}", self.seed);
    }

    pub fn reconcile(
        &mut self,
        node: usize,
        ownership: Ownership,
    ) -> CallResult<ReplicaStatus<u64>> {
        let Some(copy) = &mut self.copies[node] else { return Ok(ReplicaStatus::Nothing) };
        match ownership.replica_role(pool(node), copy.epoch, &copy.state) {
            ReplicaRole::Current => {
                (copy.state, copy.epoch) = (State::Ready, ownership.epoch);
                return Ok(ReplicaStatus::Current(copy.epoch));
            }
            role @ (ReplicaRole::Standby | ReplicaRole::BecomesStandby) => {
                if role == ReplicaRole::BecomesStandby {
                    copy.state = committed(&copy.data, None);
                }
                copy.epoch = ownership.epoch;
                let State::Standby(standby) = &copy.state else { unreachable!() };
                return Ok(standby.status(pool(node), copy.epoch));
            }
            ReplicaRole::Sealed => return Ok(ReplicaStatus::Sealed(copy.epoch)),
            ReplicaRole::Awaited(incoming) => {
                return Ok(ReplicaStatus::Incoming(pool(node), incoming));
            }
            ReplicaRole::Superseded if !copy.is_mounted => self.copies[node] = None,
            ReplicaRole::Worthless => self.destroy(node),
            ReplicaRole::Unknown | ReplicaRole::Superseded => return outdated(),
        }
        Ok(ReplicaStatus::Nothing)
    }

    pub fn seal(&mut self, node: usize, ownership: Ownership) -> CallResult<u64> {
        match &mut self.copies[node] {
            Some(copy)
                if ownership.may_seal(pool(node), copy.epoch, &copy.state) && !copy.is_mounted =>
            {
                copy.state = State::Sealed;
                Ok(copy.epoch)
            }
            _ => outdated(),
        }
    }

    pub fn prepare(
        &mut self,
        node: usize,
        ownership: Ownership,
        total_bytes: u64,
    ) -> CallResult<IncomingReplica> {
        match self.reconcile(node, ownership)? {
            ReplicaStatus::Nothing => {}
            ReplicaStatus::Incoming(_, incoming) if incoming.serves_for(total_bytes) => {
                return Ok(incoming);
            }
            ReplicaStatus::Incoming(..) | ReplicaStatus::Standby(_, None) => self.destroy(node),
            _ => return outdated(),
        }
        let incoming =
            IncomingReplica { attempt: self.below(1 << 30) as u32, copied_bytes: 0, total_bytes };
        let (epoch, state) = (ownership.renewed().epoch, State::Incoming(incoming));
        self.copies[node] = Some(Replica { epoch, state, data: Vec::new(), is_mounted: false });
        Ok(incoming)
    }

    /// Copies one half of the data.
    pub fn copy(&mut self, from: usize, to: usize, epoch: u64, incoming: IncomingReplica) {
        let Some(source) = self.copies[from]
            .clone()
            .filter(|copy| copy.state == State::Sealed && copy.epoch == epoch)
        else {
            return;
        };
        assert!(!source.is_mounted, "seed {}: a copy that is being written is a source", self.seed);
        let is_due = |copy: &&mut Replica| {
            copy.state == State::Incoming(incoming)
                && copy.epoch == epoch + 1
                && !incoming.is_complete()
        };
        if let Some(copy) = self.copies[to].as_mut().filter(is_due) {
            let half = source.data.len() / 2;
            copy.data.extend(if incoming.copied_bytes == 0 {
                &source.data[..half]
            } else {
                &source.data[half..]
            });
            copy.state = State::Incoming(IncomingReplica {
                copied_bytes: incoming.copied_bytes + 1,
                ..incoming
            });
        }
    }

    /// Sends one round to a node that follows. While the source is in use, that shows no instant.
    pub fn round(&mut self, from: usize, to: usize) {
        let Some((epoch, incoming)) = self.following[to].take() else { return };
        let Some(source) = self.copies[from].clone().filter(|copy| copy.epoch == epoch) else {
            return;
        };
        let is_due = |copy: &&mut Replica| copy.state == State::Incoming(incoming);
        let Some(copy) = self.copies[to].as_mut().filter(is_due) else { return };
        copy.data = source.data;
        if source.state == State::Sealed {
            copy.state =
                State::Incoming(IncomingReplica { copied_bytes: 2, total_bytes: 2, ..incoming });
            self.counts.copied_ahead += 1;
        } else {
            copy.data.push(u64::MAX);
            self.following[to] = Some((epoch, incoming));
        }
    }

    pub fn keep_standby(&mut self, node: usize, ownership: Ownership) -> CallResult<()> {
        if self.reconcile(node, ownership)? == ReplicaStatus::Nothing {
            let (epoch, state) = (ownership.epoch, State::Standby(Standby::default()));
            self.copies[node] = Some(Replica { epoch, state, data: Vec::new(), is_mounted: false });
        }
        self.grants[node] = Some((ownership.pool.as_u128() as usize, ownership.epoch));
        Ok(())
    }

    pub fn remove_standby(&mut self, node: usize, ownership: Ownership) -> CallResult<()> {
        self.copies[node].take_if(|copy| {
            matches!(copy.state, State::Standby(_)) && copy.epoch <= ownership.epoch
        });
        Ok(())
    }

    /// A source goes on with its commits whatever the controller thinks of it.
    pub fn commit(&mut self, to: usize) {
        let Some((from, epoch)) = self.grants[to] else { return };
        let is_source = |copy: &Replica| {
            matches!(copy.state, State::Ready | State::Sealed) && copy.epoch == epoch
        };
        let Some(source) = self.copies[from].clone().filter(is_source) else { return };
        let is_due =
            |copy: &&mut Replica| matches!(copy.state, State::Standby(_)) && copy.epoch == epoch;
        if let Some(standby) = self.copies[to].as_mut().filter(is_due) {
            standby.state =
                committed(&source.data, (source.state == State::Sealed).then_some(epoch));
            standby.data = source.data;
        }
    }

    pub fn swap(&mut self, from: Ownership, next: Ownership) -> CallResult<()> {
        if self.ownership != from {
            return outdated();
        }
        let old = self.copies[self.owner()].clone().unwrap();
        self.ownership = next;
        let new = self.copies[self.owner()].as_ref().unwrap();
        if next.since == from.since {
            self.counts.aborted += 1;
        } else if matches!(new.state, State::Incoming(incoming) if incoming.is_empty()) {
            assert!(
                self.warned_at.contains(&from),
                "seed {}: emptied without a warning",
                self.seed
            );
            self.counts.takeovers += 1;
        } else if matches!(new.state, State::Standby(_))
            && next == from.replaced_by(next.pool)
            && self.warned_at.contains(&from)
        {
            assert!(
                old.data.starts_with(&new.data),
                "seed {}: {new:?} was never an instant of {old:?}",
                self.seed
            );
            self.counts.promotions += 1;
        } else {
            self.counts.moves_to_standby += u32::from(matches!(new.state, State::Standby(_)));
            assert!(
                new.data == old.data && !old.is_mounted,
                "seed {}: {old:?} became {new:?}",
                self.seed
            );
            self.counts.moves += 1;
        }
        Ok(())
    }

    /// Checks promise 5. The only exception is a node that is declared lost at the very moment of
    /// its mount.
    pub fn mount(&mut self, node: usize, epoch: u64) -> bool {
        let Some(copy) = self.copies[node]
            .as_mut()
            .filter(|copy| may_mount(copy.epoch, &copy.state, Some(epoch)))
        else {
            return false;
        };
        let is_current = self.ownership.replica_role(pool(node), copy.epoch, &copy.state)
            == ReplicaRole::Current;
        let was_given_up =
            self.warned_at.iter().any(|at| at.pool == pool(node) && at.epoch >= epoch);
        assert!(
            is_current || was_given_up,
            "seed {}: mounted {copy:?} under {}",
            self.seed,
            self.ownership
        );
        copy.is_mounted = true;
        self.counts.mounts += 1;
        true
    }

    pub fn check_that_only_the_owner_has_the_volume(&self) {
        for (node, copy) in self.copies.iter().enumerate().filter(|(node, _)| *node != self.owner())
        {
            let is_current = |copy: &Replica| {
                matches!(copy.state, State::Ready | State::Sealed)
                    && copy.epoch >= self.ownership.since
            };
            assert!(
                !copy.as_ref().is_some_and(is_current),
                "seed {}: {node} has {copy:?}",
                self.seed
            );
        }
        let replica_role = self.copies[self.owner()]
            .as_ref()
            .map(|copy| self.ownership.replica_role(self.ownership.pool, copy.epoch, &copy.state));
        assert!(
            matches!(replica_role, Some(ReplicaRole::Current | ReplicaRole::Sealed)),
            "seed {}: {replica_role:?}",
            self.seed
        );
    }
}
