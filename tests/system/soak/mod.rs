//! The tests of one node that `cargo xtask soak` runs at length.

mod life_cycles;
mod live_copies;
mod logged_disk;
mod model;
mod power_cuts;
mod power_cuts_in_commits;
mod write_log;
