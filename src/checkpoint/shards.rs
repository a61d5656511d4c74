//! Checks the shards of a PyTorch distributed checkpoint against its `.metadata`.
//!
//! This finds missing and short files and tensors that were saved in part, but not changed bytes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use memchr::memmem;

use super::inventory::Inventory;
use crate::domain::health::Flaw;
use crate::pickle::{self, Id, Pickle};
use crate::sys::network_fs;
use crate::sys::paths::stays_inside;

pub const METADATA: &str = ".metadata";
const LARGEST_METADATA: u64 = 1 << 30;
/// Far above what torch writes. They bound the work that a damaged file can cause.
const MOST_DIMENSIONS: usize = 16;
const MOST_CHUNKS: usize = 1 << 24;

pub struct Shards {
    pub names: Vec<String>,
    /// A UUID that torch makes for each save.
    pub save_id: Option<String>,
    /// It has megatron-core's sharded objects, so it is `torch_dist`.
    pub is_megatron_cores: bool,
    /// From core 0.19 on. Before, that state is in `common.pt`.
    pub has_common_state: bool,
    pub lacks_the_key: bool,
}

/// `key` is one to look for.
pub fn verify(inventory: &Inventory, key: Option<&str>) -> Result<Shards, Flaw> {
    let file = inventory.get(METADATA).ok_or_else(|| Flaw::Unfinished(format!("{METADATA} is missing")))?;
    if file.size > LARGEST_METADATA {
        return Err(Flaw::Unreadable(format!("its {METADATA} is over the limit of 1 GiB")));
    }
    let bytes = network_fs::of_listed(&file.path, |path| network_fs::read_up_to(path, LARGEST_METADATA))?;
    if network_fs::are_doubtful_zeros(&file.path, &bytes) {
        return Err(Flaw::Zeros(file.path.clone()));
    }
    let damaged = |why: String| {
        let flaw = if why == pickle::TOO_LARGE { Flaw::Unreadable } else { Flaw::Damaged };
        flaw(format!("its {METADATA} cannot be understood: {why}"))
    };
    let pickle = Pickle::parse(&bytes).map_err(damaged)?;
    let sizes = sizes(&pickle).map_err(damaged)?;
    for (name, expected) in &sizes {
        match inventory.get(name).map(|shard| shard.size) {
            None => {
                inventory.confirm_missing(name)?;
                return Err(Flaw::Damaged(format!("{name} is missing")));
            }
            Some(actual) if actual != *expected => {
                return Err(Flaw::Damaged(format!("{name} has {actual} bytes where {METADATA} says {expected}")));
            }
            Some(_) => {}
        }
    }
    partial_tensor(&pickle).map_or(Ok(()), |why| Err(Flaw::Damaged(why)))?;
    let save_id =
        pickle.attribute(pickle.root, "storage_meta").and_then(|meta| pickle.text(pickle.attribute(meta, "save_id")?));
    Ok(Shards {
        names: sizes.into_keys().map(str::to_owned).collect(),
        save_id: save_id.filter(|id| (16..=64).contains(&id.len())).map(|id| String::from_utf8_lossy(id).into_owned()),
        is_megatron_cores: memmem::find(&bytes, b"/shard_").is_some(),
        has_common_state: memmem::find(&bytes, b"common_state").is_some(),
        lacks_the_key: key.is_some_and(|key| memmem::find(&bytes, key.as_bytes()).is_none()),
    })
}

fn sizes<'a>(pickle: &Pickle<'a>) -> Result<BTreeMap<&'a str, u64>, String> {
    let storage = pickle.attribute(pickle.root, "storage_data").and_then(|storage| pickle.entries(storage));
    let mut sizes = BTreeMap::new();
    for (_, piece) in storage.filter(|pieces| !pieces.is_empty()).ok_or("it lists no shards")? {
        let number = |name| u64::try_from(pickle.int(pickle.attribute(*piece, name)?)?).ok();
        let name = pickle.attribute(*piece, "relative_path").and_then(|name| pickle.text(name));
        let name = name.filter(|name| (1..4096).contains(&name.len())).and_then(|name| str::from_utf8(name).ok());
        let inside = name.filter(|name| stays_inside(Path::new(name)));
        let end = number("offset").zip(number("length")).map(|(offset, length)| offset + length);
        let (name, end) = inside.zip(end).ok_or("a shard's entry has no valid path, offset or length")?;
        sizes.entry(name).and_modify(|size: &mut u64| *size = end.max(*size)).or_insert(end);
    }
    Ok(sizes)
}

/// Describes the first tensor whose chunks do not cover it. PyTorch would load it without a word, and leave the rest
/// as it was initialised.
fn partial_tensor(pickle: &Pickle<'_>) -> Option<String> {
    let numbers = |object: Id, name: &str| -> Option<Vec<u64>> {
        let items = pickle.items(pickle.attribute(object, name)?).filter(|items| items.len() <= MOST_DIMENSIONS)?;
        items.iter().map(|item| u64::try_from(pickle.int(*item)?).ok()).collect()
    };
    let volume = |sizes: Vec<u64>| sizes.into_iter().try_fold(1, u64::checked_mul);
    let mut chunks_left = MOST_CHUNKS;
    let mut elements = |tensor: Id| {
        let chunks = pickle.items(pickle.attribute(tensor, "chunks")?)?;
        chunks_left = chunks_left.checked_sub(chunks.len())?;
        let (mut seen, mut covered) = (HashSet::new(), 0_u64);
        for chunk in chunks {
            let size = volume(numbers(*chunk, "sizes")?)?;
            // Two chunks at one place cover it once.
            if size > 0 && seen.insert(numbers(*chunk, "offsets")?) {
                covered = covered.checked_add(size)?;
            }
        }
        Some((covered, volume(numbers(tensor, "size")?)?))
    };
    let tensors = pickle.entries(pickle.attribute(pickle.root, "state_dict_metadata")?)?;
    tensors.iter().find_map(|(name, tensor)| {
        let (covered, all) = elements(*tensor).filter(|(covered, all)| covered < all)?;
        let name = pickle.text(*name).unwrap_or_default();
        let name = String::from_utf8_lossy(&name[..name.len().min(200)]);
        Some(format!("its chunks cover {covered} of the {all} elements of {name}"))
    })
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    fn sizes(metadata: &[u8]) -> Result<BTreeMap<&str, u64>, String> {
        super::sizes(&Pickle::parse(metadata)?)
    }

    /// A `.metadata` laid out as torch writes it: objects for keys, and a class that comes from the memo.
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
            (0..3).for_each(|_| damaged[random.usize(..whole.len())] = random.u8(..));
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
