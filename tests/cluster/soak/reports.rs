//! What the Pods say of their data. It is kept outside the cluster, where no fault reaches it.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use crate::lab::Lab;
use crate::link::on_the_labs_network;
use crate::objects::pod;

pub struct Reports {
    address: SocketAddr,
    lines: Arc<Mutex<Vec<String>>>,
}

impl Reports {
    pub fn listen(lab: &Lab) -> Self {
        let control = lab.run("exec control printenv CONTROL_IP");
        let listener = on_the_labs_network(async || TcpListener::bind((&*control, 0)).unwrap());
        let reports = Self { address: listener.local_addr().unwrap(), lines: Arc::default() };
        let lines = Arc::clone(&reports.lines);
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                connection.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
                let mut line = String::new();
                if BufReader::new(connection).read_line(&mut line).is_ok() && line.ends_with('\n') {
                    lines.lock().unwrap().push(line);
                }
            }
        });
        reports
    }

    /// A Pod that runs `script` in its volume, where `say WORDS` reports under the Pod's name.
    pub fn pod(&self, name: &str, claim: &str, script: &str) -> Value {
        let say = format!(
            "say() {{ echo {name} \"$@\" | timeout 2 nc {} {} || true; }}",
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
        let (lines, start) = (self.lines.lock().unwrap(), format!("{name} "));
        let own = lines.iter().filter_map(|line| line.strip_prefix(&start));
        own.map(|line| line.split_whitespace().map(str::to_owned).collect()).collect()
    }
}
