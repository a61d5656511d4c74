//! Which checkpoints are good, which to keep, and how long the disk will last. Pure: no clock, file or thread.

mod forecast;
mod gauge;
mod plan;
#[cfg(test)]
mod tests;

pub use forecast::{Forecast, Outlook, SaveRate, forecast};
pub use gauge::{DROP_IS_BELIEVED_AFTER, FreeSpaceFilter};
pub use plan::{Decision, Reason, anchor, plan, plan_in_doubt};
