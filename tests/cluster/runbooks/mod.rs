//! These tests run the commands of the README and of the runbooks, as those pages give them.

mod another_driver;
mod disk;
mod postgresql;

use std::fs;

use tempfile::TempDir;

use crate::lab::{Lab, ROOT};

/// An operator has a directory with a copy of the examples, and `kubectl holdfast`.
pub struct Operator<'a> {
    lab: &'a Lab,
    home: TempDir,
}

impl<'a> Operator<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let operator = Self { lab, home: tempfile::tempdir().unwrap() };
        operator.sh(&format!(
            "cp -r '{ROOT}/examples' '{ROOT}/charts' .; ln -s '{}' kubectl-holdfast
            sed -i s,busybox:1.37,localhost/busybox:lab, examples/*.yaml",
            env!("CARGO_BIN_EXE_holdfast")
        ));
        operator
    }

    fn edit(&self, file: &str, changes: &[(&str, &str)]) {
        let path = self.home.path().join(file);
        let edited = changes.iter().fold(fs::read_to_string(&path).unwrap(), |text, (old, new)| {
            assert!(text.contains(old), "{file} lacks {old}");
            text.replace(old, new)
        });
        fs::write(path, edited).unwrap();
    }

    fn try_sh(&self, script: &str) -> Result<String, String> {
        let script = format!("cd \"$0\"; PATH=$PATH:$0\n{script}");
        let home = self.home.path().to_str().unwrap();
        self.lab.try_run(&["exec", "control", "timeout", "400", "sh", "-ec", &script, home], "")
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|error| panic!("{script}: {error}"))
    }
}

/// Returns the first block of commands after these words.
pub fn commands_after<'a>(page: &'a str, words: &str) -> &'a str {
    let (_, rest) = page.split_once(words).unwrap_or_else(|| panic!("the page lacks {words:?}"));
    rest.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0
}
