//! Training data: fetching it, turning it into Megatron's indexed format, and blending it.

mod blend;
pub mod convert;
pub mod download;
pub mod indexed;
mod listing;
mod manifest;
pub mod page_cache;
pub mod prepare;
mod rows;
mod shards;
pub mod sources;
mod staging;
mod tokenizer;
pub mod user_paths;
mod walk;

pub use blend::Category;
pub use manifest::{Manifest, Prefix, Split};
pub use staging::StagingDir;
pub use tokenizer::Tokenizer;

/// Sixteen hex digits that stand for a value.
pub fn digest(value: &impl serde::Serialize) -> String {
    let mut hasher = blake3::Hasher::new();
    // Only a path that is not UTF-8 fails, and is refused where it is found.
    let _ = serde_json::to_writer(&mut hasher, value);
    short(&hasher)
}

fn short(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..16].to_owned()
}
