//! A real PostgreSQL under pgbench goes round three nodes, on two durability claims.

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use super::faults::{End, Fault, STEPS, move_with_faults};
use super::wait_until_settled;
use crate::database::{CLAIM, Database, NODES};
use crate::lab::{Lab, text};
use crate::soak::SetOnDrop;
use crate::workloads::runs_on;

fn has_every_row_on(lab: &Lab, database: &Database, node: &str) {
    runs_on(lab, "pg", node);
    database.goes_on();
    assert_eq!(database.lost_rows().first_key_value(), None, "a row is lost on {node}");
}

#[test]
#[ignore = "it is long, and needs three nodes; `cargo xtask soak moves` runs it"]
fn postgresql_goes_round_three_nodes_with_every_acknowledged_row_through_kills_and_power_cuts() {
    let lab = Lab::take();
    lab.helm_upgrade(&["--set", "pools.default.keepMovedFor=0"]);
    let (database, is_over, began) =
        (Database::start(&lab, "holdfast"), AtomicBool::new(false), Instant::now());
    let mut ways = (0..).map(|hop| [NODES[hop % 3], NODES[(hop + 1) % 3]]);
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| database.write(&is_over));
        scope.spawn(|| database.load(&is_over));
        for [_, target] in ways.by_ref().take(30) {
            lab.plugin(&format!("move {CLAIM} --to {target}")).unwrap();
            has_every_row_on(&lab, &database, target);
        }
        println!("30 moves took {} s", began.elapsed().as_secs());
        let all = STEPS.map(|(name, ..)| name);
        let ends = [End::Source, End::Target];
        let kills = [Fault::KillControllers].into_iter().chain(ends.map(Fault::KillAgent));
        let cuts = ends.map(|end| (Fault::CutPower(end), &["stop", "swap", "create"][..]));
        for ((fault, steps), way) in kills.map(|fault| (fault, &all[..])).chain(cuts).zip(ways) {
            move_with_faults(&lab, CLAIM, way, fault, steps);
            has_every_row_on(&lab, &database, way[1]);
        }
    });
    wait_until_settled(&lab);
    database.assert_sound();
    let transactions = database.query("SELECT count(*) FROM pgbench_history").unwrap();
    let (rows, node) =
        (database.acknowledged.lock().unwrap().len(), lab.volume_of(CLAIM)["node"].take());
    println!(
        "{rows} acknowledged rows and {transactions} transactions of pgbench are on {}",
        text(&node)
    );
}
