//! Turns messages into the machine's events, and its actions into effects.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use nix::sys::signal::{SigSet, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::client;
use super::control::{self, Answer};
use super::exporter::Exporter;
use super::lanes::{self, Lane, Whereabouts};
use super::notifier::Notifier;
use super::publish::Publisher;
use super::upkeep::Upkeep;
use crate::run::{
    self, Action, Command, Entry, Event, JobOperation, JobReport, Now, Record, Reply, Request, Run, ScanRequest, State,
    StopKind,
};
use crate::runtime::Variables;
use crate::store::{Bookmark, Cache, Journal, Store, SupervisorLock};
use crate::sys::{self, systemd};

/// A supervisor whose caller died before saying what it wanted leaves the run as it is.
const BRIEFING_TIMEOUT: Duration = Duration::from_secs(30);

const SLIM_DOWN_EVERY: Duration = Duration::from_secs(3600);

pub enum Message {
    Event(Event),
    Caller(Box<Request>, UnixStream),
    Opened(Whereabouts),
    Observed(Box<(JobReport, Bookmark)>),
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
    journal: Journal,
    publisher: Publisher,
    notifier: Notifier,
    exporter: Exporter,
    job: Lane<(JobOperation, Variables)>,
    /// For a launch that is under way.
    stop_is_wanted: Arc<AtomicBool>,
    /// From the callers whose requests have led to a launch, for the launches that follow.
    variables: Variables,
    /// By request, until its launch.
    offered: HashMap<String, Variables>,
    checkpoints: Lane<ScanRequest>,
    upkeep: Upkeep,
    /// It has seen an attempt to its close.
    has_closed: bool,
    inbox: Sender<Message>,
    callers: HashMap<String, UnixStream>,
    began: Instant,
    journal_failing: bool,
    slim_down_at: Duration,
}

/// Returns once nothing is left to supervise. With no `briefing`, the first caller gives one.
///
/// On SIGHUP it calls `replace_me`, which returns only if the new binary cannot take over.
pub fn supervise(
    store: &Store,
    lock: SupervisorLock,
    briefing: Option<Request>,
    replace_me: impl Fn() -> anyhow::Error,
) -> Result<Finish> {
    // Without one of its threads it would only seem to supervise. Dead, it can be replaced.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    let (inbox, messages) = mpsc::channel();
    forward_signals(inbox.clone())?;
    let (mut journal, run) = Journal::open(store)?;
    let version = env!("CARGO_PKG_VERSION").to_owned();
    journal
        .push(&Entry { at: Timestamp::now(), record: Record::SupervisorStarted { pid: std::process::id(), version } });
    control::listen(store, inbox.clone())?;
    let bookmark = Cache::load(store)?.bookmark;
    let stop_is_wanted = Arc::default();
    let mut supervisor = Supervisor {
        state: State::recover(run),
        journal,
        publisher: Publisher::new(store.clone(), bookmark.clone()),
        job: lanes::job_lane(store.clone(), bookmark, Arc::clone(&stop_is_wanted), inbox.clone()),
        stop_is_wanted,
        checkpoints: lanes::checkpoint_lane(store.clone(), inbox.clone()),
        upkeep: Upkeep::new(store, &inbox),
        has_closed: false,
        notifier: Notifier::new(store.clone()),
        exporter: Exporter::new(store.clone(), inbox.clone()),
        inbox,
        callers: HashMap::new(),
        variables: Variables::new(),
        offered: HashMap::new(),
        began: Instant::now(),
        journal_failing: false,
        slim_down_at: Duration::from_secs(5),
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
            let _ = std::fs::remove_file(store.file(control::SOCKET));
            lock.take();
        }
        for (request, reply) in replies {
            match supervisor.callers.remove(&request) {
                Some(stream) => control::answer(stream, &Answer::Reply(reply)),
                None if Some(&request) == briefing_id.as_ref() => own_reply = Some(reply),
                None => {}
            }
        }
        next = (!finished).then(|| supervisor.next_message(&messages));
    }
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
    fn next_message(&self, messages: &Receiver<Message>) -> Message {
        let uptime = self.began.elapsed();
        messages.recv_timeout(self.state.next_tick(uptime) - uptime).unwrap_or(Message::Event(Event::Tick))
    }

    /// Prunes after the last save and hashes it, with every receipt given and the run free for its next supervisor.
    fn wrap_up(&self, messages: &Receiver<Message>) {
        let saves_here = self.state.checkpoints().is_some_and(|report| report.elsewhere.is_none());
        let last = self.state.run.attempt.clone().filter(|attempt| self.has_closed && attempt.launched && saves_here);
        if let Some(attempt) = last.filter(|_| !self.state.host_is_going_down) {
            self.upkeep.wrap_up(attempt);
            // A caller that got in at the last moment is dropped, and asks a new supervisor.
            messages.iter().find(|message| {
                matches!(message, Message::WrappedUp | Message::HostShutdown | Message::Signal(SIGTERM | SIGINT))
            });
        }
    }

    fn interpret(&mut self, message: Message, replace_me: &impl Fn() -> anyhow::Error) -> Event {
        match message {
            Message::Event(event) => event,
            Message::WrappedUp => Event::Tick,
            Message::Caller(request, stream) => {
                self.callers.insert(request.id.clone(), stream);
                self.offered.insert(request.id.clone(), request.variables.clone());
                Event::Request(request)
            }
            Message::Opened(whereabouts) => {
                self.publisher.whereabouts = whereabouts;
                Event::Tick
            }
            Message::Observed(observed) => {
                let (report, bookmark) = *observed;
                self.publisher.bookmark = bookmark;
                Event::Job(Box::new(report))
            }
            Message::Signal(SIGHUP) => {
                let _ = handled_signals().thread_block();
                let error = replace_me();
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
        let actions = run::step(&mut self.state, now, event);
        for action in &actions {
            if let Action::Record(entry) = action {
                entry.record.describe().inspect(|line| tracing::info!("{}", crate::text::printable(line)));
                self.journal.push(entry);
                self.has_closed |= matches!(entry.record, Record::Closed { .. });
            }
        }
        let is_stopping = self.state.run.open_attempt().is_some_and(|attempt| attempt.stop.is_some());
        self.stop_is_wanted.store(is_stopping, Ordering::Relaxed);
        let journaled = self.journal.commit();
        if let (Err(error), false) = (&journaled, std::mem::replace(&mut self.journal_failing, journaled.is_err())) {
            tracing::warn!("cannot write the journal: {error}. A stop still works; a launch does not");
        }

        let (mut replies, mut finished) = (Vec::new(), false);
        for action in actions {
            match (action, &journaled) {
                // A job that the journal does not know of could never be adopted.
                (Action::OnJob(_, JobOperation::Launch), Err(error)) => {
                    let why = format!(
                        "cannot write the journal on {}: {error}; free some space, or move runtime_dir",
                        sys::host_name()
                    );
                    let _ = self.inbox.send(Message::Event(Event::Launched(Err(why.into()))));
                }
                (Action::OnJob(attempt, operation), _) => {
                    let asked_by = attempt.request.as_ref().filter(|_| matches!(operation, JobOperation::Launch));
                    self.variables.extend(asked_by.and_then(|id| self.offered.remove(id)).unwrap_or_default());
                    drop(self.job.send((attempt, (operation, self.variables.clone()))))
                }
                (Action::Scan(attempt, request), _) => drop(self.checkpoints.send((attempt, request))),
                (Action::Round(attempt, round), _) => self.upkeep.make(attempt, round),
                (Action::Reply { request, reply }, _) => replies.push((request, reply)),
                (Action::Alert(snapshot, incident), _) => self.notifier.alert(&snapshot, &incident),
                (Action::Exit, _) => finished = true,
                (Action::Record(_), _) => {}
            }
        }
        self.publisher.publish(&self.state, self.journal.committed_length());
        self.notifier.turn(&self.state.run);
        self.exporter.turn(&self.state.run);
        if now.uptime >= self.slim_down_at {
            sys::heap::trim();
            sys::heap::release_unused_code();
            self.slim_down_at = now.uptime + now.uptime.min(SLIM_DOWN_EVERY);
        }
        (replies, finished)
    }
}
