//! Which Docker hosts a launch takes. One that was lost, or whose hardware failed, gives way to a spare.

use super::{Failure, NodeReport};
use crate::config::{self, Host};

/// The hosts that later launches should avoid, after an attempt has ended in `failure`.
pub fn hosts_to_exclude<'a>(failure: &Failure, nodes: &'a [NodeReport]) -> Vec<&'a str> {
    let is_broken = failure.class.is_a_hardware_fault();
    let is_at_fault = |node: &&NodeReport| nodes.len() == 1 || failure.node.as_ref() == Some(&node.name);
    let at_fault = nodes.iter().filter(is_at_fault).filter(|node| is_broken || node.is_lost());
    // A host cannot leave an exit record on a mount that is away.
    at_fault.filter(|_| !failure.is_an_outage()).map(|node| node.name.as_str()).collect()
}

/// One host for each node, or `None` if too few are fit.
///
/// A host keeps its node rank. One that is `benched` is taken only where no spare is fit.
pub fn place_hosts(
    settings: &config::DockerConfig,
    excluded: &[String],
    is_fit: impl Fn(&Host) -> bool,
) -> Option<Vec<Host>> {
    let is_trusted = |host: &Host| is_fit(host) && !excluded.contains(&host.name);
    let mut spares: Vec<&Host> = settings.spares.iter().filter(|spare| is_fit(spare)).collect();
    spares.sort_by_key(|spare| !is_trusted(spare));
    let mut spares = spares.into_iter();

    let mut chosen = Vec::new();
    for listed in &settings.hosts {
        chosen.push(if is_fit(listed) { listed } else { spares.next()? });
    }
    for (place, listed) in chosen.iter_mut().zip(&settings.hosts) {
        if is_fit(listed) && !is_trusted(listed) {
            *place = spares.next().filter(|spare| is_trusted(spare)).unwrap_or(listed);
        }
    }
    Some(chosen.into_iter().cloned().collect())
}
