//! What commands print.

mod cluster;
mod findings;
mod json;
mod snapshots;
mod tables;

use std::io::{self, Write};
use std::time::SystemTime;

use holdfast_engine::{PoolStatus, VolumeStatus};
use holdfast_host::disk::Disk;
use holdfast_model::VolumeId;
use holdfast_pools::Verdict;
use serde::Serialize;

pub use self::cluster::Wording;
pub use self::snapshots::with_progress;
use crate::arguments::Format;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Output(pub Format);

impl Output {
    pub fn either<T: Serialize>(
        self,
        value: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        match self.0 {
            Format::Table => print(&for_people(value)),
            Format::Json => {
                print(&serde_json::to_string_pretty(value).map_err(|e| Error::Output(e.into()))?)
            }
        }
    }

    pub fn volumes(self, volumes: &mut [VolumeStatus]) -> Result<()> {
        volumes
            .sort_by_cached_key(|volume| volume.record.as_ref().map(|record| record.name.clone()));
        let volumes: Vec<_> = volumes.iter().map(json::Volume::from).collect();
        self.either(&volumes, |volumes| tables::volumes(volumes))
    }

    pub fn volume(self, volume: &VolumeStatus) -> Result<()> {
        self.either(&json::Volume::from(volume), tables::volume)
    }

    /// Tells people what happened, and programs how the volume now is.
    pub fn changed(self, message: &str, now: impl FnOnce() -> Result<VolumeStatus>) -> Result<()> {
        match self.0 {
            Format::Table => print(message),
            Format::Json => self.volume(&now()?),
        }
    }

    pub fn deleted(self, id: VolumeId, name: &str, kept_until: Option<SystemTime>) -> Result<()> {
        let name = quoted(name);
        self.either(&json::Deleted::new(id, kept_until), |_| match kept_until.map(time) {
            Some(until) => format!(
                "{name} is in quarantine until {until}, and keeps its space.\n\
                 `volume undelete` brings it back; `volume delete --purge` destroys it now."
            ),
            None => format!("Deleted {name}."),
        })
    }

    pub fn plan(self, disks: &[(Disk, Verdict)]) -> Result<()> {
        let disks: Vec<_> = disks.iter().map(json::PlannedDisk::from).collect();
        self.either(&disks, |disks| tables::plan(disks))
    }

    pub fn pools(self, pools: &[PoolStatus]) -> Result<()> {
        let pools: Vec<_> = pools.iter().map(json::Pool::from).collect();
        self.either(&pools, |pools| tables::pools(pools))
    }
}

pub fn print(text: &str) -> Result<()> {
    writeln!(io::stdout().lock(), "{text}").map_err(Error::Output)
}

/// On standard error.
pub fn remark(text: &str) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr().lock(), "holdfast: {}", printable(text));
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// Spells out whatever would move the cursor or turn the line around.
fn printable(text: &str) -> String {
    let steers = |letter: char| {
        letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let spell = |letter: char| {
        if steers(letter) { letter.escape_default().to_string() } else { letter.to_string() }
    };
    text.chars().map(spell).collect()
}

/// A user's text as one word that is safe in a terminal and in a shell.
pub fn quoted(text: &str) -> String {
    let plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./:=+,@".contains(letter);
    if !text.is_empty() && text.chars().all(plain) {
        return text.to_owned();
    }
    format!("'{}'", printable(text).replace('\'', r"'\''"))
}
