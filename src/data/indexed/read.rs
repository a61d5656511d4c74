//! Reads and checks an indexed dataset, whichever tool wrote it.
//!
//! All reads go through [`pages::read_without_evicting`], so that they do not evict the cached pages of a job that is
//! training on the dataset.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::{Dtype, HEADER_BYTES, MAGIC, VERSION, file_of, files_of};
use crate::data::user_paths;
use crate::sys::reading::ReadError;
use crate::sys::{mounts, pages};
use crate::text;

/// An open dataset with a valid header. [`Dataset::check`] verifies the rest.
pub struct Dataset {
    pub prefix: PathBuf,
    pub dtype: Dtype,
    pub documents: u64,
    pub sequences: u64,
    pub(super) bin: File,
    idx: File,
}

/// The statistics of a dataset that has passed its check.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub prefix: PathBuf,
    pub dtype: &'static str,
    pub documents: u64,
    pub sequences: u64,
    pub tokens: u64,
    pub empty_documents: u64,
    pub longest_sequence: u64,
    /// The digest of the `.idx` file, which is all that Megatron's index cache depends on.
    #[serde(skip)]
    pub digest: String,
}

/// Iterates over `count` numbers of `N` bytes each, starting at byte `offset`. It calls `read` with a buffer to fill
/// and the offset to read from.
pub(super) fn read_numbers<const N: usize>(
    read: impl Fn(&mut [u8], u64) -> io::Result<()>,
    offset: u64,
    count: u64,
) -> impl Iterator<Item = io::Result<[u8; N]>> {
    const NUMBERS_PER_READ: u64 = 1 << 16;
    let mut buffer = Vec::<[u8; N]>::new();
    let mut used = 0;
    (0..count).map(move |index| {
        if used == buffer.len() {
            buffer.resize(usize::try_from(NUMBERS_PER_READ.min(count - index)).unwrap_or(1), [0; N]);
            read(buffer.as_flattened_mut(), offset + index * N as u64)?;
            used = 0;
        }
        used += 1;
        Ok(buffer[used - 1])
    })
}

/// Checks that both files of the dataset `prefix` exist. If neither does, the error suggests a similar prefix.
pub fn check_prefix_exists(prefix: &Path) -> Result<()> {
    let [bin, idx] = files_of(prefix);
    match (user_paths::is_file(&bin)?, user_paths::is_file(&idx)?) {
        (true, true) => return Ok(()),
        (true, false) => {
            bail!("{} has no .idx beside it, so its conversion did not finish; convert it again", bin.display())
        }
        (false, true) => bail!("{} has no .bin beside it; copy that too, or convert the data again", idx.display()),
        (false, false) => {}
    }
    let hint = match similar_prefix(prefix) {
        Some(similar) => format!("Did you mean {}?", similar.display()),
        None => "A prefix is the path of a .bin and its .idx, without the extension".to_owned(),
    };
    bail!("there is no {}. {hint}", idx.display())
}

/// Returns the existing prefix that the user most likely meant, such as `c4_text_document` for `c4`.
fn similar_prefix(prefix: &Path) -> Option<PathBuf> {
    let folder = if prefix.is_dir() { prefix } else { prefix.parent()? };
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let entries = fs::read_dir(folder).ok()?.flatten();
    let mut names: Vec<String> =
        entries.filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".idx")?.to_owned())).collect();
    names.sort();
    let name = prefix.file_name().unwrap_or_default().to_string_lossy();
    let with_suffix = names.iter().map(String::as_str).find(|known| known.starts_with(&format!("{name}_")));
    let similar = with_suffix.or_else(|| text::closest_match(&name, names.iter().map(String::as_str)))?;
    Some(folder.join(similar))
}

impl Dataset {
    pub fn open(prefix: &Path) -> Result<Self> {
        check_prefix_exists(prefix)?;
        let open =
            |path: PathBuf| File::open(&path).map_err(|error| ReadError::new(&user_paths::real_path(&path), &error));
        let bin = open(file_of(prefix, "bin"))?;
        let idx = open(file_of(prefix, "idx"))?;
        let Header { dtype, sequences, documents } =
            read_header(&idx, prefix).map_err(|error| as_damage(prefix, error))?;
        Ok(Self { prefix: prefix.to_owned(), dtype, documents, sequences, bin, idx })
    }

    pub(super) fn read_numbers<const N: usize>(
        &self,
        offset: u64,
        count: u64,
    ) -> impl Iterator<Item = io::Result<[u8; N]>> {
        read_numbers(|into, at| pages::read_without_evicting(&self.idx, into, at), offset, count)
    }

    fn digest(&self) -> io::Result<String> {
        let size = self.idx.metadata()?.len();
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; 1 << 18];
        for offset in (0..size).step_by(buffer.len()) {
            buffer.truncate(usize::try_from(size - offset).unwrap_or(usize::MAX));
            pages::read_without_evicting(&self.idx, &mut buffer, offset)?;
            hasher.update(&buffer);
        }
        Ok(crate::text::short_hex(&hasher))
    }

    /// The position of the sequences' byte offsets in the `.idx`.
    fn offsets_start(&self) -> u64 {
        HEADER_BYTES + 4 * self.sequences
    }

    /// The position of the document bounds in the `.idx`.
    pub(super) fn bounds_start(&self) -> u64 {
        HEADER_BYTES + 12 * self.sequences
    }

    /// Checks that the whole `.idx` is consistent with itself and with the size of the `.bin`. It reads no tokens.
    pub fn check(&self) -> Result<Summary> {
        self.summarize().map_err(|error| as_damage(&self.prefix, error))
    }

    fn summarize(&self) -> Result<Summary> {
        // Each sequence must begin where the previous one ends, and the last must end where the `.bin` does.
        let mut end = 0_u64;
        let mut longest = 0;
        let offsets = self.read_numbers(self.offsets_start(), self.sequences);
        for (index, (length, offset)) in self.read_numbers(HEADER_BYTES, self.sequences).zip(offsets).enumerate() {
            let length = i32::from_le_bytes(length?);
            let offset = u64::from_le_bytes(offset?);
            let Ok(length) = u64::try_from(length) else { bail!("sequence {index} has the length {length}") };
            ensure!(offset == end, "sequence {index} begins at byte {offset}, and the one before ends at {end}");
            end = end.saturating_add(length * u64::from(self.dtype.bytes));
            longest = longest.max(length);
        }
        let size = self.bin.metadata()?.len();
        ensure!(size == end, "its .bin has {size} bytes, and its .idx describes {end}");

        // The document bounds must start at 0, never decrease, and end at the number of sequences.
        let mut previous = 0;
        let mut empty_documents = 0;
        for (index, bound) in self.read_numbers(self.bounds_start(), self.documents + 1).enumerate() {
            let bound = u64::from_le_bytes(bound?);
            let highest = if index == 0 { 0 } else { self.sequences };
            ensure!((previous..=highest).contains(&bound), "document {index} begins at sequence {bound}, out of order");
            if index > 0 && bound == previous {
                empty_documents += 1;
            }
            previous = bound;
        }
        ensure!(previous == self.sequences, "its documents cover {previous} of its {} sequences", self.sequences);
        Ok(Summary {
            prefix: self.prefix.clone(),
            dtype: self.dtype.name,
            documents: self.documents,
            sequences: self.sequences,
            tokens: end / u64::from(self.dtype.bytes),
            empty_documents,
            longest_sequence: longest,
            digest: self.digest()?,
        })
    }

    fn read_u64(&self, offset: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        pages::read_without_evicting(&self.idx, &mut bytes, offset)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Returns the byte offset in the `.bin` at which a document starts.
    fn document_start(&self, document: u64) -> io::Result<u64> {
        let sequence = self.read_u64(self.bounds_start() + 8 * document)?;
        if sequence < self.sequences {
            self.read_u64(self.offsets_start() + 8 * sequence)
        } else {
            Ok(self.bin.metadata()?.len())
        }
    }

    /// Returns a document's token ids, or only the last `limit` of them. Call it after [`Dataset::check`].
    pub fn document(&self, index: u64, limit: u64) -> Result<Vec<i64>> {
        ensure!(index < self.documents, "it has {}, counted from 0", text::pluralize(self.documents, "document"));
        let width = u64::from(self.dtype.bytes);
        let end = self.document_start(index + 1)? / width;
        self.tokens((self.document_start(index)? / width).max(end.saturating_sub(limit))..end)
    }

    /// Returns the positions of the tokens of some sequences, among all tokens of the dataset. It checks what it reads,
    /// so it needs no [`Dataset::check`].
    pub fn token_range(&self, sequences: Range<u64>) -> Result<Range<u64>> {
        let read = || {
            let size = self.bin.metadata()?.len();
            let start_of = |sequence| {
                if sequence < self.sequences { self.read_u64(self.offsets_start() + 8 * sequence) } else { Ok(size) }
            };
            let (start, end) = (start_of(sequences.start)?, start_of(sequences.end)?);
            ensure!(start <= end && end <= size, "sequence {} lies outside its .bin", sequences.start);
            let width = u64::from(self.dtype.bytes);
            Ok(start / width..end / width)
        };
        read().map_err(|error| as_damage(&self.prefix, error))
    }

    /// Returns the document that a sequence belongs to, and all of that document's sequences.
    pub fn document_of(&self, sequence: u64) -> Result<(u64, Range<u64>)> {
        let search = || {
            let bound = |document: u64| self.read_u64(self.bounds_start() + 8 * document);
            let mut candidates = 0..self.documents;
            // Usually each document is one sequence, so the first try is the document with the same number.
            let mut document = sequence.min(self.documents.saturating_sub(1));
            while !candidates.is_empty() {
                let sequences = bound(document)?..bound(document + 1)?;
                if sequences.contains(&sequence) {
                    return Ok((document, sequences));
                }
                candidates =
                    if sequence < sequences.start { candidates.start..document } else { document + 1..candidates.end };
                document = candidates.start.midpoint(candidates.end);
            }
            bail!("sequence {sequence} belongs to no document")
        };
        search().map_err(|error| as_damage(&self.prefix, error))
    }

    /// Returns the token ids at these positions, which must be within the dataset.
    pub fn tokens(&self, positions: Range<u64>) -> Result<Vec<i64>> {
        let width = usize::from(self.dtype.bytes);
        let mut bytes = vec![0; usize::try_from(positions.end.saturating_sub(positions.start))? * width];
        pages::read_without_evicting(&self.bin, &mut bytes, positions.start * width as u64)
            .map_err(|error| ReadError::new(&user_paths::real_path(&file_of(&self.prefix, "bin")), &error))?;
        Ok(self.dtype.ids(&bytes).collect())
    }
}

/// Reports `error` as damage to the dataset, unless it is a failed read, which proves no damage.
fn as_damage(prefix: &Path, error: anyhow::Error) -> anyhow::Error {
    let verdict = format!("{} cannot be trained on, and needs to be copied or converted again", prefix.display());
    user_paths::reduce_to_read_failure(&file_of(prefix, "idx"), error.context(verdict))
}

struct Header {
    dtype: Dtype,
    sequences: u64,
    documents: u64,
}

/// Reads the header of an `.idx`, whose layout the parent module describes, and checks the file's size against it.
fn read_header(idx: &File, prefix: &Path) -> Result<Header> {
    let size = idx.metadata()?.len();
    let mut header = [0; 34];
    ensure!(size >= HEADER_BYTES, "its .idx has only {size} bytes");
    pages::read_without_evicting(idx, &mut header, 0)?;
    if header == [0; 34] && !mounts::is_local(&user_paths::real_path(prefix)) {
        let why = "it reads as zeros; check its mount, and if the mount is healthy, copy or convert the dataset again";
        bail!(ReadError::implausible(&user_paths::real_path(&file_of(prefix, "idx")), why));
    }
    ensure!(!header.starts_with(b"TNTIDX"), "it is in the old `lazy` or `cached` format, not `mmap`");
    ensure!(header.starts_with(MAGIC), "its .idx does not start with Megatron's header");
    let number = |at: usize| u64::from_le_bytes(std::array::from_fn(|index| header[at + index]));
    ensure!(number(9) == VERSION, "its .idx is of version {}, not {VERSION}", number(9));
    let dtype = Dtype::ALL.into_iter().find(|dtype| dtype.code == header[17]);
    let dtype = dtype.with_context(|| format!("its dtype code, {}, is not an integer type", header[17]))?;
    let sequences = number(18);
    let bounds = number(26);
    let expected = u128::from(HEADER_BYTES) + 12 * u128::from(sequences) + 8 * u128::from(bounds);
    // A multimodal dataset has one more byte for each sequence.
    let fits = [expected, expected + u128::from(sequences)].contains(&size.into());
    ensure!(fits && bounds > 0, "its .idx has {size} bytes, and its header calls for {expected}");
    Ok(Header { dtype, sequences, documents: bounds - 1 })
}
