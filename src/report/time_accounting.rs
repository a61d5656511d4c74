//! Where every second of a run went. Pure.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::step_time::StepTime;
use crate::domain::run::{JournalEntry, KillDecision, Record, Run, TrainingFault};
use crate::store::timeline::{Doing, Mark};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    KeptSteps,
    RedoneSteps,
    Saving,
    Evaluating,
    Preparing,
    Starting,
    Hung,
    Waiting,
    Stopped,
}

#[derive(Debug, Serialize)]
pub struct TimeAccounting {
    /// Every use, if only with 0.
    pub seconds: BTreeMap<Use, f64>,
    pub total_seconds: f64,
    /// Kept steps, of all the time that the run was not stopped.
    pub effective_share: Option<f64>,
    pub advice: Option<Advice>,
    #[serde(skip)]
    pub stretches: Vec<(Use, f64)>,
}

/// By Young's formula: the interval that loses least is the root of twice a save's time, times the time between failures.
#[derive(Debug, Serialize)]
pub struct Advice {
    pub save_seconds: f64,
    pub failures: u32,
    /// With no failure, the time so far.
    pub seconds_between_failures: f64,
    pub interval_seconds: f64,
    pub interval_steps: u64,
    pub current_interval_steps: u64,
}

/// An attempt's marks, and the last of its steps that were kept.
pub type Past<'a> = (&'a [Mark], u64);

#[derive(Default)]
struct Book {
    until: Option<Timestamp>,
    stretches: Vec<(Use, f64)>,
    steps: u64,
    /// In the attempt that is yet to be spent.
    has_saved: bool,
}

impl Use {
    const ALL: [Self; 9] = [
        Self::KeptSteps,
        Self::RedoneSteps,
        Self::Saving,
        Self::Evaluating,
        Self::Preparing,
        Self::Starting,
        Self::Hung,
        Self::Waiting,
        Self::Stopped,
    ];

    fn beside_steps(doing: Doing) -> Option<Self> {
        match doing {
            Doing::StartUp => Some(Self::Starting),
            Doing::Save => Some(Self::Saving),
            Doing::Evaluation => Some(Self::Evaluating),
            Doing::Step | Doing::Queued | Doing::Over => None,
        }
    }
}

/// For each mark, the last step that was kept. The ranks may have gone back within the attempt.
fn limits_of(marks: &[Mark], kept_through: u64) -> Vec<u64> {
    let mut limits = vec![kept_through; marks.len()];
    for index in (1..marks.len()).rev() {
        let back_to = marks[index].step.filter(|step| Some(*step) < marks[index - 1].step);
        limits[index - 1] = limits[index].min(back_to.unwrap_or(u64::MAX));
    }
    limits
}

impl Book {
    /// Time never goes back, whatever a clock did, so the entries add up.
    fn spend(&mut self, on: Use, until: Timestamp) {
        let since = *self.until.get_or_insert(until);
        let seconds = until.duration_since(since).as_secs_f64();
        match self.stretches.last_mut() {
            _ if seconds <= 0.0 => return,
            Some((last, sum)) if *last == on => *sum += seconds,
            _ => self.stretches.push((on, seconds)),
        }
        self.until = Some(until);
    }

    /// `alarms` are the times at which the job was found to make no progress.
    fn spend_an_attempt(&mut self, (marks, kept_through): Past<'_>, alarms: &[Timestamp], end: Timestamp) {
        let end = marks.iter().find(|mark| mark.doing == Doing::Over).map_or(end, |over| over.at.min(end));
        self.spend(Use::Starting, marks.first().map_or(end, |first| first.at.min(end)));
        let (limits, pace) = (limits_of(marks, kept_through), StepTime::of(marks));
        // A job that saves, and whose log shows no steps, is taken to train.
        let is_mute = std::mem::take(&mut self.has_saved) && marks.iter().all(|mark| mark.step.is_none());
        for (index, mark) in marks.iter().enumerate() {
            let (next, kept_through) = (marks.get(index + 1), limits[index]);
            let until = next.map_or(end, |next| next.at.min(end));
            let (from, to) = (mark.step.unwrap_or(0), next.and_then(|next| next.step).unwrap_or(0));
            let (mut since, mut doing) = (mark.at, mark.doing);
            // The look that saw this end came late, as after a time with no supervisor.
            if let Some((pace, on)) =
                pace.zip(Use::beside_steps(doing)).filter(|_| mark.step.is_some() && to.saturating_sub(from) > 1)
            {
                let trained = Duration::try_from_secs_f64((to - from) as f64 * pace.step_seconds).unwrap_or_default();
                (since, doing) = (until.checked_sub(trained).unwrap_or(since).max(since), Doing::Step);
                self.spend(on, since);
            }
            let on = match doing {
                Doing::Queued | Doing::Over => Use::Waiting,
                _ if alarms.iter().any(|alarm| (mark.at..=until).contains(alarm)) => Use::Hung,
                Doing::StartUp if is_mute => Use::KeptSteps,
                Doing::StartUp | Doing::Save | Doing::Evaluation => Use::beside_steps(doing).unwrap_or(Use::Starting),
                Doing::Step if from >= kept_through => Use::RedoneSteps,
                Doing::Step if to <= kept_through => Use::KeptSteps,
                Doing::Step => {
                    let kept = (kept_through - from) as f64 / (to - from) as f64;
                    let kept_until = since.checked_add(until.duration_since(since).mul_f64(kept));
                    self.spend(Use::KeptSteps, kept_until.unwrap_or(until));
                    Use::RedoneSteps
                }
            };
            if matches!(on, Use::KeptSteps | Use::RedoneSteps) && mark.step.is_some() {
                self.steps = self.steps.saturating_add(to.saturating_sub(from));
            }
            self.spend(on, until);
        }
    }
}

impl TimeAccounting {
    /// A run at rest is accounted for up to its last end, and any other up to `now`.
    pub fn of(entries: &[JournalEntry], attempts: &[Past<'_>], now: Timestamp) -> Self {
        let (mut book, mut run, mut attempts) = (Book::default(), Run::default(), attempts.iter().copied());
        let (mut live, mut alarms, mut saved, mut failures) = (None, Vec::new(), Vec::new(), 0);
        for entry in entries {
            let is_due = run.pending_launch.is_some();
            let between = if is_due { Use::Waiting } else { Use::Stopped };
            run.apply(entry);
            match &entry.record {
                Record::StartRequested { spec, .. } if live.is_none() => {
                    book.spend(between, spec.prepared_since.unwrap_or(entry.at).min(entry.at));
                    book.spend(Use::Preparing, entry.at);
                }
                Record::LaunchCancelled { .. } if live.is_none() => book.spend(between, entry.at),
                Record::Launching { .. } | Record::Attached { .. } => {
                    match live {
                        Some(replaced) => book.spend_an_attempt(replaced, &alarms, entry.at),
                        None => book.spend(between, entry.at),
                    }
                    (live, alarms) = (Some(attempts.next().unwrap_or_default()), Vec::new());
                }
                Record::Stalled { .. } | Record::KillDecided(KillDecision { fault: TrainingFault::Hang, .. }) => {
                    alarms.push(entry.at)
                }
                Record::Exited { .. } => {
                    live.take().into_iter().for_each(|past| book.spend_an_attempt(past, &alarms, entry.at))
                }
                Record::Ended { end, .. } => {
                    failures += u32::from(end.failure.as_ref().is_some_and(|it| it.step.is_some()))
                }
                Record::CheckpointSaved { step, .. } => {
                    saved.push(*step);
                    book.has_saved = live.is_some();
                }
                _ => {}
            }
        }
        match live {
            Some(past) => book.spend_an_attempt(past, &alarms, now),
            None if run.pending_launch.is_some() => book.spend(Use::Waiting, now),
            None => {}
        }

        let mut seconds: BTreeMap<Use, f64> = Use::ALL.into_iter().map(|on| (on, 0.0)).collect();
        book.stretches.iter().for_each(|(on, spent)| *seconds.entry(*on).or_default() += spent);
        let total_seconds: f64 = seconds.values().sum();
        let active = total_seconds - seconds[&Use::Stopped];
        Self {
            effective_share: (active > 0.0).then(|| seconds[&Use::KeptSteps] / active),
            advice: Advice::of(&seconds, &book, &saved, failures),
            seconds,
            total_seconds,
            stretches: book.stretches,
        }
    }
}

impl Advice {
    fn of(
        seconds: &BTreeMap<Use, f64>,
        Book { stretches, steps, .. }: &Book,
        saved: &[u64],
        failures: u32,
    ) -> Option<Self> {
        let training = seconds[&Use::KeptSteps] + seconds[&Use::RedoneSteps];
        let mut intervals: Vec<u64> = saved.windows(2).filter_map(|pair| pair[1].checked_sub(pair[0])).collect();
        intervals.sort_unstable();
        let current_interval_steps = *intervals.get(intervals.len() / 2).filter(|_| *steps > 0 && training > 0.0)?;
        let mut saves: Vec<f64> =
            stretches.iter().filter(|(on, _)| *on == Use::Saving).map(|(_, seconds)| *seconds).collect();
        saves.sort_by(f64::total_cmp);
        // Not the mean: an attempt's last save has its way out in it.
        let save_seconds = saves[saves.len().checked_sub(1)? / 2];
        let running = training + seconds[&Use::Saving] + seconds[&Use::Evaluating];
        let seconds_between_failures = running / f64::from(failures.max(1));
        let interval_seconds = (2.0 * save_seconds * seconds_between_failures).sqrt();
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "positive, and it saturates")]
        let interval_steps = (interval_seconds * *steps as f64 / training).round().max(1.0) as u64;
        Some(Self {
            save_seconds,
            failures,
            seconds_between_failures,
            interval_seconds,
            interval_steps,
            current_interval_steps,
        })
    }
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").replace("Steps", " steps").to_lowercase())
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |seconds| text::span(Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let (save, between) = (span(self.save_seconds), span(self.seconds_between_failures));
        let (failures, bound) = match self.failures {
            0 => (format!("the job has run for {between} without a failure"), " or more"),
            1 => (format!("the job has failed once in {between}"), ""),
            count => (format!("the job has failed {count} times, once every {between}"), ""),
        };
        write!(
            f,
            "A save takes {save}, and {failures}. Saving every {}{bound} ({}) would lose least; it has saved about every {}.",
            text::count(self.interval_steps, "step"),
            span(self.interval_seconds),
            self.current_interval_steps
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(seconds).unwrap()
    }

    fn marks(marks: &[(i64, u64, Doing)]) -> Vec<Mark> {
        marks
            .iter()
            .map(|(seconds, step, doing)| Mark {
                at: at(*seconds),
                step: Some(*step).filter(|_| ![Doing::Queued, Doing::StartUp].contains(doing)),
                doing: *doing,
            })
            .collect()
    }

    #[test]
    fn steps_that_no_supervisor_saw_are_not_saving_and_steps_that_go_back_are_redone() {
        use Doing::{Save, Step};
        let marks = marks(&[
            (0, 0, Step),
            (9, 9, Step),
            (10, 10, Save),
            (45, 40, Step),
            (50, 38, Step),
            (51, 39, Step),
            (53, 41, Step),
        ]);
        let mut book = Book::default();
        book.spend_an_attempt((&marks, u64::MAX), &[], at(53));
        let stretches: Vec<_> = book.stretches.iter().map(|(on, seconds)| (*on, seconds.round())).collect();
        let kept = |seconds| (Use::KeptSteps, seconds);
        assert_eq!(stretches, [kept(10.0), (Use::Saving, 5.0), kept(28.0), (Use::RedoneSteps, 7.0), kept(3.0)]);
    }

    #[test]
    fn every_second_has_one_use() {
        let spec = |since| json!({ "name": "n", "snapshot": "s", "line": "l", "nodes": [], "stop": {}, "prepared_since": at(since) });
        let start = |since| json!({ "event": "start_requested", "request": "r", "by": "b", "config": null, "plan": spec(since) });
        let of = |event: &str, attempt: u32| json!({ "event": event, "attempt": attempt, "exit": {} });
        let saved = |step: u64| json!({ "event": "checkpoint_saved", "step": step, "path": "p" });
        let failed = json!({ "outcome": "failed", "target_saved": false, "failure": { "step": 30 }, "restart": { "number": 1, "after": "0s" } });
        let records = [
            (100, start(0)),
            (100, of("launching", 1)),
            (400, saved(20)),
            (900, json!({ "event": "condemned", "fault": "hang", "why": "", "evidence": [] })),
            (910, of("exited", 1)),
            (910, json!({ "event": "ended", "attempt": 1, "end": failed })),
            (930, of("launching", 2)),
            (1200, saved(40)),
            // No supervisor saw it end.
            (5000, of("exited", 2)),
            (6007, start(6000)),
        ];
        let entries = records
            .map(|(seconds, record)| JournalEntry { at: at(seconds), record: serde_json::from_value(record).unwrap() });
        use Doing::*;
        let first =
            marks(&[(101, 0, StartUp), (150, 0, Step), (300, 15, Evaluation), (340, 15, Step), (490, 30, Step)]);
        let second = marks(&[(930, 0, Queued), (950, 0, StartUp), (980, 20, Step), (1180, 40, Save), (1200, 40, Over)]);

        let ledger = TimeAccounting::of(&entries, &[(&first, 20), (&second, 40)], at(6010));
        let seconds: Vec<f64> = ledger.seconds.values().map(|seconds| seconds.round()).collect();
        assert_eq!(seconds, [400.0, 100.0, 20.0, 40.0, 107.0, 80.0, 420.0, 43.0, 4800.0]);
        assert_eq!((ledger.total_seconds.round(), (ledger.effective_share.unwrap() * 1210.0).round()), (6010.0, 400.0));
        // The root of 2 x 20 s x 560 s, at 10 s a step.
        assert_eq!(ledger.advice.map(|advice| (advice.interval_steps, advice.current_interval_steps)), Some((15, 20)));
    }
}
