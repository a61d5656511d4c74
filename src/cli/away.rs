//! Commands that answer although a mount of the run's is away.
//!
//! Such a command runs in a child process. If that hangs or fails on a mount, the parent answers from what this host
//! remembers of the run, and through the supervisor's socket on this host's own disk.

use std::io::{PipeWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::output;
use super::project::{self, Selection};
use crate::control::{View, mount_monitor};
use crate::domain::run::Outage;
use crate::store::{HostRun, Store, Summary};
use crate::sys::paths::resolve_on_this_host;
use crate::sys::{fork, mounts};
use crate::{config, error};

/// Beside a supervisor, a command only reads files, so this much silence is the mount's.
const SILENCE: Duration = Duration::from_secs(3);
/// With no supervisor, it may be waiting for another host, and the mounts are probed.
const SILENCE_WITH_HEALTHY_MOUNTS: Duration = Duration::from_secs(120);

static TO_THE_PARENT: OnceLock<PipeWriter> = OnceLock::new();

/// What a child tells its parent.
#[derive(Serialize, Deserialize)]
enum Word {
    Working,
    Done(u8),
    Away(Outage),
}

/// The run that a command is about, as far as that can be told without touching a mount.
pub struct Target {
    /// What this host remembers of it.
    known: Option<(HostRun, Summary)>,
    /// Otherwise a project that this host does not know may lie between the current folder and that run's.
    is_certain: bool,
    /// The run's folders that are on a network. The first `needed` hold its config or its state.
    folders: Vec<PathBuf>,
    needed: usize,
}

impl Target {
    pub fn of(selection: &Selection) -> Self {
        let here = std::env::current_dir().ok().or_else(|| std::env::var_os("PWD").map(PathBuf::from));
        let named = selection.config.as_ref().map(|named| here.clone().unwrap_or_default().join(named));
        let start = resolve_on_this_host(&named.clone().or(here).unwrap_or_default());
        let runs = HostRun::all();
        let mut target = Self { known: None, is_certain: true, folders: vec![start.clone()], needed: 0 };
        for place in start.ancestors().take(if named.is_some() { 1 } else { usize::MAX }) {
            let files = [place.to_owned(), place.join(config::FILE_NAME)];
            let is_here = |(_, run): &&(HostRun, Summary)| {
                files.contains(&resolve_on_this_host(&run.config))
                    || run.runtime_dir == place.join(config::default_runtime_dir())
            };
            let is_scratch = |run: &Summary| run.runtime_dir.ends_with("scratch");
            let candidates = runs.iter().filter(is_here).filter(|(_, run)| is_scratch(run) || !selection.scratch);
            let is_supervised = |host: &HostRun| host.is_locked().is_ok_and(|is_locked| is_locked);
            target.known = candidates.min_by_key(|(host, run)| (!is_supervised(host), is_scratch(run))).cloned();
            let file = files.iter().find(|file| mounts::is_local(file) && file.is_file());
            target.folders.extend(file.map(|file| project::runtime_dir_by_name(file, &selection.overrides)));
            if target.known.is_some() || file.is_some() {
                break;
            }
            target.is_certain &= mounts::is_local(place);
        }
        target.is_certain &= !selection.overrides.iter().any(config::Override::moves_the_run);
        let (state, others) =
            target.known.as_ref().map(|(_, run)| (run.runtime_dir.clone(), run.folders.clone())).unzip();
        target.folders.splice(..0, state);
        target.folders.retain(|folder| !mounts::is_local(folder));
        target.needed = target.folders.len();
        target.folders.extend(others.into_iter().flatten().filter(|folder| !mounts::is_local(folder)));
        target
    }

    /// Runs `command`, or `instead` if a mount keeps that from finishing. On this host's own disks it only does the
    /// first.
    pub fn run(
        &self,
        command: impl FnOnce() -> Result<ExitCode>,
        instead: impl FnOnce(Outage) -> Result<ExitCode>,
    ) -> Result<ExitCode> {
        let Some(folder) = self.folders.first() else { return command() };
        let child = fork::start(|pipe| {
            TO_THE_PARENT.get_or_init(|| pipe);
            encode(&match command() {
                Ok(code) => Word::Done(u8::from(code != ExitCode::SUCCESS)),
                Err(error) => match mount_monitor::transient_cause(&error, folder) {
                    Some(cause) => Word::Away(mount_monitor::outage_of(&cause.path, cause.to_string())),
                    None => Word::Done(report(&error)),
                },
            })
        })?;
        let mut heard = Instant::now();
        let outage = loop {
            match child.next_line(SILENCE).map(|line| serde_json::from_str(&line)) {
                Ok(Ok(Word::Done(code))) => {
                    child.finish();
                    return Ok(code.into());
                }
                Ok(Ok(Word::Away(outage))) => break outage,
                Ok(_) => heard = Instant::now(),
                Err(RecvTimeoutError::Disconnected) => bail!("the command was killed; see `trainctl status`"),
                Err(_) if self.is_supervised() || heard.elapsed() > SILENCE_WITH_HEALTHY_MOUNTS => {
                    break mount_monitor::silence_of(folder);
                }
                Err(_) => match self.probe()? {
                    Some(outage) => break outage,
                    None => continue,
                },
            }
        };
        drop(child);
        instead(outage)
    }

    /// For any other command: says once what it may be waiting for.
    pub fn mention_an_outage(self) {
        let Some((host, _)) = self.known.filter(|_| !self.folders.is_empty()) else { return };
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(SILENCE);
                let view = View::remembered(&host).filter(|view| view.supervised);
                if let Some((_, outage)) = view.as_ref().and_then(View::outage) {
                    return output::note(format_args!("note: {outage}, so this command may have to wait for it"));
                }
            }
        });
    }

    /// The run as its supervisor last saw it. Without one, the error says what is known.
    pub fn supervised_run(&self, outage: &Outage) -> Result<(Store, View)> {
        let remembered = self.known.as_ref().and_then(|(host, run)| Some((host, run, View::remembered(host)?)));
        let Some((host, run, view)) = remembered else { bail!("{outage}; try again when it is back") };
        if !view.supervised {
            let state = view.run.phase(false);
            let way_out = view.container.iter().map(|name| format!(", or end the job with `docker kill {name}`"));
            bail!(
                "{outage}, and no supervisor is running. When this host last saw the run, it was {state}. Try again \
                 when the mount is back{}",
                way_out.collect::<String>()
            );
        }
        Ok((Store::remembered(run.runtime_dir.clone(), host.clone()), view))
    }

    /// As [`Target::supervised_run`], for a command that must not act on another run by mistake.
    pub fn run_to_stop(&self, outage: &Outage) -> Result<(Store, View)> {
        match &self.known {
            Some((_, run)) if !self.is_certain => {
                Err(anyhow!("{outage}, so the run cannot be told from here; pass -c {}", run.config.display()))
            }
            _ => self.supervised_run(outage),
        }
    }

    fn is_supervised(&self) -> bool {
        self.known.as_ref().is_some_and(|(host, _)| host.is_locked().is_ok_and(|is_locked| is_locked))
    }

    fn probe(&self) -> Result<Option<Outage>> {
        let probe = |folder: &PathBuf| mount_monitor::probe_from_a_command(folder).transpose();
        Ok(self.folders[..self.needed].iter().find_map(probe).transpose()?)
    }
}

/// Tells the parent, if there is one, that the command is waiting for something other than a mount.
pub fn still_working() {
    if let Some(mut pipe) = TO_THE_PARENT.get() {
        let _ = writeln!(pipe, "{}", encode(&Word::Working));
    }
}

/// Prints a command's error, and returns its exit status.
pub fn report(error: &anyhow::Error) -> u8 {
    output::note(format_args!("error: {error:#}"));
    error::exit_status(error)
}

fn encode(word: &Word) -> String {
    // Only a path that is not UTF-8 fails, and no run has one.
    serde_json::to_string(word).unwrap_or_default()
}
