//! `trainctl checkpoints verify`

use anyhow::{Result, bail};

use super::list::{self, Checksums, Row};
use super::{Access, open, with_progress};
use crate::checkpoint::checksums::{self, Pass, Verdict};
use crate::checkpoint::{CatalogEntry, CheckpointFolder, HashOptions};
use crate::cli::output::Format;
use crate::cli::project::Selection;
use crate::domain::health::{Exclusion, Health};
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// The steps to check [default: all]
    #[arg(value_name = "STEP")]
    steps: Vec<u64>,
    /// Read every byte against its checksums, and record them where there are none
    #[arg(long)]
    deep: bool,
    /// Take these steps' bytes as right, after an edit of your own, and record their checksums anew
    #[arg(long, requires = "steps")]
    accept: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let pass = if args.accept { Some(Pass::RecordAnew) } else { args.deep.then_some(Pass::Compare) };
    let opened = open(selection, if pass.is_some() { Access::Write } else { Access::Read })?;
    opened.note_a_move();
    let (manager, catalog) = (&opened.manager, opened.manager.catalog()?);
    let dir = manager.folder.dir.display();
    if let Some(step) = args.steps.iter().find(|step| !catalog.entries.iter().any(|entry| entry.found.step == **step)) {
        bail!("{dir} has no checkpoint of step {step}; see `trainctl checkpoints list`");
    }
    let chosen = catalog.entries.iter().filter(|entry| args.steps.is_empty() || args.steps.contains(&entry.found.step));
    let (mut damaged, mut errors) = (Vec::new(), Vec::new());
    let rows: Vec<Row> = with_progress(false, false, |hash_options| {
        let check = |entry: &CatalogEntry| {
            let mut row = Row::of(entry);
            errors.extend(pass.and_then(|pass| read(&manager.folder, entry, pass, hash_options, &mut row).err()));
            errors.extend(entry.flaw.as_ref().and_then(crate::checkpoint::flaw::failed_read).map(anyhow::Error::new));
            let is_damaged = matches!(row.health, Health::Incomplete | Health::Corrupt);
            damaged.extend((is_damaged && entry.facts.exclusion != Some(Exclusion::Unrecognised)).then_some(row.step));
            row
        };
        chosen.map(check).collect()
    });
    list::show(manager, &catalog, &rows, &args.format)?;

    let damage = (!damaged.is_empty()).then(|| {
        format!(
            "not good: {}. `trainctl start` resumes from the newest good checkpoint by itself",
            text::steps(&damaged)
        )
    });
    let problems: Vec<String> =
        errors.iter().map(|error| format!("{error:#}")).chain(damage).chain(opened.missing(&catalog)).collect();
    if problems.is_empty() { Ok(()) } else { bail!("{}", problems.join("\n")) }
}

fn read(
    folder: &CheckpointFolder,
    entry: &CatalogEntry,
    pass: Pass,
    hash_options: HashOptions<'_>,
    row: &mut Row,
) -> Result<()> {
    // One that a pass found corrupt may have been restored since.
    let is_worth_reading = entry.is_finished() || entry.has_checksums && entry.facts.health == Health::Corrupt;
    if !is_worth_reading {
        return Ok(());
    }
    (row.health, row.problem, row.checksums) = match checksums::deep_pass(folder, &entry.found, pass, hash_options)? {
        Verdict::Intact => (Health::Complete, None, Some(Checksums::Matched)),
        Verdict::Recorded => (Health::Complete, None, Some(Checksums::Recorded)),
        Verdict::Damaged(why) => (Health::Corrupt, Some(why), row.checksums),
        Verdict::Changing => {
            (Health::Writing, Some("it changed or was removed while it was read".to_owned()), row.checksums)
        }
    };
    Ok(())
}
