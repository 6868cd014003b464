//! This module prints the output of commands, as tables or as JSON.

mod backups;
mod cluster;
mod findings;
mod json;
mod moves;
mod promotion;
mod snapshots;
mod tables;

use std::io::{self, IsTerminal, Write};
use std::time::SystemTime;

use holdfast_engine::{PoolStatus, VolumeStatus};
use holdfast_host::disk::Disk;
use holdfast_model::VolumeId;
use holdfast_model::text::time::rfc3339 as time;
use holdfast_pools::Verdict;
use serde::Serialize;

pub use self::backups::Check;
pub use self::cluster::Wording;
pub use self::json::ChangedBlocks;
pub use self::moves::MoveBar;
pub use self::promotion::Promotion;
pub use self::snapshots::{progress_style, with_progress};
use crate::arguments::Format;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Output(pub Format);

impl Output {
    pub fn is_json(self) -> bool {
        self.0 == Format::Json
    }

    /// Prints the value as JSON, or the text that `to_text` makes of it.
    pub fn render<T: Serialize>(self, value: &T, to_text: impl FnOnce(&T) -> String) -> Result<()> {
        match self.0 {
            Format::Table => print(&to_text(value)),
            Format::Json => {
                print(&serde_json::to_string_pretty(value).map_err(|e| Error::Output(e.into()))?)
            }
        }
    }

    pub fn volumes(self, volumes: &mut [VolumeStatus]) -> Result<()> {
        volumes
            .sort_by_cached_key(|volume| volume.record.as_ref().map(|record| record.name.clone()));
        let volumes: Vec<_> = volumes.iter().map(json::Volume::from).collect();
        self.render(&volumes, |volumes| tables::volumes(volumes))
    }

    pub fn volume(
        self,
        volume: &VolumeStatus,
        changed_blocks: Option<ChangedBlocks>,
    ) -> Result<()> {
        self.render(&json::Volume { changed_blocks, ..volume.into() }, tables::volume)
    }

    /// Prints the message in table format, or the volume's new status in JSON format.
    pub fn changed(self, message: &str, now: impl FnOnce() -> Result<VolumeStatus>) -> Result<()> {
        match self.0 {
            Format::Table => print(message),
            Format::Json => self.volume(&now()?, None),
        }
    }

    pub fn deleted(self, id: VolumeId, name: &str, kept_until: Option<SystemTime>) -> Result<()> {
        let name = quoted(name);
        self.render(&json::Deleted::new(id, kept_until), |_| match kept_until.map(time) {
            Some(until) => format!(
                "{name} is in quarantine until {until}, and keeps its space.\n\
                 `volume undelete` brings it back; `volume delete --purge` destroys it now."
            ),
            None => format!("Deleted {name}."),
        })
    }

    pub fn plan(self, disks: &[(Disk, Verdict)]) -> Result<()> {
        let disks: Vec<_> = disks.iter().map(json::PlannedDisk::from).collect();
        self.render(&disks, |disks| tables::plan(disks))
    }

    pub fn pools(self, pools: &[PoolStatus]) -> Result<()> {
        let pools: Vec<_> = pools.iter().map(json::Pool::from).collect();
        self.render(&pools, |pools| tables::pools(pools))
    }
}

pub fn print(text: &str) -> Result<()> {
    writeln!(io::stdout().lock(), "{text}").map_err(Error::Output)
}

/// Prints a message on standard error.
pub fn remark(text: &str) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr().lock(), "holdfast: {}", printable(text));
}

/// Shows the warning on standard error, and fails unless the user then types the name.
pub fn confirm(warning: &str, name: &str) -> Result<()> {
    eprint!("{warning}\nType {} to go on: ", quoted(name));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).map_err(Error::Output)?;
    if !io::stdin().is_terminal() {
        eprintln!();
    }
    if answer.trim() == name { Ok(()) } else { Err(Error::NotConfirmed) }
}

/// Escapes the characters that would move the cursor or reverse the direction of the text.
pub fn printable(text: &str) -> String {
    let is_unsafe = |letter: char| {
        letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let escape = |letter: char| {
        if is_unsafe(letter) { letter.escape_default().to_string() } else { letter.to_string() }
    };
    text.chars().map(escape).collect()
}

/// Returns a user's text as one word that is safe in a terminal and in a shell.
pub fn quoted(text: &str) -> String {
    let plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./:=+,@".contains(letter);
    if !text.is_empty() && text.chars().all(plain) {
        return text.to_owned();
    }
    format!("'{}'", printable(text).replace('\'', r"'\''"))
}
