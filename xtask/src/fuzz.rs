//! Runs each `fuzzed_` test under AFL++, which keeps the inputs that reach new code.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::setup;
use crate::shell::{cargo, fresh_directory, output, run};

const SECONDS_FOR_EACH: &str = "30";

/// Returns the programs that have the unit tests.
fn build() -> Result<Vec<PathBuf>> {
    let mut command = cargo("test");
    command.args(["--workspace", "--locked", "--lib", "--bin", "holdfast", "--no-run"]);
    command.args(["--features", "holdfast-test-support/guided"]);
    command.env("RUSTC_WORKSPACE_WRAPPER", fs::canonicalize("tests/lab/instrument")?);
    run(&mut command)?;
    let messages = output(command.arg("--message-format=json"))?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    Ok(messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from)).collect())
}

fn fuzz(program: &Path, test: &str, seed: &str) -> Result<()> {
    let work = fresh_directory(&format!("fuzzing/{test}"))?;
    let (samples, found) = (work.join("samples"), work.join("default"));
    fs::create_dir_all(&samples)?;
    let only = ["--exact", test, "--test-threads=1", "--nocapture"];
    output(Command::new(program).args(only).env("HOLDFAST_FUZZ_SAMPLES", &samples))?;
    let mut afl = Command::new("afl-fuzz");
    // These spare the machine any change to its settings.
    let switches = ["SKIP_CPUFREQ", "NO_AFFINITY", "I_DONT_CARE_ABOUT_MISSING_CRASHES", "NO_UI"];
    afl.envs(switches.map(|name| (format!("AFL_{name}"), "1")));
    afl.args(["-V", SECONDS_FOR_EACH, "-s", seed, "-t", "5000", "-G", "8192"]);
    output(afl.arg("-i").arg(samples).arg("-o").arg(&work).arg("--").arg(program).args(only))?;

    let report = fs::read_to_string(found.join("fuzzer_stats"))?;
    let count = |name: &str| -> Result<u64> {
        let value = report.lines().find_map(|line| line.strip_prefix(name)?.split(':').nth(1));
        Ok(value.with_context(|| format!("AFL++ has not reported {name}"))?.trim().parse()?)
    };
    let (inputs, kept, edges) =
        (count("execs_done")?, count("corpus_found")?, count("edges_found")?);
    println!("{test}: {inputs} inputs, {kept} of them with new coverage, {edges} edges");
    ensure!(kept > 0, "coverage has not guided {test}");
    ensure!(
        count("saved_crashes")? == 0 && count("saved_hangs")? == 0,
        "{test} fails on the inputs in {}/{{crashes,hangs}}; to see how, give one to {} {}",
        found.display(),
        program.display(),
        only.join(" ")
    );
    Ok(())
}

pub fn run_all(seed: &str) -> Result<()> {
    setup::packages(&["afl++"])?;
    let mut failures = 0_u32;
    for program in build()? {
        let listing = output(Command::new(&program).args(["--list", "::fuzzed_"]))?;
        for test in listing.lines().filter_map(|line| line.strip_suffix(": test")) {
            if let Err(error) = fuzz(&program, test, seed) {
                eprintln!("xtask: {error:#}");
                failures = failures.saturating_add(1);
            }
        }
    }
    ensure!(failures == 0, "{failures} fuzz tests have failed");
    Ok(())
}
