//! Checkpoints on disk: which are good, who may write them, and moving them out of the trainer's sight.
//!
//! `examination::examine` is the one reader of a checkpoint's files. A stop asks it through the [`Scanner`], and prune,
//! resume and rollback through a [`Catalog`]. They gather and act, while `retention` and `run::resume` decide.

pub mod aside;
mod catalog;
pub mod checksums;
mod contents;
mod examination;
pub mod flaw;
mod folder;
mod hash;
mod inventory;
mod loss_history;
pub mod manager;
mod moves;
pub mod pins;
pub mod prune;
pub mod reclaim;
pub mod resume;
pub mod rollback;
mod scan;
mod shards;
#[cfg(test)]
mod tests;
mod trackers;
mod trash;

pub use crate::domain::health::{CatalogEntry, CheckpointKind};
pub use catalog::{Catalog, JobActivity};
pub use folder::CheckpointFolder;
pub use hash::HashOptions;
pub use scan::Scanner;
