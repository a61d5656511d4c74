//! One node's folder for one attempt: everything that passes between the supervisor and the job.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::protocol::{self, ProbeReport, ShimEvent, SignalRequest, Spec, Survey};
use crate::domain::run::{Exit, StepCounter};
use crate::sys::procfs::{self, ProcessId};
use crate::sys::reading::{self, Reading, Unknown};
use crate::sys::{files, lock};

/// The boot to which the pids in this folder belong.
const BOOT: &str = "boot";
/// One line for each thing that the launch had to do without.
const WARNINGS: &str = "warnings";
/// Who has said that the node is dead.
const ASSUMED_DEAD: &str = "assumed-dead";

#[derive(Clone, Debug)]
pub struct NodeFolder(PathBuf);

/// Who may write inside. The private folder above keeps the host's other users out either way.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Owner,
    /// For a container that runs as a third user, and reaches the folder by a mount.
    Anyone,
}

/// The shim's events, folded.
#[derive(Debug, Default)]
pub struct ShimReport {
    pub started: Option<ProcessId>,
    pub survey: Survey,
    /// Some survey found a rank below a launcher.
    pub had_ranks: bool,
    pub most_ranks: usize,
    pub terminated: bool,
    pub cut_off: bool,
    pub signalled: bool,
    /// How many ranks it last asked to dump their flight recorders.
    pub asked_for_dumps: usize,
    /// What the operator should hear of.
    pub trouble: Option<String>,
    pub exit: Option<Exit>,
    pub newer_format: bool,
}

impl ShimReport {
    pub fn processes(&self) -> Vec<ProcessId> {
        self.survey.ranks.iter().map(|(_, rank)| *rank).chain(self.survey.launcher).chain(self.started).collect()
    }

    /// For a job whose shim was killed, which is no reason to end it. `members` may be mere leftovers.
    pub fn lives_among(&self, members: &[ProcessId]) -> bool {
        let leaders: Vec<ProcessId> = self.started.into_iter().chain(self.survey.launcher).collect();
        let saving = self.survey.ranks.iter().map(|(_, rank)| rank).filter(|_| self.signalled);
        leaders.iter().chain(saving).any(|process| members.contains(process))
            || leaders.is_empty() && !members.is_empty()
    }
}

impl NodeFolder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Makes each file that the shim appends to, so that it stays the owner's even when the shim is root.
    pub fn prepare(&self, spec: &Spec, access: Access) -> io::Result<()> {
        self.write_the_files(spec, access).map_err(|error| match Unknown::new(&self.0, &error) {
            unknown if unknown.is_transient => unknown.into(),
            _ => error,
        })
    }

    /// Makes the folder and its first file, which shows whether the mount takes writes.
    pub fn create(&self) -> Result<(), Unknown> {
        self.note(BOOT, &procfs::boot_id()).map_err(|error| Unknown::new(&self.0, &error))
    }

    fn write_the_files(&self, spec: &Spec, access: Access) -> io::Result<()> {
        let shared = if access == Access::Anyone { 0o077 } else { 0 };
        let cache = format!("{}/__pycache__", protocol::PROBE_DIR);
        for dir in ["", protocol::REQUESTS_DIR, protocol::STACKS_DIR, protocol::PROBE_DIR, &cache] {
            files::create_private_dir(&self.file(dir))?;
            fs::set_permissions(self.file(dir), Permissions::from_mode(0o700 | shared))?;
        }
        let names =
            [protocol::LOG, protocol::LOCK, protocol::SHIM_EVENTS, protocol::PROBE_EVENTS, protocol::STEP_COUNTER];
        for name in names.into_iter().chain(spec.is_remote.then_some(protocol::BEAT)) {
            let file = OpenOptions::new().create(true).append(true).open(self.file(name))?;
            file.set_permissions(Permissions::from_mode(0o600 | shared & 0o066))?;
        }
        files::replace(&self.file(BOOT), procfs::boot_id().as_bytes(), files::READABLE)?;
        files::replace(&self.file(protocol::SPEC), spec.encode().as_bytes(), files::READABLE)?;
        for (name, source) in super::PROBE {
            files::replace(&self.file(protocol::PROBE_DIR).join(name), source.as_bytes(), files::READABLE)?;
        }
        files::replace(&self.file(protocol::PROGRAM), super::PROGRAM, 0o755)
    }

    /// Drops what only a live job needs. The log and the records stay.
    pub fn tidy(&self) {
        let _ = fs::remove_file(self.file(protocol::PROGRAM));
        let _ = fs::remove_dir_all(self.file(protocol::PROBE_DIR));
    }

    pub fn is_of_this_boot(&self) -> Result<bool, Unknown> {
        Ok(self.read(BOOT)? == Some(procfs::boot_id()))
    }

    /// Unlike `!is_of_this_boot()`, this is proof that no process of the job is left on this host.
    pub fn is_of_another_boot(&self) -> Result<bool, Unknown> {
        Ok(self.read(BOOT)?.is_some_and(|boot| !boot.is_empty() && boot != procfs::boot_id()))
    }

    /// Whether the shim's lock is held. A free lock is no proof of its death: locks may be missing, or hold per mount.
    pub fn shim_holds_its_lock(&self) -> Result<bool, Unknown> {
        let path = self.file(protocol::LOCK);
        lock::is_held(&path).map_err(|error| Unknown::new(&path, &error))
    }

    pub fn is_claimed(&self) -> Result<bool, Unknown> {
        // NFS remembers that a name was missing until its folder is opened again.
        drop(File::open(&self.0));
        Ok(reading::entry(&self.file(protocol::CLAIM)).known()?.is_some_and(|claim| claim.is_file()))
    }

    pub fn is_revoked(&self) -> Result<bool, Unknown> {
        Ok(reading::entry(&self.file(protocol::CLAIM)).known()?.is_some_and(|claim| claim.is_dir()))
    }

    pub fn has(&self, name: &str) -> Result<bool, Unknown> {
        reading::entry(&self.file(name)).exists()
    }

    pub fn host(&self) -> Result<Option<String>, Unknown> {
        Ok(self.read(protocol::HOST)?.filter(|name| !name.is_empty()))
    }

    pub fn note(&self, name: &str, text: &str) -> io::Result<()> {
        files::create_private_dir(&self.0)?;
        files::replace_durably(&self.file(name), text.as_bytes(), files::READABLE)
    }

    /// Should the node come back, its shim kills the job at once.
    pub fn assume_dead(&self, by: &str) -> io::Result<()> {
        self.revoke()?;
        files::optional(self.request(protocol::REQUEST_KILL))?;
        self.note(ASSUMED_DEAD, by)
    }

    pub fn assumed_dead_by(&self) -> Result<Option<String>, Unknown> {
        self.read(ASSUMED_DEAD)
    }

    /// Forbids the job to start, unless a shim has claimed it already.
    pub fn revoke(&self) -> io::Result<()> {
        match files::create_private_dir(&self.file(protocol::CLAIM)) {
            Err(_) if self.is_claimed() == Ok(true) => Ok(()),
            // With no folder to read its spec from, on a full disk say, no shim can start either.
            Err(_) if self.has(protocol::SPEC) == Ok(false) => Ok(()),
            other => other,
        }
    }

    pub fn report(&self) -> Result<ShimReport, Unknown> {
        let mut report = ShimReport::default();
        for event in ShimEvent::parse_all(&self.read(protocol::SHIM_EVENTS)?.unwrap_or_default()) {
            match event {
                ShimEvent::Format(format) => report.newer_format = format > protocol::FORMAT,
                ShimEvent::Started(process) => report.started = Some(process),
                ShimEvent::NotStarted(why) => report.exit = Some(Exit { not_started: Some(why), ..Exit::default() }),
                ShimEvent::Surveyed(survey) => {
                    report.had_ranks |= survey.launcher.is_some() && !survey.ranks.is_empty();
                    report.most_ranks = report.most_ranks.max(survey.ranks.len());
                    report.survey = survey;
                }
                ShimEvent::Terminated | ShimEvent::EndedInSetup => report.terminated = true,
                ShimEvent::CutOff => report.cut_off = true,
                ShimEvent::Signalled => (report.signalled, report.trouble) = (true, None),
                ShimEvent::NotSignalled(why) => report.trouble = Some(format!("could not signal the job: {why}")),
                ShimEvent::KilledLeftovers(names) => {
                    report.trouble =
                        Some(format!("the job's command ended and left processes behind, which were killed: {names}"));
                }
                ShimEvent::AskedForDumps(count) => report.asked_for_dumps = count,
                ShimEvent::RemovedSegments(count, first) => {
                    let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
                    let removed = format!("removed the shared memory that the job had left: {first}{others}");
                    report.trouble = Some(report.trouble.map_or(removed.clone(), |it| format!("{it}; {removed}")));
                }
                ShimEvent::ExitCode(code) => report.exit = Some(Exit { code: Some(code), ..Exit::default() }),
                ShimEvent::ExitSignal(signal) => report.exit = Some(Exit { signal: Some(signal), ..Exit::default() }),
            }
        }
        Ok(report)
    }

    pub fn probe(&self) -> Result<ProbeReport, Unknown> {
        Ok(ProbeReport::parse(&self.read(protocol::PROBE_EVENTS)?.unwrap_or_default()))
    }

    pub fn step_counter(&self) -> Result<Option<StepCounter>, Unknown> {
        let parse = |text: String| {
            let (count, doing) = text.trim().split_once(' ')?;
            Some(StepCounter { count: count.parse().ok()?, evaluating: doing == "eval" })
        };
        Ok(self.read(protocol::STEP_COUNTER)?.and_then(parse))
    }

    /// Speaks for a shim that is not there.
    pub fn append(&self, event: &ShimEvent) -> io::Result<()> {
        appending().open(self.file(protocol::SHIM_EVENTS))?.write_all(format!("{event}\n").as_bytes())
    }

    /// For a job that has died without a word: fails if its log takes no writes, which would explain that.
    pub fn note_an_empty_log(&self) -> Reading<()> {
        let write = |log: &Path| appending().open(log)?.write_all(b"trainctl: the job left no output\n");
        reading::of(&self.file(protocol::LOG), write)
    }

    pub fn warn(&self, message: &str) -> io::Result<()> {
        writeln!(appending().create(true).open(self.file(WARNINGS))?, "{message}")
    }

    pub fn warnings(&self) -> Result<Vec<String>, Unknown> {
        Ok(self.read(WARNINGS)?.iter().flat_map(|text| text.lines()).map(str::to_owned).collect())
    }

    /// The request is the target of a link: that is atomic, and needs no free block on a full disk.
    pub fn request_signal(&self, request: &SignalRequest) -> io::Result<()> {
        let (path, text) = (self.file(protocol::REQUEST_SIGNAL), request.to_string());
        match std::os::unix::fs::symlink(&text, &path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            // Some file systems have no links.
            Err(_) => files::replace(&path, text.as_bytes(), files::READABLE),
            Ok(()) => Ok(()),
        }
    }

    /// For the requests that are only a name.
    pub fn request(&self, name: &str) -> io::Result<()> {
        appending().create(true).open(self.file(name)).map(drop)
    }

    /// `None` for a file that is known to be absent. None of these files begins with a zero byte.
    pub fn read(&self, name: &str) -> Result<Option<String>, Unknown> {
        let path = self.file(name);
        let text = reading::text(&path).known()?;
        let zeros = text.as_ref().filter(|text| text.starts_with('\0'));
        match zeros.map(|_| Unknown::implausible(&path, "it reads as zeros")) {
            Some(unknown) if unknown.is_transient => Err(unknown),
            _ => Ok(text),
        }
    }
}

/// The job may write to this folder, and so could leave a link in a file's place.
fn appending() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.append(true).custom_flags(nix::libc::O_NOFOLLOW);
    options
}
