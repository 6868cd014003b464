//! This module parses LVM's JSON report into the metadata of groups.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use holdfast_host::{BlockDevice, Lock, disk, lvm};
use serde::Deserialize;

use super::metadata::{GroupMetadata, LogicalVolume, PhysicalVolume};
use super::names::{self, THIN_POOL};
use crate::{PoolError, Result};

const COLUMNS: [(&str, &str); 5] = [
    ("vg", "vg_name,vg_uuid,vg_extent_size,vg_systemid"),
    ("pv", "pv_uuid,pv_name,pv_missing,pv_allocatable,pv_in_use,pv_pe_count,pv_pe_alloc_count"),
    ("lv", "lv_uuid,lv_name,lv_size,origin"),
    ("seg", "lv_uuid,segtype,transaction_id"),
    ("pvseg", "pv_uuid,lv_uuid"),
];

type Row = HashMap<String, String>;

#[derive(Deserialize)]
struct Report {
    report: Vec<Section>,
}

/// A section describes one group, or the disks that are in none.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Section {
    vg: Vec<Row>,
    pv: Vec<Row>,
    lv: Vec<Row>,
    seg: Vec<Row>,
    pvseg: Vec<Row>,
}

#[derive(Default)]
pub(crate) struct Scan {
    pub groups: Vec<GroupMetadata>,
    /// These disks have an LVM label, and were never put in a group.
    pub unused: Vec<PhysicalVolume>,
    /// These are the groups that have a system ID, by name. Holdfast's LVM may not use them.
    foreign: HashMap<String, String>,
}

impl Scan {
    /// Fails if the only group of this name belongs to a host's own LVM.
    pub fn refuse_if_foreign(&self, name: &str) -> Result<()> {
        match self.foreign.get(name) {
            Some(system_id) if self.groups.iter().all(|group| group.name != name) => {
                let (group, system_id) = (name.to_owned(), system_id.clone());
                Err(PoolError::ForeignGroup { group, system_id })
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn scan(disks: &[BlockDevice], lock: &Lock) -> Result<Scan> {
    if disks.is_empty() {
        return Ok(Scan::default());
    }
    let mut args = vec!["--reportformat", "json", "--units", "b", "--nosuffix", "--binary"];
    args.extend(["--all", "--foreign"]);
    for (part, columns) in COLUMNS {
        args.extend(["--configreport", part, "-o", columns]);
    }
    parse(&lvm::run("fullreport", &args, disks, lock)?)
}

fn parse(text: &str) -> Result<Scan> {
    let report: Report =
        serde_json::from_str(text).map_err(|error| PoolError::BadReport(error.to_string()))?;
    let mut scan = Scan::default();
    for section in &report.report {
        match section.vg.first().filter(|group| !text_of(group, "vg_name").is_empty()) {
            Some(group) if !text_of(group, "vg_systemid").is_empty() => {
                let [name, id] = ["vg_name", "vg_systemid"].map(|column| text_of(group, column));
                scan.foreign.insert(name.to_owned(), id.to_owned());
            }
            Some(group) => scan.groups.push(metadata(group, section)?),
            None => {
                let unused = section.pv.iter().filter(|row| text_of(row, "pv_in_use") == "0");
                scan.unused = unused.map(physical).collect::<Result<_>>()?;
            }
        }
    }
    Ok(scan)
}

fn text_of<'a>(row: &'a Row, column: &str) -> &'a str {
    row.get(column).map_or("", |text| text.trim())
}

fn number<T: std::str::FromStr>(row: &Row, column: &str) -> Result<T> {
    let text = text_of(row, column);
    text.parse().map_err(|_| PoolError::BadReport(format!("{column} is {text:?}")))
}

fn physical(row: &Row) -> Result<PhysicalVolume> {
    let path = Path::new(text_of(row, "pv_name"));
    let is_present = path.is_absolute() && text_of(row, "pv_missing") != "1";
    let extents: u64 = number(row, "pv_pe_count")?;
    let device = if is_present { disk::name_behind(path)? } else { None };
    let is_allocatable = is_present && text_of(row, "pv_allocatable") == "1";
    let taken = if is_allocatable { number(row, "pv_pe_alloc_count")? } else { extents };
    let uuid = text_of(row, "pv_uuid").to_owned();
    Ok(PhysicalVolume { uuid, device, extents, free_extents: extents.saturating_sub(taken) })
}

fn metadata(group: &Row, section: &Section) -> Result<GroupMetadata> {
    let disks: Vec<_> = section.pv.iter().map(physical).collect::<Result<_>>()?;
    let mut places: HashMap<_, BTreeSet<_>> = HashMap::new();
    for row in &section.pvseg {
        let disk = disks.iter().position(|disk| disk.uuid == text_of(row, "pv_uuid"));
        places.entry(text_of(row, "lv_uuid")).or_default().extend(disk);
    }
    let thin = section.seg.iter().filter(|row| text_of(row, "segtype") == "thin");
    let thin: BTreeSet<_> = thin.map(|row| text_of(row, "lv_uuid")).collect();
    let pool = section.lv.iter().find(|row| text_of(row, "lv_name") == THIN_POOL);
    let is_the_pools = |row: &&Row| {
        text_of(row, "segtype") == "thin-pool"
            && pool.is_some_and(|pool| text_of(pool, "lv_uuid") == text_of(row, "lv_uuid"))
    };
    let thin_transaction =
        section.seg.iter().find(is_the_pools).map_or(Ok(0), |row| number(row, "transaction_id"))?;
    let mut all = HashMap::new();
    for row in &section.lv {
        let (uuid, name) =
            (text_of(row, "lv_uuid"), text_of(row, "lv_name").trim_matches(['[', ']']));
        let volume = LogicalVolume {
            size_bytes: number(row, "lv_size")?,
            is_thin: thin.contains(uuid),
            has_origin: !text_of(row, "origin").is_empty(),
            disks: places.remove(uuid).into_iter().flatten().collect(),
        };
        all.insert(name, volume);
    }
    let has_unfinished_thin_pool =
        !all.contains_key(format!("{THIN_POOL}_tdata").as_str()) && all.remove(THIN_POOL).is_some();
    let part =
        |suffix| all.get(format!("{THIN_POOL}_{suffix}").as_str()).cloned().unwrap_or_default();
    let (data, metadata) = (part("tdata"), part("tmeta"));
    let ours =
        all.into_iter().filter(|(name, _)| names::is_ours(name)).map(|(name, mut volume)| {
            if volume.is_thin || name == THIN_POOL {
                volume.disks = [&data.disks[..], &metadata.disks].concat();
            }
            (name.to_owned(), volume)
        });
    let sectors = disks.iter().filter_map(|disk| disk.device.as_deref()).map(disk::sector_bytes);
    Ok(GroupMetadata {
        name: text_of(group, "vg_name").to_owned(),
        uuid: text_of(group, "vg_uuid").to_owned(),
        boot_id: holdfast_host::boot_id()?,
        extent_bytes: number(group, "vg_extent_size")?,
        sector_bytes: sectors
            .collect::<holdfast_host::Result<Vec<_>>>()?
            .into_iter()
            .max()
            .unwrap_or(512),
        volumes: ours.collect(),
        has_unfinished_thin_pool,
        thin_metadata_bytes: metadata.size_bytes,
        thin_transaction,
        disks,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_reports_are_refused_or_name_only_their_own_disks() {
        let sample = r#"{"report": [{
        "vg": [{"vg_name": "pool", "vg_uuid": "g", "vg_extent_size": "4194304"}],
        "pv": [{"pv_uuid": "p", "pv_name": "[unknown]", "pv_missing": "1", "pv_pe_count": "255"}],
        "lv": [{"lv_uuid": "l", "lv_name": "holdfast-records", "lv_size": "268435456"}],
        "seg": [{"lv_uuid": "l", "segtype": "thin"}], "pvseg": [{"pv_uuid": "p", "lv_uuid": "l"}]}]}"#;
        holdfast_test_support::fuzz_text(&[sample], |text| {
            let is_whole = |group: &GroupMetadata| {
                group
                    .volumes
                    .values()
                    .flat_map(|volume| &volume.disks)
                    .all(|disk| *disk < group.disks.len())
            };
            parse(text).inspect(|scan| assert!(scan.groups.iter().all(is_whole))).is_ok()
        });
    }
}
