//! Chooses the Docker hosts for a launch. A spare replaces a host that was lost or whose hardware failed.

use crate::config::{self, Host};
use crate::domain::run::{Failure, NodeReport};

/// The hosts that later launches should avoid, after an attempt has ended in `failure`.
pub fn hosts_to_exclude<'a>(failure: &Failure, nodes: &'a [NodeReport]) -> Vec<&'a str> {
    // During an outage a healthy host looks lost, because it cannot write its exit record.
    if failure.is_an_outage() {
        return Vec::new();
    }
    nodes
        .iter()
        .filter(|node| nodes.len() == 1 || failure.node.as_ref() == Some(&node.name))
        .filter(|node| failure.class.is_a_hardware_fault() || node.is_lost())
        .map(|node| node.name.as_str())
        .collect()
}

/// Chooses one host for each node, or returns `None` if too few hosts are usable.
///
/// A listed host keeps its node rank. An `excluded` host is used only if no better spare is left.
pub fn place_hosts(
    settings: &config::DockerConfig,
    excluded: &[String],
    is_usable: impl Fn(&Host) -> bool,
) -> Option<Vec<Host>> {
    let is_trusted = |host: &Host| is_usable(host) && !excluded.contains(&host.name);
    let mut spares: Vec<&Host> = settings.spares.iter().filter(|spare| is_usable(spare)).collect();
    spares.sort_by_key(|spare| !is_trusted(spare));
    let mut spares = spares.into_iter();

    // Hosts that cannot be used at all get the spares first.
    let mut chosen = Vec::new();
    for listed in &settings.hosts {
        chosen.push(if is_usable(listed) { listed } else { spares.next()? });
    }
    // Any trusted spares that are left replace the hosts that are usable but excluded.
    for (slot, listed) in chosen.iter_mut().zip(&settings.hosts) {
        if is_usable(listed) && !is_trusted(listed) {
            *slot = spares.next().filter(|spare| is_trusted(spare)).unwrap_or(listed);
        }
    }
    Some(chosen.into_iter().cloned().collect())
}
