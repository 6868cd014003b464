//! This module parses mount options. An option that affects the mount is applied or refused, and
//! never dropped.

use holdfast_host::mount::{Atime, Attributes, FilesystemOption, Flag};
use holdfast_host::mount_table::Mount;
use holdfast_model::text::excerpt;
use holdfast_model::{Access, Provisioning};

/// The CSI specification sets this limit.
const MAX_BYTES: usize = 4096;

/// Each row has a flag, the option that sets it and the option that clears it.
const FLAGS: [(Flag, &str, &str); 6] = [
    (Flag::ReadOnly, "ro", "rw"),
    (Flag::NoSetuid, "nosuid", "suid"),
    (Flag::NoDevices, "nodev", "dev"),
    (Flag::NoExec, "noexec", "exec"),
    (Flag::NoDirectoryAtime, "nodiratime", "diratime"),
    (Flag::NoSymlinks, "nosymfollow", "symfollow"),
];

/// The first name of each mode is the one that is stored.
const ATIMES: [(Atime, &str); 4] = [
    (Atime::Never, "noatime"),
    (Atime::Relative, "relatime"),
    (Atime::Strict, "strictatime"),
    (Atime::Relative, "atime"),
];

/// Messages name an option's key and never its value, which may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OptionError {
    #[error("the mount options take more than {MAX_BYTES} bytes; shorten them")]
    TooLarge,
    #[error("a mount option has an unclosed quote or a control character; correct it")]
    Malformed,
    #[error("the mount option {key:?} {reason}; remove it")]
    Refused { key: String, reason: &'static str },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Options {
    pub attributes: Attributes,
    pub filesystem: Vec<FilesystemOption>,
}

fn refused(key: &str, reason: &'static str) -> OptionError {
    OptionError::Refused { key: excerpt(key), reason }
}

fn reason_to_refuse(key: &str) -> Option<&'static str> {
    Some(match key {
        "bind" | "rbind" | "move" | "remount" | "loop" | "source" | "shared" | "rshared"
        | "slave" | "rslave" | "private" | "rprivate" | "unbindable" | "runbindable" => {
            "says how to mount, which Holdfast decides"
        }
        "noload" | "norecovery" | "nobarrier" | "sb" => "would put the volume's data at risk",
        "journal_dev" | "journal_path" | "logdev" | "rtdev" => "names a device outside the volume",
        "X-mount.mkdir" | "x-mount.mkdir" => return None,
        _ if key.starts_with("X-mount.") => "says how to mount, which Holdfast decides",
        _ => return None,
    })
}

/// For an option that only `mount(8)` and `fstab` read, returns the options that it implies.
fn implied_by_userspace_option(key: &str) -> Option<&'static [&'static str]> {
    Some(match key {
        "user" | "users" => &["noexec", "nosuid", "nodev"],
        "owner" | "group" => &["nosuid", "nodev"],
        "defaults" | "_netdev" | "nofail" | "auto" | "noauto" | "nouser" | "nousers"
        | "noowner" | "nogroup" | "comment" | "silent" | "loud" => &[],
        _ if key.starts_with("x-") || key.starts_with("X-") => &[],
        _ => return None,
    })
}

/// Splits the text at commas, except within quotes, as in SELinux's `context="a:b:c0,c1"`.
fn split(text: &str) -> Result<Vec<&str>, OptionError> {
    let mut quoted = false;
    let words = text.split(|letter| {
        quoted ^= letter == '"';
        letter == ',' && !quoted
    });
    let words: Vec<_> = words.map(str::trim).filter(|word| !word.is_empty()).collect();
    if quoted || words.iter().any(|word| word.contains(char::is_control)) {
        return Err(OptionError::Malformed);
    }
    Ok(words)
}

impl Options {
    /// Parses the options. If two disagree, the later one wins, as with `mount`.
    pub fn parse(texts: &[String], read_only: bool) -> Result<Self, OptionError> {
        if texts.iter().map(String::len).sum::<usize>() > MAX_BYTES {
            return Err(OptionError::TooLarge);
        }
        let mut options = Self::default();
        for text in texts {
            split(text)?.into_iter().try_for_each(|word| options.add(word))?;
        }
        if read_only {
            options.attributes.flags.insert(Flag::ReadOnly, true);
        }
        Ok(options)
    }

    fn add(&mut self, word: &str) -> Result<(), OptionError> {
        if let Some((flag, on, _)) = FLAGS.iter().find(|(_, on, off)| [*on, *off].contains(&word)) {
            self.attributes.flags.insert(*flag, word == *on);
        } else if let Some((atime, _)) = ATIMES.iter().find(|(_, name)| *name == word) {
            self.attributes.atime = Some(*atime);
        } else {
            let (key, value) = word.split_once('=').map_or((word, None), |(k, v)| (k, Some(v)));
            // `barrier=0` is another spelling of `nobarrier`.
            let plain = if word == "barrier=0" { "nobarrier" } else { key };
            if let Some(reason) = reason_to_refuse(plain) {
                return Err(refused(key, reason));
            }
            if let Some(implied) = implied_by_userspace_option(key) {
                return implied.iter().try_for_each(|word| self.add(word));
            }
            let value = value.map(|value| value.trim_matches('"').to_owned());
            self.filesystem.push(FilesystemOption { key: key.to_owned(), value });
        }
        Ok(())
    }

    pub fn check(&self, access: Access, provisioning: Provisioning) -> Result<(), OptionError> {
        if access == Access::Block
            && let Some(word) = self.words().iter().find(|word| *word != "ro")
        {
            return Err(refused(key_of(word), "is for filesystems, and this is a block volume"));
        }
        let discards = self.filesystem.iter().any(|option| option.key == "discard");
        if discards && provisioning == Provisioning::Thick {
            let reason = "needs provisioning=thin: a thick volume keeps its space";
            return Err(refused("discard", reason));
        }
        Ok(())
    }

    pub fn is_read_only(&self) -> bool {
        self.attributes.flags.get(&Flag::ReadOnly) == Some(&true)
    }

    pub fn filesystem_words(&self) -> Vec<String> {
        let word = |FilesystemOption { key, value }: &FilesystemOption| match value {
            Some(value) => format!("{key}={value}"),
            None => key.clone(),
        };
        self.filesystem.iter().map(word).collect()
    }

    /// Returns the options in a canonical form, which is equal for equivalent requests.
    pub fn words(&self) -> Vec<String> {
        let flags = FLAGS.iter().filter_map(|(flag, on, off)| {
            Some(if *self.attributes.flags.get(flag)? { *on } else { *off })
        });
        let atime = ATIMES.iter().find(|(atime, _)| Some(*atime) == self.attributes.atime);
        let mut words = self.filesystem_words();
        let named = flags.chain(atime.map(|(_, name)| *name)).filter(|word| *word != "rw");
        words.extend(named.map(str::to_owned));
        words.sort();
        words.dedup();
        words
    }

    /// Returns whether the kernel shows every flag that these options ask for.
    pub fn are_met_by(&self, mount: &Mount) -> bool {
        let flags_agree = FLAGS.iter().all(|(flag, on, _)| {
            self.attributes.flags.get(flag).is_none_or(|wanted| mount.has_flag(on) == *wanted)
        });
        let atime = match (mount.has_flag("noatime"), mount.has_flag("relatime")) {
            (true, _) => Atime::Never,
            (_, true) => Atime::Relative,
            _ => Atime::Strict,
        };
        flags_agree
            && mount.has_flag("ro") == self.is_read_only()
            && self.attributes.atime.is_none_or(|wanted| wanted == atime)
    }
}

pub(crate) fn key_of(word: &str) -> &str {
    word.split_once('=').map_or(word, |(key, _)| key)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(texts: &[&str]) -> Result<Options, OptionError> {
        Options::parse(&texts.iter().map(ToString::to_string).collect::<Vec<_>>(), false)
    }

    #[test]
    fn a_quoted_context_stays_one_option() {
        let options = parse(&["noatime,context=\"u:r:t:s0:c1,c2\", nodev"]).unwrap();
        assert_eq!(options.words(), ["context=u:r:t:s0:c1,c2", "noatime", "nodev"]);
        assert_eq!(options.filesystem.len(), 1);
    }

    #[test]
    fn spellings_of_one_request_compare_equal() {
        let words = |texts| parse(texts).unwrap().words();
        assert_eq!(words(&["nodev", "noatime"]), words(&["defaults,noatime", "ro,rw,nodev"]));
    }

    #[test]
    fn what_only_mount_reads_is_left_out_but_for_what_it_implies() {
        let words = |text| parse(&[text]).unwrap().words();
        assert!(words("_netdev,nofail,noauto,x-systemd.device-timeout=5,comment=a").is_empty());
        assert_eq!(words("user,exec"), ["exec", "nodev", "nosuid"]);
        parse(&["X-mount.subdir=a"]).unwrap_err();
    }

    #[test]
    fn what_is_unsafe_or_broken_is_refused_without_its_value() {
        for text in ["bind", "norecovery", "barrier=0", "logdev=hush", "context=\"hush", "a\0b"] {
            assert!(!parse(&[text]).unwrap_err().to_string().contains("hush"), "{text}");
        }
    }

    #[test]
    fn fuzzed_options_are_refused_or_mean_the_same_when_given_twice() {
        let samples = ["noatime,nodev,commit=30", "ro,context=\"a:b:c:s0:c1,c2\",sync"];
        holdfast_test_support::fuzz_text(&samples, |text| {
            let twice = || parse(&[text, text]).unwrap().words();
            parse(&[text])
                .inspect(|options| assert!(text.len() > 1000 || twice() == options.words()))
                .is_ok()
        });
    }
}
