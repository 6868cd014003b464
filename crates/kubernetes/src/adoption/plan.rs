//! This module decides which copy gets which claim, and refuses where it would have to guess. It
//! does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use holdfast_model::state_name::{READY, SEALED};

use super::agents::{Inventory, VolumeCopy, derived_name};
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ClaimName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

pub(super) struct Step<'a> {
    pub copy: &'a VolumeCopy,
    /// This is the copy's claim, or the reason that it gets none.
    pub claim: Result<ClaimName, String>,
}

pub(super) const DUPLICATE_COPIES: &str =
    "two nodes have it, so one has a copy of the other's disk; remove the copy";
const NAME_A_CLAIM: &str = "it was not made for a claim; name one with --claim";

/// Plans the adoptions. `handles` has the names of the PVs, by volume id.
pub(super) fn adoptions<'a>(
    inventory: &'a Inventory,
    handles: &HashMap<String, String>,
    only: Option<&(&str, Option<ClaimName>)>,
    namespace: Option<&str>,
) -> Result<Vec<Step<'a>>> {
    let is_wanted = |copy: &VolumeCopy| match only {
        Some((id, _)) => copy.id.to_string() == *id,
        None => {
            !copy.is_ephemeral()
                && copy.claim().is_some_and(|claim| namespace.is_none_or(|n| n == claim.namespace))
        }
    };
    let mut volumes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for copy in inventory.copies.iter().filter(|copy| is_wanted(copy)) {
        let is_whole = [READY, SEALED].contains(&copy.state.as_str()) && !copy.provisional;
        if is_whole && !handles.contains_key(&copy.id.to_string()) {
            volumes.entry(copy.id).or_default().push(copy);
        }
    }
    if let Some((id, _)) = only
        && volumes.is_empty()
    {
        return Err(Error::NotAdopted(match handles.get(*id) {
            Some(name) => format!("the volume has the PV {name}"),
            None => format!("no node has a ready volume {id:?}; {}", search_hint(inventory)),
        }));
    }
    let given = only.and_then(|(_, claim)| claim.as_ref());
    let step = |copies: &Vec<_>| current(inventory, copies, given, only.is_some());
    let mut steps: Vec<_> = volumes.values().filter_map(step).collect();
    let mut rivals: HashMap<_, usize> = HashMap::new();
    for claim in steps.iter().filter_map(|step| step.copy.claim()) {
        rivals.entry(claim).and_modify(|count| *count = count.saturating_add(1)).or_default();
    }
    for step in &mut steps {
        if step.claim.as_ref().is_ok_and(|claim| rivals.get(claim).is_some_and(|more| *more > 0)) {
            step.claim =
                Err("several volumes were made for this claim; adopt one by its id".into());
        }
    }
    Ok(steps)
}

fn current<'a>(
    inventory: &Inventory,
    copies: &[&'a VolumeCopy],
    given: Option<&ClaimName>,
    is_chosen: bool,
) -> Option<Step<'a>> {
    let copy = *copies.iter().max_by_key(|copy| copy.epoch)?;
    let claim = if copies.iter().filter(|other| other.epoch == copy.epoch).count() > 1 {
        Err(DUPLICATE_COPIES.into())
    } else if let Some((node, _)) = inventory
        .silent
        .first()
        .filter(|_| copy.is_availability() || copy.state == SEALED || !is_chosen)
    {
        Err(may_be_newer(node))
    } else if copy.is_availability() && copy.volume_name() != copy.name {
        // The agent looks up the volume's owner by that name.
        Err("its name cannot be a PV's; clone it under one of lower-case letters, digits and -"
            .into())
    } else {
        given.cloned().or_else(|| copy.claim()).ok_or_else(|| NAME_A_CLAIM.to_owned())
    };
    Some(Step { copy, claim })
}

pub(super) fn may_be_newer(node: &str) -> String {
    format!("{node} may have newer data for its claim; bring that node back, or delete it")
}

pub(super) fn search_hint(inventory: &Inventory) -> String {
    match inventory.silent.first() {
        Some((node, why)) => format!("{node} could not be asked: {why}"),
        None => "see `kubectl holdfast volumes`".to_owned(),
    }
}

/// Chooses the copy to undelete, and its claim. `volume` is an id, or the name of a claim in
/// `namespace`.
pub(super) fn undeletion<'a>(
    inventory: &'a Inventory,
    handles: &HashMap<String, String>,
    volume: &str,
    namespace: &str,
    given: Option<ClaimName>,
) -> Result<(&'a VolumeCopy, ClaimName)> {
    let former = ClaimName { namespace: namespace.to_owned(), name: volume.to_owned() };
    let is_meant = |copy: &&VolumeCopy| {
        match copy.quarantined_until {
            Some(_) => copy.id.to_string() == volume || copy.claim().as_ref() == Some(&former),
            // An earlier attempt has already taken this copy out of quarantine.
            None => copy.name == derived_name(volume),
        }
    };
    let describe = |copy: &&VolumeCopy| {
        let until = copy.quarantined_until.as_deref().unwrap_or_default();
        let reason = copy.quarantine_reason.as_deref().unwrap_or_default();
        format!("{} on {} ({reason}, kept until {until})", copy.id, copy.agent.node)
    };
    let found: Vec<_> = inventory.copies.iter().filter(is_meant).collect();
    // A copy that a move has left behind lacks what was written since.
    let is_surely_meant = |copy: &VolumeCopy| {
        copy.claim().as_ref() != Some(&former)
            || (inventory.silent.is_empty() && copy.quarantine_reason.as_deref() == Some("deleted"))
    };
    let why = match found[..] {
        [] => format!("nothing of {volume:?} is in quarantine; {}", search_hint(inventory)),
        [copy] if is_surely_meant(copy) => {
            match (handles.get(&copy.id.to_string()), given.or_else(|| copy.claim())) {
                (Some(name), _) => format!(
                    "the PV {name} names it; if that stays, run `holdfast volume undelete` on {}",
                    copy.agent.node
                ),
                (None, Some(claim)) => return Ok((copy, claim)),
                (None, None) => NAME_A_CLAIM.to_owned(),
            }
        }
        _ => format!(
            "the name may not mean the newest data; give one of these ids: {}",
            found.iter().map(describe).collect::<Vec<_>>().join("; ")
        ),
    };
    Err(Error::NotAdopted(why))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn id(serial: u32) -> String {
        format!("3a6eb0790f39ac87-{serial:08x}-5f0c1b9e7d2a4c58b3e61a7f9d04c2e8")
    }

    fn copy(serial: u32, claim: &str, state: &str, epoch: u64) -> VolumeCopy {
        let mode = if claim == "cache" { "availability" } else { "durability" };
        let copy = json!({
            "id": id(serial), "name": "pvc-1", "poolUuid": uuid::Uuid::nil(), "state": state,
            "pool": "fast", "quarantineReason": "deleted", "type": "ext4", "sizeBytes": 1, "epoch": epoch, "provisional": false,
            "quarantinedUntil": (state == "quarantined").then_some("tomorrow"),
            "parameters": {"failoverMode": mode},
            "workload": {"pvc/namespace": "shop", "pvc/name": claim},
        });
        serde_json::from_value(copy).unwrap()
    }

    fn outcomes(inventory: &Inventory) -> Vec<String> {
        let handles = [(id(9), "pv".to_owned())].into();
        let text = |step: Step| match step.claim {
            Ok(claim) => format!("{claim} at {}", step.copy.epoch),
            Err(why) => why.split(' ').take(2).collect(),
        };
        adoptions(inventory, &handles, None, None).unwrap().into_iter().map(text).collect()
    }

    #[test]
    fn one_current_copy_is_adopted_and_none_on_a_guess() {
        let mut never_taken = copy(7, "never-taken", "ready", 1);
        never_taken.provisional = true;
        let mut ephemeral = copy(8, "web-scratch", "ready", 1);
        ephemeral.workload.insert("pod/name".into(), "web".into());
        assert_eq!(ephemeral.parameters()["pool"], "fast");
        let copies = vec![
            copy(1, "cache", "ready", 2),
            copy(1, "cache", "sealed", 3),
            copy(1, "cache", "incoming", 4),
            copy(2, "data", "ready", 1),
            copy(3, "data", "quarantined", 1),
            copy(4, "twice", "ready", 1),
            copy(5, "twice", "ready", 1),
            copy(6, "cloned-disk", "ready", 1),
            copy(6, "cloned-disk", "ready", 1),
            never_taken,
            copy(9, "bound", "ready", 1),
            ephemeral,
        ];
        let mut inventory = Inventory { copies, silent: Vec::new() };
        let rest = ["shop/data at 1", "severalvolumes", "severalvolumes", "twonodes"];
        assert_eq!(outcomes(&inventory), [&["shop/cache at 3"], &rest[..]].concat());
        inventory.silent.push(("n2".into(), String::new()));
        assert_eq!(outcomes(&inventory), ["n2may", "n2may", "n2may", "n2may", "twonodes"]);
    }

    #[test]
    fn a_claims_name_must_mean_one_quarantined_copy() {
        let copies = vec![copy(1, "data", "quarantined", 1), copy(2, "data", "ready", 1)];
        let mut inventory = Inventory { copies, silent: Vec::new() };
        let choose = |inventory: &Inventory, volume: &str| {
            let chosen = undeletion(inventory, &HashMap::new(), volume, "shop", None);
            chosen.map_or_else(|error| error.to_string(), |(copy, _)| copy.id.to_string())
        };
        assert_eq!(choose(&inventory, "data"), id(1));
        assert!(choose(&inventory, &id(2)).starts_with("nothing"));
        inventory.copies[0].quarantine_reason = Some("a superseded copy".into());
        assert!(choose(&inventory, "data").contains("give one of these ids"));
        inventory.copies.push(copy(3, "data", "quarantined", 1));
        assert!(choose(&inventory, "data").contains("give one of these ids"));
        inventory.copies[1].name = derived_name(&id(4));
        assert_eq!(choose(&inventory, &id(4)), id(2));
        assert_eq!(choose(&inventory, &id(3)), id(3));
    }
}
