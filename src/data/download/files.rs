//! Which files a download stands for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use reqwest::Url;
use serde::Deserialize;

use super::transfer::Client;
use crate::config::{DownloadConfig, ShardRanges};
use crate::sys::paths::stays_inside;

const MOST_FILES: usize = 1_000_000;

pub struct Remote {
    pub url: Url,
    /// Within the output folder.
    pub path: PathBuf,
    pub size: Option<u64>,
}

pub fn of(download: &DownloadConfig, client: &Client<'_>) -> Result<Vec<Remote>> {
    let files = match (&download.url, &download.repo) {
        (Some(pattern), _) => {
            numbered(pattern, download.shards.as_ref())?.iter().map(|url| plain(url)).collect::<Result<_>>()?
        }
        (None, repo) => of_dataset(repo.as_deref().unwrap_or_default(), download, client)?,
    };
    let mut seen = HashSet::new();
    for Remote { path, .. } in &files {
        ensure!(stays_inside(path), "`{}` is no name for a file; the address must end in one", path.display());
        ensure!(seen.insert(path), "two files are both named {}; download them to two folders", path.display());
    }
    ensure!(!files.is_empty(), "no file is in that range of shards, which counts from 0");
    Ok(files)
}

/// `{00000..01023}` as in a shell, or `{shard}` and `{shard:05}` for the numbers of `shards`.
fn numbered(pattern: &str, shards: Option<&ShardRanges>) -> Result<Vec<String>> {
    let range = Regex::new(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|(?:shard|i|n)?(?::0?([0-9]{1,2})d?)?)\}")?;
    let Some(found) = range.captures(pattern) else {
        ensure!(
            shards.is_none(),
            "there is no number in the address for the shards; write it like c4.{{00000..01023}}.json.gz"
        );
        return Ok(vec![pattern.to_owned()]);
    };
    let number = |group| found.get(group).and_then(|digits| digits.as_str().parse::<u64>().ok());
    let (numbers, width): (Vec<u64>, _) = match (number(1).zip(number(2)), shards) {
        (Some((first, last)), None) => ((first..=last).take(MOST_FILES + 1).collect(), found[1].len()),
        (Some((first, last)), Some(shards)) => (
            shards.numbers().take(MOST_FILES + 1).filter(|shard| (first..=last).contains(shard)).collect(),
            found[1].len(),
        ),
        (None, Some(shards)) => {
            (shards.numbers().take(MOST_FILES + 1).collect(), usize::try_from(number(3).unwrap_or(0))?)
        }
        (None, None) => bail!("{} needs a range of shards, such as 0-49", &found[0]),
    };
    ensure!(numbers.len() <= MOST_FILES, "that is over a million files; give a smaller range");
    Ok(numbers.iter().map(|number| pattern.replace(&found[0], &format!("{number:0width$}"))).collect())
}

fn plain(address: &str) -> Result<Remote> {
    let url = Url::parse(address).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url =
        url.context("the address must begin with http:// or https://; for a Hugging Face dataset, name its repo")?;
    let name = url.path().rsplit('/').next().unwrap_or_default();
    Ok(Remote { path: percent_encoding::percent_decode_str(name).decode_utf8_lossy().as_ref().into(), size: None, url })
}

fn of_dataset(repo: &str, download: &DownloadConfig, client: &Client<'_>) -> Result<Vec<Remote>> {
    let hub = Hub { client, repo, revision: download.revision.as_deref().unwrap_or("main") };
    let mut files = Vec::new();
    let everything = ["*".to_owned()];
    for pattern in if download.include.is_empty() { &everything[..] } else { &download.include } {
        // Names that can be counted off need no list, which mirrors often fail to give.
        if pattern.contains('{') {
            files.extend(numbered(pattern, download.shards.as_ref())?.iter().map(|path| hub.file(path, None)));
            continue;
        }
        let matcher = glob::Pattern::new(pattern).with_context(|| format!("`{pattern}` is not a glob"))?;
        let fixed = pattern.split(['*', '?', '[']).next().unwrap_or_default();
        let mut listed = hub.list(fixed.rsplit_once('/').map_or("", |(folder, _)| folder))?;
        listed.retain(|entry| {
            entry.kind == "file" && (matcher.matches(&entry.path) || Path::new(&entry.path).starts_with(pattern))
        });
        ensure!(!listed.is_empty(), "no file of {repo} matches `{pattern}`");
        listed.sort_by(|a, b| a.path.cmp(&b.path));
        let is_wanted =
            |(_, place): &(&Entry, u64)| download.shards.as_ref().is_none_or(|shards| shards.contains(*place));
        files.extend(listed.iter().zip(0..).filter(is_wanted).map(|(entry, _)| hub.file(&entry.path, entry.size)));
    }
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.path.clone()));
    Ok(files)
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    size: Option<u64>,
}

struct Hub<'a> {
    client: &'a Client<'a>,
    repo: &'a str,
    revision: &'a str,
}

impl Hub<'_> {
    fn url(&self, before: &[&str], verb: &str, path: &str) -> Url {
        let mut url = self.client.hub.clone();
        let parts =
            before.iter().copied().chain(self.repo.split('/')).chain([verb, self.revision]).chain(path.split('/'));
        url.path_segments_mut().iter_mut().next().into_iter().for_each(|segments| {
            segments.pop_if_empty().extend(parts.clone().filter(|part| !part.is_empty()));
        });
        url
    }

    fn file(&self, path: &str, size: Option<u64>) -> Remote {
        Remote { url: self.url(&["datasets"], "resolve", path), path: path.into(), size }
    }

    fn list(&self, folder: &str) -> Result<Vec<Entry>> {
        let (mut url, mut entries) = (self.url(&["api", "datasets"], "tree", folder), Vec::<Entry>::new());
        url.set_query(Some("recursive=true"));
        loop {
            let (page, link) =
                self.client.page(&url).with_context(|| format!("cannot list the files of {}", self.repo))?;
            let page: Vec<Entry> =
                serde_json::from_slice(&page).context("the answer is no list of files; check HF_ENDPOINT")?;
            entries.extend(page);
            // Only its query is used: a mirror passes on a link to the hub itself.
            let next = link
                .split(',')
                .find(|link| link.contains("rel=\"next\""))
                .and_then(|link| link.split_once('?')?.1.split_once('>'));
            match next.filter(|(query, _)| Some(*query) != url.query() && entries.len() <= MOST_FILES) {
                Some((query, _)) => url.set_query(Some(query)),
                None => return Ok(entries),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_width_and_shards_narrow_a_range() {
        let names =
            |pattern, shards: &str| numbered(pattern, shards.parse().ok().as_ref()).map(|names| names.join(" "));
        assert_eq!(names("a.{08..10}-of-11", "").unwrap(), "a.08-of-11 a.09-of-11 a.10-of-11");
        assert_eq!(names("{000..999}", "7,998-2000").unwrap(), "007 998 999");
        assert_eq!(names("{shard}/{shard}", "9-10").unwrap(), "9/9 10/10");
        assert_eq!(names("{:05d}", "3").unwrap(), "00003");
        assert!(names("{shard}", "").is_err() && names("a", "1").is_err() && names("{0..99999999999}", "").is_err());
    }
}
