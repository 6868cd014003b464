//! `holdfast nomad`.

use holdfast_engine::parameters::Parameters;
use holdfast_nomad::Overview;
use serde_json::json;

use crate::Result;
use crate::arguments::{NomadCommand, NomadFlags};
use crate::output::{Output, Wording, quoted};

const WORDING: Wording = Wording { claim: "VOLUME", unclaimed: "not registered" };

pub fn run(NomadFlags { namespace, command }: NomadFlags, output: Output) -> Result<()> {
    crate::serving::block_on(async {
        let cluster = Overview::connect(namespace).await?;
        match command {
            NomadCommand::Pools => output.cluster_pools(&cluster.pools().await),
            NomadCommand::Volumes => output.cluster_volumes(&cluster.volumes().await?, WORDING),
            NomadCommand::Doctor => output.findings(&cluster.findings().await?),
            NomadCommand::Modify { volume, changes } => {
                let changes = Parameters::parse_changes(changes)?.to_text();
                let key = cluster.modify(volume.trim(), &changes).await?;
                output.either(&json!({"volume": key, "changed": changes}), |_| {
                    format!("Modified {}.", quoted(&key))
                })
            }
        }
    })
}
