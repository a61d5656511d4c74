//! Fetches numbered files, or those of a Hugging Face dataset, four at a time.

mod files;
mod transfer;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::{StagingDir, user_paths};
use crate::config::DownloadConfig;
use crate::progress_sink::{self, ProgressSink};
use crate::sys::{self, disk, parallel};
use transfer::Client;

/// Mirrors throttle more.
const AT_ONCE: usize = 4;
const FORMAT: u32 = 1;
const LEDGER: &str = ".trainctl-downloads.json";
const WORK: &str = ".trainctl-downloads.work";

#[derive(Serialize)]
pub struct Fetched {
    pub output: PathBuf,
    pub files: u64,
    /// Files that were not whole before.
    pub downloaded: u64,
    pub bytes: u64,
}

/// For each request that was completed, its files and their sizes. With these there, no server is asked.
#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    format: u32,
    done: BTreeMap<String, BTreeMap<PathBuf, u64>>,
}

fn request(download: &DownloadConfig) -> String {
    super::digest(&DownloadConfig { output: PathBuf::new(), ..download.clone() })
}

fn ledger(download: &DownloadConfig) -> Result<Ledger> {
    let ledger = serde_json::from_slice(&user_paths::text_bytes(&download.output.join(LEDGER))?.unwrap_or_default());
    Ok(ledger.ok().filter(|ledger: &Ledger| ledger.format <= FORMAT).unwrap_or_default())
}

pub fn is_done(download: &DownloadConfig) -> Result<bool> {
    let Some(sizes) = ledger(download)?.done.remove(&request(download)) else { return Ok(false) };
    sizes
        .iter()
        .try_fold(true, |all, (file, size)| Ok(all && user_paths::size(&download.output.join(file))? == Some(*size)))
}

pub fn fetch(download: &DownloadConfig, sink: &dyn ProgressSink) -> Result<Fetched> {
    let (output, client) = (&download.output, Client::new(download.repo.is_some(), sink)?);
    let files = files::of(download, &client)?;
    let unwritable = || format!("cannot write to {}", output.display());
    // Two at once would append to the same files.
    let _alone = StagingDir::open_alone(&output.join(WORK), &format!("downloading to {}", output.display()), sink)?;
    let missing: u64 = files
        .iter()
        .map(|file| file.size.unwrap_or(0).saturating_sub(transfer::bytes_so_far(&output.join(&file.path))))
        .sum();
    if let Some((free, _)) = disk::free(output).ok().flatten().filter(|(free, _)| *free < missing) {
        bail!(
            "{} are left to fetch, and {} has {} free; make room, or take fewer shards",
            ByteSize(missing),
            output.display(),
            ByteSize(free)
        );
    }

    let ([arrived, finished, their_bytes], began) = (<[AtomicU64; 3]>::default(), Instant::now());
    let tell = |bytes: u64| {
        let (arrived, finished) =
            (arrived.fetch_add(bytes, Ordering::Relaxed) + bytes, finished.load(Ordering::Relaxed));
        // Where no list gives the sizes, the files to come are taken to be like those so far.
        let to_come =
            their_bytes.load(Ordering::Relaxed).checked_div(finished).unwrap_or(0) * (files.len() as u64 - finished);
        let total = if missing > 0 { missing } else { arrived + to_come };
        let rate = progress_sink::rate_and_time_left(arrived, total.max(arrived), began);
        sink.progress(&format!("downloading: {finished} of {} files, {rate}", files.len()));
    };
    let one = |(): &mut (), file: &files::Remote| {
        let done =
            client.download(file, &output.join(&file.path), &tell).with_context(|| file.path.display().to_string())?;
        their_bytes.fetch_add(done.0, Ordering::Relaxed);
        finished.fetch_add(1, Ordering::Relaxed);
        anyhow::Ok(done)
    };
    let results = parallel::map(&files, AT_ONCE, || (), one);
    sink.check_cancelled()?;
    let (results, failures): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    let count = failures.len();
    if let Some(first) = failures.into_iter().find_map(Result::err) {
        let all = files.len();
        return Err(first.context(format!(
            "{count} of {all} files did not arrive, and the same command goes on from here. The first"
        )));
    }
    let results: Vec<(u64, bool)> = results.into_iter().flatten().collect();
    let mut ledger = Ledger { format: FORMAT, ..ledger(download)? };
    ledger.done.insert(
        request(download),
        files.iter().zip(&results).map(|(file, (size, _))| (file.path.clone(), *size)).collect(),
    );
    sys::files::replace_durably(&output.join(LEDGER), &serde_json::to_vec(&ledger)?, sys::files::READABLE)
        .with_context(unwritable)?;
    let downloaded = results.iter().filter(|(_, is_new)| *is_new).count() as u64;
    Ok(Fetched { output: output.clone(), files: files.len() as u64, downloaded, bytes: their_bytes.into_inner() })
}
