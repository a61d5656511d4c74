//! What `systemd/trainctl@.service` runs. Installed units outlast upgrades, so these commands never change.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::Result;

use super::project::{Project, Selection};
use super::{alert, output, start, supervise};
use crate::error::Refusal;
use crate::run::{Attempt, Command as Request, Phase, Reply};
use crate::store::Store;
use crate::supervisor::{View, client};
use crate::sys::procfs::ProcessId;
use crate::sys::{files, raw, systemd, user};

/// While the unit prepares a launch, it names the attempt before. The journal knows of no launch until then.
const LAUNCH_AFTER: &str = "unit-launches-after";
const CALLED_OFF: &str = "called-off";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Note why the unit starts or stops
    Occasion { unit: String },
    /// Supervise the run, and launch it if it is due or an operator started the unit
    Run,
}

pub fn run(selection: &Selection, command: &Command) -> Result<()> {
    if let Command::Occasion { unit } = command {
        return Ok(systemd::note_the_occasion(unit)?);
    }
    systemd::ignore_reloads();
    let project = Project::find(selection)?;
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
    if view.phase().is_active() || !by_hand && (view.run.wanted.is_some() || view.unsettled) {
        // One that a command started is outside the unit, where a shutdown would not wait for it. The job is not touched.
        // The lock shows that the pid is of this boot.
        if let Some(other) = store.supervisor_pid().filter(|_| store.is_supervised()).and_then(ProcessId::of) {
            raw::send_signal(other, raw::SIGKILL)?;
        }
        let reply = supervise::in_foreground(&store, Request::Adopt)?;
        if reply != Some(Reply::NothingRunning) || !by_hand {
            return Ok(());
        }
        view = View::of(&store)?;
    }
    let was_preparing =
        fs::read_to_string(store.file(LAUNCH_AFTER)).map_or(view.phase() == Phase::New, |id| id == latest(&view));
    if !by_hand && !was_preparing {
        systemd::say_ready();
        return output::print(format_args!("The run stays {}; `systemctl start` by hand launches it.", view.phase()));
    }
    launch(selection, &project, &store, &view)
}

fn latest(view: &View) -> String {
    view.run.attempt.as_ref().map(Attempt::id).unwrap_or_default()
}

fn launch(selection: &Selection, project: &Project, store: &Store, view: &View) -> Result<()> {
    // Before it is ready, so that `systemctl start` itself fails for a bad config.
    let snapshot = project.snapshot(&project.source(view), selection.overrides.clone(), Vec::new())?;
    snapshot.deadline()?;
    let mark = |text: &str| files::replace_durably(&store.file(LAUNCH_AFTER), text.as_bytes(), files::PRIVATE);
    mark(&latest(view))?;
    systemd::say_ready();
    systemd::say_status("preparing");
    let result = start::run(selection, &start::Args { foreground: true, ..start::Args::default() });
    if !systemd::host_is_going_down() {
        let _ = mark(CALLED_OFF);
    }
    // The supervisor tells of all that comes after a launch.
    let has_launched = View::of(store)
        .is_ok_and(|now| latest(&now) != latest(view) && now.run.attempt.is_some_and(|attempt| attempt.launched));
    if let Some(error) = result
        .as_ref()
        .err()
        .filter(|error| !has_launched && !matches!(error.downcast_ref(), Some(Refusal::WrongState(_))))
    {
        alert::tell_of_a_failed_start(&snapshot.config, error);
    }
    result
}
