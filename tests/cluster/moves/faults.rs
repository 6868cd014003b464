//! An admission policy stops the controller before one of a move's writes after another, so that a
//! fault can strike at exactly that step.

use serde_json::{Value, json};

use super::wait_until_settled;
use super::writer::Writer;
use crate::lab::{Lab, check, eventually, text};

const CONTROLLERS: &str = "pods -n holdfast -l app.kubernetes.io/component=controller";
const PLAN: &str = "kind == 'ConfigMap' && name.startsWith('holdfast-move-')";
const SUCCESSOR: &str = "kind == 'ConfigMap' && name.startsWith('holdfast-pv-')";
/// Only the second volume is held, so that the first has arrived at each of these steps.
const VOLUME: &str = "kind == 'PersistentVolume' && either.spec.volumeMode == 'Block'";

/// Each step has a name, and the parts of the condition that matches its write.
pub const STEPS: [(&str, &str, &str); 14] = [
    ("plan", PLAN, "operation == 'CREATE'"),
    ("stop", PLAN, "operation == 'UPDATE'"),
    ("evict", "kind == 'Eviction'", "!request.dryRun"),
    (
        "swap",
        VOLUME,
        "changes('holdfast.csi/owner') && !object.metadata.annotations['holdfast.csi/owner'].startsWith(oldPool)",
    ),
    (
        "retain",
        VOLUME,
        "changes('holdfast.csi/reclaim-policy') && object.spec.persistentVolumeReclaimPolicy == 'Retain'",
    ),
    (
        "store",
        SUCCESSOR,
        "operation == 'CREATE' && object.data['document.json'].contains('\"Block\"')",
    ),
    ("delete", VOLUME, "operation == 'DELETE'"),
    ("finalize", VOLUME, "operation == 'UPDATE' && !has(object.metadata.finalizers)"),
    ("create", VOLUME, "operation == 'CREATE' && !request.dryRun"),
    ("forget", SUCCESSOR, "operation == 'DELETE'"),
    (
        "policy",
        VOLUME,
        "changes('holdfast.csi/reclaim-policy') && object.spec.persistentVolumeReclaimPolicy == 'Delete'",
    ),
    (
        "conclude",
        "kind == 'PersistentVolumeClaim'",
        "object.metadata.annotations['holdfast.csi/move-status'].contains('\"Moved\"')",
    ),
    ("end", PLAN, "operation == 'DELETE'"),
    ("ungate", "kind == 'Pod'", "operation == 'UPDATE'"),
];

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The controllers are replaced, and the leader gives up its lease.
    NewLeader,
    KillControllers,
    KillAgent(End),
    CutPower(End),
}

#[derive(Clone, Copy, Debug)]
pub enum End {
    Source,
    Target,
}

/// Refuses the writes of these steps. An expression that fails on another kind of write refuses
/// nothing.
fn hold(lab: &Lab, steps: &[&str], round: u128, old_pool: &str) {
    let annotation =
        |object, key: &str| format!("{object}.metadata.?annotations[?{key}].orValue('')");
    let validation = |(name, subject, write): &(&str, &str, &str)| {
        let mut condition =
            format!("{subject} && {write}").replace("oldPool", &format!("'pool={old_pool}'"));
        for key in ["'holdfast.csi/owner'", "'holdfast.csi/reclaim-policy'"] {
            let differs = format!(
                "operation == 'UPDATE' && {} != {}",
                annotation("object", key),
                annotation("oldObject", key)
            );
            condition = condition.replace(&format!("changes({key})"), &differs);
        }
        for (short, long) in [
            ("kind ==", "request.kind.kind =="),
            ("operation ==", "request.operation =="),
            ("name.startsWith", "either.metadata.name.startsWith"),
            ("either", "(object == null ? oldObject : object)"),
        ] {
            condition = condition.replace(short, long);
        }
        json!({"expression": format!("!({condition})"), "message": format!("held-{round}-{name}")})
    };
    let mut validations: Vec<_> =
        STEPS.iter().filter(|(name, ..)| steps.contains(name)).map(validation).collect();
    let version = format!("version-{round}-{}.", steps.len());
    validations.push(json!({"expression": "request.name != 'probe'", "message": version}));
    let resources =
        ["configmaps", "persistentvolumes", "persistentvolumeclaims", "pods", "pods/eviction"];
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": resources});
    let is_ours =
        "request.userInfo.username.endsWith(':holdfast-controller') || request.name == 'probe'";
    let object = |kind: &str, spec: Value| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "steps"}, "spec": spec});
    let policy = json!({
        "failurePolicy": "Ignore",
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "ours", "expression": is_ours}],
        "validations": validations,
    });
    lab.apply(&[
        object("ValidatingAdmissionPolicy", policy),
        object(
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": "steps", "validationActions": ["Deny"]}),
        ),
    ]);
    eventually(|| {
        let said = lab.attempt("kubectl create configmap probe --dry-run=server").err();
        check(said.as_ref().is_some_and(|said| said.contains(&version)), said)
    });
}

fn suffer(lab: &Lab, fault: Fault, [source, target]: [&str; 2]) {
    let node = |end| if let End::Source = end { source } else { target };
    let remove = |pods: &str| drop(lab.run(&format!("kubectl delete {pods} --timeout=120s")));
    match fault {
        Fault::NewLeader => remove(CONTROLLERS),
        // A Pod that is only killed would be restarted ever more slowly.
        Fault::KillControllers => {
            lab.list(CONTROLLERS).iter().for_each(|pod| drop(lab.try_kill(pod)));
            remove(CONTROLLERS);
        }
        Fault::KillAgent(end) => {
            let agent = lab.agent_pod(node(end));
            let _it_may_be_starting = lab.try_kill(&agent);
            remove(&format!("pod -n holdfast {}", text(&agent["metadata"]["name"])));
        }
        Fault::CutPower(end) => {
            lab.run(&format!("node-stop {}", node(end)));
            lab.run(&format!("node-start {}", node(end)));
        }
    }
}

/// Moves the claim, with the fault at each of the steps.
pub fn move_with_faults(
    lab: &Lab,
    claim: &str,
    ends @ [source, target]: [&str; 2],
    fault: Fault,
    steps: &[&str],
) {
    let began = std::time::Instant::now();
    let round = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis();
    let old_pool = text(&lab.default_pool(source)["uuid"]).to_owned();
    hold(lab, steps, round, &old_pool);
    lab.plugin(&format!("move {claim} --to {target} --no-wait")).unwrap();
    for (index, step) in steps.iter().enumerate() {
        eventually(|| {
            let log = lab.attempt(
                "kubectl logs -n holdfast -l app.kubernetes.io/component=controller --tail=50",
            );
            let status = lab.attempt(&format!(
                "kubectl get pvc {claim} -o jsonpath={{.metadata.annotations}}"
            ))?;
            let seen = log.unwrap_or_else(|error| error) + &status;
            check(seen.contains(&format!("held-{round}-{step}")), format!("{step}: {seen}"))
        });
        suffer(lab, fault, ends);
        hold(lab, &steps[index + 1..], round, &old_pool);
    }
    lab.run("kubectl delete validatingadmissionpolicybinding,validatingadmissionpolicy steps");
    lab.wait_for_plugin(&format!("describe {claim}"), &format!("moved from {source} to {target}"));
    wait_until_settled(lab);
    println!("{fault:?} at {steps:?}: {} s", began.elapsed().as_secs());
}

#[test]
fn promises_4_and_5_a_new_leader_finishes_a_move_that_is_half_swapped_or_has_no_pv() {
    let lab = Lab::take();
    let writer = Writer::start(&lab, "db", ["holdfast", "holdfast"]);
    move_with_faults(&lab, "data-db-0", ["node1", "node2"], Fault::NewLeader, &["swap", "create"]);
    writer.goes_on("node2");
    writer.verify();
}
