//! trainctl supervises long training runs. The `trainctl` command is the interface; this library only holds it.
//!
//! `docs/contributing/architecture.md` is the map. Modules import only from those listed after them here, which a test checks.

#![deny(unsafe_code)]

#[cfg(test)]
mod fuzz;

mod cli;

mod supervisor;

mod review;
mod setup;

mod keeper;

mod preflight;

mod runtime;

mod accelerator;
mod alert;
mod checkpoint;
mod data;
mod store;

mod shim;

mod run;

mod failure;

mod framework;
mod plan;
mod retention;

mod config;

mod error;
mod observer;
mod sys;

mod pickle;
mod text;

pub use cli::main;
