//! This module reads the TOML config file.

use std::path::Path;

use holdfast_backup::RepositorySpec;
use holdfast_kubelet::Policy;
use holdfast_model::text::{self, BadValue, duration, size};
use holdfast_peer::agent::Limits;
use holdfast_pools::{Location, PoolSpec, Selector};
use toml::{Table, Value};

use super::Config;
use crate::values;

pub const MAX_BYTES: u64 = 256 << 10;
const TOP_KEYS: [&str; 14] = [
    "nodeId",
    "endpoint",
    "httpAddress",
    "peerAddress",
    "kubeletDir",
    "mountRoots",
    "ioCgroup",
    "stateDir",
    "logLevel",
    "logFormat",
    "mountRecovery",
    "moves",
    "backupRepositories",
    "pools",
];
const POOL_KEYS: [&str; 6] =
    ["location", "disks", "reserve", "overcommit", "quarantineFor", "keepMovedFor"];
const MOVE_KEYS: [&str; 2] = ["bandwidth", "atOnce"];
const REPOSITORY_KEYS: [&str; 3] = ["location", "secretDir", "bandwidth"];
const RECOVERY_KEYS: [&str; 3] = ["enabled", "gracePeriod", "drivers"];
const DISK_KEYS: [&str; 5] = ["path", "model", "minSize", "maxSize", "rotational"];

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("it is not text in UTF-8 or UTF-16; save it as UTF-8")]
    Encoding,
    #[error("line {number} is not TOML ({message}); correct {line:?}")]
    Syntax { number: usize, line: String, message: String },
    #[error("{at}: {bad}")]
    Value { at: String, bad: BadValue },
    #[error("{0} is given twice; give it once")]
    Twice(String),
    #[error("{at} must be {expected}")]
    MustBe { at: String, expected: &'static str },
}

fn must_be(at: &str, expected: &'static str) -> Problem {
    Problem::MustBe { at: at.to_owned(), expected }
}

type Result<T> = std::result::Result<T, Problem>;

/// Applies the file to `config`. Relative paths start from `base`, the file's directory.
pub fn apply(bytes: &[u8], base: &Path, config: &mut Config) -> Result<()> {
    let text = decode(bytes).ok_or(Problem::Encoding)?;
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let number = before.split('\n').count();
        let line = text::excerpt(text.lines().nth(number.saturating_sub(1)).unwrap_or_default());
        Problem::Syntax { number, line, message: error.message().to_owned() }
    })?;
    let path = |text: &str| values::path(text.trim(), Some(base));
    for Entry { key, at, value } in entries(&table, "", &TOP_KEYS)? {
        match key {
            "nodeId" => config.node_id = Some(scalar(&at, value, values::node_id)?),
            "endpoint" => config.endpoint = Some(scalar(&at, value, values::endpoint)?),
            "kubeletDir" => config.kubelet_directory = Some(scalar(&at, value, path)?),
            "httpAddress" => config.http_address = Some(scalar(&at, value, values::address)?),
            "peerAddress" => config.peer_address = Some(scalar(&at, value, values::address)?),
            "ioCgroup" => config.io_cgroup = Some(scalar(&at, value, path)?),
            "stateDir" => config.state_directory = Some(scalar(&at, value, path)?),
            "logLevel" => config.log_level = Some(scalar(&at, value, values::log_level)?),
            "logFormat" => config.log_format = Some(scalar(&at, value, values::log_format)?),
            "mountRoots" => config.mount_roots = list(&at, value, path)?,
            "mountRecovery" => config.mount_recovery = recovery(&at, value)?,
            "moves" => config.move_limits = move_limits(&at, value)?,
            "backupRepositories" => config.repositories = repositories(&at, value, base)?,
            _ => {
                let pools = section(&at, value, "made of sections such as [pools.default]")?;
                let pools = pools.iter().map(|(name, settings)| pool(name, settings, base));
                config.pools = pools.collect::<Result<_>>()?;
            }
        }
    }
    Ok(())
}

fn recovery(at: &str, value: &Value) -> Result<Policy> {
    let (mut policy, settings) = (Policy::default(), section(at, value, "a section")?);
    for Entry { key, at, value } in entries(settings, &format!("{at}."), &RECOVERY_KEYS)? {
        match key {
            "enabled" => policy.is_enabled = switch(&at, value)?,
            "gracePeriod" => policy.grace_period = scalar(&at, value, values::grace_period)?,
            _ => policy.drivers = list(&at, value, values::driver)?,
        }
    }
    Ok(policy)
}

fn move_limits(at: &str, value: &Value) -> Result<Limits> {
    let (mut limits, settings) = (Limits::default(), section(at, value, "a section")?);
    for Entry { key, at, value } in entries(settings, &format!("{at}."), &MOVE_KEYS)? {
        match key {
            "bandwidth" => limits.bandwidth = scalar(&at, value, values::bandwidth)?,
            _ => limits.moves_at_once = scalar(&at, value, values::moves_at_once)?,
        }
    }
    Ok(limits)
}

fn repositories(at: &str, value: &Value, base: &Path) -> Result<Vec<RepositorySpec>> {
    let mut all: Vec<RepositorySpec> = Vec::new();
    for (name, value) in
        section(at, value, "made of sections such as [backupRepositories.default]")?
    {
        let name =
            text::repository_name(name).map_err(|bad| Problem::Value { at: at.into(), bad })?;
        let at = format!("{at}.{name}");
        if all.iter().any(|earlier| earlier.name == name) {
            return Err(Problem::Twice(at));
        }
        let (mut spec, settings) =
            (RepositorySpec { name, ..Default::default() }, section(&at, value, "a section")?);
        let path = |text: &str| values::path(text.trim(), Some(base));
        // A location with a colon is a URL, which the repository's own code checks.
        let location = |text: &str| match text.contains(':') {
            true => Ok(text.to_owned()),
            false => path(text).map(|path| path.to_string_lossy().into_owned()),
        };
        for Entry { key, at, value } in entries(settings, &format!("{at}."), &REPOSITORY_KEYS)? {
            match key {
                "location" => spec.location = Some(scalar(&at, value, location)?),
                "secretDir" => spec.secret_directory = Some(scalar(&at, value, path)?),
                _ => spec.bandwidth = scalar(&at, value, values::bandwidth)?,
            }
        }
        all.push(spec);
    }
    Ok(all)
}

fn pool(name: &str, settings: &Value, base: &Path) -> Result<PoolSpec> {
    let name = text::pool_name(name).map_err(|bad| Problem::Value { at: "pools".into(), bad })?;
    let expected = "a section with a line such as location = \"file:/var/lib/holdfast\"";
    let at = format!("pools.{name}");
    let settings = entries(section(&at, settings, expected)?, &format!("{at}."), &POOL_KEYS)?;
    let location = settings.iter().find(|entry| entry.key == "location");
    let Entry { at, value, .. } = location.ok_or_else(|| must_be(&at, expected))?;
    let mut spec =
        PoolSpec::new(name, scalar(at, value, |text| values::location(text, Some(base)))?);
    for Entry { key, at, value } in &settings {
        match *key {
            "reserve" => spec.reserve = scalar(at, value, values::reserve)?,
            "disks" => match &mut spec.location {
                Location::Group { disks, .. } => *disks = Some(selector(at, value)?),
                Location::Directory(_) => {
                    return Err(must_be(at, "left out, unless the location is lvm:VG"));
                }
            },
            "overcommit" => spec.overcommit = scalar(at, value, values::overcommit)?,
            "quarantineFor" => spec.quarantine_for = scalar(at, value, duration::parse)?,
            "keepMovedFor" => spec.keep_moved_for = Some(scalar(at, value, duration::parse)?),
            _ => {}
        }
    }
    Ok(spec)
}

fn selector(at: &str, value: &Value) -> Result<Selector> {
    let expected = "a section with at least one of path, model, minSize, maxSize and rotational";
    let mut selector = Selector::default();
    for Entry { key, at, value } in
        entries(section(at, value, expected)?, &format!("{at}."), &DISK_KEYS)?
    {
        match key {
            "path" => selector.path = Some(scalar(&at, value, values::device_pattern)?),
            "model" => selector.model = Some(scalar(&at, value, values::pattern)?),
            "minSize" => selector.min_bytes = Some(scalar(&at, value, size::parse)?),
            "maxSize" => selector.max_bytes = Some(scalar(&at, value, size::parse)?),
            _ => selector.rotational = Some(switch(&at, value)?),
        }
    }
    if selector.min_bytes.zip(selector.max_bytes).is_some_and(|(min, max)| min > max) {
        return Err(must_be(&format!("{at}.minSize"), "no more than maxSize"));
    }
    if selector == Selector::default() { Err(must_be(at, expected)) } else { Ok(selector) }
}

/// Decodes UTF-8 or UTF-16, and accepts the byte order marks that Windows editors write.
fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks::<2>();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

struct Entry<'a> {
    key: &'static str,
    /// This is the key's full path, for error messages.
    at: String,
    value: &'a Value,
}

/// Returns the table's entries under their canonical keys. Keys ignore letter case, and may be
/// written like the flags: `node-id` for `nodeId`.
fn entries<'a>(table: &'a Table, prefix: &str, keys: &[&'static str]) -> Result<Vec<Entry<'a>>> {
    let mut found: Vec<Entry> = Vec::new();
    for (given, value) in table {
        let key = text::word(&given.replace(['-', '_'], ""), "a setting", keys).map_err(|bad| {
            Problem::Value { at: format!("{prefix}{}", text::excerpt(given)), bad }
        })?;
        let at = format!("{prefix}{key}");
        if found.iter().any(|earlier| earlier.key == key) {
            return Err(Problem::Twice(at));
        }
        found.push(Entry { key, at, value });
    }
    Ok(found)
}

fn section<'a>(at: &str, value: &'a Value, expected: &'static str) -> Result<&'a Table> {
    value.as_table().ok_or_else(|| must_be(at, expected))
}

fn switch(at: &str, value: &Value) -> Result<bool> {
    value.as_bool().map_or_else(|| scalar(at, value, values::switch), Ok)
}

/// Parses a list. A single value counts as a list of one.
fn list<T>(
    at: &str,
    value: &Value,
    parse: impl Fn(&str) -> std::result::Result<T, BadValue>,
) -> Result<Vec<T>> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().map(|one| scalar(at, one, &parse)).collect()
}

fn scalar<T>(
    at: &str,
    value: &Value,
    parse: impl Fn(&str) -> std::result::Result<T, BadValue>,
) -> Result<T> {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Integer(number) => number.to_string(),
        // A fraction of a byte is never meant, but `reserve = 0.1` might be read as one.
        Value::Float(number) if number.fract() == 0.0 => number.to_string(),
        _ => return Err(must_be(at, "text in quotes, or a whole number")),
    };
    parse(&text).map_err(|bad| Problem::Value { at: at.to_owned(), bad })
}

#[cfg(test)]
mod tests {
    use holdfast_pools::Reserve;

    use super::*;

    const EXAMPLE: &str = include_str!("../../examples/config.toml");

    fn read(bytes: &[u8]) -> Result<Config> {
        let mut config = Config::default();
        apply(bytes, Path::new("/etc/holdfast"), &mut config).map(|()| config)
    }

    #[test]
    fn every_setting_of_the_first_release_is_read() {
        let config = read(include_bytes!("../../tests/golden/first-release/config.toml")).unwrap();
        assert_eq!((config.pools.len(), config.mount_recovery.is_enabled), (2, false));
    }

    #[test]
    fn the_example_reads_the_same_however_it_is_saved() {
        let expected = read(EXAMPLE.as_bytes()).unwrap();
        assert_eq!(expected.pools[1].location, Location::Directory("/mnt/nvme/holdfast".into()));
        assert_eq!(expected.pools[1].reserve, Reserve::Bytes(20 << 30));
        let windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let respelt = EXAMPLE.replace("nodeId", "NODE_ID").replace("\"file:", "\" File: ");
        for bytes in [windows.as_bytes(), &utf16, respelt.as_bytes()] {
            assert_eq!(read(bytes).unwrap(), expected);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_place_and_its_fix() {
        for (text, message) in [
            ("nodeID = 'a'\nnode-id = 'b'", "nodeId is given twice"),
            ("iocgrop = '/x'", "did you mean \"ioCgroup\"?"),
            ("\n\nnodeId = n1", "line 3"),
            ("nodeId\u{a0}= 'a'", "correct \"nodeId\\u{a0}= 'a'\""),
            ("[pools.a]\nreserve = '1Gi'", "pools.a must be a section with a line such as"),
            ("[pools.a]\nlocation = 'lvm:--all'", "a volume group's name"),
            ("[pools.a]\nlocation = 'lvm:a'\ndisks = {}", "at least one of path"),
            ("[pools.a]\nlocation = 'lvm:a'\ndisks.path = 'sd*'", "did you mean \"/dev/sd*\"?"),
            ("[pools.a]\nlocation = 'file:/x'\ndisks.model = 'x'", "unless the location is lvm:VG"),
            ("[pools.a]\nlocation = '/x'", "did you mean \"file:/x\"?"),
            ("[pools.a]\nlocation = 'file:/x'\nreserve = '10g'", "pools.a.reserve: \"10g\""),
            ("[pools.a]\nlocation = 'file:/x'\nreserve = 0.1", "pools.a.reserve must be"),
            ("[pools.a]\nlocation = 'file:/x'\nkeepMovedFor = 7", "pools.a.keepMovedFor: \"7\""),
            ("moves.bandwidth = 200", "a size per second from 1M up"),
            ("moves.atOnce = 0", "moves.atOnce: \"0\""),
            ("moves.bandwith = '1Gi'", "did you mean \"bandwidth\"?"),
        ] {
            let error = read(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn fuzzed_files_are_refused_or_give_absolute_paths() {
        let lvm = "[pools.a]\nlocation = 'lvm:a'\nreserve = '5%'\novercommit = 2\ndisks = {path = '/dev/sd*', minSize = '1Gi'}";
        holdfast_test_support::fuzz(&[EXAMPLE, lvm], |bytes| {
            let is_absolute = |config: &Config| {
                config
                    .pools
                    .iter()
                    .filter_map(|pool| pool.location.directory())
                    .all(Path::is_absolute)
            };
            read(bytes).inspect(|config| assert!(is_absolute(config))).is_ok()
        });
    }
}
