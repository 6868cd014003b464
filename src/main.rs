//! The `holdfast` binary is the agent, the controller and the command line. It only wires up the
//! crates, which make the decisions. `docs/architecture.md` shows their layers.
//!
//! | Module | Job |
//! | --- | --- |
//! | `values`, `arguments`, `config` | They parse the flags and the config file. |
//! | `agent`, `controller`, `serving` | They start and run the two servers. |
//! | `commands`, `doctor` | They implement the commands for one node. |
//! | `kubectl`, `nomad` | They implement the commands for a cluster. |
//! | `host_volume` | It is the entry point of Nomad's host volume plugin. |
//! | `output`, `logging`, `error` | They print results, logs and errors. |

mod agent;
mod arguments;
mod commands;
mod config;
mod controller;
mod doctor;
mod error;
mod host_volume;
mod kubectl;
mod logging;
mod nomad;
mod output;
mod serving;
mod values;

use std::io::ErrorKind;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::{CommandFactory, Parser};
use holdfast_backup::Direct;
use holdfast_engine::Engine;

use crate::arguments::{Arguments, Command, Options};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::output::Output;

fn main() -> ExitCode {
    if let Some(status) = host_volume::run_as_plugin() {
        return status;
    }
    let outcome =
        if kubectl::is_invoked() { kubectl::run(Parser::parse()) } else { run(Parser::parse()) };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all that it wants.
        Err(Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            output::remark(&error.to_string());
            ExitCode::FAILURE
        }
    }
}

/// Loads the settings, requires root and starts logging, for anything that uses this node's pools.
fn start(options: &Options, is_server: bool) -> Result<Config> {
    let config = Config::load(options)?;
    if !holdfast_host::is_root() {
        return Err(Error::NeedsRoot);
    }
    logging::start(&config, is_server);
    config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(config)
}

/// Returns a command's engine, which works on repositories in this process.
fn with_repositories(config: &Config, lock_timeout: Duration) -> (Engine, Arc<Direct>) {
    let repositories = Arc::new(Direct::new(config.backup_settings()));
    (config.engine(lock_timeout).with_repositories(repositories.clone()), repositories)
}

fn run(arguments: Arguments) -> Result<()> {
    let Arguments { options, command } = arguments;
    let start = |is_server| start(&options, is_server);
    let for_command = || Ok(with_repositories(&start(false)?, commands::LOCK_TIMEOUT).0);
    let output = Output(options.output);
    match command {
        Command::Node(node) if node.is_backup_worker => {
            agent::work(&start(true)?.with_node_flags(node))
        }
        Command::Node(node) => agent::run(start(true)?.with_node_flags(node)),
        Command::Controller(flags) => {
            logging::start(&Config::load(&options)?, true);
            controller::run(flags)
        }
        Command::Volume(command) => commands::volume::run(&for_command()?, command, output),
        Command::Snapshot(command) => commands::snapshot::run(&for_command()?, command, output),
        Command::Backup(flags) => {
            let (engine, repositories) = with_repositories(&start(false)?, commands::LOCK_TIMEOUT);
            commands::backup::run(&engine, &repositories, flags, output)
        }
        Command::Pool(command) => commands::pool::run(&for_command()?, command, output),
        Command::Doctor(flags) => doctor::run(start(false)?, flags, output),
        Command::Nomad(flags) => nomad::run(flags, for_command, output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "holdfast", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
        Command::ManPages { directory } => [Arguments::command(), kubectl::Arguments::command()]
            .into_iter()
            .try_for_each(|program| clap_mangen::generate_to(program, &directory))
            .map_err(|source| Error::ManPages { directory, source }),
    }
}
