//! Copies of encrypted volumes, which carry ciphertext and need no key.

use holdfast_engine::Engine;
use holdfast_model::parameters::Parameters;
use holdfast_model::{
    CreateRequest, Ownership, Passphrase, Passphrases, SizeRange, Source, WantedAccess,
};

use super::*;
use crate::backups::store::Store;
use crate::moves::{in_files, mount, move_volume};
use crate::snapshots::from;
use crate::standbys::pair::{Pair, mount_bpffs};

const MARKER: &str = "a-marker-in-plain-text";

pub fn snapshots_and_clones_stay_encrypted(agent: &Agent, provisioning: &str) {
    let (kind, parameters) = (Kind::Ext4, format!("{LUKS} provisioning={provisioning}"));
    let source = keyed(agent.claim("v", kind, &parameters));
    let sum = source.fill();
    let snapshot = source.snapshot("s").unwrap();
    let origins = [(Source::Snapshot as fn(_) -> _, &snapshot), (Source::Volume, &source.id)];
    for (origin, id) in origins {
        let plain = agent.create_volume(from(origin, id, request("copy", kind, "")));
        assert_refused(plain, Code::InvalidArgument, "needs encryption=luks");
        let copy = agent.try_claim(from(origin, id, request("copy", kind, &parameters)), kind);
        let copy = keyed(copy.unwrap());
        copy.assert_holds(&sum);
        copy.delete().unwrap();
    }
    agent.forget_snapshot(&snapshot).unwrap();
    source.finish();

    let plain = agent.claim("v", kind, "");
    let copy = agent.create_volume(from(Source::Volume, &plain.id, request("copy", kind, LUKS)));
    assert_refused(copy, Code::InvalidArgument, "needs encryption=none");
    plain.finish();
}

fn create(engine: &Engine, name: &str, mebibytes: u64, parameters: &str) {
    let request = CreateRequest {
        name: name.into(),
        size: SizeRange { required: Some(mebibytes << 20), limit: None },
        access: WantedAccess::Filesystem(None),
        parameters: Parameters::parse(pairs(parameters)).unwrap(),
        source: None,
    };
    engine.create(&request).unwrap();
}

fn files_with_the_marker(directory: &Path) -> String {
    sh(&format!("grep -rl {MARKER} \"$1\" || true"), &[directory])
}

/// The plain volume beside the encrypted one shows that the search would find the marker.
fn a_standby_has_no_plain_text(node: &Node) {
    let engines = ["pool/source", "pool/standby"].map(|name| in_files(node, name));
    create(&engines[0], "v0", 32, &format!("{LUKS} standbyEvery=5s provisioning=thin"));
    create(&engines[0], "v1", 32, "standbyEvery=5s provisioning=thin");
    let mut pair = Pair::open(node, engines);
    pair.mount(&pair.source);
    pair.keep().unwrap();
    pair.commit();
    for index in 0..2 {
        sh(&format!("yes {MARKER} | head -c 1M >\"$1\"; sync \"$1\""), &[&pair.data(index)]);
    }
    let sums = pair.sums();
    pair.commit();
    pair.unmount(&pair.source);
    assert_eq!(sh("dmsetup ls --target crypt", &[]), "No devices found");
    for place in ["pool/source", "pool/standby"] {
        let found = files_with_the_marker(&node.path(place));
        let has = |index: usize| found.contains(&pair.ids[index].to_string());
        assert!(!has(0) && has(1), "{found}");
    }
    pair.ids.iter().for_each(|id| drop(pair.source.delete(*id, &holdfast_engine::Deletion::Purge)));
    assert_eq!(pair.promote(), sums);
    pair.finish();
}

fn a_backup_has_no_plain_text_and_no_free_space(node: &Node) {
    let _store = Store::in_directory(node);
    fs::write(node.path("key"), PASSPHRASE).unwrap();
    node.run(&format!("volume create v --size 48Mi -p {LUKS} --passphrase-file key --mount v"));
    let write = format!(
        "cd \"$1\"; yes {MARKER} | head -c 3M >data; dd if=/dev/zero of=big bs=1M count=24 conv=fsync
         rm big; sync -f ."
    );
    sh(&write, &[&node.path("v")]);
    let sum = whole_checksum(&node.path("v/data"));
    assert_eq!(node.json("backup create v first")["sizeBytes"], 48 * MIB);
    node.assert_refuses("volume create copy --from-backup first -p encryption=none", "=luks");
    let copy = node.json("volume create copy --from-backup first -p provisioning=thin");
    assert!(copy["sizeBytes"] == 48 * MIB && copy["allocatedBytes"].as_i64() < Some(20 * MIB));
    assert_eq!(files_with_the_marker(&node.pool()), "");
    node.run("volume mount copy copy --passphrase-file key");
    assert_eq!(whole_checksum(&node.path("copy/data")), sum);
    node.run("snapshot create-group both v copy");
    fs::write(node.path("wrong"), NEW_PASSPHRASE).unwrap();
    node.assert_refuses(
        "volume create member --from both-v --passphrase-file wrong",
        "exists, but",
    );
    node.run("volume create member --from both-v --passphrase-file key --mount member");
    assert_eq!(whole_checksum(&node.path("member/data")), sum);
    node.run("snapshot delete-group both");
    for name in ["v", "copy", "member"] {
        node.run(&format!("volume unmount {name}"));
        node.run(&format!("volume delete {name}"));
    }
}

/// Returns the passphrases with which stock `cryptsetup` opens this file.
fn passphrases_of(image: &Path) -> Vec<&'static str> {
    let test = "printf %s \"$2\" | cryptsetup open --test-passphrase --key-file - \"$1\"";
    let opens = |passphrase: &&str| try_sh(test, &[image, passphrase.as_ref()]).is_ok();
    [PASSPHRASE, NEW_PASSPHRASE].into_iter().filter(opens).collect()
}

fn a_standby_follows_the_passphrase(node: &Node) {
    let engines = ["pool/source", "pool/standby"].map(|name| in_files(node, name));
    create(&engines[0], "v0", 32, &format!("{LUKS} standbyEvery=5s provisioning=thin"));
    let mut pair = Pair::open(node, engines);
    pair.mount(&pair.source);
    pair.keep().unwrap();
    pair.write(0, 64);
    let (id, sums) = (pair.ids[0], pair.sums());
    pair.settle();
    let change = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|text| Passphrase::parse(text.as_bytes()).unwrap());
        pair.source.set_passphrase(id, &Passphrases::new(to, Some(from))).unwrap();
        pair.settle();
        passphrases_of(&pair.standby_file(id))
    };
    assert_eq!(change(PASSPHRASE, NEW_PASSPHRASE), [NEW_PASSPHRASE]);
    pair.unmount(&pair.source);
    pair.settle();
    assert_eq!(change(NEW_PASSPHRASE, PASSPHRASE), [PASSPHRASE]);
    pair.source.delete(id, &holdfast_engine::Deletion::Purge).unwrap();
    assert_eq!(pair.promote(), sums);
    pair.finish();
}

fn a_backup_has_the_passphrase_of_its_time(node: &Node) {
    let _store = Store::in_directory(node);
    fs::write(node.path("key"), PASSPHRASE).unwrap();
    fs::write(node.path("new"), NEW_PASSPHRASE).unwrap();
    node.run(&format!("volume create v --size 32Mi -p {LUKS} --passphrase-file key --mount v"));
    node.run("backup create v before");
    node.run("volume change-passphrase v --passphrase-file key --new-passphrase-file new");
    node.run("backup create v after");
    for (name, passphrase) in [("before", PASSPHRASE), ("after", NEW_PASSPHRASE)] {
        node.run(&format!("volume create {name} --from-backup {name}"));
        assert_eq!(passphrases_of(&node.image(&node.id_of(name))), [passphrase]);
    }
    node.run("volume unmount v");
}

fn a_volume_moves(node: &Node) {
    let [source, target] = ["pool/from", "pool/to"].map(|name| in_files(node, name));
    create(&source, "v", 128, LUKS);
    let id = source.resolve("v", holdfast_engine::Prefer::Ready).unwrap();
    mount(node, &source, id, None).unwrap();
    sh("head -c 68M /dev/urandom >\"$1\"", &[&node.path("mounted/data")]);
    let sum = whole_checksum(&node.path("mounted/data"));
    source.unmount(id, None).unwrap();
    let ownership = move_volume(&source, &target, id, Ownership::new(id.first_pool(), 1));
    mount(node, &target, id, Some(ownership.epoch)).unwrap();
    assert_eq!(whole_checksum(&node.path("mounted/data")), sum);
    assert_eq!(target.record(id).unwrap().usable_bytes(), 128 << 20);
    target.unmount(id, None).unwrap();
}

#[test]
fn a_marker_is_found_in_no_pool_no_standby_and_no_backup() {
    in_virtual_machine(1, |node, _| {
        wrap_cryptsetup("");
        mount_bpffs();
        a_standby_has_no_plain_text(node);
        sh("cd \"$1\"; rm -r source standby", &[&node.pool()]);
        a_backup_has_no_plain_text_and_no_free_space(node);
    });
}

#[test]
#[ignore = "it is long; `cargo xtask soak encryption` runs it"]
fn an_encrypted_volume_is_cloned_and_moved() {
    in_virtual_machine(1, |node, _| {
        wrap_cryptsetup("");
        snapshots_and_clones_stay_encrypted(&node.agent(), "thick");
        a_volume_moves(node);
    });
}

/// A copy that missed the new header would need a passphrase that its owner has thrown away.
#[test]
#[ignore = "it is long; `cargo xtask soak encryption` runs it"]
fn a_new_passphrase_reaches_the_standby_and_the_next_backup() {
    in_virtual_machine(1, |node, _| {
        wrap_cryptsetup("");
        mount_bpffs();
        a_standby_follows_the_passphrase(node);
        sh("cd \"$1\"; rm -r source standby", &[&node.pool()]);
        a_backup_has_the_passphrase_of_its_time(node);
    });
}
