//! Holds the workspace to the layout that docs/architecture.md describes.

mod modules;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

/// A crate may depend only on those in later rows.
const LAYERS: &[&[&str]] = &[
    &["hawser"],
    &["lab"],
    &["capture"],
    &["daemon"],
    &["web"],
    &["history"],
    &["engine-bond", "engine-mptcp"],
    &["relay"],
    &["proxy"],
    &["host"],
    &["config"],
    &["sim"],
    &["policy"],
    &["channel"],
    &["bond"],
    &["model"],
    &["testkit"],
    &["netns"],
];
/// This crate and all below it, down to `model`, do no I/O.
const FIRST_WITHOUT_IO: &str = "sim";
/// Makes clippy refuse the sockets, files, threads and clocks that clippy.toml lists.
const NO_IO: &str = "#![cfg_attr(not(test), forbid(clippy::disallowed_methods, clippy::disallowed_types))]";
/// Libraries that would be a way around that list.
const IO_LIBRARIES: [&str; 9] =
    ["libc", "mio", "nix", "rustix", "socket2", "tempfile", "tokio", "hawser-netns", "hawser-testkit"];

struct Crate {
    name: String,
    /// Its lib.rs or main.rs.
    root: PathBuf,
    /// Package names, without those that only its tests use.
    dependencies: Vec<String>,
}

fn crates() -> Vec<Crate> {
    let output = Command::new(env!("CARGO")).args(["metadata", "--no-deps", "--format-version=1"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone().into_iter();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let read = |package: Value| {
        let mut roots = list(&package["targets"]).filter(|target| ["lib", "bin"].contains(&&*text(&target["kind"][0])));
        let dependencies = list(&package["dependencies"]).filter(|dependency| dependency["kind"] != "dev");
        Crate {
            name: text(&package["name"]),
            root: text(&roots.next().unwrap()["src_path"]).into(),
            dependencies: dependencies.map(|dependency| text(&dependency["name"])).collect(),
        }
    };
    list(&metadata["packages"]).map(read).collect()
}

fn layer(package: &str) -> usize {
    let name = package.trim_start_matches("hawser-");
    LAYERS.iter().position(|row| row.contains(&name)).unwrap_or_else(|| panic!("{package} has no row in LAYERS"))
}

#[test]
fn dependencies_point_down() {
    for Crate { name, dependencies, .. } in crates() {
        let own = layer(&name);
        for dependency in dependencies.iter().filter(|dependency| dependency.starts_with("hawser")) {
            assert!(layer(dependency) > own, "{name} may not depend on {dependency}");
        }
    }
}

#[test]
fn crates_without_io_forbid_it() {
    let without_io = layer(FIRST_WITHOUT_IO)..=layer("model");
    for Crate { name, root, dependencies } in crates().iter().filter(|one| without_io.contains(&layer(&one.name))) {
        assert!(fs::read_to_string(root).unwrap().contains(NO_IO), "{} lacks {NO_IO}", root.display());
        for dependency in dependencies {
            assert!(!IO_LIBRARIES.contains(&dependency.as_str()), "{name} may not depend on {dependency}");
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let circles: Vec<_> = crates().iter().flat_map(|one| modules::circles(&one.root)).collect();
    assert!(circles.is_empty(), "{}", circles.join("\n"));
}

#[test]
fn a_circle_is_found_through_re_exports_and_nested_modules() {
    let circles = |in_b: &str| {
        let root = tempfile::NamedTempFile::new().unwrap();
        let a = "mod a { pub struct A; mod inner { fn f(_: crate::b::B) {} } }";
        fs::write(&root, format!("pub use a::*; {a} mod b {{ pub struct B; {in_b} }}")).unwrap();
        modules::circles(root.path()).len()
    };
    assert_eq!(["use crate::A;", "", "#[cfg(test)] mod tests { use crate::A; }"].map(circles), [1, 0, 0]);
}
