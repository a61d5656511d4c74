//! Reading and writing a project's files, which include the scripted trainer's control files.
//!
//! Paths are relative to the project's folder. These methods bypass a faulty mount, so they work during any outage.

use super::*;

impl Project {
    /// Returns a file's text, or an empty string if the file cannot be read.
    pub fn read(&self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.on_disk(file)).unwrap_or_default()).into_owned()
    }

    /// Returns a file's lines, or none if the file cannot be read.
    pub fn lines(&self, file: &str) -> Vec<String> {
        self.read(file).lines().map(str::to_owned).collect()
    }

    /// Writes a file and creates its folders. The write is atomic, so a running job never reads a partial file.
    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        let path = self.on_disk(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let staged = self.on_disk(".staged");
        fs::write(&staged, content).unwrap();
        if let Some((uid, gid)) = self.user {
            std::os::unix::fs::chown(&staged, Some(uid), Some(gid)).unwrap();
        }
        fs::rename(staged, path).unwrap();
    }

    /// Returns the files that match `pattern`, and asserts that there is at least one.
    #[track_caller]
    pub fn glob(&self, pattern: &str) -> Vec<PathBuf> {
        let folder = self.folder_of(pattern, |mount| &mount.disk);
        let found = glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(folder.to_str().unwrap()))).unwrap();
        let files: Vec<PathBuf> = found.flatten().filter(|path| path.is_file()).collect();
        assert!(!files.is_empty(), "nothing matches {pattern}");
        files
    }

    /// Returns whether the project has this file or folder.
    pub fn exists(&self, file: &str) -> bool {
        self.on_disk(file).exists()
    }

    /// Deletes a file, which must exist.
    pub fn remove(&self, file: &str) {
        fs::remove_file(self.on_disk(file)).unwrap();
    }

    /// Makes the scripted job wait when it reaches `point`, which is `launcher`, `arm`, `step`, `save` or `exit`.
    pub fn hold(&self, point: &str) {
        self.write(&format!("hold-{point}"), "");
    }

    /// Waits until the scripted trainer has been held at `point` at least once. The launcher does not report this.
    pub fn until_held(&self, point: &str) {
        eventually(point, || self.lines("held").contains(&point.to_owned()).then_some(()));
    }

    /// Lets the scripted job continue from `point`.
    pub fn release(&self, point: &str) {
        self.remove(&format!("hold-{point}"));
    }

    /// Returns the last step that the scripted trainer really trained, whether or not it logged that step.
    pub fn trained(&self) -> u64 {
        self.lines("trained").last().map_or(0, |step| step.parse().unwrap())
    }
}
