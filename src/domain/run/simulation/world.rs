//! The simulated job, shim and checkpoint folder. It knows the truth that the machine can only infer.

use std::collections::{BTreeSet, HashMap, HashSet};

use fastrand::Rng;

use super::job::{Habits, SimulatedJob, Stage};
use crate::config::Signal;
use crate::domain::retention::{Forecast, Outlook};
use crate::domain::run::*;

#[derive(Debug)]
pub struct World {
    random: Rng,
    habits: Habits,
    jobs: HashMap<String, SimulatedJob>,
    revoked: HashSet<String>,
    /// A shim whose supervisor died while spawning it.
    late_shim: Option<String>,
    saved: BTreeSet<u64>,
    unreachable: bool,
    nodes: usize,
    mount: Mount,
    /// The last look showed a node as gone that is not.
    has_just_lied: bool,
}

/// What the mount does to reads.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mount {
    Works,
    /// Reads fail, writes hang, and the job stands still or dies.
    Away,
    /// The trackers name the checkpoint before the newest, and a node looks gone for one look.
    Lies {
        ticks_left: u32,
    },
}

impl World {
    pub fn new(mut random: Rng) -> Self {
        let habits = Habits {
            has_handler: random.u8(..3) > 0,
            log_interval: [1, 1, 4, 10][random.usize(..4)],
            save_interval: [6, 10, 20][random.usize(..3)],
            saves_in_background: random.u8(..3) == 0,
            room: random.usize(1..20),
            announces: random.u8(..3) > 0,
        };
        let (jobs, revoked, saved) = Default::default();
        let (nodes, mount) = (random.usize(1..=3), Mount::Works);
        Self {
            random,
            habits,
            jobs,
            revoked,
            late_shim: None,
            saved,
            unreachable: false,
            nodes,
            mount,
            has_just_lied: false,
        }
    }

    pub fn node_names(&self) -> Vec<String> {
        (0..self.nodes).map(|index| format!("node{index}")).collect()
    }

    pub fn node_that_failed(&self, attempt: &str) -> Option<String> {
        self.node_names().into_iter().nth(self.jobs.get(attempt)?.failed_node?)
    }

    pub fn mount_trouble(&self) -> Option<Outage> {
        (self.mount == Mount::Away).then(|| Outage { mount: "/mnt".into(), why: "it fails".into() })
    }

    /// A look fails at once while the mount is away. All else waits for it.
    pub fn can_perform(&self, operation: &JobOperation) -> bool {
        self.mount != Mount::Away || matches!(operation, JobOperation::Observe { .. })
    }

    pub fn has_a_live_job(&self) -> bool {
        self.jobs.values().any(|job| job.exit.is_none())
    }

    pub fn is_live(&self, attempt: &str) -> bool {
        self.jobs.get(attempt).is_some_and(|job| job.exit.is_none())
    }

    /// The last step that this attempt itself trained, or 0.
    pub fn trained(&self, attempt: &str) -> u64 {
        self.jobs.get(attempt).filter(|job| job.step > job.first_step).map_or(0, |job| job.step)
    }

    pub fn has_saved(&self, step: u64) -> bool {
        self.saved.contains(&step)
    }

    pub fn is_out_of_room(&self) -> bool {
        self.saved.len() >= self.habits.room
    }

    pub fn make_a_round(&mut self, task: MaintenanceTask) -> Event {
        let outlook = if self.is_out_of_room() { Outlook::OneSave } else { Outlook::Low };
        let report = MaintenanceReport {
            forecast: Some(Forecast { outlook, ..Forecast::default() }),
            saving: !self.folder().unfinished.is_empty(),
            unhashed: task == MaintenanceTask::Hash && self.random.bool(),
            ..MaintenanceReport::default()
        };
        Event::Round(task, Box::new(report))
    }

    pub fn launch_late(&mut self, attempt: &Attempt) {
        self.late_shim = Some(attempt.id());
    }

    fn start(&mut self, attempt: String) {
        if self.revoked.contains(&attempt) || self.jobs.contains_key(&attempt) {
            return;
        }
        assert!(!self.has_a_live_job(), "two jobs write the same checkpoints");
        let step = self.saved.last().copied().unwrap_or(0);
        self.jobs.insert(attempt, SimulatedJob { step, first_step: step, ..SimulatedJob::default() });
    }

    pub fn tick(&mut self, chaotic: bool) {
        let mut random = self.random.fork();
        let mut one_in = |odds: u32| chaotic && random.u32(..odds) == 0;
        self.unreachable = if self.unreachable { chaotic && !one_in(20) } else { one_in(300) };
        if let Some(attempt) = self.late_shim.take_if(|_| one_in(4)) {
            self.start(attempt);
        }
        self.mount = match self.mount {
            Mount::Works if one_in(400) => Mount::Away,
            Mount::Works if one_in(200) => Mount::Lies { ticks_left: self.random.u32(1..80) },
            Mount::Away if chaotic && !one_in(60) => Mount::Away,
            Mount::Lies { ticks_left } if ticks_left > 0 => Mount::Lies { ticks_left: ticks_left - 1 },
            _ => Mount::Works,
        };
        let Some(job) = self.jobs.values_mut().find(|job| job.exit.is_none()) else { return };
        if self.mount == Mount::Away || job.failed_node.is_some() {
            // It dies of a write that fails, or of a collective that times out.
            if one_in(if self.mount == Mount::Away { 15 } else { 80 }) {
                job.failed_node = job.failed_node.or(Some(0));
                job.exit = Some(Exit { code: Some(1), ..Exit::default() });
            }
            job.has_hung |= job.failed_node.is_some();
            return;
        }
        job.terminated |= one_in(400);
        if self.nodes > 1 && one_in(250) {
            job.failed_node = Some(self.random.usize(..self.nodes));
            return;
        }
        if one_in(250) {
            // A wrapper may hide the failure. With a sparse log that announces nothing, no trace of it would be left.
            let hidden = one_in(3) && (self.habits.announces || self.habits.log_interval == 1);
            job.failed_node = Some(0).filter(|_| !hidden);
            job.exit = Some(Exit { code: Some(i32::from(!hidden)), ..Exit::default() });
            return;
        }
        // With the faults over, whatever held it lets go.
        job.is_hung = chaotic && (job.is_hung || job.stage == Stage::Training && !job.signalled && one_in(25));
        job.has_hung |= job.is_hung;
        if job.is_hung {
            return;
        }
        // The shim's own stop.
        match job.stage {
            Stage::SettingUp if job.terminated => return job.kill(),
            Stage::Training if job.terminated && self.habits.has_handler => job.signalled = true,
            _ => {}
        }
        self.saved.extend(job.advance(&self.habits, &mut self.random));
    }

    pub fn perform(&mut self, attempt: &Attempt, operation: JobOperation) -> Option<Event> {
        let id = attempt.id();
        let live = self.jobs.get_mut(&id).filter(|job| job.exit.is_none() && !self.unreachable);
        match operation {
            JobOperation::Launch if self.unreachable => {
                self.revoked.insert(id);
                return Some(Event::Launched(Err(LaunchError::of_a_runtime(true, "down".into()))));
            }
            JobOperation::Launch => {
                self.start(id);
                return Some(Event::Launched(Ok(ResumePoint { checkpoint: self.folder().good, ..Default::default() })));
            }
            JobOperation::Observe { .. } if self.mount == Mount::Away => {
                return Some(Event::Job(Box::new(JobReport { is_unreadable: true, ..JobReport::default() })));
            }
            JobOperation::Observe { fence } => {
                self.revoked.extend(fence.then(|| id.clone()));
                return Some(Event::Job(Box::new(self.report(&id))));
            }
            JobOperation::CleanUp => {
                assert!(!self.is_live(&id), "cleaned up under a live job");
                return Some(Event::CleanedUp(if self.unreachable { Err("down".into()) } else { Ok(()) }));
            }
            JobOperation::Signal { ranks, .. } => {
                let job = live?;
                assert!(attempt.stop.is_some(), "signalled unasked");
                assert!(self.habits.has_handler && job.stage > Stage::Importing, "the signal killed the job");
                assert_eq!(ranks.iter().map(|rank| rank.rank).collect::<Vec<_>>(), [0]);
                job.signalled = true;
            }
            JobOperation::Examine => {
                return Some(Event::Examined(HangReport { findings: Vec::new(), log_is_writable: true }));
            }
            JobOperation::KillDirectly => {
                assert!(
                    attempt.stop.as_ref().is_some_and(|stop| stop.ending.is_some()),
                    "a kill that is not journaled"
                );
                live.into_iter().for_each(SimulatedJob::kill);
                return Some(Event::KilledDirectly(!self.is_live(&id)));
            }
            JobOperation::Kill { .. } if attempt.ending_nodes => {
                let job = live?;
                assert!(job.failed_node.is_some(), "healthy nodes were killed");
                job.kill();
            }
            JobOperation::Kill { .. } if attempt.kill_decision.is_some() => {
                let job = live?;
                assert!(job.has_hung, "a healthy job was killed");
                job.kill();
            }
            JobOperation::Kill { .. } => {
                let job = live?;
                let stop = attempt.stop.as_ref().expect("a healthy job was killed");
                let ordered = stop.requests.iter().any(|request| request.kind == StopKind::Kill);
                let in_setup = stop.ending == Some(KillReason::BeforeLoop) && job.step <= job.first_step + 10;
                let has_saved = self.saved.last() > Some(&job.first_step);
                assert!(
                    ordered || in_setup || !self.habits.has_handler && has_saved,
                    "a stop killed a job that it could have saved"
                );
                job.kill();
            }
            JobOperation::Vouch => {}
        }
        None
    }

    fn report(&mut self, attempt: &str) -> JobReport {
        let Some(job) = self.jobs.get(attempt) else {
            let never_started = Exit { not_started: Some("cut short".into()), retry: true, ..Exit::default() };
            let presence =
                if self.unreachable { Presence::Unreachable("down".into()) } else { Presence::Exited(never_started) };
            return JobReport { presence, ..JobReport::default() };
        };
        let armed = (self.habits.has_handler && job.stage > Stage::Importing).then_some(Signal::INT);
        let handlers = Handlers { armed: armed.into_iter().collect(), ..Handlers::default() };
        let names = self.node_names().into_iter().enumerate();
        let mut nodes: Vec<NodeReport> = names.map(|(index, name)| job.node(index, name)).collect();
        let may_lie = matches!(self.mount, Mount::Lies { .. }) && self.nodes > 1 && !self.has_just_lied;
        self.has_just_lied = may_lie && job.exit.is_none() && job.failed_node.is_none();
        if self.has_just_lied {
            nodes[1].presence = Presence::Exited(Exit::default());
        }
        if self.unreachable {
            nodes.iter_mut().for_each(|node| node.presence = Presence::Unreachable("down".into()));
        }
        JobReport {
            presence: presence_of(&nodes),
            nodes,
            progress: job.log.clone(),
            ranks: (0..2).map(|rank| Rank { rank, handlers: Some(handlers.clone()), ..Rank::default() }).collect(),
            setup: match job.stage {
                Stage::Importing => SetupState::Unknown,
                Stage::SettingUp => SetupState::UnderWay,
                Stage::Training | Stage::Leaving => SetupState::Over,
            },
            terminated: job.terminated,
            signalled: job.signalled,
            ..JobReport::default()
        }
    }

    pub fn scan(&self) -> CheckpointReport {
        let report = self.folder();
        match self.mount {
            Mount::Works => report,
            Mount::Away => {
                let unreadable = Some(Unreadable { path: "/mnt".into(), why: "it fails".into() });
                CheckpointReport { unreadable, ..CheckpointReport::default() }
            }
            Mount::Lies { .. } => {
                let older = self.saved.iter().rev().nth(1);
                let good = older.map(|step| Checkpoint { step: *step, path: step.to_string().into() });
                let unfinished = self.saved.last().into_iter().chain(&report.unfinished).copied().collect();
                CheckpointReport { good, unfinished, ..report }
            }
        }
    }

    /// As it really is.
    fn folder(&self) -> CheckpointReport {
        let writing = self.jobs.values().filter(|job| job.exit.is_none()).find_map(|job| job.writing);
        CheckpointReport {
            good: self.saved.last().map(|step| Checkpoint { step: *step, path: step.to_string().into() }),
            unfinished: writing.iter().map(|(step, _)| *step).collect(),
            is_on_a_network: true,
            bytes: writing.map_or(0, |(_, left)| u64::from(100 - left)),
            ..CheckpointReport::default()
        }
    }
}
