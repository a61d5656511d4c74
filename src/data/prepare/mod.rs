//! Turns the config's `[data]` table into a manifest. Each step is a method of [`DataPlan`], in a file of its own:
//!
//! 1. `plan` finds the existing datasets, and `text_inputs` the files of text. `import` adds the datasets that another
//!    tool's lists name.
//! 2. `tokenize` converts the files that have no shards yet.
//! 3. `verify` checks every dataset. `filtering` takes copies and held-out documents out of the training data, and
//!    `verify` then builds the manifest with its weights.
//! 4. `publish` writes the manifest. It also records which shards this config uses, and can delete the unused ones.

mod filtering;
mod import;
mod plan;
mod publish;
mod sample;
mod text_inputs;
mod tokenize;
mod verify;

pub use filtering::Urgency;
pub use plan::DataPlan;
pub use tokenize::WorkShare;
