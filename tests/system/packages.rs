//! Each package is installed outside the checkout, and mounts a volume.

use std::env;
use std::path::{Path, PathBuf};

use crate::support::*;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// `cargo xtask dist-test` gives the release's files. Otherwise they are made of the tests' binary.
fn release_files(node: &Node) -> PathBuf {
    env::var_os("HOLDFAST_TEST_DIST").map(PathBuf::from).unwrap_or_else(|| {
        let xtask =
            PathBuf::from(env::var_os("HOLDFAST_TEST_XTASK").expect("`cargo xtask` provides it"));
        sh(
            r#""$1" dist --output "$2" --binary "$3""#,
            &[&xtask, &node.path("dist"), &node.binary()],
        );
        node.path("dist")
    })
}

fn assert_keeps_data(node: &Node, prefix: &Path) {
    node.install(Some(&prefix.join("bin/holdfast")));
    assert_eq!(node.run("--version").trim(), concat!("holdfast ", env!("CARGO_PKG_VERSION")));
    node.run("volume create data --size 32Mi --mount here");
    let (id, written) = (node.id_of("data"), write_data(&node.path("here/file"), 1));
    ["volume unmount data", "volume mount data there"]
        .into_iter()
        .for_each(|words| _ = node.run(words));
    assert_eq!(checksum(&node.path("there/file")), written);
    ["volume unmount data", "volume delete data"].into_iter().for_each(|words| _ = node.run(words));
    node.assert_nothing_is_left(&id);
    node.install(None);
}

/// `installed_at` is where the prefix lies on a user's machine.
fn assert_is_complete(prefix: &Path, installed_at: &str) {
    let script = format!(
        r#"cd "$1"; bin/kubectl-holdfast --help | grep -q evacuate; cd share
        bash -ec '. bash-completion/completions/holdfast; complete -p holdfast'
        grep -q '^#compdef holdfast' zsh/*/_holdfast; grep -q undelete fish/*/holdfast.fish
        zgrep -q 'from.-backup' man/man1/holdfast-volume-create.1*
        zgrep -q 'to.-pool' man/man1/kubectl-holdfast-move.1*
        grep -q '^==== tokio v' doc/holdfast/third-party-licenses; grep -q Apache doc/holdfast/copyright
        cd holdfast; test -s examples/nomad/database.volume.hcl
        for job in node controller; do
            grep -q '"{installed_at}/bin/holdfast"' deploy/nomad/$job.nomad.hcl; test -s deploy/nomad/$job.policy.hcl
        done"#
    );
    sh(&format!("set -x; {script}"), &[prefix]);
}

#[test]
fn the_archive_and_the_debian_package_are_complete_and_mount_a_volume() {
    isolated(|node| {
        let (files, local, root) = (release_files(node), node.path("local"), node.path("root"));
        let checked = sh(r#"cd "$1"; sha256sum --check SHA256SUMS; ls | wc -l"#, &[&files]);
        assert!(checked.matches(": OK").count() == 4 && checked.ends_with("\n5"), "{checked}");

        let manual = include_str!("../../docs/installing.md");
        let unpack = manual.lines().find(|line| line.starts_with("tar ")).unwrap();
        let unpack = unpack.replace("/usr/local", "\"$2\"");
        sh(&format!(r#"cd "$1"; mkdir "$2"; {unpack}"#), &[&files, &local]);
        assert_is_complete(&local, "/usr/local");
        assert_keeps_data(node, &local);

        // With a copy of this machine's list of packages, dpkg checks the dependencies too.
        let dpkg = r#"dpkg --root="$2" --log=/dev/null --path-include='*'"#;
        let list = r#"cd "$2"; mkdir -p var/lib/dpkg; cp /var/lib/dpkg/status var/lib/dpkg"#;
        sh(
            &format!(r#"mkdir "$2"; {list}; {dpkg} --install "$1"/holdfast_*.deb"#),
            &[&files, &root],
        );
        assert_is_complete(&root.join("usr"), "/usr");
        assert_keeps_data(node, &root.join("usr"));
        sh(&format!("{dpkg} --purge holdfast"), &[&files, &root]);
        assert!(!root.join("usr").exists());
    });
}

#[test]
#[ignore = "it makes a release build; run `cargo xtask dist-test git`"]
fn cargo_installs_the_last_commit_from_a_git_url() {
    isolated(|node| {
        // The compiled dependencies of the checkout save most of the time.
        let target = Path::new(env!("CARGO_BIN_EXE_holdfast")).ancestors().nth(2).unwrap();
        let install = r#"cd /; "$1" install --locked --git "file://$2" holdfast --root "$3" --target-dir "$4""#;
        sh(install, &[env!("CARGO").as_ref(), CHECKOUT.as_ref(), &node.path("cargo"), target]);
        assert_keeps_data(node, &node.path("cargo"));
    });
}
