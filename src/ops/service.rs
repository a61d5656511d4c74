//! What the systemd service does when it starts: it takes over a running job, launches the run, or leaves it alone.
//!
//! The choice depends on who started the service. An operator's `systemctl start` acts like `trainctl start`. A start
//! at boot, or after a crash of the supervisor, only continues what was under way, and launches a run that has never
//! been started.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::project::{Project, Selection};
use super::{ForegroundSupervisor, Frontend, after, alerts, start};
use crate::control::{RunView, background, client, mount_monitor};
use crate::domain::run::{Attempt, Command, Phase, Reply};
use crate::error::ExitError;
use crate::store::{QueuedStart, Store};
use crate::sys::procfs::ProcessId;
use crate::sys::{files, raw, reading, systemd, user};

/// A file that marks a launch which the service is preparing, so that the launch continues after a reboot. The journal
/// knows nothing of a launch until it is prepared. The file holds the id of the attempt before that launch.
const LAUNCH_MARKER: &str = "unit-launches-after";
/// What the marker file holds once the launch should no longer be continued.
const LAUNCH_CANCELLED: &str = "called-off";
const MAX_TAKEOVER_TRIES: u32 = 10;

/// What the systemd service did.
pub enum Outcome {
    /// The service supervised the run until it ended, or found that its job had ended.
    RunEnded,
    /// systemd started the service by itself, and a run in this state is not launched without an operator.
    NotLaunched(Phase),
    /// A signal cancelled the preparation.
    StoppedBeforeLaunch,
    /// The launch was not needed, for example because the run has finished. The message says why.
    Declined(String),
}

/// Whether systemd should start the service again after `error`. An operator who started it gets the error instead.
pub fn should_retry(error: &anyhow::Error) -> bool {
    reading::is_transient(error) && !systemd::is_started_by_hand()
}

/// The body of the service's main process. It returns when there is nothing more to supervise.
pub fn run(selection: &Selection, supervisor: &dyn ForegroundSupervisor, frontend: &dyn Frontend) -> Result<Outcome> {
    systemd::ignore_reloads();
    let project = wait_for_mounts(frontend, || {
        let project = Project::find(selection)?;
        mount_monitor::probe(project.store().runtime_dir())?;
        Ok(project)
    })?;
    let store = project.store();
    // Root must not launch a config that another user can edit, so it becomes the config's owner.
    if let Ok(config_file) = project.config_path.metadata()
        && user::uid() == 0
        && !store.private_dir().exists()
    {
        user::become_user(config_file.uid(), config_file.gid())?;
    }
    store.open_for_writing()?;

    let mut view = RunView::of(&store)?;
    let by_hand = systemd::is_started_by_hand();
    if by_hand {
        view = wait_for_stop_to_end(&store, view)?;
    }
    let has_unfinished_work = view.run.pending_launch.is_some() || view.journal_has_open_attempt;
    if view.phase().is_active() || (!by_hand && has_unfinished_work) {
        let reply = take_over(&store, supervisor)?;
        if reply != Some(Reply::NothingRunning) || !by_hand {
            return Ok(Outcome::RunEnded);
        }
        view = RunView::of(&store)?;
    }

    let config = view.snapshot.as_ref().map(|snapshot| &snapshot.config);
    background::revive_all(&store, config, |warning| frontend.warn(warning))?;
    if let Some(queued) = QueuedStart::waiting_in(&store)? {
        systemd::notify_ready();
        systemd::notify_status(&format!("waiting for {} to finish", queued.after));
        after::end_other_waiter(&store)?;
        return outcome_of(after::wait_and_start(&store, Some(supervisor), frontend)?);
    }

    let is_launch_due = match reading::text(&store.file(LAUNCH_MARKER)).known()? {
        Some(attempt_before) => attempt_before == latest_attempt_id(&view),
        None => view.phase() == Phase::New,
    };
    if !by_hand && !is_launch_due {
        systemd::notify_ready();
        return Ok(Outcome::NotLaunched(view.phase()));
    }
    launch(selection, &project, &view, supervisor, frontend)
}

/// Repeats `work` for as long as a mount that is not there yet could explain its failure.
///
/// If an operator started the service, the first error is returned at once.
fn wait_for_mounts<T>(frontend: &dyn Frontend, work: impl Fn() -> Result<T>) -> Result<T> {
    let mut last_status = String::new();
    loop {
        let error = match work() {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        // A missing mount that no mount table lists looks like a project that does not exist, which is a refusal.
        let may_be_late_mount = reading::is_transient(&error) || error.is::<ExitError>();
        if !may_be_late_mount || systemd::is_started_by_hand() {
            return Err(error);
        }
        let status = format!("waiting for the run's folders: {error:#}");
        if status != last_status {
            systemd::notify_ready();
            systemd::notify_status(&status);
            frontend.note(&status);
            last_status = status;
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// Lets a stop that is under way run to its end, and returns the run's state after that.
fn wait_for_stop_to_end(store: &Store, mut view: RunView) -> Result<RunView> {
    while view.phase() == Phase::Stopping {
        systemd::notify_ready();
        systemd::notify_status("waiting for the stop that is under way");
        if !view.supervised {
            client::send_request(store, &client::request(Command::Adopt), || ())?;
        }
        std::thread::sleep(Duration::from_millis(200));
        view = RunView::of(store)?;
    }
    Ok(view)
}

/// Makes this process the run's supervisor, in the place of any other.
fn take_over(store: &Store, supervisor: &dyn ForegroundSupervisor) -> Result<Option<Reply>> {
    let mut tries = 1;
    loop {
        kill_other_supervisor(store)?;
        match supervisor.supervise(store, Command::Adopt) {
            // A command that was waiting for the killed supervisor has already started another.
            Err(error) if is_wrong_state(&error) && tries < MAX_TAKEOVER_TRIES => tries += 1,
            result => return result,
        }
    }
}

/// Kills a supervisor that a command started, and leaves its job running. Such a supervisor is outside the service, so
/// a shutdown would not wait for it.
fn kill_other_supervisor(store: &Store) -> Result<()> {
    let began = Instant::now();
    // As long as the lock is held, the recorded pid is from this boot.
    while store.is_supervised()? {
        if let Some(other) = store.supervisor_pid().and_then(ProcessId::of) {
            files::ignore_not_found(raw::send_signal(other, raw::SIGKILL))?;
        } else if began.elapsed() > Duration::from_secs(10) {
            // A supervisor that was just starting would have recorded its pid by now, so this one is on another host.
            break;
        }
        // A supervisor that is blocked on a hung mount dies only when the mount answers.
        if began.elapsed() > Duration::from_secs(2) {
            systemd::notify_ready();
            systemd::notify_status("waiting for the last supervisor to end");
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn launch(
    selection: &Selection,
    project: &Project,
    view: &RunView,
    supervisor: &dyn ForegroundSupervisor,
    frontend: &dyn Frontend,
) -> Result<Outcome> {
    let store = project.store();
    // The config is loaded before the service reports that it is ready, so that `systemctl start` fails if it is bad.
    let snapshot = project.snapshot(&project.source(view), selection.overrides.clone(), Vec::new())?;
    snapshot.deadline()?;
    wait_for_mounts(frontend, || {
        for folder in &snapshot.folders() {
            mount_monitor::probe(folder)?;
        }
        Ok(())
    })?;
    let write_marker = |text: &str| files::replace_durably(&store.file(LAUNCH_MARKER), text.as_bytes(), files::PRIVATE);
    write_marker(&latest_attempt_id(view))?;
    systemd::notify_ready();
    systemd::notify_status("preparing");

    let result = start_in_foreground(selection, supervisor, frontend);
    if result.as_ref().is_err_and(should_retry) {
        return result;
    }
    // After a shutdown the marker stays, so that the next boot continues the launch.
    if !systemd::host_is_shutting_down() {
        let _ = write_marker(LAUNCH_CANCELLED);
    }
    // Once the job has been launched, the supervisor sends the alerts.
    let was_launched = was_launched_since(&store, view);
    if let Err(error) = &result
        && !was_launched
        && !is_wrong_state(error)
    {
        alerts::send_failed_start(
            &snapshot.config,
            format!("the systemd service could not launch the run: {error:#}"),
            frontend,
        );
    }
    result
}

fn start_in_foreground(
    selection: &Selection,
    supervisor: &dyn ForegroundSupervisor,
    frontend: &dyn Frontend,
) -> Result<Outcome> {
    let options = start::Options { foreground: Some(supervisor), ..start::Options::default() };
    outcome_of(start::start(selection, &options, frontend)?)
}

fn outcome_of(start: start::Outcome) -> Result<Outcome> {
    Ok(match start {
        start::Outcome::RunEnded => Outcome::RunEnded,
        start::Outcome::StoppedBeforeLaunch => Outcome::StoppedBeforeLaunch,
        start::Outcome::Replied { store, reply } => {
            Outcome::Declined(start::describe_reply(&store, &reply, &RunView::of(&store)?)?)
        }
    })
}

fn was_launched_since(store: &Store, before: &RunView) -> bool {
    let Ok(now) = RunView::of(store) else { return false };
    latest_attempt_id(&now) != latest_attempt_id(before)
        && now.run.attempt.is_some_and(|attempt| attempt.was_launched())
}

/// It is empty for a run that has had no attempt.
fn latest_attempt_id(view: &RunView) -> String {
    view.run.attempt.as_ref().map(Attempt::id).unwrap_or_default()
}

fn is_wrong_state(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ExitError::WrongState(_)))
}
