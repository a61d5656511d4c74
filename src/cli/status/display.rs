//! Turns a [`Status`] into a headline and labelled rows, for `status`, `top` and the report.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::Status;
use crate::cli::output::{self, Format, Tone};
use crate::domain::run::Phase;
use crate::store::HookProgress;
use crate::text;

/// One line of the status: its label, its value and its colour.
pub type Row = (&'static str, String, Tone);

impl Status {
    /// Prints the whole status to stdout.
    pub fn print(&self, format: &Format) -> Result<()> {
        if format.json {
            return output::json(self);
        }
        let mut lines = vec![(self.headline(), self.tone())];
        for (label, value, tone) in self.summary_rows().into_iter().chain(self.detail_rows()).chain(self.warnings()) {
            // During the preparation, all other rows describe the attempt before.
            if self.preparing.is_none() || label == "preparing" {
                lines.push((format!("  {label:<13}{value}"), tone));
            }
        }
        output::print_coloured(&lines)
    }

    /// The first line, as in `moe-2b: training (attempt 3)`.
    pub fn headline(&self) -> String {
        let attached = if self.attached { ", attached" } else { "" };
        let scratch = if self.scratch { ", scratch" } else { "" };
        let rest = if self.preparing.is_some() {
            String::new()
        } else if let Some(attempt) = self.attempt {
            format!(" (attempt {attempt}{attached}{scratch})")
        } else {
            "; `trainctl start` launches it".to_owned()
        };
        format!("{}: {}{rest}", self.name.as_deref().unwrap_or("this run"), self.state)
    }

    /// The colour of the headline.
    pub fn tone(&self) -> Tone {
        match self.state {
            Phase::Failed => Tone::Bad,
            Phase::Training if self.is_troubled => Tone::Caution,
            Phase::Training | Phase::Finished => Tone::Good,
            Phase::New | Phase::Stopped => Tone::Plain,
            _ => Tone::Caution,
        }
    }

    /// The most important rows: progress, the checkpoint, and any trouble. A row whose value is unknown is left out.
    pub fn summary_rows(&self) -> Vec<Row> {
        let rows = [
            ("outage", self.outage_text(), Tone::Bad),
            ("preparing", self.preparing.clone(), Tone::Plain),
            ("queue", self.queued.then(|| "waiting for the scheduler to start the job".to_owned()), Tone::Plain),
            ("step", self.step_text(), Tone::Plain),
            ("loss", self.loss.map(|loss| format!("{loss:.4}")), Tone::Plain),
            ("rate", self.changes.rate_text(), Tone::Plain),
            ("skipping", self.changes.skips_text(), Tone::Plain),
            ("throughput", self.throughput_text(), Tone::Plain),
            ("checkpoint", self.checkpoint_text(), Tone::Plain),
            ("at risk", self.at_risk_text(), Tone::Plain),
            ("disk", self.disk.as_ref().map(ToString::to_string), Tone::Plain),
            ("stop", self.stop_text(), Tone::Plain),
            ("failure", self.failure_text(), Tone::Bad),
            ("restart", self.restart_text(), Tone::Caution),
            ("incident", self.incident_text(), Tone::Caution),
            ("stop by", self.stop_by.map(output::local_time), Tone::Plain),
        ];
        let hooks = self.hooks.iter().map(|hook| ("hook", Some(hook_text(hook)), Tone::Plain));
        rows.into_iter().chain(hooks).filter_map(|(label, value, tone)| Some((label, value?, tone))).collect()
    }

    /// One row for each warning.
    pub fn warnings(&self) -> impl Iterator<Item = Row> {
        self.warnings.iter().map(|warning| ("warning", warning.clone(), Tone::Caution))
    }

    /// The rows that say where the job runs and where its files are.
    fn detail_rows(&self) -> impl Iterator<Item = Row> {
        let pids: Vec<String> =
            self.ranks.iter().map(|rank| rank.pid.map_or_else(|| "?".to_owned(), |pid| pid.to_string())).collect();
        let rows = [
            ("stop handler", self.stop_handler.map(|handler| handler.to_string())),
            ("nodes", (self.nodes.len() > 1).then(|| self.nodes.join(" "))),
            ("rank pids", (!pids.is_empty() && self.nodes.len() == 1).then(|| pids.join(" "))),
            ("container", self.container.clone()),
            ("supervisor", self.supervisor_pid.map(|pid| format!("pid {pid}"))),
            ("saved in", self.checkpoint.as_ref().map(|path| path.display().to_string())),
            ("log", self.log_file.as_ref().map(|log| log.display().to_string())),
        ];
        rows.into_iter().filter_map(|(label, value)| Some((label, value?, Tone::Faint)))
    }

    fn outage_text(&self) -> Option<String> {
        let status = self.outage.as_ref()?;
        Some(format!("{}; noticed {}; trainctl is waiting for it", status.outage, ago(status.since)))
    }

    fn step_text(&self) -> Option<String> {
        let mut value = self.step?.to_string();
        if let Some(target) = self.target_step {
            value += &format!(" of {target}");
        }
        if let Some(seconds) = self.seconds_left {
            value += &format!(", {} left", span(seconds));
        }
        if let Some(at) = self.finishes_at {
            // The first 16 characters leave out the seconds.
            value += &format!(", until {:.16}", output::local_time(at));
        }
        Some(value)
    }

    fn throughput_text(&self) -> Option<String> {
        let mut value = format!("{} s a step", text::format_number(self.seconds_per_step?));
        if let Some(tokens) = self.tokens_per_second {
            value += &format!(", {} tokens/s", text::format_number(tokens));
        }
        Some(value)
    }

    fn checkpoint_text(&self) -> Option<String> {
        let mut value = format!("step {}", self.checkpoint_step?);
        if let Some(at) = self.checkpoint_saved_at {
            value += &format!(", saved {}", ago(at));
        }
        Some(value)
    }

    fn at_risk_text(&self) -> Option<String> {
        let steps = self.steps_at_risk?;
        let mut value = format!("{} would be lost if it died now", text::pluralize(steps, "step"));
        if let Some(seconds_per_step) = self.seconds_per_step {
            value += &format!(" ({})", span(steps as f64 * seconds_per_step));
        }
        Some(value)
    }

    fn stop_text(&self) -> Option<String> {
        self.stop_activity.clone().or_else(|| self.receipt.as_ref().map(ToString::to_string))
    }

    fn failure_text(&self) -> Option<String> {
        let failure = self.failure.as_ref()?;
        let is_in_stop_row =
            self.receipt.as_ref().is_some_and(|receipt| receipt.detail.as_ref() == Some(&failure.message));
        if is_in_stop_row {
            return None;
        }
        Some(format!("{}: {}; see `trainctl explain`", failure.class, failure.message))
    }

    fn restart_text(&self) -> Option<String> {
        match &self.restart {
            Some(restart) => Some(restart.to_string()),
            None => self.halted.as_ref().map(|why| format!("none: {why}")),
        }
    }

    /// The last incident, unless a failure, an outage or a warning already has a row for it.
    fn incident_text(&self) -> Option<String> {
        if self.failure.is_some() || self.outage.is_some() {
            return None;
        }
        // A stall or a spike that is still going on has a warning, which begins with the same sentence.
        let incident = self.last_incident.as_ref()?;
        let first_sentence = incident.text.split(". ").next().unwrap_or_default();
        if self.warnings.iter().any(|warning| warning.starts_with(first_sentence)) {
            return None;
        }
        Some(format!("{}: {}", ago(incident.at), incident.text))
    }
}

fn hook_text(hook: &HookProgress) -> String {
    let parts = [
        hook.running.map(|step| format!("running on step {step}")),
        (!hook.waiting.is_empty()).then(|| format!("{} waiting", text::format_steps(&hook.waiting))),
        hook.done.map(|step| format!("last done on step {step}")),
    ];
    let parts: Vec<String> = parts.into_iter().flatten().collect();
    format!("{}: {}", hook.name, if parts.is_empty() { "idle".to_owned() } else { parts.join("; ") })
}

fn span(seconds: f64) -> String {
    text::format_duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn ago(at: Timestamp) -> String {
    format!("{} ago", span(Timestamp::now().duration_since(at).as_secs_f64().max(0.0)))
}
