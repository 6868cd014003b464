//! What a program that was written for the first release relies on, on one node.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use holdfast_model::parameters::Parameters;
use serde_json::Value;

use crate::agent::get;
use crate::support::names::{Names, released_binary, released_checkout};
use crate::support::*;

/// Adds the flags and variables of a command, and of all commands under it.
fn add_flags(names: &mut Names, binary: &Path, words: &[&str]) {
    let output = Command::new(binary).arg0(words[0]).args(&words[1..]).arg("-h").output().unwrap();
    let (help, command) = (String::from_utf8(output.stdout).unwrap(), words.join(" "));
    names.0.insert(format!("command {command}"));
    for line in help.lines().map(str::trim).filter(|line| line.starts_with('-')) {
        let flags = line.split([' ', ',']).filter(|word| !word.is_empty());
        let flags = flags.take_while(|word| word.starts_with('-'));
        names.0.extend(flags.map(|flag| format!("flag {command} {flag}")));
        let variable = line.split_once("[env: ").and_then(|(_, rest)| rest.split_once('='));
        names.0.extend(variable.map(|(name, _)| format!("variable {name}")));
    }
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    for name in
        commands.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help")
    {
        add_flags(names, binary, &[words, &[name]].concat());
    }
}

fn add_values(names: &mut Names, path: &str, schema: &Value) {
    for (key, inner) in schema.as_object().into_iter().flatten() {
        if key == "properties" {
            names
                .0
                .extend(inner.as_object().unwrap().keys().map(|key| format!("value {path}.{key}")));
        }
        let is_structure = ["properties", "additionalProperties", "items"].contains(&key.as_str());
        add_values(
            names,
            &if is_structure { path.to_owned() } else { format!("{path}.{key}") },
            inner,
        );
    }
}

fn names_of(node: &Node, checkout: &Path) -> Names {
    let mut names = Names::default();
    for program in ["holdfast", "kubectl-holdfast"] {
        add_flags(&mut names, &node.binary(), &[program]);
    }
    let schema = fs::read(checkout.join("charts/holdfast/values.schema.json")).unwrap();
    add_values(&mut names, "", &serde_json::from_slice(&schema).unwrap());
    for job in ["node", "controller"] {
        let text =
            fs::read_to_string(checkout.join(format!("deploy/nomad/{job}.nomad.hcl"))).unwrap();
        let variables =
            text.lines().filter_map(|line| line.strip_prefix("variable ")?.split('"').nth(1));
        names.0.extend(variables.map(|name| format!("job {job} {name}")));
    }

    node.configure("httpAddress = '127.0.0.1:0'", "");
    let agent = node.agent();
    agent.claim("w", Kind::Ext4, "").delete().unwrap();
    for (name, words) in [
        ("volume create", "v --size 16Mi -p undeleteWindow=1h"),
        ("snapshot create", "v s"),
        ("snapshot list", ""),
        ("volume mount", "v mnt"),
        ("volume modify", "v readAhead=1Mi"),
        ("volume show", "v"),
        ("volume list", ""),
        ("volume unmount", "v"),
        ("volume expand", "v --size 20Mi"),
        ("volume delete", "v"),
        ("volume undelete", "v"),
        ("snapshot delete", "s"),
        ("pool list", ""),
    ] {
        names.add_fields(name, &node.json(format!("{name} {words}").trim()));
    }
    names.add_metrics(&get(&agent, "/metrics"));
    fs::remove_file(node.image(&node.id_of("v"))).unwrap();
    let findings = node.command(&[]).args(["doctor", "-o", "json"]).output().unwrap().stdout;
    names.add_fields("doctor", &serde_json::from_slice(&findings).unwrap());
    names
}

#[test]
fn the_first_releases_flags_json_metrics_values_and_parameters_are_all_there() {
    let parameters = include_str!("../golden/first-release/parameters.txt").lines();
    Parameters::parse(parameters.map(|line| line.split_once('=').unwrap()))
        .unwrap()
        .check(true)
        .unwrap();
    isolated(|node| {
        names_of(node, env!("CARGO_MANIFEST_DIR").as_ref()).assert_include_released("node.txt");
    });
}

#[test]
#[ignore = "`cargo xtask upgrade-test` builds the release and runs this"]
fn upgrade_the_list_of_released_names_is_true() {
    isolated(|node| {
        node.install(Some(&released_binary()));
        names_of(node, &released_checkout()).assert_are_the_released("node.txt");
    });
}
