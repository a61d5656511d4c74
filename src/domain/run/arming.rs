//! Whether the stop signal would make the job save, or kill it.

use super::{JobReport, Rank};
use crate::config::{self, Signal, StopRanks};
use crate::domain::framework::HandlerClaim;

#[derive(Clone, Debug, PartialEq)]
pub enum Handler {
    Armed,
    /// Too early to tell, or too late to matter.
    Pending,
    /// Training is under way and the signal must not be sent: why, and the fix.
    Missing(String),
    /// No kind of stop can end in a save: why, and the way out.
    Hopeless(String),
}

/// The ranks that get the signal.
pub fn targets<'a>(job: &'a JobReport, policy: &config::StopConfig) -> &'a [Rank] {
    match policy.ranks {
        StopRanks::First => job.ranks.get(..1).unwrap_or_default(),
        StopRanks::All => &job.ranks,
    }
}

pub fn assess(job: &JobReport, policy: &config::StopConfig) -> Handler {
    let targets = targets(job, policy);
    let released = targets.iter().any(|rank| rank.handlers.as_ref().is_some_and(|handlers| handlers.released));
    let leaving = job.progress.done || job.progress.exit_announced;
    if let Some(client) = job.behind.as_ref().filter(|_| job.training_began()) {
        return Handler::Hopeless(format!(
            "the job runs behind `{client}`, so trainctl cannot reach its ranks, and `trainctl kill` ends only `{client}`. \
             To stop it with a save, run `trainctl kill`, `trainctl attach` and `trainctl graceful-stop`; then put its image under [docker]"
        ));
    }
    if targets.is_empty() || leaving {
        return Handler::Pending;
    }
    if job.saves_nothing {
        let why = format!("the job saves no checkpoints, so a stop cannot save; {}", job.how_to_save);
        return if job.training_began() { Handler::Hopeless(why) } else { Handler::Pending };
    }
    let assumed = policy.assume_armed && job.training_began();
    let obstacle =
        targets.iter().filter(|_| !assumed).find_map(|rank| obstacle(rank, &job.handler_claim, policy.signal));
    match obstacle {
        None => Handler::Armed,
        Some(why) if job.training_began() && !released => {
            Handler::Missing(format!("a stop will wait for the next periodic checkpoint instead of signalling: {why}"))
        }
        Some(_) => Handler::Pending,
    }
}

fn obstacle(rank: &Rank, handler_claim: &HandlerClaim, signal: Signal) -> Option<String> {
    let expects = |other: &Signal| {
        format!(
            "the job stops on {other}, not {signal}; set stop.signal = \"{other}\" (for this job: --set stop.signal={other})"
        )
    };
    // The probe sees what is; the log only says what should be.
    let Some(handlers) = &rank.handlers else {
        return match handler_claim {
            HandlerClaim::Armed(armed) => (*armed != signal).then(|| expects(armed)),
            HandlerClaim::Never(why) => Some(why.clone()),
            HandlerClaim::Unknown => Some(format!(
                "without the probe, nothing shows that the job handles {signal}; if it does, pass --assume-armed, and \
                 if a script of the job sets PYTHONPATH, have it keep the old value"
            )),
        };
    };
    if handlers.armed.contains(&signal) {
        return None;
    }
    let other = handlers.other.iter().find(|(handled, _)| *handled == signal);
    Some(match (handlers.armed.first(), handler_claim, other) {
        (Some(armed), ..) => expects(armed),
        (None, HandlerClaim::Never(why), _) => why.clone(),
        (None, _, Some((_, name))) => {
            format!("{signal} goes to {name}, which is not known to save; if it does, pass --assume-armed")
        }
        (None, _, None) => {
            format!("rank {} has no handler for {signal}; have the job install one that saves and exits", rank.rank)
        }
    })
}
