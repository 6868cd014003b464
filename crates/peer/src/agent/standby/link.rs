//! This module carries the messages of one commit over a gRPC stream, for either end.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use holdfast_engine::{Error, FromStandby, Link, Need, Result, ToStandby};
use holdfast_model::text::time::{from_unix_millis, to_unix_millis};
use holdfast_model::{CommitId, Description};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};

use crate::agent::limits::Throttle;
use crate::proto::from_standby::{self, Needs};
use crate::proto::to_standby::{self, Begin, Change, End};
use crate::{proto, wire};

/// Each message holds at most 1 MiB.
pub(super) const MESSAGES_IN_FLIGHT: usize = 2;
/// A node whose disk hangs may still answer pings, so every wait for it has this limit.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Duplex<Out, In> {
    pub runtime: Handle,
    pub closed: CancellationToken,
    pub outgoing: mpsc::Sender<Out>,
    pub incoming: Mutex<Streaming<In>>,
    pub throttle: Throttle,
}

impl<Out, In> Duplex<Out, In> {
    fn wait<T>(&self, work: impl Future<Output = tonic::Result<T>>) -> tonic::Result<T> {
        let work = async { tokio::time::timeout(IDLE_TIMEOUT, work).await };
        match self.runtime.block_on(self.closed.run_until_cancelled(work)) {
            Some(Ok(outcome)) => outcome,
            Some(Err(_)) => Err(Status::unavailable("it does not answer; check its disk")),
            None => Err(Status::cancelled("the commit was called off")),
        }
    }

    fn send(&self, message: Out) -> tonic::Result<()> {
        self.wait(async { self.outgoing.send(message).await.map_err(|_| has_ended()) })
    }

    fn receive(&self) -> tonic::Result<In> {
        let mut incoming = self.incoming.lock();
        self.wait(incoming.message())?.ok_or_else(has_ended)
    }
}

fn has_ended() -> Status {
    Status::unavailable("the connection has ended")
}

fn malformed() -> Status {
    Status::invalid_argument("a message is malformed")
}

fn answer(message: FromStandby) -> proto::FromStandby {
    let need = |need| match need {
        Need::Everything => from_standby::Need::Everything,
        Need::Differences => from_standby::Need::Differences,
        Need::Changes => from_standby::Need::Changes,
    };
    let step = Some(match message {
        FromStandby::Needs(needs) => from_standby::Step::Needs(Needs {
            volumes: needs.into_iter().map(|one| need(one).into()).collect(),
        }),
        FromStandby::Hashes(hashes) => {
            from_standby::Step::Hashes(hashes.into_iter().flat_map(u128::to_le_bytes).collect())
        }
        FromStandby::Committed(number) => from_standby::Step::Committed(number),
        FromStandby::Applied => from_standby::Step::Applied(proto::Empty {}),
    });
    proto::FromStandby { step }
}

fn answer_in(message: proto::FromStandby) -> tonic::Result<FromStandby> {
    let need = |number: i32| match number.try_into().map_err(|_| malformed())? {
        from_standby::Need::Everything => Ok(Need::Everything),
        from_standby::Need::Differences => Ok(Need::Differences),
        from_standby::Need::Changes => Ok(Need::Changes),
    };
    Ok(match message.step.ok_or_else(malformed)? {
        from_standby::Step::Needs(Needs { volumes }) => {
            FromStandby::Needs(volumes.into_iter().map(need).collect::<tonic::Result<_>>()?)
        }
        from_standby::Step::Hashes(bytes) => match bytes.as_chunks() {
            (hashes, []) => {
                FromStandby::Hashes(hashes.iter().copied().map(u128::from_le_bytes).collect())
            }
            _ => return Err(malformed()),
        },
        from_standby::Step::Committed(number) => FromStandby::Committed(number),
        from_standby::Step::Applied(_) => FromStandby::Applied,
    })
}

/// A move shows these figures of the commit that is running.
#[derive(Default)]
pub(super) struct Progress {
    pub sent_bytes: AtomicU64,
    /// The first round has yet to pass this much of the volumes that are read whole.
    pub left_bytes: AtomicU64,
}

/// This is the source's end.
pub(super) struct ToStandbyNode {
    pub duplex: Duplex<proto::ToStandby, proto::FromStandby>,
    pub own_node: String,
    pub standby_node: String,
    pub progress: Arc<Progress>,
    /// The first round has yet to pass this range of each volume.
    pub unread: Mutex<Vec<Range<u64>>>,
}

pub(super) fn failed_on(node: &str, status: &Status) -> Error {
    Error::StandbyFailed {
        why: format!("on {node}, {}", status.message()),
        is_node_specific: status.code() == Code::ResourceExhausted,
    }
}

impl ToStandbyNode {
    fn measure(&self, change: impl FnOnce(&mut Vec<Range<u64>>)) {
        let mut unread = self.unread.lock();
        change(&mut unread);
        let left = unread.iter().map(|range| range.end.saturating_sub(range.start));
        self.progress.left_bytes.store(left.fold(0, u64::saturating_add), Relaxed);
    }

    fn encode(&self, message: ToStandby) -> tonic::Result<Option<to_standby::Step>> {
        Ok(Some(match message {
            ToStandby::Begin(volumes) => {
                let sizes = volumes.iter().map(|(volume, _)| 0..volume.record.size_bytes);
                self.measure(|unread| *unread = sizes.collect());
                let encode = |(volume, base): &(Description, Option<CommitId>)| {
                    let (series, number) = base.map_or((0, 0), |base| (base.series, base.number));
                    Ok(to_standby::Volume {
                        description: Some(wire::description(volume)?),
                        series,
                        number,
                    })
                };
                let volumes = volumes.iter().map(encode).collect::<tonic::Result<_>>()?;
                to_standby::Step::Begin(Begin { node: self.own_node.clone(), volumes })
            }
            ToStandby::Frame(index, frame) => {
                let Some(piece) = wire::piece(frame) else { return Ok(None) };
                self.duplex.throttle.pass(&piece);
                self.progress.sent_bytes.fetch_add(piece.data.len() as u64, Relaxed);
                self.measure(|unread| {
                    unread
                        .get_mut(index)
                        .into_iter()
                        .for_each(|it| it.start = it.start.max(piece.offset));
                });
                let volume = index.try_into().map_err(|_| malformed())?;
                to_standby::Step::Change(Change { volume, piece: Some(piece) })
            }
            ToStandby::Commit { instant, series } => {
                to_standby::Step::End(End { instant: to_unix_millis(instant), series })
            }
        }))
    }

    fn decode(&self, message: proto::FromStandby) -> tonic::Result<FromStandby> {
        let answer = answer_in(message)?;
        if let FromStandby::Needs(needs) = &answer {
            self.measure(|unread| {
                let tracked = unread.iter_mut().zip(needs).filter(|(_, it)| **it == Need::Changes);
                tracked.for_each(|(range, _)| range.start = range.end);
            });
        }
        Ok(answer)
    }
}

impl Link<ToStandby, FromStandby> for ToStandbyNode {
    fn send(&self, message: ToStandby) -> Result<()> {
        let send = |step: Option<_>| match step
            .map(|step| self.duplex.send(proto::ToStandby { step: Some(step) }))
        {
            // The standby has stopped listening, and its last answer says why.
            Some(Err(_)) if self.duplex.outgoing.is_closed() => loop {
                self.duplex.receive()?;
            },
            sent => sent.unwrap_or(Ok(())),
        };
        self.encode(message).and_then(send).map_err(|status| failed_on(&self.standby_node, &status))
    }

    fn receive(&self) -> Result<FromStandby> {
        let message = self.duplex.receive().and_then(|message| self.decode(message));
        message.map_err(|status| failed_on(&self.standby_node, &status))
    }

    fn close(&self) {
        self.duplex.closed.cancel();
    }

    fn is_closed(&self) -> bool {
        self.duplex.closed.is_cancelled()
    }
}

/// This is the standby's end.
pub(super) struct FromSourceNode {
    duplex: Duplex<tonic::Result<proto::FromStandby>, proto::ToStandby>,
    /// This has the rest of each volume's round, and the frames that have been decoded.
    decoding: Mutex<(Vec<Range<u64>>, VecDeque<ToStandby>)>,
}

/// Returns the volumes of a commit's first message.
pub(super) fn volumes_in(begin: Begin) -> tonic::Result<Vec<(Description, Option<CommitId>)>> {
    let decode = |to_standby::Volume { description, series, number }| {
        let base = (series != 0).then_some(CommitId { series, number });
        Ok((wire::description_in(description.unwrap_or_default())?, base))
    };
    begin.volumes.into_iter().map(decode).collect()
}

impl FromSourceNode {
    pub fn new(
        duplex: Duplex<tonic::Result<proto::FromStandby>, proto::ToStandby>,
        volumes: &[(Description, Option<CommitId>)],
    ) -> Self {
        let rests = volumes.iter().map(|(volume, _)| 0..volume.record.size_bytes).collect();
        Self { duplex, decoding: Mutex::new((rests, VecDeque::new())) }
    }

    fn next(&self) -> tonic::Result<ToStandby> {
        let (rests, decoded) = &mut *self.decoding.lock();
        if let Some(message) = decoded.pop_front() {
            return Ok(message);
        }
        match self.duplex.receive()?.step {
            Some(to_standby::Step::Change(Change { volume, piece: Some(piece) })) => {
                self.duplex.throttle.pass(&piece);
                let (index, rest) = (volume as usize, rests.get_mut(volume as usize));
                let frames = wire::frames_in(piece, rest.ok_or_else(malformed)?);
                decoded.extend(frames.map(|frame| ToStandby::Frame(index, frame)));
                decoded.pop_front().ok_or_else(malformed)
            }
            Some(to_standby::Step::End(End { instant, series })) => {
                Ok(ToStandby::Commit { instant: from_unix_millis(instant), series })
            }
            _ => Err(malformed()),
        }
    }
}

fn source_has_stopped(status: Status) -> Error {
    Error::StandbyFailed { why: status.message().to_owned(), is_node_specific: false }
}

impl Link<FromStandby, ToStandby> for FromSourceNode {
    fn send(&self, message: FromStandby) -> Result<()> {
        self.duplex.send(Ok(answer(message))).map_err(source_has_stopped)
    }

    fn receive(&self) -> Result<ToStandby> {
        self.next().map_err(source_has_stopped)
    }

    fn close(&self) {
        self.duplex.closed.cancel();
    }

    fn is_closed(&self) -> bool {
        self.duplex.closed.is_cancelled()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_answers_are_refused_or_cross_the_wire_unchanged() {
        use prost::Message;
        let samples = [
            FromStandby::Needs(vec![Need::Changes, Need::Everything, Need::Differences]),
            FromStandby::Hashes(vec![1, u128::MAX]),
            FromStandby::Committed(7),
        ];
        holdfast_test_support::fuzz(&samples.map(|one| answer(one).encode_to_vec()), |bytes| {
            let Ok(sent) = proto::FromStandby::decode(bytes) else { return false };
            answer_in(sent.clone()).map(|read| assert_eq!(answer(read), sent)).is_ok()
        });
    }
}
