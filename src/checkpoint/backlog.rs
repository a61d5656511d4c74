//! Works out which checkpoints are waiting for the run's hooks, and records what the hooks have done.

use anyhow::Result;

use super::folder::CheckpointFolder;
use super::records::hooks::{self, FirstSteps};
use crate::config::Hook;
use crate::domain::health::CatalogEntry;
use crate::domain::hooks::{self as decide, HookRecord, HookState};
use crate::sys::network_fs;

/// Adds the hooks' records to `entries`, which are sorted by step, and marks those that are held for a hook.
pub(super) fn add_hooks(folder: &CheckpointFolder, entries: &mut [CatalogEntry]) -> Result<()> {
    if !hooks::any_exist(folder)? {
        return Ok(());
    }
    let first_steps = FirstSteps::load(folder)?;
    for entry in entries.iter_mut().filter(|entry| entry.flaw.is_none()) {
        entry.hooks = hooks::load(folder, entry)?;
        entry.facts.result = folder.best_by.as_ref().and_then(|name| decide::result(&entry.hooks, name));
        if !entry.facts.is_good() {
            continue;
        }
        for hook in &folder.hooks {
            let (name, step) = (hook.name(), entry.dir.step);
            let applies = first_steps.of(hook, &folder.hooks).is_some_and(|after| step > after)
                && (step.is_multiple_of(hook.every()) || first_steps.last == Some(step));
            if applies && !entry.hooks.get(&name).is_some_and(HookRecord::is_final) {
                entry.waits_for.push(name);
            }
        }
    }
    if let Some(name) = &folder.best_by {
        let may_be_mistyped = entries.iter().all(|entry| entry.facts.result.is_none());
        for entry in entries.iter_mut().filter(|entry| entry.facts.result.is_none()) {
            let mut printed = entry.hooks.values().flat_map(|record| record.results.keys());
            entry.facts.is_unranked = printed.any(|other| may_be_mistyped || other == name);
        }
    }
    for hook in &folder.hooks {
        for index in of_hook(hook, entries) {
            entries[index].facts.held = true;
        }
    }
    Ok(())
}

/// The indices of the entries that are held for `hook`, in the order in which it is to run on them.
pub fn of_hook(hook: &Hook, entries: &[CatalogEntry]) -> Vec<usize> {
    let name = hook.name();
    let waiting: Vec<usize> = (0..entries.len()).filter(|index| entries[*index].waits_for.contains(&name)).collect();
    let has_begun = |index: usize| entries[index].hooks.get(&name).is_some_and(|run| run.state == HookState::Running);
    decide::backlog(&waiting, has_begun, hook.max_backlog())
}

/// Makes each of the run's hooks apply to every step after `step`, from which a job is about to train.
pub fn begin_after(folder: &CheckpointFolder, step: u64) -> Result<()> {
    if folder.hooks.is_empty() && !hooks::any_exist(folder)? {
        return Ok(());
    }
    let lock = folder.lock()?;
    let before = FirstSteps::load(folder)?;
    let first_step =
        |hook: &Hook| (hook.name(), before.of(hook, &folder.hooks).map_or(step, |earlier| step.min(earlier)));
    let now = FirstSteps { after: folder.hooks.iter().map(first_step).collect(), last: before.last };
    if now == before { Ok(()) } else { now.store(folder, &lock) }
}

/// Makes every hook apply to `step`, at which the run has finished, even if the hook has been added since.
pub fn finish_at(folder: &CheckpointFolder, step: u64) -> Result<()> {
    begin_after(folder, step.saturating_sub(1))?;
    let lock = folder.lock()?;
    let before = FirstSteps::load(folder)?;
    if before.last == Some(step) { Ok(()) } else { FirstSteps { last: Some(step), ..before }.store(folder, &lock) }
}

/// Gives each hook that has used up its retries on one of `entries` a new set of them.
pub fn retry_failed(folder: &CheckpointFolder, entries: &[CatalogEntry]) -> Result<()> {
    for entry in entries {
        for (hook, failed) in entry.hooks.iter().filter(|(_, record)| record.state == HookState::Failed) {
            record(folder, entry, hook, HookRecord::new(HookState::Retrying, failed.at))?;
        }
    }
    Ok(())
}

/// Stores what a hook has done with a checkpoint. Returns false, and stores nothing, if the checkpoint is gone.
///
/// A prune decides under the same lock, so a checkpoint stays once its record says that a hook is running.
pub fn record(folder: &CheckpointFolder, entry: &CatalogEntry, hook: &str, record: HookRecord) -> Result<bool> {
    let lock = folder.lock()?;
    if !network_fs::exists(&entry.dir.path)? {
        return Ok(false);
    }
    let mut records = hooks::load(folder, entry)?;
    records.insert(hook.to_owned(), record);
    hooks::store(folder, &lock, entry, records)?;
    Ok(true)
}
