//! This module prints the output of `backup`. Programs rely on the JSON, so fields may be added, but
//! never changed or removed.

use holdfast_control::report::BackupRow;
use holdfast_model::Backup;
use serde::Serialize;

use super::tables::{bytes, health, text, with_problems};
use super::{Output, quoted, time};
use crate::{Error, Result};

/// One lost pack gives a problem for each of its blobs.
const MAX_PROBLEMS_SHOWN: usize = 20;

#[derive(Serialize)]
pub struct Check {
    pub repository: String,
    pub backups: usize,
    pub healthy: bool,
    pub problems: Vec<String>,
}

impl Output {
    /// Prints a backup of one volume.
    pub fn backup(self, backup: &Backup, is_new: bool) -> Result<()> {
        let row = BackupRow::all_of(backup).next().unwrap_or_default();
        let (name, volume, instant) =
            (quoted(&row.name), quoted(&row.volume), time(backup.instant));
        self.render(&row, |_| match is_new {
            true => format!("{name} is a backup of {volume}, as of {instant}."),
            false => {
                format!("{name} already exists, as of {instant}; a new backup needs a new name.")
            }
        })
    }

    pub fn backups(self, all: &[BackupRow]) -> Result<()> {
        let none = Vec::new();
        let rows = all.iter().map(|one| {
            let row = [
                one.name.clone(),
                text(&one.namespace),
                one.claim.clone().unwrap_or_else(|| one.volume.clone()),
                one.repository.clone(),
                bytes(Some(one.size_bytes)),
                one.kind.clone(),
                one.created_at.clone(),
                one.id.clone(),
            ];
            (one.name.clone(), row, &none)
        });
        let header = ["NAME", "NAMESPACE", "VOLUME", "REPOSITORY", "SIZE", "TYPE", "TAKEN", "ID"];
        self.render(&all, |_| with_problems(header, rows))
    }

    /// Prints the outcomes, and fails if any repository is damaged.
    pub fn checks(self, checks: &[Check]) -> Result<()> {
        let shown: Vec<Vec<_>> = checks
            .iter()
            .map(|check| {
                let more = check.problems.len().saturating_sub(MAX_PROBLEMS_SHOWN);
                let more = (more > 0).then(|| format!("`-o json` shows {more} more problems"));
                check.problems.iter().take(MAX_PROBLEMS_SHOWN).cloned().chain(more).collect()
            })
            .collect();
        let rows =
            checks.iter().zip(&shown).map(|(Check { repository, backups, healthy, .. }, shown)| {
                (
                    repository.clone(),
                    [repository.clone(), backups.to_string(), health(*healthy)],
                    shown,
                )
            });
        self.render(&checks, |_| with_problems(["REPOSITORY", "BACKUPS", "HEALTH"], rows))?;
        if checks.iter().all(|check| check.healthy) {
            Ok(())
        } else {
            Err(Error::DamagedRepository)
        }
    }
}
