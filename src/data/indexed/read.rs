//! Reads and checks a dataset that any tool wrote, without taking its pages from a job that trains on it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::{Dtype, HEADER, MAGIC, VERSION, file_of, files_of};
use crate::data::user_paths;
use crate::sys::reading::Unknown;
use crate::sys::{mounts, pages};
use crate::text;

pub struct Dataset {
    pub prefix: PathBuf,
    pub dtype: Dtype,
    pub documents: u64,
    sequences: u64,
    bin: File,
    idx: File,
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub prefix: PathBuf,
    pub dtype: &'static str,
    pub documents: u64,
    pub sequences: u64,
    pub tokens: u64,
    pub empty_documents: u64,
    pub longest_sequence: u64,
    /// Of the `.idx`, which is all that Megatron's index cache depends on.
    #[serde(skip)]
    pub digest: String,
}

/// `count` numbers of `N` bytes, from `offset` on.
pub(super) fn numbers<const N: usize>(
    read: impl Fn(&mut [u8], u64) -> io::Result<()>,
    offset: u64,
    count: u64,
) -> impl Iterator<Item = io::Result<[u8; N]>> {
    const AT_ONCE: u64 = 1 << 16;
    let (mut buffer, mut used) = (Vec::<[u8; N]>::new(), 0);
    (0..count).map(move |index| {
        if used == buffer.len() {
            buffer.resize(usize::try_from(AT_ONCE.min(count - index)).unwrap_or(1), [0; N]);
            read(buffer.as_flattened_mut(), offset + index * N as u64)?;
            used = 0;
        }
        used += 1;
        Ok(buffer[used - 1])
    })
}

/// Says which prefix was most likely meant, if `typed` is none.
pub fn find_prefix(typed: &Path) -> Result<()> {
    let [bin, idx] = files_of(typed);
    match (user_paths::is_file(&bin)?, user_paths::is_file(&idx)?) {
        (true, true) => return Ok(()),
        (true, false) => {
            bail!("{} has no .idx beside it, so its conversion did not finish; convert it again", bin.display())
        }
        (false, true) => bail!("{} has no .bin beside it; copy that too, or convert the data again", idx.display()),
        (false, false) => {}
    }
    let folder = if typed.is_dir() { Some(typed) } else { typed.parent() };
    let folder = folder.map(|folder| if folder.as_os_str().is_empty() { Path::new(".") } else { folder });
    let names = folder.into_iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.file_name());
    let mut names: Vec<String> =
        names.filter_map(|name| Some(name.to_str()?.strip_suffix(".idx")?.to_owned())).collect();
    names.sort();
    let name = typed.file_name().unwrap_or_default().to_string_lossy();
    let extended = names.iter().map(String::as_str).find(|known| known.starts_with(&format!("{name}_")));
    let hint = match folder.zip(extended.or_else(|| text::nearest(&name, names.iter().map(String::as_str)))) {
        Some((folder, nearest)) => format!("Did you mean {}?", folder.join(nearest).display()),
        None => "A prefix is the path of a .bin and its .idx, without the extension".to_owned(),
    };
    bail!("there is no {}. {hint}", idx.display())
}

impl Dataset {
    pub fn open(prefix: &Path) -> Result<Self> {
        find_prefix(prefix)?;
        let open = |path: PathBuf| File::open(&path).map_err(|error| Unknown::new(&user_paths::real(&path), &error));
        let [bin, idx] = files_of(prefix).map(open);
        let (bin, idx) = (bin?, idx?);
        let (dtype, sequences, documents) = read_header(&idx, prefix).map_err(|error| damaged(prefix, error))?;
        Ok(Self { prefix: prefix.to_owned(), dtype, documents, sequences, bin, idx })
    }

    fn numbers<const N: usize>(&self, offset: u64, count: u64) -> impl Iterator<Item = io::Result<[u8; N]>> {
        numbers(|into, at| pages::read_gently(&self.idx, into, at), offset, count)
    }

    fn digest(&self) -> io::Result<String> {
        let (mut hasher, mut buffer, size) = (blake3::Hasher::new(), vec![0; 1 << 18], self.idx.metadata()?.len());
        for offset in (0..size).step_by(buffer.len()) {
            buffer.truncate(usize::try_from(size - offset).unwrap_or(usize::MAX));
            pages::read_gently(&self.idx, &mut buffer, offset)?;
            hasher.update(&buffer);
        }
        Ok(crate::data::short(&hasher))
    }

    fn offsets_at(&self) -> u64 {
        HEADER + 4 * self.sequences
    }

    fn bounds_at(&self) -> u64 {
        HEADER + 12 * self.sequences
    }

    /// Reads the whole `.idx`, and of the `.bin` only its size.
    pub fn check(&self) -> Result<Summary> {
        self.summarise().map_err(|error| damaged(&self.prefix, error))
    }

    fn summarise(&self) -> Result<Summary> {
        let (mut end, mut longest) = (0_u64, 0);
        let offsets = self.numbers(self.offsets_at(), self.sequences);
        for (index, (length, offset)) in self.numbers(HEADER, self.sequences).zip(offsets).enumerate() {
            let (length, offset) = (i32::from_le_bytes(length?), u64::from_le_bytes(offset?));
            let Ok(length) = u64::try_from(length) else { bail!("sequence {index} has the length {length}") };
            ensure!(offset == end, "sequence {index} begins at byte {offset}, and the one before ends at {end}");
            (end, longest) = (end.saturating_add(length * u64::from(self.dtype.bytes)), longest.max(length));
        }
        let size = self.bin.metadata()?.len();
        ensure!(size == end, "its .bin has {size} bytes, and its .idx describes {end}");

        let (mut before, mut empty_documents) = (0, 0);
        for (index, bound) in self.numbers(self.bounds_at(), self.documents + 1).enumerate() {
            let bound = u64::from_le_bytes(bound?);
            let latest = if index == 0 { 0 } else { self.sequences };
            ensure!((before..=latest).contains(&bound), "document {index} begins at sequence {bound}, out of order");
            empty_documents += u64::from(index > 0 && bound == before);
            before = bound;
        }
        ensure!(before == self.sequences, "its documents cover {before} of its {} sequences", self.sequences);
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

    /// Up to the last `limit` tokens of a document. Call it after [`Dataset::check`].
    pub fn document(&self, index: u64, limit: u64) -> Result<Vec<i64>> {
        ensure!(index < self.documents, "it has {}, counted from 0", text::count(self.documents, "document"));
        let number = |offset| {
            self.numbers(offset, 1).next().transpose().map(|read| u64::from_le_bytes(read.unwrap_or_default()))
        };
        let start_of = |document: u64| match number(self.bounds_at() + 8 * document)? {
            sequence if sequence < self.sequences => number(self.offsets_at() + 8 * sequence),
            _ => Ok(self.bin.metadata()?.len()),
        };
        let (width, end) = (usize::from(self.dtype.bytes), start_of(index + 1)?);
        let start = start_of(index)?.max(end.saturating_sub(limit.saturating_mul(width as u64)));
        let mut bytes = vec![0; usize::try_from(end.saturating_sub(start))?];
        pages::read_gently(&self.bin, &mut bytes, start)
            .map_err(|error| Unknown::new(&user_paths::real(&file_of(&self.prefix, "bin")), &error))?;
        let is_signed = self.dtype.name.starts_with('i');
        let id = |bytes: &[u8]| {
            let mut wide = [if is_signed && bytes[width - 1] > 127 { 255 } else { 0 }; 8];
            wide[..width].copy_from_slice(bytes);
            i64::from_le_bytes(wide)
        };
        Ok(bytes.chunks_exact(width).map(id).collect())
    }
}

/// A read that fails says nothing against the dataset.
fn damaged(prefix: &Path, error: anyhow::Error) -> anyhow::Error {
    let verdict = format!("{} cannot be trained on, and needs to be copied or converted again", prefix.display());
    user_paths::without_a_verdict(&file_of(prefix, "idx"), error.context(verdict))
}

/// The type, and the numbers of sequences and documents.
fn read_header(idx: &File, prefix: &Path) -> Result<(Dtype, u64, u64)> {
    let (mut header, size) = ([0; 34], idx.metadata()?.len());
    ensure!(size >= HEADER, "its .idx has only {size} bytes");
    pages::read_gently(idx, &mut header, 0)?;
    if header == [0; 34] && !mounts::is_local(&user_paths::real(prefix)) {
        let why = "it reads as zeros; check its mount, and if that is sound, copy or convert it anew";
        bail!(Unknown::implausible(&user_paths::real(&file_of(prefix, "idx")), why));
    }
    ensure!(!header.starts_with(b"TNTIDX"), "it is in the old `lazy` or `cached` format, not `mmap`");
    ensure!(header.starts_with(MAGIC), "its .idx does not begin as Megatron's do");
    let number = |at: usize| u64::from_le_bytes(std::array::from_fn(|index| header[at + index]));
    ensure!(number(9) == VERSION, "its .idx is of version {}, not {VERSION}", number(9));
    let dtype = Dtype::ALL.into_iter().find(|dtype| dtype.code == header[17]);
    let dtype = dtype.with_context(|| format!("its type, {}, is not one of whole numbers", header[17]))?;
    let (sequences, bounds) = (number(18), number(26));
    let expected = u128::from(HEADER) + 12 * u128::from(sequences) + 8 * u128::from(bounds);
    // A multimodal one has a byte more for each sequence.
    let fits = [expected, expected + u128::from(sequences)].contains(&size.into());
    ensure!(fits && bounds > 0, "its .idx has {size} bytes, and its header calls for {expected}");
    Ok((dtype, sequences, bounds - 1))
}
