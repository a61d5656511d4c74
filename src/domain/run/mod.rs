//! The state machine of a run. Pure: no clock, file or thread.
//!
//! [`step`] takes an [`Event`] and returns [`Action`]s. What must survive a crash is a [`Record`]: it is applied to
//! the [`Run`] at once, and comes before any action that depends on it. After a crash the journal is folded back into
//! a `Run`, and the machine looks at the job afresh. So every action can be repeated safely, and no intent but a
//! forced ending is replayed without new evidence.

mod arming;
mod deadline;
mod display;
mod history;
mod incident;
mod machine;
mod maintenance;
mod messages;
mod nodes;
mod outage;
mod polled;
mod record;
mod recovery;
mod requests;
mod saves;
#[cfg(test)]
mod simulation;
mod spares;
mod stop;
mod verdict;
mod watchdog;
mod wire;

use arming::{Handler, assess};
pub use history::{Attempt, Phase, ResumeContext, Run, SUPERVISOR_STAYS};
pub use incident::{Incident, IncidentKind};
pub use machine::{Now, SAVES_ELSEWHERE, State, step};
pub use messages::*;
pub use nodes::{NodeReport, node_at_fault, nodes_that_have_ended, presence_of, suspects};
pub use record::*;
pub use recovery::RestartState;
pub use spares::{hosts_to_exclude, place_hosts};
pub use watchdog::activity;
