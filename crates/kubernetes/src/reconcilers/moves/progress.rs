//! This module measures a move, and shows the same status on its claims, in events and in metrics.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::json;

use crate::api;
use crate::error::Result;
use crate::moves::{Phase, Plan, Request, Status};
use crate::reconcilers::context::Context;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const EVENT_INTERVAL: Duration = Duration::from_secs(15);

/// This is what a leader remembers of a move's progress. The next leader does without it.
#[derive(Default)]
pub struct Progress {
    /// This many bytes had been copied at this time.
    sample: Option<(Instant, u64)>,
    bytes_per_second: Option<u64>,
    left_bytes: Option<u64>,
    last_event: Option<Instant>,
}

impl Progress {
    /// Notes the figures. They change at most once a second, which limits the writes to the claims.
    pub fn measure(&mut self, copied_bytes: u64, left_bytes: u64) {
        if let Some((then, before)) = self.sample {
            if then.elapsed() < SAMPLE_INTERVAL && left_bytes > 0 {
                return;
            }
            let milliseconds = then.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
            let rate =
                copied_bytes.saturating_sub(before).saturating_mul(1000).checked_div(milliseconds);
            // The newest second has a third of the weight.
            let smooth = |rate: u64| {
                self.bytes_per_second
                    .map_or(rate, |old| (old / 3).saturating_mul(2).saturating_add(rate / 3))
            };
            self.bytes_per_second = rate.map(smooth).filter(|rate| *rate > 0 && left_bytes > 0);
        }
        (self.sample, self.left_bytes) = (Some((Instant::now(), copied_bytes)), Some(left_bytes));
    }

    pub async fn report(
        &mut self,
        cx: &Context,
        (plan, claims): (&Plan, &[PersistentVolumeClaim]),
        phase: Phase,
        message: Option<String>,
    ) -> Result<()> {
        let mut status = plan.status(phase, message);
        if phase != Phase::Switching {
            status.left_bytes = self.left_bytes.unwrap_or(u64::MAX).min(status.total_bytes);
            status.bytes_per_second = self.bytes_per_second;
            status.seconds_left =
                self.bytes_per_second.map(|rate| status.left_bytes.div_ceil(rate));
        }
        if self.last_event.is_none_or(|at| at.elapsed() > EVENT_INTERVAL) {
            self.last_event = Some(Instant::now());
            claims.iter().for_each(|claim| cx.events.normal(claim, "VolumeMoving", &status));
        }
        if let Some(first) = plan.members.first() {
            cx.gauges.moves.lock().insert(first.id, status.clone());
        }
        try_join_all(claims.iter().map(|claim| show(cx, claim, &status))).await.map(drop)
    }
}

/// Stores the status on the claim, unless it is there already.
pub async fn show(cx: &Context, claim: &PersistentVolumeClaim, status: &Status) -> Result<()> {
    if Status::of(claim).as_ref() != Some(status) {
        let annotations = json!({Status::ANNOTATION: serde_json::to_string(status)?});
        api::patch(&cx.claim_api(claim), claim, json!({"metadata": {"annotations": annotations}}))
            .await?;
    }
    Ok(())
}

/// Stores a move's last status on the claim, and removes the claim's request if it is this one.
pub async fn conclude(
    cx: &Context,
    claim: &PersistentVolumeClaim,
    request: &Request,
    status: &Status,
) -> Result<()> {
    let is_answered = Request::of(claim)
        .is_none_or(|own| (&own.node, &own.pool) == (&request.node, &request.pool));
    let mut annotations = if is_answered { Request::default().annotations() } else { json!({}) };
    annotations[Status::ANNOTATION] = json!(serde_json::to_string(status)?);
    let changes = json!({"metadata": {"annotations": annotations}});
    api::patch_if_unchanged(&cx.claim_api(claim), claim, changes).await?;
    match status.phase {
        Phase::Failed => cx.events.warning(claim, "VolumeMoveFailed", status),
        Phase::Cancelled => cx.events.normal(claim, "VolumeMoveCancelled", status),
        _ => {}
    }
    Ok(())
}
