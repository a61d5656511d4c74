//! What is done to the checkpoints before every launch.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};

use super::{CheckpointManager, maintenance};
use crate::checkpoint::{HashOptions, JobActivity, resume};
use crate::domain::retention::{DROP_IS_BELIEVED_AFTER, Forecast, Outlook, SaveRate};
use crate::domain::run::{Attempt, Record, ResumePoint};
use crate::sys::network_fs;

impl CheckpointManager {
    /// `logs` are those that the job is about to write.
    pub fn before_launch(
        &self,
        attempt: &Attempt,
        logs: Vec<PathBuf>,
        hash_options: HashOptions<'_>,
        tell: &dyn Fn(Record),
    ) -> Result<ResumePoint> {
        let point = resume::prepare(&self.folder, &attempt.resume_context, attempt.spec.fresh, hash_options, tell)?;
        if self.config.checkpoints.stop_when_full {
            self.check_room(hash_options, tell)?;
        }
        self.folder.follow(&JobActivity { logs, ..self.activity.clone() })?;
        Ok(point)
    }

    /// A job that would be stopped again at once would only use up the last of the room.
    fn check_room(&self, hash_options: HashOptions<'_>, tell: &dyn Fn(Record)) -> Result<()> {
        if self.lack_of_room()?.is_none() {
            return Ok(());
        }
        let pruned = self.prune(hash_options)?;
        maintenance::record_of(&pruned).into_iter().for_each(tell);
        pruned.errors.into_iter().find(|error| self.may_pass(error)).map_or(Ok(()), Err)?;
        let since = Instant::now();
        while let Some((forecast, is_certain)) = self.lack_of_room()? {
            if is_certain || since.elapsed() >= DROP_IS_BELIEVED_AFTER {
                let warning = forecast.warning().unwrap_or_default();
                bail!("{warning}. With checkpoints.stop_when_full = false it is launched all the same");
            }
            hash_options.pause(network_fs::PAUSE)?;
        }
        Ok(())
    }

    /// The forecast if it is too tight, and whether the free room that it rests on is certain.
    fn lack_of_room(&self) -> Result<Option<(Forecast, bool)>> {
        let catalog = self.catalog()?;
        let Some(free) = self.free_room()? else { return Ok(None) };
        let newest = catalog.entries.last().map(|entry| entry.found.step);
        let pace =
            SaveRate { target: catalog.last_target().filter(|target| Some(*target) > newest), ..SaveRate::default() };
        let forecast = self.forecast_from(&catalog, &catalog.facts(), free.room, pace);
        if forecast.outlook < Outlook::OneSave {
            return Ok(None);
        }
        // A checkpoint that gives no answer cannot be pruned, and so makes the room look tighter than it is.
        catalog.gap().filter(|_| self.folder.is_on_a_network()).map_or(Ok(()), Err)?;
        Ok(Some((forecast, free.is_certain)))
    }
}
