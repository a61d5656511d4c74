//! Everything that is done before a job is launched, so that no GPU time is spent on it.
//!
//! `trainctl start` takes these stages in order. Each is part of a method of [`Prelaunch`], and `trainctl check`,
//! `prepare` and `prewarm` call the same methods on their own.
//!
//! 1. **Checks** ([`checks`]) find whatever would make the job fail, and report it all at once.
//! 2. **Downloads** (`prepare`) fetch each `[[download]]`.
//! 3. **Preparation commands** (`prepare_commands`) run each of the user's `[[prepare]]` commands that is out of date.
//! 4. **Data** (`prepare`) is tokenized and combined into a blend. `blend` finds the folders that the blend needs.
//! 5. **Prewarming** (`prewarm`) builds the caches that every rank would otherwise wait for.
//!
//! `records` remembers which commands and prewarms are up to date. `dry_run` runs the user's recipe up to `pretrain()`,
//! for `check --recipe` and to build Megatron's index. The planner's input is assembled here too, for `trainctl plan`
//! and for the check of the job's parallelism. `burn_in` tests the devices and their links, for `check --burn-in`.
//!
//! Whatever must see the job's own environment runs as a `runtime::Task`. The Python and shell scripts in this folder
//! are such tasks.

mod auto_tokenizer;
mod blend;
mod burn_in;
pub mod checks;
mod dry_run;
pub mod planner_input;
mod prepare;
mod prepare_commands;
mod prewarm;
mod records;

pub use blend::prepared_blend;
pub use burn_in::BurnIn;
pub use dry_run::RecipeSettings;
pub use prewarm::PrewarmResult;

use crate::config::Config;
use crate::progress_sink::ProgressSink;
use crate::store::Store;

/// What all stages before a launch need. Each stage's module adds its own methods.
pub struct Prelaunch<'a> {
    /// The real run's store, even for a scratch run, because the two share their prepared data.
    pub store: &'a Store,
    pub sink: &'a dyn ProgressSink,
    /// The config of the run's job, if one is running, as it is during `trainctl restart`. No stage may disturb that
    /// job.
    pub running_config: Option<&'a Config>,
}
