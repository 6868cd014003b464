//! `holdfast nomad`, and the binary as Nomad's host volume plugin.

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use holdfast_engine::parameters::Parameters;
use holdfast_nomad::Overview;
use holdfast_nomad::host_volume::HostVolume;
use serde_json::{Value, json};

use crate::arguments::{NomadCommand, NomadFlags, Options};
use crate::config::Config;
use crate::output::{Output, Wording, quoted};
use crate::{Error, Result, logging};

/// Well within the minute that Nomad gives a plugin.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(20);
const WORDING: Wording = Wording { claim: "VOLUME", unclaimed: "not registered" };

pub fn run(NomadFlags { namespace, command }: NomadFlags, output: Output) -> Result<()> {
    crate::serving::block_on(async {
        let cluster = Overview::connect(namespace).await?;
        match command {
            NomadCommand::Pools => output.cluster_pools(&cluster.pools().await),
            NomadCommand::Volumes => output.cluster_volumes(&cluster.volumes().await?, WORDING),
            NomadCommand::Doctor => output.findings(&cluster.findings().await?),
            NomadCommand::Modify { volume, changes } => {
                let changes = Parameters::parse_changes(changes)?.to_text();
                let key = cluster.modify(volume.trim(), &changes).await?;
                output.either(&json!({"volume": key, "changed": changes}), |_| {
                    format!("Modified {}.", quoted(&key))
                })
            }
        }
    })
}

/// The plugin takes no flags, but the same environment and config file as every command.
#[derive(Parser)]
struct NoFlags {
    #[command(flatten)]
    options: Options,
}

/// `None` unless Nomad has started this process as a plugin.
pub fn run_as_plugin() -> Option<ExitCode> {
    let operation = std::env::var("DHV_OPERATION").ok()?;
    std::env::args_os().nth(1).filter(|first| *first == *operation)?;
    let (answer, status) = match operate(&operation) {
        Ok(answer) => (answer, ExitCode::SUCCESS),
        Err(error) => (json!({"error": error.to_string()}), ExitCode::FAILURE),
    };
    Some(writeln!(std::io::stdout(), "{answer}").map_or(ExitCode::FAILURE, |()| status))
}

fn operate(operation: &str) -> Result<Value> {
    let operation = holdfast_engine::text::word(
        operation,
        "an operation",
        &["fingerprint", "create", "delete"],
    )?;
    if operation == "fingerprint" {
        return Ok(json!({"version": env!("CARGO_PKG_VERSION")}));
    }
    let config = Config::load(&NoFlags::parse_from(["holdfast"]).options)?;
    if !holdfast_host::is_root() {
        return Err(Error::NeedsRoot);
    }
    logging::start(&config, false);
    let engine = config.engine(PATIENCE);
    let volume = HostVolume::from_environment(&engine)?;
    if operation == "delete" {
        return Ok(volume.delete().map(|()| json!({}))?);
    }
    Ok(json!({"bytes": volume.create()?, "path": volume.path.to_string_lossy()}))
}
