//! Kernel settings. Keys are paths under `/proc/sys`, because interface names may contain dots.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// The value, with single spaces between its fields.
pub fn read(key: &str) -> io::Result<String> {
    Ok(fs::read_to_string(path(key))?.split_whitespace().collect::<Vec<_>>().join(" "))
}

pub fn is(key: &str, value: &str) -> bool {
    read(key).is_ok_and(|current| current == value)
}

/// Changes a setting without recording it; see [`crate::Ledger::set_sysctl`].
pub(crate) fn write(key: &str, value: &str) -> io::Result<()> {
    fs::OpenOptions::new()
        .write(true)
        .open(path(key))
        .and_then(|mut file| io::Write::write_all(&mut file, value.as_bytes()))
}

pub(crate) fn exists(key: &str) -> bool {
    path(key).exists()
}

pub fn ipv4(interface: &str, setting: &str) -> String {
    format!("net/ipv4/conf/{interface}/{setting}")
}

pub fn ipv6(interface: &str, setting: &str) -> String {
    format!("net/ipv6/conf/{interface}/{setting}")
}

/// Whether an interface drops packets from addresses that it is not the best route to.
pub(crate) fn filters_strictly(interface: &str) -> bool {
    let level = |name| read(&ipv4(name, "rp_filter")).unwrap_or_default();
    level("all").max(level(interface)) == "1"
}

fn path(key: &str) -> PathBuf {
    Path::new("/proc/sys").join(key)
}
