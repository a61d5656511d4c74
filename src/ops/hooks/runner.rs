//! The runner's loop, which looks at the checkpoints whenever something has changed, and starts the hooks that are due.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::one_try::{OpenRun, Try};
use crate::alert;
use crate::checkpoint::manager::{self, CheckpointManager};
use crate::checkpoint::{Catalog, CatalogEntry, HashOptions, backlog};
use crate::config::Hook;
use crate::domain::hooks::HookState;
use crate::domain::run::Incident;
use crate::ops::config_file;
use crate::store::{Cache, HookFiles, HookProgress, HooksProgress, Snapshot, Store};
use crate::sys::{disk, reading};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The wait before another look, after the checkpoints could not be read or a record could not be written.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(5);

/// Runs the hooks until no checkpoint is waiting, or until `cancelled` is set. Returns at once if another runner is.
pub fn run(store: &Store, cancelled: &Arc<AtomicBool>) -> Result<()> {
    store.open_for_writing()?;
    // The hooks inherit both of these, so that they give way to the job.
    disk::lower_thread_priority();
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");

    let files = HookFiles::of(store);
    let mut runner = Runner { store, files: &files, cancelled, running: BTreeMap::new(), alerts: Vec::new() };
    while let Some(lock) = files.lock().context("cannot lock the hooks")? {
        let last_request = runner.serve()?;
        lock.unlock()?;
        // Whoever asked at the last moment found the lock held, and so started no other runner.
        if last_request == files.last_request() || cancelled.load(Ordering::Relaxed) {
            break;
        }
    }
    for delivery in runner.alerts {
        let _ = delivery.join();
    }
    Ok(())
}

/// A hook's thread, and the step that it is running on. The thread returns the alert to send, if there is one.
type Running = (u64, JoinHandle<Result<Option<Incident>>>);

struct Runner<'a> {
    store: &'a Store,
    files: &'a HookFiles,
    cancelled: &'a Arc<AtomicBool>,
    running: BTreeMap<String, Running>,
    /// The threads that deliver alerts, which may retry for a long time.
    alerts: Vec<JoinHandle<()>>,
}

impl Runner<'_> {
    /// Works until there is nothing left to do. Returns the last request to look that it has followed.
    fn serve(&mut self) -> Result<Option<String>> {
        let mut last_request = None;
        let mut next_look = Some(Instant::now());
        let mut latest: Option<Arc<OpenRun>> = None;
        loop {
            if let Some(run) = &latest
                && let Some(pause) = self.collect_finished(run)
            {
                next_look = Some(Instant::now() + pause);
            }
            let request = self.files.last_request();
            if self.cancelled.load(Ordering::Relaxed) {
                next_look = None;
            } else if request != last_request || next_look.is_some_and(|at| at <= Instant::now()) {
                last_request = request;
                next_look = match self.look() {
                    Ok((run, next_retry)) => {
                        latest = run.or(latest);
                        next_retry.map(|wait| Instant::now() + wait)
                    }
                    Err(error) if reading::is_transient(&error) || !self.running.is_empty() => {
                        Some(Instant::now() + PAUSE_AFTER_ERROR)
                    }
                    Err(error) => return Err(error).context("the hooks cannot be run"),
                };
            }
            if self.running.is_empty() && next_look.is_none() {
                return Ok(last_request);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Deals with the threads that have ended. If there were any, returns how long to wait before the next look.
    fn collect_finished(&mut self, run: &OpenRun) -> Option<Duration> {
        let finished: Vec<_> = self.running.extract_if(.., |_, (_, thread)| thread.is_finished()).collect();
        let mut pause = None;
        for (name, (step, thread)) in finished {
            match thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                Ok(incident) => {
                    pause = pause.max(Some(Duration::ZERO));
                    self.send_alerts(incident, &run.snapshot);
                }
                Err(error) => {
                    tracing::warn!("step {step}: cannot keep the record of {name}: {error:#}");
                    pause = Some(PAUSE_AFTER_ERROR);
                }
            }
        }
        if pause.is_some()
            && !self.cancelled.load(Ordering::Relaxed)
            && let Err(error) = self.prune()
        {
            tracing::warn!("cannot prune after the hooks: {error:#}");
        }
        pause
    }

    fn send_alerts(&mut self, incident: Option<Incident>, snapshot: &Snapshot) {
        let Some(incident) = incident else { return };
        for recipient in snapshot.config.alert.clone() {
            let (incident, workdir) = (incident.clone(), snapshot.config.workdir.clone());
            self.alerts.push(std::thread::spawn(move || {
                if let Err(error) = alert::deliver(&recipient, &incident, &workdir) {
                    tracing::warn!("the alert about a hook was not sent: {error:#}");
                }
            }));
        }
    }

    /// The run with the config of its latest launch, but with the hooks that its file has now if that launch is over.
    /// It is `None` if it has no attempt or no hooks.
    fn open(&self) -> Result<Option<OpenRun>> {
        let run = Cache::load(self.store)?.run;
        let Some(attempt) = run.attempt.clone() else { return Ok(None) };
        let mut snapshot = Snapshot::load(self.store, &attempt.spec.snapshot)?;
        if attempt.is_closed()
            && let Ok(file) = config_file::load(&snapshot.source, &snapshot.overrides)
            && (&file.name, &file.checkpoints.dir) == (&snapshot.config.name, &snapshot.config.checkpoints.dir)
        {
            (snapshot.config.on_checkpoint, snapshot.config.copy) = (file.on_checkpoint, file.copy);
        }
        if snapshot.config.hooks().is_empty() {
            return Ok(None);
        }
        let manager = CheckpointManager::new(&snapshot)?.with_job_activity(self.store, &run, Some(&snapshot));
        if run.has_finished(&attempt.spec)
            && let Some(step) = run.checkpoint_step()
        {
            backlog::finish_at(&manager.folder, step)?;
        }
        Ok(Some(OpenRun { store: self.store.clone(), snapshot, manager, attempt }))
    }

    /// Starts each idle hook on its next checkpoint. Also returns how long it is until a retry is due.
    fn look(&mut self) -> Result<(Option<Arc<OpenRun>>, Option<Duration>)> {
        let Some(run) = self.open()?.map(Arc::new) else {
            let _ = self.files.save_progress(&HooksProgress::of_this_process(Vec::new()));
            return Ok((None, None));
        };
        let catalog = run.manager.catalog()?;
        let hooks = run.snapshot.config.hooks();
        // A checkpoint that cannot be read now may be waiting too.
        let mut next_look = catalog.transient_error().map(|_| PAUSE_AFTER_ERROR);
        for hook in hooks.iter().filter(|hook| !self.running.contains_key(&hook.name())).collect::<Vec<_>>() {
            let name = hook.name();
            let wait_for = |entry: &CatalogEntry| {
                entry.hooks.get(&name).map_or(Duration::ZERO, |record| record.time_until_retry(Timestamp::now()))
            };
            let backlog = backlog::of_hook(hook, &catalog.entries).into_iter().map(|index| &catalog.entries[index]);
            match backlog.map(|entry| (wait_for(entry), entry)).min_by_key(|(wait, _)| *wait) {
                Some((Duration::ZERO, entry)) => {
                    let step = entry.dir.step;
                    let (hook, entry, cancelled) = (hook.clone(), entry.clone(), self.cancelled.clone());
                    let one_try = Try { run: run.clone(), hook, entry, cancelled };
                    self.running.insert(name, (step, std::thread::spawn(move || one_try.make())));
                }
                Some((wait, _)) => next_look = Some(next_look.map_or(wait, |other| other.min(wait))),
                None => {}
            }
        }
        let progress = hooks.iter().map(|hook| self.progress_of(hook, &catalog)).collect();
        // It only feeds `status`.
        let _ = self.files.save_progress(&HooksProgress::of_this_process(progress));
        Ok((Some(run), next_look))
    }

    fn progress_of(&self, hook: &Hook, catalog: &Catalog) -> HookProgress {
        let name = hook.name();
        let running = self.running.get(&name).map(|(step, _)| *step);
        let waiting =
            catalog.entries.iter().filter(|entry| entry.waits_for.contains(&name)).map(|entry| entry.dir.step);
        let records = || catalog.entries.iter().filter_map(|entry| Some((entry.dir.step, entry.hooks.get(&name)?)));
        let latest = records()
            .filter(|(_, record)| record.state == HookState::Done || record.error.is_some())
            .max_by_key(|(_, record)| record.at);
        HookProgress {
            running,
            waiting: waiting.filter(|step| Some(*step) != running).collect(),
            done: records().filter(|(_, record)| record.state == HookState::Done).map(|(step, _)| step).max(),
            error: latest.and_then(|(step, record)| Some(format!("step {step}: {}", record.error.as_ref()?))),
            name,
        }
    }

    /// Prunes the checkpoints that the hooks no longer hold, since the run may not save again.
    fn prune(&self) -> Result<()> {
        let Some(OpenRun { snapshot, manager, attempt, .. }) = self.open()? else { return Ok(()) };
        // Once the run has ended, the policy in the file is the one that counts, and another job may own the folder.
        let is_policy_current = !attempt.is_closed()
            || (!manager.activity.is_running
                && config_file::load(&snapshot.source, &snapshot.overrides).is_ok_and(|file| {
                    file.checkpoints == snapshot.config.checkpoints && file.hooks() == snapshot.config.hooks()
                }));
        if !is_policy_current || !snapshot.config.checkpoints.prunes() {
            return Ok(());
        }
        let is_cancelled = || self.cancelled.load(Ordering::Relaxed);
        let pruned = manager.prune(HashOptions { is_cancelled: &is_cancelled, ..HashOptions::BACKGROUND })?;
        let warnings = manager::passed_over_warnings(&pruned)
            .into_iter()
            .map(|message| crate::domain::run::Record::Warning { message });
        for record in manager::prune_record(&pruned).into_iter().chain(warnings) {
            self.files.add_event(record)?;
        }
        Ok(())
    }
}
