//! Seeded randomness for tests. They are short unless `cargo xtask soak` runs them.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use fastrand::Rng;

/// Holds the seed, in a soak.
pub const SOAK: &str = "HOLDFAST_SOAK";

/// What parsers tend to stumble over.
const AWKWARD: [&str; 24] = [
    "0",
    "-1",
    "1e999",
    "18446744073709551616",
    "9223372036854775807",
    ".",
    ",",
    "=",
    "\"",
    "'",
    "\\",
    "\\040",
    "\0",
    "\r\n",
    " ",
    "\u{feff}",
    "é",
    "İ",
    "\u{202e}",
    "null",
    "[]",
    "{}",
    "%",
    "/..",
];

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

/// Gives `read` the samples, and then mutations of them. It tells whether it accepts its input, and
/// what it accepts is mutated further, so that the inputs stay near what the parser understands.
pub fn fuzz(samples: &[&str], mut read: impl FnMut(&[u8]) -> bool) {
    let mut known: Vec<_> = samples.iter().map(|sample| sample.as_bytes().to_vec()).collect();
    assert!(known.iter().all(|sample| read(sample)), "a sample is refused");
    let mut chance = chance(0);
    for _ in 0..size(2_000, 100_000) {
        let mut input = chance.choice(&known).cloned().unwrap_or_default();
        let other = chance.choice(&known).cloned().unwrap_or_default();
        (0..chance.usize(1..4)).for_each(|_| mutate(&mut chance, &mut input, &other));
        match catch_unwind(AssertUnwindSafe(|| read(&input))) {
            Ok(true) if known.len() < 4096 && input.len() < 4096 => known.push(input),
            Ok(_) => {}
            Err(panic) => {
                eprintln!("the input was {:?}", input.escape_ascii().to_string());
                resume_unwind(panic);
            }
        }
    }
}

/// As [`fuzz`], for a parser that is only ever given text.
pub fn fuzz_text(samples: &[&str], mut read: impl FnMut(&str) -> bool) {
    fuzz(samples, |bytes| read(&String::from_utf8_lossy(bytes)));
}

fn mutate(chance: &mut Rng, input: &mut Vec<u8>, other: &[u8]) {
    let mut part = |length: usize| {
        let start = chance.usize(..=length);
        let longest = if chance.bool() { 2 } else { 40 };
        start..start.saturating_add(chance.usize(..longest)).min(length)
    };
    let (place, borrowed) = (part(input.len()), part(other.len()));
    let replacement = match chance.u8(..6) {
        0 => Vec::new(),
        1 => vec![chance.u8(..)],
        2 => chance.digit(10).to_string().repeat(chance.usize(1..24)).into_bytes(),
        3 => other[borrowed].to_vec(),
        _ => chance.choice(AWKWARD).unwrap_or_default().into(),
    };
    input.splice(place, replacement);
}
