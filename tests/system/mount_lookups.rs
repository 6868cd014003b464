//! The mounts that the kernel gives for one path agree with its whole table.

use std::path::Path;

use holdfast_host::mount_table::MountTable;
use holdfast_host::processes::{self, View};

use crate::support::*;

const MOUNTS: &str = r#"
    cd "$1"; mkdir -p in/plain 'in/odd name' in/slave in/stacked in/parent in/hidden/below in/gone/x in/deleted
    mount -t tmpfs -o size=1m none in/plain; mount --make-shared in/plain
    mount -t tmpfs -o ro,nosuid,nodev,noexec,noatime,nodiratime,nosymfollow none 'in/odd name'
    mount --bind in/plain in/slave; mount --make-slave in/slave; mount -o remount,bind,strictatime in/slave
    touch in/device; mount --bind /dev/null in/device
    mount --bind in/gone/x in/deleted; mount --make-private in/deleted; rmdir in/gone/x
    mount -t tmpfs none in/stacked; mount -t tmpfs none in/stacked
    mount -t tmpfs none in/parent; mkdir in/parent/child; mount -t tmpfs none in/parent/child
    mount -t tmpfs none in/hidden/below; mount -t tmpfs none in/hidden; mkdir -p in/hidden/below/x
    mkdir -p in/plain/a/b; ln -s plain/a in/link"#;

/// Each path comes with whether a lookup is enough for it.
const PATHS: [(&str, bool); 13] = [
    ("plain", true),
    ("plain/a/b", true),
    ("plain/a/missing/too", true),
    ("odd name", true),
    ("slave", true),
    ("device", true),
    ("deleted", true),
    ("hidden/below/x", true),
    ("link", true),
    ("link/b", false),
    ("plain/a", false),
    ("stacked", false),
    ("parent", false),
];

fn has_statmount() -> bool {
    let release = sh("uname -r", &[]);
    let mut numbers = release.split(['.', '-']).map(|number| number.parse::<u32>().unwrap());
    (numbers.next(), numbers.next()) >= (Some(6), Some(11))
}

fn assert_agrees(near: &MountTable, whole: &MountTable, path: &Path, is_looked_up: bool) {
    if has_statmount() {
        assert_eq!(near.route(path), whole.route(path), "{path:?}");
        assert_eq!(near.iter().count() < whole.iter().count(), is_looked_up, "{path:?}");
    }
    let ids = |table: &MountTable| {
        let beneath = table.layers(path).into_iter().flat_map(|layer| table.children(layer));
        table.route(path).into_iter().chain(beneath).map(|mount| mount.id).collect::<Vec<_>>()
    };
    assert_eq!(ids(near), ids(whole), "{path:?}");
}

#[test]
fn a_lookup_gives_what_the_table_does_in_this_namespace_and_in_another() {
    isolated(|node| {
        sh(MOUNTS, &[&node.path("")]);
        let launcher = ["unshare", "--mount", "--propagation", "slave"];
        let other = Background::after(&launcher, "true", &[]);
        let theirs = |view| match view {
            View::Other(table) => table,
            View::Same | View::Hidden => panic!("{view:?}"),
        };
        for (name, is_looked_up) in PATHS {
            let (path, pid) = (node.path("in").join(name), other.0.id());
            let near = MountTable::around(&[&path]).unwrap();
            assert_agrees(&near, &MountTable::read().unwrap(), &path, is_looked_up);
            let near = theirs(processes::view_around(pid, &[&path]));
            assert_agrees(&near, &theirs(processes::view_of(pid)), &path, is_looked_up);

            // What is mounted at the path itself is no reason to read the whole table for these.
            let is_looked_up = is_looked_up || ["stacked", "parent"].contains(&name);
            let directory = path.parent().unwrap();
            let near = MountTable::above(&[&path]).unwrap();
            assert_agrees(&near, &MountTable::read().unwrap(), directory, is_looked_up);
            let near = theirs(processes::view_above(pid, &[&path]));
            assert_agrees(&near, &theirs(processes::view_of(pid)), directory, is_looked_up);
        }
    });
}
