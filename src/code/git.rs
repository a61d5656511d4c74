//! Asks git for a repository's commit and its uncommitted changes. It changes nothing in the repository.
//!
//! git refuses a repository that belongs to another user, because its config can name programs to run. That refusal is
//! respected, and the commit is then unknown.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::kinds::Kind;
use super::redact::{self, Redactor};
use crate::sys::{child, reading};
use crate::text;

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_OUTPUT_BYTES: u64 = 64 << 20;
/// The diff of one repository leaves out each file that would take it past one of these.
const MAX_DIFF_BYTES: usize = 1 << 20;
const MAX_DIFF_FILES: usize = 500;
/// How many changed files are listed by name.
const MAX_LISTED: usize = 100;
const FILE_HEADER: &str = "diff --git ";

/// The state of one git repository or submodule. What could not be read is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Repository {
    /// Its top folder on the host.
    pub path: PathBuf,
    pub commit: Option<String>,
    /// Whether a tracked file differs from the commit, or a file of code is untracked and not ignored.
    pub dirty: Option<bool>,
    /// The URL of `origin`, without any login.
    pub remote: Option<String>,
    /// The first of the files that make it dirty.
    pub changed: Vec<String>,
    /// How many of the changed files the diff leaves out, because they are not code, hold secrets or are too large.
    pub left_out_of_diff: usize,
    /// Why something is unknown.
    pub problem: Option<String>,
}

/// What [`describe`] needs to know of the code in a repository.
pub struct Scope<'a> {
    /// The paths on the host of its files of code, without those in a submodule.
    pub files: BTreeSet<&'a Path>,
    /// What the diff puts in front of each path, so that one diff can cover several repositories.
    pub prefix: String,
    pub redactor: &'a Redactor,
}

/// Returns the state of the repository at `top`, and the diff of its code without secrets.
pub fn describe(top: &Path, scope: &Scope<'_>) -> (Repository, String) {
    let mut repository = Repository { path: top.to_owned(), ..Repository::default() };
    let diff = read_state(top, scope, &mut repository).unwrap_or_else(|error| {
        repository.problem = Some(format!("{error:#}"));
        String::new()
    });
    (repository, diff)
}

/// The full paths of the files that git tracks in the repository at `top`.
pub fn tracked_files(top: &Path) -> Result<Vec<PathBuf>> {
    Ok(paths_in(&git(top, ["ls-files", "-z"], &[])?).map(|path| top.join(path)).collect())
}

/// Fills in `repository` as far as git answers, and returns the diff.
fn read_state(top: &Path, scope: &Scope<'_>, repository: &mut Repository) -> Result<String> {
    let line = |output: Vec<u8>| Some(String::from_utf8_lossy(&output).trim().to_owned()).filter(|it| !it.is_empty());
    let head = line(git(top, ["rev-parse", "--quiet", "--verify", "HEAD"], &[])?);
    repository.commit = Some(head.context("the repository has no commit yet")?);
    repository.remote = line(git(top, ["config", "--get", "remote.origin.url"], &[])?).map(|url| without_login(&url));

    let status = ["status", "--porcelain", "-z", "--untracked-files=no", "--no-renames", "--ignore-submodules=dirty"];
    let status = git(top, status, &[])?;
    // Each entry has two letters and a space in front of its path.
    let modified: Vec<&Path> = status
        .split(|byte| *byte == 0)
        .filter_map(|entry| Some(Path::new(OsStr::from_bytes(entry.get(3..)?))))
        .collect();
    let untracked = untracked_code(top, scope)?;
    let changed: Vec<&Path> = modified.iter().chain(&untracked).copied().collect();
    repository.dirty = Some(!changed.is_empty());
    repository.changed = changed.iter().take(MAX_LISTED).map(|path| path.display().to_string()).collect();
    repository.left_out_of_diff = changed.len();

    let may_be_shown = |path: &&Path| {
        let is_deleted_code = || Kind::of(path).is_some() && !top.join(path).exists();
        !redact::is_secret_file(path) && (scope.files.contains(top.join(path).as_path()) || is_deleted_code())
    };
    let modified: Vec<&Path> = modified.into_iter().filter(may_be_shown).take(MAX_DIFF_FILES).collect();
    let mut parts = diffs_of_tracked(top, &modified, &scope.prefix)?;
    for path in untracked.into_iter().filter(may_be_shown).take(MAX_DIFF_FILES - modified.len()) {
        let content = reading::text(&top.join(path)).known()?;
        parts.extend(content.map(|content| diff_of_new_file(&format!("{}{}", scope.prefix, path.display()), &content)));
    }
    let mut diff = String::new();
    for part in parts {
        if diff.len() + part.len() <= MAX_DIFF_BYTES {
            diff += &scope.redactor.diff(&part);
            repository.left_out_of_diff = repository.left_out_of_diff.saturating_sub(1);
        }
    }
    Ok(diff)
}

/// The files of code that git neither tracks nor ignores, relative to `top`.
fn untracked_code<'a>(top: &Path, scope: &Scope<'a>) -> Result<Vec<&'a Path>> {
    let tracked: BTreeSet<PathBuf> = tracked_files(top)?.into_iter().collect();
    let untracked = scope.files.iter().filter(|file| !tracked.contains(**file));
    // git knows nothing of the files behind a link to a folder, and refuses to be asked about them.
    let is_behind_link = |path: &Path| path.ancestors().skip(1).any(|folder| top.join(folder).is_symlink());
    let mut untracked: Vec<&Path> =
        untracked.filter_map(|file| file.strip_prefix(top).ok()).filter(|path| !is_behind_link(path)).collect();
    if !untracked.is_empty() {
        let input: Vec<u8> = untracked.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
        let ignored = git(top, ["check-ignore", "-z", "--stdin"], &input)?;
        let ignored: BTreeSet<&Path> = paths_in(&ignored).collect();
        untracked.retain(|path| !ignored.contains(path));
    }
    Ok(untracked)
}

/// The diff of each of `paths` against the commit.
fn diffs_of_tracked(top: &Path, paths: &[&Path], prefix: &str) -> Result<Vec<String>> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let prefixes = [format!("--src-prefix=a/{prefix}"), format!("--dst-prefix=b/{prefix}")];
    let options = ["--literal-pathspecs", "diff-index", "-p", &prefixes[0], &prefixes[1], "HEAD", "--"];
    let arguments = options.into_iter().map(OsStr::new).chain(paths.iter().map(|path| path.as_os_str()));
    let mut parts: Vec<String> = Vec::new();
    for line in String::from_utf8_lossy(&git(top, arguments, &[])?).split_inclusive('\n') {
        match parts.last_mut() {
            Some(part) if !line.starts_with(FILE_HEADER) => part.push_str(line),
            _ => parts.push(line.to_owned()),
        }
    }
    Ok(parts)
}

fn diff_of_new_file(name: &str, content: &str) -> String {
    let mut diff = format!("{FILE_HEADER}a/{name} b/{name}\nnew file mode 100644\n");
    if !content.is_empty() {
        diff += &format!("--- /dev/null\n+++ b/{name}\n@@ -0,0 +1,{} @@\n", content.split_inclusive('\n').count());
        diff.extend(content.split_inclusive('\n').flat_map(|line| ["+", line]));
        if !content.ends_with('\n') {
            diff += "\n\\ No newline at end of file\n";
        }
    }
    diff
}

/// Removes the login and the query from a remote's URL. An address such as `git@host:path` has no secret in it.
fn without_login(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.to_owned() };
    let rest = rest.rsplit_once('@').map_or(rest, |(_, after_login)| after_login);
    format!("{scheme}://{}", rest.split(['?', '#']).next().unwrap_or_default())
}

fn paths_in(output: &[u8]) -> impl Iterator<Item = &Path> {
    output.split(|byte| *byte == 0).filter(|path| !path.is_empty()).map(|path| Path::new(OsStr::from_bytes(path)))
}

/// Runs git in `top`, and returns its output. Status 1 is no failure, since git uses it for an empty answer.
fn git(top: &Path, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>, input: &[u8]) -> Result<Vec<u8>> {
    let [mut stdin, mut stdout, stderr] = [tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?];
    stdin.write_all(input)?;
    stdin.rewind()?;
    let mut command = Command::new("git");
    command.args(["--no-optional-locks", "-c", "core.fsmonitor=false", "-C"]).arg(top).args(arguments);
    // These are set inside a git hook, and would select that hook's repository.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        command.env_remove(name);
    }
    command.env("LC_ALL", "C").stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let running = command.spawn().map_err(|error| anyhow!("cannot run git: {error}; install it"))?;
    let status = child::wait_with_timeout(running, TIMEOUT)?
        .with_context(|| format!("git did not answer within {}", text::format_duration(TIMEOUT)))?;
    if !matches!(status.code(), Some(0 | 1)) {
        let said = child::read_output(stderr)?;
        if said.contains("safe.directory") {
            let top = text::shell_word(&top.to_string_lossy());
            bail!("it belongs to another user; if you trust it, run `git config --global --add safe.directory {top}`");
        }
        bail!("git says: {}", said.lines().next().unwrap_or("nothing"));
    }
    if stdout.metadata()?.len() > MAX_OUTPUT_BYTES {
        bail!("git's answer is too large to read");
    }
    let mut output = Vec::new();
    stdout.rewind()?;
    stdout.read_to_end(&mut output)?;
    Ok(output)
}
