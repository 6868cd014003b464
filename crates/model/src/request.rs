//! This module defines the request to create a volume.

use std::time::SystemTime;

use crate::parameters::Parameters;
use crate::{Contents, Record, Source, State, VolumeId, WantedAccess, text};

#[derive(Clone, Debug)]
pub struct CreateRequest {
    pub name: String,
    pub size: SizeRange,
    pub access: WantedAccess,
    pub parameters: Parameters,
    pub source: Option<Source>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SizeRange {
    pub required: Option<u64>,
    pub limit: Option<u64>,
}

impl SizeRange {
    pub fn limit_bytes(self) -> u64 {
        self.limit.unwrap_or(u64::MAX)
    }

    pub fn contains(self, bytes: u64) -> bool {
        (self.required.unwrap_or(0)..=self.limit_bytes()).contains(&bytes)
    }
}

impl CreateRequest {
    pub fn new_record(&self, id: VolumeId, size_bytes: u64, sector_bytes: u32) -> Record {
        Record {
            id,
            name: self.name.clone(),
            created_at: SystemTime::now(),
            state: State::Creating,
            size_bytes,
            sector_bytes,
            access: self.access.resolve(&self.parameters),
            contents: Contents::Blank { format_begun: false },
            parameters: self.parameters.for_record(),
            created_with: self.parameters.for_record(),
            workload: self.parameters.workload().clone(),
            epoch: 1,
            is_tracked: false,
            provisional: false,
            is_snapshot: false,
            group: None,
            source: self.source,
            growing_to_bytes: None,
            changing_to: None,
        }
    }

    /// Returns the access, with the filesystem from the parameters if the access names none.
    pub fn named_access(&self) -> WantedAccess {
        match self.access {
            WantedAccess::Filesystem(None) => {
                WantedAccess::Filesystem(self.parameters.filesystem())
            }
            named => named,
        }
    }

    /// Returns the first way in which an existing volume differs from this request.
    pub fn difference(&self, pool_name: &str, record: &Record) -> Option<String> {
        let wanted = self.parameters.for_record();
        let access = if self.source.is_some() {
            self.named_access()
        } else {
            self.access.resolve(&self.parameters).into()
        };
        if pool_name != self.parameters.pool_name() {
            Some("pool".to_owned())
        } else if !self.size.contains(record.usable_bytes()) {
            Some(format!("size ({})", text::size::exact(record.usable_bytes())))
        } else if record.source != self.source {
            Some("source".to_owned())
        } else if record.access.require(access).is_err() {
            Some(format!("type ({})", record.access.name()))
        } else {
            wanted.difference(&record.created_with)?;
            wanted.difference(record.intended_parameters()).map(|key| key.to_string())
        }
    }
}
