//! The fault campaign: the seeded tests, at their full size.

use anyhow::{Context, Result, bail};

use crate::cluster::with_cluster;

const PARTS: [&str; 4] = ["parsers", "node", "power-cuts", "cluster"];

pub fn run_parts(seed: &str, parts: &[&str]) -> Result<()> {
    seed.parse::<u64>().with_context(|| format!("the seed {seed:?} is no whole number"))?;
    if let Some(other) = parts.iter().find(|part| !PARTS.contains(part)) {
        bail!("the soak has no part {other:?}; name some of {}", PARTS.join(", "));
    }
    let environment = [("HOLDFAST_SOAK", seed)];
    for part in PARTS.iter().filter(|part| parts.is_empty() || parts.contains(part)) {
        match *part {
            "parsers" => crate::test(&["::fuzzed_"], &environment),
            "node" => crate::test(&["--show-output", "soak::life_cycles"], &environment),
            "power-cuts" => crate::test(&["--show-output", "soak::power_cuts"], &environment),
            _ => crate::lab_test("cluster", &["--nocapture", "soak::"], &environment, with_cluster),
        }?;
    }
    Ok(())
}
