//! Kills while an encrypted volume gets its header, is unlocked, and gets another passphrase.

use super::*;
use crate::faults::{Round, run_round};

pub fn a_kill_between_the_header_and_mkfs_is_recovered(agent: &Agent) {
    let node = agent.node;
    let [rehearsal, claim] =
        ["rehearsal", "v"].map(|name| keyed(agent.claim(name, Kind::Ext4, LUKS)));
    node.arm("fail", 0);
    rehearsal.stage().unwrap();
    // The programs are `cryptsetup`, twice, and then `mkfs`.
    let mkfs = (1..).zip(node.steps()).filter(|(_, step)| step == "run").nth(2).unwrap().0;
    node.arm("kill", mkfs);
    claim.stage().unwrap_err();
    node.disarm();
    assert!(!node.is_inactive(&claim.id));
    agent.restart();
    assert!(node.is_inactive(&claim.id));
    rehearsal.discard();

    // This is what `cryptsetup` leaves if it is killed itself.
    sh("dmsetup create --notable \"holdfast-crypt-$1\"", &[claim.id.as_ref()]);
    let sum = claim.fill();
    claim.stop();
    claim.assert_holds(&sum);
    claim.finish();
}

fn life(round: &Round, kind: Kind) {
    let (agent, size) = (round.agent, kind.small_size());
    let claim = keyed(agent.claim("v", kind, LUKS));
    round.survive("mount: first stage", || claim.stage());
    claim.publish().unwrap();
    let sum = write_data(&claim.data(), round.step as u64);
    assert_eq!(round.survive("expand", || claim.expand(size * 2)), size * 2);
    assert!(kind != Kind::Block || claim.visible_bytes() == size * 2);
    claim.unpublish().unwrap();
    round.survive("unstage", || claim.unstage());
    assert!(agent.node.is_inactive(&claim.id));

    round.survive("mount: stage with a new passphrase", || rekeyed(&claim).stage());
    claim.publish().unwrap();
    assert_eq!(checksum(&claim.data()), sum);
    claim.stop();
    assert_refused(claim.stage(), Code::FailedPrecondition, "does not open");
    claim.finish();
}

fn campaign(kind: Kind) {
    in_virtual_machine(1, |node, _| {
        wrap_cryptsetup("");
        let agent = node.agent();
        let round = |step| {
            fs::write("round", format!("{step}")).unwrap();
            run_round(&agent, "kill", step, |round| life(round, kind))
        };
        let faults: Vec<_> = (1..).map(round).take_while(|faults| *faults > 0).collect();
        println!("{} kills in {} rounds", faults.iter().sum::<usize>(), faults.len());
        assert!(faults.len() > 30, "faults are not being injected");
    });
}

#[test]
#[ignore = "it is long; `cargo xtask soak encryption` runs it"]
fn promise_4_never_leak_when_killed_with_encrypted_ext4() {
    campaign(Kind::Ext4);
}

#[test]
#[ignore = "it is long; `cargo xtask soak encryption` runs it"]
fn promise_4_never_leak_when_killed_with_an_encrypted_raw_volume() {
    campaign(Kind::Block);
}
