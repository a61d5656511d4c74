//! The journal: a header, then one JSON record per line, only ever appended to.
//!
//! It is never truncated, since a read that says where to cut may be wrong. Records that a mount will not take wait in
//! a [`Backlog`] on this host's own disk, and readers on this host get them as if they had been written.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::{Backlog, Store};
use crate::domain::run::{JournalEntry, Run};
use crate::sys::reading::{self, Unknown};
use crate::sys::{files, format, mounts};

const FILE: &str = "journal.jsonl";
const FORMAT: u32 = 1;
const HEADER: &str = "{\"format\":1}\n";
/// Ends a line that a crash has cut short.
const TORN: &str = " (torn)\n";
/// A crash can leave zeros in a file for good. A mount can show them for a while.
const ZEROS_ARE_REAL_AFTER: Duration = Duration::from_secs(30);

pub(super) fn length(store: &Store) -> Result<u64, Unknown> {
    Ok(reading::entry(&store.file(FILE)).known()?.map_or(0, |file| file.len()))
}

/// How far a reading of the journal came.
#[derive(Default)]
struct End {
    /// Where the last whole line of the file ends.
    offset: u64,
    /// The bytes after that.
    torn: Vec<u8>,
    has_zeros: bool,
    /// What follows `offset`, and is not in the file yet.
    waiting: String,
}

/// Calls `each` for the entries from `offset` on, and returns where the last whole line ends.
pub fn read_journal(store: &Store, offset: u64, each: impl FnMut(JournalEntry)) -> Result<u64> {
    let end = read(store, offset, each)?;
    Ok(offset.max(end.offset + end.waiting.len() as u64))
}

fn read(store: &Store, offset: u64, mut each: impl FnMut(JournalEntry)) -> Result<End> {
    let (path, backlog) = (store.file(FILE), store.host().and_then(|host| host.backlog()));
    let unreadable = |error: io::Error| Unknown::new(&path, &error);
    let Some(file) = reading::of(&path, |path| File::open(path)).known()? else { return Ok(End::default()) };
    let length = file.metadata().map_err(unreadable)?.len();
    let mut reader = BufReader::new(&file);
    let mut line = Vec::new();
    let mut end = End { offset: reader.read_until(b'\n', &mut line).map_err(unreadable)? as u64, ..End::default() };
    if !line.ends_with(b"\n") {
        return check_that_it_is_new(store, &line, length).map(|()| End::default());
    }
    format::refuse_newer(&path, &line, FORMAT)?;
    if !serde_json::from_slice(&line).is_ok_and(|header: serde_json::Value| header["format"].is_u64()) {
        bail!(Unknown::implausible(&path, "it is not a trainctl journal; if no job is running, move it away"));
    }
    let mut take_in = |line: &[u8], at: u64| match serde_json::from_slice(line) {
        Ok(entry) => each(entry),
        Err(_) if line.ends_with(TORN.as_bytes()) => {}
        // One bad line must not make a run impossible to stop.
        Err(error) => tracing::warn!("skipping a record at byte {at} of {}: {error}", path.display()),
    };
    end.offset = reader.seek(SeekFrom::Start(end.offset.max(offset))).map_err(unreadable)?;
    loop {
        line.clear();
        reader.read_until(b'\n', &mut line).map_err(unreadable)?;
        end.has_zeros |= line.contains(&0);
        // A crash can tear the last line. Nothing was done on its strength.
        if !line.ends_with(b"\n") {
            break;
        }
        take_in(&line, end.offset);
        end.offset += line.len() as u64;
    }
    if end.offset + (line.len() as u64) < length {
        bail!(Unknown::implausible(&path, "it ends before its size"));
    }
    end.torn = line;
    if let Some(backlog) = backlog.filter(|backlog| continues(&file, backlog)) {
        let rest =
            usize::try_from(end.offset.saturating_sub(backlog.offset)).ok().and_then(|at| backlog.lines.get(at..));
        end.waiting = rest.filter(|_| end.offset >= backlog.offset).unwrap_or_default().to_owned();
        end.waiting.split_inclusive('\n').for_each(|line| take_in(line.as_bytes(), end.offset));
    }
    Ok(end)
}

/// For a file that has no whole line. Only a crash during its very first write leaves one.
fn check_that_it_is_new(store: &Store, start: &[u8], length: u64) -> Result<()> {
    let path = store.file(FILE);
    let is_a_torn_header = HEADER.as_bytes().starts_with(start) && length <= HEADER.len() as u64;
    if mounts::is_local(&path) || is_a_torn_header && !reading::entry(&store.file("attempts")).exists()? {
        return Ok(());
    }
    bail!(Unknown::implausible(&path, "it has no header; if its mount works and no job is running, move it away"))
}

/// Whether the file ends within the backlog. Otherwise another host has written to it since.
fn continues(mut file: &File, backlog: &Backlog) -> bool {
    let mut written = Vec::new();
    let most = backlog.lines.len() as u64 + 1;
    let read = file.seek(SeekFrom::Start(backlog.offset)).and_then(|_| file.take(most).read_to_end(&mut written));
    read.is_ok() && backlog.lines.as_bytes().starts_with(&written)
}

/// The writing end. Only the holder of the supervisor's lock opens it.
pub struct Journal {
    path: PathBuf,
}

impl Journal {
    /// Also returns the run so far, and what has to be written first.
    pub fn open(store: &Store) -> Result<(Self, Run, Backlog)> {
        let (path, began) = (store.file(FILE), Instant::now());
        let (run, end) = loop {
            let mut run = Run::default();
            let end = read(store, 0, |entry| run.apply(&entry))?;
            if !end.has_zeros || mounts::is_local(&path) || began.elapsed() > ZEROS_ARE_REAL_AFTER {
                break (run, end);
            }
            std::thread::sleep(Duration::from_millis(500));
        };
        let backlog = match end {
            End { offset: 0, .. } => {
                create(&path)?;
                Backlog { offset: 0, lines: HEADER.to_owned() }
            }
            End { offset, waiting, torn, .. } if !waiting.is_empty() || torn.is_empty() => {
                Backlog { offset, lines: waiting }
            }
            End { offset, torn, .. } => Backlog { offset: offset + torn.len() as u64, lines: TORN.to_owned() },
        };
        Ok((Self { path }, run, backlog))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes the lines durably, and returns where they end. After a failure it is safe to call again with more lines.
    ///
    /// The file is opened anew each time, since a handle can go stale and a mount can be replaced.
    pub fn append(&self, backlog: &Backlog) -> Result<u64, Unknown> {
        let failed = |error: io::Error| Unknown::new(&self.path, &error);
        let file = OpenOptions::new().write(true).open(&self.path).map_err(failed)?;
        let (length, added) = (file.metadata().map_err(failed)?.len(), backlog.lines.len() as u64);
        if length < backlog.offset {
            return Err(Unknown::implausible(&self.path, "it is shorter than what was written to it"));
        }
        // Whatever else has been added is kept.
        let offset = if backlog.offset > 0 && length > backlog.offset + added { length } else { backlog.offset };
        file.write_all_at(backlog.lines.as_bytes(), offset).and_then(|()| file.sync_data()).map_err(failed)?;
        Ok(offset + added)
    }
}

/// For a journal that is known to be absent, or to have no whole line.
fn create(path: &Path) -> Result<()> {
    let is_absent = !reading::entry(path).exists()?;
    let mut options = OpenOptions::new();
    let created = options.write(true).create_new(is_absent).mode(files::PRIVATE).open(path);
    created.map_err(|error| anyhow::Error::from(error).context(format!("cannot write to {}", path.display())))?;
    files::sync_folder_of(path);
    Ok(())
}

impl Backlog {
    pub fn push(&mut self, entry: &JournalEntry) -> serde_json::Result<()> {
        self.lines += &(serde_json::to_string(entry)? + "\n");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::domain::run::Record;

    fn store_with(journal: &str) -> (tempfile::TempDir, Store) {
        let dir = tempfile::TempDir::new().unwrap();
        let store = Store::new(dir.path().to_owned());
        store.open_for_writing().unwrap();
        File::create(store.file(FILE)).unwrap().write_all(journal.as_bytes()).unwrap();
        (dir, store)
    }

    #[test]
    fn a_torn_line_is_dropped_and_a_damaged_one_skipped() {
        let saved = r#"{"at":"2026-01-01T00:00:00Z","event":"checkpoint_saved","step":5,"path":"/c"}"#;
        let (_dir, store) =
            store_with(&format!("{{\"format\":1}}\n\0\0\0\n{saved}\n{}", saved.replace('5', "99999999999")));
        let (journal, run, mut backlog) = Journal::open(&store).unwrap();
        assert_eq!(run.checkpoint.unwrap().step, 5);

        backlog.push(&JournalEntry { at: jiff::Timestamp::UNIX_EPOCH, record: Record::HandlerArmed }).unwrap();
        journal.append(&backlog).unwrap();
        let mut records = Vec::new();
        let end = read_journal(&store, 0, |entry| records.push(entry.record)).unwrap();
        assert_eq!((records.len(), records.pop()), (2, Some(Record::HandlerArmed)));
        assert_eq!(end, std::fs::metadata(store.file(FILE)).unwrap().len());
    }

    #[test]
    fn records_that_wait_on_the_host_are_read_once_however_much_of_them_was_written() {
        let line = "{\"at\":\"2026-01-01T00:00:00Z\",\"event\":\"handler_armed\"}\n";
        let waiting = Backlog { offset: HEADER.len() as u64, lines: line.repeat(2) };
        for written in [0, 9, line.len(), line.len() + 9, 2 * line.len()] {
            let (dir, store) = store_with(&format!("{HEADER}{}", &waiting.lines[..written]));
            let host = crate::store::HostRun::in_folder(dir.path(), store.runtime_dir());
            files::create_private_dir(host.path()).and_then(|()| host.save_backlog(&waiting)).unwrap();
            let (store, mut count) = (Store::remembered(store.runtime_dir().to_owned(), host), 0);
            read_journal(&store, 0, |_| count += 1).unwrap();
            let (journal, _, backlog) = Journal::open(&store).unwrap();
            journal.append(&backlog).unwrap();
            let text = std::fs::read_to_string(store.file(FILE)).unwrap();
            assert_eq!((count, text), (2, format!("{HEADER}{}", waiting.lines)), "{written} bytes");
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_left_as_it_is() {
        let (_dir, store) = store_with("{\"format\":2}\nunfinished");
        assert!(Journal::open(&store).err().unwrap().to_string().contains("newer trainctl"));
        assert!(std::fs::read_to_string(store.file(FILE)).unwrap().ends_with("unfinished"));
    }
}
