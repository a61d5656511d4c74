//! Turns messages into the machine's events, and its actions into effects.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use nix::sys::signal::{SigSet, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::checkpoint_workers::CheckpointWorkers;
use super::exporter::Exporter;
use super::job_worker::JobWorker;
use super::listener;
use super::notifier::{Notifier, Recipients};
use super::publish::Publisher;
use super::workers::{self, Whereabouts, Worker};
use super::writer::{Batch, Writer};
use crate::control::client;
use crate::control::mount_monitor::{MountMonitor, Probes};
use crate::control::socket::Answer;
use crate::domain::run::{
    self, Action, Attempt, Command, Event, JobOperation, JobReport, JournalEntry, Now, Record, Reply, Request, Run,
    ScanRequest, State, StopKind,
};
use crate::runtime::Variables;
use crate::store::{Cache, Journal, LogCursor, Snapshot, Store, SupervisorLock};
use crate::sys::{self, mounts, systemd};

/// A supervisor whose caller died before saying what it wanted leaves the run as it is.
const BRIEFING_TIMEOUT: Duration = Duration::from_secs(30);

const SLIM_DOWN_EVERY: Duration = Duration::from_secs(3600);

pub enum Message {
    Event(Event),
    Caller(Box<Request>, UnixStream),
    /// With the values of `job.pass_env` that a job which was launched before has.
    Opened(Whereabouts, Variables),
    /// The config that is in force from now on.
    Configured(Arc<Snapshot>, Box<Recipients>),
    Observed(Box<(JobReport, LogCursor)>),
    Signal(i32),
    HostShutdown,
    WrappedUp,
}

pub struct Finish {
    /// The answer to the request that the supervisor began with.
    pub reply: Option<Reply>,
    pub run: Run,
}

struct Supervisor {
    state: State,
    writer: Writer,
    publisher: Publisher,
    notifier: Notifier,
    exporter: Exporter,
    health: MountMonitor,
    probes: Option<Probes>,
    /// The snapshot that was last asked for, and the way to ask.
    snapshot: (String, Sender<String>),
    job: Worker<(JobOperation, Variables)>,
    signals: Worker<JobOperation>,
    direct_kills: Worker<JobOperation>,
    /// For a launch that is under way.
    stop_is_wanted: Arc<AtomicBool>,
    /// From the callers whose requests have led to a launch, for the launches that follow.
    variables: Variables,
    /// By request, until its launch.
    offered: HashMap<String, Variables>,
    checkpoints: Worker<ScanRequest>,
    maintenance: CheckpointWorkers,
    /// It has seen an attempt to its close.
    has_closed: bool,
    callers: HashMap<String, UnixStream>,
    began: Instant,
    slim_down_at: Duration,
}

/// Returns once nothing is left to supervise. With no `briefing`, the first caller gives one.
///
/// On SIGHUP it calls `replace_me` with the values of `job.pass_env`. That returns only if the new binary cannot take
/// over.
pub fn supervise(
    store: &Store,
    lock: SupervisorLock,
    briefing: Option<Request>,
    replace_me: impl Fn(&Variables) -> anyhow::Error,
) -> Result<Finish> {
    // Without one of its threads it would only seem to supervise. Dead, it can be replaced.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    let (inbox, messages) = mpsc::channel();
    forward_signals(inbox.clone())?;
    let mut supervisor = match Supervisor::start(store, &lock, &inbox) {
        Ok(supervisor) => supervisor,
        Err(error) => {
            lock.release(crate::control::socket::SOCKET);
            return Err(error);
        }
    };

    systemd::say_ready();
    let briefing_id = briefing.as_ref().map(|request| request.id.clone());
    let first = briefing
        .map(|request| Message::Event(Event::Request(Box::new(request))))
        .or_else(|| messages.recv_timeout(BRIEFING_TIMEOUT).ok());
    let (mut next, mut own_reply, mut lock) = (first, None, Some(lock));
    while let Some(message) = next {
        let event = supervisor.interpret(message, &replace_me);
        let (replies, finished) = supervisor.turn(event);
        systemd::note_a_turn(!finished);
        if finished {
            // Before the last replies, so that a caller's next command finds the run free.
            supervisor.writer.close();
            lock.take().into_iter().for_each(|lock| lock.release(crate::control::socket::SOCKET));
        }
        for (request, reply) in replies {
            match supervisor.callers.remove(&request) {
                Some(stream) => listener::answer(stream, &Answer::Reply(reply)),
                None if Some(&request) == briefing_id.as_ref() => own_reply = Some(reply),
                None => {}
            }
        }
        next = (!finished).then(|| supervisor.next_message(&messages));
    }
    supervisor.writer.close();
    lock.into_iter().for_each(|lock| lock.release(crate::control::socket::SOCKET));
    supervisor.send_the_last_alerts(&messages);
    supervisor.exporter.finish();
    supervisor.wrap_up(&messages);
    supervisor.notifier.linger();
    Ok(Finish { reply: own_reply, run: supervisor.state.run })
}

fn stop_by(by: &str, kind: StopKind) -> Event {
    let request = client::request(Command::Stop { kind, policy: None, assume_armed: false });
    Event::Request(Box::new(Request { by: by.to_owned(), ..request }))
}

fn handled_signals() -> SigSet {
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect()
}

/// The stop signal that came before there was a supervisor to take it.
static EARLY_SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// For a process that is about to become the supervisor, and is giving up its own handlers.
pub fn keep_signals_for_the_supervisor() -> Result<()> {
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_usize(signal, EARLY_SIGNAL.clone(), signal.try_into()?)?;
    }
    Ok(())
}

fn forward_signals(inbox: Sender<Message>) -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    // A predecessor held them back while it became this process.
    handled_signals().thread_unblock()?;
    let message = |signal| {
        if signal == SIGTERM && systemd::host_is_going_down() { Message::HostShutdown } else { Message::Signal(signal) }
    };
    let early = i32::try_from(EARLY_SIGNAL.swap(0, Ordering::SeqCst)).ok().filter(|signal| *signal != 0);
    std::thread::spawn(move || {
        early.into_iter().chain(signals.forever()).all(|signal| inbox.send(message(signal)).is_ok())
    });
    Ok(())
}

impl Supervisor {
    /// Reads the journal, and starts every thread.
    fn start(store: &Store, lock: &SupervisorLock, inbox: &Sender<Message>) -> Result<Self> {
        let host = lock.host().cloned();
        let store =
            &host.clone().map_or_else(|| store.clone(), |host| Store::remembered(store.runtime_dir().into(), host));
        let (journal, run, backlog) = Journal::open(store)?;
        let cursor = Cache::load(store)?.cursor;
        let (health, controls, stop_is_wanted) = (MountMonitor::default(), Arc::default(), Arc::default());
        let on_the_host = host.as_ref().filter(|_| !mounts::is_local(store.runtime_dir()));
        let log_folder = on_the_host.map_or_else(|| store.private_dir(), |host| host.path().to_owned());
        let notifier = Notifier::new(store.clone(), log_folder, inbox.clone());
        let writer = Writer::start(store.clone(), journal, backlog, host.clone(), health.clone());
        let started = Record::SupervisorStarted { pid: std::process::id(), version: env!("CARGO_PKG_VERSION").into() };
        writer.submit(Batch {
            entries: vec![JournalEntry { at: Timestamp::now(), record: started }],
            ..Batch::default()
        });
        listener::listen(store, host.as_ref(), inbox)?;
        let control_worker =
            || workers::control_worker(store.clone(), Arc::clone(&controls), health.clone(), inbox.clone());
        let job = JobWorker {
            store: store.clone(),
            cursor: cursor.clone(),
            stop_is_wanted: Arc::clone(&stop_is_wanted),
            controls: Arc::clone(&controls),
            writer: writer.clone(),
            health: health.clone(),
            inbox: inbox.clone(),
        };
        Ok(Self {
            state: State::recover(run),
            writer,
            publisher: Publisher::new(store.runtime_dir().to_owned(), host, cursor),
            notifier,
            exporter: Exporter::new(store.clone(), inbox.clone()),
            probes: None,
            snapshot: (String::new(), workers::snapshot_worker(store.clone(), inbox.clone())),
            job: job.start(),
            signals: control_worker(),
            direct_kills: control_worker(),
            stop_is_wanted,
            checkpoints: workers::checkpoint_worker(store.clone(), health.clone(), inbox.clone()),
            maintenance: CheckpointWorkers::new(store, inbox),
            health,
            has_closed: false,
            callers: HashMap::new(),
            variables: Variables::new(),
            offered: HashMap::new(),
            began: Instant::now(),
            slim_down_at: Duration::from_secs(5),
        })
    }

    fn next_message(&self, messages: &Receiver<Message>) -> Message {
        let uptime = self.began.elapsed();
        messages.recv_timeout(self.state.next_tick(uptime) - uptime).unwrap_or(Message::Event(Event::Tick))
    }

    /// A run can end before its config has been read.
    fn send_the_last_alerts(&mut self, messages: &Receiver<Message>) {
        while self.notifier.has_unsent_alerts() {
            match messages.recv_timeout(Duration::from_secs(2)) {
                Ok(Message::Configured(_, recipients)) => self.notifier.tell(*recipients),
                Ok(_) => {}
                Err(_) => return,
            }
            self.notifier.turn(&self.state.run, self.state.mount_trouble());
        }
    }

    /// Prunes after the last save and hashes it, with every receipt given and the run free for its next supervisor.
    fn wrap_up(&self, messages: &Receiver<Message>) {
        let saves_here = self.state.checkpoints().is_some_and(|report| report.elsewhere.is_none());
        let last =
            self.state.run.attempt.clone().filter(|attempt| self.has_closed && attempt.was_launched() && saves_here);
        if let Some(attempt) = last.filter(|_| !self.state.host_is_going_down) {
            self.maintenance.wrap_up(attempt);
            // A caller that got in at the last moment is dropped, and asks a new supervisor.
            messages.iter().find(|message| {
                matches!(message, Message::WrappedUp | Message::HostShutdown | Message::Signal(SIGTERM | SIGINT))
            });
        }
    }

    fn interpret(&mut self, message: Message, replace_me: &impl Fn(&Variables) -> anyhow::Error) -> Event {
        match message {
            Message::Event(event) => event,
            Message::WrappedUp => Event::Tick,
            Message::Caller(request, stream) => {
                self.callers.insert(request.id.clone(), stream);
                self.offered.insert(request.id.clone(), request.variables.clone());
                Event::Request(request)
            }
            Message::Opened(whereabouts, variables) => {
                self.publisher.whereabouts = whereabouts;
                self.variables = variables.into_iter().chain(std::mem::take(&mut self.variables)).collect();
                Event::Tick
            }
            Message::Configured(snapshot, recipients) => {
                self.probes = Some(self.health.probe(&snapshot.folders()));
                self.publisher.configure(&snapshot);
                self.exporter.configure(&snapshot);
                self.notifier.tell(*recipients);
                Event::Tick
            }
            Message::Observed(observed) => {
                let (report, cursor) = *observed;
                self.publisher.cursor = cursor;
                Event::Job(Box::new(report))
            }
            Message::Signal(SIGHUP) => {
                let _ = handled_signals().thread_block();
                let error = match self.state.mount_trouble() {
                    Some(outage) => anyhow!("{outage}; send SIGHUP again when it is back"),
                    None => replace_me(&self.variables),
                };
                let _ = handled_signals().thread_unblock();
                let stays = run::SUPERVISOR_STAYS;
                Event::Trouble(format!("{stays}, since the installed binary cannot take over: {error:#}"))
            }
            Message::Signal(SIGINT) => stop_by("SIGINT to the supervisor", StopKind::Shutdown),
            Message::Signal(_) => stop_by("SIGTERM to the supervisor", StopKind::Shutdown),
            Message::HostShutdown if self.publisher.whereabouts.is_remote => {
                tracing::info!("this host is going down; the job is left to run, for the next supervisor to adopt");
                std::process::exit(0)
            }
            Message::HostShutdown => stop_by("the host's shutdown", StopKind::HostShutdown),
        }
    }

    /// Returns the replies to send, and whether that was the last turn.
    fn turn(&mut self, event: Event) -> (Vec<(String, Reply)>, bool) {
        let now = Now { wall: Timestamp::now(), uptime: self.began.elapsed() };
        // First, so that the machine knows of a mount's trouble when it hears of a read that has failed.
        self.state.note_mounts(self.health.trouble(), now.uptime);
        let actions = run::step(&mut self.state, now, event);
        let entry =
            |action: &Action| if let Action::Record(entry) = action { Some(JournalEntry::clone(entry)) } else { None };
        let entries: Vec<JournalEntry> = actions.iter().filter_map(entry).collect();
        self.has_closed |= entries.iter().any(|entry| matches!(entry.record, Record::Closed { .. }));
        let is_stopping = self.state.run.open_attempt().is_some_and(|attempt| attempt.stop.is_some());
        self.stop_is_wanted.store(is_stopping, Ordering::Relaxed);
        if let Some(spec) = self.state.run.spec().filter(|spec| spec.snapshot != self.snapshot.0) {
            self.snapshot.0.clone_from(&spec.snapshot);
            let _ = self.snapshot.1.send(spec.snapshot.clone());
        }
        // Records come before the actions that depend on them.
        self.writer.submit(self.publisher.publish(&self.state, entries));

        let (mut replies, mut finished) = (Vec::new(), false);
        for action in actions {
            match action {
                Action::OnJob(attempt, operation) => self.hand_out(attempt, operation),
                Action::Scan(attempt, request) => drop(self.checkpoints.send((attempt, request))),
                Action::Round(attempt, round) => self.maintenance.make(attempt, round),
                Action::Reply { request, reply } => replies.push((request, reply)),
                Action::Alert(incident) => self.notifier.alert(*incident),
                Action::Exit => finished = true,
                Action::Record(_) => {}
            }
        }
        self.notifier.turn(&self.state.run, self.state.mount_trouble());
        if now.uptime >= self.slim_down_at {
            sys::heap::trim();
            sys::heap::release_unused_code();
            self.slim_down_at = now.uptime + now.uptime.min(SLIM_DOWN_EVERY);
        }
        (replies, finished)
    }

    fn hand_out(&mut self, attempt: Box<Attempt>, operation: JobOperation) {
        match operation {
            JobOperation::Signal { .. } | JobOperation::Vouch | JobOperation::Kill { .. } => {
                drop(self.signals.send((attempt, operation)))
            }
            JobOperation::KillDirectly => drop(self.direct_kills.send((attempt, operation))),
            JobOperation::Launch | JobOperation::Observe { .. } | JobOperation::Examine | JobOperation::CleanUp => {
                let asked_by = attempt.request.as_ref().filter(|_| operation == JobOperation::Launch);
                self.variables.extend(asked_by.and_then(|id| self.offered.remove(id)).unwrap_or_default());
                drop(self.job.send((attempt, (operation, self.variables.clone()))))
            }
        }
    }
}
