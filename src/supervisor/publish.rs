//! Keeps the files that are derived from the supervisor's state up to date. Failing to is never fatal.

use std::path::PathBuf;

use super::lanes::Whereabouts;
use crate::run::State;
use crate::store::{Bookmark, Cache, Store, active_file};
use crate::sys::systemd;

/// `status` reads this much of a log by itself sooner than the supervisor could write a file.
const UNPUBLISHED_LOG: u64 = 32 * 1024;

pub struct Publisher {
    store: Store,
    pub whereabouts: Whereabouts,
    pub bookmark: Bookmark,
    cache: Cache,
    /// `None` until this supervisor has written or removed the file.
    active_file: Option<Option<String>>,
    status_line: String,
}

impl Publisher {
    pub fn new(store: Store, bookmark: Bookmark) -> Self {
        Self {
            store,
            whereabouts: Whereabouts::default(),
            bookmark,
            cache: Cache::default(),
            active_file: None,
            status_line: String::new(),
        }
    }

    pub fn publish(&mut self, state: &State, journal_length: Option<u64>) {
        journal_length.into_iter().for_each(|length| self.publish_cache(state, length));
        let line = status_line(state);
        if line != self.status_line {
            systemd::say_status(&line);
            self.status_line = line;
        }
        let text = self.active_text(state);
        // A launch that is due keeps the file, for scripts that take its absence for the end.
        if self.active_file.as_ref() == Some(&text)
            || text.is_none() && state.run.phase(!state.host_is_going_down).is_active()
        {
            return;
        }
        if let Err(error) = active_file::publish(&self.store, text.as_deref()) {
            tracing::warn!("cannot update {}: {error}", active_file::path(&self.store).display());
        }
        self.active_file = Some(text);
    }

    fn publish_cache(&mut self, state: &State, journal_length: u64) {
        let bytes_arrived = state.checkpoints().map_or(0, |report| report.bytes);
        let armed = state.is_armed();
        let (old, read) = (&self.cache, |bookmark: &Bookmark| bookmark.offsets.iter().sum::<u64>());
        let unchanged = (old.journal_length, old.bytes_arrived, old.armed) == (journal_length, bytes_arrived, armed)
            && old.forecast.as_ref() == state.forecast()
            && old.bookmark.ranks == self.bookmark.ranks
            && read(&old.bookmark).abs_diff(read(&self.bookmark)) < UNPUBLISHED_LOG;
        if !unchanged {
            self.cache = Cache::new(journal_length, state.run.clone(), self.bookmark.clone());
            (self.cache.bytes_arrived, self.cache.armed) = (bytes_arrived, armed);
            self.cache.forecast = state.forecast().cloned();
            // A stale cache only makes `status` read more.
            let _ = self.cache.save(&self.store);
        }
    }

    fn active_text(&self, state: &State) -> Option<String> {
        let attempt = state.run.open_attempt().filter(|attempt| attempt.launched && self.whereabouts.log.is_some())?;
        let path = |path: Option<&PathBuf>| path.map(|path| path.display().to_string()).unwrap_or_default();
        let rank_pid = state.job().and_then(|job| job.ranks.first()?.local_pid());
        Some(active_file::render(&[
            ("RUN_NAME", attempt.plan.name.clone()),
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

fn status_line(state: &State) -> String {
    let (run, progress) = (&state.run, state.job().map(|job| &job.progress));
    let parts = [
        Some(run.phase(true).to_string()),
        run.attempt.as_ref().map(|attempt| format!("attempt {}", attempt.number)),
        progress.and_then(|progress| progress.step).map(|step| format!("step {step}")),
        progress.and_then(|progress| progress.loss).map(|loss| format!("loss {loss:.4}")),
        run.checkpoint.as_ref().map(|checkpoint| format!("checkpoint {}", checkpoint.step)),
        run.attempt.as_ref().and_then(|attempt| Some(attempt.end.as_ref()?.failure.as_ref()?.class.clone())),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
