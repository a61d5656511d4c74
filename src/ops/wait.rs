//! Waits for a run to end.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Frontend;
use super::project::Project;
use crate::control::RunView;
use crate::domain::run::Phase;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Without a supervisor, each poll also checks the newest checkpoint, so it costs more.
const UNSUPERVISED_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the run's state once it is neither active nor being prepared, or once `timeout` has passed.
pub fn wait(project: &mut Project, timeout: Option<Duration>, frontend: &dyn Frontend) -> Result<RunView> {
    let (store, mut view) = project.current_run(frontend)?;
    let began = Instant::now();
    while (view.phase().is_active() || view.phase() == Phase::Preparing)
        && timeout.is_none_or(|timeout| began.elapsed() < timeout)
    {
        std::thread::sleep(if view.supervised { POLL_INTERVAL } else { UNSUPERVISED_POLL_INTERVAL });
        if let Some(current) = RunView::read_if_available(&store)? {
            view = current;
        }
    }
    Ok(view)
}
