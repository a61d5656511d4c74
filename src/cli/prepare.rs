//! `trainctl prepare`

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;

use super::before_launch;
use super::console::Console;
use super::output::{self, Format};
use super::project::Selection;
use crate::data::prepare::Part;
use crate::data::{Category, Manifest, Split};
use crate::progress_sink::ProgressSink;
use crate::text;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Convert only the Ith of N shares. Whichever ends last writes the manifest
    #[arg(long, value_name = "I/N")]
    shard: Option<Part>,
    /// Threads that tokenize [default: data.workers, or all cores]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    workers: Option<u16>,
    /// Run the downloads and the [[prepare]] steps, and convert nothing
    #[arg(long, conflicts_with = "shard")]
    steps_only: bool,
    /// Then delete the shards and index caches that no config uses any more
    #[arg(long, conflicts_with_all = ["shard", "steps_only"])]
    clean: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let (console, opened) = (Console::catching_signals()?, before_launch::open(selection, &[])?);
    let has_steps = !opened.snapshot.config.prepare.is_empty() && args.shard.is_none();
    let mut opened = opened.for_work(&console, has_steps)?;
    let (setup, snapshot) = opened.setup(&console);
    let data = &mut snapshot.config.data;
    data.take_if(|_| args.steps_only);
    data.iter_mut().for_each(|data| data.workers = args.workers.map(usize::from).or(data.workers));
    let prepared = setup.prepare(snapshot, args.shard)?;
    if args.clean {
        console.note(&format!("deleted {}", ByteSize(setup.clean(&snapshot.config)?)));
    }
    console.clear();
    match &prepared.manifest {
        manifest if args.format.json => {
            let mut report = manifest.as_ref().map_or(Ok(json!({})), serde_json::to_value)?;
            report["converted_files"] = prepared.converted_files.into();
            report["complete"] = (manifest.is_some() || snapshot.config.data.is_none()).into();
            output::json(&report)
        }
        Some(manifest) => output::print(table(manifest)),
        None if snapshot.config.data.is_some() => {
            output::print("This share is done. The last to end writes the manifest.")
        }
        None => output::print("Everything is up to date, and there is no [data] to convert."),
    }
}

pub fn table(manifest: &Manifest) -> String {
    let held_out = || manifest.prefixes.iter().filter(|prefix| prefix.split == Split::Valid);
    let counts = |prefixes: usize, documents: u64, tokens: u64| [prefixes as u64, documents, tokens].map(text::grouped);
    let row = |category: &Category| {
        let [prefixes, documents, tokens] = counts(category.prefixes, category.documents, category.tokens);
        let name = category.category.as_deref().map_or("(none)".into(), |name| name.replace('\n', " "));
        [
            prefixes,
            documents,
            tokens,
            format!("{:.1}%", 100.0 * category.share),
            format!("{:.2}", category.epochs),
            name,
        ]
    };
    let [prefixes, documents, tokens] = counts(
        held_out().count(),
        held_out().map(|prefix| prefix.documents).sum(),
        held_out().map(|prefix| prefix.tokens).sum(),
    );
    let validation = held_out()
        .next()
        .map(|_| [prefixes, documents, tokens, String::new(), String::new(), "(validation)".to_owned()]);
    let headings = [">PREFIXES", ">DOCUMENTS", ">TOKENS", ">SHARE", ">EPOCHS", "CATEGORY"];
    let length = match manifest.train_tokens {
        Some(tokens) => format!("Epochs are for a run of {} tokens.", text::grouped(tokens)),
        None => "Epochs are for a run as long as the data; data.train_tokens gives another length.".to_owned(),
    };
    format!("{}\n{length}", output::tabulate(headings, manifest.categories.iter().map(row).chain(validation)))
}
