//! Helpers that take a run through a file system outage, and check its state afterwards.

use std::time::Duration;

use super::*;

/// Collects a run's alerts with a webhook on loopback, which keeps working when a mount fails.
pub struct Alerts(Server);

impl Alerts {
    /// Starts the webhook's server, and adds it to the project's config.
    pub fn of(project: &Project) -> Self {
        let server = Server::start(|_| Server::reply(200, "", b""));
        project.configure(toml! { alert = [{ kind = "webhook", url = (server.address.clone()) }] });
        Self(server)
    }

    fn all(&self) -> Vec<Value> {
        self.0.requests().iter().map(|request| serde_json::from_slice(&request.body).unwrap()).collect()
    }

    /// Returns the event name of each alert so far, in order.
    pub fn events(&self) -> Vec<String> {
        self.all().iter().map(|alert| alert["event"].as_str().unwrap().to_owned()).collect()
    }

    /// Waits until `count` alerts for this event have arrived, and returns the last of those.
    #[track_caller]
    pub fn until(&self, event: &str, count: usize) -> Value {
        let what = format!("alert {count} of the kind {event}");
        eventually(&what, || self.all().into_iter().filter(|alert| alert["event"] == event).nth(count - 1))
    }

    /// Asserts that the mount at `point` had `count` outages, and that each beginning and each end was alerted and
    /// journaled exactly once.
    #[track_caller]
    pub fn assert_outages(&self, project: &Project, point: &Path, count: usize) {
        self.until("outage_over", count);
        let alerts: Vec<Value> =
            self.all().into_iter().filter(|alert| alert["event"].as_str().unwrap().starts_with("outage")).collect();
        let point = point.to_str().unwrap();
        assert!(alerts.iter().all(|alert| alert["text"].as_str().unwrap().contains(point)), "{alerts:?}");
        let events: Vec<&Value> = alerts.iter().map(|alert| &alert["event"]).collect();
        assert_eq!(events, ["outage", "outage_over"].repeat(count));
        project.until_event("outage_ended", count);
        for name in ["outage_began", "outage_ended"] {
            let mounts: Vec<Value> = project.events(name).iter().map(|event| event["mount"].clone()).collect();
            assert_eq!(mounts, [point].repeat(count), "{name}");
        }
    }
}

/// Sleeps, to keep a fault in place for some time. Do not use this to wait for something to happen.
pub fn let_the_fault_last(seconds: u64) {
    std::thread::sleep(Duration::from_secs(seconds));
}

impl Project {
    /// Returns the step from which each launch of the scripted trainer started.
    pub fn launches(&self) -> Vec<u64> {
        self.numbers_in("launches")
    }

    /// Parses a file that has one number on each line.
    pub fn numbers_in(&self, file: &str) -> Vec<u64> {
        self.lines(file).iter().map(|line| line.parse().unwrap()).collect()
    }

    /// Makes the scripted trainer save, waits until trainctl has recorded the checkpoint, and returns its step.
    #[track_caller]
    pub fn save_now(&self) -> u64 {
        let before = self.lines("saved").len();
        self.write("save-once", "");
        let step = eventually("a save", || self.numbers_in("saved").get(before).copied());
        eventually("the save's record", || self.events("checkpoint_saved").pop().filter(|event| event["step"] == step));
        step
    }

    /// Returns the pids of the project's `trainctl supervise` processes.
    pub fn supervisors(&self) -> Vec<u64> {
        self.processes().into_iter().filter(|pid| command_line(*pid).contains("trainctl supervise")).collect()
    }

    /// Waits until `status` reports an outage, asserts that it is of the mount at `point`, and returns the status.
    #[track_caller]
    pub fn until_in_an_outage(&self, point: &Path) -> Value {
        let status = eventually("status to tell of the outage", || {
            Some(self.spawn_outside("status --json").finish().exits(0).json())
                .filter(|status| !status["outage"].is_null())
        });
        let outage = &status["outage"];
        assert!(outage["mount"] == point.to_str().unwrap() && outage["why"].is_string(), "{status}");
        assert!(outage["since"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
        status
    }

    /// Asserts that the first attempt keeps training with the ranks in the status `before`, and that trainctl sees its
    /// progress and reports no outage.
    #[track_caller]
    pub fn assert_the_same_job_trains(&self, before: &Value) {
        let (ranks, step) = (rank_pids(before), self.trained() + 3);
        let status = self.until("more steps, and no outage", |status| {
            assert!(ranks.iter().all(|rank| is_alive(*rank)), "the job has died");
            status["outage"].is_null() && status["state"] == "training" && status["step"].as_u64() >= Some(step)
        });
        assert!(status["attempt"] == 1 && rank_pids(&status) == ranks && status["supervisor_pid"].is_u64(), "{status}");
    }

    /// Stops the run, and returns the saved step. Asserts that no step was lost, that nothing is left running, and that
    /// two jobs never ran at once.
    #[track_caller]
    pub fn stop_with_every_step(&self) -> u64 {
        let step = saved_step(self, &self.ok("graceful-stop --json").json());
        assert_eq!(step, self.trained());
        self.until_at_rest();
        self.assert_nothing_left();
        assert!(!self.exists("two-jobs"));
        step
    }
}
