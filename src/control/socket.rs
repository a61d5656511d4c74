//! The control socket, on which a command sends the supervisor one line of JSON and gets one line back.
//!
//! A supervisor listens in two places, and either will do. The socket in the host's folder for the run needs no mount.
//! The socket in the run's own folder is where version 0.1.0 connects. Both folders are private, so only the run's
//! owner and root can connect.

use std::io;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use crate::domain::run::Reply;
use crate::store::Store;
use crate::sys::socket;

/// The socket's file name, in both folders.
pub const SOCKET: &str = "control.sock";

/// What the supervisor sends back for a request.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Reply(Reply),
    /// The request could not be parsed, which means that it came from another version of trainctl.
    NotUnderstood(String),
}

/// Connects to the run's supervisor. It tries the socket that needs no mount first.
pub fn connect(store: &Store) -> io::Result<UnixStream> {
    if let Some(host) = store.host_run()
        && let Ok(stream) = socket::connect(host.path(), SOCKET)
    {
        return Ok(stream);
    }
    socket::connect(&store.private_dir(), SOCKET)
}
