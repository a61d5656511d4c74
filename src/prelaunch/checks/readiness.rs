//! Waits for devices that are not ready yet, as GPUs are just after a boot, so that no launch is wasted on them.

use std::time::{Duration, Instant};

use super::Findings;
use crate::progress_sink::ProgressSink;
use crate::text;

/// A problem whose message has this text is transient, and worth waiting for.
pub(super) const NOT_READY: &str = "not ready yet";

/// NVIDIA's Fabric Manager takes a minute or two. If it is down, the wait must end in a refusal, which sends an alert.
const MAX_WAIT: Duration = Duration::from_secs(600);
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(20);

/// Whether a problem may go away by itself.
pub fn is_transient(problem: &str) -> bool {
    problem.contains(NOT_READY)
}

/// Returns the first problem if all of the problems are transient, so that waiting could let the launch go ahead.
pub fn first_problem_if_all_transient(findings: &Findings) -> Option<&String> {
    if findings.problems.iter().all(|problem| is_transient(problem)) { findings.problems.first() } else { None }
}

/// Repeats `check` for up to ten minutes, while `reason_to_wait` finds a problem in its result. Returns the last
/// result.
///
/// `announce` gets a message for the user when the waiting begins.
pub fn repeat_until_ready<T>(
    mut check: impl FnMut() -> T,
    reason_to_wait: impl Fn(&T) -> Option<&String>,
    sink: &dyn ProgressSink,
    announce: impl FnOnce(String),
) -> T {
    let began = Instant::now();
    let mut announce = Some(announce);
    loop {
        let result = check();
        let Some(problem) = reason_to_wait(&result) else { return result };
        if began.elapsed() >= MAX_WAIT {
            return result;
        }
        if let Some(announce) = announce.take() {
            announce(format!("the launch waits for up to {}, since {problem}", text::format_duration(MAX_WAIT)));
        }
        let next_check = Instant::now() + (began.elapsed() / 4).clamp(MIN_PAUSE, MAX_PAUSE);
        while Instant::now() < next_check {
            if sink.is_cancelled() {
                return result;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
