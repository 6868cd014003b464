//! These settings limit what copies between nodes may cost a node.

use std::num::NonZeroU32;

use async_speed_limit::Limiter;

use crate::proto::Piece;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// All copies together send at most this many bytes a second, and receive as many.
    pub bandwidth: Option<u64>,
    /// The controller plans at most this many moves that begin or end on the node.
    pub moves_at_once: NonZeroU32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bandwidth: None, moves_at_once: NonZeroU32::MIN.saturating_add(1) }
    }
}

/// The copies of one direction share a throttle.
#[derive(Clone)]
pub(super) struct Throttle(Option<Limiter>);

impl Throttle {
    pub fn new(limits: Limits) -> Self {
        Self(limits.bandwidth.map(|bytes| Limiter::new(bytes as f64)))
    }

    /// Blocks until the piece is within the limit.
    pub fn pass(&self, piece: &Piece) {
        if let Some(limiter) = &self.0 {
            limiter.blocking_consume(piece.data.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    /// A slow machine can only make this test pass, since it sets no upper bound.
    #[test]
    fn copies_that_share_a_throttle_stay_within_its_bandwidth_together() {
        let throttle = Throttle::new(Limits { bandwidth: Some(4_000_000), ..Limits::default() });
        let piece = Piece { data: vec![0; 100_000].into(), ..Piece::default() };
        let began = Instant::now();
        std::thread::scope(|scope| {
            for throttle in [throttle.clone(), throttle] {
                let piece = &piece;
                scope.spawn(move || (0..10).for_each(|_| throttle.pass(piece)));
            }
        });
        assert!(began.elapsed() > Duration::from_millis(380), "{:?}", began.elapsed());
    }
}
