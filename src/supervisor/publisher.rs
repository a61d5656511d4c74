//! Derives from the supervisor's state what other programs read: the cache that speeds up `status`,
//! `active_training.txt`, the summary on this host's own disk, and the systemd service's status line.
//!
//! Each is updated only when it has changed, and a failure to write one is never fatal.

use std::path::PathBuf;

use super::message::JobLocation;
use super::writer::{ActiveFile, Batch};
use crate::domain::run::{JournalEntry, State};
use crate::store::{Cache, HostRun, LogCursor, RunSummary, Snapshot, active_file};
use crate::sys::systemd;

/// The cache is rewritten once this many more bytes of the job's logs have been read. For less than that, it is cheaper
/// to let `status` read them again.
const MAX_UNCACHED_LOG_BYTES: u64 = 32 * 1024;

/// Remembers what was last published, so as to detect what has changed.
pub struct Publisher {
    pub location: JobLocation,
    /// How far the job's logs have been read.
    pub cursor: LogCursor,
    host: Option<HostRun>,
    summary: RunSummary,
    /// The summary as it was last saved on this host.
    saved_summary: RunSummary,
    last_cache: Option<Cache>,
    /// `None` until this supervisor has had the file written or removed.
    last_active_file: Option<ActiveFile>,
    last_status_line: String,
}

impl Publisher {
    pub fn new(runtime_dir: PathBuf, host: Option<HostRun>, cursor: LogCursor) -> Self {
        let saved_summary = host.as_ref().and_then(HostRun::summary).unwrap_or_default();
        Self {
            location: JobLocation::default(),
            cursor,
            host,
            summary: RunSummary { runtime_dir, ..saved_summary.clone() },
            saved_summary,
            last_cache: None,
            last_active_file: None,
            last_status_line: String::new(),
        }
    }

    /// Applies the config that is in force from now on.
    pub fn configure(&mut self, snapshot: &Snapshot) {
        self.summary.config.clone_from(&snapshot.source);
        self.summary.folders = snapshot.folders();
    }

    /// Updates systemd and this host's own disk. Returns what the writer has to put in the run's folder, which includes
    /// this turn's `entries`.
    pub fn publish(&mut self, state: &State, entries: Vec<JournalEntry>) -> Batch {
        let line = status_line(state);
        let has_status_changed = line != self.last_status_line;
        if has_status_changed {
            systemd::notify_status(&line);
            self.last_status_line = line;
        }
        let mut cache = None;
        if !entries.is_empty() || self.is_cache_stale(state) {
            cache = Some(self.build_cache(state));
            self.last_cache.clone_from(&cache);
        }
        let has_state_changed = cache.is_some() || has_status_changed;
        self.save_on_host(state, has_state_changed);
        Batch { entries, cache, active_file: self.active_file_update(state), ..Batch::default() }
    }

    /// Saves what commands on this host need while the run's folder is unavailable.
    fn save_on_host(&mut self, state: &State, has_state_changed: bool) {
        let Some(host) = &self.host else { return };
        self.summary.container.clone_from(&self.location.container);
        self.summary.log.clone_from(&self.location.log);
        let has_summary_changed = self.summary != self.saved_summary;
        if has_summary_changed && host.save_summary(&self.summary).is_ok() {
            self.saved_summary = self.summary.clone();
        }
        if (has_state_changed || has_summary_changed) && self.summary.uses_network_mounts() {
            let _ = host.save_cache(&self.build_cache(state));
        }
    }

    fn build_cache(&self, state: &State) -> Cache {
        let mut cache = Cache::new(state.run.clone(), self.cursor.clone());
        cache.bytes_arrived = unfinished_save_bytes(state);
        cache.armed = state.is_armed();
        cache.forecast = state.forecast().cloned();
        cache
    }

    fn is_cache_stale(&self, state: &State) -> bool {
        let Some(cached) = &self.last_cache else { return true };
        cached.bytes_arrived != unfinished_save_bytes(state)
            || cached.armed != state.is_armed()
            || cached.forecast.as_ref() != state.forecast()
            || cached.cursor.ranks != self.cursor.ranks
            || bytes_read(&cached.cursor).abs_diff(bytes_read(&self.cursor)) >= MAX_UNCACHED_LOG_BYTES
    }

    /// Returns the new state of `active_training.txt`, or `None` if the file should stay as it is.
    fn active_file_update(&mut self, state: &State) -> Option<ActiveFile> {
        let wanted = match self.active_file_text(state) {
            Some(text) => ActiveFile::Text(text),
            // The file stays while a launch is due, since scripts take its absence to mean that the run has ended.
            None if state.run.phase(!state.host_is_going_down).is_active() => return None,
            None => ActiveFile::Removed,
        };
        if self.last_active_file.as_ref() == Some(&wanted) {
            return None;
        }
        self.last_active_file = Some(wanted.clone());
        Some(wanted)
    }

    /// Returns `None` unless an attempt is open, has been launched, and its job has been opened.
    fn active_file_text(&self, state: &State) -> Option<String> {
        let attempt = state.run.open_attempt().filter(|attempt| attempt.was_launched())?;
        let log = self.location.log.as_ref()?;
        let checkpoints = self.location.checkpoints.as_ref().map(|dir| dir.display().to_string());
        let rank_pid = state.job().and_then(|job| job.ranks.first()?.local_pid());
        Some(active_file::render(&[
            ("RUN_NAME", attempt.spec.name.clone()),
            ("STATE", state.run.phase(true).to_string()),
            ("ATTEMPT", attempt.number.to_string()),
            ("CONFIG", self.location.config.display().to_string()),
            ("CONTAINER_NAME", self.location.container.clone().unwrap_or_default()),
            ("SUPERVISOR_PID", std::process::id().to_string()),
            ("RANK_PID", rank_pid.map(|pid| pid.to_string()).unwrap_or_default()),
            ("CHECKPOINT_DIR", checkpoints.unwrap_or_default()),
            ("LOG_FILE", log.display().to_string()),
            ("STARTED_AT", format!("{:.0}", attempt.began)),
        ]))
    }
}

fn bytes_read(cursor: &LogCursor) -> u64 {
    cursor.offsets.iter().sum()
}

/// How much of the save that is under way has reached the disk.
fn unfinished_save_bytes(state: &State) -> u64 {
    state.checkpoints().map_or(0, |report| report.bytes)
}

/// The line that `systemctl status` shows, such as `training, attempt 2, step 120, loss 2.3100, checkpoint 100`.
fn status_line(state: &State) -> String {
    let run = &state.run;
    let progress = state.job().map(|job| &job.progress);
    let parts = [
        Some(run.phase(true).to_string()),
        run.attempt.as_ref().map(|attempt| format!("attempt {}", attempt.number)),
        progress.and_then(|progress| progress.step).map(|step| format!("step {step}")),
        progress.and_then(|progress| progress.loss).map(|loss| format!("loss {loss:.4}")),
        run.checkpoint.as_ref().map(|checkpoint| format!("checkpoint {}", checkpoint.step)),
        run.outage.as_ref().map(|(_, outage)| format!("waiting for {}", outage.mount.display())),
        run.attempt.as_ref().and_then(|attempt| Some(attempt.result()?.failure.as_ref()?.class.to_string())),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
