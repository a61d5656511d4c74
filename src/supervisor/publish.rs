//! Works out the files that are derived from the supervisor's state. Failing to write one is never fatal.

use std::path::PathBuf;

use super::workers::Whereabouts;
use super::writer::Batch;
use crate::domain::run::{JournalEntry, State};
use crate::store::{Cache, HostRun, LogCursor, Snapshot, Summary, active_file};
use crate::sys::systemd;

/// `status` reads this much of a log by itself sooner than the supervisor could write a file.
const UNPUBLISHED_LOG: u64 = 32 * 1024;

pub struct Publisher {
    pub whereabouts: Whereabouts,
    pub cursor: LogCursor,
    host: Option<HostRun>,
    /// As it should be, and as the host has it.
    summary: Summary,
    saved_summary: Summary,
    cache: Option<Cache>,
    /// `None` until this supervisor has written or removed the file.
    active_file: Option<Option<String>>,
    status_line: String,
}

impl Publisher {
    pub fn new(runtime_dir: PathBuf, host: Option<HostRun>, cursor: LogCursor) -> Self {
        let saved_summary = host.as_ref().and_then(HostRun::summary).unwrap_or_default();
        Self {
            whereabouts: Whereabouts::default(),
            cursor,
            host,
            summary: Summary { runtime_dir, ..saved_summary.clone() },
            saved_summary,
            cache: None,
            active_file: None,
            status_line: String::new(),
        }
    }

    pub fn configure(&mut self, snapshot: &Snapshot) {
        (self.summary.config, self.summary.folders) = (snapshot.source.clone(), snapshot.folders());
    }

    /// Writes what goes to this host's own disk, and returns the rest with this turn's `entries`.
    pub fn publish(&mut self, state: &State, entries: Vec<JournalEntry>) -> Batch {
        let line = status_line(state);
        let has_moved = line != self.status_line;
        if has_moved {
            systemd::say_status(&line);
            self.status_line = line;
        }
        let is_stale = !entries.is_empty() || self.cache_is_stale(state);
        if is_stale {
            self.cache = Some(self.cache_of(state));
        }
        self.publish_on_the_host(state, is_stale || has_moved);

        let text = self.active_text(state);
        // A launch that is due keeps the file, for scripts that take its absence for the end.
        let is_kept = text.is_none() && state.run.phase(!state.host_is_going_down).is_active();
        let active_file = Some(text).filter(|text| !is_kept && self.active_file.as_ref() != Some(text));
        self.active_file = active_file.clone().or(self.active_file.take());
        Batch { entries, cache: self.cache.as_ref().filter(|_| is_stale).cloned(), active_file }
    }

    fn publish_on_the_host(&mut self, state: &State, has_changed: bool) {
        let Some(host) = &self.host else { return };
        self.summary.container.clone_from(&self.whereabouts.container);
        self.summary.log.clone_from(&self.whereabouts.log);
        let is_new = self.summary != self.saved_summary;
        if is_new && host.save_summary(&self.summary).is_ok() {
            self.saved_summary = self.summary.clone();
        }
        if (has_changed || is_new) && self.summary.is_on_a_network() {
            let _ = host.save_cache(&self.cache_of(state));
        }
    }

    fn cache_of(&self, state: &State) -> Cache {
        let mut cache = Cache::new(state.run.clone(), self.cursor.clone());
        (cache.bytes_arrived, cache.armed) = (bytes_arrived(state), state.is_armed());
        cache.forecast = state.forecast().cloned();
        cache
    }

    fn cache_is_stale(&self, state: &State) -> bool {
        let read = |cursor: &LogCursor| cursor.offsets.iter().sum::<u64>();
        self.cache.as_ref().is_none_or(|old| {
            (old.bytes_arrived, old.armed) != (bytes_arrived(state), state.is_armed())
                || old.forecast.as_ref() != state.forecast()
                || old.cursor.ranks != self.cursor.ranks
                || read(&old.cursor).abs_diff(read(&self.cursor)) >= UNPUBLISHED_LOG
        })
    }

    fn active_text(&self, state: &State) -> Option<String> {
        let attempt =
            state.run.open_attempt().filter(|attempt| attempt.was_launched() && self.whereabouts.log.is_some())?;
        let path = |path: Option<&PathBuf>| path.map(|path| path.display().to_string()).unwrap_or_default();
        let rank_pid = state.job().and_then(|job| job.ranks.first()?.local_pid());
        Some(active_file::render(&[
            ("RUN_NAME", attempt.spec.name.clone()),
            ("STATE", state.run.phase(true).to_string()),
            ("ATTEMPT", attempt.number.to_string()),
            ("CONFIG", path(Some(&self.whereabouts.config))),
            ("CONTAINER_NAME", self.whereabouts.container.clone().unwrap_or_default()),
            ("SUPERVISOR_PID", std::process::id().to_string()),
            ("RANK_PID", rank_pid.map(|pid| pid.to_string()).unwrap_or_default()),
            ("CHECKPOINT_DIR", path(self.whereabouts.checkpoints.as_ref())),
            ("LOG_FILE", path(self.whereabouts.log.as_ref())),
            ("STARTED_AT", format!("{:.0}", attempt.began)),
        ]))
    }
}

fn bytes_arrived(state: &State) -> u64 {
    state.checkpoints().map_or(0, |report| report.bytes)
}

fn status_line(state: &State) -> String {
    let (run, progress) = (&state.run, state.job().map(|job| &job.progress));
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
