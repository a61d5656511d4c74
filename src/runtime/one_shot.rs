//! Acts on a job that has no shim for a parent, because it was attached or because its shim was killed.
//!
//! The shim's program is run once for each action, next to the job. `shim/program/one_shot.rs` has its subcommands.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};

use super::shim_control;
use crate::shim::NodeFolder;
use crate::shim::protocol::{self, ShimEvent, SignalRequest};
use crate::sys::procfs::ProcessId;

/// A way to run the shim's program where the job runs. All pids and paths are as the job sees them.
pub trait OneShot {
    /// Runs one subcommand to its end, and returns its output.
    fn run(&self, subcommand: &str, arguments: Vec<String>) -> Result<String>;

    /// Finds the ranks below `roots`, and records them in `folder` if they have changed.
    fn update_survey(&self, folder: &NodeFolder, roots: &[ProcessId]) -> Result<()> {
        let mut arguments = vec![folder.path().to_string_lossy().into_owned()];
        arguments.extend(roots.iter().map(ProcessId::to_string));
        let recorded = ShimEvent::Surveyed(folder.report()?.survey);
        for event in ShimEvent::parse_all(&self.run("survey", arguments)?) {
            if event != recorded {
                folder.append(&event)?;
            }
        }
        Ok(())
    }

    /// Sends the stop signal, and records the outcome in `folder`.
    ///
    /// The file `marker` is created first, exclusively, so that the signal is never sent twice.
    fn signal(&self, folder: &NodeFolder, marker: &str, request: &SignalRequest) -> Result<()> {
        let output = self.run("signal", vec![marker.to_owned(), request.to_string()])?;
        for event in ShimEvent::parse_all(&output) {
            folder.append(&event)?;
        }
        Ok(())
    }

    /// Kills `roots` and their descendants.
    fn kill(&self, roots: &[ProcessId]) -> Result<()> {
        self.run("kill", roots.iter().map(ProcessId::to_string).collect())?;
        Ok(())
    }
}

/// Runs the shim's program as a plain process on this machine.
pub struct OnHost {
    program: PathBuf,
}

impl OnHost {
    /// Uses the copy of the program that is in `folder`.
    pub fn new(folder: &NodeFolder) -> Self {
        Self { program: folder.file(protocol::PROGRAM) }
    }
}

impl OneShot for OnHost {
    fn run(&self, subcommand: &str, arguments: Vec<String>) -> Result<String> {
        let mut command = Command::new(&self.program);
        command.arg(subcommand).args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let output = shim_control::spawn(&mut command)?.wait_with_output()?;
        if !output.status.success() {
            bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
