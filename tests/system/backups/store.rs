//! A repository in a directory or on a real S3 server, and stock restic to look at it with.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::support::*;

pub const PASSWORD: &str = "correct-horse-1234";
pub const SECRET_KEY: &str = "secret-key-5678";
const ADDRESS: &str = "127.0.0.1:9000";

fn program(variable: &str) -> PathBuf {
    std::env::var_os(variable).expect("`cargo xtask test` provides restic and an S3 server").into()
}

pub struct Store<'a> {
    node: &'a Node,
    /// These are the holder of the network namespace, and the server.
    processes: Vec<Background>,
}

impl<'a> Store<'a> {
    /// Names the repository `default` in the node's settings, with its variables in files.
    fn at(node: &'a Node, location: &str) -> Self {
        let store = Self { node, processes: Vec::new() };
        fs::create_dir(node.path("secret")).unwrap();
        store.set("RESTIC_REPOSITORY", location);
        store.set("RESTIC_PASSWORD", PASSWORD);
        store.configure("");
        store
    }

    pub fn in_directory(node: &'a Node) -> Self {
        Self::at(node, node.path("repository").to_str().unwrap())
    }

    /// Moves the test to a network of its own, which has nothing but the server.
    pub fn on_s3(node: &'a Node) -> Self {
        let mut store = Self::at(node, &format!("s3:http://{ADDRESS}/bucket/prefix"));
        store.set("AWS_ACCESS_KEY_ID", "tester");
        store.set("AWS_SECRET_ACCESS_KEY", SECRET_KEY);
        let holder = Background::after(&["unshare", "--net"], "ip link set lo up", &[]);
        let network = File::open(format!("/proc/{}/ns/net", holder.0.id())).unwrap();
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        fs::create_dir_all(node.path("s3/bucket")).unwrap();
        let mut server = Command::new(program("HOLDFAST_TEST_S3_SERVER"));
        server.args(["server", "--quiet", "--address", ADDRESS]).arg(node.path("s3"));
        server.env_clear().env("HOME", node.path("")).envs([
            ("MINIO_ROOT_USER", "tester"),
            ("MINIO_ROOT_PASSWORD", SECRET_KEY),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
        ]);
        store.processes = vec![Background(server.spawn().unwrap()), holder];
        wait_until("the server listens", || std::net::TcpStream::connect(ADDRESS).is_ok());
        store
    }

    /// `settings` go into the repository's section.
    pub fn configure(&self, settings: &str) {
        let section = format!("[backupRepositories.default]\nsecretDir = 'secret'\n{settings}");
        self.node.configure("httpAddress = '127.0.0.1:0'", &section);
    }

    pub fn set(&self, variable: &str, value: &str) {
        fs::write(self.node.path("secret").join(variable), format!("{value}\r\n")).unwrap();
    }

    /// Runs a script in the node's directory, with restic and its variables.
    #[track_caller]
    pub fn with_restic(&self, script: &str) -> String {
        let prelude = "cd \"$1\"; PATH=${2%/*}:$PATH; export RESTIC_CACHE_DIR=restic-cache AWS_EC2_METADATA_DISABLED=true
            for file in secret/*; do export \"${file#*/}=$(tr -d '\\r' <$file)\"; done";
        sh(
            &format!("{prelude}\n{script}"),
            &[&self.node.path(""), &program("HOLDFAST_TEST_RESTIC")],
        )
    }

    /// Returns the packs of a repository in a directory.
    pub fn packs(&self) -> Vec<PathBuf> {
        let found =
            try_sh("find \"$1/data\" -type f ! -name '*#*'", &[&self.node.path("repository")]);
        found.unwrap_or_default().lines().map(PathBuf::from).collect()
    }

    pub fn stored_mebibytes(&self) -> u64 {
        self.packs().iter().map(|pack| fs::metadata(pack).map_or(0, |it| it.len())).sum::<u64>()
            >> 20
    }
}
