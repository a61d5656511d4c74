//! The command line. Each command parses its arguments, calls an operation in `ops`, and prints the outcome.
//!
//! This file lists the commands with their help texts, and most commands have a file of the same name. The doc comments
//! on clap's types are the text of `--help`, of the man pages and of `docs/reference/commands.md`.
//!
//! The commands have these parts in common:
//!
//! - [`project`] has the global options that select a run.
//! - [`output`] prints results and notes, and [`ticker`] shows a line of progress.
//! - [`terminal`] and [`console`] connect an operation to the terminal and to Ctrl-C.
//! - [`teammate`] passes a command on another user's run to that user's process.
//! - [`page_data`] gathers what the web page of `dashboard` and `report` shows.
//! - [`mount_guard`] keeps `status`, `metrics`, `graceful-stop` and `kill` from hanging on a network mount.

mod alert;
mod attach;
mod background;
mod changes;
mod check;
mod checkpoints;
mod command_groups;
mod console;
mod dashboard;
mod data;
mod demo;
mod drill;
mod events;
mod explain;
mod export;
mod fork;
mod init;
mod install;
mod logs;
mod manifest_table;
mod manual;
mod mount_guard;
mod output;
mod page_data;
mod plan;
mod prepare;
mod prewarm;
mod project;
mod prune;
mod redirect;
#[cfg(test)]
mod reference;
mod report;
mod restart;
mod rollback;
mod runs;
mod save;
mod service;
mod stacks;
mod start;
mod status;
mod stop;
mod supervise;
mod teammate;
mod terminal;
mod ticker;
mod top;
mod wait;

use std::process::ExitCode;

use anyhow::Result;
use clap::{FromArgMatches, Parser, Subcommand};

use output::LogStyle;
use project::{Selection, SelectionArgs};

/// Launches a training run, stops it with a verified checkpoint, and resumes it
#[derive(Parser)]
#[command(version, max_term_width = 110, after_help = EXIT_STATUS)]
struct Cli {
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(subcommand)]
    command: Command,
}

const EXIT_STATUS: &str = "Exit status: 0 success, 1 the command failed, 2 invalid command line or config, \
    3 the run is in the wrong state, 4 the run has failed.";

#[derive(Subcommand)]
enum Command {
    /// Launch the run, or resume it from its newest good checkpoint
    ///
    /// The command checks the machine, prepares the data and prewarms caches, and returns once the job is launched. A
    /// supervisor then watches the job in the background.
    ///
    /// If the job is running without a supervisor, the command adopts it and leaves it undisturbed. If the run is
    /// already supervised or being prepared, the command exits 3. If the run has finished, nothing is launched unless
    /// you have rolled it back or changed its command line, `job.env`, `[data]` or its image.
    ///
    /// The launch is refused if another job uses the checkpoint folder, if the run has had checkpoints and none is
    /// good, if the disk has no room for a save, or if a node of the last attempt cannot be reached.
    Start(start::Args),
    /// Save a checkpoint, verify it, and stop the job
    ///
    /// The job gets `stop.signal`, on which it saves and exits. A job with no stop handler is ended after its next
    /// periodic checkpoint instead. The command exits 0 only if every step trained before your request is in a verified
    /// checkpoint. `trainctl start` resumes the run.
    ///
    /// The supervisor carries out the stop, so you may close the terminal. The command also works if the supervisor has
    /// died, and it cancels a `start` that is still preparing.
    GracefulStop(stop::GracefulStopArgs),
    /// Stop the job with a checkpoint, and resume it with the current config
    ///
    /// The command rereads the config, and applies the overrides and arguments that the run was started with. It checks
    /// and prepares the result, and tries the new recipe, before it stops anything. If that fails, the job keeps
    /// running. If the stop loses its checkpoint, the run still resumes from the one before, and the command exits 1.
    ///
    /// The new attempt gets the supervisor's environment, with this shell's values of the variables in `job.pass_env`.
    /// A learning rate that differs from the checkpoint's is refused, because Megatron would ignore it or fail to load.
    /// Use `trainctl lr` instead.
    Restart(restart::Args),
    /// End the job at once, without saving a checkpoint
    ///
    /// Every process of the job gets SIGKILL, so the steps since the last checkpoint are lost. The command exits 0 once
    /// the processes are gone, and works even if the supervisor has died. To keep those steps, use
    /// `trainctl graceful-stop`.
    Kill(output::Format),
    /// Save a checkpoint now, verify it, and keep training
    ///
    /// The job saves at the end of its current step, and its losses are the same as without the save. The command
    /// exits 0 only if every step trained before your request is in a verified checkpoint. It needs Megatron-Bridge or
    /// Megatron-LM, launched by trainctl.
    Save(save::Args),
    /// Scale the learning rate, or show how it has been scaled
    ///
    /// The scale multiplies the recipe's whole schedule from the next step on, and the optimizer keeps its state. It
    /// works on a running job and on a stopped run, and lasts through crashes, restarts and reboots. A rollback drops
    /// the changes that came after its step. It needs Megatron-Bridge or Megatron-LM, launched by trainctl.
    Lr(changes::LrArgs),
    /// Skip steps that the run has not trained yet, or show the skipped steps
    ///
    /// A skipped step reads its batches and does not train on them. Later steps keep their usual data and learning
    /// rate. For steps that are already trained, use `trainctl rollback --skip`. It needs Megatron-Bridge or
    /// Megatron-LM, launched by trainctl.
    Skip(changes::SkipArgs),
    /// Show the run's state, step, loss and newest checkpoint
    ///
    /// The command needs neither a supervisor nor a valid config. It exits 0 whenever it can determine the state, even
    /// if the run has failed.
    Status(output::Format),
    /// List your runs on this machine, from any folder
    ///
    /// The list includes the runs that other users have opened to you, and for root those of every user. A run whose
    /// folder has been deleted is left out.
    Runs(output::Format),
    /// Watch the run live: loss, step time, ranks, devices, checkpoints, events and the log
    ///
    /// Press s, p, e or l to show only the status, plots, events or log, and Esc to go back. Press q to quit, which
    /// leaves the run alone.
    Top,
    /// Show every run on this machine in a browser, live
    ///
    /// The command prints a link, and serves the page until you press Ctrl-C. The page has each run's curves, time
    /// breakdown, GPUs, events and log, for the runs that `trainctl runs` lists. It can change nothing, and only
    /// somebody who has the link can open it.
    Dashboard(dashboard::Args),
    /// Write the dashboard's page for the run as one HTML file, or its figures as JSON or CSV
    Report(report::Args),
    /// Print the run's metrics in Prometheus's text format
    Metrics,
    /// Print the job's output
    ///
    /// By default, the output of every attempt is printed in order. With several nodes, each line starts with its
    /// node's name. Control codes are removed on a terminal, while a pipe receives a single node's log unchanged.
    Logs(logs::Args),
    /// Print the run's event history: launches, saves, stops, config changes and failures
    Events(events::Args),
    /// Wait until the run ends, and then print its status
    ///
    /// The command exits 0 if the run finished, 3 if it was stopped, and 4 if it failed. It keeps waiting through
    /// automatic restarts, and until the hooks and copies are done.
    Wait(wait::Args),
    /// Print the Python stack of every rank
    ///
    /// Use this when the job seems stuck. The job is not disturbed. It must have been launched by trainctl with the
    /// probe, which is the default.
    Stacks(output::Format),
    /// Say why a job failed, and what to do about it
    ///
    /// The command prints the failure class, the lines that show it, whether a restart is worth trying, and a remedy.
    /// It explains the run's latest failure, or the log of any job, even one that trainctl did not launch.
    Explain(explain::Args),
    /// Predict which parallelism settings fit in memory, and which of them is fastest
    ///
    /// The prediction needs no GPU. It is an estimate, so try a layout before you rely on it.
    Plan(plan::Args),
    /// Check the config against the machine, and report whatever would make a launch fail
    ///
    /// A problem makes the command exit 1, and would block a launch. A warning does neither. `trainctl start` runs the
    /// same checks. It is safe to run this command while the job trains.
    Check(check::Args),
    /// Download the data, run the preparation commands, and tokenize and blend the result
    ///
    /// This carries out `[[download]]`, `[[prepare]]` and `[data]` in the config, and skips whatever is up to date.
    /// `trainctl start` does the same, so you need this command only to do the work ahead of time or on other machines.
    Prepare(prepare::Args),
    /// Build the caches that the ranks would otherwise wait for at start-up
    ///
    /// This prepares the data if necessary, and then runs the config's `[[prewarm]]` entries. It needs no GPU.
    /// `trainctl start` does the same.
    Prewarm(prewarm::Args),
    /// Tokenize, inspect and download data, or find the documents of a step
    #[command(subcommand)]
    Data(data::Command),
    /// List, verify, pin, copy and fetch checkpoints
    #[command(subcommand)]
    Checkpoints(checkpoints::Command),
    /// Delete the checkpoints that the retention policy does not keep
    ///
    /// The `keep_*` keys under `[checkpoints]` are the policy, and nothing is deleted without one. The supervisor
    /// prunes after each save, so this command is for cron, for a stopped run, and for trying out a policy. While the
    /// run is active, the config that it was started with applies.
    Prune(prune::Args),
    /// Make a stopped run resume from an earlier checkpoint
    ///
    /// The command verifies that checkpoint, points the tracker files at it, and sets the later checkpoints aside.
    /// It drops any change of the learning rate after that step. Nothing is deleted, and `--undo` reverses it.
    /// Afterwards, `trainctl start` resumes the run.
    Rollback(rollback::Args),
    /// Make a new run that begins from one of this run's checkpoints
    ///
    /// The command writes `NAME.toml`, which extends this run's config, and copies the checkpoint to the new run's own
    /// folder. The arguments and overrides of this run's last launch are written into the file, and so is any `--set`
    /// that you give here. Unless you edit it, the fork trains exactly as this run did.
    Fork(fork::Args),
    /// Convert a checkpoint to a Hugging Face model
    ///
    /// Megatron-Bridge does the conversion in the job's image, with no GPU, so it can run while the job trains. The
    /// command then loads the result with `transformers`, and fails if any weight is missing.
    Export(export::Args),
    /// Rehearse a launch, a graceful stop and a resume with the real job
    ///
    /// The job runs as the scratch run, so the real checkpoints are not touched. The command exits 0 if everything
    /// worked, and reports how long the start, the save and the resume took. The drill needs the GPUs, so the real run
    /// must be stopped.
    Drill(drill::Args),
    /// Watch a job that something else launched, so that it can be stopped gracefully
    ///
    /// The job must be on this machine, and no config is needed. Afterwards, commands such as `trainctl status` and
    /// `trainctl graceful-stop` work on it. trainctl never stops or restarts an attached job by itself.
    Attach(attach::Args),
    /// Write a trainctl.toml to start from
    ///
    /// The file goes in the current folder, or at the path given with `-c`. An existing file is never replaced.
    ///
    /// After `trainctl attach`, and unless you describe another job with the options, it writes the config that would
    /// launch the attached job: its image, mounts, variables, script, arguments and checkpoint folder.
    Init(init::Args),
    /// Install a systemd service for the run, and a timer or cron entry that prunes its checkpoints
    ///
    /// With the service, the job saves before the host shuts down, and resumes after it boots. The command writes the
    /// files, which needs root or `--user`, and prints the `systemctl` command that enables them. It never reloads
    /// systemd, because a reload can take the GPUs away from running containers.
    Install(install::Args),
    /// Send a test message to each alert in the config, and one heartbeat
    ///
    /// The command prints the result for each, and exits 1 unless all were sent.
    TestAlerts,
    /// Try trainctl: train a small model on the CPU, stop it, and resume it
    ///
    /// The demo works in a temporary folder, and shows each command that it runs. It uses the first Python on PATH that
    /// has PyTorch. If there is none, it downloads about 3 GB to install one in `~/.cache/trainctl/demo-python`.
    /// `--set` applies to the demo's own config.
    Demo(demo::Args),
    /// Print the JSON Schema of trainctl.toml, for editors
    Schema,
    /// Print the completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Write a man page for each command
    ManPages(manual::ManPagesArgs),
    #[command(hide = true)]
    Supervise(supervise::Args),
    #[command(hide = true)]
    Deliver(alert::DeliverArgs),
    #[command(hide = true)]
    RunHooks(background::Args),
    #[command(hide = true)]
    StartAfter(background::Args),
    #[command(hide = true)]
    Share(background::Args),
    #[command(hide = true)]
    PageData(page_data::Args),
    #[command(hide = true)]
    AsTeammate(teammate::Args),
    #[command(hide = true, subcommand)]
    Service(service::Command),
}

impl Command {
    /// Whether the command reads the run's files and simply waits if their mount hangs. The user is then told why.
    fn may_wait_for_a_mount(&self) -> bool {
        matches!(
            self,
            Self::Start(start::Args { foreground: false, .. })
                | Self::Restart(_)
                | Self::Save(_)
                | Self::Lr(_)
                | Self::Skip(_)
                | Self::Check(_)
                | Self::Prepare(_)
                | Self::Prewarm(_)
                | Self::Report(_)
                | Self::Logs(_)
                | Self::Events(_)
                | Self::Wait(_)
                | Self::Stacks(_)
                | Self::Explain(_)
                | Self::Checkpoints(_)
                | Self::Prune(_)
                | Self::Rollback(_)
                | Self::Fork(_)
                | Self::Export(_)
        )
    }

    fn log_style(&self) -> LogStyle {
        match self {
            Self::Supervise(_)
            | Self::Deliver(_)
            | Self::RunHooks(_)
            | Self::StartAfter(_)
            | Self::Share(_)
            | Self::Start(start::Args { foreground: true, .. }) => LogStyle::Timestamped,
            _ => LogStyle::Plain,
        }
    }
}

/// Runs the `trainctl` command with this process's arguments.
pub fn main() -> ExitCode {
    // This records where the binary is, before an upgrade can move it.
    let _ = crate::control::client::executable();
    let matches = manual::command().try_get_matches().unwrap_or_else(|error| redirect::improve(error).exit());
    let Cli { selection, command } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    output::log_to_stderr(command.log_style());
    let result = dispatch(&selection.into(), command).or_else(|error| match error.downcast_ref() {
        Some(refusal) => teammate::forward(refusal),
        None => Err(error),
    });
    result.unwrap_or_else(|error| output::report_error(&error).into())
}

fn dispatch(selection: &Selection, command: Command) -> Result<ExitCode> {
    if command.may_wait_for_a_mount() {
        mount_guard::note_outage_in_background(selection);
    }
    match command {
        // These commands choose their own exit status.
        Command::GracefulStop(args) => return stop::graceful_stop(selection, &args),
        Command::Restart(args) => return restart::run(selection, &args),
        Command::Kill(format) => return stop::kill(selection, &format),
        Command::Save(args) => return save::run(selection, &args),
        Command::Status(format) => return status::run(selection, &format),
        Command::Metrics => return status::metrics(selection),
        Command::Check(args) => return check::run(selection, &args),
        Command::Plan(args) => return plan::run(selection, &args),
        Command::Service(command) => return service::run(selection, &command),
        Command::AsTeammate(args) => {
            let Cli { selection, command } =
                Cli::try_parse_from(["trainctl".to_owned()].iter().chain(&args.arguments))?;
            return dispatch(&args.permit(&selection.into(), &command)?, command);
        }

        Command::Start(args) => start::run(selection, &args)?,
        Command::Lr(args) => changes::lr(selection, &args)?,
        Command::Skip(args) => changes::skip(selection, &args)?,
        Command::Top => top::run(selection)?,
        Command::Dashboard(args) => dashboard::run(selection, &args)?,
        Command::PageData(args) => page_data::run(selection, &args)?,
        Command::Report(args) => report::run(selection, &args)?,
        Command::Logs(args) => logs::run(selection, &args)?,
        Command::Events(args) => events::run(selection, &args)?,
        Command::Wait(args) => wait::run(selection, &args)?,
        Command::Stacks(format) => stacks::run(selection, &format)?,
        Command::Explain(args) => explain::run(selection, &args)?,
        Command::Prepare(args) => prepare::run(selection, &args)?,
        Command::Prewarm(args) => prewarm::run(selection, &args)?,
        Command::Data(command) => data::run(selection, &command)?,
        Command::Checkpoints(command) => checkpoints::run(selection, &command)?,
        Command::Prune(args) => prune::run(selection, &args)?,
        Command::Rollback(args) => rollback::run(selection, &args)?,
        Command::Fork(args) => fork::run(selection, &args)?,
        Command::Export(args) => export::run(selection, &args)?,
        Command::Runs(format) => runs::run(selection, &format)?,
        Command::RunHooks(args) => background::run_hooks(&args)?,
        Command::StartAfter(args) => background::start_after(&args)?,
        Command::Share(args) => background::share(&args)?,
        Command::Drill(args) => drill::run(selection, &args)?,
        Command::Attach(args) => attach::run(selection, &args)?,
        Command::Init(args) => init::run(selection, &args)?,
        Command::Install(args) => install::run(selection, &args)?,
        Command::TestAlerts => alert::test(selection)?,
        Command::Demo(args) => demo::run(selection, &args)?,
        Command::Schema => output::json(&crate::config::schema())?,
        Command::Completions(args) => manual::completions(&args)?,
        Command::ManPages(args) => manual::man_pages(&args)?,
        Command::Supervise(args) => supervise::run(&args)?,
        Command::Deliver(args) => alert::deliver(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}
