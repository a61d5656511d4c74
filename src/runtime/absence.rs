//! Whether the earlier owner of a checkpoint folder is gone.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::{Liveness, docker, for_nodes};
use crate::shim::{NodeFolder, protocol};
use crate::store::owner::Owner;
use crate::store::{Snapshot, Store};
use crate::sys::procfs::{self, ProcessId, Table};
use crate::sys::reading;

/// Whether no process of an attempt that once owned a checkpoint folder is left, and none can still start.
pub fn is_absent(owner: &Owner, asking: &Store, is_attaching: bool) -> Result<bool> {
    let store = Store::new(owner.runtime_dir.clone());
    if let Some((boot_id, pid, start)) = &owner.attached {
        // The run that attached it may claim it anew.
        let ranks = store.node_folder(&owner.attempt, 0).report()?.survey.ranks;
        let mut processes = ranks.into_iter().map(|(_, rank)| rank).chain([ProcessId { pid: *pid, start: *start }]);
        let lives = *boot_id == procfs::boot_id() && processes.any(ProcessId::is_alive);
        return Ok(!lives || is_attaching && owner.runtime_dir == asking.runtime_dir());
    }
    store.check_access()?;
    let folder = store.node_folder(&owner.attempt, 0);
    if owner.runtime_dir != asking.runtime_dir() && store.is_supervised()? {
        return Ok(false);
    }
    let snapshot = match owner.attempt.split_once('-').map(|(_, name)| Snapshot::load(&store, name)) {
        Some(Err(error)) if reading::is_transient(&error) => return Err(error),
        loaded => loaded.and_then(Result::ok),
    };
    let is_on_other_hosts = folder.has(protocol::BEAT)? && folder.report()?.exit.is_none();
    ensure!(snapshot.is_some() || !is_on_other_hosts, "its config cannot be read");
    if let Some(snapshot) = snapshot.filter(|it| it.config.is_remote() || it.config.execs_in().is_some()) {
        return is_gone_from_every_node(&store, &Arc::new(snapshot), &owner.attempt);
    }
    if reading::entry(folder.path()).exists()? && !folder.is_claimed()? {
        folder.revoke()?;
    }
    if folder.shim_holds_its_lock()?
        || !Table::read().with_variable(protocol::ATTEMPT_VARIABLE, &owner.attempt).is_empty()
    {
        return Ok(false);
    }
    match &owner.docker_host {
        Some(host) if folder.report()?.exit.is_none() => Ok(!docker::runs_attempt(host, &owner.attempt)?),
        _ => Ok(true),
    }
}

fn is_gone_from_every_node(store: &Store, snapshot: &Arc<Snapshot>, attempt_id: &str) -> Result<bool> {
    let folders: Vec<NodeFolder> =
        (0..snapshot.config.node_count()).map(|node| store.node_folder(attempt_id, node)).collect();
    for (folder, mut runtime) in folders.iter().zip(for_nodes(snapshot, store.runtime_dir(), attempt_id, &folders)) {
        folder.revoke()?;
        match folder.assumed_dead_by()?.map_or_else(|| runtime.liveness(), |_| Liveness::Absent) {
            Liveness::Running => return Ok(false),
            Liveness::Unreachable(why) => bail!(why),
            Liveness::Unreadable(unknown) => bail!(unknown),
            Liveness::Exited(_) | Liveness::Absent => {}
        }
    }
    Ok(true)
}
