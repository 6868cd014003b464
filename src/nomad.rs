//! This module implements `holdfast nomad`.

use holdfast_engine::Engine;
use holdfast_model::parameters::Parameters;
use holdfast_nomad::{Overview, host_volume};
use serde_json::json;

use crate::Result;
use crate::arguments::{NomadCommand, NomadFlags};
use crate::output::{MoveBar, Output, Wording, quoted};

const WORDING: Wording = Wording { claim: "VOLUME", unclaimed: "not registered" };

/// Runs a command. `engine` is lazy, because only `mount-host-volumes` uses this node's pools.
pub fn run(
    NomadFlags { namespace, command }: NomadFlags,
    engine: impl FnOnce() -> Result<Engine>,
    output: Output,
) -> Result<()> {
    let connect = || Overview::connect(namespace);
    crate::serving::block_on(async {
        match command {
            NomadCommand::Pools => output.cluster_pools(&connect().await?.pools().await),
            NomadCommand::Volumes => {
                output.cluster_volumes(&connect().await?.volumes().await?, WORDING)
            }
            NomadCommand::Doctor => output.findings(&connect().await?.findings().await?),
            NomadCommand::Modify { volume, changes } => {
                let changes = Parameters::parse_changes(changes)?.to_text();
                let key = connect().await?.modify(volume.trim(), &changes).await?;
                output.render(&json!({"volume": key, "changed": changes}), |_| {
                    format!("Modified {}.", quoted(&key))
                })
            }
            NomadCommand::Move { volume, to, to_pool } => {
                let (cluster, mut bar) = (connect().await?, MoveBar::default());
                let mut progress = move |left, total, text: &str| bar.show(left, total, text);
                let key = cluster
                    .move_volume(volume.trim(), (&to, to_pool.as_deref()), &mut progress)
                    .await?;
                drop(progress);
                output.render(&json!({"volume": key, "node": to}), |_| {
                    format!("{} is on {}.", quoted(&key), quoted(&to))
                })
            }
            NomadCommand::MountHostVolumes { directory } => {
                let paths = host_volume::mount_all(&engine()?, &directory)?;
                output.render(&paths, |paths| {
                    format!("Host volumes that are mounted: {}.", paths.len())
                })
            }
        }
    })
}
