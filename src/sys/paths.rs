//! Resolves the links in a path, even if the end of the path does not exist or its mount is unavailable.

use std::path::{Component, Path, PathBuf};

use super::mounts;

/// Follows links as far as the path exists, so that two names for the same folder give the same result.
pub fn resolve(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
        }
        if let Ok(canonical) = resolved.canonicalize() {
            resolved = canonical;
        } else if let Some(target) = target_on_network_mount(&resolved) {
            resolved = target;
        }
    }
    resolved
}

/// Like [`resolve`], but never touches a network mount, so it cannot hang. The part of the path that is on such a mount
/// is kept as it is written.
pub fn resolve_on_this_host(path: &Path) -> PathBuf {
    const MAX_LINKS: usize = 40;
    let mut resolved = PathBuf::new();
    let mut links_followed = 0;
    let mut remaining: Vec<PathBuf> = path.iter().rev().map(PathBuf::from).collect();
    while let Some(part) = remaining.pop() {
        if part == Path::new("..") {
            resolved.pop();
            continue;
        }
        resolved.push(part);
        if links_followed < MAX_LINKS
            && mounts::is_local(&resolved)
            && let Ok(target) = resolved.read_link()
        {
            resolved.pop();
            remaining.extend(target.iter().rev().map(PathBuf::from));
            links_followed += 1;
        }
    }
    resolved
}

/// Returns the target of a link that points to a network mount. Such a link dangles while the mount is unavailable,
/// and the path must resolve to the same name during that time.
fn target_on_network_mount(link: &Path) -> Option<PathBuf> {
    link.read_link().ok().filter(|target| target.is_absolute() && !mounts::is_local(target))
}

/// Whether joining `path` to a folder names something below that folder: it is relative, not empty, and has no `..`.
pub fn stays_inside(path: &Path) -> bool {
    path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)))
}
