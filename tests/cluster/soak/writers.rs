//! Pods that write numbered blocks without end, and report each once it is synced.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_test_support::Rng;
use serde_json::json;

use super::PATIENCE;
use super::reports::Reports;
use crate::changes::attributes;
use crate::lab::{Lab, NODES, check, eventually, text};
use crate::objects::*;
use crate::waiting::within;
use crate::workloads::workload;

pub const LOST_AFTER_SECONDS: u64 = 15;

/// A volume is known by a token that its first writer leaves. No block is written twice: one that
/// was lost after its report would be, with another checksum.
const SCRIPT: &str = "
    if [ ! -e token ]; then cat /proc/sys/kernel/random/uuid >new; touch blocks; sync new blocks; mv new token; fi
    sync .; token=$(cat token); n=$(($(stat -c %s blocks) / 4096))
    while [ ! -e stop ]; do
        head -c 4096 /dev/urandom >/dev/shm/block
        dd if=/dev/shm/block of=blocks bs=4096 seek=$n conv=notrunc,fsync 2>/dev/null
        say $token $n $(sha256sum </dev/shm/block); n=$((n + 1)); sleep 0.4
    done
    touch stopped; while sleep 1; do :; done";

struct Writer {
    name: String,
    is_movable: bool,
    mebibytes: u64,
    /// The outages of its owner that were long enough to lose it.
    losses: usize,
}

pub struct Writers<'a> {
    lab: &'a Lab,
    reports: &'a Reports,
    all: Vec<Writer>,
    /// By node, the UUID of its pool.
    pools: BTreeMap<&'static str, String>,
}

impl<'a> Writers<'a> {
    pub fn start(lab: &'a Lab, reports: &'a Reports) -> Self {
        let mut all = Vec::new();
        for size in ["128Ki", "1Mi"].iter().filter(|_| lab.has_attributes_classes()) {
            lab.apply(&[attributes(
                &format!("ahead-{}", size.to_lowercase()),
                json!({"readAhead": size}),
            )]);
        }
        for (node, (filesystem, provisioning)) in
            NODES.into_iter().zip([("xfs", "thick"), ("ext4", "thin")])
        {
            for mode in ["durability", "availability"] {
                let (name, is_movable) = (format!("{mode}-{filesystem}"), mode == "availability");
                let parameters = json!({"parameters": {
                    "failoverMode": mode, "fsType": filesystem, "provisioning": provisioning,
                    "lostAfter": format!("{LOST_AFTER_SECONDS}s"),
                }});
                let pod = reports.pod(&name, &name, SCRIPT);
                let pod = if is_movable { pod } else { on(node, pod) };
                lab.apply(&[
                    class(&name, "WaitForFirstConsumer", parameters),
                    claim(&name, &name, "300Mi"),
                    workload("StatefulSet", &name, pod),
                ]);
                all.push(Writer { name, is_movable, mebibytes: 300, losses: 0 });
            }
        }
        let pools =
            NODES.map(|node| (node, text(&lab.default_pool(node)["uuid"]).to_owned())).into();
        let writers = Self { lab, reports, all, pools };
        writers.wait_for_progress();
        writers
    }

    pub fn wait_for_progress(&self) {
        self.reports
            .wait_for_more(&self.all.iter().map(|writer| &*writer.name).collect::<Vec<_>>());
    }

    /// Asks for a change to one of the volumes, without waiting for it, and says which.
    pub fn change(&mut self, chance: &mut Rng) -> String {
        let (lab, writer) = (self.lab, &mut self.all[chance.usize(..4)]);
        let (name, claim) = (&writer.name, format!("pvc/{}", writer.name));
        match chance.u8(..8) {
            0 => {
                writer.mebibytes += 64;
                let storage = format!("{}Mi", writer.mebibytes);
                lab.patch(
                    &claim,
                    json!({"spec": {"resources": {"requests": {"storage": storage}}}}),
                );
                format!("{name} grows")
            }
            1 if lab.has_attributes_classes() => {
                let class = if chance.bool() { "ahead-1mi" } else { "ahead-128ki" };
                lab.patch(&claim, json!({"spec": {"volumeAttributesClassName": class}}));
                format!("{name} is modified")
            }
            2..5 if writer.is_movable => {
                let node = NODES[chance.usize(..2)];
                lab.patch(
                    &format!("statefulset/{name}"),
                    json!({"spec": {"template": on(node, json!({}))}}),
                );
                lab.run(&format!("kubectl delete pods -l app={name} --wait=false"));
                format!("{name} goes to {node}")
            }
            _ => "no change".into(),
        }
    }

    /// The availability volumes that the node owns now.
    pub fn owned_by(&self, node: &str) -> BTreeSet<String> {
        let is_owned = |volume: &serde_json::Value| {
            let first = &volume["spec"]["csi"]["volumeAttributes"]["holdfast.csi/first-pool"];
            let owner =
                volume["metadata"]["annotations"].get("holdfast.csi/owner").unwrap_or(first);
            text(owner).contains(&self.pools[node])
        };
        let volumes = self.lab.list("pv").into_iter().filter(is_owned);
        let claims = volumes.map(|volume| text(&volume["spec"]["claimRef"]["name"]).to_owned());
        claims.filter(|claim| claim.starts_with("availability")).collect()
    }

    /// Lets the availability volumes' next Pods run anywhere.
    pub fn unpin(&self) {
        for writer in self.all.iter().filter(|writer| writer.is_movable) {
            let anywhere = json!({"spec": {"template": {"spec": {"nodeSelector": null}}}});
            self.lab.patch(&format!("statefulset/{}", writer.name), anywhere);
        }
    }

    pub fn note_loss(&mut self, names: &BTreeSet<String>) {
        self.all
            .iter_mut()
            .for_each(|writer| writer.losses += usize::from(names.contains(&writer.name)));
    }

    pub fn verify(&self) {
        self.wait_for_progress();
        for writer in &self.all {
            self.wait_for_changes(writer);
            self.verify_data(writer);
        }
    }

    fn restart(&self, name: &str) {
        for replicas in [0, 1] {
            self.lab.run(&format!("kubectl scale statefulset/{name} --replicas={replicas}"));
            eventually(|| {
                check(self.lab.list(&format!("pods -l app={name}")).len() == replicas, name)
            });
        }
        self.reports.wait_for_more(&[name]);
    }

    fn wait_for_changes(&self, Writer { name, mebibytes, .. }: &Writer) {
        // Without CAP_SYS_RESOURCE ext4 grows only when it is staged anew. A later request waits
        // for that, so the first restart lets the volume reach its last size, and the second lets
        // the filesystem follow.
        self.restart(name);
        within(PATIENCE, || {
            let volume = self.lab.volume_of(name);
            check(volume["sizeBytes"] == mebibytes << 20, &volume)
        });
        self.restart(name);
        within(PATIENCE, || {
            let claim = self.lab.get(&format!("pvc/{name}"));
            let (spec, status) = (&claim["spec"], &claim["status"]);
            let has_grown = status["capacity"] == spec["resources"]["requests"];
            check(
                has_grown
                    && status["currentVolumeAttributesClassName"]
                        == spec["volumeAttributesClassName"],
                &claim,
            )
        });
        assert_eq!(self.lab.volume_of(name)["sizeBytes"], mebibytes << 20);
    }

    fn verify_data(&self, Writer { name, losses, .. }: &Writer) {
        let read = "touch stop; until [ -e stopped ]; do sleep 0.1; done; cat token
            for n in $(seq $(($(stat -c %s blocks) / 4096))); do dd bs=4096 count=1 2>/dev/null | sha256sum; done <blocks";
        let found = self.lab.shell(&format!("{name}-0"), &format!("cd /{name}; {read}"));
        let mut found = found.lines().map(|line| line.split(' ').next().unwrap());
        let (token, blocks) = (found.next().unwrap(), found.collect::<Vec<_>>());

        let reports = self.reports.of(name);
        let (mut tokens, mut written) = (Vec::new(), BTreeMap::new());
        for words in &reports {
            let (token, number) = (words[0].as_str(), words[1].parse::<usize>().unwrap());
            assert!(written.insert((token, number), &words[2]).is_none(), "{name} lost {words:?}");
            tokens.extend((!tokens.contains(&token)).then_some(token));
        }
        for ((_, number), checksum) in written.iter().filter(|((own, _), _)| *own == token) {
            assert_eq!(blocks.get(*number), Some(&checksum.as_str()), "{name} lost block {number}");
        }
        assert_eq!(tokens.last(), Some(&token), "{name} is back on an old copy");
        let events = |reason: &str| -> usize {
            let events = self.lab.list(&format!(
                "events --field-selector involvedObject.name={name},reason={reason}"
            ));
            events
                .iter()
                .map(|event| usize::try_from(event["count"].as_u64().unwrap_or(1)).unwrap())
                .sum()
        };
        let (emptied, told, moved) =
            (tokens.len() - 1, events("VolumeEmptied"), events("VolumeMoved"));
        println!(
            "{name}: {} writes, {moved} moves, owner lost {losses} times, emptied {emptied}, with {told} events",
            reports.len()
        );
        assert!(emptied <= *losses && emptied <= told, "{name}");
    }
}
