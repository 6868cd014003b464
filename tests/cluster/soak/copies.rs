//! Group snapshots and backups of the rings, which are restored and read while the faults go on.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::UNIX_EPOCH;

use holdfast_test_support::ring::Position;
use holdfast_test_support::size;
use serde_json::{Value, json};

use super::history::{History, Millis};
use super::reports::Reports;
use super::rings::{PROTECTED, RINGS, Ring, Rings, claim_for, millis};
use super::{PATIENCE, poll, remove};
use crate::lab::{Lab, NODES, check, text};
use crate::objects::*;
use crate::waiting::within;

const API: &str = "groupsnapshot.storage.k8s.io/v1beta2";

pub struct Restored {
    /// The name begins with the kind of copy.
    pub name: String,
    ring: &'static Ring,
    /// The copy must have every write that was acknowledged before this.
    instant: Millis,
    found: Position,
}

impl Restored {
    pub fn verify(&self, rings: &Rings) {
        let Self { name, ring, instant, found } = self;
        let is_current = rings.history(ring).was_at_or_after(*found, *instant);
        assert!(is_current, "{name} of {} has {found:?}, which is older than {instant}", ring.name);
    }
}

pub struct Copies<'a> {
    pub lab: &'a Lab,
    pub reports: &'a Reports,
}

impl Copies<'_> {
    /// `source` gives the `dataSourceRef` for each of the ring's claims.
    fn read(
        &self,
        name: &str,
        ring: &Ring,
        node: &str,
        source: impl Fn(&str) -> Value,
    ) -> Position {
        let restored = |role: &&str| {
            let source = source(&format!("{}-{role}", ring.name));
            with(claim_for(name, role, "holdfast"), json!({"spec": {"dataSourceRef": source}}))
        };
        let mut objects: Vec<_> = ring.roles.iter().map(restored).collect();
        objects.push(on(node, ring.pod(name, "read", self.reports)));
        self.lab.apply(&objects);
        within(PATIENCE, || check(self.reports.count(name) > 0, format!("{name} is silent")));
        let found = History::of(&self.reports.of(name)).first_found();
        let claims: String = ring.roles.iter().map(|role| format!(" pvc/{name}-{role}")).collect();
        remove(self.lab, &format!("pod/{name}{claims}"));
        found
    }

    fn take_and_read(
        &self,
        class: &str,
        round: usize,
        ring: &'static Ring,
        node: &str,
    ) -> Restored {
        let name = format!("{class}-{round}");
        let instant = UNIX_EPOCH.elapsed().unwrap().as_millis().try_into().unwrap();
        let source = json!({"selector": {"matchLabels": {"ring": ring.name}}});
        self.lab.apply(&[json!({
            "apiVersion": API, "kind": "VolumeGroupSnapshot", "metadata": {"name": name},
            "spec": {"volumeGroupSnapshotClassName": class, "source": source},
        })]);
        let members = poll(self.lab, "kubectl get volumesnapshots -o json", |printed| {
            let mut all = serde_json::from_str::<Value>(printed).ok()?["items"].as_array()?.clone();
            all.retain(|one| {
                one["metadata"]["ownerReferences"][0]["name"] == name
                    && one["status"]["readyToUse"] == true
            });
            (all.len() == ring.roles.len()).then_some(all)
        });
        let found = self.read(&name, ring, node, |claim| {
            let is_of_it =
                |one: &&Value| one["spec"]["source"]["persistentVolumeClaimName"] == claim;
            let member = &members.iter().find(is_of_it).unwrap()["metadata"]["name"];
            json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": member})
        });
        remove(self.lab, &format!("volumegroupsnapshot/{name}"));
        Restored { name, ring, instant, found }
    }

    pub fn run(&self, is_over: &AtomicBool) -> Vec<Restored> {
        let classes = [("group", json!({})), ("backup", json!({"backupRepository": "default"}))];
        self.lab.apply(&classes.each_ref().map(|(name, parameters)| {
            json!({
                "apiVersion": API, "kind": "VolumeGroupSnapshotClass", "metadata": {"name": name},
                "driver": "holdfast.csi", "deletionPolicy": "Delete", "parameters": parameters,
            })
        }));
        let (mut chance, mut all) = (holdfast_test_support::chance(3), Vec::new());
        while all.len() < size(1, 2) || !is_over.load(SeqCst) {
            let (ring, node) = (&RINGS[all.len() % RINGS.len()], NODES[chance.usize(..2)]);
            all.push(self.take_and_read(classes[all.len() % 2].0, all.len(), ring, node));
        }
        all
    }

    /// Restores the newest scheduled backup. The schedule must have ended, or it might delete that.
    pub fn read_scheduled(&self) -> Restored {
        let rows = within(PATIENCE, || self.lab.plugin_json("backups"));
        assert!(rows.iter().all(|row| row["scheduled"] == true), "a backup is left: {rows:?}");
        let newest = rows.last().expect("the schedule has made no backup");
        let found = self.read("scheduled", PROTECTED, NODES[0], |claim| {
            let is_of_it = |row: &&Value| row["name"] == newest["name"] && row["claim"] == claim;
            let row = rows.iter().find(is_of_it).unwrap_or_else(|| panic!("{claim}: {rows:?}"));
            json!({"apiGroup": "holdfast.csi", "kind": "Backup", "name": row["id"]})
        });
        let instant = millis(text(&newest["createdAt"]));
        Restored { name: "scheduled".into(), ring: PROTECTED, instant, found }
    }
}
