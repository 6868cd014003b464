//! This module parses a repository's location, as restic spells it.

use std::fmt;
use std::path::PathBuf;

use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Directory(PathBuf),
    /// The endpoint has a scheme. The prefix has no slash at either end.
    Bucket {
        endpoint: String,
        bucket: String,
        prefix: String,
    },
}

/// The text is never repeated, since a mistaken one may have a password in it.
fn bad(problem: &str) -> Error {
    Error::Setting(format!(
        "RESTIC_REPOSITORY {problem}; give a directory, or s3:https://HOST/BUCKET/PREFIX"
    ))
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let scheme = text.split_once(':').filter(|(scheme, _)| !scheme.contains('/'));
        let path = match scheme {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => return Self::bucket(rest),
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("local") => path,
            Some(_) => return Err(bad("is of a kind that Holdfast does not have")),
            None => text,
        };
        std::path::absolute(path).map(Self::Directory).map_err(|_| bad("is empty"))
    }

    fn bucket(text: &str) -> Result<Self> {
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) => (scheme.to_ascii_lowercase(), rest),
            None => ("https".to_owned(), text.trim_start_matches("//")),
        };
        let mut parts = rest.split('/').filter(|part| !part.is_empty());
        let is_plain = |part: &&str, more: &str| {
            part.chars().all(|letter| letter.is_ascii_alphanumeric() || more.contains(letter))
        };
        if rest.contains('@') {
            return Err(bad("has keys in it, which belong in the variables AWS_*"));
        }
        let host = parts.next().filter(|host| is_plain(host, "-_.:[]"));
        let host = host.filter(|_| ["http", "https"].contains(&&*scheme));
        let endpoint = format!("{scheme}://{}", host.ok_or_else(|| bad("names no server"))?);
        reqwest::Url::parse(&endpoint).map_err(|_| bad("names no server"))?;
        let bucket = parts.next().filter(|bucket| is_plain(bucket, "-_."));
        let bucket = bucket.ok_or_else(|| bad("names no bucket"))?.to_owned();
        Ok(Self::Bucket { endpoint, bucket, prefix: parts.collect::<Vec<_>>().join("/") })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Directory(path) => write!(formatter, "{path:?}"),
            Self::Bucket { endpoint, bucket, prefix } => {
                write!(formatter, "s3:{endpoint}/{bucket}/{}", prefix.escape_debug())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restics_spellings_are_understood() {
        for (text, shown) in [
            ("s3:s3.example.org/bucket", "s3:https://s3.example.org/bucket/"),
            (" S3:HTTP://[::1]:9000/bucket/a//b/ ", "s3:http://[::1]:9000/bucket/a/b"),
            ("s3://host/bucket/a", "s3:https://host/bucket/a"),
            ("local:/srv/a b", "\"/srv/a b\""),
            ("/srv/12:00", "\"/srv/12:00\""),
        ] {
            assert_eq!(Location::parse(text).unwrap().to_string(), shown);
        }
    }

    #[test]
    fn a_refusal_never_repeats_the_text() {
        let texts = [
            "rest:https://u:hunter2@h/",
            "s3:https://u:hunter2/x@h/b",
            "s3:hunter2",
            "s3:h:hunter2/b",
        ];
        for text in texts {
            assert!(!Location::parse(text).unwrap_err().to_string().contains("hunter2"));
        }
    }

    #[test]
    fn fuzzed_locations_are_refused_or_show_no_keys() {
        holdfast_test_support::fuzz_text(&["s3:http://h:1/b/p", "/d"], |text| {
            let has_keys = |place: &Location| {
                matches!(place, Location::Bucket { .. }) && place.to_string().contains('@')
            };
            Location::parse(text).inspect(|place| assert!(!has_keys(place))).is_ok()
        });
    }
}
