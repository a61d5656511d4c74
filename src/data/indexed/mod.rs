//! Reads and writes Megatron's indexed format: a `.bin` file of bare token ids, and an `.idx` file that locates each
//! sequence in it. A document consists of any number of sequences, usually one.
//!
//! The `.idx` is little-endian and has four parts:
//!
//! 1. A header of 34 bytes: the magic string (9), the version (8), the dtype's code (1), the number of sequences (8)
//!    and the number of document bounds (8).
//! 2. The length of each sequence in tokens, as an i32.
//! 3. The byte offset of each sequence in the `.bin`, as an i64.
//! 4. The document bounds, as i64: the number of sequences before each document, and then the total.

mod read;
mod scan;
mod write;

use std::path::{Path, PathBuf};

pub use read::{Dataset, Summary, check_prefix_exists};
pub use scan::RawDocument;
pub use write::{Documents, StagedDataset, Writer};

const MAGIC: &[u8; 9] = b"MMIDIDX\0\0";
const VERSION: u64 = 1;
const HEADER_BYTES: u64 = 34;

/// The integer type of the token ids in a `.bin` file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dtype {
    /// Megatron's number for the type, which the header stores.
    code: u8,
    /// The size of one id.
    pub bytes: u8,
    pub name: &'static str,
}

impl Dtype {
    pub const U16: Self = Self { code: 8, bytes: 2, name: "uint16" };
    pub const I32: Self = Self { code: 4, bytes: 4, name: "int32" };
    /// Every type that can hold tokens. Megatron's two float types are left out.
    const ALL: [Self; 6] = [
        Self::U16,
        Self::I32,
        Self { code: 1, bytes: 1, name: "uint8" },
        Self { code: 2, bytes: 1, name: "int8" },
        Self { code: 3, bytes: 2, name: "int16" },
        Self { code: 5, bytes: 8, name: "int64" },
    ];

    /// Decodes bytes of a `.bin` file.
    pub fn ids(self, bytes: &[u8]) -> impl Iterator<Item = i64> {
        let (width, is_signed) = (usize::from(self.bytes), self.name.starts_with('i'));
        bytes.chunks_exact(width).map(move |bytes| {
            let is_negative = is_signed && bytes[width - 1] > 127;
            let mut wide = if is_negative { [0xff; 8] } else { [0; 8] };
            wide[..width].copy_from_slice(bytes);
            i64::from_le_bytes(wide)
        })
    }
}

/// Appends `.extension` to `prefix`. Unlike [`Path::with_extension`], it keeps any dots that the prefix has.
pub fn file_of(prefix: &Path, extension: &str) -> PathBuf {
    let mut name = prefix.as_os_str().to_owned();
    name.push(format!(".{extension}"));
    name.into()
}

/// Returns the paths of a dataset's `.bin` and `.idx` files, in that order.
pub fn files_of(prefix: &Path) -> [PathBuf; 2] {
    ["bin", "idx"].map(|extension| file_of(prefix, extension))
}

/// Removes a final `.bin` or `.idx`, because users also name a dataset by either of its files.
pub fn prefix_of(path: &Path) -> PathBuf {
    let is_one_of_its_files = path.extension().is_some_and(|extension| extension == "idx" || extension == "bin");
    if is_one_of_its_files { path.with_extension("") } else { path.to_owned() }
}
