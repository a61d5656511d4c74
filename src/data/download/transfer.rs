//! Downloads one file over HTTP. A retry resumes from the bytes that have already arrived.
//!
//! Until it is complete, a file `NAME` is kept as `.NAME.part`. Next to that, `.NAME.version` holds the server's ETag
//! or modification time, which shows whether the file changed on the server between two tries.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{self, HeaderName};
use reqwest::{StatusCode, Url};

use crate::data::user_paths;
use crate::progress_sink::ProgressSink;
use crate::sys::files;

const DEFAULT_HUB: &str = "https://huggingface.co";
/// A transfer is given up after this many tries in a row that bring no new byte.
const MAX_TRIES: u32 = 6;
/// How much of an existing file is compared with the server's copy.
const COMPARED_BYTES: u64 = 16 << 10;
/// The pause before the first retry. It doubles with each further failure.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(300);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// The limit on one page of a dataset's listing.
const MAX_PAGE_BYTES: u64 = 256 << 20;

/// A file to download.
pub struct RemoteFile {
    pub url: Url,
    /// Where it goes, relative to the output folder.
    pub path: PathBuf,
    /// Its size, if a listing gave it.
    pub size: Option<u64>,
}

/// A file that is now complete on the disk.
pub struct DownloadedFile {
    pub size: u64,
    /// It was missing or incomplete before.
    pub is_new: bool,
}

/// An HTTP client that retries, and that knows the Hugging Face hub's address and token.
pub struct Client<'a> {
    http: reqwest::blocking::Client,
    /// `HF_ENDPOINT`, or else the public hub.
    hub: Url,
    /// `HF_TOKEN`.
    token: Option<String>,
    sink: &'a dyn ProgressSink,
}

/// The error for a file that the server does not have.
#[derive(Debug, thiserror::Error)]
#[error("the server says 404 Not Found; check the name and the range of shards")]
pub struct NotFound;

enum TransferError {
    /// A retry may succeed. The duration is the pause that the server asked for.
    Transient(anyhow::Error, Option<Duration>),
    Permanent(anyhow::Error),
}

impl From<std::io::Error> for TransferError {
    fn from(error: std::io::Error) -> Self {
        Self::Permanent(anyhow::Error::new(error).context("it cannot be written"))
    }
}

fn transient(why: impl std::fmt::Display) -> TransferError {
    TransferError::Transient(anyhow!("{why}"), None)
}

/// Returns `.NAME.extension` in the folder of `path`. The name is hidden so that nothing takes the file for data.
fn hidden_sibling(path: &Path, extension: &str) -> PathBuf {
    path.with_file_name(format!(".{}.{extension}", path.file_name().unwrap_or_default().display()))
}

/// Returns how much of the file is on the disk. A failed read gives 0, so no file may be changed because of this
/// number.
pub fn bytes_so_far(path: &Path) -> u64 {
    hidden_sibling(path, "part").metadata().or_else(|_| path.metadata()).map_or(0, |file| file.len())
}

fn header_text(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

impl<'a> Client<'a> {
    /// Reads the hub's address and token from the environment. An invalid address is an error only if the client
    /// `uses_the_hub`.
    pub fn new(uses_the_hub: bool, sink: &'a dyn ProgressSink) -> Result<Self> {
        let variable =
            |name| std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_HUB.to_owned());
        let hub = match Url::parse(&endpoint) {
            Ok(url) if url.has_host() => url,
            _ if !uses_the_hub => Url::parse(DEFAULT_HUB)?,
            _ => bail!("HF_ENDPOINT is not a valid URL; include the https://"),
        };
        let http = crate::sys::http::client(READ_TIMEOUT, |builder| builder)?;
        Ok(Self { http, hub, token: variable("HF_TOKEN"), sink })
    }

    /// Returns the URL of a path on the hub. A slash within one of `parts` is escaped.
    pub fn hub_url<'p>(&self, parts: impl IntoIterator<Item = &'p str>) -> Url {
        let mut url = self.hub.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(parts.into_iter().filter(|part| !part.is_empty()));
        }
        url
    }

    /// Builds a request. The token is sent only to the hub, and reqwest drops it on a redirect to another host.
    fn get(&self, url: &Url) -> RequestBuilder {
        let request = self.http.get(url.clone()).header(header::ACCEPT_ENCODING, "identity");
        match &self.token {
            Some(token) if url.origin() == self.hub.origin() => request.bearer_auth(token),
            _ => request,
        }
    }

    /// Sends a request once, and classifies a failure. Status 416 (range not satisfiable) is left to the caller.
    fn send(&self, request: RequestBuilder) -> Result<Response, TransferError> {
        // The URL is left out of the error, because it may contain a signature.
        let response =
            request.send().map_err(|error| transient(format_args!("{:#}", anyhow::Error::new(error.without_url()))))?;
        let status = response.status();
        let status_error = |remedy: &str| anyhow!("the server says {status}{remedy}");
        match status.as_u16() {
            200..300 | 416 => Ok(response),
            408 | 425 | 429 | 500.. => Err(TransferError::Transient(status_error(""), retry_after(&response))),
            401 | 403 => Err(TransferError::Permanent(status_error(
                "; for a gated or private repository, set HF_TOKEN to one with access",
            ))),
            404 => Err(TransferError::Permanent(NotFound.into())),
            _ => Err(TransferError::Permanent(status_error("; check the name and the range of shards"))),
        }
    }

    /// Calls `attempt` until it succeeds or fails for good. `progress` returns how far the work has got, and the count
    /// of failures starts again whenever that number reaches a new high.
    fn with_retries<T>(
        &self,
        progress: impl Fn() -> u64,
        mut attempt: impl FnMut() -> Result<T, TransferError>,
    ) -> Result<T> {
        let mut failures = 0;
        let mut furthest = progress();
        loop {
            self.sink.check_cancelled()?;
            let (error, requested_pause) = match attempt() {
                Ok(done) => return Ok(done),
                Err(TransferError::Permanent(error)) => return Err(error),
                Err(TransferError::Transient(error, requested_pause)) => (error, requested_pause),
            };
            failures = if progress() > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(progress());
            if failures == MAX_TRIES {
                return Err(error.context(format!("it failed {MAX_TRIES} times in a row")));
            }
            let until =
                Instant::now() + requested_pause.unwrap_or(FIRST_PAUSE * 2_u32.pow(failures - 1)).min(MAX_PAUSE);
            while Instant::now() < until && !self.sink.is_cancelled() {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    }

    /// Fetches a small file or one page of a listing, and returns its body and its `Link` header.
    pub fn get_page(&self, url: &Url) -> Result<(Vec<u8>, String)> {
        self.with_retries(
            || 0,
            || {
                let response = self.send(self.get(url))?;
                let link = header_text(&response, header::LINK).unwrap_or_default().to_owned();
                let mut body = Vec::new();
                response.take(MAX_PAGE_BYTES).read_to_end(&mut body).map_err(transient)?;
                Ok((body, link))
            },
        )
    }

    /// Downloads `remote` to `path`, unless it is there already. It calls `on_received` with the size of each piece
    /// that arrives.
    pub fn download(&self, remote: &RemoteFile, path: &Path, on_received: &dyn Fn(u64)) -> Result<DownloadedFile> {
        if let Some(size) = user_paths::size(path)? {
            match self.with_retries(|| 0, || self.compare_with_server(remote, path, size))? {
                None => {
                    bail!("another file of that name is there; move it away, or download to another folder")
                }
                // Another tool, such as `wget -c`, left a partial file under the final name.
                Some(expected) if expected > size => fs::rename(path, hidden_sibling(path, "part"))?,
                Some(_) => return Ok(DownloadedFile { size, is_new: false }),
            }
        }
        if let Some(folder) = path.parent() {
            files::create_dir_all(folder)?;
        }
        let size = self.with_retries(|| bytes_so_far(path), || self.resume(remote, path, on_received))?;
        fs::rename(hidden_sibling(path, "part"), path)?;
        files::ignore_not_found(fs::remove_file(hidden_sibling(path, "version")))?;
        Ok(DownloadedFile { size, is_new: true })
    }

    /// Checks whether the `size` bytes at `path` are the start of the server's file, judging by the last of those
    /// bytes. If so, it returns the size of the server's file.
    fn compare_with_server(&self, remote: &RemoteFile, path: &Path, size: u64) -> Result<Option<u64>, TransferError> {
        let start = size.saturating_sub(COMPARED_BYTES);
        let response =
            self.send(self.get(&remote.url).header(header::RANGE, format!("bytes={start}-{}", size.max(1) - 1)))?;
        let expected = full_length(&response).or(remote.size).unwrap_or(size);
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        let mut file = File::open(path)?;
        // A server that does not support ranges sends the file from its start.
        file.seek(SeekFrom::Start(if response.status() == StatusCode::OK { 0 } else { start }))?;
        file.take(COMPARED_BYTES).read_to_end(&mut ours)?;
        response.take(ours.len() as u64).read_to_end(&mut theirs).map_err(transient)?;
        Ok((ours == theirs && expected >= size).then_some(expected))
    }

    /// Makes one try to complete the partial file, and returns its full size.
    fn resume(&self, remote: &RemoteFile, path: &Path, on_received: &dyn Fn(u64)) -> Result<u64, TransferError> {
        let mut part = File::options().create(true).append(true).open(hidden_sibling(path, "part"))?;
        let mut size = part.metadata()?.len();
        let mut request = self.get(&remote.url);
        if size > 0 {
            request = request.header(header::RANGE, format!("bytes={size}-"));
        }
        let mut response = self.send(request)?;
        let status = response.status();
        let expected = remote.size.or(full_length(&response));
        if let (Some(listed), Some(sent)) = (remote.size, full_length(&response))
            && listed != sent
        {
            return Err(TransferError::Permanent(anyhow!(
                "it is listed with {listed} bytes and served with {sent}; check the mirror"
            )));
        }
        if status == StatusCode::RANGE_NOT_SATISFIABLE && expected == Some(size) {
            return Ok(size);
        }

        // Start again unless the response continues the same version of the file, exactly where the partial file ends.
        let version_file = hidden_sibling(path, "version");
        let version = header_text(&response, header::ETAG)
            .or_else(|| header_text(&response, header::LAST_MODIFIED))
            .unwrap_or_default();
        let earlier_version = user_paths::read_with(&version_file, |file| fs::read(file))
            .map_err(|why| TransferError::Permanent(why.into()))?;
        let is_same_version = earlier_version.is_none_or(|earlier| earlier == version.as_bytes());
        let continues_part = header_text(&response, header::CONTENT_RANGE)
            .is_some_and(|range| range.starts_with(&format!("bytes {size}-")));
        if status == StatusCode::OK || !is_same_version || !continues_part {
            part.set_len(0)?;
            size = 0;
        }
        fs::write(&version_file, version)?;
        if status != StatusCode::OK && size == 0 {
            return Err(transient("it changed on the server"));
        }

        size += self.append_body(&mut response, &mut part, on_received)?;
        if let Some(expected) = expected
            && expected != size
        {
            if size > expected {
                part.set_len(0)?;
            }
            return Err(transient(format_args!("{size} bytes arrived, but the file has {expected}")));
        }
        part.sync_all()?;
        if part.metadata()?.len() != size {
            part.set_len(0)?;
            return Err(transient("another process has written to the partial file"));
        }
        Ok(size)
    }

    /// Appends the response's body to `part`, and returns how many bytes that was.
    fn append_body(
        &self,
        response: &mut Response,
        part: &mut File,
        on_received: &dyn Fn(u64),
    ) -> Result<u64, TransferError> {
        let mut buffer = vec![0; 1 << 18];
        let mut appended = 0;
        loop {
            self.sink.check_cancelled().map_err(TransferError::Permanent)?;
            let read =
                response.read(&mut buffer).map_err(|error| transient(format_args!("the connection broke: {error}")))?;
            if read == 0 {
                return Ok(appended);
            }
            part.write_all(&buffer[..read])?;
            appended += read as u64;
            on_received(read as u64);
        }
    }
}

/// Returns how long the server asks the client to wait before a retry.
fn retry_after(response: &Response) -> Option<Duration> {
    if let Some(seconds) = header_text(response, header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok()) {
        return Some(Duration::from_secs(seconds));
    }
    // The hub sends `RateLimit: "api";r=0;t=55` with every response, so that header counts only with status 429.
    if response.status() != StatusCode::TOO_MANY_REQUESTS {
        return None;
    }
    let limit = header_text(response, HeaderName::from_static("ratelimit"))?;
    limit.split(';').find_map(|part| part.trim().strip_prefix("t=")?.parse().ok()).map(Duration::from_secs)
}

/// Returns the size of the whole file on the server, even if the response holds only a range of it.
fn full_length(response: &Response) -> Option<u64> {
    match header_text(response, header::CONTENT_RANGE) {
        Some(range) => range.rsplit('/').next()?.parse().ok(),
        None if response.status() == StatusCode::OK => response.content_length(),
        None => None,
    }
}
