//! This module implements `kubectl holdfast`, which is this binary under the name
//! `kubectl-holdfast`.

mod departure;
mod moves;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use holdfast_kubernetes::overview::Overview;
use holdfast_model::text::duration;
use serde_json::json;

use crate::arguments::Format;
use crate::output::{Output, Wording, quoted};
use crate::{Result, serving};

const WORDING: Wording = Wording { claim: "CLAIM", unclaimed: "no PV" };

/// Shows and moves Holdfast's volumes in a Kubernetes cluster
#[derive(Parser)]
#[command(name = "kubectl-holdfast", bin_name = "kubectl holdfast", version)]
pub struct Arguments {
    /// The claim's namespace; for `volumes`, `snapshots`, `backups` and `adopt`, only its claims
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
    Pools(OnNode),
    /// Show what takes each pool's space: volumes, snapshots, quarantine, the reserve and the rest
    Space(OnNode),
    /// List the volumes, with their claims, nodes, use and health, and what is in quarantine
    Volumes(OnNode),
    /// List the snapshots, with their sources and nodes
    Snapshots(OnNode),
    /// List the backups in the agents' repositories, with the claims that they were made of
    Backups(InRepository),
    /// Make a claim for each volume in a backup; it is filled once a Pod needs it
    Restore {
        /// The backup's name, or the id of one of its volumes
        backup: String,
        /// The name of the claim [default: the one that it had]
        #[arg(long, value_name = "NAME")]
        claim: Option<String>,
        /// The claim's StorageClass [default: one with the volume's parameters, which is made if need be]
        #[arg(long, value_name = "NAME")]
        class: Option<String>,
        #[command(flatten)]
        within: InRepository,
    },
    /// Show a claim and its volume, or why it has none yet
    Describe {
        /// The name of a PersistentVolumeClaim
        claim: String,
    },
    /// Run `holdfast doctor` on every node that has an agent
    Doctor(OnNode),
    /// Move a claim's volume, and the others of its Pods, to another node or pool while they run
    Move(moves::MoveFlags),
    /// Cordon a node, and move all of its volumes, standbys and snapshots to other nodes
    Evacuate {
        node: String,
        /// Evict Pods that no controller would recreate, too
        #[arg(long)]
        evict_bare_pods: bool,
    },
    /// Wait until a drained node has no volume in use or yet to leave, and name what stays
    Wait {
        node: String,
        /// Also fail if the node has the only copy of any volume or snapshot
        #[arg(long)]
        to_wipe: bool,
        /// Give up after this long [default: never]
        #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
        timeout: Option<Duration>,
    },
    /// Go on from the standby of a claim whose node is lost; later writes are lost
    Promote {
        /// The name of a PersistentVolumeClaim
        claim: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Give up the data of a claim whose node is gone
    Abandon {
        /// The name of a PersistentVolumeClaim
        claim: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Destroy a volume or a copy that is in quarantine, to free its space now
    Purge {
        /// Its id, as `volumes` shows it
        id: String,
    },
    /// Make claims and PVs for the volumes that have lost theirs, and correct PVs that are out of date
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

#[derive(Args)]
struct InRepository {
    /// Look only in this repository
    #[arg(long, value_name = "NAME", value_parser = holdfast_model::text::repository_name)]
    repository: Option<String>,
}

#[derive(Args)]
struct OnNode {
    /// Only this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
}

impl OnNode {
    fn name(&self) -> Option<&str> {
        self.node.as_deref().map(|name| bare(name, "node/"))
    }
}

pub fn is_invoked() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name().is_some_and(|name| name == "kubectl-holdfast")
}

/// Strips the kind from a name, so that the output of `kubectl get -o name` is accepted too.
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
            Command::Pools(on) => output.cluster_pools(&cluster.pools(on.name()).await?),
            Command::Space(on) => output.space(&cluster.space(on.name()).await?),
            Command::Volumes(on) => {
                output.cluster_volumes(&cluster.volumes(namespace, on.name()).await?, WORDING)
            }
            Command::Snapshots(on) => {
                output.cluster_snapshots(&cluster.snapshots(namespace, on.name()).await?)
            }
            Command::Backups(within) => {
                output.backups(&cluster.backups(namespace, within.repository.as_deref()).await?)
            }
            Command::Restore { backup, claim, class, within } => {
                let rows = cluster.backups(namespace, within.repository.as_deref()).await?;
                let claim = claim.as_deref().map(|name| bare(name, "pvc/"));
                let claims = cluster.restore(rows, backup.trim(), claim, class.as_deref()).await?;
                output.render(&json!({"claims": claims}), |_| {
                    format!(
                        "These claims are filled from the backup once a Pod needs them: {}.",
                        claims.join(", ")
                    )
                })
            }
            Command::Purge { id } => {
                let (id, node) = (id.trim(), cluster.purge(id.trim()).await?);
                output.render(&json!({"id": id, "node": node}), |_| {
                    format!("Destroyed {id} on {}.", quoted(&node))
                })
            }
            Command::Describe { claim } => {
                output.claim(&cluster.describe(namespace, bare(&claim, "pvc/")).await?)
            }
            Command::Doctor(on) => output.findings(&cluster.findings(on.name()).await?),
            Command::Move(flags) => moves::move_claim(&cluster, namespace, flags, output).await,
            Command::Evacuate { node, evict_bare_pods } => {
                moves::evacuate(&cluster, bare(&node, "node/"), evict_bare_pods, output).await
            }
            Command::Wait { node, timeout, to_wipe } => {
                departure::wait(&cluster, bare(&node, "node/"), timeout, to_wipe, output).await
            }
            Command::Promote { claim, yes } => {
                departure::promote(&cluster, (namespace, bare(&claim, "pvc/")), yes, output).await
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
                let adoption = cluster.undelete(volume, namespace, claim_name(claim)).await?;
                output.adoptions(&[adoption], false)
            }
        }
    })
}
