//! Finds the file system that a path is on, and detects a file system that should be mounted there but is not.
//!
//! A mount is expected if `/etc/fstab` or BeeGFS's list of mounts names it, or if a run has used it before. The answers
//! come from those lists and from the kernel's mount table, so a hung mount cannot block them. Paths must be absolute,
//! with their links resolved.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io};

use procfs::process::MountInfo;
use serde::{Deserialize, Serialize};

use super::{atomic_write, host_folder};

const FSTAB: &str = "/etc/fstab";
const BEEGFS_MOUNTS: &str = "/etc/beegfs/beegfs-mounts.conf";
/// The subfolder of the host folder that has one file for each mount that a run has used.
const REMEMBERED_DIR: &str = "mounts";
const FORMAT: u32 = 1;
/// The types of file system that are known to be local. Any other type is assumed to depend on a server.
const LOCAL_TYPES: [&str; 14] = [
    "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "ramfs", "overlay", "rootfs",
    "squashfs", "vfat",
];
const TABLE_MAX_AGE: Duration = Duration::from_secs(1);

/// A mounted file system.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub point: PathBuf,
    /// The type as `mount` shows it: `ext4`, `beegfs`, `fuse.glusterfs`.
    pub fs_type: String,
}

/// The error for a file system that should be mounted, and is not.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{} is not mounted; mount it, or if it is gone for good, {remedy}", point.display())]
pub struct NotMounted {
    pub point: PathBuf,
    /// What the user must do so that trainctl stops expecting this mount.
    remedy: String,
}

/// The content of a file in [`REMEMBERED_DIR`].
#[derive(Serialize, Deserialize)]
struct RememberedMount {
    format: u32,
    #[serde(flatten)]
    mount: Mount,
}

/// A mount that should exist.
struct ExpectedMount {
    /// The error to report if the mount is missing.
    missing: NotMounted,
    /// The mount counts as missing only if its mount point is empty. This is set where the list may well be out of
    /// date, so that files below the mount point show that it is now an ordinary folder.
    only_if_empty: bool,
}

/// The mounts that exist, and the mounts that should exist.
struct MountTable {
    mounted: Vec<Mount>,
    expected: Vec<ExpectedMount>,
}

impl Mount {
    pub fn is_local(&self) -> bool {
        LOCAL_TYPES.contains(&self.fs_type.as_str())
    }
}

/// Returns the mount that contains `path`, which need not exist. If the expected mount is missing, this returns the
/// mount underneath it.
pub fn of(path: &Path) -> Option<Mount> {
    MountTable::recent().containing(path).cloned()
}

/// Whether `path` is on one of this host's own disks, whose answers can be trusted without a second check.
pub fn is_local(path: &Path) -> bool {
    let table = MountTable::recent();
    table.containing(path).is_some_and(Mount::is_local) && table.missing(path).is_none()
}

/// Returns the mount point that `path` belongs below, whether or not the file system is mounted now.
pub fn mount_point_of(path: &Path) -> PathBuf {
    let table = MountTable::recent();
    if let Some(missing) = table.missing(path) {
        return missing.point.clone();
    }
    table.containing(path).map_or_else(|| "/".into(), |mount| mount.point.clone())
}

/// Fails if `path` belongs on a file system that is not mounted.
pub fn require_mounted(path: &Path) -> Result<(), NotMounted> {
    match MountTable::read().missing(path) {
        Some(missing) => Err(missing.clone()),
        None => Ok(()),
    }
}

/// Records the mount that contains `path`, so that [`require_mounted`] expects it even if no system file lists it.
pub fn remember(path: &Path) -> io::Result<()> {
    let table = MountTable::read();
    let Some(mount) = table.containing(path) else { return Ok(()) };
    let is_root = mount.point.parent().is_none();
    if is_root {
        return Ok(());
    }
    let folder = host_folder::create()?.join(REMEMBERED_DIR);
    fs::create_dir_all(&folder)?;
    for (file, earlier) in remembered_in(&folder) {
        if table.is_gone_for_good(&earlier.point)
            && let Err(error) = fs::remove_file(file)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    let bytes = serde_json::to_vec(&RememberedMount { format: FORMAT, mount: mount.clone() })?;
    atomic_write::replace(&folder.join(host_folder::name_for(&mount.point)), &bytes, atomic_write::PRIVATE)
}

impl From<NotMounted> for io::Error {
    fn from(missing: NotMounted) -> Self {
        Self::other(missing)
    }
}

impl MountTable {
    fn read() -> Self {
        let text = |file: &str| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
        let mut expected = parse_fstab(&text(FSTAB));
        expected.extend(parse_beegfs_mounts(&text(BEEGFS_MOUNTS)));
        let mounted = parse_mountinfo(&text("/proc/self/mountinfo"));
        expected.extend(remembered());
        Self { mounted, expected }
    }

    /// Returns a cached table that is at most a second old, for checks that are made on every file.
    fn recent() -> Arc<Self> {
        static CACHED: Mutex<Option<(Instant, Arc<MountTable>)>> = Mutex::new(None);
        let mut cached = CACHED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((read_at, table)) = &*cached
            && read_at.elapsed() <= TABLE_MAX_AGE
        {
            return table.clone();
        }
        let read_at = Instant::now();
        let table = Arc::new(Self::read());
        *cached = Some((read_at, table.clone()));
        table
    }

    /// Returns the deepest mount above `path`. Of several mounts on the same point, the last one hides the others.
    fn containing(&self, path: &Path) -> Option<&Mount> {
        let above = self.mounted.iter().filter(|mount| path.starts_with(&mount.point));
        above.max_by_key(|mount| mount.point.as_os_str().len())
    }

    /// Returns the expected mount above `path` that is not mounted, if there is one.
    fn missing(&self, path: &Path) -> Option<&NotMounted> {
        let actual = self.containing(path)?;
        // An automounter will mount the file system at the next access.
        if actual.fs_type == "autofs" {
            return None;
        }
        for expected in &self.expected {
            let point = &expected.missing.point;
            let is_unmounted = path.starts_with(point) && !actual.point.starts_with(point);
            if is_unmounted && (!expected.only_if_empty || actual.is_local() && is_empty(point)) {
                return Some(&expected.missing);
            }
        }
        None
    }

    /// Whether the folder above a mount point has been removed from a local disk, so that the mount will not return.
    fn is_gone_for_good(&self, point: &Path) -> bool {
        let Some(parent) = point.parent() else { return false };
        self.containing(parent).is_some_and(Mount::is_local)
            && self.missing(parent).is_none()
            && matches!(fs::exists(parent), Ok(false))
    }
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none())
}

/// Lists the mounts that [`remember`] has recorded in the host folders that this user may read.
fn remembered() -> Vec<ExpectedMount> {
    let own_folder = host_folder::find();
    let mut expected = Vec::new();
    for folder in host_folder::readable() {
        let is_another_users = Some(&folder) != own_folder.as_ref();
        for (file, mount) in remembered_in(&folder.join(REMEMBERED_DIR)) {
            expected.push(ExpectedMount {
                only_if_empty: is_another_users || mount.is_local(),
                missing: NotMounted { point: mount.point, remedy: format!("delete {}", file.display()) },
            });
        }
    }
    expected
}

/// Lists the mounts that are recorded in `folder`, each with the file that records it.
fn remembered_in(folder: &Path) -> impl Iterator<Item = (PathBuf, Mount)> + use<> {
    let load = |file: PathBuf| {
        let stored: RememberedMount = serde_json::from_slice(&fs::read(&file).ok()?).ok()?;
        Some((file, stored.mount))
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(move |entry| load(entry.path()))
}

/// Parses each line separately, so that one malformed line does not hide the other mounts.
fn parse_mountinfo(text: &str) -> Vec<Mount> {
    text.lines()
        .filter_map(|line| MountInfo::from_line(line).ok())
        .map(|info| Mount { point: unescape(&info.mount_point.to_string_lossy()), fs_type: info.fs_type })
        .collect()
}

fn parse_fstab(text: &str) -> Vec<ExpectedMount> {
    let parse = |fields: Vec<&str>| {
        let (point, fs_type) = (fields.get(1)?, fields.get(2)?);
        let has_option = |name| fields.get(3).is_some_and(|options| options.split(',').any(|option| option == name));
        let is_local = LOCAL_TYPES.contains(fs_type) || ["auto", "none"].contains(fs_type);
        listed(point, FSTAB, is_local || has_option("noauto"))
    };
    rows(text).filter_map(parse).collect()
}

fn parse_beegfs_mounts(text: &str) -> Vec<ExpectedMount> {
    rows(text).filter_map(|fields| listed(fields.first()?, BEEGFS_MOUNTS, false)).collect()
}

/// Splits each line that is not a comment into its fields.
fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().filter(|line| !line.trim_start().starts_with('#')).map(|line| line.split_whitespace().collect())
}

/// Makes the entry for a mount point that the file `list` names. Returns `None` if it is not a path, as for swap.
fn listed(point: &str, list: &str, only_if_empty: bool) -> Option<ExpectedMount> {
    let point = unescape(point);
    if !point.is_absolute() {
        return None;
    }
    Some(ExpectedMount { missing: NotMounted { point, remedy: format!("remove it from {list}") }, only_if_empty })
}

/// Decodes the octal escapes in a mount point, such as `\040` for a space. The `procfs` crate leaves them in place.
fn unescape(field: &str) -> PathBuf {
    let mut parts = field.split('\\');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        if let Some((octal, rest)) = part.split_at_checked(3)
            && let Ok(byte) = u8::from_str_radix(octal, 8)
        {
            bytes.push(byte);
            bytes.extend(rest.as_bytes());
        } else {
            bytes.push(b'\\');
            bytes.extend(part.as_bytes());
        }
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTINFO: &str = "32 2 254:0 / / rw - ext4 /dev/vda rw\n\
        40 32 0:50 / /mnt/big\\040disk rw shared:1 - beegfs beegfs_nodev rw\n\
        41 32 0:51 / /net rw - autofs auto.net rw\n";

    fn table(fstab: &str, beegfs: &str) -> MountTable {
        let expected = parse_fstab(fstab).into_iter().chain(parse_beegfs_mounts(beegfs)).collect();
        MountTable { mounted: parse_mountinfo(MOUNTINFO), expected }
    }

    #[test]
    fn a_path_is_on_the_deepest_mount_above_it() {
        let fs_type = |path: &str| table("", "").containing(Path::new(path)).unwrap().fs_type.clone();
        assert_eq!([fs_type("/mnt/big disk/run"), fs_type("/mnt/big diskette")], ["beegfs", "ext4"]);
    }

    #[test]
    fn a_malformed_line_does_not_hide_the_other_mounts() {
        let text = format!("nonsense\n42 32 0:52 / /caf\u{fffd} rw - tmpfs  rw\n{MOUNTINFO}");
        assert_eq!(parse_mountinfo(&text).len(), 4);
    }

    #[test]
    fn a_listed_mount_is_missing_only_for_paths_below_it() {
        let fstab = "# nas:/old /old nfs\nnas:/a /data/ nfs4 _netdev 0 0\r\n/dev/sda2 none swap sw\nnas:/b /net/b nfs";
        let table = table(fstab, "/mnt/beegfs /etc/beegfs/client.conf\n/mnt/big\\040disk /etc/beegfs/other.conf\n\n");
        let missing = |path: &str| table.missing(Path::new(path)).map(NotMounted::to_string);
        assert!(missing("/data/run").unwrap().contains(FSTAB));
        assert!(missing("/mnt/beegfs").unwrap().contains(BEEGFS_MOUNTS));
        for path in ["/old/run", "/database", "/mnt/big disk/run", "/net/b/run"] {
            assert_eq!(missing(path), None, "{path}");
        }
    }

    #[test]
    fn files_below_an_optional_mount_point_show_that_it_is_an_ordinary_folder() {
        let point = tempfile::tempdir().unwrap();
        let table = table(&format!("nas:/a {} nfs noauto", point.path().display()), "");
        assert!(table.missing(&point.path().join("run")).is_some());
        fs::write(point.path().join("notes"), "").unwrap();
        assert!(table.missing(&point.path().join("run")).is_none());
    }
}
