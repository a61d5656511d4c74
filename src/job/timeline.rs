//! Adds a mark to the attempt's timeline whenever a poll finds the job at a new step or in a new activity. Step times
//! and the time breakdown are computed from those marks.

use std::path::Path;

use jiff::Timestamp;

use super::Job;
use crate::domain::run::{self, Activity, JobReport, Presence};
use crate::shim::protocol;
use crate::store::timeline::{Timeline, TimelineActivity, TimelineEntry};

/// What is remembered from one poll to the next.
#[derive(Default)]
pub struct TimelineState {
    last_mark: Option<TimelineEntry>,
    last_poll: Option<Timestamp>,
}

impl Job {
    pub(super) fn update_timeline(&mut self, report: &JobReport) {
        let Some(activity) = activity_of(report) else { return };
        let now = Timestamp::now();
        let step = report.progress.step.or(report.progress.first_step);
        let timeline = Timeline::of(&self.store, &self.cursor.attempt_id);
        let previous_poll = self.timeline.last_poll.replace(now);
        let last_mark = self.timeline.last_mark.or_else(|| timeline.last(1).pop());
        if last_mark.is_some_and(|last| last.step == step && last.activity == activity) {
            self.timeline.last_mark = last_mark;
            return;
        }
        // A file's modification time is more exact than the time of the poll, above all after a time with no
        // supervisor.
        let logged_at = last_write(self.nodes.iter().map(|node| &node.output), previous_poll, now);
        let mut mark = TimelineEntry { at: logged_at.unwrap_or(now), step, activity };
        if activity == TimelineActivity::Exited {
            // The job may have trained more steps between the previous poll and its end.
            if logged_at.is_some() && last_mark.is_none_or(|last| last.step != step) {
                timeline.add(TimelineEntry { activity: TimelineActivity::Step, ..mark });
            }
            let shim_events = self.folders().map(|folder| folder.file(protocol::SHIM_EVENTS));
            mark.at = last_write(shim_events, previous_poll, now).max(logged_at).unwrap_or(now);
        }
        timeline.add(mark);
        self.timeline.last_mark = Some(mark);
    }
}

/// What the job is doing, or `None` if it is unreachable.
fn activity_of(report: &JobReport) -> Option<TimelineActivity> {
    match report.presence {
        Presence::Unreachable(_) => return None,
        Presence::Exited(_) => return Some(TimelineActivity::Exited),
        Presence::Running if report.is_queued || report.is_held => return Some(TimelineActivity::Queued),
        Presence::Running => {}
    }
    Some(match run::activity(report, None) {
        Activity::StartUp if report.progress.first_step.is_none() => TimelineActivity::StartUp,
        Activity::Evaluation => TimelineActivity::Evaluation,
        Activity::Save => TimelineActivity::Save,
        // The time that the job takes to exit counts as part of its last save.
        _ if report.progress.exit_announced || report.progress.done => TimelineActivity::Save,
        Activity::Step | Activity::StartUp => TimelineActivity::Step,
    })
}

/// The latest modification time of the files, if that lies between the previous poll and `now`.
fn last_write(
    files: impl Iterator<Item = impl AsRef<Path>>,
    previous_poll: Option<Timestamp>,
    now: Timestamp,
) -> Option<Timestamp> {
    let times = files.filter_map(|file| Timestamp::try_from(file.as_ref().metadata().ok()?.modified().ok()?).ok());
    times.max().filter(|at| previous_poll.is_none_or(|previous| *at > previous) && *at <= now)
}
