//! The shim's life as the job's parent: claim the attempt, start the job, serve requests, record the exit.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use crate::events::Events;
use crate::flight_recorder::FlightRecorder;
use crate::protocol::{self, Phase, ProbeReport, ShimEvent, SignalRequest, Spec, Survey};
use crate::scheduler_proxy::Lifeline;
use crate::segments::Segments;
use crate::sys::procfs::{Process, ProcessId, Table};
use crate::sys::raw::{self, Reaped, Waker};
use crate::{beacon, job, roles};

const QUICK: Duration = Duration::from_millis(100);
/// How often requests are looked for where inotify does not report them.
const POLL: Duration = Duration::from_secs(1);
/// Surveys read all of /proc, so they grow rarer while nothing changes.
const RAREST_SURVEY: Duration = Duration::from_secs(30);
/// Lets a `tee` or an uploader finish after the job has.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);

/// Returns the job's status the way a shell would.
pub fn run(folder: &Path, is_tethered: bool) -> io::Result<u8> {
    let mut waker = Waker::new(&[raw::SIGCHLD, raw::SIGTERM, raw::SIGINT, raw::SIGHUP])?;
    let _lock = claim(folder)?;
    let mut events = Events::open(folder)?;
    raw::become_subreaper()?;
    waker.watch(&folder.join(protocol::REQUESTS_DIR));
    waker.watch(&folder.join(protocol::PROBE_EVENTS));

    let me = ProcessId::of(std::process::id()).ok_or_else(|| io::Error::other("/proc is not mounted"))?;
    let spec = Spec::decode(&fs::read_to_string(folder.join(protocol::SPEC))?);
    if spec.is_remote {
        beacon::start(folder.to_owned());
    }
    let lifeline = is_tethered.then(|| Lifeline::watch(me));
    let (recorder, segments) = (FlightRecorder::new(folder), Segments::new());
    let pid = job::spawn(folder, &spec, &recorder.variables).map_err(|why| {
        events.close_with(&ShimEvent::NotStarted(why.clone()));
        io::Error::other(why)
    })?;
    events.note(&ShimEvent::Started(ProcessId::of(pid).unwrap_or(ProcessId { pid, start: 0 })));
    // For whoever looks at `docker logs`.
    let _ = writeln!(io::stdout(), "The job's output goes to a file: run `trainctl logs` in {}", spec.workdir);

    let mut parent = Parent {
        folder: folder.to_owned(),
        spec,
        events,
        me,
        lifeline,
        recorder,
        segments,
        main: pid,
        ended: None,
        wrapper_status: None,
        survey: Survey::default(),
        survey_pause: QUICK,
        next_survey: Instant::now(),
        probe: ProbeReport::default(),
        probe_length: 0,
        terminated: false,
        signalled: Vec::new(),
        ranks_at_signal: Vec::new(),
        had_launcher: false,
        killing: false,
    };
    let status = parent.serve(&mut waker);
    parent.recorder.remove_pipes();
    // A job that has succeeded may have left a segment on purpose.
    let removed = if status.success() { Vec::new() } else { parent.segments.remove() };
    if !removed.is_empty() {
        parent.events.note(&ShimEvent::RemovedSegments(removed.len(), removed[0].clone()));
    }
    let (record, code) = match (status.code(), status.signal()) {
        (Some(code), _) => (ShimEvent::ExitCode(code), code),
        (None, signal) => (ShimEvent::ExitSignal(signal.unwrap_or(0)), 128 + signal.unwrap_or(0)),
    };
    // The log first: whoever sees the record may take the log for whole.
    let _ = OpenOptions::new().append(true).open(folder.join(protocol::LOG)).and_then(|log| log.sync_data());
    parent.events.close_with(&record);
    Ok(u8::try_from(code).unwrap_or(u8::MAX))
}

/// The lock comes first, so where locks work, a claim with a free lock means that the shim is gone.
fn claim(folder: &Path) -> io::Result<File> {
    let explain = |error: io::Error| io::Error::other(format!("cannot claim {}: {error}", folder.display()));
    let lock = OpenOptions::new().write(true).open(folder.join(protocol::LOCK)).map_err(explain)?;
    // Readers hold the lock for an instant to test it.
    let deadline = Instant::now() + Duration::from_secs(5);
    while let Err(error) = lock.try_lock() {
        // The claim is exclusive without it, and the supervisor then looks for the shim's process.
        if matches!(error, TryLockError::Error(_)) {
            break;
        }
        if Instant::now() > deadline {
            return Err(explain(error.into()));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    match File::create_new(folder.join(protocol::CLAIM)) {
        Ok(_) => Ok(lock),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(io::Error::other(protocol::CLAIMED_BEFORE)),
        Err(error) => Err(explain(error)),
    }
}

struct Parent {
    folder: PathBuf,
    spec: Spec,
    events: Events,
    me: ProcessId,
    lifeline: Option<Lifeline>,
    recorder: FlightRecorder,
    segments: Segments,
    /// The process whose exit ends the job: the command, or a trainer that it left running.
    main: u32,
    ended: Option<(ExitStatus, Instant)>,
    /// The command's own status, while a trainer that it left behind runs on.
    wrapper_status: Option<ExitStatus>,
    survey: Survey,
    survey_pause: Duration,
    next_survey: Instant,
    probe: ProbeReport,
    probe_length: u64,
    terminated: bool,
    /// The ranks that were sent the stop signal.
    signalled: Vec<ProcessId>,
    /// All the ranks that there were then.
    ranks_at_signal: Vec<(u32, ProcessId)>,
    had_launcher: bool,
    killing: bool,
}

impl Parent {
    /// Returns once no process of the job is left.
    fn serve(&mut self, waker: &mut Waker) -> ExitStatus {
        loop {
            if let Some(status) = self.reap() {
                return status;
            }
            self.look();
            self.segments.look(self.me);
            self.serve_requests();
            self.stop_if_terminated();
            self.wind_up();

            let busy = self.killing || self.ended.is_some();
            let pause = if busy { QUICK } else { POLL.min(self.survey_pause) };
            let told_to_stop = waker.wait(pause).iter().any(|signal| [raw::SIGTERM, raw::SIGINT].contains(signal));
            // trainctl cancels a job that is slow to die, and that is no interruption.
            if told_to_stop && !self.terminated && !self.folder.join(protocol::REQUEST_KILL).exists() {
                self.terminated = true;
                self.next_survey = Instant::now();
                self.events.note(&ShimEvent::Terminated);
            }
        }
    }

    fn reap(&mut self) -> Option<ExitStatus> {
        loop {
            match raw::reap() {
                Reaped::Child(pid, status) if pid == self.main => self.ended = Some((status, Instant::now())),
                Reaped::Child(..) => {}
                Reaped::NoneEnded => return None,
                Reaped::NoChildren => return self.ended.map(|(status, _)| status).or(self.wrapper_status),
            }
        }
    }

    fn members<'a>(&self, table: &'a Table) -> Vec<&'a Process> {
        table.family(&[self.me]).into_iter().filter(|process| process.id != self.me).collect()
    }

    /// Returns whether it has said more. After a failed read, what it said before still stands.
    fn listen_to_the_probe(&mut self) -> io::Result<bool> {
        let length = fs::metadata(self.folder.join(protocol::PROBE_EVENTS))?.len();
        if length <= self.probe_length {
            return Ok(false);
        }
        (self.probe, self.probe_length) = (job::read_probe(&self.folder)?, length);
        Ok(true)
    }

    fn look(&mut self) {
        self.events.catch_up();
        let probe_spoke = self.listen_to_the_probe().unwrap_or(false);
        let mut known = self.survey.ranks.iter().map(|(_, process)| *process).chain(self.survey.launcher);
        let one_died = known.any(|process| !process.is_alive());
        if !(probe_spoke || one_died || self.ended.is_some() || Instant::now() >= self.next_survey) {
            return;
        }

        let table = Table::read();
        let survey = roles::survey(&table, &self.members(&table), &self.probe);
        // "A launcher and no rank yet" lets a stop end the job unsaved, so that news must stay fresh.
        let awaiting_ranks = survey.launcher.is_some() && survey.ranks.is_empty();
        let rarest = if survey.launcher.is_some() { RAREST_SURVEY } else { 2 * POLL };
        self.had_launcher |= survey.launcher.is_some();
        let changed = survey != self.survey;
        self.survey_pause = if changed || awaiting_ranks { QUICK } else { rarest.min(self.survey_pause * 2) };
        self.next_survey = Instant::now() + self.survey_pause;
        if changed {
            self.events.note(&ShimEvent::Surveyed(survey.clone()));
            self.survey = survey;
        }
    }

    fn serve_requests(&mut self) {
        if self.lifeline.take_if(|lifeline| lifeline.is_cut()).is_some() {
            self.killing = true;
            self.events.note(&ShimEvent::CutOff);
        }
        // NFS remembers that a name was missing until its folder is opened again.
        drop(File::open(self.folder.join(protocol::REQUESTS_DIR)));
        self.killing |= self.folder.join(protocol::REQUEST_KILL).exists();
        let request = self.folder.join(protocol::REQUEST_SIGNAL);
        let link = fs::read_link(&request).map(|target| target.to_string_lossy().into_owned());
        if let Ok(text) = link.or_else(|_| fs::read_to_string(&request)) {
            let _ = fs::remove_file(request);
            SignalRequest::parse(&text).into_iter().for_each(|request| self.signal(request));
        }
        let request = self.folder.join(protocol::REQUEST_FLIGHT_RECORDS);
        if request.exists() {
            // The request goes last, so that whoever sees it gone finds the count.
            self.events.note(&ShimEvent::AskedForDumps(self.recorder.ask_for_dumps()));
            let _ = fs::remove_file(request);
        }
        if fs::remove_file(self.folder.join(protocol::REQUEST_STACKS)).is_ok() {
            // The signal would kill a process in which the probe has not claimed it.
            let dumps = |process: &ProcessId| self.probe.of(process.pid).is_some_and(|probed| probed.dumps_stacks);
            for process in self.survey.ranks.iter().map(|(_, process)| *process).filter(dumps) {
                let _ = raw::send_signal(process, protocol::STACKS_SIGNAL);
            }
        }
    }

    fn signal(&mut self, request: SignalRequest) {
        if self.signalled.is_empty() {
            let event = job::signal_once(&request, &self.folder.join(protocol::SIGNALLED));
            if event == ShimEvent::Signalled {
                (self.signalled, self.ranks_at_signal) = (request.targets, self.survey.ranks.clone());
            }
            self.events.note(&event);
        }
    }

    /// `docker stop` has to save even when no supervisor lives.
    fn stop_if_terminated(&mut self) {
        if !self.terminated || self.killing || !self.signalled.is_empty() {
            return;
        }
        match self.probe.phase() {
            Phase::Setup => {
                self.killing = true;
                self.events.note(&ShimEvent::EndedInSetup);
            }
            Phase::Caching => {}
            Phase::Loop | Phase::Unknown => {
                let count = if self.spec.signal_all_ranks { usize::MAX } else { 1 };
                let targets: Vec<ProcessId> = self.survey.ranks.iter().take(count).map(|(_, rank)| *rank).collect();
                let vouched = self.folder.join(protocol::ARMED).exists();
                let will_save = |target: &ProcessId| {
                    let probed = self.probe.of(target.pid);
                    vouched
                        || probed
                            .is_some_and(|probed| probed.armed.contains(&self.spec.signal) && !probed.saves_nothing)
                };
                if !targets.is_empty() && targets.iter().all(will_save) {
                    self.signal(SignalRequest { signal: self.spec.signal, targets });
                }
            }
        }
    }

    /// What the job consists of once its command is gone: torchrun, or a trainer that never had one.
    fn trainer(&self) -> Option<ProcessId> {
        let stops_on_signal =
            |rank: &ProcessId| self.probe.of(rank.pid).is_some_and(|probed| probed.armed.contains(&self.spec.signal));
        let alone =
            self.survey.ranks.first().map(|(_, rank)| *rank).filter(|rank| !self.had_launcher && stops_on_signal(rank));
        self.survey.launcher.or(alone)
    }

    /// A loop in a wrapper, or torchrun's own restart, has started new ranks after those that were stopped.
    fn is_starting_over(&self) -> bool {
        let Survey { launcher, ranks, .. } = &self.survey;
        let stopped = !self.signalled.is_empty() && !self.ranks_at_signal.iter().any(|(_, rank)| rank.is_alive());
        stopped && launcher.is_some() && ranks.iter().any(|rank| !self.ranks_at_signal.contains(rank))
    }

    /// Kills what is left when asked to, or when the job has ended without it.
    fn wind_up(&mut self) {
        self.killing |= self.is_starting_over();
        if self.ended.is_none() && self.trainer().is_none() {
            // Some other process of the job may have reaped it.
            self.ended = self.wrapper_status.map(|status| (status, Instant::now()));
        }
        if let (Some((status, since)), false) = (self.ended, self.killing) {
            if let Some(trainer) = self.trainer().filter(|trainer| trainer.is_alive()) {
                // A wrapper put it in the background, or died: training goes on.
                (self.main, self.ended, self.wrapper_status) = (trainer.pid, None, Some(status));
            } else if self.signalled.iter().any(|rank| rank.is_alive()) {
                // Ranks outlive a killed torchrun, and may be writing the stop's checkpoint.
            } else if since.elapsed() >= LEFTOVER_GRACE {
                self.killing = true;
                self.say_what_was_left();
            } else if !status.success() {
                // What is left of the ranks has nothing to finish, and a restart waits for it.
                let table = Table::read();
                let mut members = self.members(&table);
                members.retain(|process| process.variable("LOCAL_RANK").is_some() && roles::is_python(process));
                let _ = job::kill(&members);
            }
        }
        if self.killing {
            let _ = job::kill(&self.members(&Table::read()));
        }
    }

    fn say_what_was_left(&mut self) {
        let names: BTreeSet<String> = self.members(&Table::read()).iter().map(|process| process.comm.clone()).collect();
        self.events.note(&ShimEvent::KilledLeftovers(names.into_iter().collect::<Vec<_>>().join(", ")));
    }
}
