//! Encrypted volumes, in a virtual machine that has device-mapper.

mod copies;
mod faults;

use std::fs;
use std::path::Path;

use crate::backends::on_lvm;
use crate::support::sandbox::in_virtual_machine;
use crate::support::*;

const LUKS: &str = "encryption=luks";
const NEW_PASSPHRASE: &str = "second-passphrase";
/// The wrapper of `cryptsetup` notes the arguments of each call here.
const CALLS: &str = "/run/cryptsetup-calls";

/// Makes key derivation cheap, since the machine is emulated. `/run/bin` is first in its PATH.
fn wrap_cryptsetup(before: &str) {
    let script = format!(
        "#!/bin/sh\nPATH=/usr/sbin:/usr/bin\n{before}\necho \"$*\" >>{CALLS}\n\
         case $1 in luksFormat | luksAddKey) set -- \"$@\" --pbkdf-memory=32 ;; esac\n\
         exec cryptsetup \"$@\"\n"
    );
    fs::write("/run/bin/cryptsetup", script).unwrap();
    sh("chmod +x /run/bin/cryptsetup", &[]);
}

fn keyed<'a>(claim: Claim<'a>) -> Claim<'a> {
    claim.with_secrets(&format!("passphrase={PASSPHRASE}"))
}

fn rekeyed<'a>(claim: &Claim<'a>) -> Claim<'a> {
    claim.with_secrets(&format!("passphrase={NEW_PASSPHRASE} previousPassphrase={PASSPHRASE}"))
}

fn problems(claim: &Claim) -> String {
    claim.get().unwrap().status.unwrap().volume_condition.unwrap().message
}

fn life_of_a_volume(agent: &Agent, kind: Kind, parameters: &str) {
    let (node, size) = (agent.node, kind.small_size());
    let bare = agent.claim("v", kind, &format!("{LUKS} {parameters} undeleteWindow=1h"));
    assert_eq!(bare.get().unwrap().volume.unwrap().capacity_bytes, size);
    assert_refused(bare.stage(), Code::FailedPrecondition, "no passphrase was given");
    assert_refused(bare.snapshot("s"), Code::FailedPrecondition, "mount it once");
    let claim = keyed(bare.clone());
    let sum = claim.fill();
    let reader = bare.sibling("reader", true);
    reader.publish().unwrap();
    assert!(try_sh("echo x >\"$1\"", &[&reader.data()]).is_err());

    claim.modify("readAhead=1Mi").unwrap();
    let grown = claim.expand(size + 96 * MIB).unwrap();
    assert_eq!(bare.expand_on_node().unwrap(), grown);
    assert!(grown >= size + 96 * MIB && reader.visible_bytes() > grown - 80 * MIB);
    let device = node.json("volume show v")["device"].take();
    let measure = "blockdev --getra --getsize64 \"$1\"";
    assert_eq!(sh(measure, &[device.as_str().unwrap().as_ref()]), format!("2048\n{grown}"));
    assert_eq!(checksum(&reader.data()), sum);
    assert_eq!(problems(&claim), "healthy");
    assert_refused(claim.delete(), Code::FailedPrecondition, "in use");
    reader.unpublish().unwrap();
    claim.stop();
    assert!(node.is_inactive(&claim.id));

    claim.delete().unwrap();
    node.run("volume undelete v");
    let wrong = bare.with_secrets("passphrase=wrong previousPassphrase=mistaken");
    assert_refused(wrong.stage(), Code::FailedPrecondition, "does not open");
    assert!(problems(&claim).contains("does not open") && node.is_inactive(&claim.id));
    rekeyed(&claim).assert_holds(&sum);
    assert_refused(claim.stage(), Code::FailedPrecondition, "does not open");
    claim.modify("undeleteWindow=0").unwrap();
    claim.finish();
    let kept = fs::read_to_string(CALLS).unwrap() + &agent.log();
    assert!(!kept.contains(PASSPHRASE) && !kept.contains(NEW_PASSPHRASE));
}

fn stock_cryptsetup_opens_what_the_command_line_makes(node: &Node) {
    fs::write(node.path("key"), format!("\u{feff}{PASSPHRASE}\r\n")).unwrap();
    fs::write(node.path("new"), NEW_PASSPHRASE).unwrap();
    let create = "volume create v --size 64Mi -p provisioning=thin";
    node.assert_refuses(&format!("{create} -p {LUKS}"), "--passphrase-file");
    node.assert_refuses(&format!("{create} --passphrase-file key"), "is not encrypted");
    node.assert_refuses(&format!("{create} -p {LUKS} --passphrase-file /dev/zero"), "512 bytes");
    assert_eq!(node.volume_files(), [] as [String; 0]);
    node.run(&format!("{create} -p {LUKS} --passphrase-file key --mount v"));
    let (image, data) = (node.image(&node.id_of("v")), node.path("v/data"));
    let sum = write_data(&data, 1);
    sh("cd \"$1\"; dd if=/dev/zero of=big bs=1M count=12 conv=fsync", &[&node.path("v")]);
    let full = allocated_bytes(&image);
    sh("cd \"$1\"; rm big; sync -f .; fstrim .", &[&node.path("v")]);
    assert!(allocated_bytes(&image) < (full - 10 * MIB).min(20 * MIB));
    assert!(mount_options(&node.path("v")).contains(&"noinit_itable".to_owned()));
    node.assert_refuses("volume mount v other --passphrase-file new", "does not open");
    node.run("volume unmount v");
    assert!(sh("cryptsetup luksDump \"$1\"", &[&image]).contains("Memory:     65536"));

    let recipe = "cryptsetup open --key-file \"$2\" \"$1\" rescue
        mount --mkdir /dev/mapper/rescue /run/rescue; cp /run/rescue/data /run/data
        umount /run/rescue; cryptsetup close rescue";
    wrap_cryptsetup("");
    node.run("volume change-passphrase v --passphrase-file key --new-passphrase-file new");
    sh(&format!("export DM_DISABLE_UDEV=1; {recipe}"), &[&image, &node.path("new")]);
    assert_eq!(checksum(Path::new("/run/data")), sum);

    sh("dd if=/dev/zero of=\"$1\" bs=32k count=1 conv=notrunc,fsync", &[&image]);
    let damaged = sh("cksum <\"$1\"", &[&image]);
    node.assert_refuses("volume mount v v --passphrase-file new", "it was not replaced");
    assert_eq!(sh("cksum <\"$1\"", &[&image]), damaged);
    assert_eq!(node.json("volume show v")["healthy"], false);
    node.run("volume delete v");
}

fn a_node_without_device_mapper_offers_and_makes_none(agent: &Agent) {
    sh("mount --bind /dev/null /dev/mapper/control", &[]);
    let agent = Agent::start(agent.node, &[]);
    let asked = GetCapacityRequest { parameters: pairs(LUKS), ..Default::default() };
    assert_eq!(agent.get_capacity(asked).unwrap().available_capacity, 0);
    let refused = agent.create_volume(request("v", Kind::Ext4, LUKS));
    assert_refused(refused, Code::ResourceExhausted, "dm_crypt");
}

#[test]
fn promise_1_an_encrypted_volume_is_standard_luks_and_only_a_blank_one_gets_a_header() {
    in_virtual_machine(1, |node, _| {
        stock_cryptsetup_opens_what_the_command_line_makes(node);
        let agent = node.agent();
        life_of_a_volume(&agent, Kind::Ext4, "uid=7");
        faults::a_kill_between_the_header_and_mkfs_is_recovered(&agent);
        agent.kill();
        a_node_without_device_mapper_offers_and_makes_none(&agent);
    });
}

#[test]
#[ignore = "it is long; `cargo xtask soak encryption` runs it"]
fn every_kind_of_volume_works_in_a_file_pool() {
    in_virtual_machine(1, |node, _| {
        wrap_cryptsetup("");
        let agent = node.agent();
        life_of_a_volume(&agent, Kind::Xfs, "provisioning=thin");
        life_of_a_volume(&agent, Kind::Block, "");
    });
}

#[test]
#[ignore = "it is long; `cargo xtask soak encryption` runs it"]
fn every_kind_of_volume_works_on_lvm_while_udev_runs() {
    on_lvm(|node| {
        wrap_cryptsetup("");
        sh("/lib/systemd/systemd-udevd --daemon >/dev/null 2>&1; udevadm control --ping", &[]);
        let agent = node.agent();
        life_of_a_volume(&agent, Kind::Ext4, "");
        life_of_a_volume(&agent, Kind::Xfs, "provisioning=thin");
        life_of_a_volume(&agent, Kind::Block, "");
        for provisioning in ["thick", "thin"] {
            copies::snapshots_and_clones_stay_encrypted(&agent, provisioning);
        }
    });
}

#[test]
#[ignore = "it is long; `cargo xtask soak encryption` runs it"]
fn limits_and_fences_apply_to_the_unlocked_device() {
    in_virtual_machine(1, |node, _| {
        wrap_cryptsetup("");
        node.configure("ioCgroup = '/sys/fs/cgroup/workloads'", "");
        sh("mkdir /sys/fs/cgroup/workloads", &[]);
        let (agent, engine) = (node.agent(), crate::moves::in_files(node, "pool"));
        for kind in [Kind::Ext4, Kind::Block] {
            let claim = keyed(agent.claim("v", kind, &format!("{LUKS} writeIops=10")));
            let sum = claim.fill();
            let limits = || sh("cat /sys/fs/cgroup/workloads/io.max", &[]);
            let number = sh("cat /sys/block/dm-*/dev", &[]);
            assert_eq!(limits(), format!("{number} rbps=max wbps=max riops=max wiops=10"));
            let id = holdfast_model::VolumeId::parse(&claim.id).unwrap();
            let is_stopped = || match kind {
                Kind::Block => try_sh("dd if=\"$1\" of=\"$1\" count=1", &[&claim.data()]).is_err(),
                _ => is_frozen(&claim.target),
            };
            engine.fence(id).unwrap();
            assert!(is_stopped());
            engine.unfence(id).unwrap();
            assert!(!is_stopped() && checksum(&claim.data()) == sum);
            engine.fence(id).unwrap();
            claim.finish();
            assert_eq!(limits(), "");
        }
    });
}

#[test]
#[ignore = "it is long; `cargo xtask soak encryption` runs it"]
fn of_fifty_volumes_that_start_at_once_four_derive_their_keys_at_a_time() {
    in_virtual_machine(1, |node, _| {
        let count = "mkdir /run/deriving/$$; sleep 1; ls /run/deriving | wc -l >>/run/counts";
        wrap_cryptsetup(&format!("{count}; rmdir /run/deriving/$$"));
        sh("mkdir /run/deriving", &[]);
        let agent = node.agent();
        let claim = |number| keyed(agent.claim(&format!("v{number}"), Kind::Block, LUKS));
        let claims: Vec<_> = (0..50).map(claim).collect();
        std::thread::scope(|scope| {
            for claim in &claims {
                scope.spawn(|| claim.stage().unwrap());
            }
        });
        let most: u32 = sh("sort -n /run/counts | tail -n 1", &[]).parse().unwrap();
        assert!((2..=4).contains(&most), "{most}");
    });
}
