//! Reads small text files that people edit, such as configs, in whichever Unicode encoding the editor has saved them.
//!
//! The `String` errors in this module are clauses that can follow the file's name in a message.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use super::reading::ReadError;

const DEFAULT_LIMIT_MIB: u64 = 4;

/// Reads a text file of at most 4 MiB.
pub fn read(path: &Path) -> Result<String, String> {
    read_up_to(path, DEFAULT_LIMIT_MIB)
}

/// Reads a text file of at most `limit_mib` MiB. The limit keeps a dataset that was named by mistake from filling the
/// memory.
pub fn read_up_to(path: &Path, limit_mib: u64) -> Result<String, String> {
    let bytes = read_bytes(path, limit_mib).map_err(|error| format!("it cannot be read: {error}"))?;
    to_text(bytes, limit_mib)
}

/// Like [`read`], but keeps a failed read (the outer error) apart from a file with bad content (the inner error).
pub fn try_read(path: &Path) -> io::Result<Result<String, String>> {
    let bytes = read_bytes(path, DEFAULT_LIMIT_MIB)?;
    if bytes.as_ref().is_some_and(|bytes| bytes.starts_with(&[0; 4])) {
        return Err(ReadError::implausible(path, "it reads as zeros").into());
    }
    Ok(to_text(bytes, DEFAULT_LIMIT_MIB))
}

/// Returns the file's bytes, or `None` if it is over the limit.
fn read_bytes(path: &Path, limit_mib: u64) -> io::Result<Option<Vec<u8>>> {
    let limit = limit_mib << 20;
    let file = File::open(path)?;
    if file.metadata()?.len() > limit {
        return Ok(None);
    }
    // A pipe or a device reports no size, so the read itself is limited too.
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() as u64 <= limit).then_some(bytes))
}

fn to_text(bytes: Option<Vec<u8>>, limit_mib: u64) -> Result<String, String> {
    let Some(bytes) = bytes else {
        return Err(format!("it is over the limit of {limit_mib} MiB; check that it is the file you meant"));
    };
    let text = decode(&bytes)?;
    // A file with no newline may end its lines with carriage returns alone.
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

/// Decodes UTF-8 with or without a byte order mark, or UTF-16 with one. Invalid text is an error.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (encoding, bom_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let content = &bytes[bom_length..];
    match encoding.decode_without_bom_handling_and_without_replacement(content) {
        Some(text) => Ok(text.into_owned()),
        None if encoding == UTF_8 => {
            let line = content[..Encoding::utf8_valid_up_to(content)].split(|byte| *byte == b'\n').count();
            Err(format!("line {line} is not UTF-8; save the file as UTF-8"))
        }
        None => Err("it is not valid UTF-16; save it as UTF-8".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_windows_saves_reads_the_same() {
        let marked = "\u{feff}name = '训练'";
        let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        for bytes in [marked.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(decode(&bytes).unwrap(), "name = '训练'");
        }
        assert_eq!(decode(b"name = 1\n# \xd1\xb5\xc1\xb7").unwrap_err(), "line 2 is not UTF-8; save the file as UTF-8");
    }

    #[test]
    fn a_file_with_no_end_is_refused() {
        assert!(read(Path::new("/dev/zero")).unwrap_err().contains("over the limit of 4 MiB"));
    }
}
