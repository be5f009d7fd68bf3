use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A folder to run in, which also takes the lab's temporary files.
pub struct Workspace(pub TempDir);

impl Workspace {
    pub fn new() -> Self {
        let workspace = Self(TempDir::new().unwrap());
        fs::create_dir(workspace.0.path().join("tmp")).unwrap();
        workspace
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap_or_default()
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hawser"));
        command.args(words.split(' ')).current_dir(&self.0).env("TMPDIR", self.0.path().join("tmp"));
        command
    }

    pub fn succeed(&self, words: &str) -> String {
        let Output { status, stdout, stderr } = self.command(words).output().unwrap();
        let stdout = String::from_utf8(stdout).unwrap();
        assert!(status.success(), "hawser {words}:\n{stdout}{}", String::from_utf8_lossy(&stderr));
        stdout
    }

    pub fn fail(&self, words: &str) -> String {
        let output = self.command(words).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "hawser {words}: {output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    pub fn run(&self, scenario: &str) -> Results {
        self.write("test.toml", format!("version = 1\n{scenario}"));
        let printed = self.succeed("lab run test.toml --jobs 3 --json out.json --csv out.csv");
        self.assert_clean();
        Results { results: serde_json::from_str(&self.read("out.json")).unwrap(), printed }
    }

    /// No temporary file is left, nor any process that was started with one.
    pub fn assert_clean(&self) {
        let temporary = self.0.path().join("tmp");
        assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
        for process in fs::read_dir("/proc").unwrap().flatten() {
            let words = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
            assert!(!words.contains(temporary.to_str().unwrap()), "{words} still runs");
        }
    }
}

pub struct Results {
    pub results: Value,
    pub printed: String,
}

impl Results {
    #[track_caller]
    pub fn get(&self, system: &str, measure: &str) -> f64 {
        let systems = self.results["cases"][0]["systems"].as_array().unwrap();
        let found = systems.iter().find(|summary| summary["system"] == system).unwrap();
        found["measures"][measure]["mean"].as_f64().unwrap_or_else(|| panic!("no {measure}:\n{}", self.printed))
    }

    #[track_caller]
    pub fn expect(&self, system: &str, measure: &str, range: impl std::ops::RangeBounds<f64>) {
        let value = self.get(system, measure);
        assert!(range.contains(&value), "{system}: {measure} is {value}\n{}", self.printed);
    }
}
