//! Prepares training data: downloads it, tokenizes it into Megatron's indexed format, and computes the blend.
//!
//! The pipeline has five stages. [`prepare`] drives stages 2 to 5 from the config's `[data]` table.
//!
//! 1. [`download`] fetches files over HTTP or from a Hugging Face dataset.
//! 2. [`sources`] expands files, folders and globs into a sorted list of input files, using `walk` and `selection`.
//!    `shards` divides that list into groups, and knows from its records which groups are already tokenized.
//! 3. [`convert`] tokenizes the remaining groups on all cores. It reads the files with `rows`, encodes the text with a
//!    [`Tokenizer`], and writes `.bin` and `.idx` files with [`indexed`].
//! 4. Every dataset is checked. That includes datasets that another tool tokenized, whose lists `prefix_list` parses.
//!    `filter` then compares their documents, to drop copies and to hold some out for validation.
//! 5. `blend` gives each dataset the weight that meets `data.mix`, and `manifest` publishes the result for the job.
//!
//! A *prefix* is a dataset's path without `.bin` or `.idx`, and a *shard* is a dataset that `prepare` wrote.
//!
//! Three modules support the stages. [`user_paths`] reads paths without mistaking a failed read for a missing file.
//! `staging` gives each process a folder for unfinished output. [`page_cache`] loads the finished data into memory
//! before a launch.
//!
//! [`samples`] goes the other way, from a job's samples to their documents. It finds a document's file and row in what
//! `source_rows` recorded in stage 3.

mod blend;
pub mod convert;
pub mod download;
mod filter;
pub mod indexed;
mod manifest;
pub mod page_cache;
mod prefix_list;
pub mod prepare;
mod rows;
pub mod samples;
mod selection;
mod shards;
mod source_rows;
pub mod sources;
mod staging;
mod tokenizer;
pub mod user_paths;
mod walk;

pub use manifest::{Category, Manifest, Prefix, Split};
pub use staging::StagingDir;
pub use tokenizer::Tokenizer;
