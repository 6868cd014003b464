//! This module runs the binary as Nomad's host volume plugin.

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use holdfast_nomad::host_volume::HostVolume;
use serde_json::{Value, json};

use crate::Result;
use crate::arguments::Options;

/// This is well within the 50 seconds that Nomad gives all host volumes together when a client
/// starts.
const LOCK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);

/// The plugin takes no flags, but the same environment and config file as every command.
#[derive(Parser)]
struct NoFlags {
    #[command(flatten)]
    options: Options,
}

/// Runs the plugin and returns its exit code, or returns `None` if Nomad did not start this process
/// as a plugin.
pub fn run_as_plugin() -> Option<ExitCode> {
    let operation = std::env::var("DHV_OPERATION").ok()?;
    std::env::args_os().nth(1).filter(|first| *first == *operation)?;
    let (answer, status) = match run_operation(&operation) {
        Ok(answer) => (answer, ExitCode::SUCCESS),
        Err(error) => (json!({"error": error.to_string()}), ExitCode::FAILURE),
    };
    Some(writeln!(std::io::stdout(), "{answer}").map_or(ExitCode::FAILURE, |()| status))
}

fn run_operation(operation: &str) -> Result<Value> {
    let operations = ["fingerprint", "create", "delete"];
    let operation = holdfast_model::text::word(operation, "an operation", &operations)?;
    if operation == "fingerprint" {
        return Ok(json!({"version": env!("CARGO_PKG_VERSION")}));
    }
    let config = crate::start(&NoFlags::parse_from(["holdfast"]).options, false)?;
    let (engine, _) = crate::with_repositories(&config, LOCK_TIMEOUT);
    let volume = HostVolume::from_environment(&engine)?;
    if operation == "delete" {
        return Ok(volume.delete().map(|()| json!({}))?);
    }
    Ok(json!({"bytes": volume.create()?, "path": volume.path.to_string_lossy()}))
}
