//! `trainctl data download`

use std::path::PathBuf;

use anyhow::{Result, bail};
use bytesize::ByteSize;

use crate::cli::console::Console;
use crate::cli::output::{self, Format};
use crate::config::{DownloadConfig, ShardRanges};
use crate::data::download::{self, Fetched};
use crate::error::Refusal;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// An address such as 'https://host/c4.{00000..01023}.json.gz', or a Hugging Face dataset such as allenai/c4
    source: String,
    /// Files of the dataset: a glob, or a name with a range [default: all]
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// The dataset's branch, tag or commit [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// Only these numbers of the range, or these places among the files that match, as in 0-49
    #[arg(long, value_name = "RANGE")]
    shards: Option<ShardRanges>,
    #[arg(short, long, alias = "local-dir", value_name = "DIR", default_value = ".")]
    output: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    let repo = args
        .source
        .strip_prefix("hf://datasets/")
        .or(Some(args.source.as_str()).filter(|source| !source.contains("://")));
    // `owner/name/en/*` has a pattern in it.
    let split = repo.and_then(|repo| repo.match_indices('/').nth(1).map(|(at, _)| (&repo[..at], &repo[at + 1..])));
    let wanted = DownloadConfig {
        url: repo.is_none().then(|| args.source.clone()),
        repo: split.map(|(repo, _)| repo).or(repo).map(str::to_owned),
        include: args
            .include
            .iter()
            .cloned()
            .chain(split.map(|(_, pattern)| pattern.to_owned()).filter(|pattern| !pattern.is_empty()))
            .collect(),
        revision: args.revision.clone(),
        shards: args.shards.clone(),
        output: args.output.clone(),
    };
    if let Some(problem) = wanted.problems().next() {
        bail!(Refusal::Usage(problem.to_owned()));
    }
    let fetched = download::fetch(&wanted, &Console::catching_signals()?)?;
    if args.format.json {
        return output::json(&fetched);
    }
    let Fetched { output, files, downloaded, bytes } = fetched;
    output::print(format_args!(
        "{} has {} ({}), {downloaded} of them new.",
        output.display(),
        text::count(files, "file"),
        ByteSize(bytes)
    ))
}
