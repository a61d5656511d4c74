//! Plays the operators, who send random commands.

use std::time::Duration;

use super::{Simulation, TICK};
use crate::config::{self, HumanDuration};
use crate::domain::run::{Command, Request, RunSpec, StopKind};
use crate::domain::steering::{Change, StepRange};

/// The simulated wall clock jumps about over a million seconds, and exceeds this interval now and then.
const SAVE_EVERY: Duration = Duration::from_secs(900_000);

/// A command that is waiting for its reply, and asks again when the supervisor dies.
pub struct Caller {
    pub request: Request,
    pub connected: bool,
    /// The attempt that was open when the request was first recorded, and the step that it had really reached.
    pub trained_before_request: Option<(String, u64)>,
}

impl Simulation {
    fn random_spec(&mut self) -> RunSpec {
        let timeout = self.random.bool().then(|| HumanDuration(TICK * self.random.u32(5..60)));
        let stop = config::StopConfig { timeout, ..config::StopConfig::default() };
        RunSpec {
            prepared_since: None,
            inherited: None,
            name: "run".into(),
            snapshot: format!("{:x}", self.random.u64(..)),
            command_id: "line".into(),
            nodes: self.world.node_names(),
            stop,
            stop_when_full: true,
            save_every: (self.random.u8(..4) == 0).then_some(config::SaveEvery::Every(HumanDuration(SAVE_EVERY))),
            is_megatron: true,
            fresh: false,
            protected: None,
            restart: config::RestartConfig { backoff: HumanDuration(TICK * 5), ..config::RestartConfig::default() },
            // These limits are longer than any pause of a healthy simulated job.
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

    /// Starts a command, which connects at the next opportunity.
    pub(super) fn call(&mut self, command: Command) {
        let request = Request {
            id: format!("{:x}", self.random.u64(..)),
            by: "operator".into(),
            command,
            variables: Default::default(),
        };
        self.callers.push(Caller { request, connected: false, trained_before_request: None });
    }

    pub(super) fn call_at_random(&mut self) {
        let spec = self.random_spec();
        let config = serde_json::Value::Null;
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

    pub(super) fn steer_at_random(&mut self) {
        let first = self.world.furthest_step() + self.random.u64(1..10);
        let change = match self.random.u8(..8) {
            0..3 => return self.call(Command::Save { timeout: Some(HumanDuration(TICK * 40)) }),
            3..5 => Change::Lr { scale: self.random.choice([0.25, 0.5, 1.0]).unwrap() },
            5..7 => Change::Skip(StepRange { first, last: first + self.random.u64(..6) }),
            _ => Change::ClearSkips,
        };
        // The command refuses a change for a job whose config rules steering out.
        if self.world.has_the_hook() || self.random.u8(..5) == 0 {
            self.call(Command::Change { change });
        }
    }
}
