//! These functions convert the types of moves and copies to and from the peer link's messages.

use std::ops::Range;

use holdfast_engine::{BackupStatus, Frame, Lag, Standing};
use holdfast_model::state_name::{INCOMING, READY, SEALED, STANDBY};
use holdfast_model::text::time::{from_unix_millis, to_unix_millis};
use holdfast_model::versioned::FormatError;
use holdfast_model::{Description, IncomingReplica, Ownership, ReplicaStatus, VolumeId, stored};
use tonic::Status;
use uuid::Uuid;

use crate::proto;

pub fn id_in(text: &str) -> Result<VolumeId, Status> {
    VolumeId::parse(text).ok_or_else(|| Status::invalid_argument("that is not a volume's id"))
}

pub fn pool_in(text: &str) -> Result<Uuid, Status> {
    text.parse().map_err(|_| Status::internal("that is not a pool's UUID"))
}

pub fn ownership_in(text: &str) -> Result<Ownership, Status> {
    text.parse().map_err(|error| Status::invalid_argument(format!("{error}")))
}

pub fn description(description: &Description) -> Result<proto::Description, Status> {
    let record = stored::encode(&description.record).map_err(unreadable(description.id()))?;
    Ok(proto::Description {
        volume_id: description.id().to_string(),
        pool: description.pool_name.clone(),
        record,
    })
}

pub fn description_in(message: proto::Description) -> Result<Description, Status> {
    let id = id_in(&message.volume_id)?;
    let record = stored::decode(id, &message.record).map_err(unreadable(id))?;
    Ok(Description { pool_name: message.pool, record })
}

/// A record travels in its stored format, so that an older node refuses what it does not understand.
fn unreadable(id: VolumeId) -> impl Fn(FormatError) -> Status {
    move |error| {
        Status::failed_precondition(format!(
            "the record of the volume {id} cannot be used: the other node's record {error}"
        ))
    }
}

pub fn incoming(
    pool: Uuid,
    IncomingReplica { attempt, copied_bytes, total_bytes }: IncomingReplica,
) -> proto::Arrival {
    proto::Arrival { pool_uuid: pool.to_string(), attempt, copied_bytes, total_bytes }
}

pub fn incoming_in(message: proto::Arrival) -> Result<(Uuid, IncomingReplica), Status> {
    let proto::Arrival { pool_uuid, attempt, copied_bytes, total_bytes } = message;
    Ok((pool_in(&pool_uuid)?, IncomingReplica { attempt, copied_bytes, total_bytes }))
}

pub fn lag(Lag { read_bytes, left_bytes, standing }: Lag) -> proto::Lag {
    let (has_caught_up, is_outrun) = (standing == Standing::CaughtUp, standing == Standing::Outrun);
    proto::Lag { is_followed: true, read_bytes, left_bytes, has_caught_up, is_outrun }
}

pub fn backup_report(status: &BackupStatus) -> proto::BackupReport {
    proto::BackupReport {
        instant: status.instant.map(to_unix_millis),
        age_seconds: status.age.as_secs(),
    }
}

pub fn replica_status(replica_status: ReplicaStatus) -> Result<proto::Holding, Status> {
    use proto::holding::Copy;
    let copy = match replica_status {
        ReplicaStatus::Nothing => None,
        ReplicaStatus::Current(volume) => Some(Copy::Current(description(&volume)?)),
        ReplicaStatus::Sealed(volume) => Some(Copy::Sealed(description(&volume)?)),
        ReplicaStatus::Incoming(pool, progress) => Some(Copy::Incoming(incoming(pool, progress))),
        ReplicaStatus::Standby(pool, instant) => Some(Copy::Standby(proto::StandbyCopy {
            pool_uuid: pool.to_string(),
            instant: instant.map(to_unix_millis),
        })),
    };
    Ok(proto::Holding { copy })
}

pub fn replica_status_in(message: proto::Holding) -> Result<ReplicaStatus, Status> {
    use proto::holding::Copy;
    match message.copy {
        None => Ok(ReplicaStatus::Nothing),
        Some(Copy::Current(volume)) => description_in(volume).map(ReplicaStatus::Current),
        Some(Copy::Sealed(volume)) => description_in(volume).map(ReplicaStatus::Sealed),
        Some(Copy::Incoming(progress)) => {
            incoming_in(progress).map(|(pool, incoming)| ReplicaStatus::Incoming(pool, incoming))
        }
        Some(Copy::Standby(proto::StandbyCopy { pool_uuid, instant })) => {
            Ok(ReplicaStatus::Standby(pool_in(&pool_uuid)?, instant.map(from_unix_millis)))
        }
    }
}

/// The wire has no message for zeros, which are the gaps between its pieces. A plain empty piece is
/// a checkpoint or, at the end of the volume, the commit.
pub fn piece(frame: Frame) -> Option<proto::Piece> {
    let at = |offset| proto::Piece { offset, ..Default::default() };
    Some(match frame {
        Frame::Data { offset, bytes, checksum } => {
            proto::Piece { data: bytes, checksum, ..at(offset) }
        }
        Frame::Zero(_) => return None,
        Frame::Unchanged(Range { start, end }) => {
            proto::Piece { unchanged_bytes: Some(end.saturating_sub(start)), ..at(start) }
        }
        Frame::Round => at(NEXT_ROUND),
        Frame::Checkpoint(offset) | Frame::Commit(offset) => at(offset),
    })
}

/// A piece with this offset begins a round.
const NEXT_ROUND: u64 = u64::MAX;

/// Returns the frames that a piece stands for, and moves the start of `rest` past them.
pub fn frames_in(piece: proto::Piece, rest: &mut Range<u64>) -> impl Iterator<Item = Frame> {
    let proto::Piece { offset, data: bytes, checksum, unchanged_bytes } = piece;
    let zeros = rest.start..if offset == NEXT_ROUND { rest.end } else { offset };
    rest.start = offset.saturating_add(unchanged_bytes.unwrap_or(bytes.len() as u64));
    let frame = match bytes.is_empty() {
        _ if offset == NEXT_ROUND => {
            rest.start = 0;
            Frame::Round
        }
        _ if unchanged_bytes.is_some() => Frame::Unchanged(offset..rest.start),
        true if offset == rest.end => Frame::Commit(offset),
        true => Frame::Checkpoint(offset),
        false => Frame::Data { offset, bytes, checksum },
    };
    (!zeros.is_empty()).then_some(Frame::Zero(zeros)).into_iter().chain([frame])
}

impl proto::VolumeReport {
    /// Returns whether this is a copy that is current or may become current.
    pub fn is_a_copy(&self) -> bool {
        [READY, SEALED, INCOMING, STANDBY].contains(&self.state.as_str())
    }

    /// Returns whether this copy has been the current one at an epoch later than `epoch`.
    pub fn is_ahead_of(&self, epoch: u64) -> bool {
        [READY, SEALED].contains(&self.state.as_str()) && self.epoch > epoch
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn frames_cross_the_wire_as_the_first_releases_pieces() {
        let data = |offset| Frame::Data { offset, bytes: vec![7; 2].into(), checksum: 9 };
        let zero = Frame::Zero;
        let sent = [
            zero(1..3),
            data(3),
            data(5),
            zero(7..8),
            Frame::Checkpoint(8),
            zero(8..20),
            Frame::Commit(20),
        ];
        let pieces: Vec<_> = sent.iter().cloned().filter_map(piece).collect();
        let shapes: Vec<_> = pieces.iter().map(|piece| (piece.offset, piece.data.len())).collect();
        assert_eq!(shapes, [(3, 2), (5, 2), (8, 0), (20, 0)]);
        let (mut rest, mut received) = (1..20, Vec::new());
        pieces.into_iter().for_each(|piece| received.extend(frames_in(piece, &mut rest)));
        assert_eq!(received, sent);
    }

    #[test]
    fn rounds_cross_the_wire() {
        let sent = [
            Frame::Zero(0..20),
            Frame::Round,
            Frame::Unchanged(0..4),
            Frame::Zero(4..6),
            Frame::Unchanged(6..20),
            Frame::Unchanged(20..20),
            Frame::Commit(20),
        ];
        let pieces: Vec<_> = sent.iter().cloned().filter_map(piece).collect();
        let (mut rest, mut received) = (0..20, Vec::new());
        pieces.into_iter().for_each(|piece| received.extend(frames_in(piece, &mut rest)));
        assert_eq!(received, sent);
    }

    #[test]
    fn fuzzed_pieces_give_frames_that_cross_the_wire_unchanged() {
        let sent = [
            Frame::Data { offset: 3, bytes: vec![7; 2].into(), checksum: 9 },
            Frame::Checkpoint(8),
            Frame::Round,
            Frame::Unchanged(2..9),
            Frame::Commit(20),
        ];
        let sample: Vec<_> = sent
            .into_iter()
            .filter_map(piece)
            .flat_map(|piece| piece.encode_length_delimited_to_vec())
            .collect();
        let receive = |pieces: Vec<proto::Piece>| {
            let (mut rest, mut frames) = (0..20, Vec::new());
            pieces.into_iter().for_each(|piece| frames.extend(frames_in(piece, &mut rest)));
            frames
        };
        holdfast_test_support::fuzz(&[sample], |mut bytes| {
            let next = || proto::Piece::decode_length_delimited(&mut bytes).ok();
            let frames = receive(std::iter::from_fn(next).collect());
            assert_eq!(receive(frames.iter().cloned().filter_map(piece).collect()), frames);
            frames.last() == Some(&Frame::Commit(20))
        });
    }

    #[test]
    fn fuzzed_replica_statuses_are_refused_or_cross_the_wire_unchanged() {
        let id = "3a6eb0790f39ac87-0badcafe-5f0c1b9e7d2a4c58b3e61a7f9d04c2e8";
        let record = include_bytes!("../../model/golden/format-1/record-sealed.json").into();
        let sealed =
            description_in(proto::Description { volume_id: id.into(), pool: "a".into(), record });
        let samples = [
            ReplicaStatus::Sealed(sealed.unwrap()),
            ReplicaStatus::Incoming(
                Uuid::max(),
                IncomingReplica { attempt: 1, copied_bytes: 2, total_bytes: 3 },
            ),
            ReplicaStatus::Standby(Uuid::max(), Some(from_unix_millis(5))),
        ];
        let send = |status| replica_status(status).unwrap().encode_to_vec();
        holdfast_test_support::fuzz(&samples.map(send), |bytes| {
            let pass = |bytes: &[u8]| {
                replica_status_in(proto::Holding::decode(bytes).ok()?).ok().map(send)
            };
            pass(bytes).inspect(|sent| assert_eq!(pass(sent).as_ref(), Some(sent))).is_some()
        });
    }
}
