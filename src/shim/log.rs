//! Reads a growing log line by line, in bounded memory, whatever bytes it holds.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use super::log_file::LogFile;

const BUFFER_SIZE: usize = 64 * 1024;
/// How much is kept of a line that does not fit in the buffer. The end is kept because another rank's logged step may
/// have been appended to it.
const LONG_LINE_TAIL: usize = 4 * 1024;

/// Calls `each` for every line from byte `offset` to the current end of the file, and returns the offset from which to
/// continue next time.
///
/// A carriage return ends a line too, because progress bars use it. A last line with no line ending is read only if
/// `is_complete` says that the log will not grow any more.
pub fn read_lines(path: &Path, offset: u64, is_complete: bool, mut each: impl FnMut(&str)) -> io::Result<u64> {
    read_lines_with_ends(path, offset, is_complete, |line, _| each(line))
}

/// Does what [`read_lines`] does, and also gives `each` the offset at which the next line begins.
pub fn read_lines_with_ends(
    path: &Path,
    offset: u64,
    is_complete: bool,
    mut each: impl FnMut(&str, u64),
) -> io::Result<u64> {
    let mut file = LogFile::open(path)?;
    let length = file.length()?;
    // If the file is shorter than before, it has been truncated, so start again from the beginning.
    let mut offset = if offset > length { 0 } else { offset };
    if offset == length {
        return Ok(offset);
    }
    file.seek(SeekFrom::Start(offset))?;
    let mut buffer = vec![0; usize::try_from(length - offset).map_or(BUFFER_SIZE, |rest| rest.min(BUFFER_SIZE))];
    let mut file = file.take(length - offset);
    // The buffer begins with the byte at `offset`, and the bytes up to `filled` have no line ending.
    let mut filled = 0;
    loop {
        let read = file.read(&mut buffer[filled..])?;
        if read == 0 {
            break;
        }
        filled += read;
        let mut consumed = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', &buffer[..filled]) {
            each(&String::from_utf8_lossy(&buffer[consumed..end]), offset + end as u64 + 1);
            consumed = end + 1;
        }
        if consumed == 0 && filled == BUFFER_SIZE {
            consumed = BUFFER_SIZE - LONG_LINE_TAIL;
        }
        buffer.copy_within(consumed..filled, 0);
        filled -= consumed;
        offset += consumed as u64;
    }
    if is_complete && filled > 0 {
        offset += filled as u64;
        each(&String::from_utf8_lossy(&buffer[..filled]), offset);
    }
    Ok(offset)
}

/// How long zeros in a log count as a failed read. A network mount can return zeros for a while, but the crash of one
/// of its clients can also leave them in the file for good.
pub const ZEROS_GRACE: Duration = Duration::from_secs(30);

/// Whether the log ends before `offset` or has only zeros there, as when a network file system has lost data. It is
/// false if the log cannot be read.
pub fn is_blank_at(path: &Path, offset: u64) -> bool {
    let Ok(file) = File::open(path) else { return false };
    let mut sample = [0; 64];
    let Ok(filled) = file.read_at(&mut sample, offset) else { return false };
    let Ok(metadata) = file.metadata() else { return false };
    let has_only_zeros = filled > 0 && sample[..filled].iter().all(|byte| *byte == 0);
    metadata.len() < offset || has_only_zeros
}

/// Returns the byte offset at which the last `count` lines begin.
pub fn start_of_last_lines(file: &mut LogFile, count: usize) -> io::Result<u64> {
    let length = file.length()?;
    if count == 0 {
        return Ok(length);
    }
    // Skip the last byte, because a newline there does not begin another line.
    let mut end = length.saturating_sub(1);
    let mut remaining = count;
    let mut buffer = vec![0; BUFFER_SIZE];
    while end > 0 {
        let size = usize::try_from(end).map_or(BUFFER_SIZE, |end| end.min(BUFFER_SIZE));
        end -= size as u64;
        file.read_exact_at(&mut buffer[..size], end)?;
        for newline in memchr::memrchr_iter(b'\n', &buffer[..size]) {
            remaining -= 1;
            if remaining == 0 {
                return Ok(end + newline as u64 + 1);
            }
        }
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn lines(file: &tempfile::NamedTempFile, offset: &mut u64, is_complete: bool) -> Vec<String> {
        let mut lines = Vec::new();
        *offset = read_lines(file.path(), *offset, is_complete, |line| lines.push(line.to_owned())).unwrap();
        lines
    }

    #[test]
    fn a_line_is_read_once_and_only_when_it_is_finished() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let mut offset = 0;
        file.write_all(b"a\xff\rstep 1").unwrap();
        assert_eq!(lines(&file, &mut offset, false), ["a\u{fffd}"]);
        file.write_all(b"23\nlast").unwrap();
        assert_eq!(lines(&file, &mut offset, false), ["step 123"]);
        assert_eq!(lines(&file, &mut offset, true), ["last"]);
        assert!(lines(&file, &mut offset, true).is_empty());
    }

    #[test]
    fn the_end_of_a_huge_line_is_kept() {
        for length in [BUFFER_SIZE - 7, BUFFER_SIZE - 3, BUFFER_SIZE, 10 * BUFFER_SIZE + 1] {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            write!(file, "{}step 7\nnext\n", "x".repeat(length)).unwrap();
            let lines = lines(&file, &mut 0, false);
            assert!(lines.len() == 2 && lines[0].ends_with("xstep 7") && lines[0].len() <= BUFFER_SIZE, "{length}");
        }
    }

    #[test]
    fn the_last_lines_are_found_from_the_end() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        write!(file, "a\n{}\nb\n", "x".repeat(2 * BUFFER_SIZE)).unwrap();
        let start = |count| start_of_last_lines(&mut LogFile::open(file.path()).unwrap(), count).unwrap();
        assert_eq!([start(1), start(2), start(9)], [2 * BUFFER_SIZE as u64 + 3, 2, 0]);
    }
}
