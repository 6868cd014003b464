//! The tests of one node that `cargo xtask soak` runs at length.

mod life_cycles;
mod live_copies;
mod model;
mod power_cuts;
mod write_log;
