//! Checks all of a job's Docker hosts at the same time, and replaces each host that fails with a spare.

use std::collections::{BTreeMap, HashMap};

use super::Findings;
use crate::config::{DockerConfig, Host};
use crate::domain::run;
use crate::runtime::docker;
use crate::store::Snapshot;
use crate::sys::parallel;

/// The result of [`choose`].
pub struct HostChoice {
    /// A host for each node, or if too few hosts have passed, the problems of those that failed.
    pub hosts: Result<Vec<Host>, Vec<String>>,
    pub warnings: Vec<String>,
}

/// Returns a snapshot of the job as if `host` were its only node, with which a task runs on that host.
pub fn snapshot_for_host(snapshot: &Snapshot, host: &Host) -> Snapshot {
    let mut snapshot = snapshot.clone();
    snapshot.config = snapshot.config.on_one_node(Some(host));
    snapshot
}

/// Checks only that the host's Docker engine answers.
pub fn check_reachable(snapshot: &Snapshot, host: &Host) -> Findings {
    let mut findings = Findings::default();
    if let Err(error) = docker::engine_for(snapshot, Some(host)) {
        findings.add_error(&error);
    }
    findings
}

/// Runs `check` on every host and spare, and picks a host with no problem for each node.
///
/// The `excluded` hosts have failed earlier in the run, and are used only if no spare is left. If every node gets a
/// host, the problems of the hosts that are left out become warnings.
pub fn choose(settings: &DockerConfig, excluded: &[String], check: impl Fn(&Host) -> Findings + Sync) -> HostChoice {
    let mut all: Vec<&Host> = settings.hosts_and_spares().collect();
    let results = parallel::each(&mut all, |host| check(host));
    let findings: HashMap<&str, Findings> = all.iter().map(|host| host.name.as_str()).zip(results).collect();
    let chosen = run::place_hosts(settings, excluded, |host| findings[host.name.as_str()].problems.is_empty());

    let names = || all.iter().map(|host| host.name.as_str());
    let problems = merge_by_message(names().map(|name| (name, &findings[name].problems)));
    let mut warnings = merge_by_message(names().map(|name| (name, &findings[name].warnings)));
    let Some(hosts) = chosen else { return HostChoice { hosts: Err(problems), warnings } };
    warnings.extend(problems);
    for (listed, used) in settings.hosts.iter().zip(&hosts) {
        if listed != used {
            warnings.push(format!("the spare {} replaces {}", used.name, listed.name));
        }
    }
    HostChoice { hosts: Ok(hosts), warnings }
}

/// Takes each host's name and messages, and returns each distinct message once, after the names of the hosts that have
/// it.
fn merge_by_message<'a>(hosts: impl Iterator<Item = (&'a str, &'a Vec<String>)>) -> Vec<String> {
    let mut names_by_message = BTreeMap::<&str, Vec<&str>>::new();
    for (name, messages) in hosts {
        for message in messages {
            names_by_message.entry(message).or_default().push(name);
        }
    }
    names_by_message
        .into_iter()
        .map(|(message, names)| match names.as_slice() {
            [name] => format!("node {name}: {message}"),
            [first, second, _, _, ..] => format!("nodes {first}, {second} and {} more: {message}", names.len() - 2),
            _ => format!("nodes {}: {message}", names.join(", ")),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host's name is one letter, so a string is a list of hosts.
    fn chosen(down: &str, excluded: &str) -> Result<String, Vec<String>> {
        let config =
            "name = 'n'\n[job]\nscript = 'a'\n[docker]\nimage = 'i'\nhosts = ['a', 'b', 'c']\nspares = ['x', 'y']";
        let settings = crate::config::parse(config, &[]).unwrap().docker.unwrap();
        let check = |host: &Host| Findings {
            problems: if down.contains(&host.name) { vec!["down".into()] } else { Vec::new() },
            warnings: Vec::new(),
        };
        let choice = choose(&settings, &excluded.chars().map(String::from).collect::<Vec<_>>(), check);
        choice.hosts.map(|hosts| hosts.into_iter().map(|host| host.name).collect())
    }

    #[test]
    fn spares_go_first_to_hosts_that_are_down_and_then_to_those_that_failed() {
        let cases = [
            ("", "", "abc"),
            ("b", "", "axc"),
            ("bx", "", "ayc"),
            ("", "a", "xbc"),
            ("b", "x", "ayc"),
            ("cy", "a", "abx"),
            ("", "axy", "abc"),
        ];
        for (down, excluded, hosts) in cases {
            assert_eq!(chosen(down, excluded).unwrap(), hosts, "{down} down, {excluded} excluded");
        }
        assert_eq!(chosen("aby", "").unwrap_err(), ["nodes a, b, y: down"]);
    }
}
