//! How much memory this process can have.

use std::fs::read_to_string;
use std::path::Path;
use std::sync::LazyLock;

/// The bytes of the machine's memory, or its control group's limit if that is lower. It is read once, so that a
/// default that follows from it never looks like an edit to a reload.
pub fn machine_memory() -> u64 {
    static MEMORY: LazyLock<u64> = LazyLock::new(|| memory_under(Path::new("/")));
    *MEMORY
}

fn memory_under(root: &Path) -> u64 {
    let read = |path: &Path| read_to_string(root.join(path)).unwrap_or_default();
    let (meminfo, groups) = (read("proc/meminfo".as_ref()), read("proc/self/cgroup".as_ref()));
    let total = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"));
    let mut limits = Vec::from_iter(total.and_then(|kib| kib.trim().parse::<u64>().ok()).map(|kib| kib << 10));
    for line in groups.lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        // A limit on any enclosing group holds too.
        let files = Path::new(group.trim_start_matches('/')).ancestors().map(|it| Path::new(mount).join(it).join(file));
        limits.extend(files.filter_map(|file| read(&file).trim().parse::<u64>().ok()));
    }
    limits.into_iter().min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_of_the_machines_memory_and_its_groups_limits_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text, memory) in [
            ("proc/meminfo", "MemTotal:        1000 kB\nMemFree: 7 kB\n", 1_024_000),
            ("proc/self/cgroup", "4:memory:/box\n0::/system.slice/hawser.service\n", 1_024_000),
            ("sys/fs/cgroup/system.slice/hawser.service/memory.max", "max\n", 1_024_000),
            ("sys/fs/cgroup/system.slice/memory.max", "900000\n", 900_000),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "800000\n", 800_000),
        ] {
            let file = root.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
            assert_eq!(memory_under(root.path()), memory);
        }
    }
}
