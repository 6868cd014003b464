//! `kubectl holdfast`: this binary under the name `kubectl-holdfast`.

mod departure;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Parser, Subcommand};
use holdfast_engine::text::duration;
use holdfast_kubernetes::overview::Overview;

use crate::arguments::Format;
use crate::output::{Output, Wording};
use crate::{Result, serving};

const WORDING: Wording = Wording { claim: "CLAIM", unclaimed: "no PV" };

/// Shows Holdfast's pools and volumes in a Kubernetes cluster
#[derive(Parser)]
#[command(name = "kubectl-holdfast", bin_name = "kubectl holdfast", version)]
pub struct Arguments {
    /// The claim's namespace; for `volumes` and `adopt`, only its claims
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
    /// Run `holdfast doctor` on every node that has an agent
    Doctor,
    /// Wait until a drained node's availability volumes have left, and name what stays
    Wait {
        node: String,
        /// Give up after this long [default: never]
        #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
        timeout: Option<Duration>,
    },
    /// Give up the data of a claim whose node is gone
    Abandon {
        /// The name of a PersistentVolumeClaim
        claim: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Make claims and PVs for the volumes that have lost theirs
    Adopt {
        /// Only the volume with this id
        id: Option<String>,
        /// The name of its claim [default: the one that it had]
        #[arg(long, value_name = "NAME", requires = "id")]
        claim: Option<String>,
        /// Only show what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// Bring a volume or a copy back from quarantine, as a claim
    Undelete {
        /// Its id, or the name of the claim that it had
        volume: String,
        /// The name of its claim [default: the one that it had]
        #[arg(long, value_name = "NAME")]
        claim: Option<String>,
    },
}

pub fn is_invoked() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name().is_some_and(|name| name == "kubectl-holdfast")
}

/// Takes a name as `kubectl get -o name` prints it, too.
fn bare<'a>(name: &'a str, kind: &str) -> &'a str {
    name.trim().trim_start_matches(kind).trim_start_matches("persistentvolumeclaim/")
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { namespace, kubeconfig, context, output, command, .. } = arguments;
    let (namespace, output) = (namespace.as_deref(), Output(output));
    serving::block_on(async {
        let cluster = Overview::connect(kubeconfig, context).await?;
        let claim_name = |name: Option<String>| {
            name.map(|name| cluster.claim_name(namespace, bare(&name, "pvc/")))
        };
        match command {
            Command::Pools => output.cluster_pools(&cluster.pools().await?),
            Command::Volumes => output.cluster_volumes(&cluster.volumes(namespace).await?, WORDING),
            Command::Describe { claim } => {
                output.claim(&cluster.describe(namespace, bare(&claim, "pvc/")).await?)
            }
            Command::Doctor => output.findings(&cluster.findings().await?),
            Command::Wait { node, timeout } => {
                departure::wait(&cluster, bare(&node, "node/"), timeout, output).await
            }
            Command::Abandon { claim, yes } => {
                departure::abandon(&cluster, namespace, bare(&claim, "pvc/"), yes).await
            }
            Command::Adopt { id, claim, dry_run } => {
                let only = id.as_deref().map(|id| (id.trim(), claim_name(claim)));
                output.adoptions(&cluster.adopt(only, namespace, dry_run).await?, dry_run)
            }
            Command::Undelete { volume, claim } => {
                let volume = bare(&volume, "pvc/");
                output.adoptions(
                    &[cluster.undelete(volume, namespace, claim_name(claim)).await?],
                    false,
                )
            }
        }
    })
}
