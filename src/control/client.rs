//! Asks a run's supervisor, and starts one if there is none. So whatever is asked for outlives the caller's terminal.

use std::fs::OpenOptions;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::socket::{self, Answer};
use crate::domain::run::{Command, Reply, Request};
use crate::shim::protocol::ATTEMPT_VARIABLE;
use crate::store::Store;
use crate::sys::{self, files, raw, user};

const LOG: &str = "supervisor.log";
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
const MOST_REVIVALS: u32 = 10;

pub fn request(command: Command) -> Request {
    Request { id: sys::unique_token(), by: user::caller(), command, variables: Default::default() }
}

/// The installed binary, which after an upgrade is not the one that is running.
pub fn executable() -> Result<PathBuf> {
    let path = std::env::current_exe().context("cannot find trainctl's own binary")?;
    Ok(path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or(path.clone(), PathBuf::from))
}

/// Calls `meanwhile` a few times a second. A supervisor that dies before it answers is replaced and asked again.
pub fn ask(store: &Store, request: &Request, mut meanwhile: impl FnMut()) -> Result<Reply> {
    let line = serde_json::to_string(request)? + "\n";
    for _ in 0..MOST_REVIVALS {
        let mut stream = connect(store)?;
        stream.set_read_timeout(Some(PROGRESS_INTERVAL))?;
        if stream.write_all(line.as_bytes()).is_err() {
            continue;
        }
        let (mut reader, mut answer) = (BufReader::new(stream), Vec::new());
        while reader.read_until(b'\n', &mut answer).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            meanwhile();
        }
        meanwhile();
        let why = match serde_json::from_slice(&answer) {
            _ if !answer.ends_with(b"\n") => continue,
            Ok(Answer::Reply(reply)) => return Ok(reply),
            Ok(Answer::NotUnderstood(why)) => why,
            Err(error) => error.to_string(),
        };
        let pid = store.supervisor_pid().map_or_else(|| "PID".to_owned(), |pid| pid.to_string());
        bail!(
            "the supervisor is another version of trainctl ({why}); `kill -HUP {pid}` replaces it and leaves the job alone"
        );
    }
    bail!("the supervisor keeps dying; the job is left as it is. See {}", store.file(LOG).display())
}

fn connect(store: &Store) -> Result<UnixStream> {
    let deadline = Instant::now() + Duration::from_secs(60);
    let mut spawned: Option<Child> = None;
    loop {
        let error = match socket::connect(store) {
            Ok(stream) => {
                // Or it would linger as a zombie below a caller that lives long.
                if let Some(mut child) = spawned {
                    std::thread::spawn(move || child.wait());
                }
                return Ok(stream);
            }
            Err(error) => error,
        };
        match spawned.as_mut().map(Child::try_wait).transpose()? {
            // Status 3: another supervisor got there first.
            Some(Some(status)) if status.code().is_some_and(|code| code != 0 && code != 3) => {
                let log = std::fs::read_to_string(store.file(LOG)).unwrap_or_default();
                bail!(
                    "the supervisor could not start: {}",
                    log.lines().last().unwrap_or("it left no message").trim_start_matches("error: ")
                );
            }
            Some(None) => {}
            _ if store.is_supervised()? => {}
            _ => spawned = Some(spawn(store)?),
        }
        if Instant::now() > deadline {
            bail!(
                "a supervisor holds the run, but does not answer ({error}); if it runs on another host, run this command there"
            );
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn spawn(store: &Store) -> Result<Child> {
    store.open_for_writing()?;
    let mut command = helper(store, "supervise", &store.private_dir())?;
    let spawned = command.stdin(Stdio::null()).spawn();
    spawned.with_context(|| format!("cannot run {} as the run's owner", command.get_program().display()))
}

/// One of trainctl's hidden commands, with no tie to this process. It writes to the log in `log_folder`.
pub fn helper(store: &Store, name: &str, log_folder: &Path) -> Result<std::process::Command> {
    let log = OpenOptions::new().create(true).append(true).mode(files::PRIVATE).open(log_folder.join(LOG));
    let mut command = std::process::Command::new(executable()?);
    command.arg(name).arg(store.runtime_dir()).current_dir("/").stdout(Stdio::null());
    // A job that calls trainctl must not have the supervisor taken for one of its processes.
    command.stderr(log.map_or_else(|_| Stdio::null(), Stdio::from)).env_remove(ATTEMPT_VARIABLE);
    raw::start_clean(&mut command);
    Ok(command)
}

/// For what a command does that the journal, which is the supervisor's alone, cannot have. A failure is no matter.
pub fn add_to_the_log(store: &Store, line: &str) {
    let file = OpenOptions::new().append(true).create(true).mode(files::PRIVATE).open(store.file(LOG));
    let _ = file.and_then(|mut file| {
        file.write_all(format!("{:.0} {}\n", jiff::Timestamp::now(), crate::text::printable(line)).as_bytes())
    });
}
