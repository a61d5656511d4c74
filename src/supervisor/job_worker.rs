//! The thread that launches the job, looks at it and cleans up after it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use notify::{RecommendedWatcher, RecursiveMode, Watcher};

use super::event_loop::Message;
use super::workers::{Whereabouts, Worker};
use super::writer::Writer;
use crate::control::mount_monitor::{self, MountMonitor};
use crate::domain::run::{Attempt, Event, JobOperation, JobReport, LaunchError, Presence, Record, ResumePoint};
use crate::job::{CANCELLED, Controls, Job};
use crate::runtime::Variables;
use crate::shim::protocol;
use crate::store::{LogCursor, Store};
use crate::sys::reading::Unknown;
use crate::sys::{self, mounts};

const TASK: &str = "the job's files";
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// A try at a launch may read a whole checkpoint.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

pub struct JobWorker {
    pub store: Store,
    pub cursor: LogCursor,
    /// For a launch that is under way.
    pub stop_is_wanted: Arc<AtomicBool>,
    /// Where the lanes that signal and kill find the job that this one has opened.
    pub controls: Arc<Mutex<Option<Controls>>>,
    pub writer: Writer,
    pub health: MountMonitor,
    pub inbox: Sender<Message>,
}

impl JobWorker {
    pub fn start(self) -> Worker<(JobOperation, Variables)> {
        let (worker, work) = mpsc::channel::<(Box<Attempt>, (JobOperation, Variables))>();
        std::thread::spawn(move || {
            let (mut current, mut watcher): (Option<Job>, Option<RecommendedWatcher>) = (None, None);
            for (attempt, (operation, variables)) in work {
                if current.take_if(|job| job.cursor.attempt_id != attempt.id()).is_some() {
                    watcher = None;
                }
                self.perform(&mut current, &attempt, &operation, &variables);
                if watcher.is_none() {
                    self.health.begin("watching", &self.store.private_dir());
                    watcher = current.as_ref().and_then(|job| watch(job, self.inbox.clone()));
                    self.health.end("watching", None);
                }
            }
        });
        worker
    }

    fn perform(&self, job: &mut Option<Job>, attempt: &Attempt, operation: &JobOperation, variables: &Variables) {
        let event = match operation {
            JobOperation::Launch => Event::Launched(self.launch(job, attempt, variables)),
            JobOperation::Observe { fence } => return self.observe(job, attempt, *fence),
            JobOperation::Examine => {
                Event::Examined(self.open(job, attempt).map(|job| job.examine()).unwrap_or_default())
            }
            JobOperation::CleanUp => {
                let tell = |record| self.tell(record);
                let cleaned =
                    self.while_a_mount_fails(job, |job| self.open(job, attempt)?.clean_up(attempt, &tell), || false);
                Event::CleanedUp(cleaned.map_err(|error| format!("{error:#}")))
            }
            JobOperation::Signal { .. }
            | JobOperation::Vouch
            | JobOperation::Kill { .. }
            | JobOperation::KillDirectly => {
                unreachable!("the event loop gives these to the control lanes")
            }
        };
        self.send(event);
    }

    fn open<'a>(&self, current: &'a mut Option<Job>, attempt: &Attempt) -> Result<&'a mut Job> {
        if let Some(job) = current {
            return Ok(job);
        }
        self.health.begin(TASK, &self.store.private_dir());
        let opened = Job::open(&self.store, attempt, &self.cursor).and_then(|job| Ok((job.controls()?, job)));
        self.health.pause(TASK);
        let (controls, job) = opened?;
        *self.controls.lock().unwrap_or_else(PoisonError::into_inner) = Some(controls);
        let whereabouts = Whereabouts {
            config: job.snapshot.source.clone(),
            container: job.container(),
            checkpoints: job.snapshot.config.checkpoints.dir.clone(),
            log: job.log().map(ToOwned::to_owned),
            is_remote: job.snapshot.config.is_remote(),
        };
        let variables = if attempt.was_launched() { job.passed_variables() } else { Variables::new() };
        let _ = self.inbox.send(Message::Opened(whereabouts, variables));
        // It writes there already, so a refusal can only be reported.
        if let Some(error) = (attempt.attached && attempt.is_live()).then(|| job.claim_checkpoints().err()).flatten() {
            self.send(Event::Trouble(format!("the job's checkpoint folder could not be claimed: {error:#}")));
        }
        Ok(current.insert(job))
    }

    fn observe(&self, job: &mut Option<Job>, attempt: &Attempt, fence: bool) {
        let folder = self.store.private_dir();
        let (is_reading, is_asking) = (|| self.health.begin(TASK, &folder), || self.health.pause(TASK));
        let seen = self.open(job, attempt).and_then(|job| {
            is_reading();
            let (report, trouble) = job.observe(fence, &is_reading, &is_asking)?;
            trouble.into_iter().for_each(|why| self.send(Event::Trouble(why)));
            Ok((report, job.cursor.clone()))
        });
        let failure = seen.as_ref().err().and_then(|error| mount_monitor::transient_cause(error, &folder));
        self.health.end(TASK, failure.as_ref());
        match seen {
            Ok(observed) => drop(self.inbox.send(Message::Observed(Box::new(observed)))),
            Err(error) => self.send(Event::Job(Box::new(JobReport {
                is_unreadable: failure.is_some(),
                presence: Presence::Unreachable(format!("{error:#}; check its mount and its permissions")),
                ..JobReport::default()
            }))),
        }
    }

    fn launch(&self, job: &mut Option<Job>, attempt: &Attempt, given: &Variables) -> Result<ResumePoint, LaunchError> {
        let is_cancelled = || self.stop_is_wanted.load(Ordering::Relaxed);
        // Each try would say again what it is verifying.
        let told = RefCell::new(Vec::new());
        let tell = |record: Record| {
            if !told.borrow().contains(&record) {
                told.borrow_mut().push(record.clone());
                self.tell(record);
            }
        };
        let prepare = |job: &mut Option<Job>| {
            self.await_the_journal()?;
            self.open(job, attempt)?.prepare_launch(attempt, &self.stop_is_wanted, &tell)
        };
        let refused = |error: anyhow::Error| LaunchError::refused(format!("{error:#}"));
        let point = self.while_a_mount_fails(job, prepare, is_cancelled).map_err(refused)?;
        let job = self.open(job, attempt).map_err(refused)?;
        let started = job.start(attempt, given, &self.stop_is_wanted, &tell);
        let warnings: BTreeSet<String> = job.folders().filter_map(|it| it.warnings().ok()).flatten().collect();
        warnings.into_iter().for_each(|warning| self.send(Event::Trouble(warning)));
        started.map(|()| point)
    }

    /// A job that the journal does not know of could never be adopted.
    fn await_the_journal(&self) -> Result<()> {
        loop {
            match self.writer.has_caught_up() {
                Ok(true) => return Ok(()),
                Ok(false) => ensure!(!self.stop_is_wanted.load(Ordering::Relaxed), CANCELLED),
                Err(unknown) if unknown.is_transient => bail!(unknown),
                Err(Unknown { why, .. }) => {
                    let host = sys::host_name();
                    return Err(anyhow!(
                        "cannot write the journal on {host}: {why}; free some space, or move runtime_dir"
                    ));
                }
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Repeats `work` for as long as it fails in a way that may pass, unless `gives_up`.
    fn while_a_mount_fails<T>(
        &self,
        job: &mut Option<Job>,
        mut work: impl FnMut(&mut Option<Job>) -> Result<T>,
        gives_up: impl Fn() -> bool,
    ) -> Result<T> {
        let mut pause = FIRST_PAUSE;
        loop {
            let result = work(job);
            // For an error that names no file.
            let folders = job.iter().flat_map(|job| job.snapshot.folders());
            let likely = folders.into_iter().find(|it| !mounts::is_local(it)).unwrap_or(self.store.private_dir());
            let failure = result.as_ref().err().and_then(|error| mount_monitor::transient_cause(error, &likely));
            let again = Instant::now() + pause;
            loop {
                self.health.end(TASK, failure.as_ref());
                if failure.is_none() || gives_up() {
                    return result;
                }
                if Instant::now() >= again {
                    break;
                }
                std::thread::sleep(Duration::from_millis(100));
            }
            pause = pause.mul_f32(1.5).min(LONGEST_PAUSE);
        }
    }

    fn tell(&self, record: Record) {
        self.send(Event::Preparing(Box::new(record)));
    }

    fn send(&self, event: Event) {
        let _ = self.inbox.send(Message::Event(event));
    }
}

/// Only wakes the loop early; polling finds the same. The log is left out, since it may never rest, and so are
/// the other nodes, each of which would cost a look at all.
fn watch(job: &Job, inbox: Sender<Message>) -> Option<RecommendedWatcher> {
    let files: Vec<PathBuf> = job
        .folders()
        .take(1)
        .flat_map(|folder| [protocol::SHIM_EVENTS, protocol::PROBE_EVENTS].map(|name| folder.file(name)))
        .collect();
    files.iter().all(|file| file.exists()).then_some(())?;
    let nudge = move |change: notify::Result<notify::Event>| {
        if change.is_ok_and(|change| change.kind.is_modify()) {
            let _ = inbox.send(Message::Event(Event::Nudge));
        }
    };
    let mut watcher = notify::recommended_watcher(nudge).ok()?;
    files.iter().try_for_each(|file| watcher.watch(file, RecursiveMode::NonRecursive)).ok()?;
    Some(watcher)
}
