//! A StatefulSet that writes to a filesystem and to a raw volume, and reports each synced write.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use crate::lab::{Lab, check};
use crate::objects::*;
use crate::soak::reports::Reports;
use crate::waiting::within;
use crate::workloads::*;

/// A block that was lost after its report would be written again, with another token.
const SCRIPT: &str = "
    touch blocks; sync .; n=$(($(stat -c %s blocks) / 4096))
    while :; do
        read -r token </proc/sys/kernel/random/uuid; printf '%-4095s\\n' \"$n $token\" >/dev/shm/block
        for file in /dev/raw blocks; do
            dd if=/dev/shm/block of=$file bs=4096 seek=$n conv=notrunc,fsync 2>/dev/null
        done
        say $n $token; n=$((n + 1)); sleep 0.2
    done";

/// Its Pod is `NAME-0`, with the claims `data-NAME-0` and `raw-NAME-0`.
pub struct Writer<'a> {
    lab: &'a Lab,
    name: &'a str,
    reports: Reports,
}

impl<'a> Writer<'a> {
    /// Starts it on node1, with claims of these classes.
    pub fn start(lab: &'a Lab, name: &'a str, [data, raw]: [&str; 2]) -> Self {
        let reports = Reports::listen(lab);
        let mut template = reports.pod(name, "data", SCRIPT);
        template["spec"]["containers"][0]["volumeDevices"] =
            json!([{"name": "raw", "devicePath": "/dev/raw"}]);
        let template = with(template, json!({"spec": {"volumes": [], "securityContext": null}}));
        let block = with(claim("raw", raw, "64Mi"), json!({"spec": {"volumeMode": "Block"}}));
        let claims: [Value; 2] = [claim("data", data, "64Mi"), block];
        let set = with(
            workload("StatefulSet", name, template),
            json!({"spec": {"volumeClaimTemplates": claims}}),
        );
        start_on_node1(lab, &[set]);
        let writer = Self { lab, name, reports };
        writer.goes_on("node1");
        writer
    }

    #[track_caller]
    pub fn goes_on(&self, node: &str) {
        runs_on(self.lab, self.name, node);
        let before = self.reports.of(self.name).len();
        within(Duration::from_secs(300), || {
            check(self.reports.of(self.name).len() > before + 2, "no writes")
        });
    }

    pub fn verify(&self) {
        let mut reported = BTreeMap::new();
        for words in self.reports.of(self.name) {
            let number: usize = words[0].parse().unwrap();
            assert!(reported.insert(number, words.join(" ")).is_none(), "block {number} was lost");
        }
        let count = reported.last_key_value().unwrap().0 + 1;
        for file in ["/data/blocks", "/dev/raw"] {
            let read =
                format!("dd if={file} bs=4096 count={count} 2>/dev/null | tr -d '\\0' | tr -s ' '");
            let found = self.lab.shell(&format!("{}-0", self.name), &read);
            let found: Vec<_> = found.lines().map(str::trim).collect();
            assert!(
                reported.values().all(|line| found.contains(&line.as_str())),
                "{file}: {found:?}"
            );
        }
        println!("{} acknowledged writes are on both volumes", reported.len());
    }
}
