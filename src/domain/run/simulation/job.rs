//! The simulated trainer: how it steps, logs, saves and exits.

use fastrand::Rng;

use super::probe::{SimulatedProbe, StepTreatment};
use crate::domain::framework::Progress;
use crate::domain::run::{Exit, NodeReport, Presence};

/// How every job of one simulation behaves.
#[derive(Debug)]
pub struct JobBehaviour {
    /// The job saves and exits on the stop signal.
    pub has_handler: bool,
    pub log_interval: u64,
    pub save_interval: u64,
    pub saves_in_background: bool,
    /// After this many saves, the disk has room for just one more.
    pub saves_that_fit: usize,
    /// The job logs the start of its loop, its saves and its exit, as Megatron does.
    pub logs_milestones: bool,
    /// Every rank has the steering hook.
    pub has_the_hook: bool,
}

/// The true state of one attempt's job.
#[derive(Debug, Default)]
pub struct SimulatedJob {
    pub stage: Stage,
    /// The last step that was really trained. The log may be behind.
    pub step: u64,
    /// The step that the job resumed from.
    pub first_step: u64,
    /// The step of the checkpoint that is being written, and how many more ticks that takes.
    pub writing: Option<(u64, u32)>,
    /// What the job's log shows.
    pub log: Progress,
    /// The shim has got SIGTERM.
    pub terminated: bool,
    /// The job has got the stop signal.
    pub signalled: bool,
    pub is_hung: bool,
    /// The job has hung at some time, so the watchdog has a right to kill it.
    pub has_hung: bool,
    pub exit: Option<Exit>,
    /// The node that has died while the others wait for it.
    pub failed_node: Option<usize>,
    pub was_killed: bool,
    pub probe: SimulatedProbe,
    /// How each step up to `step` was trained, including those of earlier attempts.
    pub history: Vec<StepTreatment>,
}

/// The stages that a job goes through, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Stage {
    /// Python is still importing modules, so no signal handler is installed.
    #[default]
    Importing,
    SettingUp,
    Training,
    /// The job is writing the stop's checkpoint, and then exits.
    Leaving,
}

impl SimulatedJob {
    pub fn kill(&mut self) {
        self.exit = Some(Exit { signal: Some(9), ..Exit::default() });
        self.was_killed = true;
    }

    /// What a poll of one of the job's nodes shows.
    pub fn node(&self, index: usize, name: String) -> NodeReport {
        let has_failed = self.failed_node == Some(index);
        let exit = if has_failed { Some(Exit { code: Some(1), ..Exit::default() }) } else { self.exit.clone() };
        NodeReport {
            name,
            has_started: true,
            has_an_exit_record: exit.is_some(),
            kill_requested: self.was_killed && !has_failed,
            // The hosts' clocks differ, so the one at fault need not be the first.
            ended_at: jiff::Timestamp::from_second(i64::try_from(index).unwrap()).ok(),
            only_lost_a_peer: self.failed_node.is_some() && !has_failed,
            presence: exit.map_or(Presence::Running, Presence::Exited),
        }
    }

    /// Runs the job for one tick. If that completes a checkpoint, returns its step.
    pub fn advance(&mut self, behaviour: &JobBehaviour, random: &mut Rng) -> Option<u64> {
        if let Some((step, left)) = &mut self.writing {
            *left -= 1;
            if *left == 0 {
                let step = *step;
                self.writing = None;
                self.log.saving = None;
                return Some(step);
            }
            if !behaviour.saves_in_background || self.stage == Stage::Leaving {
                return None;
            }
        }
        match self.stage {
            Stage::Importing if random.u8(..8) == 0 => self.stage = Stage::SettingUp,
            Stage::SettingUp if random.u8(..8) == 0 => {
                self.stage = Stage::Training;
                self.log.loop_began = behaviour.logs_milestones;
            }
            Stage::Training if random.bool() => self.train(behaviour, random),
            Stage::Leaving if behaviour.logs_milestones && !self.log.exit_announced => self.log.exit_announced = true,
            Stage::Leaving if random.u8(..3) == 0 => self.exit = Some(Exit { code: Some(0), ..Exit::default() }),
            _ => {}
        }
        None
    }

    fn train(&mut self, behaviour: &JobBehaviour, random: &mut Rng) {
        // A new save waits for the one in the background.
        let may_save = self.signalled || !self.probe.file.saves.is_empty();
        if self.writing.is_some() && (may_save || (self.step + 1).is_multiple_of(behaviour.save_interval)) {
            return;
        }
        let Some(treatment) = self.probe.before_step(self.step + 1, behaviour.has_the_hook) else {
            self.failed_node = Some(0);
            self.exit = Some(Exit { code: Some(1), ..Exit::default() });
            return;
        };
        self.history.push(treatment);
        self.step += 1;
        // Megatron-LM logs its first step, whatever the interval.
        if self.step.is_multiple_of(behaviour.log_interval) || self.step == self.first_step + 1 {
            self.log.record_logged_step(self.step);
        }
        if self.signalled || self.probe.after_step(self.step) || self.step.is_multiple_of(behaviour.save_interval) {
            self.writing = Some((self.step, random.u32(1..25)));
            self.stage = if self.signalled { Stage::Leaving } else { Stage::Training };
            if behaviour.logs_milestones {
                self.log.saving = Some(self.step);
                self.log.last_save = Some(self.step);
                self.log.step = Some(self.step);
                self.log.saves_in_background = behaviour.saves_in_background;
            }
        }
    }
}
