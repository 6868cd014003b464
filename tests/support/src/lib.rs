//! Seeded randomness for tests. They are short unless `cargo xtask soak` runs them.

mod fuzzing;
pub mod ring;

pub use fastrand::Rng;
pub use fuzzing::{fuzz, fuzz_text};

/// Holds the seed, in a soak.
pub const SOAK: &str = "HOLDFAST_SOAK";

fn seed() -> Option<u64> {
    std::env::var(SOAK).ok()?.parse().ok()
}

pub fn size(in_a_test: usize, in_a_soak: usize) -> usize {
    if seed().is_some() { in_a_soak } else { in_a_test }
}

/// Each `stream` has numbers of its own.
pub fn chance(stream: u64) -> Rng {
    Rng::with_seed(seed().unwrap_or(1).rotate_left(32) ^ stream)
}
