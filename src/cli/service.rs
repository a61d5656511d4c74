//! The hidden commands that `systemd/trainctl@.service` runs.
//!
//! An installed unit file outlasts upgrades of trainctl, so these commands must never change.

use std::process::ExitCode;

use anyhow::Result;

use super::project::Selection;
use super::supervise::ThisProcess;
use super::terminal::Terminal;
use super::{output, start};
use crate::ops::service::{self, Outcome};
use crate::sys::systemd::{self, Manager};

/// `EX_TEMPFAIL`. No unit file lists it in `RestartPreventExitStatus`, so systemd starts the service again.
const TRY_AGAIN: u8 = 75;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record why the service is starting or stopping
    Occasion {
        /// The name of the systemd unit
        unit: String,
        /// The unit belongs to the user's own systemd
        #[arg(long)]
        user: bool,
    },
    /// Supervise the run, and launch it if a launch is due or an operator started the service
    Run,
}

pub fn run(selection: &Selection, command: &Command) -> Result<ExitCode> {
    let result = match command {
        Command::Occasion { unit, user } => {
            systemd::record_trigger(if *user { Manager::User } else { Manager::System }, unit).map_err(Into::into)
        }
        Command::Run => run_service(selection),
    };
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) if service::should_retry(&error) => {
            output::report_error(&error);
            Ok(TRY_AGAIN.into())
        }
        Err(error) => Err(error),
    }
}

fn run_service(selection: &Selection) -> Result<()> {
    match service::run(selection, &ThisProcess, &Terminal)? {
        Outcome::RunEnded => Ok(()),
        Outcome::NotLaunched(phase) => {
            output::print(format_args!("The run stays {phase}; run `systemctl start` to launch it."))
        }
        Outcome::StoppedBeforeLaunch => start::print_stopped_before_launch(),
        Outcome::Declined(message) => output::print(message),
    }
}
