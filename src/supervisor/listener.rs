//! The supervisor's end of the control socket. It passes each command's request to the event loop.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result};

use super::message::{Inbox, Message};
use crate::control::socket::{Answer, SOCKET};
use crate::store::{HostRun, Store};
use crate::sys::socket;

const MAX_REQUEST_BYTES: u64 = 16 << 20;
/// A command that was suspended while sending its request must not hold up the next command.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// Listens in the host's folder for the run and in the run's own folder. It fails only if neither works.
pub fn listen(store: &Store, host: Option<&HostRun>, inbox: &Inbox) -> Result<()> {
    let in_host_folder = host.and_then(|host| socket::listen(host.path(), SOCKET).ok());
    let in_run_folder = match socket::listen(&store.private_dir(), SOCKET) {
        Err(_) if in_host_folder.is_some() => None,
        listener => Some(listener.with_context(|| {
            format!("cannot create {}; set runtime_dir to a folder on a local disk", store.file(SOCKET).display())
        })?),
    };
    for listener in [in_host_folder, in_run_folder].into_iter().flatten() {
        let inbox = inbox.clone();
        std::thread::spawn(move || accept_requests(&listener, &inbox));
    }
    Ok(())
}

fn accept_requests(listener: &UnixListener, inbox: &Inbox) {
    for connection in listener.incoming().flatten() {
        let _ = connection.set_read_timeout(Some(READ_TIMEOUT));
        let mut line = String::new();
        if BufReader::new((&connection).take(MAX_REQUEST_BYTES)).read_line(&mut line).is_err() || line.is_empty() {
            continue;
        }
        match serde_json::from_str(&line) {
            Ok(request) => inbox.send(Message::Request(Box::new(request), connection)),
            Err(error) => answer(connection, &Answer::NotUnderstood(error.to_string())),
        }
    }
}

/// Sends the answer and closes the connection.
///
/// A failure is ignored: the command may have died with its terminal, and its request is carried out regardless.
pub fn answer(mut connection: UnixStream, answer: &Answer) {
    if let Ok(line) = serde_json::to_string(answer) {
        let _ = connection.write_all(format!("{line}\n").as_bytes());
    }
}
