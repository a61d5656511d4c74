//! Compares the flight recorder dumps of all ranks, to find the rank that did not join a collective.

use std::collections::{BTreeMap, BTreeSet};

use super::dump::{Dump, Operation};

const MAX_RANKS_NAMED: usize = 8;

/// The earliest collective of a process group that is pending on some rank, and what each member of the group did.
struct StuckCollective<'a> {
    operation: &'a Operation,
    /// Members that are waiting in the collective.
    waiting: Vec<u32>,
    /// Members whose dumps end before the collective.
    absent: Vec<u32>,
    /// Members that left no dump.
    without_dump: Vec<u32>,
    /// A member that called a different collective at the same point, and the collective that it called.
    mismatch: Option<(u32, &'a Operation)>,
}

/// Explains in one sentence what the job is stuck on. `ranks` lists the ranks that the job is known to have had.
/// Returns `None` if there are no dumps.
pub fn diagnose(dumps: &BTreeMap<u32, Dump>, ranks: &[u32]) -> Option<String> {
    if dumps.is_empty() {
        return None;
    }
    let mut stuck: Vec<StuckCollective<'_>> =
        earliest_pending_collectives(dumps).into_iter().map(|operation| examine(operation, dumps, ranks)).collect();
    // If a collective lacks a rank that is waiting in another operation, it is only a symptom, so it goes last.
    stuck.sort_by_key(|collective| collective.absent.iter().any(|rank| first_pending(dumps, *rank).is_some()));
    Some(explain_collectives(&stuck, dumps).unwrap_or_else(|| explain_point_to_point(dumps)))
}

/// Returns the pending collective with the lowest sequence number in each process group.
fn earliest_pending_collectives(dumps: &BTreeMap<u32, Dump>) -> Vec<&Operation> {
    let mut by_group: BTreeMap<&str, &Operation> = BTreeMap::new();
    for operation in dumps.values().flat_map(|dump| &dump.operations) {
        if operation.is_pending && operation.number.is_some() {
            let earliest = by_group.entry(&operation.group).or_insert(operation);
            if operation.number < earliest.number {
                *earliest = operation;
            }
        }
    }
    by_group.into_values().collect()
}

/// Returns the operation that `rank` is waiting in, if there is one.
fn first_pending(dumps: &BTreeMap<u32, Dump>, rank: u32) -> Option<&Operation> {
    dumps.get(&rank)?.operations.iter().find(|operation| operation.is_pending)
}

/// Tries the possible explanations, starting with the most conclusive. Returns `None` if no collective is stuck.
fn explain_collectives(stuck: &[StuckCollective<'_>], dumps: &BTreeMap<u32, Dump>) -> Option<String> {
    // An absent rank that waits in nothing is stuck in its own code, and is the likely cause.
    for collective in stuck {
        let idle: Vec<u32> =
            collective.absent.iter().copied().filter(|rank| first_pending(dumps, *rank).is_none()).collect();
        if !idle.is_empty() {
            return Some(format!("{} did not join {}", rank_list(&idle), collective.describe()));
        }
    }
    for collective in stuck {
        if !collective.without_dump.is_empty() {
            let ranks = rank_list(&collective.without_dump);
            return Some(format!("{ranks} left no dump, and may not have joined {}", collective.describe()));
        }
    }
    for collective in stuck {
        if let Some((rank, other)) = collective.mismatch {
            return Some(format!("rank {rank} called {} in place of {}", other.name, collective.describe()));
        }
    }
    for collective in stuck {
        if let Some(&rank) = collective.absent.first()
            && let Some(other) = first_pending(dumps, rank)
        {
            let missed = collective.describe();
            return Some(format!("rank {rank} did not join {missed}; it waits in {}", describe(other)));
        }
    }
    Some(format!("every rank joined {}; suspect the network or a GPU", stuck.first()?.describe()))
}

/// Explains a stall in which no collective is pending, so that ranks can only be waiting in sends and receives.
fn explain_point_to_point(dumps: &BTreeMap<u32, Dump>) -> String {
    let (waiting, others): (Vec<u32>, Vec<u32>) = dumps.keys().partition(|rank| first_pending(dumps, **rank).is_some());
    let Some(first) = waiting.first().and_then(|rank| first_pending(dumps, *rank)) else {
        return "no rank with a dump waits in a collective".to_owned();
    };
    if others.is_empty() {
        format!("every rank waits for a peer, the first in {}", describe(first))
    } else {
        format!("{} did not answer a peer, such as rank {} in {}", rank_list(&others), waiting[0], describe(first))
    }
}

/// Works out the members of a pending collective's group, and sorts them by what they did at that collective.
fn examine<'a>(operation: &'a Operation, dumps: &'a BTreeMap<u32, Dump>, ranks: &[u32]) -> StuckCollective<'a> {
    let Operation { group, number, .. } = operation;
    let listed = dumps.values().filter_map(|dump| dump.members.get(group)).max_by_key(|members| members.len());
    let mut members: BTreeSet<u32> = listed.into_iter().flatten().copied().collect();
    let has_used_group = |dump: &Dump| dump.operations.iter().any(|other| other.group == *group);
    members.extend(dumps.iter().filter(|(_, dump)| has_used_group(dump)).map(|(rank, _)| rank));
    if operation.description == "default_pg" {
        members.extend(ranks.iter().chain(dumps.keys()));
    }
    let mut stuck = StuckCollective {
        operation,
        waiting: Vec::new(),
        absent: Vec::new(),
        without_dump: Vec::new(),
        mismatch: None,
    };
    for rank in members {
        let Some(dump) = dumps.get(&rank) else {
            stuck.without_dump.push(rank);
            continue;
        };
        match dump.operations.iter().find(|other| other.group == *group && other.number >= *number) {
            None => stuck.absent.push(rank),
            Some(other) if other.number == *number && other.name != operation.name => {
                stuck.mismatch.get_or_insert((rank, other));
            }
            Some(other) if other.is_pending => stuck.waiting.push(rank),
            Some(_) => {}
        }
    }
    stuck
}

impl StuckCollective<'_> {
    fn describe(&self) -> String {
        let verb = if self.waiting.len() == 1 { "waits" } else { "wait" };
        format!("{}, in which {} {verb}", describe(self.operation), rank_list(&self.waiting))
    }
}

fn describe(Operation { group, description, number, name, .. }: &Operation) -> String {
    let number = number.map(|number| format!(" number {number}")).unwrap_or_default();
    format!("{name}{number} of process group {group} ({description})")
}

/// Formats ranks for a message: `rank 1`, `ranks 0, 2`, or the first eight and a count of the rest.
fn rank_list(ranks: &[u32]) -> String {
    let named = Vec::from_iter(ranks.iter().take(MAX_RANKS_NAMED).map(u32::to_string)).join(", ");
    match ranks.len() {
        1 => format!("rank {named}"),
        count if count > MAX_RANKS_NAMED => format!("ranks {named} and {} more", count - MAX_RANKS_NAMED),
        _ => format!("ranks {named}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank's operations are words such as `w3` or `t2?`: the group, the number, and `?` if it is pending.
    /// Group `w` has every rank, `t` has ranks 1 and 2, and `p` sends and receives. A rank with `-` has no dump.
    fn verdict(ranks: &[&str]) -> String {
        let operation = |word: &str| Operation {
            group: word[..1].to_owned(),
            description: if word.starts_with('w') { "default_pg" } else { "other" }.to_owned(),
            number: if word.starts_with('p') { None } else { word[1..2].parse().ok() },
            name: if word.contains('b') { "broadcast" } else { "all_reduce" }.to_owned(),
            is_pending: word.ends_with('?'),
        };
        let dump = |words: &str| Dump {
            operations: words.split_whitespace().map(operation).collect(),
            members: BTreeMap::from([("t".to_owned(), vec![1, 2])]),
        };
        let dumps = (0..).zip(ranks).filter(|(_, words)| **words != "-").map(|(rank, words)| (rank, dump(words)));
        diagnose(&dumps.collect(), &[0, 1, 2]).unwrap()
    }

    #[test]
    fn the_rank_that_did_not_join_is_named_rather_than_those_that_wait_for_it() {
        assert_eq!(
            verdict(&["w1 w2? w3?", "w1", "w1 w2?"]),
            "rank 1 did not join all_reduce number 2 of process group w (default_pg), in which ranks 0, 2 wait"
        );
        for (ranks, start) in [
            (["w1 w2?", "w1 t1 t2?", "w1 t1"], "rank 2 did not join all_reduce number 2 of process group t"),
            (["w1?", "t1?", ""], "rank 2 did not join all_reduce number 1 of process group t"),
            (["w1?", "w1?", ""], "rank 2 did not join"),
            (["w1 w2?", "-", "w1 t1?"], "rank 1 left no dump"),
            (["w1?", "w1?", "w1b?"], "rank 2 called broadcast in place of all_reduce number 1"),
            (["w1?", "w1?", "t1?"], "rank 1 did not join all_reduce number 1 of process group t"),
            (["w1?", "w1?", "w1?"], "every rank joined"),
            (["w1 p1?", "w1", "w1 p1?"], "rank 1 did not answer a peer"),
            (["w1", "w1", "w1"], "no rank with a dump waits"),
        ] {
            assert!(verdict(&ranks).starts_with(start), "{ranks:?}: {}", verdict(&ranks));
        }
    }
}
