//! `active_training.txt`: a view for people and scripts. Nothing is ever signalled on its word.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::Store;
use crate::sys::files;
use crate::sys::procfs::Process;
use crate::sys::reading::{self, Unknown};
use crate::text;

const FILE: &str = "active_training.txt";
const HEADER: &str = "# Written by trainctl. It can be stale: `trainctl status` is the authority.\n";

pub fn path(store: &Store) -> PathBuf {
    store.runtime_dir().join(FILE)
}

pub fn render(fields: &[(&str, String)]) -> String {
    let line = |(key, value): &(&str, String)| match value.as_str() {
        "" => format!("{key}=\n"),
        value => format!("{key}={}\n", text::shell_word(value)),
    };
    HEADER.to_owned() + &fields.iter().map(line).collect::<String>()
}

/// An `active_training.txt` that the user's own launcher wrote, in whatever format.
pub struct ExternalFile {
    text: String,
    /// Seconds since the epoch.
    written: u64,
}

impl ExternalFile {
    pub fn names_container(&self, id: &str, name: &str) -> bool {
        words(&self.text).any(|word| word == name || word.len() >= 12 && id.starts_with(word))
    }

    /// A process that began after the file was written has merely been given the same number.
    pub fn names_pid(&self, pid: u32) -> bool {
        self.pids().any(|named| named == pid)
            && Process::read(pid)
                .and_then(|process| process.started_at())
                .is_some_and(|began| began <= self.written + 2)
    }

    pub fn live_pid(&self) -> Option<u32> {
        self.pids().find(|pid| *pid != 1 && self.names_pid(*pid))
    }

    fn pids(&self) -> impl Iterator<Item = u32> {
        let about_a_pid = |line: &&str| line.to_lowercase().contains("pid") || line.trim().parse::<u32>().is_ok();
        self.text.lines().filter(about_a_pid).flat_map(words).filter_map(|word| word.parse().ok())
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && !"_.-".contains(character))
}

/// `None` also where it cannot be told, so this serves only as a clue.
pub fn external(store: &Store) -> Option<ExternalFile> {
    read_external(store).ok().flatten()
}

fn read_external(store: &Store) -> Result<Option<ExternalFile>, Unknown> {
    let path = path(store);
    let Some(entry) = reading::of(&path, |path| fs::metadata(path)).known()? else { return Ok(None) };
    let mut bytes = Vec::new();
    match reading::of(&path, |path| fs::File::open(path)?.take(1 << 20).read_to_end(&mut bytes)).known() {
        Ok(None) => return Ok(None),
        Err(unknown) if unknown.is_transient => return Err(unknown),
        // One that this user may not read is certainly not trainctl's.
        _ => {}
    }
    let (text, written) = (String::from_utf8_lossy(&bytes).into_owned(), entry.mtime().try_into().unwrap_or(0));
    Ok((!text.starts_with(HEADER)).then_some(ExternalFile { text, written }))
}

/// Keeps a foreign file whose job has ended under another name.
pub fn retire_external(store: &Store) -> io::Result<()> {
    fs::rename(path(store), path(store).with_extension("txt.previous"))
}

/// Writes it, or with `None` removes it. A foreign file is left alone.
pub fn publish(store: &Store, text: Option<&str>) -> io::Result<()> {
    match text {
        _ if read_external(store)?.is_some() => Ok(()),
        Some(text) => files::replace(&path(store), text.as_bytes(), files::READABLE),
        None => Ok(reading::of(&path(store), |path| fs::remove_file(path)).known().map(drop)?),
    }
}
