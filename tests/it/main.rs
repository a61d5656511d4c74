//! trainctl as its users run it. `scripts/test` sets up what these need, and chooses among them by name:
//!
//! - `docker` needs a Docker engine, `real` and `ray` the Python environment, and `as_root` root.
//! - `hosts`, `slurm`, `tmux`, `chromium` and `promtool` need what `scripts/test-tools` gets.
//! - `mounts::` needs that too, and root and `/dev/fuse`.
//! - `slow` runs only with `--full`.
//!
//! A test never skips itself: what it lacks makes it fail.

mod attach;
mod bad_input;
mod checkpoints;
mod cluster;
mod commands;
mod container;
mod contract;
mod data;
mod endings;
mod glance;
mod harness;
mod layers;
mod mounts;
mod one_writer;
mod output;
mod planning;
mod privacy;
mod probe;
mod real;
mod recovery;
mod released;
mod shipped;
mod stopping;
mod supervisor_log;
mod upgrade;
