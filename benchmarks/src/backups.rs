//! Backups and restores of a raw volume, beside stock restic on the volume's own file.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::FILE_POOL;
use crate::timing::{self, median};

const MAX_MEBIBYTES: f64 = 256.0;
/// Each step has a name, and the ratio to restic's time that it should keep to.
const STEPS: [(&str, f64); 4] = [
    ("first backup", 1.0),
    ("1% in 1 MiB writes", 0.1),
    ("restore", 1.0),
    ("1% in 4 KiB writes", 0.1),
];

struct Bench<'a> {
    programs: [&'a Path; 2],
    scratch: &'a Path,
}

#[derive(Clone, Copy)]
struct Cost {
    milliseconds: f64,
    mebibytes: f64,
}

impl Bench<'_> {
    /// In the script, `holdfast` and `restic` each have a repository of their own.
    fn sh(&self, script: &str) -> Result<()> {
        let prelude = format!(
            r#"export RESTIC_PASSWORD=password RESTIC_CACHE_DIR=cache; programs=("$@")
            measure() {{ command time -f '%e %M' -o cost "$@" >/dev/null; }}
            holdfast() {{ RESTIC_REPOSITORY=ours measure "${{programs[0]}}" {FILE_POOL} "$@"; }}
            restic() {{ RESTIC_REPOSITORY=theirs measure "${{programs[1]}}" -q "$@"; }}
            write() {{ fio --name=w --filename=v --direct=1 --refill_buffers --buffer_compress_percentage=50 \
                --buffer_compress_chunk=4k --randrepeat=0 --end_fsync=1 --output=/dev/null "$@"; }}"#
        );
        let mut command = Command::new("bash");
        command.args(["-ec", &format!("{prelude}\n{script}"), "bash"]).args(self.programs);
        ensure!(command.current_dir(self.scratch).status()?.success(), "`{script}` failed");
        Ok(())
    }

    /// Returns the cost of the script's last `holdfast` or `restic`, which starts with a cold cache.
    fn cost(&self, script: &str) -> Result<Cost> {
        let evict = "sync -f .; find pool ours theirs -type f -size +1M -exec dd if={} iflag=nocache count=0 status=none ';'";
        self.sh(&format!("{evict}\n{script}"))?;
        let report = std::fs::read_to_string(self.scratch.join("cost"))?;
        let (seconds, kibibytes) = report.trim().split_once(' ').context("time gave no report")?;
        Ok(Cost {
            milliseconds: seconds.parse::<f64>()? * 1000.0,
            mebibytes: kibibytes.parse::<f64>()? / 1024.0,
        })
    }

    /// Returns the costs of restic and of Holdfast, for each of the first `steps`.
    fn round(&self, gibibytes: u64, steps: usize) -> Result<Vec<[Cost; 2]>> {
        self.sh(&format!(
            "holdfast volume create v --size {gibibytes}Gi --block --mount v
             holdfast backup create v empty; restic init; write --rw=write --bs=1m"
        ))?;
        let back_up = |name: &str, change: &str| -> Result<_> {
            self.sh(change)?;
            let theirs = self.cost("restic backup --force pool/thick")?;
            Ok([theirs, self.cost(&format!("holdfast backup create v {name}"))?])
        };
        let change = |block| {
            format!("write --rw=randwrite --bs={block} --io_size=$(({gibibytes} * 1024 / 100))m")
        };
        let mut costs = vec![back_up("first", "true")?, back_up("second", &change("1m"))?];
        let theirs = self.cost("restic restore latest --target restored")?;
        self.sh("rm -r restored")?;
        costs.push([
            theirs,
            self.cost("holdfast volume create copy --from-backup second --mount copy")?,
        ]);
        self.sh("cmp v copy; holdfast volume unmount copy; holdfast volume delete copy")?;
        if steps > costs.len() {
            costs.push(back_up("third", &change("4k"))?);
        }
        self.sh("holdfast volume unmount v; holdfast volume delete v; rm -r ours theirs cache")?;
        Ok(costs)
    }
}

pub fn run(holdfast: &Path, restic: &Path, scratch: &Path) -> Result<()> {
    let bench = Bench { programs: [holdfast, restic], scratch };
    // The tracked changes must outlast each command.
    bench.sh("mount -t bpf bpf /sys/fs/bpf")?;
    for (gibibytes, rounds, steps) in [(1, 3, STEPS.len()), (10, 1, 3)] {
        let rounds =
            (0..rounds).map(|_| bench.round(gibibytes, steps)).collect::<Result<Vec<_>>>()?;
        let of_step = |at: usize| rounds.iter().filter_map(move |round| round.get(at));
        timing::heading(&format!("Backups of {gibibytes} GiB of data"), "restic", "holdfast");
        for (at, (name, target)) in STEPS.into_iter().enumerate().take(steps) {
            let (theirs, ours) =
                of_step(at).map(|[theirs, ours]| (theirs.milliseconds, ours.milliseconds)).unzip();
            timing::row(name, median(theirs), median(ours), target);
        }
        timing::limit_heading("Holdfast's peak memory");
        for (at, (name, _)) in STEPS.into_iter().enumerate().take(steps) {
            let peak = of_step(at).map(|[_, ours]| ours.mebibytes).fold(0.0, f64::max);
            timing::limit_row(name, peak, MAX_MEBIBYTES, "MiB");
        }
    }
    Ok(())
}
