//! `trainctl data tokenize`

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use crate::cli::console::Console;
use crate::cli::output::Format;
use crate::data::convert::{self, Conversion, Converted, Output, Settings};
use crate::data::indexed::{self, Writer};
use crate::data::{StagingDir, Tokenizer, sources, user_paths};
use crate::error::Refusal;
use crate::progress_sink::ProgressSink;
use crate::sys::holders;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// Parquet, JSON Lines, .gz or .zst: files, folders or globs, taken in order
    #[arg(long, required = true, num_args = 1..)]
    input: Vec<PathBuf>,
    /// The files are PREFIX_KEY_document.bin and .idx
    #[arg(long, value_name = "PREFIX")]
    output_prefix: PathBuf,
    #[arg(long, default_value = "HuggingFaceTokenizer")]
    tokenizer_type: String,
    /// A tokenizer.json, or its folder
    #[arg(long, alias = "tokenizer", value_name = "PATH")]
    tokenizer_model: PathBuf,
    /// The columns to convert, each into a dataset of its own
    #[arg(long, num_args = 1.., default_value = "text", value_name = "KEY")]
    json_keys: Vec<String>,
    /// End each document with the tokenizer's end token
    #[arg(long)]
    append_eod: bool,
    /// That token, where the tokenizer's config names none
    #[arg(long, value_name = "TOKEN")]
    eod_token: Option<String>,
    /// Leave out what the tokenizer adds around each text, such as BOS
    #[arg(long)]
    tokenizer_hf_no_include_special_tokens: bool,
    /// Skip and count rows that are not valid, or have no text
    #[arg(long)]
    skip_bad_rows: bool,
    /// [default: all cores]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    workers: Option<u16>,
    /// Accepted from old scripts. They change nothing in the result.
    #[arg(long, hide = true, alias = "chunk-size", overrides_with = "log_interval")]
    log_interval: Option<u64>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    datasets: Vec<Dataset>,
    skipped_rows: u64,
    seconds: f64,
}

#[derive(Serialize)]
struct Dataset {
    prefix: PathBuf,
    documents: u64,
    tokens: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let (began, console) = (Instant::now(), Console::catching_signals()?);
    if args.tokenizer_type != "HuggingFaceTokenizer" {
        bail!(Refusal::Usage(format!(
            "{} is not supported; use HuggingFaceTokenizer, with its tokenizer.json",
            args.tokenizer_type
        )));
    }
    if args.json_keys.iter().enumerate().any(|(index, key)| key.contains('/') || args.json_keys[..index].contains(key))
    {
        bail!(Refusal::Usage("each of --json-keys names a file, so they must differ and have no slash".to_owned()));
    }
    let mut files = Vec::new();
    for input in &args.input {
        let found = sources::data_files(input, None)?;
        found.empty_folders.iter().take(1).for_each(|folder| console.warn(&format!("{} is empty", folder.display())));
        found
            .left_out
            .iter()
            .take(1)
            .for_each(|file| console.warn(&format!("left out {}; name it, if it is data", file.display())));
        files.extend(found.files);
    }
    let prefix_of = |key: &String| PathBuf::from(format!("{}_{key}_document", args.output_prefix.display()));
    let prefixes: Vec<PathBuf> = args.json_keys.iter().map(prefix_of).collect();
    refuse_under_a_reader(&prefixes)?;
    let tokenizer = Tokenizer::load(&args.tokenizer_model)?;
    let staging = claim(&prefixes[0])?;
    let settings = Settings {
        tokenizer: &tokenizer,
        dtype: tokenizer.dtype(),
        with_template: !args.tokenizer_hf_no_include_special_tokens,
        eod: args.append_eod.then(|| tokenizer.eod(args.eod_token.as_deref(), "--eod-token")).transpose()?,
        skip_bad_rows: args.skip_bad_rows,
        skip_option: "--skip-bad-rows",
        workers: args.workers.map(usize::from),
        staging: staging.path(),
        with_digest: false,
    };

    let (job, done) =
        (Conversion { files, text_columns: args.json_keys.clone(), category_column: None }, Mutex::new(None));
    let keep = |_, converted| {
        *done.lock().unwrap_or_else(PoisonError::into_inner) = Some(converted);
        Ok(())
    };
    convert::convert(&[job], &settings, &console, &keep)?;
    let done: Option<Converted> = done.into_inner().unwrap_or_else(PoisonError::into_inner);
    let Converted { mut outputs, skipped_rows, first_skipped } = done.context("nothing was converted")?;
    if outputs.is_empty() {
        bail!("the input has no text, so nothing was written; check --input");
    }
    refuse_under_a_reader(&prefixes)?;
    let mut datasets = Vec::new();
    for (column, prefix) in prefixes.into_iter().enumerate() {
        let empty = || Writer::new(staging.path(), settings.dtype, false)?.finish();
        let written = outputs.remove(&Output { column, category: None }).map_or_else(empty, Ok)?;
        let (documents, tokens) = (written.documents, written.tokens);
        written.replace(&prefix).with_context(|| format!("cannot write {}", prefix.display()))?;
        datasets.push(Dataset { prefix, documents, tokens });
    }
    first_skipped.iter().for_each(|first| {
        console.warn(&format!("skipped {}, the first at {first}", text::count(skipped_rows, "bad row")))
    });
    console.clear();
    // Taking it apart takes a while, and the process is about to end.
    std::mem::forget(tokenizer);
    args.format.print(&Report { datasets, skipped_rows, seconds: began.elapsed().as_secs_f64() })
}

/// A folder beside the output, which the next run clears if this one is killed.
fn claim(prefix: &Path) -> Result<StagingDir> {
    let home = prefix.with_file_name(format!(".{}.part", prefix.file_name().unwrap_or_default().display()));
    let staging = StagingDir::open(&home)?;
    if let Some(other) = staging.others()?.first() {
        let (who, way_out) = (other.who(), other.way_out());
        bail!("{who} is writing {} too; choose another --output-prefix, or {way_out}", prefix.display());
    }
    Ok(staging)
}

fn refuse_under_a_reader(prefixes: &[PathBuf]) -> Result<()> {
    let files = prefixes.iter().flat_map(|prefix| indexed::files_of(prefix));
    let files = files.filter_map(|file| user_paths::with(&file, Path::canonicalize).transpose());
    let files = files.collect::<Result<Vec<PathBuf>, _>>()?;
    match holders::reader_of(&files) {
        Some((reader, file)) => bail!("{reader} is reading {}; choose another --output-prefix", file.display()),
        None => Ok(()),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Dataset { prefix, documents, tokens } in &self.datasets {
            writeln!(
                f,
                "{}: {} documents, {} tokens",
                prefix.display(),
                text::grouped(*documents),
                text::grouped(*tokens)
            )?;
        }
        write!(f, "Done in {:.1}s.", self.seconds)
    }
}
