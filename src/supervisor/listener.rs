//! The supervisor's end of the control socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Context, Result};

use super::event_loop::Message;
use crate::control::socket::{Answer, SOCKET};
use crate::store::{HostRun, Store};
use crate::sys::socket;

const LONGEST_REQUEST: u64 = 16 << 20;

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
