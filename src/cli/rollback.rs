//! `trainctl rollback`

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::checkpoints::{self, Access, Opened};
use super::output::Format;
use super::project::Selection;
use super::request;
use crate::checkpoint::aside::Batch;
use crate::checkpoint::rollback::{self, Moved};
use crate::control::client;
use crate::domain::framework;
use crate::domain::run::{Command, Reply};
use crate::error::Refusal;
use crate::prelaunch::checks;
use crate::store::owner::{self, Owner};
use crate::sys::procfs::{self, ProcessId};
use crate::sys::reading;
use crate::{runtime, sys, text};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("direction").required(true))]
pub struct Args {
    /// The step to resume from. Later checkpoints are set aside
    #[arg(long, value_name = "STEP", group = "direction")]
    to: Option<u64>,
    /// Put back what the last rollback or --fresh set aside, or a batch of `checkpoints list --set-aside`
    #[arg(long, value_name = "BATCH", group = "direction")]
    undo: Option<Option<u64>>,
    /// Go ahead although a job that trainctl did not launch uses this folder
    #[arg(long)]
    ignore_other_jobs: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    step: Option<u64>,
    checkpoint: Option<PathBuf>,
    set_aside: Vec<u64>,
    batch: Option<u64>,
    put_back: Vec<u64>,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let opened = checkpoints::open(selection, Access::Write)?;
    let Opened { manager, store, view, .. } = &opened;
    opened.note_a_move();
    request::refuse_on_another_host(view)?;
    let is_active = || Refusal::WrongState("the run is active; stop it first with `trainctl graceful-stop`".to_owned());
    if view.phase().is_active() {
        bail!(is_active());
    }
    if !reading::of(&manager.folder.dir, |dir| dir.metadata()).known()?.is_some_and(|dir| dir.is_dir()) {
        bail!("{} does not exist; correct checkpoints.dir, or mount its disk", manager.folder.dir.display());
    }
    if let Some(job) = checks::find_other_jobs(store, &manager.config).pop().filter(|_| !args.ignore_other_jobs) {
        bail!(Refusal::WrongState(job));
    }
    // An end that no supervisor saw must be judged by the checkpoints as the job left them.
    if view.unsettled && !matches!(client::ask(store, &client::request(Command::Settle), || ())?, Reply::Noted) {
        bail!(is_active());
    }

    let me = claim(&opened)?;
    let moved = move_resume_point(&opened, args);
    owner::release(&manager.folder.state_dir, &me.attempt)?;
    let Moved { checkpoint, set_aside, put_back } = moved?;
    let steps = |batch: Option<&Batch>| batch.iter().flat_map(|batch| &batch.items).map(|item| item.step).collect();
    args.format.print(&Report {
        step: checkpoint.as_ref().map(|checkpoint| checkpoint.step),
        checkpoint: checkpoint.map(|checkpoint| checkpoint.path),
        set_aside: steps(set_aside.as_ref()),
        batch: set_aside.map(|batch| batch.number),
        put_back: steps(put_back.as_ref()),
    })
}

/// The record names this process, so it lapses by itself if the process dies.
fn claim(Opened { manager, store, .. }: &Opened) -> Result<Owner> {
    let process = ProcessId::of(std::process::id()).context("cannot read /proc; mount it")?;
    let mut me =
        Owner::new(sys::host_name(), store.runtime_dir().to_owned(), format!("rollback-{}", sys::unique_token()), None);
    me.attached = Some((procfs::boot_id(), process.pid, process.start));
    let is_absent = |earlier: &Owner| Ok(!store.is_supervised()? && runtime::is_absent(earlier, store, false)?);
    let is_held = owner::is_claimed(&manager.folder.state_dir);
    match owner::claim(&manager.folder.state_dir, &me, is_absent) {
        Err(error) if is_held && !reading::is_transient(&error) => bail!(Refusal::WrongState(format!("{error:#}"))),
        claimed => claimed.map(|()| me),
    }
}

fn move_resume_point(Opened { manager, store, view, moved }: &Opened, args: &Args) -> Result<Moved> {
    checks::nobody_writes_to(&manager.folder.dir, &*framework::of(&manager.config.job)?)?;
    let _ = manager.folder.follow(&manager.activity);
    let result = match args.to {
        Some(step) => checkpoints::with_progress(false, false, |hash_options| {
            rollback::to_step(&manager.folder, step, hash_options)
        })?,
        None => rollback::undo(&manager.folder, args.undo.flatten())?,
    };
    result.checkpoint.iter().try_for_each(|checkpoint| manager.folder.accept(checkpoint.step))?;
    if view.run.attempt.is_some() && !moved {
        let request = client::request(Command::RolledBack { checkpoint: result.checkpoint.clone() });
        client::ask(store, &request, || ()).context("the checkpoints were moved, but the journal does not say so")?;
    }
    Ok(result)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.put_back.is_empty() {
            write!(f, "Put back {}. ", text::steps(&self.put_back))?;
        }
        if !self.set_aside.is_empty() {
            write!(f, "Set aside {}. ", text::steps(&self.set_aside))?;
        }
        match self.step {
            Some(step) => write!(f, "`trainctl start` resumes from step {step}.")?,
            None => write!(f, "The run has no good checkpoint of its own.")?,
        }
        self.batch.iter().try_for_each(|_| {
            write!(
                f,
                "\n`trainctl rollback --undo` reverses this, until `trainctl prune --set-aside` reclaims the space."
            )
        })
    }
}
