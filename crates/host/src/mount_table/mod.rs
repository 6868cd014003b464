//! This module parses and queries the kernel's mount table, `/proc/PID/mountinfo`.

pub(crate) mod lookup;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::step::step;
use crate::{BlockDevice, DeviceNumber, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub parent: u64,
    pub device: DeviceNumber,
    /// The mount shows this part of its filesystem.
    pub root: PathBuf,
    pub path: PathBuf,
    /// These options apply to this mount alone.
    pub flags: String,
    /// The mount propagates to and from this peer group.
    pub shared: Option<u64>,
    /// The mount only receives propagation from these peer groups.
    pub masters: Vec<u64>,
    pub filesystem: String,
    /// These options apply to all mounts of the filesystem.
    pub filesystem_options: String,
}

impl Mount {
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(',').any(|found| found == flag)
    }

    /// Returns whether the filesystem itself, and not just this mount, refuses writes. Holdfast
    /// makes only mounts read-only, so for a volume this means that the kernel stopped it.
    pub fn filesystem_has_stopped(&self) -> bool {
        let stopped = |option| matches!(option, "ro" | "emergency_ro" | "shutdown");
        self.device_file().is_none() && self.filesystem_options.split(',').any(stopped)
    }

    /// Returns whether the filesystem is of a kind that holds device files and never hangs.
    pub(crate) fn may_hold_devices(&self) -> bool {
        matches!(self.filesystem.as_str(), "devtmpfs" | "tmpfs")
    }

    /// Returns the name in `/dev`, if this may be a bind of a device file.
    pub fn device_file(&self) -> Option<&str> {
        let name = self.root.to_str()?.strip_prefix('/')?;
        (self.may_hold_devices() && !name.is_empty()).then_some(name)
    }

    /// Returns whether this mount shows the device's filesystem, or is a bind of its device file.
    pub fn shows(&self, device: &BlockDevice) -> bool {
        self.device == device.number || self.device_file() == Some(&device.name)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|byte| *byte == b' ');
        let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
        let number = |field: &[u8]| str::from_utf8(field).ok()?.parse::<u64>().ok();
        let (id, parent) = (number(fields.next()?)?, number(fields.next()?)?);
        let device = DeviceNumber::parse(str::from_utf8(fields.next()?).ok()?)?;
        let (root, path) = (parse_path(fields.next()?), parse_path(fields.next()?));
        let flags = text(fields.next()?);
        let (mut shared, mut masters) = (None, Vec::new());
        for field in fields.by_ref().take_while(|field| *field != b"-") {
            if let Some(group) = field.strip_prefix(b"shared:") {
                shared = Some(number(group)?);
            } else if let Some(group) =
                field.strip_prefix(b"master:").or_else(|| field.strip_prefix(b"propagate_from:"))
            {
                masters.push(number(group)?);
            }
        }
        let filesystem = text(fields.next()?);
        let filesystem_options = text(fields.nth(1)?);
        Some(Self {
            id,
            parent,
            device,
            root,
            path,
            flags,
            shared,
            masters,
            filesystem,
            filesystem_options,
        })
    }
}

fn parse_path(field: &[u8]) -> PathBuf {
    let mut rest = field.strip_suffix(b"//deleted").unwrap_or(field);
    let mut bytes = Vec::with_capacity(rest.len());
    while let Some((first, tail)) = rest.split_first() {
        let escape =
            tail.split_at_checked(3).filter(|_| *first == b'\\').and_then(|(code, tail)| {
                Some((u8::from_str_radix(str::from_utf8(code).ok()?, 8).ok()?, tail))
            });
        let (byte, tail) = escape.unwrap_or((*first, tail));
        bytes.push(byte);
        rest = tail;
    }
    OsString::from_vec(bytes).into()
}

#[derive(Clone, Debug, Default)]
pub struct MountTable {
    mounts: Vec<Mount>,
}

impl MountTable {
    /// Reads this process's mount table.
    pub fn read() -> Result<Self> {
        Self::read_unless(|| None)
    }

    /// Returns a table that may leave out every mount but those that lead to these paths, and those
    /// on or beneath the mounts at them. The node's other mounts add little to its cost.
    pub fn around(paths: &[&Path]) -> Result<Self> {
        Self::read_unless(|| lookup::around(paths))
    }

    /// Returns a table that may leave out every mount but those that lead to the directories of
    /// these paths.
    pub fn above(paths: &[&Path]) -> Result<Self> {
        Self::read_unless(|| lookup::above(paths))
    }

    fn read_unless(look_up: impl FnOnce() -> Option<Self>) -> Result<Self> {
        let path = Path::new("/proc/self/mountinfo");
        step("read", path, || look_up().map_or_else(|| Self::read_from(path), Ok))
    }

    pub(crate) fn read_from(path: &Path) -> io::Result<Self> {
        Self::parse(&std::fs::read(path)?)
    }

    /// Parses a table, and fails on any malformed line, since that line might be the one that
    /// matters.
    pub fn parse(text: &[u8]) -> io::Result<Self> {
        let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let mounts = lines.map(|line| {
            Mount::parse(line).ok_or_else(|| {
                io::Error::other(format!("not a mount: \"{}\"", line.escape_ascii()))
            })
        });
        Ok(Self { mounts: mounts.collect::<io::Result<_>>()? })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter()
    }

    pub fn index(&self) -> Index<'_> {
        let mut by_path: HashMap<_, Vec<_>> = HashMap::new();
        self.iter().for_each(|mount| by_path.entry(mount.path.as_path()).or_default().push(mount));
        Index { by_id: self.iter().map(|mount| (mount.id, mount)).collect(), by_path }
    }

    pub fn by_id(&self, id: u64) -> Option<&Mount> {
        self.iter().find(|mount| mount.id == id)
    }

    /// Returns the mounts that a lookup of `path` goes through, outermost first. Mounts that others
    /// hide are not among them.
    pub fn route(&self, path: &Path) -> Vec<&Mount> {
        let prefixes: HashMap<u64, &Mount> = self
            .iter()
            .filter(|mount| path.starts_with(&mount.path))
            .map(|mount| (mount.id, mount))
            .collect();
        let mut route: Vec<&Mount> = Vec::new();
        // The bound only matters for a table that changed while it was read.
        while route.len() < prefixes.len() {
            let follows = |mount: &&&Mount| match route.last() {
                Some(last) => mount.parent == last.id && mount.id != last.id,
                None => mount.parent == mount.id || !prefixes.contains_key(&mount.parent),
            };
            let nearest = |mount: &&&Mount| (mount.path.as_os_str().len(), mount.id);
            let Some(next) = prefixes.values().filter(follows).min_by_key(nearest) else { break };
            route.push(next);
        }
        route
    }

    /// Returns the mount that `path` lies in.
    pub fn covering(&self, path: &Path) -> Option<&Mount> {
        self.route(path).pop()
    }

    /// Returns the mounts that are stacked at exactly `path`, lowest first.
    pub fn layers(&self, path: &Path) -> Vec<&Mount> {
        self.route(path).into_iter().filter(|mount| mount.path == path).collect()
    }

    /// Returns the filesystem that a mount is attached to, and the directory within it. A mount and
    /// its copies in other namespaces have these in common, whatever their paths are.
    pub fn mount_point_of(&self, mount: &Mount) -> Option<(DeviceNumber, PathBuf)> {
        let parent = self.by_id(mount.parent)?;
        Some((parent.device, parent.root.join(mount.path.strip_prefix(&parent.path).ok()?)))
    }

    pub fn children(&self, parent: &Mount) -> impl Iterator<Item = &Mount> {
        let id = parent.id;
        self.iter().filter(move |mount| mount.parent == id && mount.id != id)
    }
}

/// An index answers each query in a time that does not grow with the table. It does not tell hidden
/// mounts from visible ones.
pub struct Index<'a> {
    by_id: HashMap<u64, &'a Mount>,
    by_path: HashMap<&'a Path, Vec<&'a Mount>>,
}

impl<'a> Index<'a> {
    pub fn by_id(&self, id: u64) -> Option<&'a Mount> {
        self.by_id.get(&id).copied()
    }

    pub fn parent(&self, mount: &Mount) -> Option<&'a Mount> {
        self.by_id(mount.parent).filter(|parent| parent.id != mount.id)
    }

    /// Returns the mounts at `path`, in the order in which they were mounted.
    pub fn at(&self, path: &Path) -> impl DoubleEndedIterator<Item = &'a Mount> + use<'a, '_> {
        self.by_path.get(path).into_iter().flatten().copied()
    }

    pub fn lowest_at(&self, path: &Path) -> Option<&'a Mount> {
        self.at(path).next()
    }

    /// Returns the latest of the deepest mounts that contain `path`.
    pub fn covering(&self, path: &Path) -> Option<&'a Mount> {
        path.ancestors().find_map(|above| self.at(above).next_back())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TABLE: &str = "\
1 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
2 1 0:5 / /a/hidden rw - tmpfs none rw
3 1 0:6 / /a rw master:4 propagate_from:2 - tmpfs  rw
4 3 0:7 /loop9//deleted /a/my\\040file ro,nosuid shared:7 master:3 - devtmpfs udev rw
5 4 0:8 / /a/my\\040file rw - tmpfs none rw
";

    fn ids(mounts: Vec<&Mount>) -> Vec<u64> {
        mounts.into_iter().map(|mount| mount.id).collect()
    }

    #[test]
    fn escapes_deletion_marks_and_propagation_are_read() {
        let table = MountTable::parse(TABLE.as_bytes()).unwrap();
        let bind = table.by_id(4).unwrap();
        assert_eq!(bind.path, Path::new("/a/my file"));
        assert_eq!(bind.device_file(), Some("loop9"));
        assert_eq!((bind.shared, &bind.masters[..]), (Some(7), &[3][..]));
        assert!(bind.has_flag("ro") && !bind.has_flag("suid"));
        assert_eq!(table.by_id(3).unwrap().masters, [4, 2]);
    }

    #[test]
    fn a_walk_skips_hidden_mounts_and_climbs_layers() {
        let table = MountTable::parse(TABLE.as_bytes()).unwrap();
        assert_eq!(ids(table.route(Path::new("/a/hidden/x"))), [1, 3]);
        assert_eq!(ids(table.route(Path::new("/ab"))), [1]);
        assert_eq!(ids(table.layers(Path::new("/a/my file"))), [4, 5]);
        assert!(table.layers(Path::new("/a/hidden")).is_empty());
    }

    #[test]
    fn a_truncated_line_is_refused() {
        assert!(MountTable::parse(b"1 1 8:1 / / rw shared:1").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_name_survives_the_kernels_escaping(name in prop::collection::vec(1u8.., 1..40)) {
            let name: Vec<u8> = name.into_iter().filter(|byte| *byte != b'/').collect();
            let escaped = name.iter().flat_map(|byte| match byte {
                b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
                _ => vec![*byte],
            });
            let parsed = parse_path(&escaped.collect::<Vec<_>>());
            prop_assert_eq!(parsed.into_os_string().into_vec(), name);
        }

        #[test]
        fn a_damaged_table_is_refused_or_keeps_every_line(at in 0..TABLE.len(), noise: Vec<u8>) {
            let text = [&TABLE.as_bytes()[..at], &noise[..noise.len().min(4)]].concat();
            let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).count();
            prop_assert!(MountTable::parse(&text).ok().is_none_or(|table| table.iter().count() == lines));
        }

        #[test]
        fn a_walk_ends_whatever_the_parents_are(parents in prop::collection::vec(0u8..6, 6)) {
            let lines = parents.iter().enumerate();
            let text: String =
                lines.map(|(id, up)| format!("{id} {up} 0:1 / /a rw - tmpfs x rw\n")).collect();
            let table = MountTable::parse(text.as_bytes()).unwrap();
            prop_assert!(table.route(Path::new("/a")).len() <= parents.len());
        }
    }

    #[test]
    fn fuzzed_tables_are_refused_or_give_routes_that_end() {
        let sample = "1 1 8:1 / / rw shared:1 - ext4 /dev/a rw\n2 1 7:1 /x /a\\040b ro master:1 - xfs /dev/b ro\n3 2 0:5 / /a\\040b rw - tmpfs  rw\n";
        holdfast_test_support::fuzz(&[sample], |bytes| {
            let Ok(table) = MountTable::parse(bytes) else { return false };
            assert!(
                table.iter().all(|mount| table.route(&mount.path).len() <= table.iter().count())
            );
            true
        });
    }
}
