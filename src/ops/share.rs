//! Answers a run's `readers` and `operators`. See `control::sharing` for the socket.
//!
//! This process only finds out who is asking. It passes their arguments to a new `trainctl as-teammate`, which decides
//! whether the command is allowed. It outlasts the supervisor, since a run that has failed is when teammates look.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::config_file;
use crate::config::{Config, StateKeys};
use crate::control::client;
use crate::control::sharing::{self, Frame};
use crate::store::{Cache, SecretHash, Snapshot, Store};
use crate::sys::socket::Peer;
use crate::sys::{reading, user};

/// The process exits once the run has been at rest for this long.
const LINGER: Duration = Duration::from_secs(30 * 86_400);
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: u64 = 64 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// The command that prints the web page's data. It hides secrets in its own text, since hiding them in all of its
/// output could break its JSON.
pub const PAGE_DATA: &str = "page-data";

/// What a teammate may do.
#[derive(Clone, Copy, PartialEq, PartialOrd, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Reader,
    Operator,
}

/// Serves the run until it is no longer shared. Returns at once if another process is serving it.
pub fn serve(store: &Store) -> Result<()> {
    store.open_for_writing()?;
    let name = sharing::name_for(store.runtime_dir());
    let listener = match sharing::listen(&name) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            let other = Peer::of(&sharing::connect(&name)?)?.uid;
            ensure!(
                other == user::uid(),
                "the run cannot be shared, because {} holds its socket",
                user::name_of(other)
            );
            return Ok(());
        }
        listener => listener?,
    };
    let watched = store.clone();
    std::thread::spawn(move || {
        wait_until_unshared(&watched);
        std::process::exit(0)
    });

    let connections = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            // Somebody who is refused is answered in turn, and so cannot use up the connections.
            match admit(store, &stream) {
                Ok(_) if connections.load(Ordering::Relaxed) >= MAX_CONNECTIONS => {
                    refuse(&stream, "too many commands are running; try again")
                }
                Ok(guest) => {
                    connections.fetch_add(1, Ordering::Relaxed);
                    let connections = &connections;
                    scope.spawn(move || {
                        if let Err(error) = guest.run_command(store, &stream) {
                            refuse(&stream, &format!("{error:#}"));
                        }
                        connections.fetch_sub(1, Ordering::Relaxed);
                    });
                }
                Err(error) => refuse(&stream, &format!("{error:#}")),
            }
        }
    });
    Ok(())
}

fn wait_until_unshared(store: &Store) {
    let mut last_active = Instant::now();
    while last_active.elapsed() < LINGER {
        std::thread::sleep(CHECK_INTERVAL);
        if store.is_supervised().unwrap_or(false) {
            last_active = Instant::now();
            continue;
        }
        match AllowedGroups::of(store) {
            Ok(access) if access.readers.is_some() || access.operators.is_some() => {}
            Err(error) if reading::is_transient(&error) => {}
            _ => return,
        }
    }
}

/// Who may use the run, and the config of its latest launch.
struct AllowedGroups {
    readers: Option<String>,
    operators: Option<String>,
    config: Config,
}

impl AllowedGroups {
    /// The file counts even if it has a mistake elsewhere, so that access can be withdrawn without a restart.
    fn of(store: &Store) -> Result<Self> {
        let run = Cache::load(store)?.run;
        let Snapshot { source, overrides, config, .. } =
            Snapshot::load(store, &run.spec().context("the run has never been started")?.snapshot)?;
        let StateKeys { readers, operators, .. } = config_file::state_keys(&source, &overrides)?;
        Ok(Self { readers, operators, config })
    }
}

fn refuse(mut stream: &UnixStream, why: &str) {
    let _ = Frame::Stderr(format!("error: {why}\n").into_bytes()).write_to(&mut stream);
    let _ = Frame::Exit(1).write_to(&mut stream);
}

/// A teammate who has been let in.
struct Guest {
    name: String,
    role: Role,
    /// The values to keep out of the output, since a job may print its environment.
    secrets: Vec<SecretHash>,
}

fn admit(store: &Store, stream: &UnixStream) -> Result<Guest> {
    let peer = Peer::of(stream)?;
    let access = AllowedGroups::of(store)?;
    let is_in =
        |group: &Option<String>| group.as_deref().and_then(user::group_id).is_some_and(|id| peer.groups.contains(&id));
    let role = if is_in(&access.operators) {
        Role::Operator
    } else if is_in(&access.readers) {
        Role::Reader
    } else {
        bail!("this run belongs to {}, and you are not among its `readers` or `operators`", user::name_of(user::uid()));
    };
    // After a reboot, the job may have this process's variables, which no snapshot knows.
    let secrets = [Snapshot::all_secrets(store)?, SecretHash::all_of(&access.config)].concat();
    Ok(Guest { name: user::name_of(peer.uid), role, secrets })
}

impl Guest {
    fn run_command(&self, store: &Store, stream: &UnixStream) -> Result<()> {
        stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let mut line = String::new();
        BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
        let arguments: Vec<String> = serde_json::from_str(&line).context("the request is not valid")?;
        stream.set_read_timeout(None)?;
        let hides_its_own = arguments.first().is_some_and(|command| command == PAGE_DATA);
        let secrets_in_output = if hides_its_own { &[][..] } else { &self.secrets };

        let mut command = client::hidden_command(store, "as-teammate", &store.private_dir())?;
        // This is how the journal comes to name the teammate.
        command.env("SUDO_USER", &self.name).arg(self.role.to_string()).arg("--").args(arguments);
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("the command has no output")?;
        let child = Mutex::new(child);
        let lock_child = || child.lock().unwrap_or_else(PoisonError::into_inner);
        let writer = Mutex::new(stream);
        std::thread::scope(|scope| {
            // The teammate has pressed Ctrl-C, or the command has ended. A stop that was requested goes on regardless.
            scope.spawn(|| {
                let _ = std::io::copy(&mut stream.take(1), &mut std::io::sink());
                let _ = lock_child().kill();
            });
            let errors = scope.spawn(|| relay(stderr, &self.secrets, Frame::Stderr, &writer));
            relay(stdout, secrets_in_output, Frame::Stdout, &writer);
            let _ = errors.join();
            let status = loop {
                match lock_child().try_wait() {
                    Ok(None) => {}
                    ended => break ended.ok().flatten().and_then(|status| status.code()),
                }
                std::thread::sleep(Duration::from_millis(2));
            };
            let _ = Frame::Exit(status.and_then(|code| code.try_into().ok()).unwrap_or(1)).write_to(&mut { stream });
            let _ = stream.shutdown(std::net::Shutdown::Both);
        });
        Ok(())
    }
}

/// Sends the output line by line, so that no secret is cut in two, unless its line is longer than a frame.
fn relay(output: impl Read, secrets: &[SecretHash], frame: fn(Vec<u8>) -> Frame, writer: &Mutex<&UnixStream>) {
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    while (&mut output)
        .take(sharing::MAX_FRAME_BYTES as u64 / 2)
        .read_until(b'\n', &mut line)
        .is_ok_and(|read| read > 0)
    {
        let shown = SecretHash::hide(secrets, &std::mem::take(&mut line));
        let mut writer = writer.lock().unwrap_or_else(PoisonError::into_inner);
        if shown.chunks(sharing::MAX_FRAME_BYTES).any(|bytes| frame(bytes.to_vec()).write_to(&mut *writer).is_err()) {
            return;
        }
    }
}
