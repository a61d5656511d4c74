//! A seeded simulation: the machine against a model of the world, with a crash between any two actions.
//!
//! A run has one to three nodes, and a mount whose reads fail or lie for a while. The world checks the promises
//! at the moment each could be broken. `SIMULATION_SEEDS` runs more of them.

mod job;
mod world;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;

use super::*;
use crate::config::{self, HumanDuration};
use world::World;

const TICK: Duration = Duration::from_millis(100);
const CHAOTIC_TICKS: u32 = 400;

/// A supervisor process: all of it is lost in a crash.
struct Supervisor {
    state: State,
    born: Duration,
    /// Handed to a lane and not carried out yet.
    job_worker: VecDeque<(Box<Attempt>, JobOperation)>,
    control_worker: VecDeque<(Box<Attempt>, JobOperation)>,
    scan_worker: VecDeque<ScanRequest>,
    rounds: VecDeque<MaintenanceTask>,
    /// Carried out, and the machine has not heard yet.
    inbox: VecDeque<Event>,
}

/// A command that is waiting for its reply, and asks again when the supervisor dies.
struct Caller {
    request: Request,
    connected: bool,
    /// The attempt that was live when the request was first journaled, and how far it had really trained.
    owed: Option<(String, u64)>,
}

struct Simulation {
    random: Rng,
    world: World,
    journal: Vec<JournalEntry>,
    supervisor: Option<Supervisor>,
    callers: Vec<Caller>,
    clock: Duration,
    chaotic: bool,
    seen: HashMap<String, u32>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let world = World::new(random.fork());
        let (journal, callers, seen) = Default::default();
        Self { random, world, journal, supervisor: None, callers, clock: Duration::ZERO, chaotic: true, seen }
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.chaotic && self.random.u32(..odds) == 0
    }

    fn count(&mut self, what: impl std::fmt::Debug) {
        *self.seen.entry(format!("{what:?}")).or_default() += 1;
    }

    fn run(&self) -> Run {
        let mut run = Run::default();
        self.journal.iter().for_each(|entry| run.apply(entry));
        run
    }

    fn spec(&mut self) -> RunSpec {
        let timeout = self.random.bool().then(|| HumanDuration(TICK * self.random.u32(5..60)));
        let stop = config::StopConfig { timeout, ..config::StopConfig::default() };
        RunSpec {
            prepared_since: None,
            name: "run".into(),
            snapshot: format!("{:x}", self.random.u64(..)),
            line: "line".into(),
            nodes: self.world.node_names(),
            stop,
            stop_when_full: true,
            fresh: false,
            protected: None,
            restart: config::RestartConfig { backoff: HumanDuration(TICK * 5), ..config::RestartConfig::default() },
            // Longer than any pause of the world's healthy jobs.
            watchdog: config::WatchdogConfig {
                stall_timeout: config::StallTimeout::After(HumanDuration(TICK * 30)),
                floor: HumanDuration(TICK * 50),
                ..config::WatchdogConfig::default()
            },
            deadline: None,
            has_alerts: true,
            heartbeat: None,
        }
    }

    fn call(&mut self, command: Command) {
        let request = Request {
            id: format!("{:x}", self.random.u64(..)),
            by: "operator".into(),
            command,
            variables: Default::default(),
        };
        self.callers.push(Caller { request, connected: false, owed: None });
    }

    fn call_at_random(&mut self) {
        let (spec, config) = (self.spec(), serde_json::Value::Null);
        let policy = self.random.bool().then(|| spec.stop.clone());
        let stop = |kind| Command::Stop { kind, policy, assume_armed: false };
        let command = match self.random.u8(..12) {
            0..5 => Command::Start { spec, config },
            5 => Command::Adopt,
            6..9 => stop(StopKind::Graceful),
            9..11 => stop(StopKind::Restart { spec: spec.into(), config }),
            _ => stop(StopKind::Kill),
        };
        self.call(command);
    }

    fn tick(&mut self) {
        self.clock += TICK;
        self.world.tick(self.chaotic);
        if self.one_in(25) {
            self.call_at_random();
        }
        if self.one_in(150) {
            self.crash();
        }
        // A terminal goes away.
        if self.one_in(200) {
            self.callers.pop();
        }
        self.connect_callers();
        self.feed(Event::Tick);
        for _ in 0..self.random.u32(..12) {
            self.work();
        }
    }

    fn connect_callers(&mut self) {
        while let Some(caller) = self.callers.iter_mut().find(|caller| !caller.connected) {
            caller.connected = true;
            let request = caller.request.clone();
            if self.supervisor.is_none() {
                let (job_worker, control_worker, scan_worker, rounds, inbox) = Default::default();
                self.supervisor = Some(Supervisor {
                    state: State::recover(self.run()),
                    born: self.clock,
                    job_worker,
                    control_worker,
                    scan_worker,
                    rounds,
                    inbox,
                });
            }
            self.feed(Event::Request(Box::new(request)));
            if self.one_in(2) {
                break;
            }
        }
    }

    /// One lane does one thing, or the machine hears of one. The lanes run at their own paces.
    fn work(&mut self) {
        let Some(supervisor) = &mut self.supervisor else { return };
        match self.random.u8(..5) {
            worker @ (0 | 4) => {
                let worker = if worker == 0 { &mut supervisor.job_worker } else { &mut supervisor.control_worker };
                let can_go = worker.front().is_some_and(|(_, operation)| self.world.can_perform(operation));
                let next = can_go.then(|| worker.pop_front()).flatten();
                supervisor.inbox.extend(next.and_then(|(attempt, operation)| self.world.perform(&attempt, operation)));
            }
            1 => supervisor
                .inbox
                .extend(supervisor.scan_worker.pop_front().map(|_| Event::Checkpoints(self.world.scan()))),
            // Rounds take far longer than the rest.
            2 if self.random.u8(..10) == 0 => {
                supervisor.inbox.extend(supervisor.rounds.pop_front().map(|task| self.world.make_a_round(task)))
            }
            _ => supervisor.inbox.pop_front().into_iter().for_each(|event| self.feed(event)),
        }
    }

    fn crash(&mut self) {
        if let Some(mut supervisor) = self.supervisor.take() {
            // A shim that was being spawned may yet start, at any later time.
            if let Some((attempt, JobOperation::Launch)) = supervisor.job_worker.pop_front() {
                self.world.launch_late(&attempt);
            }
        }
        self.callers.iter_mut().for_each(|caller| caller.connected = false);
    }

    fn feed(&mut self, event: Event) {
        let Some(supervisor) = &mut self.supervisor else { return };
        // The wall clock jumps about, and nothing may depend on it.
        let wall = Timestamp::from_second(self.random.i64(..1_000_000).rem_euclid(1_000_000)).unwrap();
        let now = Now { wall, uptime: self.clock - supervisor.born };
        supervisor.state.note_mounts(self.world.mount_trouble(), now.uptime);
        for action in step(&mut supervisor.state, now, event) {
            if self.one_in(60) {
                self.count("crash");
                return self.crash();
            }
            let Some(supervisor) = &mut self.supervisor else { return };
            match action {
                Action::Record(entry) => self.record(*entry),
                Action::OnJob(attempt, operation @ (JobOperation::Signal { .. } | JobOperation::Kill { .. })) => {
                    supervisor.control_worker.push_back((attempt, operation))
                }
                Action::OnJob(attempt, operation @ JobOperation::KillDirectly) => {
                    supervisor.inbox.extend(self.world.perform(&attempt, operation));
                    self.count(format_args!("killed directly"));
                }
                Action::OnJob(attempt, operation) => supervisor.job_worker.push_back((attempt, operation)),
                Action::Scan(_, request) => supervisor.scan_worker.push_back(request),
                Action::Round(attempt, MaintenanceRequest { task, .. }) => {
                    let is_stopping = attempt.stop.is_some_and(|stop| stop.timed_out.is_empty());
                    assert!(task == MaintenanceTask::Prune || !is_stopping, "{task:?} competes with a stop");
                    supervisor.rounds.push_back(task);
                    assert!(supervisor.rounds.len() <= 2, "rounds pile up");
                }
                Action::Alert(incident) => self.count(format_args!("alert: {}", incident.event)),
                Action::Reply { request, reply } => self.hear(&request, &reply),
                Action::Exit => {
                    assert!(!self.world.has_a_live_job(), "the supervisor left a job behind");
                    self.crash();
                }
            }
        }
    }

    fn record(&mut self, entry: JournalEntry) {
        match &entry.record {
            Record::StopRequested(StopRequest { kind: StopKind::DiskFull { .. }, .. }) => {
                assert!(self.world.is_out_of_room(), "stopped for a disk that has room");
                self.count(format_args!("disk full"));
            }
            Record::StopRequested(request) if !request.too_late => {
                let owed = self.run().open_attempt().map(|attempt| (attempt.id(), self.world.trained(&attempt.id())));
                let caller = self.callers.iter_mut().find(|caller| caller.request.id == request.request);
                caller.into_iter().for_each(|caller| caller.owed = caller.owed.take().or(owed.clone()));
            }
            Record::Launching { .. } => self.check_that_a_launch_is_wanted(),
            Record::Ending { why, .. } => self.count(why),
            Record::EndingNodes { .. } => self.count(format_args!("ending nodes")),
            Record::OutageBegan(_) => assert!(self.run().outage.is_none(), "one outage was told of twice"),
            Record::OutageEnded { .. } => assert!(self.run().outage.is_some(), "an outage ended that never began"),
            Record::CheckpointSaved { step, .. } => {
                assert!(self.run().checkpoint.is_none_or(|known| known.step <= *step), "a checkpoint was forgotten")
            }
            Record::Ended { end, .. } => self.check_the_verdict(end),
            Record::KillDecided(why) => self.count(why.fault),
            Record::StopTimedOut { withdrawn, .. } => self.count(format_args!("timed out, withdrawn: {withdrawn}")),
            _ => {}
        }
        // Through JSON, as in the real journal.
        self.journal.push(serde_json::from_str(&serde_json::to_string(&entry).unwrap()).unwrap());
    }

    fn check_the_verdict(&mut self, end: &AttemptResult) {
        let run = self.run();
        let (Some(attempt), Some(failure)) = (run.open_attempt(), &end.failure) else { return };
        if let Some(blamed) = &failure.node {
            assert_eq!(Some(blamed), self.world.node_that_failed(&attempt.id()).as_ref(), "the wrong node is blamed");
            self.count(format_args!("blamed"));
        }
        if attempt.met_outage.is_some() && attempt.stop.is_none() && attempt.was_launched() {
            assert_eq!(
                end.restart.as_ref().map(|it| it.number),
                Some(run.restart_state.restarts),
                "an outage cost a restart"
            );
            self.count(format_args!("waited out"));
        }
    }

    /// An operator's stop always wins: after one that stands, only another request launches.
    fn check_that_a_launch_is_wanted(&self) {
        let mut withdrawn = Vec::new();
        for entry in self.journal.iter().rev() {
            match &entry.record {
                Record::StopTimedOut { request, withdrawn: true, .. } => withdrawn.push(request),
                Record::StopRequested(StopRequest { request, .. }) if withdrawn.contains(&request) => {}
                Record::StartRequested { .. }
                | Record::StopRequested(StopRequest { kind: StopKind::Restart { .. }, .. }) => return,
                Record::StopRequested(StopRequest { kind: StopKind::Interrupted, .. }) => {}
                Record::StopRequested(_) | Record::LaunchCancelled { .. } => break,
                _ => {}
            }
        }
        panic!("launched against an operator's stop");
    }

    fn hear(&mut self, request: &str, reply: &Reply) {
        let Some(index) = self.callers.iter().position(|caller| caller.request.id == request) else { return };
        let caller = self.callers.remove(index);
        let Reply::Stopped { receipt, .. } = reply else { return };
        self.count(receipt.outcome);
        if let Some((attempt, owed)) = caller.owed.filter(|_| receipt.is_proof()) {
            assert!(
                receipt.step.unwrap_or(0) >= owed || owed == 0,
                "step {owed} was trained before the request, yet: {receipt:?}"
            );
            assert!(receipt.step.is_none_or(|step| self.world.has_saved(step)), "no such checkpoint: {receipt:?}");
            assert!(!self.world.is_live(&attempt), "a receipt for a job that still runs");
        }
    }

    /// With the faults over, a stop must get through.
    fn settle(&mut self) {
        self.chaotic = false;
        self.call(Command::Stop {
            kind: StopKind::Graceful,
            policy: Some(config::StopConfig::default()),
            assume_armed: false,
        });
        for _ in 0..5000 {
            self.tick();
            if self.callers.is_empty() && self.supervisor.is_none() {
                return assert!(self.run().open_attempt().is_none() && !self.world.has_a_live_job());
            }
            // A start that was still on its way has overtaken the stop.
            if self.callers.is_empty() {
                self.call(Command::Stop {
                    kind: StopKind::Graceful,
                    policy: Some(config::StopConfig::default()),
                    assume_armed: false,
                });
            }
        }
        panic!("the run never came to rest");
    }
}

impl Drop for Simulation {
    #[expect(clippy::print_stderr, reason = "the test runner shows it with the failure")]
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.journal
                .iter()
                .rev()
                .take(25)
                .rev()
                .for_each(|entry| eprintln!("{:.300}", format!("{:?}", entry.record)));
            eprintln!("{:?}", self.world);
        }
    }
}

#[test]
fn the_promises_hold_through_a_crash_between_any_two_actions() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    let mut seen: HashMap<String, u32> = HashMap::new();
    for seed in 0..seeds {
        let simulate = || {
            let mut simulation = Simulation::new(seed);
            (0..CHAOTIC_TICKS).for_each(|_| simulation.tick());
            simulation.settle();
            std::mem::take(&mut simulation.seen)
        };
        let counts = std::panic::catch_unwind(simulate).unwrap_or_else(|_| panic!("with seed {seed}"));
        counts.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
    }
    // A simulation that never gets anywhere proves nothing.
    let cases =
        ["Saved", "NothingToSave", "StillRunning", "Lost", "BeforeLoop", "AfterCheckpoint", "Killed", "\"crash\""];
    for case in cases.into_iter().chain([
        "Hang",
        "alert: restarting",
        "disk full",
        "alert: outage",
        "alert: outage_over",
        "waited out",
        "ending nodes",
        "blamed",
        "killed directly",
        "timed out, withdrawn: true",
        "timed out, withdrawn: false",
    ]) {
        assert!(seen.get(case) > Some(&10), "{case} hardly happened: {seen:?}");
    }
}
