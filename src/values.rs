//! This module parses the values of settings, in the same way for a flag and for the config file.

use std::net::{SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};

use holdfast_model::text::{self, BadValue, size};
use holdfast_pools::{Location, Overcommit, Reserve};

type Result<T> = std::result::Result<T, BadValue>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Json,
    Text,
}

/// Returns an absolute path. A relative one starts from `base` if that is given, and otherwise from
/// the working directory.
pub fn path(text: &str, base: Option<&Path>) -> Result<PathBuf> {
    let bad = || BadValue::new(text, "a path (write the home directory out; ~ is not expanded)");
    if text.is_empty() || text.starts_with('~') || text.contains('\0') {
        return Err(bad());
    }
    let joined = base.map_or_else(|| PathBuf::from(text), |base| base.join(text));
    Ok(std::path::absolute(joined).map_err(|_| bad())?.components().collect())
}

pub fn location(text: &str, base: Option<&Path>) -> Result<Location> {
    let bad = || BadValue::new(text, "a pool's location, such as file:/var/lib/holdfast or lvm:VG");
    let Some((kind, target)) = text.split_once(':') else {
        return Err(bad().suggesting(Some(format!("file:{}", text.trim()))));
    };
    if text::word(kind, "a kind of pool", &["file", "lvm"])? == "lvm" {
        return Ok(Location::Group { name: group_name(target)?, disks: None });
    }
    Ok(Location::Directory(path(target.trim(), base).map_err(|_| bad())?))
}

/// Parses a volume group's name. Its length is limited because a volume's device-mapper name must
/// hold it, with each hyphen doubled, in 127 bytes.
fn group_name(text: &str) -> Result<String> {
    let name = text.trim().trim_start_matches("/dev/");
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "+_.-".contains(letter);
    if !name.chars().all(is_plain)
        || name.starts_with(['-', '.'])
        || !(1..=48).contains(&name.replace('-', "--").len())
    {
        return Err(BadValue::new(
            text,
            "a volume group's name: up to 48 letters, digits and + _ . -, with - counted twice",
        ));
    }
    Ok(name.to_owned())
}

pub fn pattern(text: &str) -> Result<glob::Pattern> {
    match glob::Pattern::new(text.trim()) {
        Ok(pattern) if !pattern.as_str().is_empty() && !text.contains("**") => Ok(pattern),
        _ => Err(BadValue::new(text, "a pattern with *, ? or [...], such as Samsung*")),
    }
}

pub fn device_pattern(text: &str) -> Result<glob::Pattern> {
    if text.trim().starts_with("/dev/") {
        return pattern(text);
    }
    Err(BadValue::new(text, "a pattern of paths in /dev, such as /dev/nvme*n1")
        .suggesting(Some(format!("/dev/{}", text.trim()))))
}

pub fn grace_period(text: &str) -> Result<std::time::Duration> {
    let period = text::duration::parse(text)?;
    if period.as_secs() == 0 {
        return Err(BadValue::new(text, "a duration of 1s or more"));
    }
    Ok(period)
}

pub fn driver(text: &str) -> Result<String> {
    if !holdfast_kubelet::is_driver_name(text.trim()) {
        return Err(BadValue::new(
            text,
            "a CSI driver's name, as `kubectl get csidrivers` shows it",
        ));
    }
    Ok(text.trim().to_owned())
}

pub fn claim(text: &str) -> Result<(String, String)> {
    let is_valid = |part: &str| (1..=253).contains(&part.len());
    match text.trim().split_once('/') {
        Some((namespace, name)) if is_valid(namespace) && is_valid(name) => {
            Ok((namespace.to_owned(), name.to_owned()))
        }
        _ => Err(BadValue::new(text, "a claim, as NAMESPACE/NAME")),
    }
}

pub fn switch(text: &str) -> Result<bool> {
    Ok(text::word(text, "one of", &["true", "false"])? == "true")
}

pub fn pool(text: &str) -> Result<(String, Location)> {
    let Some((name, target)) = text.split_once('=') else {
        let expected =
            "NAME=file:DIR or NAME=lvm:VG (to choose a volume's pool, use --parameter pool=NAME)";
        return Err(BadValue::new(text, expected));
    };
    Ok((text::pool_name(name)?, location(target, None)?))
}

pub fn reserve(text: &str) -> Result<Reserve> {
    let Some(number) = text.trim().strip_suffix('%') else {
        return size::parse(text).map(Reserve::Bytes);
    };
    let percent = number.trim().parse().ok().filter(|percent| *percent < 100);
    percent.map(Reserve::Percent).ok_or_else(|| BadValue::new(text, "a whole percentage below 100"))
}

pub fn overcommit(text: &str) -> Result<Overcommit> {
    let ratio = text.trim().parse().ok().and_then(Overcommit::new);
    ratio.ok_or_else(|| BadValue::new(text, "a whole number from 1 (off) to 1000"))
}

/// Returns bytes a second, or `None` for no limit. At less than the minimum, one piece of a copy
/// would take over a second.
pub fn bandwidth(text: &str) -> Result<Option<u64>> {
    if text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(None);
    }
    let bytes =
        size::parse(text.trim().trim_end_matches("/s")).ok().filter(|bytes| *bytes >= 1_000_000);
    bytes.map(Some).ok_or_else(|| {
        BadValue::new(text, "a size per second from 1M up, such as 200Mi, or unlimited")
    })
}

pub fn moves_at_once(text: &str) -> Result<std::num::NonZeroU32> {
    text.trim().parse().map_err(|_| BadValue::new(text, "a whole number from 1 up"))
}

pub fn endpoint(text: &str) -> Result<PathBuf> {
    let trimmed = text.trim();
    let target = match trimmed.split_once(':') {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("unix") => {
            rest.strip_prefix("//").unwrap_or(rest)
        }
        _ => trimmed,
    };
    if !target.starts_with('/') {
        return Err(BadValue::new(text, "a Unix socket, such as unix:///run/holdfast/csi.sock"));
    }
    path(target, None)
}

pub fn node_id(text: &str) -> Result<String> {
    let id = text.trim();
    if id.is_empty() || id.len() > 256 || id.contains(char::is_control) {
        return Err(BadValue::new(text, "a node's name (1 to 256 bytes)"));
    }
    Ok(id.to_owned())
}

pub fn address(text: &str) -> Result<SocketAddr> {
    let trimmed = text.trim();
    // An IPv4 address may be in brackets, so that a template can write `[IP]:PORT` for either
    // family.
    let unbracketed = |_| {
        trimmed.replacen('[', "", 1).replacen("]:", ":", 1).parse::<SocketAddrV4>().map(Into::into)
    };
    trimmed.parse().or_else(unbracketed).map_err(|_| {
        let port = trimmed.rsplit(':').next().and_then(|port| port.parse::<u16>().ok());
        BadValue::new(text, "an IP address and a port")
            .suggesting(port.map(|port| format!("127.0.0.1:{port}")))
    })
}

pub fn log_level(text: &str) -> Result<tracing::Level> {
    let level = text::word(text, "a log level", &["error", "warn", "info", "debug"])?;
    level.parse().map_err(|_| BadValue::new(text, "a log level"))
}

pub fn log_format(text: &str) -> Result<LogFormat> {
    let format = text::word(text, "a log format", &["json", "text"])?;
    Ok(if format == "json" { LogFormat::Json } else { LogFormat::Text })
}
