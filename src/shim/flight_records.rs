//! Collects the dumps of PyTorch's flight recorder, and reports which rank did not join a collective.
//!
//! The flight recorder keeps each rank's most recent collectives, and writes them to a file in the node's folder on
//! request or on a timeout. [`dump`] parses one such file, and [`verdict`] compares the files of all ranks.

mod dump;
mod verdict;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::{NodeFolder, protocol};
use dump::Dump;

/// How long to wait for the shims to take the request. A shim polls every second, but a shim of an earlier release
/// never takes this request.
const SHIM_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to wait for the dumps. PyTorch polls its pipe every second, and then has to format every entry's stack.
const DUMP_TIMEOUT: Duration = Duration::from_secs(15);
/// A dump that is older than the newest one by more than this belongs to an earlier stall, and is ignored.
const INCIDENT_WINDOW: Duration = Duration::from_secs(120);
const MAX_DUMP_SIZE: u64 = 256 << 20;

/// A rank's dump on disk.
#[derive(Clone, PartialEq)]
struct DumpFile {
    path: PathBuf,
    written: SystemTime,
    size: u64,
}

/// Asks every rank for a dump, and waits up to 15 seconds for the dumps to be written.
pub fn collect(folders: &[NodeFolder]) {
    let before = list(folders);
    let started = Instant::now();
    let mut asked = Vec::new();
    for folder in folders {
        if folder.request(protocol::REQUEST_FLIGHT_RECORDS).is_ok() {
            asked.push(folder);
        }
    }

    let mut previous = before.clone();
    while started.elapsed() < DUMP_TIMEOUT {
        std::thread::sleep(Duration::from_millis(100));
        let is_unanswered = |folder: &&NodeFolder| folder.has(protocol::REQUEST_FLIGHT_RECORDS) != Ok(false);
        if started.elapsed() < SHIM_TIMEOUT && asked.iter().any(is_unanswered) {
            continue;
        }
        let expected = asked.iter().filter_map(|folder| folder.report().ok()).map(|shim| shim.asked_for_dumps).sum();
        let current = list(folders);
        let new = current.iter().filter(|(rank, file)| file.size > 0 && before.get(rank) != Some(file)).count();
        // A file that has changed since the previous poll may still be growing.
        if new >= expected && current == previous {
            return;
        }
        previous = current;
    }
}

/// Describes what the dumps show, as lines for a failure report. `ranks` lists the ranks that the job is known to have
/// had. The result is empty if there are no dumps.
pub fn findings(folders: &[NodeFolder], ranks: &[u32]) -> Vec<String> {
    let mut files = list(folders);
    let Some(newest) = files.values().max_by_key(|file| file.written).cloned() else { return Vec::new() };
    files.retain(|_, file| newest.written.duration_since(file.written).is_ok_and(|age| age <= INCIDENT_WINDOW));
    let dumps: BTreeMap<u32, Dump> = files.iter().filter_map(|(rank, file)| Some((*rank, read(file)?))).collect();
    let verdict = verdict::diagnose(&dumps, ranks).unwrap_or_else(|| "its dumps cannot be read".to_owned());
    let prefix = newest.path.with_file_name(protocol::FLIGHT_RECORD);
    vec![format!("flight recorder: {verdict}"), format!("its dumps are {}RANK", prefix.display())]
}

/// Like [`findings`], for the attempt that a job's log belongs to. The log must still be in its node's folder.
pub fn findings_for_log(log: &Path) -> Vec<String> {
    let Ok(log) = log.canonicalize() else { return Vec::new() };
    if !log.ends_with(protocol::LOG) {
        return Vec::new();
    }
    let Some(attempt) = log.parent().and_then(Path::parent) else { return Vec::new() };
    let nodes = (0..).map(|index| attempt.join(protocol::node_folder_name(index))).take_while(|node| node.is_dir());
    findings(&nodes.map(NodeFolder::new).collect::<Vec<_>>(), &[])
}

fn read(file: &DumpFile) -> Option<Dump> {
    if file.size > MAX_DUMP_SIZE {
        return None;
    }
    Dump::parse(&fs::read(&file.path).ok()?)
}

/// Lists the dump files by rank. A file that cannot be examined is left out, so its rank is reported to have no dump.
fn list(folders: &[NodeFolder]) -> BTreeMap<u32, DumpFile> {
    let describe = |entry: fs::DirEntry| {
        let rank = entry.file_name().to_str()?.strip_prefix(protocol::FLIGHT_RECORD)?.parse().ok()?;
        let file = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        Some((rank, DumpFile { path: entry.path(), written: file.modified().ok()?, size: file.len() }))
    };
    folders.iter().flat_map(|folder| fs::read_dir(folder.path())).flatten().flatten().filter_map(describe).collect()
}
