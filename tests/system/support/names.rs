//! The names that programs rely on, one to a line, and those that the first release had.
//!
//! The cluster tests use this file too.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// The checkout of the first release that `cargo xtask upgrade-test` has built.
pub fn released_checkout() -> PathBuf {
    std::env::var_os("HOLDFAST_TEST_RELEASED").expect("run `cargo xtask upgrade-test`").into()
}

pub fn released_binary() -> PathBuf {
    released_checkout().join("holdfast.stripped")
}

#[derive(Default)]
pub struct Names(pub BTreeSet<String>);

impl Names {
    /// Adds the path of every field, and for one that has a value, its type too.
    pub fn add_fields(&mut self, path: &str, value: &Value) {
        self.0.insert(format!("json {path}"));
        let kind = match value {
            Value::Null => return,
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(items) => {
                return items.iter().for_each(|item| self.add_fields(&format!("{path}[]"), item));
            }
            Value::Object(fields) => {
                return fields
                    .iter()
                    .for_each(|(key, field)| self.add_fields(&format!("{path}.{key}"), field));
            }
        };
        self.0.insert(format!("json {path} {kind}"));
    }

    /// Adds each metric's type, and each of its labels.
    pub fn add_metrics(&mut self, exposition: &str) {
        for line in exposition.lines() {
            self.0.extend(line.strip_prefix("# TYPE ").map(|metric| format!("metric {metric}")));
            if let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
                let keys = labels.split(',').filter_map(|label| label.split_once("=\""));
                self.0.extend(keys.map(|(key, _)| format!("metric {name} label {key}")));
            }
        }
    }

    fn released(file: &str) -> String {
        let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/first-release");
        fs::read_to_string(golden.join(file)).unwrap()
    }

    #[track_caller]
    pub fn assert_include_released(&self, file: &str) {
        let released = Self::released(file);
        let gone: Vec<_> = released.lines().filter(|name| !self.0.contains(*name)).collect();
        assert!(
            gone.is_empty() && !released.is_empty(),
            "these released names are gone: {gone:#?}"
        );
    }

    /// For names that were taken from the release itself.
    #[track_caller]
    pub fn assert_are_the_released(&self, file: &str) {
        let (found, copy) = (
            self.0.iter().map(|name| format!("{name}\n")).collect::<String>(),
            released_checkout().join(file),
        );
        fs::write(&copy, &found).unwrap();
        assert!(found == Self::released(file), "the release's names are those in {copy:?}");
    }
}
