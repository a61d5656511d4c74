//! Sends a command's request to the run's supervisor, and starts a supervisor if there is none.
//!
//! The supervisor does the work, so a request is carried out even if the command's terminal is closed.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::socket::{self, Answer};
use crate::domain::run::{Command, Reply, Request};
use crate::shim::protocol::ATTEMPT_VARIABLE;
use crate::store::Store;
use crate::sys::{self, files, raw, user};
use crate::text;

const LOG: &str = "supervisor.log";
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a request is sent, if each supervisor dies before it answers.
const MAX_TRIES: u32 = 10;
/// The exit status of a new supervisor that found the run taken by another.
const ALREADY_SUPERVISED: i32 = 3;

/// A request with a new id, in the name of the user who runs this process.
pub fn request(command: Command) -> Request {
    Request { id: sys::unique_token(), by: user::caller(), command, variables: Default::default() }
}

/// The path of the installed binary. After an upgrade, that is a newer binary than the one that is running.
///
/// The first answer is kept, because pip moves the running binary's file away before it deletes it.
pub fn executable() -> Result<PathBuf> {
    static INSTALLED: OnceLock<PathBuf> = OnceLock::new();
    if let Some(path) = INSTALLED.get() {
        return Ok(path.clone());
    }
    let path = std::env::current_exe().context("cannot find trainctl's own binary")?;
    // The kernel adds this suffix once the running binary's file has been replaced.
    let replaced = path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map(PathBuf::from);
    Ok(INSTALLED.get_or_init(|| replaced.unwrap_or(path)).clone())
}

/// Sends the request and waits for the reply, calling `show_progress` a few times a second.
///
/// If the supervisor dies before it answers, a new one is started and gets the same request.
pub fn send_request(store: &Store, request: &Request, mut show_progress: impl FnMut()) -> Result<Reply> {
    let line = serde_json::to_string(request)? + "\n";
    for _ in 0..MAX_TRIES {
        let mut stream = connect_or_spawn(store)?;
        stream.set_read_timeout(Some(PROGRESS_INTERVAL))?;
        if stream.write_all(line.as_bytes()).is_err() {
            continue;
        }
        let mut reader = BufReader::new(stream);
        let mut answer = Vec::new();
        while reader.read_until(b'\n', &mut answer).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            show_progress();
        }
        show_progress();
        if answer.ends_with(b"\n") {
            return parse_reply(store, &answer);
        }
    }
    bail!("the supervisor keeps dying; the job is left as it is. See {}", store.file(LOG).display())
}

fn parse_reply(store: &Store, answer: &[u8]) -> Result<Reply> {
    if let Ok(Answer::Reply(reply)) = serde_json::from_slice(answer) {
        return Ok(reply);
    }
    let pid = store.supervisor_pid().map_or_else(|| "PID".to_owned(), |pid| pid.to_string());
    bail!(
        "the supervisor is another version of trainctl, which does not know this request; \
         `kill -HUP {pid}` replaces it and leaves the job alone"
    )
}

fn connect_or_spawn(store: &Store) -> Result<UnixStream> {
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    let mut spawned: Option<Child> = None;
    loop {
        let error = match socket::connect(store) {
            Ok(stream) => {
                // Reap the supervisor when it exits, or it would stay a zombie for as long as this command runs.
                if let Some(mut child) = spawned {
                    std::thread::spawn(move || child.wait());
                }
                return Ok(stream);
            }
            Err(error) => error,
        };
        let is_starting = match &mut spawned {
            Some(child) => is_still_starting(store, child)?,
            None => false,
        };
        if !is_starting && !store.is_supervised()? {
            spawned = Some(spawn_supervisor(store)?);
        }
        if Instant::now() > deadline {
            bail!(
                "the run has a supervisor, but it does not answer ({error}); \
                 if it runs on another host, run this command there"
            );
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Returns whether the supervisor that this command spawned is still running. Fails if it has exited with an error.
fn is_still_starting(store: &Store, supervisor: &mut Child) -> Result<bool> {
    let Some(status) = supervisor.try_wait()? else { return Ok(true) };
    if is_startup_failure(status) {
        let log = std::fs::read_to_string(store.file(LOG)).unwrap_or_default();
        let last_line = log.lines().last().unwrap_or("it left no message");
        bail!("the supervisor could not start: {}", last_line.trim_start_matches("error: "));
    }
    Ok(false)
}

fn is_startup_failure(status: ExitStatus) -> bool {
    status.code().is_some_and(|code| code != 0 && code != ALREADY_SUPERVISED)
}

fn spawn_supervisor(store: &Store) -> Result<Child> {
    store.open_for_writing()?;
    let mut command = hidden_command(store, "supervise", &store.private_dir())?;
    let spawned = command.stdin(Stdio::null()).spawn();
    spawned.with_context(|| format!("cannot run {} as the run's owner", command.get_program().display()))
}

/// Prepares one of trainctl's hidden subcommands to run detached from this process. Its stderr goes to the
/// `supervisor.log` in `log_folder`.
pub fn hidden_command(store: &Store, name: &str, log_folder: &Path) -> Result<std::process::Command> {
    let log = open_log(&log_folder.join(LOG));
    let mut command = std::process::Command::new(executable()?);
    command.arg(name).arg(store.runtime_dir()).current_dir("/");
    command.stdout(Stdio::null()).stderr(log.map_or_else(|_| Stdio::null(), Stdio::from));
    // If the job itself calls trainctl, the new process must not be mistaken for one of the job's.
    command.env_remove(ATTEMPT_VARIABLE);
    raw::start_clean(&mut command);
    Ok(command)
}

/// Appends a line to `supervisor.log`, and ignores a failure.
///
/// A command uses this to record what it did, since only the supervisor may write to the journal.
pub fn append_to_log(store: &Store, line: &str) {
    if let Ok(mut log) = open_log(&store.file(LOG)) {
        let _ = log.write_all(format!("{:.0} {}\n", jiff::Timestamp::now(), text::printable(line)).as_bytes());
    }
}

fn open_log(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(files::PRIVATE).open(path)
}
