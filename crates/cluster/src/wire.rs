//! The engine's types for moves, as the peer link carries them.

use holdfast_csi::{Kind, status_of};
use holdfast_engine::{Arrival, Description, Holding, Ownership, VolumeId};
use tonic::Status;
use uuid::Uuid;

use crate::peer;

pub(crate) fn id_in(text: &str) -> Result<VolumeId, Status> {
    VolumeId::parse(text).ok_or_else(|| Status::invalid_argument("that is not a volume's id"))
}

pub(crate) fn ownership_in(text: &str) -> Result<Ownership, Status> {
    text.parse().map_err(|bad| Status::invalid_argument(format!("{bad}")))
}

pub(crate) fn description(description: &Description) -> Result<peer::Description, Status> {
    let record = description.encode().map_err(|error| status_of(Kind::Read, &error))?;
    Ok(peer::Description {
        volume_id: description.id().to_string(),
        pool: description.pool_name.clone(),
        record,
    })
}

pub(crate) fn description_in(message: peer::Description) -> Result<Description, Status> {
    let decoded = Description::decode(id_in(&message.volume_id)?, message.pool, &message.record);
    decoded.map_err(|error| status_of(Kind::Read, &error))
}

pub(crate) fn arrival(
    pool: Uuid,
    Arrival { attempt, copied_bytes, total_bytes }: Arrival,
) -> peer::Arrival {
    peer::Arrival { pool_uuid: pool.to_string(), attempt, copied_bytes, total_bytes }
}

pub(crate) fn arrival_in(message: peer::Arrival) -> Result<(Uuid, Arrival), Status> {
    let peer::Arrival { pool_uuid, attempt, copied_bytes, total_bytes } = message;
    let pool = pool_uuid.parse().map_err(|_| Status::internal("that is not a pool's UUID"))?;
    Ok((pool, Arrival { attempt, copied_bytes, total_bytes }))
}

pub(crate) fn holding(holding: Holding) -> Result<peer::Holding, Status> {
    use peer::holding::Copy;
    let copy = match holding {
        Holding::Nothing => None,
        Holding::Current(volume) => Some(Copy::Current(description(&volume)?)),
        Holding::Sealed(volume) => Some(Copy::Sealed(description(&volume)?)),
        Holding::Incoming(pool, progress) => Some(Copy::Incoming(arrival(pool, progress))),
    };
    Ok(peer::Holding { copy })
}

pub(crate) fn holding_in(message: peer::Holding) -> Result<Holding, Status> {
    use peer::holding::Copy;
    match message.copy {
        None => Ok(Holding::Nothing),
        Some(Copy::Current(volume)) => description_in(volume).map(Holding::Current),
        Some(Copy::Sealed(volume)) => description_in(volume).map(Holding::Sealed),
        Some(Copy::Incoming(progress)) => {
            arrival_in(progress).map(|(pool, arrival)| Holding::Incoming(pool, arrival))
        }
    }
}
