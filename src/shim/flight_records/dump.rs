//! Parses one rank's dump of PyTorch's flight recorder, which is a pickle.

use std::collections::BTreeMap;

use crate::pickle::{Id, Pickle};

/// Names are cut to this many bytes, because they come from the job and end up in messages.
const MAX_NAME_LENGTH: usize = 80;

/// The communication that one rank has recorded.
#[derive(Debug, Default)]
pub struct Dump {
    /// The rank's most recent operations, oldest first.
    pub operations: Vec<Operation>,
    /// The ranks of each process group, by the group's name. PyTorch leaves the list empty for some groups.
    pub members: BTreeMap<String, Vec<u32>>,
}

/// A collective, or a send or a receive.
#[derive(Debug, Default)]
pub struct Operation {
    /// The process group's name, which is the same on every rank.
    pub group: String,
    /// The group's purpose, such as `default_pg` or `EXPERT_MODEL_PARALLEL_GROUP`.
    pub description: String,
    /// A collective's sequence number within its group. It is `None` for a send or a receive.
    pub number: Option<i64>,
    /// The kind of operation, such as `nccl:all_reduce`.
    pub name: String,
    /// The rank has issued the operation, and it has not finished.
    pub is_pending: bool,
}

impl Dump {
    /// Returns `None` if `bytes` is not a flight recorder dump.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let pickle = Pickle::parse(bytes).ok()?;
        let field = |name| pickle.attribute(pickle.root, name);
        // Every dump has a version, whereas `entries` is missing if the rank has recorded nothing.
        field("version")?;
        let entries = field("entries").and_then(|entries| pickle.items(entries)).unwrap_or_default();
        let groups = field("pg_config").and_then(|groups| pickle.entries(groups)).unwrap_or_default();
        let members = |(name, group): &(Id, Id)| {
            let ranks = serde_json::from_slice(pickle.text(pickle.attribute(*group, "ranks")?)?).ok()?;
            Some((text(&pickle, *name)?, ranks))
        };
        Some(Self {
            operations: entries.iter().map(|entry| operation(&pickle, *entry)).collect::<Option<_>>()?,
            members: groups.iter().filter_map(members).collect(),
        })
    }
}

fn operation(pickle: &Pickle<'_>, entry: Id) -> Option<Operation> {
    let number = |name| pickle.int(pickle.attribute(entry, name)?);
    let [group, description] = pickle.items(pickle.attribute(entry, "process_group")?)? else { return None };
    // Gloo's entries keep the state "scheduled" when they finish, and are only marked as retired.
    let is_finished = number("retired") == Some(1) || pickle.text(pickle.attribute(entry, "state")?)? == b"completed";
    let sequence_number = number("collective_seq_id")?;
    let is_point_to_point = number("is_p2p") == Some(1);
    Some(Operation {
        group: text(pickle, *group)?,
        description: text(pickle, *description)?,
        number: if is_point_to_point { None } else { Some(sequence_number) },
        name: text(pickle, pickle.attribute(entry, "profiling_name")?)?,
        is_pending: !is_finished,
    })
}

fn text(pickle: &Pickle<'_>, id: Id) -> Option<String> {
    pickle.text(id).map(|bytes| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME_LENGTH)]).into_owned())
}
