//! Downloads a numbered series of files, or the files of a Hugging Face dataset.
//!
//! `resolve` turns a [`DownloadConfig`] into a list of files, and `transfer` fetches one file with retries. This module
//! runs four transfers at a time, and records each completed download so that it need not contact the server again.

pub mod hub_tokenizer;
mod resolve;
mod transfer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::{StagingDir, user_paths};
use crate::config::DownloadConfig;
use crate::progress_sink::{self, ProgressSink};
use crate::sys::{disk, files, parallel};
use transfer::{Client, DownloadedFile, RemoteFile};

/// Mirrors throttle a client that opens more connections than this.
const PARALLEL_TRANSFERS: usize = 4;
const FORMAT: u32 = 1;
/// The file in the output folder that holds [`CompletedDownloads`].
const RECORD_FILE: &str = ".trainctl-downloads.json";
const STAGING_FOLDER: &str = ".trainctl-downloads.work";

/// The result of a download.
#[derive(Serialize)]
pub struct DownloadSummary {
    pub output: PathBuf,
    pub files: u64,
    /// How many of the files were missing or incomplete before.
    pub downloaded: u64,
    /// The size of all the files, including those that were there already.
    pub bytes: u64,
}

/// The downloads that have been completed in one output folder.
#[derive(Default, Serialize, Deserialize)]
struct CompletedDownloads {
    format: u32,
    /// The files of each download and their sizes, by [`download_key`].
    done: BTreeMap<String, BTreeMap<PathBuf, u64>>,
}

impl CompletedDownloads {
    /// A record that is missing, invalid or from a newer trainctl counts as empty.
    fn read(output: &Path) -> Result<Self> {
        let bytes = user_paths::read_text_file(&output.join(RECORD_FILE))?.unwrap_or_default();
        Ok(serde_json::from_slice::<Self>(&bytes).ok().filter(|record| record.format <= FORMAT).unwrap_or_default())
    }
}

/// Identifies what a download asks for, regardless of its output folder.
fn download_key(download: &DownloadConfig) -> String {
    crate::text::digest(&DownloadConfig { output: PathBuf::new(), ..download.clone() })
}

/// Whether this download was completed and all its files still have their sizes. It contacts no server.
pub fn is_done(download: &DownloadConfig) -> Result<bool> {
    let completed = CompletedDownloads::read(&download.output)?;
    let Some(sizes) = completed.done.get(&download_key(download)) else { return Ok(false) };
    for (file, size) in sizes {
        if user_paths::size(&download.output.join(file))? != Some(*size) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The counters behind the progress line, which all transfers share.
struct DownloadProgress<'a> {
    sink: &'a dyn ProgressSink,
    began: Instant,
    total_files: u64,
    /// How many bytes were left to fetch at the start, or 0 if the files' sizes are not listed.
    missing_bytes: u64,
    received_bytes: AtomicU64,
    finished_files: AtomicU64,
    /// The total size of the finished files.
    finished_bytes: AtomicU64,
}

impl DownloadProgress<'_> {
    fn add_received(&self, bytes: u64) {
        let received = self.received_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let finished = self.finished_files.load(Ordering::Relaxed);
        let total = if self.missing_bytes > 0 {
            self.missing_bytes
        } else {
            // Assume that the remaining files are as large as the finished ones.
            let mean_size = self.finished_bytes.load(Ordering::Relaxed).checked_div(finished).unwrap_or(0);
            received + mean_size * (self.total_files - finished)
        };
        let rate = progress_sink::rate_and_time_left(received, total.max(received), self.began);
        self.sink.progress(&format!("downloading: {finished} of {} files, {rate}", self.total_files));
    }

    fn add_finished_file(&self, size: u64) {
        self.finished_bytes.fetch_add(size, Ordering::Relaxed);
        self.finished_files.fetch_add(1, Ordering::Relaxed);
    }
}

/// Downloads the files that are missing or incomplete. If one file fails, the others are still fetched.
pub fn fetch(download: &DownloadConfig, sink: &dyn ProgressSink) -> Result<DownloadSummary> {
    let output = &download.output;
    let client = Client::new(download.repo.is_some(), sink)?;
    let remote_files = resolve::remote_files(download, &client)?;
    // Two processes at once would append to the same partial files.
    let activity = format!("downloading to {}", output.display());
    let _exclusive = StagingDir::open_exclusive(&output.join(STAGING_FOLDER), &activity, sink)?;
    let missing_bytes: u64 = remote_files
        .iter()
        .map(|file| file.size.unwrap_or(0).saturating_sub(transfer::bytes_so_far(&output.join(&file.path))))
        .sum();
    check_free_space(output, missing_bytes)?;

    let progress = DownloadProgress {
        sink,
        began: Instant::now(),
        total_files: remote_files.len() as u64,
        missing_bytes,
        received_bytes: AtomicU64::new(0),
        finished_files: AtomicU64::new(0),
        finished_bytes: AtomicU64::new(0),
    };
    let fetch_file = |(): &mut (), file: &RemoteFile| {
        let downloaded = client
            .download(file, &output.join(&file.path), &|bytes| progress.add_received(bytes))
            .with_context(|| file.path.display().to_string())?;
        progress.add_finished_file(downloaded.size);
        anyhow::Ok(downloaded)
    };
    let results = parallel::map(&remote_files, PARALLEL_TRANSFERS, || (), fetch_file);
    sink.check_cancelled()?;
    let count = results.iter().filter(|result| result.is_err()).count();
    let all = results.len();
    let local_files = results.into_iter().collect::<Result<Vec<DownloadedFile>>>().with_context(|| {
        format!("{count} of {all} files did not arrive, and running the same command again resumes the download. The first error")
    })?;

    let sizes = remote_files.iter().zip(&local_files).map(|(remote, local)| (remote.path.clone(), local.size));
    record_completed(download, sizes.collect())?;
    Ok(DownloadSummary {
        output: output.clone(),
        files: progress.total_files,
        downloaded: local_files.iter().filter(|file| file.is_new).count() as u64,
        bytes: progress.finished_bytes.into_inner(),
    })
}

fn check_free_space(output: &Path, missing_bytes: u64) -> Result<()> {
    if let Ok(Some((free, _))) = disk::free_space(output)
        && free < missing_bytes
    {
        bail!(
            "{} are left to fetch, and {} has {} free; free some space, or download fewer shards",
            ByteSize(missing_bytes),
            output.display(),
            ByteSize(free)
        );
    }
    Ok(())
}

fn record_completed(download: &DownloadConfig, sizes: BTreeMap<PathBuf, u64>) -> Result<()> {
    let output = &download.output;
    let mut completed = CompletedDownloads { format: FORMAT, ..CompletedDownloads::read(output)? };
    completed.done.insert(download_key(download), sizes);
    files::replace_durably(&output.join(RECORD_FILE), &serde_json::to_vec(&completed)?, files::READABLE)
        .with_context(|| format!("cannot write to {}", output.display()))
}
