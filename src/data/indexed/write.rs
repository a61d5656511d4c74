//! Writes an indexed dataset of any size in constant memory. The files have temporary names until they are complete.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use tempfile::{NamedTempFile, TempPath};

use super::{Dtype, HEADER_BYTES, MAGIC, RawDocument, VERSION};
use crate::data::staging::part_file;
use crate::sys::{disk, files, reading};

/// A batch of documents, already in the byte form that [`Writer`] appends.
#[derive(Default)]
pub struct Documents {
    /// The token ids, as they go into the `.bin`.
    tokens: Vec<u8>,
    /// The length of each sequence, as it goes into the `.idx`.
    lengths: Vec<u8>,
    /// The number of sequences in each document.
    sequences: Vec<u32>,
}

impl Documents {
    /// Adds one document, and appends `eod` to its last sequence.
    ///
    /// As in Megatron's `preprocess_data.py`, empty sequences are left out, so an empty document gets no EOD.
    pub fn push(&mut self, mut sequences: Vec<Vec<u32>>, eod: Option<u32>, dtype: Dtype) -> Result<(), String> {
        sequences.retain(|ids| !ids.is_empty());
        if let (Some(last), Some(eod)) = (sequences.last_mut(), eod) {
            last.push(eod);
        }
        let too_long = |_| "it has over 2^31 tokens, more than the format can hold".to_owned();
        let lengths =
            sequences.iter().map(|ids| i32::try_from(ids.len()).map_err(too_long)).collect::<Result<Vec<_>, _>>()?;
        if dtype == Dtype::U16 && sequences.iter().flatten().max().is_some_and(|id| *id > u16::MAX.into()) {
            return Err("the tokenizer produced an id outside its own vocabulary".to_owned());
        }
        self.sequences.push(u32::try_from(sequences.len()).map_err(too_long)?);
        self.lengths.extend(lengths.iter().flat_map(|length| length.to_le_bytes()));
        for ids in sequences {
            match dtype {
                Dtype::U16 => self.tokens.extend(ids.iter().flat_map(|id| [id.to_le_bytes()[0], id.to_le_bytes()[1]])),
                _ => self.tokens.extend(ids.iter().flat_map(|id| id.to_le_bytes())),
            }
        }
        Ok(())
    }

    /// Adds a document of another dataset, which must have the same [`Dtype`].
    pub fn push_raw(&mut self, document: &RawDocument<'_>) -> Result<(), std::num::TryFromIntError> {
        self.sequences.push(document.lengths.len().try_into()?);
        self.lengths.extend(document.lengths.iter().flat_map(|length| length.to_le_bytes()));
        self.tokens.extend_from_slice(document.bytes);
        Ok(())
    }

    /// How many bytes these documents add to the two files. In the `.idx`, a sequence takes 12 and a document 8.
    pub fn size_on_disk(&self) -> u64 {
        (self.tokens.len() + 3 * self.lengths.len() + 8 * self.sequences.len()) as u64
    }
}

/// A dataset that is being written. The tokens and the sequence lengths go straight to their files, and
/// [`Writer::finish`] adds the rest of the `.idx`.
pub struct Writer {
    dtype: Dtype,
    bin: NamedTempFile,
    idx: NamedTempFile,
    /// The document bounds. They are the last part of the `.idx`, so they wait in a scratch file until the end.
    bounds: BufWriter<File>,
    /// The size of the `.bin` so far.
    bytes: u64,
    sequences: u64,
    documents: u64,
    /// The hash of the `.bin` so far, if a digest was requested.
    bin_hasher: Option<blake3::Hasher>,
}

/// A complete dataset that is synced and closed, but still has its temporary names. Dropping it deletes the files.
pub struct StagedDataset {
    bin: TempPath,
    idx: TempPath,
    /// The sizes of the `.bin` and the `.idx`, in bytes.
    pub sizes: [u64; 2],
    pub documents: u64,
    pub tokens: u64,
    /// The digest of both files' bytes, if it was requested.
    pub digest: Option<String>,
}

impl Writer {
    /// Starts a dataset in temporary files in `folder`. `with_digest` requests [`StagedDataset::digest`].
    pub fn new(folder: &Path, dtype: Dtype, with_digest: bool) -> io::Result<Self> {
        let bin = part_file(folder)?;
        let mut idx = part_file(folder)?;
        let mut bounds = BufWriter::new(tempfile::tempfile_in(folder)?);
        idx.seek(io::SeekFrom::Start(HEADER_BYTES))?;
        bounds.write_all(&0_u64.to_le_bytes())?;
        let bin_hasher = with_digest.then(blake3::Hasher::new);
        Ok(Self { dtype, bin, idx, bounds, bytes: 0, sequences: 0, documents: 0, bin_hasher })
    }

    pub fn append(&mut self, documents: &Documents) -> io::Result<()> {
        self.bin.write_all(&documents.tokens)?;
        self.idx.write_all(&documents.lengths)?;
        disk::start_writeback(self.bin.as_file(), self.bytes, documents.tokens.len() as u64);
        if let Some(hasher) = &mut self.bin_hasher {
            hasher.update(&documents.tokens);
        }
        self.bytes += documents.tokens.len() as u64;
        self.documents += documents.sequences.len() as u64;
        for count in &documents.sequences {
            self.sequences += u64::from(*count);
            self.bounds.write_all(&self.sequences.to_le_bytes())?;
        }
        Ok(())
    }

    /// Writes the header, the byte offsets and the document bounds, and syncs both files.
    pub fn finish(self) -> io::Result<StagedDataset> {
        let Self { dtype, bin, idx, bounds, bytes, sequences, documents, bin_hasher } = self;
        let counts = [sequences.to_le_bytes(), (documents + 1).to_le_bytes()].concat();
        let mut file = idx.as_file();
        file.write_all_at(&[&MAGIC[..], &VERSION.to_le_bytes(), &[dtype.code], &counts].concat(), 0)?;

        // The offsets follow from the lengths, which are read back from the file.
        let mut offsets = BufWriter::with_capacity(1 << 16, file);
        let mut offset = 0_u64;
        for length in super::read::read_numbers::<4>(|into, at| file.read_exact_at(into, at), HEADER_BYTES, sequences) {
            offsets.write_all(&offset.to_le_bytes())?;
            offset += u64::from(u32::from_le_bytes(length?)) * u64::from(dtype.bytes);
        }
        let mut bounds = bounds.into_inner()?;
        bounds.rewind()?;
        io::copy(&mut bounds, &mut offsets.into_inner()?)?;

        // The digest covers the bytes of the `.idx`, followed by the hash of the `.bin`.
        let mut digest = None;
        if let Some(bin_hasher) = bin_hasher {
            file.rewind()?;
            let mut hasher = blake3::Hasher::new();
            hasher.update_reader(file)?.update(bin_hasher.finalize().as_bytes());
            digest = Some(crate::text::short_hex(&hasher));
        }
        bin.as_file().sync_all().and(idx.as_file().sync_all())?;
        let sizes = [bytes, HEADER_BYTES + 12 * sequences + 8 * (documents + 1)];
        let (bin, idx) = (bin.into_temp_path(), idx.into_temp_path());
        Ok(StagedDataset { bin, idx, sizes, documents, tokens: bytes / u64::from(dtype.bytes), digest })
    }
}

impl StagedDataset {
    /// Moves the dataset to `prefix`, replacing whatever is there. The old `.idx` is removed first and the new one
    /// arrives last, so an `.idx` is never next to the wrong `.bin`.
    pub fn replace(self, prefix: &Path) -> io::Result<()> {
        reading::read_with(&super::file_of(prefix, "idx"), |idx| fs::remove_file(idx)).known()?;
        self.publish(prefix)
    }

    /// Moves the dataset to `prefix`. Use it only if any dataset already at `prefix` has the same bytes.
    pub fn publish(self, prefix: &Path) -> io::Result<()> {
        for (staged, path) in [self.bin, self.idx].into_iter().zip(super::files_of(prefix)) {
            disk::move_closed(&staged, &path)?;
            staged.keep()?;
        }
        files::sync_folder_of(prefix);
        Ok(())
    }
}
