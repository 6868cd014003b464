//! A real S3 server on a lab's network, with the bucket `backups`.

use std::path::Path;
use std::process::{Child, Command, Stdio};

/// These are the variables that a repository needs beside its location.
pub const SECRETS: [(&str, &str); 3] = [
    ("RESTIC_PASSWORD", "correct-horse-1234"),
    ("AWS_ACCESS_KEY_ID", "tester-key"),
    ("AWS_SECRET_ACCESS_KEY", "secret-key-5678"),
];

/// The server is killed when this is dropped.
pub struct Server(Child);

impl Server {
    /// The server speaks TLS if `home/certs` has `public.crt` and `private.key`.
    pub fn start(lab_name: &str, home: &Path) -> Self {
        std::fs::create_dir_all(home.join("data/backups")).unwrap();
        let program = std::env::var("HOLDFAST_TEST_S3_SERVER").expect("`cargo xtask` provides it");
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{lab_name}-control")).arg(program);
        command.args("server --quiet --address :9000 --certs-dir certs data".split(' '));
        command.env_clear().env("HOME", home).current_dir(home).envs([
            ("MINIO_ROOT_USER", SECRETS[1].1),
            ("MINIO_ROOT_PASSWORD", SECRETS[2].1),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
        ]);
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}
