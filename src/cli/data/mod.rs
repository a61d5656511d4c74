//! `trainctl data`: the commands that download, tokenize and inspect data, and that find a step's documents.

mod at_step;
mod download;
mod inspect;
mod tokenize;

use anyhow::Result;

use super::project::Selection;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Tokenize text into Megatron's .bin and .idx files
    ///
    /// It takes the main options of Megatron's preprocess_data.py, and writes the same bytes. It refuses to replace a
    /// dataset that a process is reading.
    Tokenize(tokenize::Args),
    /// Check an indexed dataset, summarize it, and show one of its documents
    ///
    /// It checks the whole .idx file and the size of the .bin file. It exits 1 if they are inconsistent, or if the data
    /// is certain not to match the tokenizer.
    Inspect(inspect::Args),
    /// Download a numbered series of files, or the files of a Hugging Face dataset
    ///
    /// Running it again resumes an interrupted download. Sizes are verified, but checksums are not. Set HF_ENDPOINT to
    /// use a mirror, and HF_TOKEN for a gated or private dataset.
    Download(download::Args),
    /// Show the documents that a step trained on, with their source files and rows
    ///
    /// It works for Megatron-Bridge and Megatron-LM, whether the run is live or stopped, and also for steps that are
    /// not trained yet. Rows count from 1, and in JSON Lines a row is a line of the file. Only the shards that
    /// `trainctl prepare` wrote have rows. For other data, it shows the prefix and the document.
    AtStep(at_step::Args),
}

pub fn run(selection: &Selection, command: &Command) -> Result<()> {
    match command {
        Command::Tokenize(args) => tokenize::run(args),
        Command::Inspect(args) => inspect::run(selection, args),
        Command::Download(args) => download::run(args),
        Command::AtStep(args) => at_step::run(selection, args),
    }
}
