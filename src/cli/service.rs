//! What `systemd/trainctl@.service` runs. Installed units outlast upgrades, so these commands never change.

use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::project::{Project, Selection};
use super::{alert, output, start, supervise};
use crate::control::{View, client, mount_monitor};
use crate::domain::run::{Attempt, Command as Request, Phase, Reply};
use crate::error::Refusal;
use crate::store::Store;
use crate::sys::procfs::ProcessId;
use crate::sys::{files, raw, reading, systemd, user};

/// While the unit prepares a launch, it names the attempt before. The journal knows of no launch until then.
const LAUNCH_AFTER: &str = "unit-launches-after";
const CANCELLED: &str = "called-off";
const MOST_TAKEOVERS: u32 = 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Note why the unit starts or stops
    Occasion { unit: String },
    /// Supervise the run, and launch it if it is due or an operator started the unit
    Run,
}

/// `EX_TEMPFAIL`. No unit lists it in `RestartPreventExitStatus`, so systemd starts the unit again.
const TRY_AGAIN: u8 = 75;

pub fn run(selection: &Selection, command: &Command) -> Result<ExitCode> {
    let result = match command {
        Command::Occasion { unit } => systemd::note_the_occasion(unit).map_err(Into::into),
        Command::Run => run_the_unit(selection),
    };
    match result {
        Err(error) if reading::is_transient(&error) && !systemd::is_started_by_hand() => {
            output::note(format_args!("error: {error:#}"));
            Ok(TRY_AGAIN.into())
        }
        result => result.map(|()| ExitCode::SUCCESS),
    }
}

/// Repeats `look` for as long as it may have failed for a mount that is late. An operator hears of that at once.
fn wait_for_mounts<T>(look: impl Fn() -> Result<T>) -> Result<T> {
    let mut said = String::new();
    loop {
        // A mount that no list names looks like a project that does not exist.
        let may_be_late = |error: &anyhow::Error| reading::is_transient(error) || error.is::<Refusal>();
        let line = match look() {
            Err(error) if may_be_late(&error) && !systemd::is_started_by_hand() => {
                format!("waiting for the run's folders: {error:#}")
            }
            result => return result,
        };
        if std::mem::replace(&mut said, line.clone()) != line {
            systemd::say_ready();
            systemd::say_status(&line);
            output::note(line);
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn run_the_unit(selection: &Selection) -> Result<()> {
    systemd::ignore_reloads();
    let project = wait_for_mounts(|| {
        let project = Project::find(selection)?;
        mount_monitor::probe(project.store().runtime_dir())?;
        Ok(project)
    })?;
    let store = project.store();
    // Root must not launch what another user can edit.
    if let Some(config) =
        project.config_path.metadata().ok().filter(|_| user::uid() == 0 && !store.private_dir().exists())
    {
        user::become_user(config.uid(), config.gid())?;
    }
    store.open_for_writing()?;
    let (mut view, by_hand) = (View::of(&store)?, systemd::is_started_by_hand());
    while by_hand && view.phase() == Phase::Stopping {
        systemd::say_ready();
        systemd::say_status("waiting for the stop that is under way");
        (!view.supervised).then(|| client::ask(&store, &client::request(Request::Adopt), || ())).transpose()?;
        std::thread::sleep(Duration::from_millis(200));
        view = View::of(&store)?;
    }
    if view.phase().is_active() || !by_hand && (view.run.pending_launch.is_some() || view.unsettled) {
        let reply = take_over(&store)?;
        if reply != Some(Reply::NothingRunning) || !by_hand {
            return Ok(());
        }
        view = View::of(&store)?;
    }
    let mark = reading::text(&store.file(LAUNCH_AFTER)).known()?;
    let was_preparing = mark.map_or(view.phase() == Phase::New, |id| id == latest(&view));
    if !by_hand && !was_preparing {
        systemd::say_ready();
        return output::print(format_args!("The run stays {}; `systemctl start` by hand launches it.", view.phase()));
    }
    launch(selection, &project, &store, &view)
}

/// Becomes the supervisor in the place of any other.
fn take_over(store: &Store) -> Result<Option<Reply>> {
    let mut tries = 1..MOST_TAKEOVERS;
    loop {
        end_another_supervisor(store)?;
        match supervise::in_foreground(store, Request::Adopt) {
            // A command that was waiting for the last one has started another.
            Err(error) if matches!(error.downcast_ref(), Some(Refusal::WrongState(_))) && tries.next().is_some() => {}
            result => return result,
        }
    }
}

/// One that a command started is outside the unit, where a shutdown would not wait for it. The job is not touched.
fn end_another_supervisor(store: &Store) -> Result<()> {
    let began = Instant::now();
    // The lock shows that the pid is of this boot.
    while store.is_supervised()? {
        match store.supervisor_pid().and_then(ProcessId::of) {
            Some(other) => drop(files::optional(raw::send_signal(other, raw::SIGKILL))?),
            // It is on another host, or is just starting.
            None if began.elapsed() > Duration::from_secs(10) => break,
            None => {}
        }
        // One that waits for a hung mount dies only when that answers.
        if began.elapsed() > Duration::from_secs(2) {
            systemd::say_ready();
            systemd::say_status("waiting for the last supervisor to end");
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn latest(view: &View) -> String {
    view.run.attempt.as_ref().map(Attempt::id).unwrap_or_default()
}

fn launch(selection: &Selection, project: &Project, store: &Store, view: &View) -> Result<()> {
    // Before it is ready, so that `systemctl start` itself fails for a bad config.
    let snapshot = project.snapshot(&project.source(view), selection.overrides.clone(), Vec::new())?;
    snapshot.deadline()?;
    wait_for_mounts(|| Ok(snapshot.folders().iter().try_for_each(|folder| mount_monitor::probe(folder))?))?;
    let mark = |text: &str| files::replace_durably(&store.file(LAUNCH_AFTER), text.as_bytes(), files::PRIVATE);
    mark(&latest(view))?;
    systemd::say_ready();
    systemd::say_status("preparing");
    let result = start::run(selection, &start::Args { foreground: true, ..start::Args::default() });
    let is_tried_again = result.as_ref().is_err_and(reading::is_transient) && !systemd::is_started_by_hand();
    if is_tried_again {
        return result;
    }
    if !systemd::host_is_going_down() {
        let _ = mark(CANCELLED);
    }
    // The supervisor tells of all that comes after a launch.
    let has_launched = View::of(store)
        .is_ok_and(|now| latest(&now) != latest(view) && now.run.attempt.is_some_and(|attempt| attempt.was_launched()));
    if let Some(error) = result
        .as_ref()
        .err()
        .filter(|error| !has_launched && !matches!(error.downcast_ref(), Some(Refusal::WrongState(_))))
    {
        alert::tell_of_a_failed_start(&snapshot.config, error);
    }
    result
}
