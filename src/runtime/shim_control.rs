//! What all runtimes do with the shim: configure it, start it, read the job's state from its files, and ask it to kill.

use std::io::ErrorKind;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::interface::Liveness;
use crate::config::{FrameworkName, StopRanks};
use crate::shim::NodeFolder;
use crate::shim::protocol::{self, ShimSpec};
use crate::store::Snapshot;
use crate::sys::raw;
use crate::sys::reading::ReadError;

/// How long the shim gets to kill the job before the runtime does that by force.
const KILL_GRACE_PERIOD: Duration = Duration::from_secs(5);
/// How often a start is retried while the shim's program file is still open for writing.
const MAX_BUSY_RETRIES: u32 = 100;

/// The instructions for a shim that is to run `argv`.
pub fn spec(snapshot: &Snapshot, argv: Vec<String>) -> ShimSpec {
    let config = &snapshot.config;
    let is_frozen = snapshot.code.as_ref().is_some_and(|code| code.is_frozen);
    ShimSpec {
        argv,
        workdir: config.workdir.to_string_lossy().into_owned(),
        // With torchrun's `-m` or `--no-python`, `job.script` does not name a file. A frozen script need not exist.
        script: config.job.script.clone().filter(|script| script.ends_with(".py") && !is_frozen),
        signal: config.stop.signal.number(),
        signal_all_ranks: config.stop.ranks == StopRanks::All,
        // VeRL's driver does no training, and no signal handler in it leads to a save.
        probe: config.job.probe && config.job.framework != FrameworkName::Verl,
        // A shim on another host writes a heartbeat, because its lock may not be visible from here.
        is_remote: config.is_remote(),
    }
}

/// Starts the shim on this machine, in a session of its own, so that neither a Ctrl-C nor the supervisor's death
/// reaches it.
pub fn spawn(command: &mut Command) -> Result<Child> {
    raw::start_clean(command);
    let mut retries = 0;
    loop {
        match command.spawn() {
            // A child that another thread forked while the file was being written has it open for a moment.
            Err(error) if error.kind() == ErrorKind::ExecutableFileBusy && retries < MAX_BUSY_RETRIES => retries += 1,
            result => {
                let program = command.get_program().display();
                return result.with_context(|| {
                    format!("cannot run {program}; if that disk is mounted noexec, move runtime_dir")
                });
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Reads the job's state from the shim's lock and exit record. `None` if the lock is free and there is no record.
pub fn liveness_from_files(folder: &NodeFolder) -> Result<Option<Liveness>, ReadError> {
    // The shim writes its exit record before it frees the lock. Reading them in the opposite order cannot miss both.
    let holds_lock = folder.shim_holds_its_lock();
    if let Some(liveness) = liveness_from_report(folder)? {
        return Ok(Some(liveness));
    }
    // A lock that cannot be read may well be held, so that is an error.
    Ok(holds_lock?.then_some(Liveness::Running))
}

/// Reads the job's state from the shim's events alone. `None` if they record no exit.
pub fn liveness_from_report(folder: &NodeFolder) -> Result<Option<Liveness>, ReadError> {
    let report = folder.report()?;
    if report.newer_format {
        return Ok(Some(Liveness::Unreachable("a newer trainctl launched the job; use that version".to_owned())));
    }
    Ok(report.exit.map(Liveness::Exited))
}

/// A request that the shim kill its job, with a grace period.
///
/// The shim gets the first try because it writes the exit record. If it is frozen, the runtime kills by force after the
/// grace period.
#[derive(Default)]
pub struct KillRequest {
    first_sent: Option<Instant>,
}

impl KillRequest {
    /// Asks the shim to kill the job. Returns `false` if the request cannot be written or the grace period is over, in
    /// which case the caller must kill by force.
    pub fn leave_to_shim(&mut self, folder: &NodeFolder) -> bool {
        let first_sent = *self.first_sent.get_or_insert_with(Instant::now);
        folder.request(protocol::REQUEST_KILL).is_ok() && first_sent.elapsed() < KILL_GRACE_PERIOD
    }
}
