//! The files of one checkpoint, from one walk.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::domain::health::{CheckpointDir, Flaw};
use crate::domain::space::Space;
use crate::sys::network_fs;
use crate::sys::reading::{self, Unknown};

const BLOCK: u64 = 4096;
const DEEPEST: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    /// Within the checkpoint. Loader state is named as seen from there: `../energon/iter_N/...`.
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
    pub modified: SystemTime,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub root: PathBuf,
    pub is_a_folder: bool,
    /// The names of all that lies directly in it, empty folders too.
    pub top_names: Vec<String>,
    /// By name.
    pub files: Vec<File>,
    pub room: Space,
    pub last_write: Option<SystemTime>,
    /// Another file system is mounted inside it.
    pub has_a_mount: bool,
}

impl Inventory {
    pub fn of(found: &CheckpointDir) -> Result<Self, Flaw> {
        let top = match reading::of(&found.path, |path| fs::metadata(path)).known()? {
            Some(top) => top,
            None if found.is_link => return Err(Flaw::Unreadable("it is a link that leads nowhere".to_owned())),
            None => network_fs::of_listed(&found.path, |path| fs::metadata(path))?,
        };
        let mut inventory = Self { root: found.path.clone(), is_a_folder: top.is_dir(), ..Self::default() };
        let name = if top.is_dir() { String::new() } else { found.name() };
        inventory.add(found.path.clone(), name, &top, 0)?;
        for path in &found.loader_state {
            let parent = path.parent().and_then(Path::file_name).unwrap_or_default();
            let name = format!("../{}/{}", parent.display(), found.name());
            inventory.add(path.clone(), name, &network_fs::of_listed(path, |path| fs::metadata(path))?, 0)?;
        }
        inventory.files.sort_by(|a, b| a.name.cmp(&b.name));
        inventory.last_write = inventory.files.iter().map(|file| file.modified).max().or(top.modified().ok());
        Ok(inventory)
    }

    fn add(&mut self, path: PathBuf, name: String, entry: &Metadata, depth: usize) -> Result<(), Flaw> {
        self.room = self.room.plus(Space { bytes: entry.len().div_ceil(BLOCK).saturating_mul(BLOCK), inodes: 1 });
        if !entry.is_dir() {
            // A link to a file is read as the trainer would read it. A link to a folder leads nowhere.
            let target = match entry.is_symlink() {
                true => reading::of(&path, |path| fs::metadata(path)).unless_transient()?,
                false => Some(entry.clone()),
            };
            if let Some(file) = target.filter(Metadata::is_file) {
                let modified = file.modified().map_err(|error| Unknown::new(&path, &error))?;
                self.files.push(File { name, path, size: file.len(), modified });
            }
            return Ok(());
        }
        if depth > DEEPEST {
            return Err(Flaw::Unreadable("it cannot be read: its folders are nested too deeply".to_owned()));
        }
        for child in network_fs::of_listed(&path, |path| fs::read_dir(path)?.collect::<Result<Vec<_>, _>>())? {
            // A save may just have renamed it.
            let Some(inner) = reading::of(&child.path(), |_| child.metadata()).known()? else { continue };
            self.has_a_mount |= inner.is_dir() && inner.dev() != entry.dev();
            let own = child.file_name().to_string_lossy().into_owned();
            self.top_names.extend(name.is_empty().then(|| own.clone()));
            self.add(child.path(), if name.is_empty() { own } else { format!("{name}/{own}") }, &inner, depth + 1)?;
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&File> {
        self.files.binary_search_by(|file| file.name.as_str().cmp(name)).ok().map(|index| &self.files[index])
    }

    /// Call before a file is called missing, since a listing can leave out what is there.
    pub fn confirm_missing(&self, name: &str) -> Result<(), Unknown> {
        let is_listed = self.get(name).is_some() || self.top_names.iter().any(|listed| listed == name);
        if is_listed || !self.is_a_folder { Ok(()) } else { network_fs::confirm_unlisted(&self.root.join(name)) }
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).fold(0, u64::saturating_add)
    }
}
