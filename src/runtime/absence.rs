//! Finds out whether the attempt named in a checkpoint folder's owner record is gone, so that another may take over.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::interface::Liveness;
use super::{docker, select};
use crate::shim::{NodeFolder, protocol};
use crate::store::owner::Owner;
use crate::store::{Snapshot, Store};
use crate::sys::procfs::{self, ProcessId, ProcessTable};
use crate::sys::reading;

/// Returns whether no process of `owner`'s attempt is left, and none can still start. An error means "unknown".
///
/// This is not only a read: an attempt that has not started yet is revoked, so that it never does. `claimant` is the
/// store of the run that wants the folder, and `is_attaching` says that it is attaching to a job, not launching one.
pub fn is_owner_gone(owner: &Owner, claimant: &Store, is_attaching: bool) -> Result<bool> {
    let store = Store::new(owner.runtime_dir.clone());
    let folder = store.node_folder(&owner.attempt, 0);
    let is_same_run = owner.runtime_dir == claimant.runtime_dir();
    if let Some((boot_id, pid, start)) = &owner.attached {
        let ranks = folder.report()?.survey.ranks;
        let mut processes = ranks.into_iter().map(|(_, rank)| rank).chain([ProcessId { pid: *pid, start: *start }]);
        let is_running = *boot_id == procfs::boot_id() && processes.any(ProcessId::is_alive);
        // The run that attached to the job may attach to it again.
        return Ok(!is_running || (is_attaching && is_same_run));
    }

    store.check_access()?;
    // Another run's supervisor may launch a new attempt at any moment.
    if !is_same_run && store.is_supervised()? {
        return Ok(false);
    }
    let snapshot = load_snapshot(&store, &owner.attempt)?;
    // Only a job on other hosts has a heartbeat, and those hosts cannot be found without its config.
    let may_run_on_other_hosts = folder.has(protocol::HEARTBEAT)? && folder.report()?.exit.is_none();
    ensure!(snapshot.is_some() || !may_run_on_other_hosts, "its config cannot be read");

    // This machine's process table says nothing of other hosts, and may say too little of the user's own container.
    if let Some(snapshot) = snapshot
        && (snapshot.config.is_remote() || snapshot.config.existing_container().is_some())
    {
        return is_gone_from_every_node(&store, &Arc::new(snapshot), &owner.attempt);
    }
    is_gone_from_this_machine(owner, &folder)
}

/// Loads the snapshot that the attempt's id names. `None` if it is missing or damaged; only a transient error is passed
/// on.
fn load_snapshot(store: &Store, attempt_id: &str) -> Result<Option<Snapshot>> {
    let Some((_, name)) = attempt_id.split_once('-') else { return Ok(None) };
    match Snapshot::load(store, name) {
        Ok(snapshot) => Ok(Some(snapshot)),
        Err(error) if reading::is_transient(&error) => Err(error),
        Err(_) => Ok(None),
    }
}

fn is_gone_from_this_machine(owner: &Owner, folder: &NodeFolder) -> Result<bool> {
    if reading::symlink_metadata(folder.path()).exists()? && !folder.is_claimed()? {
        folder.revoke()?;
    }
    if folder.shim_holds_its_lock()?
        || !ProcessTable::read().with_variable(protocol::ATTEMPT_VARIABLE, &owner.attempt).is_empty()
    {
        return Ok(false);
    }
    match &owner.docker_host {
        Some(host) if folder.report()?.exit.is_none() => Ok(!docker::is_attempt_running(host, &owner.attempt)?),
        _ => Ok(true),
    }
}

fn is_gone_from_every_node(store: &Store, snapshot: &Arc<Snapshot>, attempt_id: &str) -> Result<bool> {
    let folders: Vec<NodeFolder> =
        (0..snapshot.config.node_count()).map(|node| store.node_folder(attempt_id, node)).collect();
    let runtimes = select::for_nodes(snapshot, store.runtime_dir(), attempt_id, &folders);
    for (folder, mut runtime) in folders.iter().zip(runtimes) {
        folder.revoke()?;
        if folder.assumed_dead_by()?.is_some() {
            continue;
        }
        match runtime.liveness() {
            Liveness::Running => return Ok(false),
            Liveness::Unreachable(why) => bail!(why),
            Liveness::Unreadable(unknown) => bail!(unknown),
            Liveness::Exited(_) | Liveness::Absent => {}
        }
    }
    Ok(true)
}
