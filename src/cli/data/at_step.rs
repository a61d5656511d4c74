//! `trainctl data at-step`: prints the documents that some steps trained on.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cli::output::{self, Format};
use crate::cli::project::Selection;
use crate::cli::terminal::Terminal;
use crate::domain::steering::StepRange;
use crate::ops::at_step::{self, Options, StepDocument};

/// How much of a document's text fits in the table.
const CHARACTERS_SHOWN: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// The step as the job logs it, or a range that includes both ends. It may hold up to 100,000 samples
    #[arg(value_name = "FIRST[-LAST]")]
    steps: StepRange,
    /// Show what this attempt read [default: the attempt whose result the run kept]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// A tokenizer.json or its folder, used to decode the text [default: data.tokenizer, or else the job's tokenizer]
    #[arg(long, alias = "tokenizer-model", value_name = "PATH")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let options =
        Options { steps: args.steps.first..=args.steps.last, attempt: args.attempt, tokenizer: args.tokenizer.clone() };
    let documents = at_step::documents(selection, &options, &Terminal)?;
    if args.format.json {
        return output::written(write_json(&documents, BufWriter::new(io::stdout().lock())));
    }
    let here = std::env::current_dir().unwrap_or_default();
    output::table(["STEP", ">TOKENS", "CATEGORY", "SOURCE", "TEXT"], documents.iter().map(|found| cells(found, &here)))
}

/// Writes the array with one entry on each line, so that a million entries are never in memory as text.
fn write_json(documents: &[StepDocument], mut out: impl Write) -> io::Result<()> {
    write!(out, "[")?;
    for (index, document) in documents.iter().enumerate() {
        let comma = if index > 0 { "," } else { "" };
        write!(out, "{comma}\n  {}", escape_control_codes(&serde_json::to_string(document)?))?;
    }
    writeln!(out, "\n]")?;
    out.flush()
}

/// Escapes the control codes that JSON allows in a string, because some terminals act on them.
fn escape_control_codes(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}

/// One row of the table. A path below the folder `here` is shown relative to it.
fn cells(StepDocument { step, part, .. }: &StepDocument, here: &Path) -> [String; 5] {
    let short = |path: &Path| path.strip_prefix(here).unwrap_or(path).display().to_string();
    let source = match (&part.source, part.row) {
        (Some(source), Some(row)) => format!("{}:{row}", short(source)),
        _ => format!("{} document {}", short(&part.prefix), part.document),
    };
    let tokens = format!("{} of {}", part.tokens, part.document_tokens);
    let text: String = one_line(part.text.as_deref().unwrap_or("-")).chars().take(CHARACTERS_SHOWN).collect();
    [step.to_string(), tokens, one_line(part.category.as_deref().unwrap_or("-")), source, text]
}

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
