//! Operators' slips, and settings that would otherwise cost data without a word.

use std::time::Duration;

use crate::lab::*;

#[test]
fn a_variable_that_is_missing_for_a_while_fails_no_write() {
    let lab = Lab::take();
    lab.create_on("node1", "cache", r#"s/^  uid/fenceAfter = "4s"\nuid/"#).unwrap();
    lab.start("cache");
    let written = lab.write("cache");
    let id = lab.list("holdfast nomad volumes -o json")[0]["id"].take();
    let variable = format!("-namespace holdfast holdfast/volumes/{}", text(&id));
    let saved = lab.sh(&format!("nomad var get -item document {variable}"));
    lab.sh(&format!("nomad var purge {variable}"));
    let node = text(&lab.running("cache").unwrap()["NodeName"]).to_owned();
    eventually(|| {
        let volume = lab.volumes_on(&node).remove(0);
        check(volume["problems"].to_string().contains("fence"), volume)
    });
    std::thread::sleep(Duration::from_secs(2));
    lab.sh(&format!("nomad var put {variable} 'document={saved}'"));
    lab.in_task("cache", "echo on >/data/more; sync /data/more");
    assert_eq!(lab.checksum("cache"), written);
}

#[test]
fn a_deregistered_volume_goes_only_to_a_create_that_names_it() {
    let lab = Lab::take();
    lab.create_on("node1", "database", "").unwrap();
    lab.start("database");
    let (written, id) = (lab.write("database"), lab.volumes_on("node1")[0]["id"].take());
    lab.sh("nomad job stop -detach -purge database");
    eventually(|| lab.try_sh("nomad volume deregister database"));

    let refusal = lab.create_on("node1", "database", "").unwrap_err();
    assert!(refusal.contains(&format!("existingVolume = \"{}\"", text(&id))), "{refusal}");
    let naming = |id: &str| format!(r#"s/^  uid/existingVolume = "{id}"\nuid/"#);
    let refusal = lab.create_on("node1", "database", &naming("typo")).unwrap_err();
    assert!(refusal.contains("is not the id of a volume"), "{refusal}");
    lab.create_on("node1", "database", &naming(text(&id))).unwrap();
    lab.start("database");
    assert_eq!(lab.checksum("database"), written);
}

#[test]
fn promise_7_a_client_whose_mounts_do_not_reach_the_host_mounts_nothing() {
    let lab = Lab::take();
    // This is what PrivateTmp does to a unit's mounts.
    lab.on_node(
        "node1",
        "/etc/lab/node-init stop nomad
         setsid --fork unshare --mount --propagation slave sh -c \
           'mount --make-rshared /; exec nomad agent -config /etc/lab/nomad.hcl' </dev/null >/dev/null 2>&1",
    );
    lab.restart("holdfast-node", "node1");
    eventually(|| lab.create_with("required", "node1", "database", ""));
    lab.start("database");
    eventually(|| {
        let told = lab.try_sh("nomad operator api /v1/job/database/allocations")?;
        check(told.contains("remove PrivateTmp"), told)
    });
    lab.sh("nomad job stop -detach -purge database");
    lab.cut_power("node1");
    lab.power_on("node1");
    lab.wait_for_plugin();
}

/// The lab's API is always served over TLS, and the other tests trust it by `NOMAD_CACERT`.
#[test]
fn the_tls_settings_of_nomads_own_command_line_are_honoured() {
    let lab = Lab::take();
    let with = |settings: &str| format!("env -u NOMAD_CACERT {settings} holdfast nomad pools");
    lab.assert_refuses(&with(""), "certificate");
    lab.assert_refuses(&with("NOMAD_SKIP_VERIFY=false"), "certificate");
    lab.assert_refuses(&with("NOMAD_CAPATH=/nowhere"), "NOMAD_CAPATH");
    for settings in ["NOMAD_CAPATH=${NOMAD_CACERT%/*}", "NOMAD_SKIP_VERIFY=True"] {
        assert!(lab.sh(&with(settings)).contains("node2"));
    }
}

/// The lab's clients may have no device-mapper, so the warning is what shows that a secret arrives.
#[test]
fn a_passphrase_for_a_plain_volume_reaches_the_agent_which_warns_and_does_not_log_it() {
    let lab = Lab::take();
    lab.create_on("node1", "database", r#"1a secrets { passphrase = "open-sesame" }"#).unwrap();
    lab.start("database");
    lab.write("database");
    let log = lab.log_of("node", "node1");
    assert!(log.contains("a passphrase among its secrets, but is not encrypted"), "{log}");
    assert!(!NODES.iter().any(|node| lab.log_of("controller", node).contains("open-sesame")));
    assert!(!log.contains("open-sesame"));
}
