//! Reading a run's status and events, waiting for them to change, and interrupting the run.

use super::*;

impl Project {
    /// Returns the output of `trainctl status --json`.
    pub fn status(&self) -> Value {
        self.ok("status --json").json()
    }

    /// Polls the status until `reached` is true of it, and returns that status. Panics if the run fails first. `what`
    /// names the condition in the panic message.
    #[track_caller]
    pub fn until(&self, what: &str, reached: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            let status = self.status();
            let holds = reached(&status);
            assert!(holds || status["state"] != "failed", "the run failed before {what}");
            holds.then_some(status)
        })
    }

    /// Waits until the run is in this state, and returns the status.
    #[track_caller]
    pub fn until_state(&self, state: &str) -> Value {
        self.until(state, |status| status["state"] == state)
    }

    /// Waits until the run is training at `step` or later and both ranks are known, and returns the status.
    #[track_caller]
    pub fn until_step(&self, step: u64) -> Value {
        self.until(&format!("step {step}"), |status| {
            status["state"] == "training" && status["step"].as_u64() >= Some(step) && rank_pids(status).len() == 2
        })
    }

    /// Waits until this attempt is training and both ranks are known, and returns the status.
    #[track_caller]
    pub fn until_attempt(&self, attempt: u64) -> Value {
        self.until(&format!("attempt {attempt}"), |status| {
            status["attempt"] == attempt && status["state"] == "training" && rank_pids(status).len() == 2
        })
    }

    /// Starts the run, waits for step 3, and returns the status.
    #[track_caller]
    pub fn start_training(&self) -> Value {
        self.ok("start");
        self.until_step(3)
    }

    /// Returns the run's events with this name, oldest first.
    pub fn events(&self, name: &str) -> Vec<Value> {
        self.ok("events --json")
            .json()
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["event"] == name)
            .cloned()
            .collect()
    }

    /// Waits until there are `count` events with this name, and returns the last of those.
    #[track_caller]
    pub fn until_event(&self, name: &str, count: usize) -> Value {
        eventually(name, || self.events(name).get(count - 1).cloned())
    }

    /// Kills the supervisor with SIGKILL, and waits until it has died. The job keeps running.
    pub fn kill_supervisor(&self) {
        let pid =
            self.until("a supervisor", |status| status["supervisor_pid"].is_u64())["supervisor_pid"].as_u64().unwrap();
        send(pid, Signal::SIGKILL);
        eventually("the supervisor's death", || (!is_alive(pid)).then_some(()));
    }

    /// Kills the supervisor, and asserts that `start` adopts the first attempt in the same state and with the same
    /// ranks.
    #[track_caller]
    pub fn kill_supervisor_and_adopt(&self, state: &str, ranks: &[u64]) {
        self.kill_supervisor();
        let orphaned = self.status();
        assert!(orphaned["state"] == state && orphaned["supervisor_pid"].is_null(), "{orphaned}");
        self.ok("start").says("Adopted");
        let status = self.status();
        assert!(rank_pids(&status) == ranks && status["state"] == state && status["attempt"] == 1, "{status}");
    }

    /// Starts `graceful-stop`, and kills it with SIGHUP once the job has been signalled, as a closed terminal would.
    pub fn abandon_a_stop(&self) {
        let signals = self.events("signalled").len();
        let stop = self.spawn("graceful-stop");
        self.until_event("signalled", signals + 1);
        send(stop.pid(), Signal::SIGHUP);
        assert_eq!(stop.finish().code, None);
    }
}

/// Asserts that a receipt says `saved` and agrees with the tracker file on disk, and returns its step.
#[track_caller]
pub fn saved_step(project: &Project, receipt: &Value) -> u64 {
    assert_eq!(receipt["outcome"], "saved", "{receipt}");
    let step = receipt["step"].as_u64().unwrap();
    assert_eq!(
        receipt["checkpoint"],
        project.path("ckpt").canonicalize().unwrap().join(format!("iter_{step:07}")).to_str().unwrap()
    );
    assert_eq!(project.read("ckpt/latest_checkpointed_iteration.txt"), step.to_string());
    step
}

impl Project {
    /// Asserts that each step was last trained with the rate and the skips that `status` reports, and returns how.
    ///
    /// The job must have been run with `--steerable`, and must be at rest.
    #[track_caller]
    pub fn assert_trained_as_reported(&self) -> Vec<String> {
        let status = self.status();
        let mut treated = std::collections::BTreeMap::new();
        for line in self.lines("treated") {
            let (step, how) = line.split_once(' ').unwrap();
            treated.insert(step.parse::<u64>().unwrap(), how.to_owned());
        }
        let list = |field: &str| status[field].as_array().unwrap().iter();
        let steps = 1..=status["checkpoint_step"].as_u64().unwrap();
        for step in steps.clone() {
            let is_skipped =
                list("skips").any(|s| s["first"].as_u64() <= Some(step) && Some(step) <= s["last"].as_u64());
            let rate = list("lr_changes").rfind(|rate| rate["step"].as_u64() <= Some(step));
            let scale = rate.map_or(1.0, |rate| rate["scale"].as_f64().unwrap());
            let expected = if is_skipped { "skipped".to_owned() } else { format!("{scale:?}") };
            assert_eq!(treated[&step], expected, "step {step}: {status}");
        }
        steps.map(|step| treated[&step].clone()).collect()
    }
}
