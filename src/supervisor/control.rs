//! The control socket: one JSON line in, one JSON line out. It lies in private folders, so only the owner and root
//! reach it.
//!
//! There is one in the host's folder for the run, which needs no mount, and one in the run's own folder, where version
//! 0.1.0 looks. Either will do.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::event_loop::Message;
use crate::domain::run::Reply;
use crate::store::{HostRun, Store};
use crate::sys::socket;

pub const SOCKET: &str = "control.sock";
const LONGEST_REQUEST: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Reply(Reply),
    /// The caller is another version of trainctl.
    NotUnderstood(String),
}

pub fn listen(store: &Store, host: Option<&HostRun>, inbox: &Sender<Message>) -> Result<()> {
    let on_the_host = host.and_then(|host| socket::listen(host.path(), SOCKET).ok());
    let in_the_run = match socket::listen(&store.private_dir(), SOCKET) {
        Err(_) if on_the_host.is_some() => None,
        listener => Some(listener.with_context(|| {
            format!("cannot create {}; set runtime_dir to a folder on a local disk", store.file(SOCKET).display())
        })?),
    };
    on_the_host.into_iter().chain(in_the_run).for_each(|listener| serve(listener, inbox.clone()));
    Ok(())
}

pub fn connect(store: &Store) -> io::Result<UnixStream> {
    let on_the_host = store.host().and_then(|host| socket::connect(host.path(), SOCKET).ok());
    on_the_host.map_or_else(|| socket::connect(&store.private_dir(), SOCKET), Ok)
}

fn serve(listener: UnixListener, inbox: Sender<Message>) {
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            // A caller that was suspended half-way must not hold up the next.
            let _ = stream.set_read_timeout(Some(Duration::from_secs(2)));
            let mut line = String::new();
            if BufReader::new((&stream).take(LONGEST_REQUEST)).read_line(&mut line).is_err() || line.is_empty() {
                continue;
            }
            match serde_json::from_str(&line) {
                Ok(request) => drop(inbox.send(Message::Caller(Box::new(request), stream))),
                Err(error) => answer(stream, &Answer::NotUnderstood(error.to_string())),
            }
        }
    });
}

/// The caller may be gone, with its terminal. What it asked for goes on regardless.
pub fn answer(mut stream: UnixStream, answer: &Answer) {
    if let Ok(line) = serde_json::to_string(answer) {
        let _ = stream.write_all(format!("{line}\n").as_bytes());
    }
}
