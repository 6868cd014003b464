//! This module implements `holdfast nomad`.

use holdfast_engine::Engine;
use holdfast_model::parameters::Parameters;
use holdfast_nomad::{Overview, PromotedVolume, host_volume};
use serde_json::json;

use crate::Result;
use crate::arguments::{NomadCommand, NomadFlags};
use crate::output::{self, MoveBar, Output, Promotion, Wording, quoted};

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
            NomadCommand::Backups => output.backups(&connect().await?.backups().await?),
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
            NomadCommand::Promote { volume, yes } => {
                promote(&connect().await?, volume.trim(), yes, output).await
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

async fn promote(
    cluster: &Overview,
    volume: &str,
    is_confirmed: bool,
    output: Output,
) -> Result<()> {
    let found = cluster.promotable(volume).await?;
    let names: Vec<_> = found.volumes.iter().map(|volume| volume.name.clone()).collect();
    let promotion = Promotion {
        volumes: &names,
        node: &found.node,
        instant: found.instant,
        latest: found.latest,
        left_behind: &found.left_behind,
    };
    let create_again = |PromotedVolume { id, name, .. }: &PromotedVolume| {
        format!(
            "Nomad cannot give {} another client, so it is deregistered. Run `nomad volume create` \
             with its file, and with the parameter existingVolume = \"{id}\".",
            quoted(name)
        )
    };
    let mut steps = promotion.mismatches();
    steps.extend(found.volumes.iter().filter(|one| one.is_durability).map(create_again));
    if !is_confirmed {
        output::confirm(&[&[promotion.warning()], &steps[..]].concat().join("\n"), volume)?;
    }
    // The ids are needed to go on after a failure, since Nomad may no longer know the names.
    let remind = |_: &_| steps.iter().for_each(|step| output::remark(step));
    cluster.promote(&found).await.inspect_err(remind)?;
    output.promoted(&promotion, &steps)
}
