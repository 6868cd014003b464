//! This module renders the same facts as the JSON output, as tables for people.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};
use holdfast_model::state_name::STANDBY;
use holdfast_model::text::size;

use super::json::{ChangedBlocks, PlannedDisk, Pool, Volume};
use super::printable;

const NONE: &str = "-";
const NO_DIRECT_IO: &str =
    "off, so the host caches its data a second time; its pool has none for sectors of its size";

fn render<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    for row in rows {
        table.add_row(row.map(|cell| if cell.is_empty() { NONE.into() } else { printable(&cell) }));
    }
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt()
}

/// Renders a table, and under it the problems of its rows.
pub fn with_problems<'a, const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = (String, [String; N], &'a Vec<String>)>,
) -> String {
    let (mut table, mut notes) = (vec![header.map(str::to_owned)], String::new());
    for (subject, row, problems) in rows {
        table.push(row);
        for problem in problems {
            notes.push('\n');
            notes.push_str(&printable(&format!("{subject}: {problem}")));
        }
    }
    [render(table), notes].join("\n").trim_end().to_owned()
}

/// Renders a labelled line for each value that is known.
pub fn facts<'a>(lines: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    render(lines.into_iter().filter_map(|(label, value)| Some([format!("{label}:"), value?])))
}

pub fn text(value: &Option<String>) -> String {
    value.clone().unwrap_or_default()
}

pub fn bytes(count: Option<u64>) -> String {
    count.map(size::rough).unwrap_or_default()
}

fn mounts(volume: &Volume) -> impl Iterator<Item = String> {
    let suffix = |read_only| if read_only { " (read-only)" } else { "" };
    volume.mounts.iter().map(move |mount| format!("{}{}", mount.path, suffix(mount.read_only)))
}

pub fn health(healthy: bool) -> String {
    if healthy { "ok" } else { "FAILING" }.to_owned()
}

pub fn volumes(volumes: &[Volume]) -> String {
    let header = ["NAME", "POOL", "SIZE", "ALLOCATED", "TYPE", "STATE", "HEALTH", "MOUNTED AT"];
    let rows = volumes.iter().map(|volume| {
        [
            volume.name.clone().unwrap_or_else(|| volume.id.clone()),
            volume.pool.clone(),
            bytes(volume.size_bytes),
            bytes(volume.allocated_bytes),
            volume.kind.unwrap_or_default().to_owned(),
            volume.state.to_owned(),
            health(volume.healthy),
            mounts(volume).collect::<Vec<_>>().join(", "),
        ]
    });
    render([header.map(str::to_owned)].into_iter().chain(rows))
}

pub fn pairs(map: &BTreeMap<String, String>) -> String {
    map.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

fn changed_blocks(found: &ChangedBlocks) -> String {
    match &found.reason {
        None => "tracked during a copy".to_owned(),
        Some(why) => format!("found by comparing hashes, since Holdfast {why}"),
    }
}

pub fn volume(volume: &Volume) -> String {
    let lines = [
        ("Name", volume.name.clone()),
        ("Id", Some(volume.id.clone())),
        ("Pool", Some(volume.pool.clone())),
        ("State", Some(volume.state.to_owned())),
        ("Kept until", volume.quarantined_until.clone()),
        ("Type", volume.kind.map(str::to_owned)),
        ("Size", volume.size_bytes.map(size::exact)),
        ("Filesystem", volume.filesystem_growth_pending.then(|| "not grown yet".to_owned())),
        ("Allocated", volume.allocated_bytes.map(size::rough)),
        ("Provisioning", volume.provisioning.clone()),
        ("Created", volume.created_at.clone()),
        ("Made from", volume.source.clone()),
        ("Parameters", Some(pairs(&volume.parameters))),
        ("Changing to", volume.pending_parameters.as_ref().map(pairs)),
        ("Workload", Some(pairs(&volume.workload)).filter(|names| !names.is_empty())),
        ("Device", volume.device.clone()),
        ("Direct I/O", (volume.direct_io == Some(false)).then(|| NO_DIRECT_IO.to_owned())),
        ("Changed blocks", volume.changed_blocks.as_ref().map(changed_blocks)),
        (
            "Standby",
            volume.standby.as_ref().filter(|_| volume.state != STANDBY).map(ToString::to_string),
        ),
        ("Last commit", volume.standby.as_ref().and_then(|standby| standby.instant.clone())),
        ("Last backup", volume.backup.as_ref().map(ToString::to_string)),
        ("Health", Some(health(volume.healthy))),
    ];
    let problems = volume.problems.iter().map(|problem| ("Problem", Some(problem.clone())));
    facts(
        lines.into_iter().chain(problems).chain(mounts(volume).map(|at| ("Mounted at", Some(at)))),
    )
}

pub fn pools(pools: &[Pool]) -> String {
    let header = ["NAME", "LOCATION", "SIZE", "RESERVE", "AVAILABLE", "WIPING", "HEALTH", "UUID"];
    let rows = pools.iter().map(|pool| {
        let row = [
            pool.name.clone(),
            pool.location.clone(),
            bytes(pool.size_bytes),
            bytes(pool.reserve_bytes),
            bytes(pool.available_bytes),
            bytes(pool.wiping_bytes.filter(|bytes| *bytes > 0)),
            health(pool.healthy),
            text(&pool.uuid),
        ];
        (pool.name.clone(), row, &pool.problems)
    });
    with_problems(header, rows)
}

pub fn plan(disks: &[PlannedDisk]) -> String {
    let header = ["DISK", "SIZE", "MODEL", "ACTION", "POOL", "REASON"];
    let rows = disks.iter().map(|disk| {
        [
            disk.path.clone(),
            size::rough(disk.size_bytes),
            disk.model.clone(),
            disk.action.to_owned(),
            text(&disk.pool),
            text(&disk.reason),
        ]
    });
    render([header.map(str::to_owned)].into_iter().chain(rows))
}
