//! Which checkpoints to keep, and how long the disk will last.
//!
//! `policy` applies the `keep_*` rules and gives a reason for every decision. `forecast` plays those rules forward over
//! future saves. `free_space` decides which readings of free space the forecast may trust.

mod forecast;
mod free_space;
mod policy;
mod reason;
#[cfg(test)]
mod tests;

pub use forecast::{Forecast, Outlook, SaveRate, forecast};
pub use free_space::{CONFIRM_DROP_AFTER, FreeSpaceFilter};
pub use policy::{Decision, newest_good, plan, plan_if_reads_may_be_wrong};
pub use reason::Reason;
