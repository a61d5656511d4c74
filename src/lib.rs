//! trainctl supervises long training runs. The `trainctl` command is the interface; this library only holds it.
//!
//! `docs/contributing/architecture.md` is the map. A module imports only from the modules listed after it here, and a
//! test checks that.

#![deny(unsafe_code)]

#[cfg(test)]
mod fuzz;

mod cli;

mod supervisor;

mod ops;

mod control;

mod job;
mod report;

mod prelaunch;

mod checkpoint;

mod code;

mod runtime;

mod alert;
mod data;
mod planner;
mod store;

mod shim;

mod domain;

mod config;

mod error;
mod progress_sink;
mod sys;

mod pickle;
mod text;

pub use cli::main;
