//! Marks on the attempt's timeline what each look has found changed.

use std::path::PathBuf;

use jiff::Timestamp;

use super::Job;
use crate::domain::run::{self, Activity, JobReport, Presence};
use crate::shim::protocol;
use crate::store::timeline::{Doing, Mark, Timeline};

#[derive(Default)]
pub struct Marker {
    last: Option<Mark>,
    looked: Option<Timestamp>,
}

impl Job {
    pub(super) fn mark_the_timeline(&mut self, report: &JobReport) {
        let doing = match (&report.presence, run::activity(report, None)) {
            (Presence::Unreachable(_), _) => return,
            (Presence::Exited(_), _) => Doing::Over,
            _ if report.is_queued || report.is_held => Doing::Queued,
            (_, Activity::StartUp) if report.progress.first_step.is_none() => Doing::StartUp,
            (_, Activity::Evaluation) => Doing::Evaluation,
            (_, Activity::Save) => Doing::Save,
            // Its way out belongs to its last save.
            _ if report.progress.exit_announced || report.progress.done => Doing::Save,
            (_, Activity::Step | Activity::StartUp) => Doing::Step,
        };
        let (now, step) = (Timestamp::now(), report.progress.step.or(report.progress.first_step));
        let (timeline, looked) = (Timeline::of(&self.store, &self.cursor.attempt_id), self.marker.looked.replace(now));
        let last = self.marker.last.or_else(|| timeline.last(1).pop());
        if last.is_some_and(|last| (last.step, last.doing) == (step, doing)) {
            return self.marker.last = last;
        }
        // A file's time is closer than the look's, above all where no supervisor was looking.
        let written = |files: Vec<PathBuf>| {
            let times =
                files.iter().filter_map(|file| Timestamp::try_from(file.metadata().ok()?.modified().ok()?).ok());
            times.max().filter(|at| Some(*at) > looked && *at <= now)
        };
        let logged = written(self.nodes.iter().map(|node| node.log.clone()).collect());
        let mut mark = Mark { at: logged.unwrap_or(now), step, doing };
        if doing == Doing::Over {
            let has_stepped = logged.is_some() && last.is_none_or(|last| last.step != step);
            has_stepped.then(|| timeline.add(Mark { doing: Doing::Step, ..mark }));
            let ended = written(self.folders().map(|folder| folder.file(protocol::SHIM_EVENTS)).collect());
            mark.at = ended.max(logged).unwrap_or(now);
        }
        timeline.add(mark);
        self.marker.last = Some(mark);
    }
}
