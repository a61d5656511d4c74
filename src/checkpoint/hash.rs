//! BLAKE3 of many files, on many threads, in fixed memory. The sums are those that `b3sum` prints.
//!
//! Files are read, not mapped: a mapped file that is truncated, or whose server goes away, kills the process.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};

use crate::sys::reading::Unknown;
use crate::sys::{disk, mounts, network_fs, parallel};

/// A power of two, so that each is a whole subtree of its file's hash.
const SEGMENT: u64 = 8 << 20;
/// Small enough to stay in a core's cache between the read and the hash.
const BUFFER: usize = 128 << 10;
/// Longer than other second looks wait, since a wrong sum would be held against the checkpoint for good.
pub const ZEROS_ARE_READ_AGAIN_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub struct HashOptions<'a> {
    /// Gives way to the job, at the disk and at the cores.
    pub in_background: bool,
    /// Gets a step, the bytes of it that are hashed, and their total.
    pub progress: &'a (dyn Fn(u64, u64, u64) + Sync),
    /// Once it holds, the work ends in an error.
    pub is_cancelled: &'a (dyn Fn() -> bool + Sync),
}

impl HashOptions<'_> {
    pub const BACKGROUND: HashOptions<'static> =
        HashOptions { in_background: true, progress: &|_, _, _| (), is_cancelled: &|| false };
    pub const FULL: HashOptions<'static> = HashOptions { in_background: false, ..Self::BACKGROUND };

    pub fn go_on(&self) -> io::Result<()> {
        if (self.is_cancelled)() { Err(io::Error::other("it was called off")) } else { Ok(()) }
    }

    /// Sleeps, unless it is called off meanwhile.
    pub fn pause(&self, time: Duration) -> io::Result<()> {
        let until = Instant::now() + time;
        while let Some(rest) = until.checked_duration_since(Instant::now()) {
            self.go_on()?;
            std::thread::sleep(rest.min(Duration::from_millis(50)));
        }
        self.go_on()
    }
}

#[derive(Clone, Debug)]
pub struct Hashed {
    pub blake3: String,
    /// A network file system gave nothing but zeros for it.
    pub is_all_zeros: bool,
}

/// What one read of a segment gave. Zeros are only looked for on a network file system.
#[derive(PartialEq)]
struct Segment {
    hash: ChainingValue,
    has_a_buffer_of_zeros: bool,
    is_all_zeros: bool,
}

/// A file with its length, and the offset of one of its segments.
type Place<'a> = (&'a (PathBuf, u64), u64);

/// Hashes the given length of each file of a step's checkpoint.
///
/// A network file system may give zeros for what it cannot reach, so a segment with a run of them is read twice.
pub fn files(step: u64, files: &[(PathBuf, u64)], hash_options: HashOptions<'_>) -> Vec<io::Result<Hashed>> {
    let count = |length: u64| length.div_ceil(SEGMENT).max(1);
    let places: Vec<Place> =
        files.iter().flat_map(|file| (0..count(file.1)).map(move |index| (file, index * SEGMENT))).collect();
    let (done, total) = (AtomicU64::new(0), files.iter().map(|(_, length)| length).sum());
    let count_in = |bytes| (hash_options.progress)(step, done.fetch_add(bytes, Ordering::Relaxed) + bytes, total);
    let mut segments = read_all(&places, hash_options, &count_in);

    let has_zeros = |index: &usize| segments[*index].as_ref().is_ok_and(|segment| segment.has_a_buffer_of_zeros);
    let doubtful: Vec<usize> = (0..places.len()).filter(has_zeros).collect();
    if !doubtful.is_empty() {
        let again: Vec<Place> = doubtful.iter().map(|index| places[*index]).collect();
        // If it is called off, so are the reads.
        let _ = hash_options.pause(ZEROS_ARE_READ_AGAIN_AFTER);
        again.chunk_by(|a, b| a.0 == b.0).for_each(|own| network_fs::forget_path(&own[0].0.0));
        for (index, second) in doubtful.into_iter().zip(read_all(&again, hash_options, &|_| ())) {
            match second {
                Ok(second) if segments[index].as_ref().is_ok_and(|first| *first == second) => {}
                Ok(_) => {
                    segments[index] = Err(Unknown::implausible(&places[index].0.0, "two reads of it differ").into())
                }
                failed => segments[index] = failed,
            }
        }
    }

    let mut segments = segments.into_iter();
    let sum = |(_, length): &(PathBuf, u64)| {
        let own: Vec<_> = (0..count(*length)).filter_map(|_| segments.next()).collect();
        let own = own.into_iter().collect::<io::Result<Vec<Segment>>>()?;
        let blake3 = root(&own.iter().map(|segment| segment.hash).collect::<Vec<_>>()).to_string();
        Ok(Hashed { blake3, is_all_zeros: own.iter().all(|segment| segment.is_all_zeros) })
    };
    files.iter().map(sum).collect()
}

fn read_all(
    places: &[Place<'_>],
    hash_options: HashOptions<'_>,
    count_in: &(dyn Fn(u64) + Sync),
) -> Vec<io::Result<Segment>> {
    let prepare = || {
        hash_options.in_background.then(disk::give_way);
        vec![0; BUFFER]
    };
    let threads = parallel::cores().min(if hash_options.in_background { 4 } else { 32 });
    parallel::map(places, threads, prepare, |buffer, place @ ((_, length), offset)| {
        hash_options.go_on()?;
        read(*place, buffer).inspect(|_| count_in(SEGMENT.min(length - offset)))
    })
}

fn read(((path, length), start): Place<'_>, buffer: &mut [u8]) -> io::Result<Segment> {
    let (file, end, is_on_a_network) = (File::open(path)?, (start + SEGMENT).min(*length), !mounts::is_local(path));
    let (mut hasher, mut has_a_buffer_of_zeros, mut has_data) = (blake3::Hasher::new(), false, false);
    hasher.set_input_offset(start);
    for offset in (start..end).step_by(BUFFER) {
        let piece = &mut buffer[..usize::try_from(end - offset).map_or(BUFFER, |rest| rest.min(BUFFER))];
        file.read_exact_at(piece, offset)?;
        hasher.update(piece);
        let is_zeros = is_on_a_network && network_fs::are_zeros(piece);
        has_a_buffer_of_zeros |= is_zeros;
        has_data |= !is_zeros;
    }
    let hash = if *length <= SEGMENT { hasher.finalize().into() } else { hasher.finalize_non_root() };
    Ok(Segment { hash, has_a_buffer_of_zeros, is_all_zeros: has_a_buffer_of_zeros && !has_data })
}

fn root(segments: &[ChainingValue]) -> blake3::Hash {
    match segments {
        [whole] => (*whole).into(),
        _ => {
            let (left, right) = halves(segments);
            hazmat::merge_subtrees_root(&left, &right, Mode::Hash)
        }
    }
}

fn halves(segments: &[ChainingValue]) -> (ChainingValue, ChainingValue) {
    let subtree = |segments: &[ChainingValue]| match segments {
        [one] => *one,
        _ => {
            let (left, right) = halves(segments);
            hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash)
        }
    };
    let (left, right) = segments.split_at(segments.len().next_power_of_two() / 2);
    (subtree(left), subtree(right))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_plain_blake3_at_every_edge_and_a_short_file_spoils_only_its_own() {
        let dir = tempfile::TempDir::new().unwrap();
        let path = dir.path().join("shard");
        let mut bytes = vec![0; usize::try_from(5 * SEGMENT + 3).unwrap()];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        std::fs::write(&path, &bytes).unwrap();
        let lengths = [6 * SEGMENT, 0, 1, SEGMENT, SEGMENT + 1, 2 * SEGMENT, 3 * SEGMENT, 5 * SEGMENT + 3];
        let sums = files(1, &lengths.map(|length| (path.clone(), length)), HashOptions::FULL);
        assert!(sums[0].is_err());
        for (length, sum) in lengths.into_iter().zip(sums).skip(1) {
            assert_eq!(
                sum.unwrap().blake3,
                blake3::hash(&bytes[..usize::try_from(length).unwrap()]).to_string(),
                "{length}"
            );
        }
    }

    #[test]
    fn in_the_background_only_the_hashing_threads_give_way() {
        let priority = || {
            let thread = std::fs::read_link("/proc/thread-self").unwrap();
            let said = std::process::Command::new("ionice").arg("-p").arg(thread.file_name().unwrap()).output();
            String::from_utf8(said.unwrap().stdout).unwrap()
        };
        let (before, seen) = (priority(), std::sync::Mutex::new(String::new()));
        let hash_options =
            HashOptions { progress: &|_, _, _| *seen.lock().unwrap() = priority(), ..HashOptions::BACKGROUND };
        files(1, &[("/dev/zero".into(), 1)], hash_options).remove(0).unwrap();
        assert_eq!((seen.lock().unwrap().trim(), priority()), ("best-effort: prio 7", before));
    }
}
