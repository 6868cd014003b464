//! This module injects faults into host calls, for tests.
//!
//! `HOLDFAST_FAULTS` names a file that a test writes while the process runs. It holds
//! `fail N`, `kill N` or `pause N`. While it exists, every step adds its name to the
//! file of the same name ending in `.log`, and the step that adds line `N` suffers the
//! fault instead of running. A pause lasts until the file is removed.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Signal, getpid, kill_process};

static LOG: Mutex<()> = Mutex::new(());

pub(crate) fn inject(action: &str) -> io::Result<()> {
    let Some(plan_path) = std::env::var_os("HOLDFAST_FAULTS").map(PathBuf::from) else {
        return Ok(());
    };
    let Ok(plan) = fs::read_to_string(&plan_path) else { return Ok(()) };
    let Some((fault, at)) = plan.trim().split_once(' ') else { return Ok(()) };

    let guard = LOG.lock();
    let log = plan_path.with_extension("log");
    let line = format!("{action}\n");
    OpenOptions::new().create(true).append(true).open(&log)?.write_all(line.as_bytes())?;
    if at.parse() != Ok(fs::read_to_string(&log)?.lines().count()) {
        return Ok(());
    }
    match fault {
        "fail" => Err(rustix::io::Errno::IO.into()),
        "kill" => Ok(kill_process(getpid(), Signal::KILL)?),
        _ => {
            drop(guard);
            while plan_path.exists() {
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        }
    }
}
