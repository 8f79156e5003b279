//! What Linux says of the processor and of the memory that this process may use. Elsewhere neither is known.

use std::fs::read_to_string;
use std::path::Path;

pub(super) fn model() -> Option<String> {
    Some(after("/proc/cpuinfo", "model name")?.split_once(':')?.1.trim().into())
}

pub(super) fn second_cache_bytes() -> Option<usize> {
    let text = read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
    text.trim().strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024)
}

/// The least of the machine's memory and of the limits that `ulimit` and containers set.
pub(super) fn memory() -> Option<usize> {
    let number = |file: &str, key: &str| after(file, key)?.split_whitespace().next()?.parse::<usize>().ok();
    let installed = number("/proc/meminfo", "MemTotal:").map(|kibibytes| kibibytes.saturating_mul(1024));
    let limits = ["Max address space", "Max data size"].map(|key| number("/proc/self/limits", key));
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    limits.into_iter().chain([installed, group_limit(&groups, Path::new("/sys/fs/cgroup"))]).flatten().min()
}

/// The least limit of the control groups that `groups` lists, and of those above them.
fn group_limit(groups: &str, root: &Path) -> Option<usize> {
    let limit = |line: &str| {
        let (root, group, file) = match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => (root.into(), group, "memory.max"),
            ("memory", group) => (root.join("memory"), group, "memory.limit_in_bytes"),
            _ => return None,
        };
        let texts = Path::new(group).ancestors().flat_map(|group| read_to_string(root.join(group).join(file)));
        texts.flat_map(|text| text.trim().parse()).min()
    };
    groups.lines().filter_map(limit).min()
}

/// The rest of the first line that starts with `key`.
fn after(file: &str, key: &str) -> Option<String> {
    read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix(key)).map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_has_the_least_limit_of_those_above_it() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("a/memory.max", "5000\n"),
            ("a/b/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9000\n"),
            ("memory/c/memory.limit_in_bytes", "3000\n"),
        ];
        for (file, text) in files.map(|(file, text)| (root.path().join(file), text)) {
            std::fs::create_dir_all(file.parent().unwrap()).and(std::fs::write(file, text)).unwrap();
        }
        let limits = ["0::/", "0::/a/b", "4:memory:/c\n0::/a", "4:memory:/hidden", "1:cpu:/a"];
        assert_eq!(
            limits.map(|groups| group_limit(groups, root.path())),
            [None, Some(5000), Some(3000), Some(9000), None]
        );
    }
}
