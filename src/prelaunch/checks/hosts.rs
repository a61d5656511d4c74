//! Docker hosts: each is checked on its own, all at once, and a spare stands in for one that is unfit.

use std::collections::HashMap;

use super::Findings;
use crate::config::{self, Host};
use crate::domain::run;
use crate::runtime::docker;
use crate::store::Snapshot;
use crate::sys::parallel;

pub struct Choice {
    /// One for each node, or what is wrong with those that nothing can replace.
    pub hosts: Result<Vec<Host>, Vec<String>>,
    pub warnings: Vec<String>,
}

/// The job as if it had this one node.
pub fn alone(snapshot: &Snapshot, host: &Host) -> Snapshot {
    let mut snapshot = snapshot.clone();
    snapshot.config = snapshot.config.on_one_node(Some(host));
    snapshot
}

pub fn answers(snapshot: &Snapshot, host: &Host) -> Findings {
    let problem = docker::engine_of(snapshot, Some(host)).err().map(|error| format!("{error:#}"));
    Findings { problems: problem.into_iter().collect(), warnings: Vec::new() }
}

/// Examines every host and spare, and says what is wrong with those that are left out.
pub fn choose(
    settings: &config::DockerConfig,
    excluded: &[String],
    examine: impl Fn(&Host) -> Findings + Sync,
) -> Choice {
    let mut all: Vec<&Host> = settings.hosts_and_spares().collect();
    let findings = parallel::each(&mut all, |host| examine(host));
    let findings: HashMap<&str, Findings> = all.iter().map(|host| host.name.as_str()).zip(findings).collect();
    let chosen = run::place_hosts(settings, excluded, |host| findings[host.name.as_str()].problems.is_empty());

    let of = |pick: fn(&Findings) -> &Vec<String>| {
        let lines =
            all.iter().flat_map(|host| pick(&findings[host.name.as_str()]).iter().map(move |line| (host, line)));
        by_finding(lines.map(|(host, line)| (host.name.as_str(), line.as_str())))
    };
    let (problems, mut warnings) = (of(|findings| &findings.problems), of(|findings| &findings.warnings));
    let Some(hosts) = chosen else {
        return Choice { hosts: Err(problems), warnings };
    };
    let swaps = settings.hosts.iter().zip(&hosts).filter(|(listed, host)| listed != host);
    warnings.extend(
        problems
            .into_iter()
            .chain(swaps.map(|(listed, spare)| format!("the spare {} stands in for {}", spare.name, listed.name))),
    );
    Choice { hosts: Ok(hosts), warnings }
}

/// What many nodes have in common is said once.
fn by_finding<'a>(lines: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<String> {
    let mut groups = std::collections::BTreeMap::<&str, Vec<&str>>::new();
    lines.for_each(|(name, line)| groups.entry(line).or_default().push(name));
    let say = |(line, names): (&str, Vec<&str>)| match names.as_slice() {
        [name] => format!("node {name}: {line}"),
        [first, second, _, _, ..] => format!("nodes {first}, {second} and {} more: {line}", names.len() - 2),
        names => format!("nodes {}: {line}", names.join(", ")),
    };
    groups.into_iter().map(say).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(down: &str, excluded: &str) -> Result<String, Vec<String>> {
        let config =
            "name = 'n'\n[job]\nscript = 'a'\n[docker]\nimage = 'i'\nhosts = ['a', 'b', 'c']\nspares = ['x', 'y']";
        let settings = crate::config::parse(config, &[]).unwrap().docker.unwrap();
        let examine = |host: &Host| Findings {
            problems: Vec::from_iter(down.contains(&host.name).then(|| "down".into())),
            warnings: Vec::new(),
        };
        let choice = choose(&settings, &excluded.chars().map(String::from).collect::<Vec<_>>(), examine);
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
            assert_eq!(chosen(down, excluded).unwrap(), hosts, "{down} down, {excluded} benched");
        }
        assert_eq!(chosen("aby", "").unwrap_err(), ["nodes a, b, y: down"]);
    }
}
