//! Holdfast on a real Nomad cluster of two clients, with ACLs on. `cargo xtask nomad-test` brings
//! the cluster up and runs these.
#![allow(clippy::restriction)]

mod backups;
mod conflicts;
mod csi;
mod failover;
mod host_volumes;
mod lab;
mod mishaps;
#[path = "../cluster/s3.rs"]
mod s3;
mod standbys;
mod upgrade;
#[path = "../cluster/waiting.rs"]
mod waiting;
