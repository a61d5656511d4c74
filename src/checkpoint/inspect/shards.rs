//! Checks the shards of a PyTorch distributed checkpoint against its `.metadata`, which is a pickle that lists them.
//!
//! This finds missing files, files of the wrong size, and tensors that were only partly saved. It does not find changed
//! bytes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use memchr::memmem;

use super::inventory::Inventory;
use crate::domain::health::Flaw;
use crate::pickle::{self, Id, Pickle};
use crate::sys::network_fs;
use crate::sys::paths::stays_inside;

pub const METADATA: &str = ".metadata";
// These limits are far above what PyTorch writes. They bound the work that a damaged file can cause.
const MAX_METADATA_BYTES: u64 = 1 << 30;
const MAX_DIMENSIONS: usize = 16;
const MAX_CHUNKS: usize = 1 << 24;

/// What `.metadata` says about a checkpoint whose shards are all present.
pub struct Shards {
    /// The file names of the shards.
    pub names: Vec<String>,
    /// The UUID that PyTorch generates for each save.
    pub save_id: Option<String>,
    /// The checkpoint has megatron-core's sharded objects, so its format is `torch_dist`.
    pub has_sharded_objects: bool,
    /// The state that all ranks share is in the shards, as it is from megatron-core 0.19 on. Before that version, it is
    /// in `common.pt`.
    pub has_common_state: bool,
    /// A prefix was given for the keys of the training state, and it does not occur in `.metadata`.
    pub lacks_training_state: bool,
}

/// Checks that every shard exists and has the size that `.metadata` implies, and that every tensor is complete.
pub fn verify(inventory: &Inventory, training_state_prefix: Option<&str>) -> Result<Shards, Flaw> {
    let bytes = read_metadata(inventory)?;
    let pickle = Pickle::parse(&bytes).map_err(parse_flaw)?;
    let sizes = shard_sizes(&pickle).map_err(parse_flaw)?;
    for (name, expected) in &sizes {
        let Some(shard) = inventory.get(name) else {
            inventory.confirm_missing(name)?;
            return Err(Flaw::Damaged(format!("{name} is missing")));
        };
        let actual = shard.size;
        if actual != *expected {
            return Err(Flaw::Damaged(format!("{name} has {actual} bytes where {METADATA} says {expected}")));
        }
    }
    if let Some(why) = find_partial_tensor(&pickle) {
        return Err(Flaw::Damaged(why));
    }
    let mentions = |text: &str| memmem::find(&bytes, text.as_bytes()).is_some();
    Ok(Shards {
        names: sizes.into_keys().map(str::to_owned).collect(),
        save_id: save_id(&pickle),
        has_sharded_objects: mentions("/shard_"),
        has_common_state: mentions("common_state"),
        lacks_training_state: training_state_prefix.is_some_and(|prefix| !mentions(prefix)),
    })
}

fn read_metadata(inventory: &Inventory) -> Result<Vec<u8>, Flaw> {
    let file = inventory.get(METADATA).ok_or_else(|| Flaw::Unfinished(format!("{METADATA} is missing")))?;
    if file.size > MAX_METADATA_BYTES {
        return Err(Flaw::Unreadable(format!("its {METADATA} is over the limit of 1 GiB")));
    }
    let bytes = network_fs::read_listed(&file.path, |path| network_fs::read_up_to(path, MAX_METADATA_BYTES))?;
    if network_fs::are_suspect_zeros(&file.path, &bytes) {
        return Err(Flaw::Zeros(file.path.clone()));
    }
    Ok(bytes)
}

/// A `.metadata` that cannot be parsed is damaged, unless it merely exceeds the limits of the pickle reader.
fn parse_flaw(why: String) -> Flaw {
    let message = format!("its {METADATA} cannot be understood: {why}");
    if why == pickle::TOO_LARGE { Flaw::Unreadable(message) } else { Flaw::Damaged(message) }
}

fn save_id(pickle: &Pickle<'_>) -> Option<String> {
    let storage_meta = pickle.attribute(pickle.root, "storage_meta")?;
    let id = pickle.text(pickle.attribute(storage_meta, "save_id")?)?;
    (16..=64).contains(&id.len()).then(|| String::from_utf8_lossy(id).into_owned())
}

/// The size of each shard, by its name. A shard holds many pieces, and ends where the last of them does.
fn shard_sizes<'a>(pickle: &Pickle<'a>) -> Result<BTreeMap<&'a str, u64>, String> {
    let pieces = pickle.attribute(pickle.root, "storage_data").and_then(|storage| pickle.entries(storage));
    let mut sizes = BTreeMap::new();
    for (_, piece) in pieces.filter(|pieces| !pieces.is_empty()).ok_or("it lists no shards")? {
        let (name, end) = locate_piece(pickle, *piece).ok_or("a shard's entry has no valid path, offset or length")?;
        let size = sizes.entry(name).or_insert(end);
        *size = end.max(*size);
    }
    Ok(sizes)
}

/// The name of the shard that holds a piece, and the offset at which the piece ends.
fn locate_piece<'a>(pickle: &Pickle<'a>, piece: Id) -> Option<(&'a str, u64)> {
    let name = pickle.text(pickle.attribute(piece, "relative_path")?)?;
    if !(1..4096).contains(&name.len()) {
        return None;
    }
    let name = str::from_utf8(name).ok().filter(|name| stays_inside(Path::new(name)))?;
    let number = |attribute| u64::try_from(pickle.int(pickle.attribute(piece, attribute)?)?).ok();
    Some((name, number("offset")? + number("length")?))
}

/// Describes the first tensor that its chunks do not cover. PyTorch would load such a tensor without an error, and
/// leave the uncovered part as it was initialised.
fn find_partial_tensor(pickle: &Pickle<'_>) -> Option<String> {
    let mut chunk_budget = MAX_CHUNKS;
    for (name, tensor) in pickle.entries(pickle.attribute(pickle.root, "state_dict_metadata")?)? {
        if let Some(covered) = covered_elements(pickle, *tensor, &mut chunk_budget)
            && let Some(all) = element_count(pickle, *tensor, "size")
            && covered < all
        {
            let name = pickle.text(*name).unwrap_or_default();
            let name = String::from_utf8_lossy(&name[..name.len().min(200)]);
            return Some(format!("its chunks cover {covered} of the {all} elements of {name}"));
        }
    }
    None
}

/// How many elements the tensor's chunks cover. It is `None` if the entry is not a tensor, or is over the budget.
fn covered_elements(pickle: &Pickle<'_>, tensor: Id, chunk_budget: &mut usize) -> Option<u64> {
    let chunks = pickle.items(pickle.attribute(tensor, "chunks")?)?;
    *chunk_budget = chunk_budget.checked_sub(chunks.len())?;
    let mut seen_offsets = HashSet::new();
    let mut covered = 0_u64;
    for chunk in chunks {
        let elements = element_count(pickle, *chunk, "sizes")?;
        // Two chunks at the same offsets count once.
        if elements > 0 && seen_offsets.insert(dimensions(pickle, *chunk, "offsets")?) {
            covered = covered.checked_add(elements)?;
        }
    }
    Some(covered)
}

/// The number of elements in the shape that this attribute holds.
fn element_count(pickle: &Pickle<'_>, object: Id, attribute: &str) -> Option<u64> {
    dimensions(pickle, object, attribute)?.into_iter().try_fold(1, u64::checked_mul)
}

/// Reads an attribute that holds one number for each dimension of a tensor.
fn dimensions(pickle: &Pickle<'_>, object: Id, attribute: &str) -> Option<Vec<u64>> {
    let items = pickle.items(pickle.attribute(object, attribute)?).filter(|items| items.len() <= MAX_DIMENSIONS)?;
    items.iter().map(|item| u64::try_from(pickle.int(*item)?).ok()).collect()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    fn sizes(metadata: &[u8]) -> Result<BTreeMap<&str, u64>, String> {
        shard_sizes(&Pickle::parse(metadata)?)
    }

    /// Pickles a `.metadata` as PyTorch does, with objects as keys and with a class that comes from the memo. Each
    /// piece is a shard's name, an offset and a length.
    pub fn metadata(pieces: &[(&str, i64, i64)]) -> Vec<u8> {
        let text = |text: &str| [&[0x8c, u8::try_from(text.len()).unwrap()], text.as_bytes()].concat();
        let long = |number: &i64| [&[0x8a, 8][..], &number.to_le_bytes()].concat();
        let object = |state: Vec<u8>| [b"h\x00)\x81}(".to_vec(), state, b"ub".to_vec()].concat();
        let entries = pieces.iter().flat_map(|(name, offset, length)| {
            let info = [text("relative_path"), text(name), text("offset"), long(offset), text("length"), long(length)];
            [object(Vec::new()), object(info.concat())].concat()
        });
        let storage = [text("storage_data"), b"}(".to_vec(), entries.collect(), b"u".to_vec()].concat();
        [b"\x80\x04".to_vec(), text("m"), text("C"), b"\x93\x940".to_vec(), object(storage), b".".to_vec()].concat()
    }

    #[test]
    fn a_shard_ends_where_its_last_piece_does() {
        let bytes = metadata(&[("a", 5 << 30, 7), ("a", 0, 5 << 30), ("b", 0, 3)]);
        assert_eq!(sizes(&bytes).unwrap(), BTreeMap::from([("a", (5 << 30) + 7), ("b", 3)]));
    }

    #[test]
    fn paths_that_leave_the_checkpoint_and_negative_sizes_are_refused() {
        for piece in [("../a", 0, 1), ("/etc/passwd", 0, 1), ("a", -1, 1)] {
            assert!(sizes(&metadata(&[piece])).is_err(), "{piece:?}");
        }
        assert!(sizes(&metadata(&[])).is_err());
    }

    #[test]
    fn damage_is_an_error_or_other_sizes_but_never_a_panic() {
        let whole = metadata(&[("__0_0.distcp", 0, 100), ("__1_0.distcp", 0, i64::MAX)]);
        assert!((0..whole.len()).all(|cut| sizes(&whole[..cut]).is_err()));
        let mut random = fastrand::Rng::with_seed(1);
        let refused = (0..20_000).filter(|_| {
            let mut damaged = whole.clone();
            for _ in 0..3 {
                damaged[random.usize(..whole.len())] = random.u8(..);
            }
            sizes(&damaged).is_err()
        });
        assert!(refused.count() > 10_000);
    }

    #[test]
    fn deep_nesting_needs_no_stack() {
        let nested = [b"N".to_vec(), vec![0x85; 2_000_000], b".".to_vec()].concat();
        assert_eq!(sizes(&nested).unwrap_err(), "it lists no shards");
        for opcode in [b'(', b'N'] {
            let endless = [vec![opcode; 2_000_000], metadata(&[("a", 0, 1)])].concat();
            assert!(sizes(&endless).unwrap_err().contains("nested too deeply"));
        }
    }
}
