//! A run's checkpoints with all that is known around them: its policy, its job and its log. The commands and the
//! supervisor both work through this, so they cannot disagree.

mod free_space;
mod hashing;
mod launch;
mod maintenance;
mod warnings;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

pub use hashing::Hashing;
pub use maintenance::{Pruner, record_of};

use crate::checkpoint::prune::{self, Pruned};
use crate::checkpoint::{Catalog, CheckpointFolder, HashOptions, JobActivity};
use crate::config::{CommandLine, Config};
use crate::domain::framework;
use crate::domain::health::{CheckpointFacts, Health};
use crate::domain::retention::{self, Forecast, SaveRate};
use crate::domain::run::{Run, StopOutcome};
use crate::domain::space::Space;
use crate::error::Refusal;
use crate::runtime::{attached, docker};
use crate::store::{Snapshot, Store, owner};
use crate::sys::mounts;
use crate::sys::reading::{self, Unknown};

pub struct CheckpointManager {
    pub folder: CheckpointFolder,
    pub config: Config,
    pub activity: JobActivity,
}

impl CheckpointManager {
    /// Knows nothing of any job.
    pub fn new(snapshot: &Snapshot) -> Result<Self> {
        let config = snapshot.config.clone();
        let missing =
            || Refusal::Usage("the config names no checkpoint folder; set `dir` under [checkpoints]".to_owned());
        let (dir, state_dir) =
            config.checkpoints.dir.clone().zip(config.checkpoints.state_dir()).ok_or_else(missing)?;
        let activity = JobActivity { named: named_in(&config, &dir), ..JobActivity::default() };
        let mut folder = CheckpointFolder::new(framework::of(&config.job)?, dir, state_dir);
        if config.docker.is_some() {
            let snapshot = snapshot.clone();
            folder.take_over = Some(Arc::new(move |path, reach| docker::take_over(&snapshot, path, reach)));
        }
        Ok(Self { folder, config, activity })
    }

    /// Takes in the run's latest attempt, if `launched_as` shows that it saved here, and any job of somebody else's.
    pub fn knowing(mut self, store: &Store, run: &Run, launched_as: Option<&Snapshot>) -> Self {
        let launched_as = launched_as.filter(|snapshot| snapshot.config.checkpoints.dir == self.config.checkpoints.dir);
        if let Some((attempt, snapshot)) = run.attempt.as_ref().zip(launched_as) {
            let receipt = run.last_stop.as_ref().map(|(_, receipt)| receipt);
            let activity = &mut self.activity;
            activity.live = attempt.is_live();
            activity.logs = if attempt.was_launched() { store.log_paths(snapshot, attempt) } else { Vec::new() };
            activity.loading = attempt.resumes_from.filter(|_| activity.live && !attempt.has_trained());
            activity.stopped_at =
                receipt.filter(|receipt| receipt.outcome == StopOutcome::Saved).and_then(|receipt| receipt.step);
            activity.finished = run.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
        }
        if !self.activity.live {
            self.take_in_other_writers(store);
        }
        self
    }

    fn take_in_other_writers(&mut self, store: &Store) {
        let clues = attached::Clues::of_run(store, &self.config);
        let mut jobs = attached::candidates();
        jobs.retain(|job| job.matches(&clues) || job.may_use(&clues));
        let owner = owner::holder(&self.folder.state_dir);
        // A record that gives no answer may be a live job's.
        let is_anothers = owner.map(|owner| owner.is_some_and(|owner| owner.runtime_dir != store.runtime_dir()));
        self.activity.live = !jobs.is_empty() || !matches!(is_anothers, Ok(false));
        if let Some(log) = jobs.iter().find_map(|job| attached::log_of_saves_to(job, &self.folder.dir)) {
            self.activity.logs = vec![log];
        }
    }

    pub fn catalog(&self) -> Result<Catalog> {
        Catalog::read(&self.folder, &self.activity)
    }

    pub fn prune(&self, hash_options: HashOptions<'_>) -> Result<Pruned> {
        // It only saves reading the log again, and a full disk is when pruning matters most.
        let _ = self.folder.follow(&self.activity);
        prune::prune(&self.folder, &self.activity, &self.config.checkpoints, hash_options)
    }

    /// Whether the work that ended in `error` is worth trying again soon. A local disk gets no second chance.
    fn may_pass(&self, error: &anyhow::Error) -> bool {
        let is_of_a_network = |cause: &(dyn std::error::Error + 'static)| {
            cause.downcast_ref::<Unknown>().is_some_and(|unknown| !mounts::is_local(&unknown.path))
        };
        reading::is_transient(error) && (self.folder.is_on_a_network() || error.chain().any(is_of_a_network))
    }

    /// Writes nothing.
    pub fn forecast(&self) -> Result<Option<Forecast>> {
        let catalog = self.catalog()?;
        Ok(self.stated_room()?.map(|free| self.forecast_from(&catalog, &catalog.facts(), free, SaveRate::default())))
    }

    /// A save under way counts as the next one, not yet begun.
    fn forecast_from(&self, catalog: &Catalog, left: &[CheckpointFacts], free: Space, pace: SaveRate) -> Forecast {
        let (writing, done): (Vec<CheckpointFacts>, Vec<CheckpointFacts>) =
            left.iter().cloned().partition(is_under_way);
        let free = writing.iter().fold(free, |free, facts| free.plus(facts.room));
        let steps_per_save = catalog.settings().find_map(|settings| settings.save_interval);
        let pace = SaveRate { steps_per_save, job_prunes: self.upstream_retention(catalog).is_some(), ..pace };
        retention::forecast(&done, &self.config.checkpoints, catalog.bad_loss(), free, pace)
    }
}

/// A stray folder past the trackers counts as being written for as long as a job lives.
fn is_under_way(facts: &CheckpointFacts) -> bool {
    facts.health == Health::Writing && facts.age < Duration::from_secs(600)
}

/// `checkpoint.pretrained_checkpoint={{checkpoints.dir}}/iter_0001000` and the like.
fn named_in(config: &Config, dir: &Path) -> Vec<String> {
    let Ok(CommandLine { argv, env }) = CommandLine::of(config) else { return Vec::new() };
    // The path itself may hold an equals sign.
    let starts = |word: &str| [0].into_iter().chain(word.match_indices('=').map(|(at, _)| at + 1)).collect::<Vec<_>>();
    let paths = argv.iter().chain(env.values()).flat_map(|word| starts(word).into_iter().map(|start| &word[start..]));
    let paths = paths.map(|path| path.trim_matches(['\'', '"']));
    let first_name = |path: PathBuf| Some(path.strip_prefix(dir).ok()?.iter().next()?.to_string_lossy().into_owned());
    paths.filter_map(|path| first_name(config.workdir.join(path))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_that_the_job_names_is_found_below_a_folder_with_an_equals_sign() {
        let job = "job = { script = 'a', args = ['a.b=/lr=3/ckpt/iter_1', '/lr=3/ckpt/iter_2/x', 'c=/ckpt/iter_3'] }";
        let config = crate::config::parse(&format!("name = 'n'\n{job}"), &[]).unwrap();
        assert_eq!(named_in(&config, Path::new("/lr=3/ckpt")), ["iter_1", "iter_2"]);
    }
}
