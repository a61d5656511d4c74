//! The control socket: one JSON line in, one JSON line out. It lies in private folders, so only the owner and root
//! reach it.
//!
//! There is one in the host's folder for the run, which needs no mount, and one in the run's own folder, where version
//! 0.1.0 looks. Either will do.

use std::io;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use crate::domain::run::Reply;
use crate::store::Store;
use crate::sys::socket;

pub const SOCKET: &str = "control.sock";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Reply(Reply),
    /// The caller is another version of trainctl.
    NotUnderstood(String),
}

pub fn connect(store: &Store) -> io::Result<UnixStream> {
    let on_the_host = store.host().and_then(|host| socket::connect(host.path(), SOCKET).ok());
    on_the_host.map_or_else(|| socket::connect(&store.private_dir(), SOCKET), Ok)
}
