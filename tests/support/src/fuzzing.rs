//! A fuzz test gets seeded mutations of its samples or, with the feature `guided`, inputs from AFL++.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::{Rng, chance, size};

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

/// Gives `read` the samples, and then mutations of them. It tells whether it accepts its input, and
/// what it accepts is mutated further, so that the inputs stay near what the parser understands.
///
/// `cargo xtask soak` finds the test by its name, which must begin with `fuzzed_`.
pub fn fuzz(samples: &[impl AsRef<[u8]>], mut read: impl FnMut(&[u8]) -> bool) {
    let is_found = std::thread::current().name().is_some_and(|name| name.contains("::fuzzed_"));
    assert!(is_found || cfg!(feature = "guided"), "the test's name must begin with fuzzed_");
    let mut known: Vec<_> = samples.iter().map(|sample| sample.as_ref().to_vec()).collect();
    assert!(known.iter().all(|sample| read(sample)), "a sample is refused");
    #[cfg(feature = "guided")]
    guide(&known, &mut read);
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

/// Writes the samples to a directory for AFL++ if one is named, and otherwise reads its inputs.
#[cfg(feature = "guided")]
fn guide(samples: &[Vec<u8>], read: &mut dyn FnMut(&[u8]) -> bool) {
    if let Some(directory) = std::env::var_os("HOLDFAST_FUZZ_SAMPLES") {
        for (number, sample) in samples.iter().enumerate() {
            let path = std::path::Path::new(&directory).join(number.to_string());
            assert!(std::fs::write(path, sample).is_ok(), "cannot write to {directory:?}");
        }
    } else {
        let mut read = AssertUnwindSafe(read);
        afl::fuzz(true, move |input| _ = (*read)(input));
    }
    std::process::exit(0);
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
