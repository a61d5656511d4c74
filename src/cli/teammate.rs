//! Commands on a run that belongs to another user: sending them to the owner's process, and the list of those allowed.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use super::project::Selection;
use super::{Command, checkpoints};
use crate::control::RunView;
use crate::control::sharing::{self, Frame};
use crate::error::ExitError;
use crate::ops::share::Role;
use crate::store::{NotOwner, Store};
use crate::sys::socket::Peer;
use crate::sys::user;
use crate::text;

// The process that answers teammates passes these to the installed binary, which may be newer.
#[derive(clap::Args)]
pub struct Args {
    /// The run's state folder
    runtime_dir: PathBuf,
    /// What the teammate may do
    role: Role,
    /// The teammate's command line
    #[arg(last = true)]
    pub arguments: Vec<String>,
}

impl Args {
    /// Fails unless the teammate may run `command`. Returns the selection of the shared run, and of nothing else.
    pub(super) fn permit(&self, asked: &Selection, command: &Command) -> Result<Selection> {
        if !asked.overrides.is_empty() || asked.scratch {
            bail!(ExitError::Usage("only the run's owner can use --set and --scratch".to_owned()));
        }
        match role_needed(command) {
            Some(needed) if needed <= self.role => {}
            Some(_) => bail!("only the run's owner and its `operators` may do that"),
            None if matches!(command, Command::Report(_)) => bail!("write another user's report with `-o - > FILE`"),
            None => bail!("only the run's owner may do that; ask {}, or use sudo", user::name_of(user::uid())),
        }
        let store = Store::new(self.runtime_dir.clone());
        let config = RunView::of(&store)?.snapshot.context("the run has never been launched")?.source;
        Ok(Selection { store: Some(store), ..Selection::of_file(&config) })
    }
}

/// The command runs as the owner. So one that is allowed here must take no path, and must launch nothing.
fn role_needed(command: &Command) -> Option<Role> {
    let reader_if = |is_allowed: bool| is_allowed.then_some(Role::Reader);
    match command {
        Command::Status(_)
        | Command::Metrics
        | Command::Events(_)
        | Command::PageData(_)
        | Command::Runs(_)
        | Command::Wait(_) => Some(Role::Reader),
        Command::Checkpoints(checkpoints::Command::List(_)) => Some(Role::Reader),
        Command::Checkpoints(checkpoints::Command::Show(args)) => reader_if(!args.diff),
        Command::Explain(args) => reader_if(args.log.is_none()),
        Command::Logs(args) => reader_if(!args.compress),
        Command::Report(args) => reader_if(args.is_for_teammates()),
        Command::Lr(args) => reader_if(args.scale.is_none()),
        Command::Skip(args) => reader_if(args.steps.is_none() && !args.clear),
        Command::Save(_) | Command::Stacks(_) => Some(Role::Operator),
        // Without a handler, the signal would kill the job unsaved.
        Command::GracefulStop(args) => (!args.stop.assume_armed).then_some(Role::Operator),
        _ => None,
    }
}

/// Has the owner's process run this process's command line. If the run is not shared, `refusal` stands.
pub fn forward(refusal: &NotOwner) -> Result<ExitCode> {
    let connected = sharing::connect(&sharing::name_for(&refusal.runtime_dir)).ok();
    let Some(stream) = connected.filter(|stream| Peer::of(stream).is_ok_and(|peer| peer.uid == refusal.owner)) else {
        bail!("{refusal}. Its owner can open it to a group with `readers` or `operators`");
    };
    let arguments: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let status = sharing::ask(stream, &arguments, |frame| match frame {
        Frame::Stdout(bytes) => print(io::stdout(), &bytes),
        Frame::Stderr(bytes) => print(io::stderr(), &bytes),
        Frame::Exit(_) => Ok(()),
    });
    match status {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
        status => Ok(status.context("the process that shares the run has gone; see `trainctl status`")?.into()),
    }
}

fn print(mut out: impl Write + IsTerminal, bytes: &[u8]) -> io::Result<()> {
    if out.is_terminal() {
        return out.write_all(text::printable(&text::without_colours(&String::from_utf8_lossy(bytes))).as_bytes());
    }
    out.write_all(bytes)
}
