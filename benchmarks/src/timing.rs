//! Samples, medians and the table that shows them.

use std::time::Instant;

use anyhow::Result;

/// Milliseconds, under names that keep the order in which they first came.
#[derive(Default)]
pub struct Samples(Vec<(&'static str, Vec<f64>)>);

impl Samples {
    pub fn time<T, E: Into<anyhow::Error>>(
        &mut self,
        name: &'static str,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        let began = Instant::now();
        let value = work().map_err(Into::into)?;
        let took = began.elapsed().as_secs_f64() * 1000.0;
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, times)) => times.push(took),
            None => self.0.push((name, vec![took])),
        }
        Ok(value)
    }

    pub fn medians(self) -> impl Iterator<Item = (&'static str, f64)> {
        self.0.into_iter().map(|(name, times)| (name, median(times)))
    }
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times.get(times.len() / 2).copied().unwrap_or(f64::NAN)
}

fn verdict(measured: f64, target: f64) -> &'static str {
    if measured <= target { "met" } else { "MISSED" }
}

pub fn limit_heading(title: &str) {
    println!("\n{title}\n{:<22}{:>12}{:>12}", "", "measured", "target");
}

pub fn limit_row(name: &str, measured: f64, target: f64, unit: &str) {
    println!(
        "{name:<22}{measured:>8.1} {unit:<3}{target:>8.0} {unit:<3}  {}",
        verdict(measured, target)
    );
}

pub fn heading(title: &str, base: &str, measured: &str) {
    println!("\n{title}\n{:<22}{base:>12}{measured:>12}{:>8}{:>8}", "", "ratio", "target");
}

pub fn row(name: &str, base: f64, measured: f64, target: f64) {
    let ratio = measured / base;
    let verdict = verdict(ratio, target);
    println!("{name:<22}{base:>9.2} ms{measured:>9.2} ms{ratio:>8.2}{target:>8.2}  {verdict}");
}
