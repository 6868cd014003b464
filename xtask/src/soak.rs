//! The fault campaign: the seeded tests, at their full size.

use anyhow::{Context, Result};

use crate::cluster::{with_cluster, with_nodes};

const PARTS: [&str; 10] = [
    "parsers",
    "node",
    "power-cuts",
    "copies",
    "groups",
    "moves",
    "standbys",
    "backups",
    "encryption",
    "cluster",
];

pub fn run_parts(seed: &str, parts: &[&str]) -> Result<()> {
    seed.parse::<u64>().with_context(|| format!("the seed {seed:?} is no whole number"))?;
    crate::require_known(parts, &PARTS, "the soak has no part")?;
    let environment = [("HOLDFAST_SOAK", seed)];
    let on_the_release_build = |filter| {
        let binary = crate::build_release()?.to_string_lossy().into_owned();
        crate::test(
            &["--show-output", "--include-ignored", filter],
            &[environment[0], ("HOLDFAST_TEST_BINARY", &binary)],
        )
    };
    // The release build has no fault injection.
    let with_faults = |filter| crate::test(&["--show-output", filter], &environment);
    let on_three_nodes = |filter| {
        crate::lab_test(
            "cluster",
            &["--nocapture", "--ignored", filter],
            &environment,
            |binary, job| with_nodes("3", binary, job),
        )
    };
    for part in PARTS.iter().filter(|part| parts.is_empty() || parts.contains(part)) {
        match *part {
            "parsers" => {
                crate::test(&["::fuzzed_"], &environment).and_then(|()| crate::fuzz::run_all(seed))
            }
            "node" => on_the_release_build("soak::life_cycles"),
            "power-cuts" => on_the_release_build("soak::power_cuts"),
            "copies" => on_the_release_build("soak::live_copies")
                .and_then(|()| with_faults("live_copies::promise_4")),
            "groups" => on_the_release_build("groups::postgres")
                .and_then(|()| with_faults("groups::faults")),
            "moves" => on_three_nodes("moves::postgres"),
            "standbys" => with_faults("standbys::faults")
                .and_then(|()| with_faults("simulation"))
                .and_then(|()| on_three_nodes("standbys::postgres")),
            "backups" => on_the_release_build("backups::faults")
                .and_then(|()| on_three_nodes("backups::postgres::before"))
                .and_then(|()| on_three_nodes("backups::postgres::after")),
            "encryption" => {
                let long = ["--show-output", "--ignored", "encryption::"];
                crate::test(&long, &environment)
                    .and_then(|()| crate::lab_test("cluster", &long, &environment, with_cluster))
            }
            _ => crate::lab_test("cluster", &["--nocapture", "soak::"], &environment, with_cluster),
        }?;
    }
    Ok(())
}
