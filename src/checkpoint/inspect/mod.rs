//! Reads one checkpoint, to find out whether it is complete. Nothing here writes to the disk.
//!
//! [`examination::examine`] is the entry point. It lists the checkpoint's files with `inventory`, and checks them
//! against the framework's layout with `contents`, which uses `shards` for a PyTorch distributed checkpoint. That takes
//! only the files' sizes and a few small reads. `hash` reads every byte, and is used separately.

pub mod contents;
pub mod examination;
pub mod hash;
pub mod inventory;
pub mod shards;
