//! A real cluster, from `tests/lab/kube-lab`.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub struct Lab(());

impl Lab {
    pub fn up(nodes: u32) -> Self {
        let image = std::env::var("HOLDFAST_TEST_IMAGE");
        let image = image.expect("HOLDFAST_TEST_IMAGE is not set; run `cargo xtask cluster-test`");
        let lab = Self(());
        // In case an earlier run was killed.
        lab.run("down");
        lab.run(&format!("up {nodes}"));
        lab.try_run(&["load-image", &image], "").unwrap();
        lab
    }

    /// Standard output, or else standard error.
    pub fn try_run(&self, words: &[&str], input: &str) -> Result<String, String> {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/kube-lab"));
        command.args(words).env("KUBE_LAB_NAME", "holdfast-lab");
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    /// The words are split at spaces.
    pub fn attempt(&self, words: &str) -> Result<String, String> {
        self.try_run(&words.split(' ').collect::<Vec<_>>(), "")
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        self.attempt(words).unwrap_or_else(|error| panic!("{words}: {error}"))
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.try_run(&["kubectl", "apply", "-f", "-"], manifest).unwrap();
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for words in
                ["kubectl get events -A", "kubectl -n kube-system logs --tail=15 ds/holdfast-node"]
            {
                println!("{}", self.attempt(words).unwrap_or_else(|error| error));
            }
        }
        if let Err(error) = self.attempt("down") {
            println!("the lab is not down: {error}");
        }
    }
}

/// Repeats `attempt` until it succeeds.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert!(began.elapsed() < Duration::from_secs(120), "gave up: {error}"),
        }
        std::thread::sleep(Duration::from_millis(300));
    }
}
