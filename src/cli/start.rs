//! `trainctl start`

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::console::Console;
use super::output::{self, Format};
use super::project::{Project, Selection};
use super::{before_launch, request, supervise};
use crate::checkpoint::aside;
use crate::config::{CommandLine, Config};
use crate::control::View;
use crate::domain::run::{Checkpoint, Command, Phase, Reply, RunSpec};
use crate::error::Refusal;
use crate::prelaunch;
use crate::prelaunch::checks;
use crate::progress_sink::ProgressSink;
use crate::runtime::{self, docker};
use crate::store::preparing::{Claim, Preparing};
use crate::store::{Snapshot, Store, owner};
use crate::sys::{files, reading};

#[derive(clap::Args, Default)]
pub struct Args {
    /// Stay until the run ends. SIGTERM and Ctrl-C then stop it gracefully
    #[arg(long)]
    pub foreground: bool,
    /// Print the launch, and do nothing
    #[arg(long, conflicts_with = "foreground")]
    pub dry_run: bool,
    /// Set the checkpoints aside, and train from step 0. `trainctl rollback --undo` puts them back
    #[arg(long)]
    pub fresh: bool,
    /// Launch although a job that trainctl did not launch uses this folder or the GPUs
    #[arg(long)]
    pub ignore_other_jobs: bool,
    /// Take this node's job for gone, though the node cannot be reached. Make sure that it is off
    #[arg(long, value_name = "NODE", conflicts_with = "dry_run")]
    pub assume_dead: Vec<String>,
    #[command(flatten)]
    pub format: Format,
    /// Added to the job's arguments
    #[arg(last = true, value_name = "ARGS")]
    pub extra_args: Vec<String>,
    /// For a caller that goes on, and has handlers of its own.
    #[arg(skip)]
    pub keep_signals: bool,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let (store, reply) = submit(selection, args)?;
    reply.map_or(Ok(()), |reply| report(&store, &reply, &args.format))
}

/// The reply is `None` after a dry run, and after a run that was seen to its end in the foreground.
pub fn submit(selection: &Selection, args: &Args) -> Result<(Store, Option<Reply>)> {
    let (project, began) = (Project::find(selection)?, jiff::Timestamp::now());
    let store = project.store();
    let read_config =
        |view: &View| project.snapshot(&project.source(view), selection.overrides.clone(), args.extra_args.clone());
    let mut view = View::of(&store)?;
    if args.dry_run {
        return dry_run(read_config(&view)?, &args.format).map(|()| (store, None));
    }
    request::refuse_on_another_host(&view)?;
    for node in &args.assume_dead {
        view.assume_dead(&store, node)?;
        output::note(format_args!("Node {node} is taken for dead."));
    }
    if !args.assume_dead.is_empty() && view.supervised && !args.foreground {
        return Ok((store, Some(Reply::Noted)));
    }

    let submit = |view: &View, command| match args.foreground {
        true => supervise::in_foreground(&store, command),
        false => request::ask(&store, view, command).map(Some),
    };
    if view.phase().is_active() {
        if args.fresh {
            bail!(Refusal::WrongState("the run is active; stop it before `trainctl start --fresh`".to_owned()));
        }
        // Adoption goes by the snapshot, so it needs no valid config.
        let unchanged = |running: &Snapshot| {
            read_config(&view)
                .is_ok_and(|now| Config { blend: running.config.blend.clone(), ..now.config } == running.config)
        };
        if view
            .snapshot
            .as_ref()
            .is_some_and(|running| !view.supervised && running.attached_job.is_none() && !unchanged(running))
        {
            output::note(
                "note: the job keeps the config that it was started with; `trainctl restart` applies the file",
            );
        }
        match submit(&view, Command::Adopt)? {
            Some(Reply::NothingRunning) => view = View::of(&store)?,
            reply => return Ok((store, reply)),
        }
    }

    let mut snapshot = read_config(&view)?;
    snapshot.deadline()?;
    checks::mounts::require(&snapshot.config)?;
    let others =
        if args.ignore_other_jobs { Vec::new() } else { checks::find_other_jobs(&project.real, &snapshot.config) };
    let (other_store, other_name) =
        if project.scratch { (project.real.clone(), "real") } else { (project.real.scratch(), "scratch") };
    let other = View::of(&other_store)?.phase();
    if other.is_active() || other == Phase::Preparing {
        bail!(Refusal::WrongState(format!(
            "the {other_name} run is active; stop it first with `trainctl graceful-stop`"
        )));
    }
    let mut console = Console::catching_signals()?;
    // A scratch run's folder lies inside the real run's, which must be the owner's too.
    let open = || project.real.open_for_writing().and_then(|()| store.open_for_writing());
    let is_the_first = !project.real.runtime_dir().exists();
    if snapshot.config.workdir.is_dir() {
        console.claim = Some(open().and_then(|()| Preparing::claim(&store, &view.run))?);
    }
    let ready = match is_finished(&view, &snapshot).filter(|_| !args.fresh && !project.scratch) {
        Some(finished) => {
            snapshot = finished;
            Ok(())
        }
        None => before_launch::get_ready(&project, &view, &mut snapshot, args.ignore_other_jobs, others, &console),
    };
    args.foreground.then(crate::supervisor::keep_signals_for_the_supervisor).transpose()?;
    match console.release_signals(args.foreground || args.keep_signals).and(ready) {
        Err(_) if args.foreground && console.is_cancelled() => {
            return output::print("Stopped before the launch.").map(|()| (store, None));
        }
        Err(error) if is_the_first => {
            console.claim.take().into_iter().for_each(Claim::leave_no_trace);
            return Err(error);
        }
        ready => ready.and_then(|()| open())?,
    }
    let (mut spec, config) = store_config(&store, &view, &snapshot)?;
    spec.prepared_since = Some(began);
    // A smoke run that was stopped resumes. Any other starts over, so that it can be run again and again.
    let is_gone = |checkpoint: &Checkpoint| reading::entry(&checkpoint.path).exists().map(|is_there| !is_there);
    let scratch_anew = project.scratch
        && (view.phase() != Phase::Stopped || view.run.checkpoint.as_ref().map_or(Ok(false), is_gone)?);
    if args.fresh || scratch_anew {
        (spec.fresh, spec.line) = (true, spec.snapshot.clone());
        project.scratch.then(|| clear_scratch(&snapshot)).transpose()?;
    }
    let reply = submit(&view, Command::Start { spec: spec.clone(), config })?;
    if matches!(reply, Some(Reply::AlreadySupervised | Reply::AlreadyFinished | Reply::Adopted)) {
        Snapshot::discard(&store, &spec);
    }
    if matches!(reply, Some(Reply::Launched { .. })) && !project.scratch {
        super::install::note_an_idle_unit(&snapshot.source);
    }
    Ok((store, reply))
}

/// The snapshot with the last launch's data, if that makes it the launch of a run that has finished. Nothing is then
/// launched, so nothing needs to be ready.
fn is_finished(view: &View, snapshot: &Snapshot) -> Option<Snapshot> {
    let (last, attempt) = view.snapshot.as_ref().zip(view.run.attempt.as_ref())?;
    let mut same = snapshot.clone();
    same.config.blend.clone_from(&last.config.blend);
    let is_the_same =
        same.config.name == last.config.name && same.config.data == last.config.data && same.launches_as(last);
    (is_the_same && view.run.has_finished(&attempt.spec)).then_some(same)
}

/// Returns what the machine and the journal get of it.
pub fn store_config(store: &Store, view: &View, snapshot: &Snapshot) -> Result<(RunSpec, serde_json::Value)> {
    let spec = snapshot.save(store, view.run.attempt.as_ref().map(|attempt| &attempt.spec))?;
    Ok((spec, serde_json::to_value(snapshot.config.without_secrets())?))
}

/// Deletes the scratch run's checkpoints, and what was set aside of them.
pub fn clear_scratch(snapshot: &Snapshot) -> Result<()> {
    let checkpoints = &snapshot.config.checkpoints;
    let folders = checkpoints.dir.clone().zip(checkpoints.state_dir()).filter(|_| snapshot.protected.is_some());
    let Some((dir, state_dir)) = folders.filter(|(_, state_dir)| !owner::is_claimed(state_dir)) else { return Ok(()) };
    for folder in [dir, aside::home(&state_dir)] {
        let removed = files::optional(std::fs::remove_dir_all(&folder)).map(drop).map_err(anyhow::Error::from);
        let removed = removed.or_else(|error| {
            if snapshot.config.docker.is_some() && !folder.is_symlink() {
                docker::empty_folder(snapshot, &folder)
            } else {
                Err(error)
            }
        });
        removed
            .with_context(|| format!("cannot clear the last scratch run's checkpoints; remove {}", folder.display()))?;
    }
    Ok(())
}

fn dry_run(mut snapshot: Snapshot, format: &Format) -> Result<()> {
    snapshot.config.blend = prelaunch::prepared_blend(&snapshot.config);
    if snapshot.config.data.is_some() && snapshot.config.blend.is_none() {
        output::note("note: the data's placeholders are filled in once `trainctl prepare` has run");
    }
    let snapshot = &snapshot;
    let line = runtime::describe(snapshot).map_err(Refusal::Usage)?;
    if format.json {
        let argv = CommandLine::of(&snapshot.config).map_err(Refusal::Usage)?.argv;
        output::json(&json!({ "command": line, "argv": argv, "config": snapshot.config.without_secrets() }))?;
    } else {
        output::print(line)?;
    }
    output::note(
        "note: trainctl runs this below its shim, which takes the output to a file and adds the probe to PYTHONPATH",
    );
    let findings = checks::check_files(snapshot, None);
    // The config may be meant for another machine, so these do not fail a dry run.
    findings.problems.iter().chain(&findings.warnings).for_each(output::warn);
    Ok(())
}

/// Says what came of a request to launch.
pub fn report(store: &Store, reply: &Reply, format: &Format) -> Result<()> {
    let view = View::of(store)?;
    let line = describe(store, reply, &view)?;
    if format.json {
        output::note(line);
        return output::json(&super::status::Status::of(&view, None));
    }
    output::print(line)
}

pub fn describe(store: &Store, reply: &Reply, view: &View) -> Result<String> {
    let name = view.run.spec().map_or("the run", |spec| &spec.name);
    let attempt = view.run.attempt.as_ref();
    Ok(match reply {
        Reply::Noted => format!("The supervisor of {name} goes on from there; see `trainctl status`."),
        Reply::Launched { attempt: number } if view.is_queued => {
            format!("Submitted {name}, attempt {number}, which waits in the queue. Follow it with `trainctl status`.")
        }
        Reply::Launched { attempt: number } => {
            let resumes = attempt
                .and_then(|attempt| attempt.non_persistent.or(attempt.resumes_from))
                .map(|step| format!(", resuming from step {step}"));
            format!(
                "Launched {name}, attempt {number}{}. Follow it with `trainctl status` and `trainctl logs -f`.",
                resumes.unwrap_or_default()
            )
        }
        Reply::Adopted if view.phase() == Phase::Stopping => {
            format!("Adopted {name}. It is being stopped, and that goes on.")
        }
        Reply::Adopted => format!("Adopted {name}, whose job was left as it was."),
        Reply::AlreadyFinished => {
            let at = view.step().map(|step| format!(" at step {step}")).unwrap_or_default();
            format!(
                "{name} has finished{at}. To launch it again, change its arguments, for instance to train for more steps, or use `trainctl rollback`."
            )
        }
        Reply::NotLaunched { why } => bail!("{name} was not launched: {why}"),
        _ => {
            let by = store.supervisor_pid().map(|pid| format!(" by pid {pid}")).unwrap_or_default();
            bail!(Refusal::WrongState(format!(
                "{name} is already supervised{by}; see `trainctl status`, or use `trainctl restart`"
            )))
        }
    })
}
