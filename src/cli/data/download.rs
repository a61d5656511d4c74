//! `trainctl data download`: does what a `[[download]]` table does, from the command line.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bytesize::ByteSize;

use crate::cli::console::Console;
use crate::cli::output::{self, Format};
use crate::config::{DownloadConfig, ShardRanges};
use crate::data::download::{self, DownloadSummary};
use crate::error::ExitError;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// A URL such as 'https://host/c4.{00000..01023}.json.gz', or a Hugging Face dataset such as allenai/c4
    source: String,
    /// The files to take from a Hugging Face dataset: a glob, a folder, or a name with a range in braces. It can be
    /// repeated [default: all files]
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// The branch, tag or commit of a Hugging Face dataset [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// The shards to take, such as 0-49. These are numbers from the range in braces, values for {shard}, or positions
    /// among a glob's matches, counted from 0 [default: all]
    #[arg(long, value_name = "RANGE")]
    shards: Option<ShardRanges>,
    /// The folder to download into
    #[arg(short, long, alias = "local-dir", value_name = "DIR", default_value = ".")]
    output: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Args {
    fn to_config(&self) -> DownloadConfig {
        let mut config = DownloadConfig {
            url: None,
            repo: None,
            include: self.include.clone(),
            revision: self.revision.clone(),
            shards: self.shards.clone(),
            output: self.output.clone(),
        };
        let dataset = match self.source.strip_prefix("hf://datasets/") {
            Some(dataset) => dataset,
            None if self.source.contains("://") => return DownloadConfig { url: Some(self.source.clone()), ..config },
            None => &self.source,
        };
        // Anything after `owner/name/` is a pattern, as in `allenai/c4/en/*`.
        let (repo, pattern) = match dataset.match_indices('/').nth(1) {
            Some((slash, _)) => (&dataset[..slash], &dataset[slash + 1..]),
            None => (dataset, ""),
        };
        config.repo = Some(repo.to_owned());
        if !pattern.is_empty() {
            config.include.push(pattern.to_owned());
        }
        config
    }
}

pub fn run(args: &Args) -> Result<()> {
    let config = args.to_config();
    if let Some(problem) = config.problems().next() {
        bail!(ExitError::Usage(problem.to_owned()));
    }
    let fetched = download::fetch(&config, &Console::catching_signals()?)?;
    if args.format.json {
        return output::json(&fetched);
    }
    let DownloadSummary { output, files, downloaded, bytes } = fetched;
    output::print(format_args!(
        "{} has {} ({}), {downloaded} of them new.",
        output.display(),
        text::pluralize(files, "file"),
        ByteSize(bytes)
    ))
}
