//! `kubectl holdfast`: this binary under the name `kubectl-holdfast`.

use std::path::{Path, PathBuf};

use clap::{Parser, Subcommand};
use holdfast_kubernetes::overview::Overview;

use crate::arguments::Format;
use crate::output::Output;
use crate::{Error, Result};

/// Shows Holdfast's pools and volumes in a Kubernetes cluster
#[derive(Parser)]
#[command(name = "kubectl-holdfast", bin_name = "kubectl holdfast", version)]
pub struct Arguments {
    /// The claim's namespace; for `volumes`, show only its claims
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// Show the volumes of every namespace, as without -n
    #[arg(short = 'A', long, global = true, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// The kubeconfig file [default: as for kubectl]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// Tables for people, or JSON for programs
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table",
        ignore_case = true
    )]
    output: Format,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List every node's pools and their room
    Pools,
    /// List the volumes, with their claims, nodes, use and health
    Volumes,
    /// Show a claim and its volume, or why it has none yet
    Describe {
        /// The name of a PersistentVolumeClaim
        claim: String,
    },
}

pub fn is_invoked() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name().is_some_and(|name| name == "kubectl-holdfast")
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { namespace, kubeconfig, context, output, command, .. } = arguments;
    let (namespace, output) = (namespace.as_deref(), Output(output));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(Error::Start)?.block_on(async {
        let cluster = Overview::connect(kubeconfig, context).await?;
        match command {
            Command::Pools => output.cluster_pools(&cluster.pools().await?),
            Command::Volumes => output.cluster_volumes(&cluster.volumes(namespace).await?),
            Command::Describe { claim } => {
                let name = claim.trim().trim_start_matches("pvc/");
                output.claim(&cluster.describe(namespace, name).await?)
            }
        }
    })
}
