//! Runs one case of the sweep: brings a run to a phase, injects the fault, and checks that the run recovers.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use toml::toml;

use super::cases::{self, Case, Phase};
use super::invariants::Invariants;
use crate::harness::*;

/// Every case begins with the checkpoints of steps 2, 4 and 6.
pub const PINNED: u64 = 2;
pub const NEWEST: u64 = 6;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Longer than trainctl takes to re-check a checkpoint and back off, even on a busy machine.
const RECOVERS_WITHIN: Duration = Duration::from_secs(120);

/// A finished run whose checkpoints, checksums and pin are copied to each case.
pub fn template() -> Project {
    let project = Project::scripted(Runtime::Process, &["--steps=6", "--save-interval=2"]);
    project.ok("start --foreground");
    project.until_at_rest();
    project.ok("checkpoints verify --deep");
    project.ok(&format!("checkpoints pin {PINNED}"));
    project
}

pub struct Trial {
    project: Project,
    invariants: Invariants,
    name: String,
}

impl Trial {
    /// Sets up the lightest possible job. Its code is not on the mount, since no supervisor can protect a job whose own
    /// program is corrupted.
    fn new(template: &Path, part: OnMount, name: String) -> Self {
        let project = Project::empty_on(Runtime::Process, part, Habits::CachesFolders);
        let code = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripted");
        let notes = project.on_disk("").display().to_string();
        project.configure(toml! {
            name = "swept"
            restart = { max_without_progress = 3, backoff = "1s" }
            checkpoints = { dir = (project.path("ckpt").display().to_string()), keep_last = 2 }
            [job]
            script = (format!("{code}/trainer.py"))
            python = PLAIN_PYTHON
            args = ["{{checkpoints.dir}}", "--step-time=0.5", "--no-worker"]
            env = { PYTHONPATH = code, WITNESS_FOLDER = notes, LAUNCHER_PAUSE = "0.2" }
        });
        let mut copy = Command::new("cp");
        copy.arg("-a").args(["ckpt", "ckpt.trainctl"].map(|folder| template.join(folder)));
        assert!(copy.arg(project.on_disk("ckpt").parent().unwrap()).status().unwrap().success());
        Self { project, invariants: Invariants::default(), name }
    }

    /// Runs a case, and returns how many faults were injected.
    pub fn run(template: &Path, case: &Case) -> u64 {
        let mut trial = Self::new(template, case.part, case.to_string());
        let (command, trained) = trial.enter(case.phase, &[&case.rule()]);
        let began = Instant::now();
        trial.until("the fault's end", |_| began.elapsed().as_secs() >= case.seconds);
        trial.project.mount().heal();
        trial.recover(case.phase, command, trained);
        trial.project.mount().fired()
    }

    /// Runs a phase with no fault, and returns how many calls each of the `counting_rules` matched.
    pub fn census(template: &Path, phase: Phase) -> Vec<u64> {
        let mut trial = Self::new(template, OnMount::Everything, format!("{phase:?} with no fault"));
        let rules = cases::counting_rules();
        let (command, trained) = trial.enter(phase, &rules.iter().map(String::as_str).collect::<Vec<_>>());
        let began = Instant::now();
        trial.until("the count's end", |_| began.elapsed().as_secs() >= 4);
        let counts = trial.project.mount().matched();
        trial.recover(phase, command, trained);
        counts
    }

    /// Begins the phase with these rules in place. Returns the phase's command, if any, and the last step trained
    /// before it.
    fn enter(&mut self, phase: Phase, rules: &[&str]) -> (Option<Running>, u64) {
        if phase != Phase::Launch {
            self.command("start").exits(0);
            self.until("training", |trial| {
                trial.invariants.of_kind("training_began").count() > 0 && trial.project.trained() > 0
            });
        }
        if phase == Phase::Adoption {
            let supervisor =
                self.invariants.of_kind("supervisor_started").next_back().unwrap()["pid"].as_u64().unwrap();
            send(supervisor, nix::sys::signal::Signal::SIGKILL);
            self.until("the supervisor's death", |_| !is_alive(supervisor));
        }
        let trained = self.project.trained();
        self.project.mount().set(rules);
        match phase {
            Phase::Save => self.project.write("save-once", ""),
            Phase::Restart => self.project.write("crash-once", ""),
            _ => {}
        }
        (command_of(phase).map(|line| self.project.spawn_outside(line)), trained)
    }

    fn recover(&mut self, phase: Phase, command: Option<Running>, trained: u64) {
        let outcome = command.map(|command| self.finish(command));
        let has_failed = outcome.as_ref().is_some_and(|outcome| outcome.code != Some(0));
        if let Some(failure) = &outcome
            && has_failed
        {
            let has_a_reason = !(failure.stderr.is_empty() && failure.stdout.is_empty());
            assert!(matches!(failure.code, Some(1..=4)) && has_a_reason, "it did not fail cleanly: {failure:?}");
        }
        match phase {
            Phase::Stop if has_failed => return self.stop_again(trained),
            Phase::Stop => return self.check_the_stop(&outcome.unwrap(), trained),
            Phase::Launch | Phase::Adoption if has_failed => self.start_again(),
            Phase::Training | Phase::Prune if has_failed => drop(self.command(command_of(phase).unwrap()).exits(0)),
            _ => {}
        }
        self.go_on_and_stop();
    }

    /// Repeats a failed `start`. The first one may have launched the job despite reporting an error.
    fn start_again(&mut self) {
        let start = self.command("start");
        assert!(matches!(start.code, Some(0 | 3)), "`start` still fails: {start:?}");
    }

    /// Repeats a failed stop. The job may still be running, may have died while saving, or may have stopped after all.
    fn stop_again(&mut self, trained: u64) {
        let stop = self.command("graceful-stop --json");
        if stop.code == Some(0) && stop.json()["outcome"] == "saved" {
            return self.check_the_stop(&stop, trained);
        }
        let has_ended_by_itself = self.project.lines("exits").len() >= self.project.launches().len();
        assert!(has_ended_by_itself, "the job was killed, or cannot be stopped: {stop:?}");
        self.start_again();
        self.go_on_and_stop();
    }

    fn go_on_and_stop(&mut self) {
        let (steps, mut asked) = (self.project.lines("trained").len(), None::<Instant>);
        self.until("the run to go on", |trial| {
            let is_pending = trial.project.exists("save-once") || trial.project.exists("crash-once");
            let trains = trial.project.lines("trained").len() > steps + 1 && trial.project.launches().pop() > Some(0);
            let end = trial
                .invariants
                .records
                .iter()
                .rfind(|record| record["event"] == "ended" || record["event"] == "launching");
            let has_halted = end.is_some_and(|record| !record["end"]["halted"].is_null());
            if !(trains && !is_pending || has_halted) || asked.is_some_and(|asked| asked.elapsed().as_secs() < 2) {
                return false;
            }
            asked = Some(Instant::now());
            let status = trial.project.spawn_outside("status --json").finish().exits(0).json();
            assert!(status["state"] != "failed", "the run halted: {} {}", status["halted"], status["failure"]);
            status["state"] == "training" && status["outage"].is_null() && status["supervisor_pid"].is_u64()
        });
        Invariants::check_that_none_was_killed(&self.project);
        let trained = self.project.trained();
        let stop = self.command("graceful-stop --json").exits(0);
        self.check_the_stop(&stop, trained);
    }

    fn check_the_stop(&mut self, stop: &Outcome, trained: u64) {
        Invariants::check_the_receipt(&self.project, &stop.json(), trained);
        self.until("every process to end", |trial| {
            let supervisors =
                trial.invariants.of_kind("supervisor_started").filter_map(|record| record["pid"].as_u64());
            let root = trial.project.root();
            let is_left = |pid| command_line(pid).contains(root.to_str().unwrap());
            !supervisors.into_iter().any(is_left) && trial.project.processes().is_empty()
        });
        self.invariants.check(&self.project);
        Invariants::check_the_receipt(&self.project, &stop.json(), trained);
    }

    fn command(&mut self, line: &str) -> Outcome {
        let command = self.project.spawn_outside(line);
        self.finish(command)
    }

    /// Waits for a command. If trainctl never saw the job's signal handler, a stop waits for the next save, so this
    /// triggers one.
    fn finish(&mut self, mut command: Running) -> Outcome {
        let mut has_asked = false;
        self.until("a command's exit", |trial| {
            let count = |event| trial.invariants.of_kind(event).count();
            if !has_asked && count("stop_requested") > 0 && count("no_handler") > 0 {
                trial.project.write("save-once", "");
                has_asked = true;
            }
            !command.is_running()
        });
        command.finish()
    }

    /// Waits until `is_reached` is true, and checks the invariants at every poll.
    #[track_caller]
    fn until(&mut self, what: &str, mut is_reached: impl FnMut(&Self) -> bool) {
        let began = Instant::now();
        loop {
            self.invariants.check(&self.project);
            if is_reached(self) {
                return;
            }
            assert!(began.elapsed() < RECOVERS_WITHIN, "gave up waiting for {what}");
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

fn command_of(phase: Phase) -> Option<&'static str> {
    match phase {
        Phase::Launch | Phase::Adoption => Some("start"),
        Phase::Training => Some("status"),
        Phase::Stop => Some("graceful-stop --json"),
        Phase::Prune => Some("prune --set checkpoints.keep_last=1"),
        Phase::Save | Phase::Restart => None,
    }
}

impl Drop for Trial {
    /// `SWEEP_KEEP` names a folder for a copy of a failed case's files.
    fn drop(&mut self) {
        if let Some(folder) = std::env::var_os("SWEEP_KEEP")
            && std::thread::panicking()
        {
            let copy = Path::new(&folder).join(self.name.replace('/', "-"));
            let _ = std::fs::create_dir_all(&copy);
            let parts = [self.project.on_disk(""), self.project.mount().disk.join("run")];
            for part in parts {
                let _ = Command::new("cp").arg("-a").arg(part.join(".")).arg(&copy).status();
            }
        }
    }
}
