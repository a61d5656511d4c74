//! A run's past, as `trainctl report`, `top` and `events` show it. This module only reads the run's files.
//!
//! - [`history`] reads the journal, and each attempt's timeline and logs. It keeps the losses in a [`curve`].
//! - [`step_time`] and [`time_accounting`] compute from the timelines how long steps take, and where the time went.
//!   [`save_advice`] derives the best interval between saves from that.
//! - [`events`] puts the journal into words. [`changes`] adds what differs between two configs, with [`arguments`] for
//!   command lines.
//! - [`data`] gathers a report's figures, which [`page`] and [`plot`] render as HTML. [`step_table`] writes the CSV.

mod arguments;
mod changes;
pub mod curve;
pub mod data;
pub mod events;
mod history;
pub mod page;
mod plot;
mod save_advice;
pub mod step_table;
pub mod step_time;
mod time_accounting;

pub use history::RunHistory;
