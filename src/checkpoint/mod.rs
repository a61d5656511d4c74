//! Checkpoints on disk: which are good, who may write them, and moving them out of the trainer's sight.
//!
//! `health::examine` is the one judge of a checkpoint. A stop asks it through the [`Scanner`], and prune, resume and
//! rollback through a [`Catalog`].

pub mod aside;
mod catalog;
pub mod checksums;
mod contents;
mod folder;
mod hash;
mod health;
mod inventory;
mod ledger;
mod moves;
pub mod owner;
mod pickle;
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

pub use catalog::{Activity, Catalog, Entry};
pub use folder::{Folder, Kind, Reach};
pub use hash::Effort;
pub use scan::Scanner;
