//! The user's code: which files it consists of, what git says about it, and how a launch runs a frozen copy of it.
//!
//! `start` and `restart` make a [`Capture`], which lists every file with its hash, and holds a copy of each if
//! `job.freeze_code` is set. Every launch from that snapshot then runs the copy, or else is compared with the list.
//!
//! - `kinds` says which files count as code, `roots` where to look for them, and `search` finds them.
//! - `git` reads the commit and the uncommitted diff, and `redact` takes the secrets out of text.
//! - `capture` stores the result in the run's folder.
//! - `frozen` adapts a launch to the copy. Python reads the copy through `loader.py`.

mod capture;
mod frozen;
mod git;
mod kinds;
mod redact;
mod roots;
mod search;

pub use capture::{Capture, Changes, Version};
pub use git::Repository;
pub use redact::Redactor;
