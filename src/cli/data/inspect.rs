//! `trainctl data inspect`: checks an indexed dataset, and prints its statistics and one document.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::Serialize;

use crate::cli::output::{self, Format};
use crate::cli::project::{self, Project, Selection};
use crate::data::indexed::{self, Dataset, Summary};
use crate::data::{Tokenizer, user_paths};
use crate::prelaunch::checks::datasets;
use crate::text;

const IDS_SHOWN: usize = 24;
/// How much text is printed of a document that the user did not ask for by number.
const CHARACTERS_SHOWN: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// The dataset: the path of its .bin or .idx file, with or without the extension
    prefix: PathBuf,
    /// The document to show, counted from 0. Its text is then printed in full [default: the start of document 0]
    #[arg(long, value_name = "N")]
    document: Option<u64>,
    /// A tokenizer.json or its folder, used to decode the document and to check that the data matches it [default: the
    /// config's data.tokenizer, if there is one]
    #[arg(long, alias = "tokenizer-model", value_name = "PATH")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    summary: Summary,
    document: Option<Document>,
}

#[derive(Serialize)]
struct Document {
    index: u64,
    ids: Vec<i64>,
    text: Option<String>,
    /// The user chose this document with `--document`.
    #[serde(skip)]
    is_requested: bool,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let dataset = Dataset::open(&indexed::prefix_of(&args.prefix))?;
    let summary = dataset.check()?;
    let tokenizer = match &args.tokenizer {
        Some(path) => Some(Tokenizer::load(path)?),
        None => configured_tokenizer(selection),
    };
    let mismatch = tokenizer.as_ref().and_then(|tokenizer| datasets::tokenizer_mismatch(&dataset, tokenizer, None));
    let document = if args.document.is_some() || summary.documents > 0 {
        Some(read_document(&dataset, args.document, tokenizer.as_ref())?)
    } else {
        None
    };
    args.format.print(&Report { summary, document })?;
    match mismatch {
        Some((true, problem)) => bail!("{problem}"),
        Some((false, doubt)) => output::warn(doubt),
        None => {}
    }
    Ok(())
}

/// Loads the tokenizer of the nearest config. This command needs no config, so any failure gives `None`.
fn configured_tokenizer(selection: &Selection) -> Option<Tokenizer> {
    let config = project::load(&Project::find(selection).ok()?.config_path, &selection.overrides).ok()?;
    Tokenizer::load(&config.data?.tokenizer?).ok()
}

/// Reads the `requested` document, or else the first, and decodes it if there is a tokenizer.
fn read_document(dataset: &Dataset, requested: Option<u64>, tokenizer: Option<&Tokenizer>) -> Result<Document> {
    let index = requested.unwrap_or(0);
    let ids = match dataset.document(index, u64::MAX) {
        Err(error) if !user_paths::is_read_failure(&error) => {
            return Err(error.context(format!("there is no document {index}")));
        }
        result => result?,
    };
    let valid_ids: Vec<u32> = ids.iter().filter_map(|id| u32::try_from(*id).ok()).collect();
    let text = tokenizer.and_then(|tokenizer| tokenizer.decode(&valid_ids).ok());
    Ok(Document { index, ids, text, is_requested: requested.is_some() })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { prefix, dtype, documents, sequences, tokens, empty_documents, longest_sequence, .. } =
            &self.summary;
        writeln!(f, "{} passed the check: its .idx is valid, and matches the size of its .bin.", prefix.display())?;
        writeln!(f, "  tokens     {} ({dtype})", text::with_thousands_separators(*tokens))?;
        writeln!(
            f,
            "  documents  {} ({} empty)",
            text::with_thousands_separators(*documents),
            text::with_thousands_separators(*empty_documents)
        )?;
        write!(
            f,
            "  sequences  {} (the longest has {} tokens)",
            text::with_thousands_separators(*sequences),
            text::with_thousands_separators(*longest_sequence)
        )?;
        let Some(Document { index, ids, text, is_requested }) = &self.document else { return Ok(()) };
        let more = if ids.len() > IDS_SHOWN { " ..." } else { "" };
        write!(
            f,
            "\nDocument {index} has {}: {:?}{more}",
            text::pluralize(ids.len() as u64, "token"),
            &ids[..ids.len().min(IDS_SHOWN)]
        )?;
        match text {
            Some(text) if *is_requested || text.chars().count() <= CHARACTERS_SHOWN => write!(f, "\n{text}"),
            Some(text) => write!(f, "\n{text:.CHARACTERS_SHOWN$}\n(`--document 0` shows all of it.)"),
            None => write!(f, "\n(Add --tokenizer to see its text.)"),
        }
    }
}
