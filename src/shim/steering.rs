//! The supervisor's side of steering. It encodes the file that `trainctl_steering.py` reads, and parses its answers.
//!
//! The answers are lines of the probe's events file:
//!
//! | Line | Meaning |
//! |---|---|
//! | `PID steerable` | Every rank has the hook |
//! | `PID unsteerable WHY` | No rank will act on a request |
//! | `PID steered REQUEST STEP` | All ranks apply that change from `STEP` on, or are about to save `STEP` |

use super::protocol::whole_lines;
use crate::domain::run::SteeringReport;
use crate::domain::steering::SteeringSpec;

/// The steering file. A running probe outlasts upgrades of trainctl, so this format may only be extended.
#[derive(serde::Serialize)]
struct SteeringFile<'a> {
    format: u32,
    #[serde(flatten)]
    spec: &'a SteeringSpec,
}

/// The content of the steering file.
pub fn encode(spec: &SteeringSpec) -> serde_json::Result<String> {
    serde_json::to_string(&SteeringFile { format: 1, spec })
}

/// Adds what one node's probe events say about steering to `report`.
pub fn parse_events(events: &str, report: &mut SteeringReport) {
    for line in whole_lines(events) {
        let Some((_pid, event)) = line.split_once(' ') else { continue };
        let (word, rest) = event.split_once(' ').unwrap_or((event, ""));
        match (word, rest.split_once(' ')) {
            ("steerable", _) => report.is_steerable = true,
            ("unsteerable", _) => report.obstacle = Some(rest.to_owned()),
            ("steered", Some((request, step))) => {
                if let Ok(step) = step.parse() {
                    report.accepted.insert(request.to_owned(), step);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_still_being_written_gives_no_step() {
        let mut report = SteeringReport::default();
        parse_events("7 loop\n7 steerable\n7 steered a 120\n7 steered b x\n7 steered c 12", &mut report);
        assert!(report.is_steerable && report.obstacle.is_none());
        assert_eq!(Vec::from_iter(report.accepted), [("a".to_owned(), 120)]);
    }
}
