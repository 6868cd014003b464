//! Pods that write rings, while their volumes are moved and their standbys are promoted.

use std::process::Command;
use std::time::UNIX_EPOCH;

use holdfast_test_support::{Rng, size};
use serde_json::{Value, json};

use super::PATIENCE;
use super::history::{History, Millis, Rollback};
use super::reports::Reports;
use super::writers::LOST_AFTER_SECONDS;
use crate::lab::{Lab, ROOT, check, text};
use crate::objects::*;
use crate::waiting::within;
use crate::workloads::workload;

const IMAGE: &str = "localhost/ring-writer:lab";

pub struct Ring {
    pub name: &'static str,
    /// Its claims are `NAME-ROLE`. The role `raw` is a block volume, and any other has ext4.
    pub roles: &'static [&'static str],
    parameters: &'static [(&'static str, &'static str)],
}

/// The volumes of a Pod are promoted together only if they are durability volumes.
pub const RINGS: [Ring; 3] = [
    Ring { name: "alone", roles: &["data", "raw"], parameters: &[] },
    Ring {
        name: "protected",
        roles: &["data", "log"],
        parameters: &[("standbyEvery", "5s"), ("provisioning", "thin"), ("backupKeep", "2")],
    },
    Ring {
        name: "roaming",
        roles: &["data"],
        parameters: &[("standbyEvery", "5s"), ("failoverMode", "availability")],
    },
];
/// An operator promotes this ring's standbys, and it is backed up on a schedule.
pub const PROTECTED: &Ring = &RINGS[1];

pub fn millis(time: &str) -> Millis {
    let since = humantime::parse_rfc3339(time).unwrap().duration_since(UNIX_EPOCH).unwrap();
    since.as_millis().try_into().unwrap()
}

fn program() -> String {
    std::env::var("HOLDFAST_TEST_RING_WRITER").expect("`cargo xtask` provides it")
}

pub fn claim_for(owner: &str, role: &str, class: &str) -> Value {
    let mode = if role == "raw" { "Block" } else { "Filesystem" };
    let extra = json!({"metadata": {"labels": {"ring": owner}}, "spec": {"volumeMode": mode}});
    with(claim(&format!("{owner}-{role}"), class, "48Mi"), extra)
}

impl Ring {
    fn first_claim(&self) -> String {
        format!("{}-{}", self.name, self.roles[0])
    }

    /// Returns a Pod that reads or writes rings like these, on the claims `NAME-ROLE`.
    pub fn pod(&self, name: &str, mode: &str, reports: &Reports) -> Value {
        let claims: Vec<_> = self.roles.iter().map(|role| format!("{name}-{role}")).collect();
        let mut pod = pod(name, &claims.iter().map(String::as_str).collect::<Vec<_>>());
        let mut command = vec![program(), mode.into(), reports.address.to_string(), name.into()];
        let (mut mounts, mut devices) = (Vec::new(), Vec::new());
        for claim in &claims {
            if claim.ends_with("-raw") {
                devices.push(json!({"name": claim, "devicePath": "/dev/raw"}));
                command.push("/dev/raw".into());
            } else {
                mounts.push(json!({"name": claim, "mountPath": format!("/{claim}")}));
                command.push(format!("/{claim}/ring"));
            }
        }
        pod["spec"]["containers"][0] = json!({
            "name": "main", "image": IMAGE, "command": command, "volumeMounts": mounts, "volumeDevices": devices,
        });
        with(pod, json!({"spec": {"securityContext": null}}))
    }
}

pub struct Rings<'a> {
    lab: &'a Lab,
    reports: &'a Reports,
}

impl<'a> Rings<'a> {
    pub fn start(lab: &'a Lab, reports: &'a Reports) -> Self {
        let mut load = Command::new(format!("{ROOT}/tests/lab/load-programs"));
        assert!(load.args([IMAGE, &program()]).status().unwrap().success());
        let mut objects = Vec::new();
        for ring @ Ring { name, roles, .. } in &RINGS {
            let mut parameters = json!({"lostAfter": format!("{LOST_AFTER_SECONDS}s")});
            ring.parameters.iter().for_each(|(key, value)| parameters[key] = json!(value));
            if *name == PROTECTED.name {
                parameters["backupEvery"] = json!(format!("{}s", size(20, 45)));
            }
            objects.push(class(name, "WaitForFirstConsumer", json!({"parameters": parameters})));
            objects.extend(roles.iter().map(|role| claim_for(name, role, name)));
            objects.push(workload("StatefulSet", name, ring.pod(name, "write", reports)));
        }
        lab.apply(&objects);
        Self { lab, reports }
    }

    pub fn wait_for_progress(&self) {
        // A writer that has found a torn image stops, so this fails without the wait.
        RINGS.iter().for_each(|ring| _ = self.history(ring));
        self.reports.wait_for_more(&RINGS.map(|ring| ring.name));
    }

    /// May ask for a move of one of the rings, without waiting for it, and says which.
    pub fn change(&self, chance: &mut Rng) -> String {
        let Some(ring) = RINGS.get(chance.usize(..size(RINGS.len(), 9))) else {
            return "no move".into();
        };
        // This fails for a claim that is being moved already.
        let asked = format!("kubectl annotate pvc {} holdfast.csi/move-to=*", ring.first_claim());
        let outcome = if self.lab.attempt(&asked).is_ok() { "moves" } else { "is still moving" };
        format!("{} {outcome}", ring.name)
    }

    /// Does what an operator would about a silent node. It fails unless that has the volumes.
    pub fn promote(&self) {
        let (Ok(said) | Err(said)) =
            self.lab.plugin(&format!("promote {} --yes", PROTECTED.first_claim()));
        println!("        promote: {}", said.lines().last().unwrap_or_default());
    }

    pub fn history(&self, ring: &Ring) -> History {
        History::of(&self.reports.of(ring.name))
    }

    fn events(&self, ring: &Ring, reason: &str) -> Vec<Value> {
        let claim = ring.first_claim();
        self.lab
            .list(&format!("events --field-selector involvedObject.name={claim},reason={reason}"))
    }

    /// A write may be lost only after a warning, and only if it is later than the warning's instant.
    fn assert_announced(&self, ring: &Ring, rollback: &Rollback) {
        let warnings = |reason| {
            let [from, until] = rollback.between;
            let is_then = move |event: &Value| {
                (from - 1000..=until).contains(&millis(text(&event["firstTimestamp"])))
            };
            self.events(ring, reason).into_iter().filter(is_then)
        };
        let covers = |event: Value| {
            let (_, rest) = text(&event["message"]).split_once("as of ").unwrap();
            millis(rest.split_once(';').unwrap().0) <= rollback.first_lost_at
        };
        let is_announced = warnings("VolumeStandbyPromoted").any(covers)
            || (rollback.is_to_empty && warnings("VolumeEmptied").count() > 0);
        assert!(is_announced, "{} lost writes: {rollback:?}", ring.name);
    }

    pub fn verify(&self) {
        within(PATIENCE, || {
            let claims = self.lab.run("kubectl get pvc -l ring -o json");
            check(!claims.contains("\"holdfast.csi/move-to\""), "a move has not ended")
        });
        // The next start reports what the volumes hold now.
        let starts = RINGS.each_ref().map(|ring| self.history(ring).starts());
        self.lab.run(&format!("kubectl delete pod {}-0", RINGS.map(|ring| ring.name).join("-0 ")));
        for (ring, starts) in RINGS.iter().zip(starts) {
            let history = within(PATIENCE, || {
                let history = self.history(ring);
                check(history.starts() > starts, ring.name).map(|()| history)
            });
            let rollbacks = history.rollbacks();
            rollbacks.iter().for_each(|rollback| self.assert_announced(ring, rollback));
            let [moved, failed, promoted, emptied] =
                ["VolumeMoved", "VolumeMoveFailed", "VolumeStandbyPromoted", "VolumeEmptied"]
                    .map(|reason| self.events(ring, reason).len());
            println!(
                "{}: {} writes, {} whole images at starts, {moved} moves, {failed} failed moves, \
                 {promoted} promotions, {emptied} empty restarts, announced losses {:?}",
                ring.name,
                history.writes(),
                history.starts(),
                rollbacks.iter().map(|rollback| rollback.lost).collect::<Vec<_>>(),
            );
        }
    }
}
