//! Holdfast on a real cluster of two nodes, installed by its chart. `cargo xtask cluster-test`
//! brings the cluster up and runs these.
#![allow(clippy::restriction)]

mod admission;
mod adoption;
mod autoscalers;
mod changes;
mod chart;
mod database;
mod day_two;
mod doctor;
mod durability;
mod encryption;
mod failover;
mod groups;
mod kubelet;
mod lab;
mod leaks;
mod link;
mod mishaps;
mod monitoring;
mod moves;
#[path = "../system/support/names.rs"]
mod names;
mod objects;
mod other_driver;
mod packages;
mod placement;
mod reclaim;
mod recovery;
mod restores;
mod runbooks;
mod s3;
mod snapshots;
mod soak;
mod standbys;
mod upgrade;
mod virtual_node;
mod waiting;
mod workloads;
