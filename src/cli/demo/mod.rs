//! `trainctl demo`: the real commands, on a small real job.

mod corpus;
mod python;

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::output::{self, Format};
use super::project::{Project, Selection};
use super::{checkpoints, events, logs, prepare, prune, start, status, stop, wait};
use crate::config;
use crate::control::View;
use crate::domain::run::Phase;
use crate::store::Store;
use crate::sys::procfs::ProcessId;

const STOP_AT_STEP: u64 = 30;

#[derive(clap::Args)]
pub struct Args {
    /// Run in this Docker image, which must have PyTorch
    #[arg(long)]
    image: Option<String>,
    /// Keep the demo's folder, to try other commands in
    #[arg(long)]
    keep: bool,
}

pub fn run(selection: &Selection, args: &Args) -> Result<()> {
    let settings = match &args.image {
        Some(image) => {
            vec![format!("docker.image={image}"), "docker.gpus=none".to_owned(), "docker.user=self".to_owned()]
        }
        None if selection.overrides.iter().any(|change| change.key == "job.python") => Vec::new(),
        None => vec![format!("job.python={}", python::with_torch()?.display())],
    };
    let folder = tempfile::Builder::new()
        .prefix("trainctl-demo-")
        .tempdir()
        .context("cannot make a folder for the demo; check TMPDIR")?;
    // Kept unless all goes well: a job that outlives a Ctrl-C needs its folder, and a failure its log.
    let folder = folder.keep();
    let config = folder.join(config::FILE_NAME);
    fs::write(folder.join("train.py"), include_str!("train.py"))?;
    corpus::write(&folder)?;
    fs::write(&config, include_str!("trainctl.toml"))?;
    let own = settings.iter().map(|setting| setting.parse().map_err(anyhow::Error::msg)).collect::<Result<Vec<_>>>()?;
    let demo =
        Selection { config: Some(config), overrides: [own, selection.overrides.clone()].concat(), scratch: false };

    output::print(format_args!(
        "The demo trains a small language model on the CPU, as two ranks under torchrun, in {0}.\n\
         If you interrupt it, its job goes on; `trainctl kill -c {0}` ends that.",
        folder.display()
    ))?;
    let store = Project::find(&demo)?.store();
    if let Err(error) = play(&demo, &store) {
        if View::of(&store).is_ok_and(|view| view.phase().is_active()) {
            stop::kill(&demo, &Format::default())?;
        }
        logs::show_last_lines(&store);
        return Err(error.context(format!("the demo failed, and its files are kept in {}", folder.display())));
    }
    // The supervisor has a last look at the checkpoints, in the folder that is about to go.
    while store.supervisor_pid().is_some() {
        std::thread::sleep(Duration::from_millis(10));
    }
    finish(&folder, args.keep)
}

fn play(demo: &Selection, store: &Store) -> Result<()> {
    let step = |why: &str, command: &str| output::print(format_args!("\n# {why}\n$ trainctl {command}"));
    step("Tokenize its text into Megatron's format, and blend it 60 to 40. `start` would do this too.", "prepare")?;
    prepare::run(demo, &prepare::Args::default())?;
    step("Launch it. The job and its supervisor go on in the background.", "start")?;
    start::run(demo, &start::Args::default())?;

    step(&format!("Let it train {STOP_AT_STEP} steps or so."), "status")?;
    let view = wait_for(store, |view| view.step() >= Some(STOP_AT_STEP))?;
    status::run(demo, &Format::default())?;
    let ranks: Vec<ProcessId> =
        view.ranks.iter().filter_map(|rank| Some(ProcessId { pid: rank.local_pid()?, start: rank.start })).collect();

    step("Stop it. One SIGINT goes to rank 0, not to torchrun, and the checkpoint is checked.", "graceful-stop")?;
    if stop::gracefully(demo, &stop::Args::default())? != ExitCode::SUCCESS || ranks.iter().any(|rank| rank.is_alive())
    {
        bail!("the stop did not end in a verified checkpoint");
    }

    step("Resume from that checkpoint.", "start")?;
    start::run(demo, &start::Args::default())?;
    step("Wait for the end.", "wait")?;
    wait::run(demo, &wait::Args::default())?;
    step("The supervisor has pruned after each save, by keep_last = 2 and keep_every = 100.", "checkpoints list")?;
    checkpoints::list(demo)?;
    step("cron can do the same with `trainctl prune`. A dry run says why each stays.", "prune --dry-run")?;
    prune::run(demo, &prune::Args::dry_run())?;
    step("What happened, from the run's journal.", "events")?;
    events::run(demo, &events::Args::default())
}

fn wait_for(store: &Store, reached: impl Fn(&View) -> bool) -> Result<View> {
    loop {
        match View::of(store)? {
            view if view.phase() == Phase::Training && reached(&view) => return Ok(view),
            view if !view.phase().is_active() => bail!("the job ended early"),
            _ => std::thread::sleep(Duration::from_millis(50)),
        }
    }
}

fn finish(folder: &Path, keep: bool) -> Result<()> {
    if keep {
        output::print(format_args!("\nThe demo's files are in {}.", folder.display()))?;
    } else {
        fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    output::print(
        "\nFor your own run, `trainctl init` writes a config, and `trainctl attach` finds a job that is running now.",
    )
}
