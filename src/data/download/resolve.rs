//! Turns a download's URL pattern, or its Hugging Face dataset and globs, into a list of files.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use reqwest::Url;
use serde::Deserialize;

use super::transfer::{Client, RemoteFile};
use crate::config::{DownloadConfig, ShardRanges};
use crate::sys::paths::stays_inside;

const MAX_FILES: usize = 1_000_000;

/// Returns the files to fetch. It fails if there are none, if two have the same path, or if a path would lead out of
/// the output folder.
pub fn remote_files(download: &DownloadConfig, client: &Client<'_>) -> Result<Vec<RemoteFile>> {
    let files = match (&download.url, &download.repo) {
        (Some(pattern), _) => expand_numbers(pattern, download.shards.as_ref())?
            .iter()
            .map(|url| file_at_url(url))
            .collect::<Result<_>>()?,
        (None, repo) => dataset_files(repo.as_deref().unwrap_or_default(), download, client)?,
    };
    let mut seen = HashSet::new();
    for RemoteFile { path, .. } in &files {
        ensure!(stays_inside(path), "`{}` is not a valid file name; the URL must end in a file name", path.display());
        ensure!(seen.insert(path), "two files are both named {}; download them to two folders", path.display());
    }
    ensure!(!files.is_empty(), "no file is in that range of shards, which counts from 0");
    Ok(files)
}

/// Expands the number in a pattern into one name for each value.
///
/// `{00000..01023}` is a range as in a shell, which `shards` can narrow. `{shard}` and `{shard:05}` take their numbers
/// from `shards`.
fn expand_numbers(pattern: &str, shards: Option<&ShardRanges>) -> Result<Vec<String>> {
    // Groups 1 and 2 are the ends of a range, and group 3 is the width of a placeholder.
    let range = Regex::new(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|(?:shard|i|n)?(?::0?([0-9]{1,2})d?)?)\}")?;
    let Some(found) = range.captures(pattern) else {
        ensure!(
            shards.is_none(),
            "shards were given, but the URL has no number to fill in; write it like c4.{{00000..01023}}.json.gz"
        );
        return Ok(vec![pattern.to_owned()]);
    };
    let number = |group| found.get(group).and_then(|digits| digits.as_str().parse::<u64>().ok());
    let numbers: Vec<u64>;
    let width;
    if let (Some(first), Some(last)) = (number(1), number(2)) {
        width = found[1].len();
        numbers = match shards {
            Some(shards) => {
                shards.numbers().take(MAX_FILES + 1).filter(|shard| (first..=last).contains(shard)).collect()
            }
            None => (first..=last).take(MAX_FILES + 1).collect(),
        };
    } else {
        let Some(shards) = shards else { bail!("{} needs a range of shards, such as 0-49", &found[0]) };
        width = usize::try_from(number(3).unwrap_or(0))?;
        numbers = shards.numbers().take(MAX_FILES + 1).collect();
    }
    ensure!(numbers.len() <= MAX_FILES, "that is over a million files; give a smaller range");
    Ok(numbers.iter().map(|number| pattern.replace(&found[0], &format!("{number:0width$}"))).collect())
}

/// The file is named after the last segment of the URL's path.
fn file_at_url(address: &str) -> Result<RemoteFile> {
    let url = Url::parse(address).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url =
        url.context("the address must begin with http:// or https://; for a Hugging Face dataset, name its repo")?;
    let name = url.path().rsplit('/').next().unwrap_or_default();
    Ok(RemoteFile {
        path: percent_encoding::percent_decode_str(name).decode_utf8_lossy().as_ref().into(),
        size: None,
        url,
    })
}

/// Returns the files of a Hugging Face dataset that `download.include` selects.
fn dataset_files(repo: &str, download: &DownloadConfig, client: &Client<'_>) -> Result<Vec<RemoteFile>> {
    let hub = HubDataset { client, repo, revision: download.revision.as_deref().unwrap_or("main") };
    let mut files = Vec::new();
    let everything = ["*".to_owned()];
    for pattern in if download.include.is_empty() { &everything[..] } else { &download.include } {
        // Numbered names need no listing of the dataset, which mirrors often fail to provide.
        if pattern.contains('{') {
            files.extend(expand_numbers(pattern, download.shards.as_ref())?.iter().map(|path| hub.file(path, None)));
            continue;
        }
        let matcher = glob::Pattern::new(pattern).with_context(|| format!("`{pattern}` is not a glob"))?;
        let literal_start = pattern.split(['*', '?', '[']).next().unwrap_or_default();
        let mut listed = hub.list(literal_start.rsplit_once('/').map_or("", |(folder, _)| folder))?;
        listed.retain(|entry| {
            entry.kind == "file" && (matcher.matches(&entry.path) || Path::new(&entry.path).starts_with(pattern))
        });
        ensure!(!listed.is_empty(), "no file of {repo} matches `{pattern}`");
        listed.sort_by(|a, b| a.path.cmp(&b.path));
        for (entry, position) in listed.iter().zip(0..) {
            if download.shards.as_ref().is_none_or(|shards| shards.contains(position)) {
                files.push(hub.file(&entry.path, entry.size));
            }
        }
    }
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.path.clone()));
    Ok(files)
}

/// A file or folder in the hub's listing of a dataset.
#[derive(Deserialize)]
struct HubEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    size: Option<u64>,
}

/// One revision of a dataset on the Hugging Face hub, or on a mirror of it.
struct HubDataset<'a> {
    client: &'a Client<'a>,
    repo: &'a str,
    revision: &'a str,
}

impl HubDataset<'_> {
    /// Builds the URL `<hub>/<root>/<repo>/<action>/<revision>/<path>`.
    fn url(&self, root: &[&str], action: &str, path: &str) -> Url {
        let repo = root.iter().copied().chain(self.repo.split('/'));
        self.client.hub_url(repo.chain([action, self.revision]).chain(path.split('/')))
    }

    fn file(&self, path: &str, size: Option<u64>) -> RemoteFile {
        RemoteFile { url: self.url(&["datasets"], "resolve", path), path: path.into(), size }
    }

    /// Lists everything below `folder`, following the hub's pagination.
    fn list(&self, folder: &str) -> Result<Vec<HubEntry>> {
        let mut entries: Vec<HubEntry> = Vec::new();
        let mut url = self.url(&["api", "datasets"], "tree", folder);
        url.set_query(Some("recursive=true"));
        loop {
            let (page, link) =
                self.client.get_page(&url).with_context(|| format!("cannot list the files of {}", self.repo))?;
            let page: Vec<HubEntry> = serde_json::from_slice(&page)
                .context("the server's response is not a list of files; check HF_ENDPOINT")?;
            entries.extend(page);
            // Only the query of the next page's link is used, because a mirror passes on links to the hub itself.
            let next = link
                .split(',')
                .find(|link| link.contains("rel=\"next\""))
                .and_then(|link| link.split_once('?')?.1.split_once('>'));
            match next {
                Some((query, _)) if Some(query) != url.query() && entries.len() <= MAX_FILES => {
                    url.set_query(Some(query))
                }
                _ => return Ok(entries),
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
            |pattern, shards: &str| expand_numbers(pattern, shards.parse().ok().as_ref()).map(|names| names.join(" "));
        assert_eq!(names("a.{08..10}-of-11", "").unwrap(), "a.08-of-11 a.09-of-11 a.10-of-11");
        assert_eq!(names("{000..999}", "7,998-2000").unwrap(), "007 998 999");
        assert_eq!(names("{shard}/{shard}", "9-10").unwrap(), "9/9 10/10");
        assert_eq!(names("{:05d}", "3").unwrap(), "00003");
        assert!(names("{shard}", "").is_err() && names("a", "1").is_err() && names("{0..99999999999}", "").is_err());
    }
}
