//! The thread that prunes and the thread that hashes. Either can take many minutes, so nothing waits for them.

use std::sync::mpsc::{self, Sender};

use anyhow::Result;

use super::event_loop::Message;
use super::workers::Worker;
use crate::checkpoint::HashOptions;
use crate::checkpoint::manager::{self, CheckpointManager, Hashing, Pruner};
use crate::domain::run::{Attempt, Event, MaintenanceReport, MaintenanceRequest, MaintenanceTask, Record, Run};
use crate::store::{Cache, Snapshot, Store, owner};
use crate::sys::reading;
use crate::text;

pub struct CheckpointWorkers {
    pruning: Worker<Errand>,
    hashing: Worker<Errand>,
}

enum Errand {
    Round(MaintenanceRequest),
    WrapUp,
}

impl CheckpointWorkers {
    pub fn new(store: &Store, inbox: &Sender<Message>) -> Self {
        Self { pruning: worker(store.clone(), inbox.clone()), hashing: worker(store.clone(), inbox.clone()) }
    }

    pub fn make(&self, attempt: Box<Attempt>, round: MaintenanceRequest) {
        let worker = if round.task == MaintenanceTask::Hash { &self.hashing } else { &self.pruning };
        let _ = worker.send((attempt, Errand::Round(round)));
    }

    /// Does all that is left for an attempt that has closed, and then sends [`Message::WrappedUp`].
    pub fn wrap_up(&self, attempt: Attempt) {
        let _ = self.hashing.send((Box::new(attempt), Errand::WrapUp));
    }
}

fn worker(store: Store, inbox: Sender<Message>) -> Worker<Errand> {
    let (worker, work) = mpsc::channel::<(Box<Attempt>, Errand)>();
    std::thread::spawn(move || {
        let mut current: Option<(String, Pruner, Hashing)> = None;
        for (attempt, errand) in work {
            current.take_if(|(id, ..)| *id != attempt.id());
            let (_, rounds, hashing) =
                current.get_or_insert_with(|| (attempt.id(), Pruner::default(), Hashing::default()));
            let mut report = MaintenanceReport::default();
            match (manager(&store, &attempt), &errand) {
                (Ok(Some(manager)), Errand::Round(MaintenanceRequest { task: MaintenanceTask::Hash, .. })) => {
                    report.unhashed = hashing.hash_one(&manager, &attempt, &mut report);
                }
                (Ok(Some(manager)), Errand::Round(round)) => report = rounds.make(&manager, round),
                (Ok(Some(manager)), Errand::WrapUp) => {
                    // Checksums come first here, since no more saves need the room.
                    while hashing.hash_one(&manager, &attempt, &mut report) {}
                    prune_for_the_last_time(&store, &manager, &mut report);
                }
                (Ok(None), _) => {}
                // The next round tries again, and an outage is told of by itself.
                (Err(error), _) if reading::is_transient(&error) => {}
                (Err(error), _) => report.warnings.push(format!("{error:#}")),
            }
            let _ = inbox.send(match errand {
                Errand::Round(round) => Message::Event(Event::Round(round.task, Box::new(report))),
                Errand::WrapUp => {
                    // The journal is no longer this supervisor's to write.
                    let done = report.records.iter().filter_map(Record::describe);
                    done.chain(report.warnings).for_each(|line| tracing::info!("{}", text::printable(&line)));
                    Message::WrappedUp
                }
            });
        }
    });
    worker
}

fn prune_for_the_last_time(store: &Store, manager: &CheckpointManager, report: &mut MaintenanceReport) {
    // Whoever comes next has a policy of their own.
    let is_cancelled = || !matches!(store.is_supervised(), Ok(false)) || owner::is_claimed(&manager.folder.state_dir);
    if is_cancelled() || !manager.folder.dir.exists() {
        return;
    }
    match manager.prune(HashOptions { is_cancelled: &is_cancelled, ..HashOptions::BACKGROUND }) {
        Ok(pruned) => {
            report.records.extend(manager::record_of(&pruned));
            report.warnings.extend(pruned.errors.iter().map(|error| format!("{error:#}")));
        }
        Err(_) if is_cancelled() => {}
        Err(error) => report.warnings.push(format!("{error:#}")),
    }
}

/// `None` for a run with no checkpoint folder.
fn manager(store: &Store, attempt: &Attempt) -> Result<Option<CheckpointManager>> {
    let snapshot = Snapshot::load(store, &attempt.spec.snapshot)?;
    if snapshot.config.checkpoints.dir.is_none() {
        return Ok(None);
    }
    // The attempt as the machine has it, which a journal on a full disk may lag behind.
    let run = Run { attempt: Some(attempt.clone()), ..Cache::load(store)?.run };
    Ok(Some(CheckpointManager::new(&snapshot)?.knowing(store, &run, Some(&snapshot))))
}
