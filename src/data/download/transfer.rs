//! One file over HTTP, with retries that go on from the bytes that have arrived.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{self, HeaderName};
use reqwest::{StatusCode, Url};

use super::files::Remote;
use crate::data::user_paths;
use crate::progress_sink::ProgressSink;
use crate::sys::files;

const HUB: &str = "https://huggingface.co";
/// Tries in a row that bring no byte.
const TRIES: u32 = 6;
const COMPARED: u64 = 16 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const SILENCE: Duration = Duration::from_secs(60);

pub struct Client<'a> {
    http: reqwest::blocking::Client,
    pub hub: Url,
    token: Option<String>,
    sink: &'a dyn ProgressSink,
}

enum Failure {
    /// It may pass, perhaps after the pause that the server has asked for.
    Passing(anyhow::Error, Option<Duration>),
    Lasting(anyhow::Error),
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Lasting(anyhow::Error::new(error).context("it cannot be written"))
    }
}

fn passing(why: impl std::fmt::Display) -> Failure {
    Failure::Passing(anyhow!("{why}"), None)
}

/// Hidden, so that nothing takes it for data.
fn beside(path: &Path, ending: &str) -> PathBuf {
    path.with_file_name(format!(".{}.{ending}", path.file_name().unwrap_or_default().display()))
}

/// An estimate, on which no file is changed.
pub fn bytes_so_far(path: &Path) -> u64 {
    beside(path, "part").metadata().or_else(|_| path.metadata()).map_or(0, |file| file.len())
}

fn text_of(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

impl<'a> Client<'a> {
    pub fn new(needs_the_hub: bool, sink: &'a dyn ProgressSink) -> Result<Self> {
        let variable =
            |name| std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let hub =
            match Url::parse(&variable("HF_ENDPOINT").unwrap_or_else(|| HUB.to_owned())).ok().filter(Url::has_host) {
                None if !needs_the_hub => Url::parse(HUB)?,
                hub => hub.context("HF_ENDPOINT is not an address; write it with its https://")?,
            };
        let http = crate::sys::http::client(SILENCE, |builder| builder)?;
        Ok(Self { http, hub, token: variable("HF_TOKEN"), sink })
    }

    /// The token goes to the hub alone. reqwest drops it on a redirect to another host.
    fn get(&self, url: &Url) -> RequestBuilder {
        let request = self.http.get(url.clone()).header(header::ACCEPT_ENCODING, "identity");
        self.token.iter().filter(|_| url.origin() == self.hub.origin()).fold(request, RequestBuilder::bearer_auth)
    }

    fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        // The address may hold a signature.
        let response =
            request.send().map_err(|error| passing(format_args!("{:#}", anyhow::Error::new(error.without_url()))))?;
        let status = response.status();
        let said = |fix: &str| anyhow!("the server says {status}{fix}");
        match status.as_u16() {
            200..300 | 416 => Ok(response),
            408 | 425 | 429 | 500.. => {
                let pause = text_of(&response, header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
                // The hub's way, on every answer: `RateLimit: "api";r=0;t=55`.
                let limit = text_of(&response, HeaderName::from_static("ratelimit")).filter(|_| status == 429);
                let reset = || limit?.split(';').find_map(|part| part.trim().strip_prefix("t=")?.parse().ok());
                Err(Failure::Passing(said(""), pause.or_else(reset).map(Duration::from_secs)))
            }
            401 | 403 => {
                Err(Failure::Lasting(said("; for a gated or private dataset, set HF_TOKEN to one with access")))
            }
            _ => Err(Failure::Lasting(said("; check the name and the range of shards"))),
        }
    }

    /// `progress` grows with whatever a failed try has gained.
    fn with_retries<T>(
        &self,
        progress: impl Fn() -> u64,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let (mut failures, mut furthest) = (0, progress());
        loop {
            self.sink.check_cancelled()?;
            let (error, asked) = match attempt() {
                Ok(done) => return Ok(done),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(error, asked)) => (error, asked),
            };
            failures = if progress() > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(progress());
            if failures == TRIES {
                return Err(error.context(format!("it failed {TRIES} times in a row")));
            }
            let until = Instant::now() + asked.unwrap_or(FIRST_PAUSE * 2_u32.pow(failures - 1)).min(LONGEST_PAUSE);
            while Instant::now() < until && !self.sink.is_cancelled() {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    }

    /// Its body, and its `Link` header.
    pub fn page(&self, url: &Url) -> Result<(Vec<u8>, String)> {
        self.with_retries(
            || 0,
            || {
                let response = self.send(self.get(url))?;
                let (mut body, link) = (Vec::new(), text_of(&response, header::LINK).unwrap_or_default().to_owned());
                response.take(256 << 20).read_to_end(&mut body).map_err(passing)?;
                Ok((body, link))
            },
        )
    }

    /// Returns the file's size, and whether any of it had to be fetched.
    pub fn download(&self, remote: &Remote, path: &Path, tell: &dyn Fn(u64)) -> Result<(u64, bool)> {
        if let Some(size) = user_paths::size(path)? {
            match self.with_retries(|| 0, || self.compare(remote, path, size))? {
                None => {
                    anyhow::bail!("another file of that name is there; move it away, or download to another folder")
                }
                // What `wget -c` or the like has begun.
                Some(expected) if expected > size => fs::rename(path, beside(path, "part"))?,
                Some(_) => return Ok((size, false)),
            }
        }
        path.parent().map_or(Ok(()), files::create_dir_all)?;
        let size = self.with_retries(|| bytes_so_far(path), || self.go_on_with(remote, path, tell))?;
        fs::rename(beside(path, "part"), path)?;
        files::optional(fs::remove_file(beside(path, "version")))?;
        Ok((size, true))
    }

    /// Returns the size of the server's file, if the one at `path` is the start of it, judging by its last bytes.
    fn compare(&self, remote: &Remote, path: &Path, size: u64) -> Result<Option<u64>, Failure> {
        let start = size.saturating_sub(COMPARED);
        let response =
            self.send(self.get(&remote.url).header(header::RANGE, format!("bytes={start}-{}", size.max(1) - 1)))?;
        let expected = full_length(&response).or(remote.size).unwrap_or(size);
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        let mut file = File::open(path)?;
        // A server that knows no ranges sends the file from its start.
        file.seek(SeekFrom::Start(if response.status() == StatusCode::OK { 0 } else { start }))?;
        file.take(COMPARED).read_to_end(&mut ours)?;
        response.take(ours.len() as u64).read_to_end(&mut theirs).map_err(passing)?;
        Ok((ours == theirs && expected >= size).then_some(expected))
    }

    fn go_on_with(&self, remote: &Remote, path: &Path, tell: &dyn Fn(u64)) -> Result<u64, Failure> {
        let mut part = File::options().create(true).append(true).open(beside(path, "part"))?;
        let mut size = part.metadata()?.len();
        let request = self.get(&remote.url);
        let mut response =
            self.send(if size > 0 { request.header(header::RANGE, format!("bytes={size}-")) } else { request })?;
        let (status, expected) = (response.status(), remote.size.or(full_length(&response)));
        if let Some((listed, sent)) = remote.size.zip(full_length(&response)).filter(|(listed, sent)| listed != sent) {
            return Err(Failure::Lasting(anyhow!(
                "it is listed with {listed} bytes and served with {sent}; check the mirror"
            )));
        }
        if status == StatusCode::RANGE_NOT_SATISFIABLE && expected == Some(size) {
            return Ok(size);
        }

        // Two halves of different files must not be joined.
        let version = [header::ETAG, header::LAST_MODIFIED]
            .into_iter()
            .find_map(|name| text_of(&response, name))
            .unwrap_or_default();
        let before = user_paths::with(&beside(path, "version"), |file| fs::read(file));
        let is_the_same = before.map_err(|why| Failure::Lasting(why.into()))?.is_none_or(|it| it == version.as_bytes());
        let begins_here =
            text_of(&response, header::CONTENT_RANGE).is_some_and(|range| range.starts_with(&format!("bytes {size}-")));
        if status == StatusCode::OK || !is_the_same || !begins_here {
            part.set_len(0)?;
            size = 0;
        }
        fs::write(beside(path, "version"), version)?;
        if status != StatusCode::OK && size == 0 {
            return Err(passing("it changed on the server"));
        }
        let mut buffer = vec![0; 1 << 18];
        loop {
            self.sink.check_cancelled().map_err(Failure::Lasting)?;
            let read =
                response.read(&mut buffer).map_err(|error| passing(format_args!("the connection broke: {error}")))?;
            if read == 0 {
                break;
            }
            part.write_all(&buffer[..read])?;
            size += read as u64;
            tell(read as u64);
        }
        if let Some(expected) = expected.filter(|expected| *expected != size) {
            (size > expected).then(|| part.set_len(0)).transpose()?;
            return Err(passing(format_args!("{size} bytes arrived, where it has {expected}")));
        }
        part.sync_all()?;
        if part.metadata()?.len() != size {
            part.set_len(0)?;
            return Err(passing("something else has written to it"));
        }
        Ok(size)
    }
}

fn full_length(response: &Response) -> Option<u64> {
    match text_of(response, header::CONTENT_RANGE) {
        Some(range) => range.rsplit('/').next()?.parse().ok(),
        None => response.content_length().filter(|_| response.status() == StatusCode::OK),
    }
}
