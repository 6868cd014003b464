//! This module restores volumes from quarantine.

use std::collections::BTreeMap;

use holdfast_model::parameters::workload;
use holdfast_model::text::{self, BadValue};
use holdfast_model::{Change, NameKey, Record, State, VolumeId};
use holdfast_pools::{OpenPools, Sickness};

use crate::store::{locate, named, refuse_if_sick, require_ready};
use crate::{Engine, Error, Result};

/// A Kubernetes claim is given by its namespace and its name.
type Claim = (String, String);

fn workload_of((namespace, name): &Claim) -> BTreeMap<String, String> {
    let pairs = [(workload::NAMESPACE, namespace), (workload::CLAIM, name)];
    pairs.map(|(key, value)| (key.to_owned(), value.clone())).into()
}

impl Engine {
    /// Restores a quarantined volume under its own id. A volume that is not in quarantine stays as
    /// it is. One that was sealed is sealed again, since its copy on another node may still become
    /// current.
    pub fn undelete(&self, id: VolumeId) -> Result<Record> {
        let open = self.pools.open();
        let pool = locate(&open, id)?.ok_or_else(|| Error::NotFound(id.to_string()))?;
        let mut name_lock = self.lock_name(&open, id.key())?;
        let mut volume = self.load(name_lock.take(&*pool, id)?)?;
        if !matches!(volume.record.state, State::Quarantined(_)) {
            return require_ready(&volume.record).map(|()| volume.into_record());
        }
        require_free(&open, &volume.record.name)?;
        volume.storage()?;
        volume.commit(Change::Undelete)?;
        tracing::info!(volume = %id, name = volume.record.name, "undeleted");
        Ok(volume.into_record())
    }

    /// Restores a quarantined volume under another name, and therefore with another id. If `claim`
    /// is given, the same step assigns the volume to it.
    pub fn undelete_as(&self, id: VolumeId, name: &str, claim: Option<&Claim>) -> Result<Record> {
        text::check_volume_name(name)?;
        let (open, key) = (self.pools.open(), NameKey::of(name));
        if key == id.key() {
            return self.undelete(id);
        }
        let name_lock = self.lock_name(&open, key)?;
        let mut volume = self.lock(id)?;
        refuse_if_sick(volume.pool(), Sickness::refuses_writes)?;
        let kept_as = match volume.record.state {
            State::Superseded { kept_as } if kept_as.key() == key => kept_as,
            State::Quarantined(_) => {
                require_free(&open, name)?;
                volume.storage()?;
                let kept_as = VolumeId::new(key, volume.pool().uuid());
                let workload = claim.map_or(volume.record.workload.clone(), workload_of);
                volume.commit(Change::Supersede(kept_as, name.to_owned(), workload))?;
                kept_as
            }
            _ => {
                let expected = "in quarantine, and only such a volume takes a new name";
                return Err(BadValue::new(&volume.record.name, expected).into());
            }
        };
        volume.supersede()?;
        drop((volume, name_lock));
        self.record(kept_as)
    }

    /// Records the Kubernetes claim that the volume now belongs to.
    pub fn assign(&self, id: VolumeId, claim: &Claim) -> Result<()> {
        self.lock_ready(id)?.commit(Change::Assign(workload_of(claim)))
    }
}

fn require_free(open: &OpenPools, name: &str) -> Result<()> {
    let is_live = |record: &Record| {
        !matches!(record.state, State::Quarantined(_) | State::Deleting | State::Journal)
    };
    match named(open, NameKey::of(name), name)?.into_iter().find(|(_, other)| is_live(other)) {
        Some((_, holder)) => Err(Error::NameTaken { name: holder.name, holder: holder.id }),
        None => Ok(()),
    }
}
