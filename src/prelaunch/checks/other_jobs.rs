//! Jobs that trainctl did not launch, and that a launch could collide with.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::config::Config;
use crate::data::user_paths;
use crate::domain::framework::Framework;
use crate::runtime::attached::{self, Clues};
use crate::runtime::docker::{self, Engine};
use crate::store::Store;
use crate::store::active_file::{self, ExternalFile};
use crate::sys::procfs::Table;

/// A job between two saves has no checkpoint open, so any that uses this run's folders counts.
pub fn find_other_jobs(store: &Store, config: &Config) -> Vec<String> {
    let clues = Clues::of_run(store, config);
    let describe = |job: attached::Candidate| {
        format!(
            "a training job that trainctl did not launch ({job}) has this folder, and may write the same checkpoints. \
             Take it over with `{}` and `trainctl graceful-stop`, or pass --ignore-other-jobs",
            job.attach_command()
        )
    };
    let found: Vec<String> = attached::candidates()
        .into_iter()
        .filter(|job| job.matches(&clues) || job.may_use(&clues))
        .map(describe)
        .collect();
    // Its script may not have got as far as torchrun yet.
    let container =
        clues.active_file.as_ref().filter(|_| found.is_empty()).and_then(running_container_in).map(|name| {
            let file = active_file::path(store);
            format!("{} names container {name}, which is running; stop it, or pass --ignore-other-jobs", file.display())
        });
    found.into_iter().chain(container).collect()
}

fn running_container_in(file: &ExternalFile) -> Option<String> {
    let running = Engine::connect(&docker::resolve_host().ok()?).ok()?.running().ok()?;
    running.into_iter().find(|(id, name)| file.names_container(id, name)).map(|(_, name)| name)
}

/// Sees the processes that this user may look into: its own, or for root all.
pub fn nobody_writes_to(checkpoints: &Path, framework: &dyn Framework) -> Result<()> {
    // Logs are often kept in the same folder.
    let is_in_a_checkpoint = |file: &&PathBuf| {
        let mut names = file.strip_prefix(checkpoints).into_iter().flatten();
        names.any(|name| framework.checkpoint_step(&name.to_string_lossy()).is_some())
    };
    for process in Table::read().all() {
        if let Some(file) = process.files_being_written().iter().find(is_in_a_checkpoint) {
            bail!(
                "{} (pid {}) is writing {}; wait for it to finish, or stop it",
                process.comm,
                process.id.pid,
                file.display()
            );
        }
    }
    Ok(())
}

/// The file of the user's own launcher is kept under another name once its job is gone, and never before.
/// Returns why it stays, if it does.
pub fn retire_stale_active_file(store: &Store, config: &Config) -> Option<String> {
    // A file that cannot be read may be trainctl's own, or name a job that lives.
    let unread = user_paths::text_bytes(&active_file::path(store)).err();
    let why = match active_file::external(store)?.live_pid() {
        Some(pid) => format!("pid {pid}, which it names, is running"),
        None if !find_other_jobs(store, config).is_empty() => "its job may be running".to_owned(),
        None => match unread {
            Some(why) => why.to_string(),
            None => active_file::retire_external(store).err()?.to_string(),
        },
    };
    Some(format!(
        "{} is another launcher's, and does not describe this run. It stays: {why}",
        active_file::path(store).display()
    ))
}
