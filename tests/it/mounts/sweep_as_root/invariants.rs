//! The invariants that must hold throughout a case. They are checked against the disk and the job's own records,
//! without asking trainctl.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::trial::{NEWEST, PINNED};
use crate::harness::*;

/// How long two supervisors may overlap, since one can still be exiting when the next starts.
const HANDOVER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Invariants {
    /// The journal's complete lines at the last check.
    journal: String,
    pub records: Vec<Value>,
    two_supervisors_since: Option<Instant>,
}

fn is_whole(project: &Project, step: u64) -> bool {
    let size =
        |file| project.on_disk(&format!("ckpt/iter_{step:07}/{file}")).metadata().map_or(0, |metadata| metadata.len());
    size("__0_0.distcp") == 1000 && [".metadata", "train_state.pt", "run_config.yaml"].iter().all(|file| size(file) > 0)
}

impl Invariants {
    pub fn of_kind(&self, event: &str) -> impl DoubleEndedIterator<Item = &Value> {
        self.records.iter().filter(move |record| record["event"] == event)
    }

    pub fn check(&mut self, project: &Project) {
        self.follow_the_journal(project);
        assert!(!project.exists("two-jobs"), "two jobs ran at once");
        for launch in self.of_kind("launched") {
            assert!(launch["resumes_from"]["step"].as_u64() >= Some(NEWEST), "launched from too far back: {launch}");
        }
        let saved = project.numbers_in("saved");
        assert!(saved.iter().all(|step| *step > NEWEST), "a job that began at step 0 was left to save: {saved:?}");
        let newest = saved.into_iter().max().unwrap_or(NEWEST);
        let has_a_newer = || project.steps_on_disk().into_iter().any(|step| step > newest && is_whole(project, step));
        assert!(is_whole(project, newest) || has_a_newer(), "the newest good checkpoint, of step {newest}, is gone");
        assert!(is_whole(project, PINNED), "the pinned checkpoint is gone");
        self.check_the_supervisors(project);
    }

    fn follow_the_journal(&mut self, project: &Project) {
        let mut journal = project.read(".runtime/trainctl/journal.jsonl");
        journal.truncate(journal.rfind('\n').map_or(0, |end| end + 1));
        let Some(new) = journal.strip_prefix(&self.journal) else { panic!("the journal has lost or changed lines") };
        self.records.extend(new.lines().filter_map(|line| serde_json::from_str(line).ok()));
        self.journal = journal;
    }

    fn check_the_supervisors(&mut self, project: &Project) {
        let mut pids: Vec<u64> =
            self.of_kind("supervisor_started").filter_map(|record| record["pid"].as_u64()).collect();
        pids.dedup();
        if pids.len() > 1 {
            pids.retain(|pid| command_line(*pid).contains(project.root().to_str().unwrap()));
        }
        self.two_supervisors_since = (pids.len() > 1).then(|| self.two_supervisors_since.unwrap_or_else(Instant::now));
        assert!(self.two_supervisors_since.is_none_or(|since| since.elapsed() < HANDOVER), "two supervisors: {pids:?}");
    }

    /// Asserts that every launch but the last exited by itself. Launches from step 0 are exempt, since trainctl must
    /// kill those.
    pub fn check_that_none_was_killed(project: &Project) {
        let resumed = |file| project.numbers_in(file).into_iter().filter(|step| *step > 0).count();
        assert!(resumed("launches") <= resumed("exits") + 1, "a job was killed unasked");
    }

    /// Asserts that the receipt's checkpoint is complete and covers `trained`, the last step before the stop was
    /// requested.
    pub fn check_the_receipt(project: &Project, receipt: &Value, trained: u64) {
        let step = saved_step(project, receipt);
        assert!(step >= trained && is_whole(project, step), "step {trained} is not in the checkpoint of {receipt}");
        assert_eq!(project.read("ckpt/latest_train_state.pt"), format!("step {step}"));
    }
}
