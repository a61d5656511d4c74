//! Waits for devices that are only late, as GPUs are after a boot, so that no launch is spent on them.

use std::time::{Duration, Instant};

use crate::progress_sink::ProgressSink;
use crate::text;

/// Marks a problem that may pass by itself.
pub(super) const NOT_READY: &str = "not ready yet";

/// Fabric Manager takes a minute or two. One that is down must end in a refusal, which alerts.
const PATIENCE: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

pub fn may_pass(problem: &str) -> bool {
    problem.contains(NOT_READY)
}

/// Repeats `check` while `awaited` finds a problem in its result that is worth the wait, and returns the last result.
pub fn wait_out<T>(
    mut check: impl FnMut() -> T,
    awaited: impl Fn(&T) -> Option<&String>,
    sink: &dyn ProgressSink,
    say: impl FnOnce(String),
) -> T {
    let (began, mut say) = (Instant::now(), Some(say));
    loop {
        let result = check();
        let Some(problem) = awaited(&result).filter(|_| began.elapsed() < PATIENCE) else { return result };
        if let Some(say) = say.take() {
            say(format!("the launch waits for up to {}, since {problem}", text::span(PATIENCE)));
        }
        let again = Instant::now() + (began.elapsed() / 4).clamp(Duration::from_secs(1), LONGEST_PAUSE);
        while Instant::now() < again {
            if sink.is_cancelled() {
                return result;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

/// The first problem, if waiting may mend them all.
pub fn all_that_is_wrong(findings: &super::Findings) -> Option<&String> {
    findings.problems.first().filter(|_| findings.problems.iter().all(|problem| may_pass(problem)))
}
