//! This module parses and prints durations, such as `90s`, `1h30m` and `7d`.

use std::time::Duration;

use super::BadValue;

const UNITS: [(&str, u64); 4] = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];
const MAX_DURATION: Duration = Duration::from_hours(3650 * 24);

pub fn parse(text: &str) -> Result<Duration, BadValue> {
    let trimmed = text.trim();
    let parsed = |text: &str| {
        // `5M` would be five months.
        let lower_case = text.len() <= 40 && !text.contains(char::is_uppercase);
        let duration = lower_case.then(|| humantime::parse_duration(text).ok()).flatten()?;
        (duration.subsec_nanos() == 0 && duration <= MAX_DURATION).then_some(duration)
    };
    parsed(trimmed).ok_or_else(|| {
        let guesses = [trimmed.to_lowercase().replace(',', "."), format!("{trimmed}s")];
        BadValue::new(text, "a duration in whole seconds up to 3650d, such as 90s, 5m or 7d")
            .suggesting(guesses.into_iter().find(|guess| parsed(guess).is_some()))
    })
}

/// Returns a short spelling in at most two units, such as `3m20s`.
pub fn rough(duration: Duration) -> String {
    let text = humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string();
    text.split(' ').take(2).collect()
}

/// Returns a spelling that [`parse`] turns back into the same duration.
pub fn exact(duration: Duration) -> String {
    let seconds = duration.as_secs();
    UNITS
        .iter()
        .filter(|(_, unit)| seconds > 0 && seconds.is_multiple_of(*unit))
        .find_map(|(name, unit)| Some(format!("{}{name}", seconds.checked_div(*unit)?)))
        .unwrap_or_else(|| "0".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_and_shown() {
        for (text, shown) in [("0", "0"), (" 1h30m ", "90m"), ("1.5h", "90m"), ("1week", "7d")] {
            assert_eq!(exact(parse(text).unwrap()), shown);
            assert_eq!(parse(shown), parse(text));
        }
    }

    #[test]
    fn what_could_be_misread_is_refused_with_the_likely_spelling() {
        for (text, likely) in
            [("5M", Some("5m")), ("300", Some("300s")), ("-5m", None), ("5ms", None), ("99y", None)]
        {
            assert_eq!(parse(text).unwrap_err().likely.as_deref(), likely, "{text}");
        }
    }

    #[test]
    fn fuzzed_durations_are_refused_or_read_back_the_same() {
        holdfast_test_support::fuzz_text(&["90s", "1h30m", "7d", "0"], |text| {
            parse(text).inspect(|span| assert_eq!(parse(&exact(*span)).unwrap(), *span)).is_ok()
        });
    }
}
