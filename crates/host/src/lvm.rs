//! This module is the only place that runs LVM.

use std::ffi::OsStr;
use std::time::Duration;

use crate::program::Program;
use crate::{BlockDevice, HostError, Lock, Result};

/// These settings are for commands that change something. Such a command suspends devices for an
/// instant, and must not be killed then. Activating a thin pool runs `thin_check`, which can take
/// many minutes.
pub(crate) const LVM: Program = Program {
    name: "lvm",
    package: "lvm2",
    timeout: Duration::from_hours(24),
    outlives_container: true,
    good_statuses: &[0],
    environment: &[
        // The host's settings are not read, and nothing is written beside them.
        ("LVM_SYSTEM_DIR", ""),
        ("LVM_SUPPRESS_FD_WARNINGS", "1"),
        // Waiting for udev hangs in a container, whether or not the host runs it.
        ("DM_DISABLE_UDEV", "1"),
    ],
};

const REPORTING: Program =
    Program { timeout: Duration::from_secs(120), outlives_container: false, ..LVM };

/// `thin_check_options` is set because Debian builds LVM without the option that clears a thin
/// pool's `needs_check` flag after a good check.
const SETTINGS: &str = "\
    devices { obtain_device_list_from_udev=0 external_device_info_source=\"none\" hints=\"none\" } \
    activation { udev_sync=0 udev_rules=0 monitoring=0 activation_mode=\"complete\" } \
    global { use_lvmpolld=0 notify_dbus=0 \
        thin_check_options=[\"-q\",\"--clear-needs-check-flag\"] } \
    backup { backup=0 archive=0 }";

/// Runs one command, which sees no device but `disks`, and returns its standard output. Any prompt
/// is answered with no.
pub fn run(command: &str, args: &[&str], disks: &[BlockDevice], lock: &Lock) -> Result<String> {
    let paths = paths_of(disks).join(",");
    let words = [command, "--config", SETTINGS, "--devices", &paths];
    let words: Vec<&OsStr> = words.iter().chain(args).map(AsRef::as_ref).collect();
    let program = if command == "fullreport" { REPORTING } else { LVM };
    let mut outcome = program.output(&words, Some(lock));
    if let Err(HostError::ProgramFailed { output, .. }) = &mut outcome {
        *output = output.replace("WARNING: Metadata changes will NOT be backed up ", "");
    }
    Ok(outcome?.1)
}

/// Returns the paths of these disks, as arguments for a command.
pub fn paths_of(disks: &[BlockDevice]) -> Vec<String> {
    disks.iter().map(|disk| disk.path().to_string_lossy().into_owned()).collect()
}
