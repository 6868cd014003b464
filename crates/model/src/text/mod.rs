//! These modules parse and print values as people write them.

pub mod duration;
pub mod size;
pub mod time;

pub(crate) const MAX_NAME_BYTES: usize = 128;

/// This error says that a text is not the expected kind of value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}{}", suggestion(.likely))]
pub struct BadValue {
    pub text: String,
    pub expected: String,
    pub likely: Option<String>,
}

impl BadValue {
    pub fn new(text: &str, expected: impl Into<String>) -> Self {
        Self { text: excerpt(text), expected: expected.into(), likely: None }
    }

    #[must_use]
    pub fn suggesting(self, likely: Option<String>) -> Self {
        Self { likely, ..self }
    }
}

fn suggestion(likely: &Option<String>) -> String {
    likely.as_ref().map(|likely| format!("; did you mean {likely:?}?")).unwrap_or_default()
}

/// Returns enough of a user's text to recognise it in a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(130) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Returns the choice that `text` is closest to, if it could be a misspelling of that.
pub fn nearest<'a>(text: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let text = excerpt(text.trim()).to_lowercase();
    let likeness = |choice: &str| {
        let choice = choice.to_lowercase();
        strsim::jaro_winkler(&text, &choice)
            + strsim::normalized_damerau_levenshtein(&text, &choice)
    };
    // The highest score is 2. A word with a third of its letters wrong still passes.
    const NEAR: f64 = 1.4;
    let near = choices.into_iter().filter(|choice| likeness(choice) >= NEAR);
    near.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Returns the error for a word that is none of many `choices`. It lists them only if none is near.
pub fn unknown_word(text: &str, what: &str, choices: &[&str]) -> BadValue {
    match nearest(text, choices.iter().copied()) {
        Some(likely) => BadValue::new(text, what).suggesting(Some(likely.to_owned())),
        None => BadValue::new(text, format!("{what} ({})", choices.join(", "))),
    }
}

/// Picks one of `choices`, whatever the letter case and the spaces around it.
pub fn word<'a>(text: &str, what: &str, choices: &[&'a str]) -> Result<&'a str, BadValue> {
    let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text.trim()));
    found.copied().ok_or_else(|| {
        BadValue::new(text, format!("{what} ({})", choices.join(", ")))
            .suggesting(nearest(text, choices.iter().copied()).map(str::to_owned))
    })
}

/// Checks a pool's name, and returns it in lower case.
pub fn pool_name(text: &str) -> Result<String, BadValue> {
    setting_name(text, "a pool's")
}

pub fn repository_name(text: &str) -> Result<String, BadValue> {
    // An address may have a password in it, so it is not repeated.
    let text = if text.contains([':', '/']) { "an address" } else { text };
    setting_name(text, "a repository's")
}

fn setting_name(text: &str, whose: &str) -> Result<String, BadValue> {
    let name = text.trim().to_ascii_lowercase();
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if name.len() > 63 || !starts_well || !name.bytes().all(allowed) {
        let expected =
            format!("{whose} name (a letter or digit, then up to 62 of those, -, _ or .)");
        return Err(BadValue::new(text, expected));
    }
    Ok(name)
}

/// Accepts any text that the CSI specification allows as a name.
pub fn check_volume_name(name: &str) -> Result<(), BadValue> {
    let banned = |letter: char| letter.is_control() && !"\t\n\r".contains(letter);
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(banned) {
        let expected = "a volume's name (1 to 128 bytes, with no control characters)";
        return Err(BadValue::new(name, expected));
    }
    Ok(())
}
