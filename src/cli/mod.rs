//! The command line: one file per command, each of which parses, calls and prints.

mod alert;
mod attach;
mod away;
mod before_launch;
mod check;
mod checkpoints;
mod console;
mod data;
mod demo;
mod drill;
mod events;
mod explain;
mod init;
mod install;
mod logs;
mod manual;
mod output;
mod plan;
mod prepare;
mod prewarm;
mod project;
mod prune;
mod report;
mod request;
mod rollback;
mod schedule;
mod service;
mod stacks;
mod start;
mod status;
mod stop;
mod supervise;
mod top;
mod wait;

use std::process::ExitCode;

use anyhow::Result;
use clap::{FromArgMatches, Parser, Subcommand};

use project::Selection;

/// Launches a training run, stops it with a verified checkpoint, and resumes it
#[derive(Parser)]
#[command(version, max_term_width = 110, after_help = EXIT_STATUS)]
struct Cli {
    #[command(flatten)]
    selection: Selection,
    #[command(subcommand)]
    command: Command,
}

const EXIT_STATUS: &str =
    "Exit status: 0 done, 1 the command failed, 2 bad usage or config, 3 not in a state for that, 4 the run failed.";

#[derive(Subcommand)]
enum Command {
    /// Check, prepare, prewarm, and launch or resume the run; or adopt a job that has lost its supervisor
    Start(start::Args),
    /// Stop the job with a checkpoint, and verify it
    GracefulStop {
        #[command(flatten)]
        args: stop::Args,
        #[command(flatten)]
        schedule: schedule::Args,
    },
    /// Stop with a checkpoint, reread the config, and resume
    Restart(stop::RestartArgs),
    /// End the job now, without a checkpoint
    Kill(output::Format),
    /// Show where the run stands
    Status(output::Format),
    /// Watch the run live: loss, step time, ranks, devices, checkpoints, events and the log
    Top,
    /// Write the run's curves, time ledger and incidents as one HTML file, or as JSON or CSV
    Report(report::Args),
    /// Print the run's metrics in Prometheus's format
    Metrics,
    /// Print the job's output
    Logs(logs::Args),
    /// Print what has happened to the run
    Events(events::Args),
    /// Wait for the run to end: exit 0 if it finished, 3 if it was stopped, 4 if it failed
    Wait(wait::Args),
    /// Print where each rank is in its Python code
    Stacks(output::Format),
    /// Say why the run, or the job of any log, died, and what to do
    Explain(explain::Args),
    /// Find the parallel layouts that fit, and the quickest among them
    Plan(plan::Args),
    /// Find all that would make a launch fail
    Check(check::Args),
    /// Download, run the [[prepare]] steps, and convert and blend the data
    Prepare(prepare::Args),
    /// Fill the caches that the ranks would wait for
    Prewarm(prewarm::Args),
    /// Tokenize, inspect and download data
    #[command(subcommand)]
    Data(data::Command),
    /// List, verify and pin checkpoints
    #[command(subcommand)]
    Checkpoints(checkpoints::Command),
    /// Remove the checkpoints that the keep_* keys do not keep
    Prune(prune::Args),
    /// Resume from an earlier checkpoint, and set the later ones aside
    Rollback(rollback::Args),
    /// Rehearse launch, stop and resume with the real job, in a scratch checkpoint folder
    Drill(drill::Args),
    /// Watch and stop a job that something else launched
    Attach(attach::Args),
    /// Write a trainctl.toml to start from
    Init(init::Args),
    /// Write the systemd unit, and the timer or cron line that prunes
    Install(install::Args),
    /// Send a test message to each [[alert]], and one heartbeat
    TestAlerts,
    /// Train a small model on the CPU, stop it, and resume it
    Demo(demo::Args),
    /// Print the JSON Schema of trainctl.toml, for editors
    Schema,
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Write the man pages
    ManPages(manual::ManPages),
    #[command(hide = true)]
    Supervise(supervise::Args),
    #[command(hide = true)]
    Deliver(alert::Delivery),
    #[command(hide = true, subcommand)]
    Service(service::Command),
}

impl Command {
    /// It reads the run's files, prints lines, and has no answer of its own for an outage.
    fn may_wait_for_a_mount(&self) -> bool {
        use Command::*;
        matches!(self, Start(start::Args { foreground: false, .. }) | Restart(_) | Check(_) | Prepare(_) | Prewarm(_))
            || matches!(self, Report(_) | Logs(_) | Events(_) | Wait(_) | Stacks(_) | Explain(_))
            || matches!(self, Checkpoints(_) | Prune(_) | Rollback(_))
    }
}

/// Runs the `trainctl` command with this process's arguments.
pub fn main() -> ExitCode {
    let parsed = Cli::from_arg_matches(&manual::command().get_matches());
    let Cli { selection, command } = parsed.unwrap_or_else(|error| error.exit());
    output::log_to_stderr(
        matches!(command, Command::Supervise(_) | Command::Deliver(_))
            || matches!(&command, Command::Start(args) if args.foreground),
    );
    dispatch(&selection, command).unwrap_or_else(|error| away::report(&error).into())
}

fn dispatch(selection: &Selection, command: Command) -> Result<ExitCode> {
    if command.may_wait_for_a_mount() {
        away::Target::of(selection).mention_an_outage();
    }
    match command {
        Command::GracefulStop { args, schedule } if schedule.is_given() => stop::later(selection, &args, &schedule),
        Command::GracefulStop { args, .. } => return stop::gracefully(selection, &args),
        Command::Restart(args) => return stop::restart(selection, &args),
        Command::Kill(format) => return stop::kill(selection, &format),
        Command::Check(args) => return check::run(selection, &args),
        Command::Plan(args) => return plan::run(selection, &args),
        Command::Prepare(args) => prepare::run(selection, &args),
        Command::Prewarm(args) => prewarm::run(selection, &args),
        Command::Data(command) => data::run(selection, &command),
        Command::Start(args) => start::run(selection, &args),
        Command::Status(format) => return status::run(selection, &format),
        Command::Logs(args) => logs::run(selection, &args),
        Command::Events(args) => events::run(selection, &args),
        Command::Top => top::run(selection),
        Command::Report(args) => report::run(selection, &args),
        Command::Metrics => return status::metrics(selection),
        Command::Schema => output::json(&crate::config::schema()),
        Command::Completions(args) => manual::completions(&args),
        Command::ManPages(args) => manual::man_pages(&args),
        Command::Wait(args) => wait::run(selection, &args),
        Command::Stacks(format) => stacks::run(selection, &format),
        Command::Checkpoints(command) => checkpoints::run(selection, &command),
        Command::Prune(args) => prune::run(selection, &args),
        Command::Rollback(args) => rollback::run(selection, &args),
        Command::Drill(args) => drill::run(selection, &args),
        Command::Attach(args) => attach::run(selection, &args),
        Command::Init(args) => init::run(selection, &args),
        Command::Demo(args) => demo::run(selection, &args),
        Command::Explain(args) => explain::run(selection, &args),
        Command::Install(args) => install::run(selection, &args),
        Command::TestAlerts => alert::test(selection),
        Command::Deliver(delivery) => alert::deliver(&delivery),
        Command::Service(command) => return service::run(selection, &command),
        Command::Supervise(args) => supervise::run(&args),
    }
    .map(|()| ExitCode::SUCCESS)
}
