//! This module writes structured logs to standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::Config;
use crate::values::LogFormat;

pub fn start(config: &Config, is_server: bool) {
    let (level, format) =
        if is_server { (Level::INFO, LogFormat::Json) } else { (Level::WARN, LogFormat::Text) };
    // Libraries log only errors, because their verbose levels show requests, which may hold
    // secrets.
    let filter = Targets::new()
        .with_target("holdfast", config.log_level.unwrap_or(level))
        .with_default(Level::ERROR);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    // A closed log pipe must not fail a call.
    let lines = lines.log_internal_errors(false);
    let lines = match config.log_format.unwrap_or(format) {
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
        LogFormat::Text => lines.boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
}
