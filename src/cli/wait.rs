//! `trainctl wait`

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::output::Format;
use super::project::{Project, Selection};
use super::status::Status;
use crate::config::HumanDuration;
use crate::control::View;
use crate::domain::run::Phase;
use crate::error::Refusal;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Exit 1 if the run has not ended after this long
    #[arg(long, value_name = "DURATION")]
    timeout: Option<HumanDuration>,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let mut project = Project::find(selection)?;
    let (store, mut view) = project.current()?;
    let began = Instant::now();
    while (view.phase().is_active() || view.phase() == Phase::Preparing)
        && args.timeout.is_none_or(|timeout| began.elapsed() < timeout.0)
    {
        // With no supervisor, each look checks the newest checkpoint too.
        std::thread::sleep(Duration::from_millis(if view.supervised { 100 } else { 1000 }));
        view = View::of_unless_away(&store)?.unwrap_or(view);
    }
    Status::of(&view, project.name(&selection.overrides)).print(&args.format)?;
    match view.phase() {
        Phase::Finished => Ok(()),
        Phase::Failed => bail!(Refusal::RunFailed("the run failed; see `trainctl explain`".to_owned())),
        Phase::Stopped => bail!(Refusal::WrongState("the run was stopped; `trainctl start` resumes it".to_owned())),
        Phase::New => bail!(Refusal::WrongState("nothing is running; `trainctl start` launches the run".to_owned())),
        phase => bail!("the run is still {phase}; wait again, or leave out --timeout"),
    }
}
