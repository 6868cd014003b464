//! What is done to the cluster. Each fault is over when the next begins; recovery from it is not.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use holdfast_test_support::Rng;
use serde_json::Value;

use super::rings::Rings;
use super::writers::{LOST_AFTER_SECONDS, Writers};
use crate::lab::{Lab, check, eventually, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    AgentKilled,
    LeaderKilled,
    KubeletKilled,
    PoolFilled,
    CutOff,
    PowerCut,
    /// The second cut comes while the agent recovers from the first, or while volumes are staged.
    PowerCutTwice,
    CutOffUntilLost,
    PowerCutUntilLost,
}

impl Fault {
    /// The same shares for every seed. The first five are of five kinds.
    pub fn plan(chance: &mut Rng, count: usize) -> Vec<Self> {
        use Fault::*;
        let first = [AgentKilled, LeaderKilled, KubeletKilled, PoolFilled, PowerCutTwice];
        let shares = [
            (AgentKilled, 14),
            (LeaderKilled, 9),
            (KubeletKilled, 7),
            (PoolFilled, 4),
            (CutOff, 5),
            (PowerCut, 3),
            (PowerCutTwice, 1),
            (CutOffUntilLost, 1),
            (PowerCutUntilLost, 1),
        ];
        let fifty = first
            .into_iter()
            .chain(shares.into_iter().flat_map(|(fault, share)| vec![fault; share]));
        let mut plan: Vec<_> = fifty.cycle().take(count).collect();
        chance.shuffle(&mut plan);
        plan
    }

    pub fn suffer(
        self,
        lab: &Lab,
        node: &str,
        writers: &mut Writers,
        rings: &Rings,
        chance: &mut Rng,
    ) {
        let pause = Duration::from_millis(chance.u64(300..4000));
        match self {
            Self::AgentKilled => kill(
                lab,
                &format!(
                    "-l app.kubernetes.io/component=node --field-selector spec.nodeName={node}"
                ),
                |_| true,
            ),
            Self::LeaderKilled => {
                let lease = lab.get("lease/holdfast-controller -n holdfast");
                let is_leader =
                    |pod: &Value| pod["metadata"]["name"] == lease["spec"]["holderIdentity"];
                // If it has died already, the one that is about to lead.
                let is_alive =
                    lab.list("pods -n holdfast").iter().any(|pod| is_leader(pod) && is_up(pod));
                kill(lab, "-l app.kubernetes.io/component=controller", |pod| {
                    !is_alive || is_leader(pod)
                });
            }
            Self::KubeletKilled => drop(lab.run(&format!("restart-kubelet {node}"))),
            Self::PoolFilled => {
                eventually(|| {
                    let room =
                        lab.holdfast(node, "pool list")?[0]["availableBytes"].as_u64().unwrap();
                    lab.holdfast(
                        node,
                        &format!("volume create filler --block --size {}", room >> 20 << 20),
                    )
                });
                std::thread::sleep(pause);
                eventually(|| lab.holdfast(node, "volume delete filler"));
            }
            Self::PowerCutTwice => {
                lab.run(&format!("node-stop {node}"));
                lab.run(&format!("node-boot {node}"));
                let wait = "until pgrep -f '^[a-z/]*holdfast node'; do sleep 0.05; done";
                lab.try_run(&["exec", node, "timeout", "180", "sh", "-c", wait], "").unwrap();
                // Recovery is short, so most of these waits are.
                std::thread::sleep(Duration::from_secs_f64(chance.f64().powi(3) * 4.0));
                Self::PowerCut.take_away(lab, node, writers, rings, Duration::ZERO);
            }
            Self::CutOff | Self::CutOffUntilLost | Self::PowerCut | Self::PowerCutUntilLost => {
                self.take_away(lab, node, writers, rings, pause);
            }
        }
    }

    fn take_away(
        self,
        lab: &Lab,
        node: &str,
        writers: &mut Writers,
        rings: &Rings,
        pause: Duration,
    ) {
        let is_for_long = matches!(self, Self::CutOffUntilLost | Self::PowerCutUntilLost);
        let has_power = matches!(self, Self::CutOff | Self::CutOffUntilLost);
        let [away, back] =
            if has_power { ["partition", "heal"] } else { ["node-stop", "node-start"] };
        lab.run(&format!("{away} {node}"));
        if is_for_long {
            writers.unpin();
        }
        let (began, mut owned) = (Instant::now(), BTreeSet::new());
        let (mut silent_since, mut is_lost) = (None::<Instant>, false);
        let mut look = || {
            owned.extend(writers.owned_by(node));
            let is_ready = lab.get(&format!("node/{node}"))["status"]["conditions"]
                .as_array()
                .unwrap()
                .iter()
                .any(|one| one["type"] == "Ready" && one["status"] == "True");
            let silence = silent_since.map(|since| since.elapsed().as_secs());
            // The looks are a second or two apart.
            is_lost |= silence >= Some(LOST_AFTER_SECONDS - 3);
            silent_since = if is_ready { None } else { silent_since.or(Some(Instant::now())) };
            std::thread::sleep(Duration::from_millis(500));
            (is_ready, silence)
        };
        let mut promotion = is_for_long.then_some(|| rings.promote());
        loop {
            let (_, silence) = look();
            if let Some(promote) = promotion.take_if(|_| silence > Some(3)) {
                promote();
            }
            if if is_for_long {
                silence > Some(LOST_AFTER_SECONDS + 8)
            } else {
                began.elapsed() > pause
            } {
                break;
            }
        }
        lab.run(&format!("{back} {node}"));
        eventually(|| check(look().0, "the node is not ready"));
        if is_lost {
            writers.note_loss(&owned);
        }
    }
}

fn is_up(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null()
        && pod["status"]["containerStatuses"][0]["state"]["running"].is_object()
}

/// The Pod is then replaced, since kubelet would wait ever longer to restart its container.
fn kill(lab: &Lab, selection: &str, is_meant: impl Fn(&Value) -> bool) {
    let pod = eventually(|| {
        let mut pods = lab.list(&format!("pods -n holdfast {selection}"));
        pods.retain(is_up);
        pods.sort_by_key(&is_meant);
        let pod = pods.pop().ok_or("none runs")?;
        lab.try_kill(&pod).map(|()| pod)
    });
    lab.run(&format!(
        "kubectl -n holdfast delete pod {} --grace-period=1 --wait=false --ignore-not-found",
        text(&pod["metadata"]["name"])
    ));
}
