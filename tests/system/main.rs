//! The real binary on real loop devices and mounts. These tests need root; `cargo xtask test`
//! installs what else they need.
#![allow(clippy::restriction, clippy::cast_possible_wrap, clippy::cast_sign_loss)]

mod agent;
mod backends;
mod backups;
mod command_line;
mod conformance;
mod controller;
mod damage;
mod doctor;
mod encryption;
mod faults;
mod fences;
mod freezes;
mod groups;
mod host_volume;
mod live_copies;
mod lvm_disks;
mod lvm_faults;
mod lvm_host;
mod mistakes;
mod mount_lookups;
mod mounts;
mod move_faults;
mod moves;
mod moves_ahead;
mod packages;
mod pools;
mod promises;
mod public_names;
mod settings;
mod sick_pools;
mod snapshots;
mod soak;
mod standbys;
mod support;
mod tracking;
mod upgrade;
mod virtual_machine;
