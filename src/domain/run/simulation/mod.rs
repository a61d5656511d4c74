//! A randomised test that runs the machine against a model of the world, with a crash possible between any two actions.
//!
//! Each seed gives a run with one to three nodes. For 40 simulated seconds, operators send random commands while the
//! job crashes and hangs, the runtime becomes unreachable, and the mount fails or returns stale contents. Then the
//! faults end, and a graceful stop must succeed. The guarantees are asserted at the moment when each could be broken:
//!
//! - Two jobs never run at the same time, and the supervisor never exits while a job is running.
//! - A healthy job is never killed, and an unarmed job is never signalled.
//! - A successful receipt names a real checkpoint that holds every step trained before the request.
//! - Every step in the last checkpoint was trained with the rate and the skips that the journal gives for it.
//! - After an operator's stop, nothing is launched until an operator asks.
//! - An outage costs no restart, and the node that is blamed is the one that failed.
//!
//! This file plays the supervisor and its workers. `operators` plays the users, `world` the shim, the runtime and the
//! checkpoint folder, `job` the trainer, and `probe` its steering hook. `guarantees` checks the records and replies.
//! Set `SIMULATION_SEEDS` to try more than 1,000 seeds.

mod guarantees;
mod job;
mod operators;
mod probe;
mod world;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;

use crate::config;
use crate::domain::run::{
    Action, Attempt, Command, Event, JobOperation, JournalEntry, MaintenanceRequest, MaintenanceTask, Now, Run,
    ScanRequest, State, StopKind, step,
};
use operators::Caller;
use world::World;

const TICK: Duration = Duration::from_millis(100);
const TICKS_WITH_FAULTS: u32 = 400;

/// A supervisor process. All of this is lost in a crash.
#[derive(Default)]
struct Supervisor {
    state: State,
    started_at: Duration,
    /// The queues of work that has been handed to each worker, and not carried out yet.
    job_worker: VecDeque<(Box<Attempt>, JobOperation)>,
    control_worker: VecDeque<(Box<Attempt>, JobOperation)>,
    scan_worker: VecDeque<ScanRequest>,
    maintenance_worker: VecDeque<MaintenanceTask>,
    /// The results of work that has been carried out, and that the machine has not been given yet.
    inbox: VecDeque<Event>,
}

struct Simulation {
    random: Rng,
    world: World,
    journal: Vec<JournalEntry>,
    supervisor: Option<Supervisor>,
    callers: Vec<Caller>,
    clock: Duration,
    injects_faults: bool,
    /// How often each interesting case has occurred.
    counts: HashMap<String, u32>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let world = World::new(random.fork());
        Self {
            random,
            world,
            journal: Vec::new(),
            supervisor: None,
            callers: Vec::new(),
            clock: Duration::ZERO,
            injects_faults: true,
            counts: HashMap::new(),
        }
    }

    /// Returns true once in `odds` calls on average, and never after the faults have ended.
    fn one_in(&mut self, odds: u32) -> bool {
        self.injects_faults && self.random.u32(..odds) == 0
    }

    fn count(&mut self, case: impl Into<String>) {
        *self.counts.entry(case.into()).or_default() += 1;
    }

    /// The run as a new supervisor would find it.
    fn replay_journal(&self) -> Run {
        let mut run = Run::default();
        for entry in &self.journal {
            run.apply(entry);
        }
        run
    }

    fn tick(&mut self) {
        self.clock += TICK;
        self.world.tick(self.injects_faults);
        if self.one_in(25) {
            self.call_at_random();
        }
        if self.one_in(40) {
            self.steer_at_random();
        }
        if self.one_in(150) {
            self.crash();
        }
        // An operator closes the terminal without waiting for the reply.
        if self.one_in(200) {
            self.callers.pop();
        }
        self.connect_callers();
        self.feed(Event::Tick);
        for _ in 0..self.random.u32(..12) {
            self.work();
        }
    }

    /// Sends the requests of callers that are not connected, first starting a supervisor if there is none.
    fn connect_callers(&mut self) {
        while let Some(caller) = self.callers.iter_mut().find(|caller| !caller.connected) {
            caller.connected = true;
            let request = caller.request.clone();
            if self.supervisor.is_none() {
                let state = State::recover(self.replay_journal());
                self.supervisor = Some(Supervisor { state, started_at: self.clock, ..Supervisor::default() });
            }
            self.feed(Event::Request(Box::new(request)));
            if self.one_in(2) {
                break;
            }
        }
    }

    /// Lets one worker do one thing, or gives the machine one result. The choice is random, so any order can occur.
    fn work(&mut self) {
        let Some(supervisor) = &mut self.supervisor else { return };
        let result = match self.random.u8(..5) {
            0 => perform_next(&mut self.world, &mut supervisor.job_worker),
            4 => perform_next(&mut self.world, &mut supervisor.control_worker),
            1 => supervisor.scan_worker.pop_front().map(|_| Event::Checkpoints(self.world.scan())),
            // Maintenance takes far longer than the rest.
            2 if self.random.u8(..10) == 0 => {
                supervisor.maintenance_worker.pop_front().map(|task| self.world.run_maintenance(task))
            }
            _ => {
                if let Some(event) = supervisor.inbox.pop_front() {
                    self.feed(event);
                }
                return;
            }
        };
        if let Some(event) = result {
            supervisor.inbox.push_back(event);
        }
    }

    fn crash(&mut self) {
        // A shim that was being spawned may still start, at any later time.
        if let Some(mut supervisor) = self.supervisor.take()
            && let Some((attempt, JobOperation::Launch)) = supervisor.job_worker.pop_front()
        {
            self.world.launch_late(&attempt);
        }
        for caller in &mut self.callers {
            caller.connected = false;
        }
    }

    /// Gives the machine one event and carries out its actions, with a chance of a crash before each.
    fn feed(&mut self, event: Event) {
        let Some(supervisor) = &mut self.supervisor else { return };
        // The wall clock jumps about, and nothing may depend on it.
        let wall = Timestamp::from_second(self.random.i64(..1_000_000).rem_euclid(1_000_000)).unwrap();
        let now = Now { wall, uptime: self.clock - supervisor.started_at };
        supervisor.state.observe_mounts(self.world.mount_trouble(), now.uptime);
        for action in step(&mut supervisor.state, now, event) {
            if self.one_in(60) {
                self.count("crash");
                self.crash();
                return;
            }
            self.carry_out(action);
        }
    }

    fn carry_out(&mut self, action: Action) {
        let Some(supervisor) = &mut self.supervisor else { return };
        match action {
            Action::Record(entry) => self.record(*entry),
            Action::OnJob(
                attempt,
                operation @ (JobOperation::Signal { .. } | JobOperation::Steer(_) | JobOperation::Kill { .. }),
            ) => {
                supervisor.control_worker.push_back((attempt, operation));
            }
            Action::OnJob(attempt, operation @ JobOperation::KillDirectly) => {
                if let Some(event) = self.world.perform(&attempt, operation) {
                    supervisor.inbox.push_back(event);
                }
                self.count("killed directly");
            }
            Action::OnJob(attempt, operation) => supervisor.job_worker.push_back((attempt, operation)),
            Action::Scan(_, request) => supervisor.scan_worker.push_back(request),
            Action::Maintain(attempt, MaintenanceRequest { task, .. }) => {
                let is_stopping = attempt.stop.is_some_and(|stop| stop.timed_out.is_empty());
                assert!(task == MaintenanceTask::Prune || !is_stopping, "{task:?} competes with a stop");
                supervisor.maintenance_worker.push_back(task);
                assert!(supervisor.maintenance_worker.len() <= 2, "maintenance tasks pile up");
            }
            Action::PollDevices(_) => {
                let errors = self.world.furthest_step() / 4;
                supervisor.inbox.push_back(Event::Devices(Some(vec![format!("GPU 0 has had {errors} errors")])));
            }
            Action::Alert(incident) => self.count(format!("alert: {}", incident.event)),
            Action::Reply { request, reply } => self.check_reply(&request, &reply),
            Action::Exit => {
                assert!(!self.world.has_a_live_job(), "the supervisor left a job behind");
                self.crash();
            }
        }
    }

    /// Ends the faults, and checks that a graceful stop then brings the run to rest.
    fn stop_for_good(&mut self) {
        self.injects_faults = false;
        let policy = Some(config::StopConfig::default());
        let stop = Command::Stop { kind: StopKind::Graceful, policy, assume_armed: false };
        self.call(stop.clone());
        for _ in 0..5000 {
            self.tick();
            if self.callers.is_empty() && self.supervisor.is_none() {
                assert!(self.replay_journal().open_attempt().is_none() && !self.world.has_a_live_job());
                return;
            }
            // A start that was still on its way has overtaken the stop.
            if self.callers.is_empty() {
                self.call(stop.clone());
            }
        }
        panic!("the run never came to rest");
    }
}

/// Carries out the first operation in a worker's queue, unless it is blocked on the mount.
fn perform_next(world: &mut World, queue: &mut VecDeque<(Box<Attempt>, JobOperation)>) -> Option<Event> {
    let (_, operation) = queue.front()?;
    if !world.can_perform(operation) {
        return None;
    }
    let (attempt, operation) = queue.pop_front()?;
    world.perform(&attempt, operation)
}

/// Prints the end of the journal and the state of the world when an assertion fails.
impl Drop for Simulation {
    #[expect(clippy::print_stderr, reason = "the test runner shows it with the failure")]
    fn drop(&mut self) {
        if std::thread::panicking() {
            for entry in &self.journal[self.journal.len().saturating_sub(25)..] {
                eprintln!("{:.300}", format!("{:?}", entry.record));
            }
            eprintln!("{:?}", self.world);
        }
    }
}

/// Runs one seed, and returns how often each interesting case occurred.
fn simulate(seed: u64) -> HashMap<String, u32> {
    let mut simulation = Simulation::new(seed);
    for _ in 0..TICKS_WITH_FAULTS {
        simulation.tick();
    }
    simulation.stop_for_good();
    simulation.world.check_history(&simulation.replay_journal().steering.applied);
    std::mem::take(&mut simulation.counts)
}

#[test]
fn the_guarantees_hold_through_a_crash_between_any_two_actions() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    let mut totals: HashMap<String, u32> = HashMap::new();
    for seed in 0..seeds {
        let counts = std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("with seed {seed}"));
        for (case, count) in counts {
            *totals.entry(case).or_default() += count;
        }
    }
    // A simulation that never reaches these cases proves nothing about them.
    let cases = [
        "Saved",
        "NothingToSave",
        "StillRunning",
        "Lost",
        "BeforeLoop",
        "AfterCheckpoint",
        "Killed",
        "crash",
        "Hang",
        "alert: restarting",
        "disk full",
        "alert: outage",
        "alert: outage_over",
        "waited out",
        "ending nodes",
        "blamed",
        "save: Saved",
        "save: Lost",
        "save: StillRunning",
        "save for checkpoints.save_every",
        "save for the device watch",
        "change applied",
        "change refused",
        "could not apply its changes",
        "killed directly",
        "timed out, withdrawn: true",
        "timed out, withdrawn: false",
    ];
    for case in cases {
        assert!(totals.get(case) > Some(&10), "{case} hardly happened: {totals:?}");
    }
}
