//! What the Pods say of their data. It is kept outside the cluster, where no fault reaches it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use super::PATIENCE;
use crate::lab::{Lab, check};
use crate::link::on_the_labs_network;
use crate::objects::pod;
use crate::waiting::within;

pub struct Reports {
    pub address: SocketAddr,
    /// The words of each report are kept under its first word.
    lines: Arc<Mutex<HashMap<String, Vec<Vec<String>>>>>,
}

impl Reports {
    pub fn listen(lab: &Lab) -> Self {
        let control = lab.run("exec control printenv CONTROL_IP");
        let listener = on_the_labs_network(async || TcpListener::bind((&*control, 0)).unwrap());
        let reports = Self { address: listener.local_addr().unwrap(), lines: Arc::default() };
        let lines = Arc::clone(&reports.lines);
        std::thread::spawn(move || {
            for mut connection in listener.incoming().flatten() {
                connection.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
                let mut line = String::new();
                if BufReader::new(&connection).read_line(&mut line).is_ok() && line.ends_with('\n')
                {
                    let mut words = line.split_whitespace().map(str::to_owned);
                    let name = words.next().unwrap();
                    lines.lock().unwrap().entry(name).or_default().push(words.collect());
                    drop(connection.write_all(b"\n"));
                }
            }
        });
        reports
    }

    /// A Pod that runs `script` in its volume, where `say WORDS` reports under the Pod's name.
    pub fn pod(&self, name: &str, claim: &str, script: &str) -> Value {
        let say = format!(
            "say() {{ echo {name} \"$@\" | timeout 2 nc {} {} >/dev/null || true; }}",
            self.address.ip(),
            self.address.port()
        );
        let mut pod = pod(name, &[claim]);
        let script = format!("trap exit TERM; {say}; cd /{claim}; {script}");
        pod["spec"]["containers"][0]["command"] = json!(["/bin/sh", "-ec", script]);
        pod
    }

    /// The words of each of its reports, in order.
    pub fn of(&self, name: &str) -> Vec<Vec<String>> {
        self.lines.lock().unwrap().get(name).cloned().unwrap_or_default()
    }

    pub fn count(&self, name: &str) -> usize {
        self.lines.lock().unwrap().get(name).map_or(0, Vec::len)
    }

    /// Returns once each of these has made another report.
    #[track_caller]
    pub fn wait_for_more(&self, names: &[&str]) {
        let before: Vec<_> = names.iter().map(|name| (name, self.count(name))).collect();
        within(PATIENCE, || {
            let silent = before.iter().find(|(name, count)| self.count(name) == *count);
            check(silent.is_none(), silent)
        });
    }
}
