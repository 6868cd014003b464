//! This module defines the commands and their flags.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};
use holdfast_kubernetes::MissingClaims;
use holdfast_model::text::{BadValue, duration, size};
use holdfast_pools::{Location, Reserve};

use crate::values::{self, LogFormat};

/// Turns the disks inside this node into persistent volumes
#[derive(Parser)]
#[command(name = "holdfast", version)]
pub struct Arguments {
    #[command(flatten)]
    pub options: Options,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Options {
    /// A TOML file of settings [default: /etc/holdfast/config.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE", env = "HOLDFAST_CONFIG")]
    pub config: Option<PathBuf>,
    /// A pool, as NAME=file:DIR or NAME=lvm:VG; may repeat [default: default=file:/var/lib/holdfast]
    #[arg(long, global = true, value_name = "NAME=LOCATION", value_parser = values::pool)]
    pub pool: Vec<(String, Location)>,
    /// Space to leave free under every pool, such as 20Gi or 5% [default: 10%, or 0 on LVM]
    #[arg(long, global = true, value_name = "SIZE", value_parser = values::reserve)]
    pub reserve: Option<Reserve>,
    /// The cgroup v2 directory above the workloads, on which I/O limits are set
    #[arg(long, global = true, value_name = "DIR", value_parser = absolute)]
    pub io_cgroup: Option<PathBuf>,
    /// Where this node remembers its pools [default: /var/lib/holdfast-node]
    #[arg(long, global = true, value_name = "DIR", env = "HOLDFAST_STATE_DIR", value_parser = absolute)]
    pub state_dir: Option<PathBuf>,
    /// Tables for people, or JSON for programs
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table",
        ignore_case = true
    )]
    pub output: Format,
    /// error, warn, info or debug [default: info for node and controller, or else warn]
    #[arg(long, global = true, value_name = "LEVEL", value_parser = values::log_level)]
    pub log_level: Option<tracing::Level>,
    /// json or text [default: json for node and controller, or else text]
    #[arg(long, global = true, value_name = "FORMAT", value_parser = values::log_format)]
    pub log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Orchestrator {
    #[default]
    Kubernetes,
    Nomad,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve this node's pools as a CSI plugin
    Node(NodeFlags),
    /// Serve a cluster's volumes, through its nodes' agents
    Controller(ControllerFlags),
    /// Make, show, change and remove volumes
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Take, list and delete snapshots
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Keep volumes in a restic repository; it reads RESTIC_REPOSITORY, RESTIC_PASSWORD and AWS_*
    Backup(BackupFlags),
    /// Show and look after this node's pools
    #[command(subcommand)]
    Pool(PoolCommand),
    /// Find what is wrong with this node's mounts, of any CSI driver, and with its pools
    Doctor(DoctorFlags),
    /// Show and change the volumes of a Nomad cluster; it reads NOMAD_ADDR and NOMAD_TOKEN
    Nomad(NomadFlags),
    /// Print a completion script for a shell
    #[command(alias = "completion")]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages of this program and of `kubectl holdfast`
    ManPages {
        /// An existing directory, such as /usr/local/share/man/man1
        #[arg(value_parser = absolute)]
        directory: PathBuf,
    },
}

#[derive(Args)]
pub struct NodeFlags {
    /// The CSI socket [default: unix:///run/holdfast/csi.sock]
    #[arg(long, value_name = "URL", env = "CSI_ENDPOINT", value_parser = values::endpoint)]
    pub endpoint: Option<PathBuf>,
    /// This node's name in the orchestrator [default: the host name]
    #[arg(long, value_name = "NAME", value_parser = values::node_id)]
    pub node_id: Option<String>,
    /// Serve /metrics and /healthz here, such as 127.0.0.1:9809 [default: off]
    #[arg(long, value_name = "IP:PORT", value_parser = values::address)]
    pub http_address: Option<SocketAddr>,
    /// Serve the controller here, such as 0.0.0.0:9810 [default: off]
    #[arg(long, value_name = "IP:PORT", value_parser = values::address)]
    pub peer_address: Option<SocketAddr>,
    /// Through which it finds the controller
    #[arg(long, value_name = "NAME", default_value = "kubernetes", ignore_case = true)]
    pub orchestrator: Orchestrator,
    /// Register with the kubelet whose root this is, and put the CSI socket there by default
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    pub kubelet_dir: Option<PathBuf>,
    /// A directory under which the orchestrator mounts volumes, for Probe to check; may repeat
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    pub mount_root: Vec<PathBuf>,
    #[arg(long = holdfast_backup::worker::FLAG, hide = true)]
    pub is_backup_worker: bool,
}

#[derive(Args)]
pub struct DoctorFlags {
    /// Kubelet's root [default: /var/lib/kubelet, if it exists]
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    pub kubelet_dir: Option<PathBuf>,
    /// To ask which volumes this node's Pods want [default: as for kubectl, or else kubelet's]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// This node's name in the orchestrator [default: the host name]
    #[arg(long, value_name = "NAME", value_parser = values::node_id)]
    pub node_id: Option<String>,
    /// Clean up Holdfast's orphaned volumes
    #[arg(long)]
    pub fix: bool,
    /// And those of this CSI driver; may repeat
    #[arg(long, value_name = "NAME", value_parser = values::driver)]
    pub driver: Vec<String>,
    /// How long a volume must stay unwanted before it is cleaned up [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = values::grace_period)]
    pub grace_period: Option<Duration>,
}

#[derive(Args)]
pub struct ControllerFlags {
    /// Which kind of cluster it runs in
    #[arg(long, value_name = "NAME", default_value = "kubernetes", ignore_case = true)]
    pub orchestrator: Orchestrator,
    /// Purge a Nomad client that is disconnected for an availability volume's lostAfter
    #[arg(long, value_name = "BOOL", default_value = "false", action = ArgAction::Set, value_parser = values::switch)]
    pub purge_disconnected: bool,
    /// Where agents ask for their certificates, and for volumes
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:9810", value_parser = values::address)]
    pub peer_address: SocketAddr,
    /// Serve /metrics, /healthz and the report of `kubectl holdfast` here [default: off]
    #[arg(long, value_name = "IP:PORT", value_parser = values::address)]
    pub http_address: Option<SocketAddr>,
    /// Serve CSI's controller calls for the whole cluster on this socket [default: off]
    #[arg(long, value_name = "URL", env = "CSI_ENDPOINT", value_parser = values::endpoint)]
    pub endpoint: Option<PathBuf>,
    /// Serve the admission webhook here, over HTTPS [default: off]
    #[arg(long, value_name = "IP:PORT", value_parser = values::address)]
    pub admission_address: Option<SocketAddr>,
    /// Deny a Pod whose claim does not exist yet: true, false, or auto for only a Pod that also has a claim of Holdfast's
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = missing_claims)]
    pub deny_missing_claims: MissingClaims,
    /// Keep Karpenter and cluster-autoscaler from removing a node that holds data
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set, value_parser = values::switch)]
    pub protect_nodes: bool,
    /// How long a drain may wait for a Pod's volumes to be copied to another node; with 0 it never waits
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    pub max_drain_delay: Duration,
    /// The room that cluster-autoscaler may expect on a new node [default: that of the largest pool, when empty]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub new_node_capacity: Option<u64>,
    /// Allow privileged Pods in its own namespace, unless that has a Pod Security level already
    #[arg(long, value_name = "BOOL", default_value = "false", action = ArgAction::Set, value_parser = values::switch)]
    pub label_namespace: bool,
    /// Deny a new claim that lacks the annotation holdfast.csi/accept-local-storage
    #[arg(long, value_name = "BOOL", default_value = "false", action = ArgAction::Set, value_parser = values::switch)]
    pub require_acceptance: bool,
    /// How long a certificate is valid; it is renewed after a third of that
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = lifetime)]
    pub certificate_lifetime: Duration,
    /// How old a volume that its claim never took must be, before it is quarantined; a move that nobody asks for is called off after as long
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration::parse)]
    pub orphan_grace_period: Duration,
}

#[derive(Args)]
pub struct NomadFlags {
    /// The namespace of Holdfast's own jobs
    #[arg(long, global = true, value_name = "NAME", default_value = "holdfast")]
    pub namespace: String,
    #[command(subcommand)]
    pub command: NomadCommand,
}

#[derive(Subcommand)]
pub enum NomadCommand {
    /// List every client's pools and their room
    Pools,
    /// List the volumes, with their clients, use and health
    Volumes,
    /// List the backups in the agents' repositories
    Backups,
    /// Change a CSI volume's parameters; those not named stay as they are
    Modify {
        /// Its id in Nomad, or NAMESPACE/ID
        volume: String,
        /// A parameter, such as writeIops=500
        #[arg(value_name = "KEY=VALUE", value_parser = pair, required = true)]
        changes: Vec<(String, String)>,
    },
    /// Copy an availability volume to another client while it is in use, and move it once it is not
    Move {
        /// Its id in Nomad, or NAMESPACE/ID
        volume: String,
        /// The client's name
        #[arg(long, value_name = "CLIENT", value_parser = values::node_id)]
        to: String,
        /// [default: the name of its pool now]
        #[arg(long, value_name = "POOL", value_parser = holdfast_model::text::pool_name)]
        to_pool: Option<String>,
    },
    /// Go on from the standby of a volume whose client is lost; later writes are lost
    Promote {
        /// Its id in Nomad, or NAMESPACE/ID
        volume: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Run `holdfast doctor` on every client that has an agent, and check the jobs
    Doctor,
    /// Mount this client's host volumes before Nomad starts, which would give them under a minute
    MountHostVolumes {
        /// The client's host_volumes_dir, which by default is host_volumes in its data_dir
        #[arg(value_parser = absolute)]
        directory: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Make a volume
    Create(CreateFlags),
    /// List the volumes, with those in quarantine
    List,
    /// Show one volume
    Show(Named),
    /// Mount a volume; it is formatted the first time
    Mount {
        #[command(flatten)]
        volume: Named,
        /// An empty or new directory; for a block volume, a new file
        #[arg(value_parser = absolute)]
        path: PathBuf,
        #[command(flatten)]
        how: MountFlags,
    },
    /// Unmount a volume
    #[command(alias = "umount")]
    Unmount {
        #[command(flatten)]
        volume: Named,
        /// [default: wherever this command line mounted it]
        #[arg(value_parser = absolute)]
        path: Option<PathBuf>,
    },
    /// Grow a volume and its filesystem
    Expand {
        #[command(flatten)]
        volume: Named,
        /// The new size, such as 20Gi
        #[arg(long, value_parser = positive_size)]
        size: u64,
    },
    /// Change a volume's parameters; those not named stay as they are
    Modify {
        #[command(flatten)]
        volume: Named,
        /// A parameter, such as writeIops=500
        #[arg(value_name = "KEY=VALUE", value_parser = pair)]
        changes: Vec<(String, String)>,
        #[command(flatten)]
        parameters: ParameterFlags,
    },
    /// Change an encrypted volume's passphrase; it may be mounted, and no data is copied
    ChangePassphrase {
        #[command(flatten)]
        volume: Named,
        /// The file with the passphrase that it has now
        #[arg(long, value_name = "FILE")]
        passphrase_file: PathBuf,
        /// The file with the passphrase that it is to have
        #[arg(long, value_name = "FILE")]
        new_passphrase_file: PathBuf,
    },
    /// Delete a volume that is not in use; it is kept for its undeleteWindow, if it has one
    Delete {
        #[command(flatten)]
        volume: Named,
        /// Keep it for the pool's quarantineFor
        #[arg(long)]
        quarantine: bool,
        /// Destroy it now, whatever its undeleteWindow, also if it is in quarantine
        #[arg(long, conflicts_with = "quarantine")]
        purge: bool,
        /// Destroy it now, but only if it is in quarantine
        #[arg(long, conflicts_with_all = ["quarantine", "purge"])]
        end_quarantine: bool,
    },
    /// Bring a volume back from quarantine
    Undelete {
        #[command(flatten)]
        volume: Named,
        /// Give it another name, and so another id
        #[arg(long = "as", value_name = "NAME")]
        name: Option<String>,
        /// Note the Kubernetes claim that it is for
        #[arg(long, value_name = "NAMESPACE/NAME", value_parser = values::claim)]
        claim: Option<(String, String)>,
    },
}

#[derive(Args)]
pub struct Named {
    /// The volume's name or id
    pub volume: String,
}

#[derive(Args)]
pub struct CreateFlags {
    /// Any text of up to 128 bytes
    pub name: String,
    /// Such as 10Gi or 1.5G [default with --from or --from-backup: the source's]
    #[arg(long, value_parser = positive_size, required_unless_present_any = ["from", "from_backup"])]
    pub size: Option<u64>,
    /// Fill it from the snapshot or volume of this name or id
    #[arg(long, value_name = "SOURCE")]
    pub from: Option<String>,
    /// Fill it from the backup of this name or id
    #[arg(long, value_name = "BACKUP", conflicts_with = "from")]
    pub from_backup: Option<String>,
    /// Make a raw block device, with no filesystem
    #[arg(long)]
    pub block: bool,
    /// ext4 or xfs [default: ext4]
    #[arg(long, value_name = "TYPE", conflicts_with = "block")]
    pub fs_type: Option<String>,
    /// Mount it here at once
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    pub mount: Option<PathBuf>,
    #[command(flatten)]
    pub how: MountFlags,
    #[command(flatten)]
    pub parameters: ParameterFlags,
}

#[derive(Args)]
pub struct MountFlags {
    /// Refuse writes through this mount
    #[arg(long)]
    pub read_only: bool,
    /// As for `mount -o`, such as noatime,nodev
    #[arg(long, value_name = "OPTIONS")]
    pub options: Vec<String>,
    /// The file with an encrypted volume's passphrase, as one line of text
    #[arg(long, value_name = "FILE")]
    pub passphrase_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct ParameterFlags {
    /// A parameter, such as provisioning=thin or undeleteWindow=1d; may repeat
    #[arg(short, long, alias = "param", value_name = "KEY=VALUE", value_parser = pair)]
    pub parameter: Vec<(String, String)>,
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Keep a volume's data as it is now; `volume create --from` restores it
    Create {
        #[command(flatten)]
        volume: Named,
        /// The snapshot's name
        name: String,
    },
    /// Snapshot several volumes at one instant; each member is named NAME-VOLUME
    CreateGroup {
        /// The group's name
        name: String,
        /// The names or ids of the volumes
        #[arg(required = true, value_name = "VOLUME")]
        volumes: Vec<String>,
    },
    /// List the snapshots
    List,
    /// Delete a snapshot; volumes that were made from it stay whole
    Delete {
        /// Its name or id
        snapshot: String,
    },
    /// Delete a group snapshot with all of its members; volumes that were made from them stay whole
    DeleteGroup {
        /// Its name or id
        group: String,
    },
}

#[derive(Args)]
pub struct BackupFlags {
    /// A repository's name in the settings [default: the volume's for `create`, or else all]
    #[arg(long, global = true, value_name = "NAME", value_parser = holdfast_model::text::repository_name)]
    pub repository: Option<String>,
    #[command(subcommand)]
    pub command: BackupCommand,
}

#[derive(Subcommand)]
pub enum BackupCommand {
    /// Upload a volume's data as it is now; `volume create --from-backup` restores it
    Create {
        #[command(flatten)]
        volume: Named,
        /// The backup's name
        name: String,
    },
    /// List the backups, of every node
    List,
    /// Delete a backup, and free the space that no other one uses
    Delete {
        /// Its name or id
        backup: String,
    },
    /// Read the repository, and report what is damaged
    Check {
        /// Check only that nothing is missing, without downloading the data
        #[arg(long)]
        quick: bool,
    },
    /// Free the space that no backup uses
    Prune,
}

#[derive(Subcommand)]
pub enum PoolCommand {
    /// List the pools and their room, making those that do not exist yet
    List,
    /// Show which disks the pools would take, and why not the others; it changes nothing
    Plan,
    /// Zero the space of deleted LVM volumes now, as the agent does in the background
    Wipe,
    /// Rebuild the metadata of an LVM pool's thin pool, after it has failed
    Repair {
        /// The pool's name
        name: String,
    },
    /// Give up on a pool whose directory is now empty, or on one that has left the settings
    Forget {
        /// The pool's name or, if it has left the settings, its location
        name: String,
    },
}

fn pair(text: &str) -> Result<(String, String), BadValue> {
    let (key, value) = text.split_once('=').ok_or_else(|| BadValue::new(text, "KEY=VALUE"))?;
    Ok((key.to_owned(), value.to_owned()))
}

fn missing_claims(text: &str) -> Result<MissingClaims, BadValue> {
    Ok(match holdfast_model::text::word(text, "one of", &["auto", "true", "false"])? {
        "true" => MissingClaims::Deny,
        "false" => MissingClaims::Allow,
        _ => MissingClaims::DenyBesideOurs,
    })
}

fn positive_size(text: &str) -> Result<u64, BadValue> {
    match size::parse(text)? {
        0 => Err(BadValue::new(text, "a size above zero")),
        bytes => Ok(bytes),
    }
}

fn lifetime(text: &str) -> Result<Duration, BadValue> {
    let lifetime = duration::parse(text)?;
    if !(15..=365 * 24 * 3600).contains(&lifetime.as_secs()) {
        return Err(BadValue::new(text, "a duration from 15s to 365d"));
    }
    Ok(lifetime)
}

fn absolute(text: &str) -> Result<PathBuf, BadValue> {
    values::path(text, None)
}
