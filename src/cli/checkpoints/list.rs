//! `trainctl checkpoints list`

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use jiff::Timestamp;
use serde::Serialize;

use super::{Access, open};
use crate::checkpoint::aside::{self, Cause};
use crate::checkpoint::manager::CheckpointManager;
use crate::checkpoint::{Catalog, CatalogEntry, CheckpointFolder, CheckpointKind};
use crate::cli::output::{self, Format};
use crate::cli::project::Selection;
use crate::domain::health::Health;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Show what a launch or a rollback has set aside instead
    #[arg(long)]
    set_aside: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
pub struct Row {
    pub step: u64,
    path: PathBuf,
    bytes: u64,
    pub health: Health,
    suspect: bool,
    pub problem: Option<String>,
    kind: CheckpointKind,
    saved_at: Option<Timestamp>,
    tracked: bool,
    pinned: bool,
    from_a_stop: bool,
    validation_loss: Option<f64>,
    pub checksums: Option<Checksums>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Checksums {
    Stored,
    /// By this command, as is the next.
    Recorded,
    Matched,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let opened = open(selection, Access::Read)?;
    opened.note_a_move();
    if args.set_aside {
        return list_set_aside(&opened.manager.folder, &args.format);
    }
    let catalog = opened.manager.catalog()?;
    show(&opened.manager, &catalog, &catalog.entries.iter().map(Row::of).collect::<Vec<_>>(), &args.format)
}

pub fn show(manager: &CheckpointManager, catalog: &Catalog, rows: &[Row], format: &Format) -> Result<()> {
    if format.json {
        output::json(&rows)?;
    } else if rows.is_empty() {
        output::print(format_args!("{} has no checkpoints.", manager.folder.dir.display()))?;
    } else {
        output::table([">STEP", "HEALTH", ">SIZE", "SAVED", "NOTES"], rows.iter().map(Row::cells))?;
    }
    manager.tracker_warning(catalog).into_iter().for_each(output::warn);
    Ok(())
}

impl Row {
    pub fn of(entry: &CatalogEntry) -> Self {
        let CatalogEntry { found, facts, .. } = entry;
        Self {
            step: found.step,
            path: found.path.clone(),
            bytes: facts.bytes,
            health: facts.health,
            suspect: entry.suspect,
            problem: entry.problem().filter(|_| facts.health != Health::Writing),
            kind: found.kind,
            saved_at: entry.saved_at,
            tracked: facts.tracked,
            pinned: facts.pinned,
            from_a_stop: facts.from_a_stop,
            validation_loss: facts.validation_loss,
            checksums: entry.has_checksums.then_some(Checksums::Stored),
        }
    }

    fn cells(&self) -> [String; 5] {
        let marks = [
            (self.kind == CheckpointKind::Release, "release"),
            (self.kind == CheckpointKind::NonPersistent, "non-persistent"),
            (self.tracked, "tracked"),
            (self.pinned, "pinned"),
            (self.from_a_stop, "from a stop"),
            (self.suspect, "suspect: the loss was bad"),
            (self.checksums == Some(Checksums::Recorded), "checksums recorded"),
            (self.checksums == Some(Checksums::Matched), "checksums match"),
            (self.checksums.is_none() && self.health == Health::Complete, "no checksums"),
        ];
        let marks = marks.into_iter().filter(|(holds, _)| *holds).map(|(_, mark)| mark.to_owned());
        let loss = self.validation_loss.map(|loss| format!("validation loss {loss:.4}"));
        let notes: Vec<String> = marks.chain(loss).chain(self.problem.clone()).collect();
        let saved = self.saved_at.map(output::local_time).unwrap_or_default();
        [self.step.to_string(), self.health.to_string(), ByteSize(self.bytes).to_string(), saved, notes.join(", ")]
    }
}

#[derive(Serialize)]
struct SetAside {
    batch: u64,
    step: u64,
    path: PathBuf,
    bytes: u64,
    cause: Cause,
    problem: Option<String>,
    pinned: bool,
    set_aside_at: Timestamp,
}

fn list_set_aside(folder: &CheckpointFolder, format: &Format) -> Result<()> {
    let batches = aside::batches(folder)?;
    let items = batches.iter().flat_map(|batch| batch.items.iter().map(move |item| (batch, item)));
    let rows: Vec<SetAside> = items
        .map(|(batch, item)| {
            Ok(SetAside {
                batch: batch.number,
                step: item.step,
                path: batch.path_of(item),
                bytes: item.bytes,
                cause: batch.cause,
                problem: item.problem.clone(),
                pinned: batch.is_pinned(item)?,
                set_aside_at: batch.at,
            })
        })
        .collect::<Result<_>>()?;
    let cells = |row: &SetAside| {
        let notes = [
            Some(format!("{:?}", row.cause).to_lowercase()),
            row.problem.clone(),
            row.pinned.then(|| "pinned".to_owned()),
        ];
        let notes = notes.into_iter().flatten().collect::<Vec<_>>().join(", ");
        [
            row.batch.to_string(),
            row.step.to_string(),
            ByteSize(row.bytes).to_string(),
            output::local_time(row.set_aside_at),
            notes,
        ]
    };
    match rows.is_empty() {
        _ if format.json => output::json(&rows),
        true => output::print("Nothing is set aside."),
        false => output::table([">BATCH", ">STEP", ">SIZE", "SET ASIDE", "WHY"], rows.iter().map(cells)),
    }
}
