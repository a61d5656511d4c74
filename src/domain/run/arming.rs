//! Decides whether the stop signal would make the job save a checkpoint, or would simply kill it.
//!
//! A job is armed once it has installed a handler that saves and exits. The signal is sent only to an armed job.

use crate::config::{self, Signal, StopRanks};
use crate::domain::framework::HandlerClaim;
use crate::domain::run::{JobReport, Rank};

/// What is known about the job's handler for the stop signal.
#[derive(Clone, Debug, PartialEq)]
pub enum HandlerStatus {
    /// The signal would make the job save and exit.
    Armed,
    /// The job may still install its handler, or is already on its way out.
    Pending,
    /// The job is training and must not be signalled, so a stop waits for a periodic checkpoint. Holds the explanation.
    Missing(String),
    /// No kind of stop can end in a save. Holds the explanation.
    CannotSave(String),
}

/// The ranks that get the stop signal.
pub fn signal_targets<'a>(job: &'a JobReport, policy: &config::StopConfig) -> &'a [Rank] {
    match policy.ranks {
        StopRanks::First => job.ranks.get(..1).unwrap_or_default(),
        StopRanks::All => &job.ranks,
    }
}

/// Works out what the signal of `policy` would do to the job.
pub fn handler_status(job: &JobReport, policy: &config::StopConfig) -> HandlerStatus {
    let is_training = job.training_began();
    if is_training && let Some(client) = &job.wrapping_client {
        return HandlerStatus::CannotSave(format!(
            "the job's command runs it through `{client}`, so trainctl cannot reach its ranks, \
             and `trainctl kill` ends only `{client}`. \
             To stop it with a save, run `trainctl kill`, `trainctl attach` and `trainctl graceful-stop`; \
             then put its image under [docker]"
        ));
    }
    let targets = signal_targets(job, policy);
    if targets.is_empty() || job.progress.done || job.progress.exit_announced {
        return HandlerStatus::Pending;
    }
    if job.saves_nothing {
        let why = format!("the job saves no checkpoints, so a stop cannot save; {}", job.how_to_save);
        return if is_training { HandlerStatus::CannotSave(why) } else { HandlerStatus::Pending };
    }
    if policy.assume_armed && is_training {
        return HandlerStatus::Armed;
    }

    let Some(why) = targets.iter().find_map(|rank| why_not_armed(rank, &job.handler_claim, policy.signal)) else {
        return HandlerStatus::Armed;
    };
    let released = targets.iter().any(|rank| rank.handlers.as_ref().is_some_and(|handlers| handlers.released));
    if !is_training || released {
        return HandlerStatus::Pending;
    }
    HandlerStatus::Missing(format!("a stop will wait for the next periodic checkpoint instead of signalling: {why}"))
}

/// Explains why `signal` must not be sent to this rank, and how to fix that. Returns `None` if the rank is armed.
fn why_not_armed(rank: &Rank, handler_claim: &HandlerClaim, signal: Signal) -> Option<String> {
    // The probe sees the handlers that are really installed. Without it, the job's printed settings have to do.
    let Some(handlers) = &rank.handlers else {
        return match handler_claim {
            HandlerClaim::Armed(armed) if *armed == signal => None,
            HandlerClaim::Armed(armed) => Some(wrong_signal_advice(*armed, signal)),
            HandlerClaim::Never(why) => Some(why.clone()),
            HandlerClaim::Unknown => Some(format!(
                "without the probe, nothing shows that the job handles {signal}; if it does, pass --assume-armed, and \
                 if one of the job's scripts sets PYTHONPATH, make it keep the existing value"
            )),
        };
    };
    if handlers.armed.contains(&signal) {
        return None;
    }
    if let Some(armed) = handlers.armed.first() {
        return Some(wrong_signal_advice(*armed, signal));
    }
    if let HandlerClaim::Never(why) = handler_claim {
        return Some(why.clone());
    }
    Some(match handlers.other.iter().find(|(handled, _)| *handled == signal) {
        Some((_, name)) => {
            format!("{signal} goes to {name}, which is not known to save; if it does, pass --assume-armed")
        }
        None => {
            format!("rank {} has no handler for {signal}; have the job install one that saves and exits", rank.rank)
        }
    })
}

fn wrong_signal_advice(armed: Signal, configured: Signal) -> String {
    format!(
        "the job stops on {armed}, not {configured}; set stop.signal = \"{armed}\" \
         (for this job: --set stop.signal={armed})"
    )
}
