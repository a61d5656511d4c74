//! `trainctl data tokenize`: a replacement for Megatron's `preprocess_data.py`, with the same flags and output.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use crate::cli::console::Console;
use crate::cli::output::Format;
use crate::data::convert::{self, Conversion, ConvertOptions, Converted, Oddities, OutputKey};
use crate::data::download::hub_tokenizer;
use crate::data::indexed::{self, Writer};
use crate::data::{StagingDir, Tokenizer, sources, user_paths};
use crate::error::ExitError;
use crate::progress_sink::ProgressSink;
use crate::sys::holders;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// The files, folders or globs to read, in order. Files are Parquet, Arrow, JSON Lines, CSV or plain text, and may
    /// be compressed. `-` reads JSON Lines from standard input
    #[arg(long, required = true, num_args = 1..)]
    input: Vec<PathBuf>,
    /// Where to write. Each KEY of --json-keys gives PREFIX_KEY_document.bin and PREFIX_KEY_document.idx
    #[arg(long, value_name = "PREFIX")]
    output_prefix: PathBuf,
    /// The kind of tokenizer. Only HuggingFaceTokenizer is supported
    #[arg(long, default_value = "HuggingFaceTokenizer")]
    tokenizer_type: String,
    /// The tokenizer: a tokenizer.json, the folder that holds it, or a model's id on the Hugging Face Hub
    #[arg(long, alias = "tokenizer", value_name = "PATH")]
    tokenizer_model: PathBuf,
    /// The columns to tokenize, each into a dataset of its own. A name such as meta.title refers to a nested field
    #[arg(long, num_args = 1.., default_value = "text", value_name = "KEY")]
    json_keys: Vec<String>,
    /// Append the end-of-document token to each document
    #[arg(long)]
    append_eod: bool,
    /// The token that --append-eod appends [default: the eos_token of the tokenizer's config]
    #[arg(long, value_name = "TOKEN")]
    eod_token: Option<String>,
    /// Leave out the tokens that the tokenizer adds around each text, such as BOS
    #[arg(long)]
    tokenizer_hf_no_include_special_tokens: bool,
    /// Skip and count rows that are invalid or have no text, instead of stopping at the first
    #[arg(long)]
    skip_bad_rows: bool,
    /// The number of threads. The output does not depend on it [default: one for each core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    workers: Option<u16>,
    /// Accepted so that existing scripts keep working, and ignored
    #[arg(long, hide = true, alias = "chunk-size", overrides_with = "log_interval")]
    log_interval: Option<u64>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    datasets: Vec<WrittenDataset>,
    skipped_rows: u64,
    /// The library that tokenized.
    engine: &'static str,
    #[serde(flatten)]
    oddities: Oddities,
    seconds: f64,
}

#[derive(Serialize)]
struct WrittenDataset {
    prefix: PathBuf,
    documents: u64,
    tokens: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let began = Instant::now();
    let console = Console::catching_signals()?;
    check_args(args)?;
    let files = find_input_files(args, &console)?;
    let prefix_of = |key: &String| PathBuf::from(format!("{}_{key}_document", args.output_prefix.display()));
    let prefixes: Vec<PathBuf> = args.json_keys.iter().map(prefix_of).collect();
    check_not_being_read(&prefixes)?;
    let tokenizer = load_tokenizer(&args.tokenizer_model, &console)?;
    if let Some(note) = tokenizer.slowness() {
        console.note(&note);
    }
    let staging = open_staging(&prefixes[0])?;
    let options = ConvertOptions {
        tokenizer: &tokenizer,
        dtype: tokenizer.dtype(),
        add_special_tokens: !args.tokenizer_hf_no_include_special_tokens,
        eod: if args.append_eod { Some(tokenizer.eod_id(args.eod_token.as_deref(), "--eod-token")?) } else { None },
        skip_bad_rows: args.skip_bad_rows,
        skip_option: "--skip-bad-rows",
        text_option: "--json-keys",
        workers: args.workers.map(usize::from),
        staging: staging.path(),
        with_digest: false,
        with_source_rows: false,
    };

    let conversion = Conversion { files, text_columns: args.json_keys.clone(), category_column: None };
    let Converted { mut outputs, skipped_rows, first_skipped, oddities, .. } =
        convert_one(conversion, &options, &console)?;
    if outputs.is_empty() {
        bail!("the input has no text, so nothing was written; check --input");
    }
    // A job may have started on the old datasets in the meantime.
    check_not_being_read(&prefixes)?;
    let mut datasets = Vec::new();
    for (column, prefix) in prefixes.into_iter().enumerate() {
        let staged = match outputs.remove(&OutputKey { column, category: None }) {
            Some(staged) => staged,
            None => Writer::new(staging.path(), options.dtype, false)?.finish()?,
        };
        let dataset = WrittenDataset { prefix, documents: staged.documents, tokens: staged.tokens };
        staged.replace(&dataset.prefix).with_context(|| format!("cannot write {}", dataset.prefix.display()))?;
        datasets.push(dataset);
    }
    if let Some(first) = first_skipped {
        console.warn(&format!("skipped {}, the first at {first}", text::pluralize(skipped_rows, "bad row")));
    }
    oddities.warnings().iter().for_each(|warning| console.warn(warning));
    console.clear();
    let engine = tokenizer.engine_name();
    // Freeing the tokenizer takes a while, and the process is about to exit.
    std::mem::forget(tokenizer);
    args.format.print(&Report { datasets, skipped_rows, engine, oddities, seconds: began.elapsed().as_secs_f64() })
}

fn load_tokenizer(name: &Path, sink: &dyn ProgressSink) -> Result<Tokenizer> {
    let Some(id) = hub_tokenizer::model_id(name, &std::env::current_dir()?) else { return Tokenizer::load(name) };
    let folder = tempfile::tempdir()?;
    hub_tokenizer::fetch(id, folder.path(), sink)?;
    Tokenizer::load(folder.path())
}

fn check_args(args: &Args) -> Result<()> {
    if args.tokenizer_type != "HuggingFaceTokenizer" {
        bail!(ExitError::Usage(format!(
            "{} is not supported; use HuggingFaceTokenizer, with its tokenizer.json",
            args.tokenizer_type
        )));
    }
    for (index, key) in args.json_keys.iter().enumerate() {
        if key.contains('/') || args.json_keys[..index].contains(key) {
            bail!(ExitError::Usage(
                "each of --json-keys becomes part of a file name, so the keys must differ and contain no slash"
                    .to_owned()
            ));
        }
    }
    Ok(())
}

fn find_input_files(args: &Args, sink: &dyn ProgressSink) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for input in &args.input {
        let input = if input == "-" { Path::new("/dev/stdin") } else { input };
        let mut found = sources::data_files(input, None)?;
        found.remove_evaluation_splits();
        if let Some(folder) = found.empty_folders.first() {
            sink.warn(&format!("{} is empty", folder.display()));
        }
        if !found.left_out.is_empty() {
            sink.warn(&format!("left out {}; if that is data, name it in --input", sources::describe(&found.left_out)));
        }
        if !found.evaluation_splits.is_empty() {
            let files = sources::describe(&found.evaluation_splits);
            sink.warn(&format!("left out {files}, as test or validation data; to include that, name it in --input"));
        }
        files.extend(found.files);
    }
    Ok(files)
}

fn convert_one(conversion: Conversion, options: &ConvertOptions<'_>, sink: &dyn ProgressSink) -> Result<Converted> {
    let result = Mutex::new(None);
    let keep_result = |_, converted| {
        *result.lock().unwrap_or_else(PoisonError::into_inner) = Some(converted);
        Ok(())
    };
    convert::convert(&[conversion], options, sink, &keep_result)?;
    result.into_inner().unwrap_or_else(PoisonError::into_inner).context("nothing was converted")
}

/// Creates a staging folder next to `prefix`, and fails if another process is writing the same dataset. If this process
/// is killed, the next one removes the folder.
fn open_staging(prefix: &Path) -> Result<StagingDir> {
    let parent_dir = prefix.with_file_name(format!(".{}.part", prefix.file_name().unwrap_or_default().display()));
    let staging = StagingDir::open(&parent_dir)?;
    if let Some(other) = staging.others()?.first() {
        let who = other.describe();
        let remedy = other.remedy();
        bail!("{who} is writing {} too; choose another --output-prefix, or {remedy}", prefix.display());
    }
    Ok(staging)
}

/// Fails if a process is reading one of these datasets.
fn check_not_being_read(prefixes: &[PathBuf]) -> Result<()> {
    let mut files = Vec::new();
    for file in prefixes.iter().flat_map(|prefix| indexed::files_of(prefix)) {
        if let Some(existing) = user_paths::read_with(&file, Path::canonicalize)? {
            files.push(existing);
        }
    }
    match holders::process_using(&files) {
        Some((reader, file)) => bail!("{reader} is reading {}; choose another --output-prefix", file.display()),
        None => Ok(()),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for WrittenDataset { prefix, documents, tokens } in &self.datasets {
            writeln!(
                f,
                "{}: {} documents, {} tokens",
                prefix.display(),
                text::with_thousands_separators(*documents),
                text::with_thousands_separators(*tokens)
            )?;
        }
        write!(f, "Done in {:.1}s, with {}.", self.seconds, self.engine)
    }
}
