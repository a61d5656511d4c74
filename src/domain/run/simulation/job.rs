//! The simulated trainer: how it steps, logs, saves and leaves.

use fastrand::Rng;

use crate::domain::framework::Progress;
use crate::domain::run::{Exit, NodeReport, Presence};

#[derive(Debug)]
pub struct Habits {
    pub has_handler: bool,
    pub log_interval: u64,
    pub save_interval: u64,
    pub saves_in_background: bool,
    /// After this many saves, one more fits.
    pub room: usize,
    /// Its log announces the loop, saves and the exit, as Megatron's does.
    pub announces: bool,
}

#[derive(Debug, Default)]
pub struct SimulatedJob {
    pub stage: Stage,
    pub step: u64,
    pub first_step: u64,
    /// The step being written, and the ticks that it still takes.
    pub writing: Option<(u64, u32)>,
    pub log: Progress,
    pub terminated: bool,
    pub signalled: bool,
    pub is_hung: bool,
    pub has_hung: bool,
    pub exit: Option<Exit>,
    /// The node that has died while the others wait for it.
    pub failed_node: Option<usize>,
    pub was_killed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Importing,
    SettingUp,
    Training,
    Leaving,
}

impl SimulatedJob {
    pub fn kill(&mut self) {
        (self.exit, self.was_killed) = (Some(Exit { signal: Some(9), ..Exit::default() }), true);
    }

    /// As a look at one of its nodes shows it.
    pub fn node(&self, index: usize, name: String) -> NodeReport {
        let has_failed = self.failed_node == Some(index);
        let exit = if has_failed { Some(Exit { code: Some(1), ..Exit::default() }) } else { self.exit.clone() };
        NodeReport {
            name,
            has_started: true,
            has_an_exit_record: exit.is_some(),
            was_told_to_die: self.was_killed && !has_failed,
            // The hosts' clocks differ, so the one at fault need not be the first.
            ended_at: jiff::Timestamp::from_second(i64::try_from(index).unwrap()).ok(),
            is_a_victim: self.failed_node.is_some() && !has_failed,
            presence: exit.map_or(Presence::Running, Presence::Exited),
        }
    }

    /// Returns the step of a checkpoint that has just been completed.
    pub fn advance(&mut self, habits: &Habits, random: &mut Rng) -> Option<u64> {
        if let Some((step, left)) = &mut self.writing {
            *left -= 1;
            if *left == 0 {
                let step = *step;
                (self.writing, self.log.saving) = (None, None);
                return Some(step);
            }
            if !habits.saves_in_background || self.stage == Stage::Leaving {
                return None;
            }
        }
        match self.stage {
            Stage::Importing if random.u8(..8) == 0 => self.stage = Stage::SettingUp,
            Stage::SettingUp if random.u8(..8) == 0 => {
                (self.stage, self.log.loop_began) = (Stage::Training, habits.announces)
            }
            Stage::Training if random.bool() => self.train(habits, random),
            Stage::Leaving if habits.announces && !self.log.exit_announced => self.log.exit_announced = true,
            Stage::Leaving if random.u8(..3) == 0 => self.exit = Some(Exit { code: Some(0), ..Exit::default() }),
            _ => {}
        }
        None
    }

    fn train(&mut self, habits: &Habits, random: &mut Rng) {
        // A new save waits for the one in the background.
        if self.writing.is_some() && (self.signalled || (self.step + 1).is_multiple_of(habits.save_interval)) {
            return;
        }
        self.step += 1;
        // Megatron-LM logs its first step, whatever the interval.
        if self.step.is_multiple_of(habits.log_interval) || self.step == self.first_step + 1 {
            self.log.step_line(self.step);
        }
        if self.signalled || self.step.is_multiple_of(habits.save_interval) {
            self.writing = Some((self.step, random.u32(1..25)));
            self.stage = if self.signalled { Stage::Leaving } else { Stage::Training };
            if habits.announces {
                (self.log.saving, self.log.last_save, self.log.step) =
                    (Some(self.step), Some(self.step), Some(self.step));
                self.log.saves_in_background = habits.saves_in_background;
            }
        }
    }
}
