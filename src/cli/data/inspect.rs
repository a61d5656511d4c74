//! `trainctl data inspect`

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

#[derive(clap::Args)]
pub struct Args {
    /// The path of the .bin and the .idx, with or without the extension
    prefix: PathBuf,
    /// The one to show, counted from 0 [default: the first]
    #[arg(long, value_name = "N")]
    document: Option<u64>,
    /// To decode it, and check the data against [default: the config's data.tokenizer]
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
    #[serde(skip)]
    was_asked_for: bool,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let dataset = Dataset::open(&indexed::prefix_of(&args.prefix))?;
    let summary = dataset.check()?;
    let configured = || {
        let config = project::load(&Project::find(selection).ok()?.config_path, &selection.overrides).ok()?;
        Tokenizer::load(&config.data?.tokenizer?).ok()
    };
    let tokenizer = args.tokenizer.as_deref().map(Tokenizer::load).transpose()?.or_else(configured);
    let mismatch = tokenizer.as_ref().and_then(|tokenizer| datasets::mismatch(&dataset, tokenizer, None));
    let read = |index| {
        let ids = dataset.document(index, u64::MAX).map_err(|error| match user_paths::has_failed(&error) {
            true => error,
            false => error.context(format!("there is no document {index}")),
        })?;
        let known: Vec<u32> = ids.iter().filter_map(|id| u32::try_from(*id).ok()).collect();
        let text = tokenizer.as_ref().and_then(|tokenizer| tokenizer.decode(&known).ok());
        anyhow::Ok(Document { index, ids, text, was_asked_for: args.document.is_some() })
    };
    let document = args.document.or((summary.documents > 0).then_some(0)).map(read).transpose()?;
    args.format.print(&Report { summary, document })?;
    match mismatch {
        Some((true, problem)) => bail!("{problem}"),
        Some((false, doubt)) => output::warn(doubt),
        None => {}
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { prefix, dtype, documents, sequences, tokens, empty_documents, longest_sequence, .. } =
            &self.summary;
        writeln!(f, "{} is whole.", prefix.display())?;
        writeln!(f, "  tokens     {} ({dtype})", text::grouped(*tokens))?;
        writeln!(f, "  documents  {} ({} empty)", text::grouped(*documents), text::grouped(*empty_documents))?;
        write!(
            f,
            "  sequences  {} (the longest has {} tokens)",
            text::grouped(*sequences),
            text::grouped(*longest_sequence)
        )?;
        let Some(Document { index, ids, text, was_asked_for }) = &self.document else { return Ok(()) };
        let more = if ids.len() > IDS_SHOWN { " ..." } else { "" };
        write!(
            f,
            "\nDocument {index} has {}: {:?}{more}",
            text::count(ids.len() as u64, "token"),
            &ids[..ids.len().min(IDS_SHOWN)]
        )?;
        match text {
            Some(text) if *was_asked_for || text.chars().count() <= 1000 => write!(f, "\n{text}"),
            Some(text) => write!(f, "\n{text:.1000}\n(`--document 0` shows all of it.)"),
            None => write!(f, "\n(--tokenizer decodes it.)"),
        }
    }
}
