//! What a scheduler runs in the job's place.
//!
//! Slurm and Ray send SIGTERM to every process below their task, which would kill torchrun and the ranks unsaved. So
//! the shim is not below it. It hears of a SIGTERM through a pipe, and kills the job when that pipe closes: the job
//! never outlives what the scheduler knows of it.

use std::env;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::job;
use crate::protocol::{self, ShimEvent};
use crate::sys::procfs::{ProcessId, Table};
use crate::sys::raw::{self, Waker};

pub const DETACH: &str = "detach";
pub const RUN: &str = "run-tethered";

/// `first` is the folder of the first node.
pub fn hold_for_slurm(first: &Path, mark: &str) -> io::Result<u8> {
    let variable = |name: &str| env::var(name).map_err(|_| io::Error::other(format!("Slurm has not set {name}")));
    let (mut folder, mut variables) = (first.to_owned(), Vec::new());
    if variable("SLURM_NNODES")? != "1" {
        let index = variable("SLURM_NODEID")?;
        folder.set_file_name(protocol::node_folder_name(&index));
        // srun runs on the first node.
        let master = variable("MASTER_ADDR").or_else(|_| variable("SLURM_LAUNCH_NODE_IPADDR"))?;
        variables = [protocol::rendezvous("NODE_RANK", index), protocol::rendezvous("MASTER_ADDR", master)].concat();
    }
    if !folder.join(protocol::CLAIM).exists() {
        fs::write(folder.join(protocol::HOST), variable("SLURMD_NODENAME")?)?;
    }
    hold(&folder, mark, variables)
}

/// Returns the job's status once no process of it is left.
pub fn hold(folder: &Path, mark: &str, variables: Vec<(String, String)>) -> io::Result<u8> {
    if folder.join(protocol::CLAIM).exists() {
        return Err(io::Error::other(protocol::CLAIMED_BEFORE));
    }
    let mut waker = Waker::new(&[raw::SIGTERM, raw::SIGINT, raw::SIGHUP])?;
    let mut command = raw::this_program(protocol::PROGRAM);
    command.arg(DETACH).arg(folder).envs(variables).env(protocol::ATTEMPT_VARIABLE, mark);
    let mut between = raw::start_clean(&mut command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut lifeline, said) = between.stdin.take().zip(between.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    between.wait()?;

    let mut said = BufReader::new(said).lines().map_while(Result::ok);
    let shim = said.find_map(|line| ProcessId::parse(&line));
    let _ = writeln!(io::stdout(), "The job's output goes to {}", folder.join(protocol::LOG).display());
    while let Some(shim) = shim.filter(|shim| shim.is_alive()) {
        let is_told_to_stop = !waker.wait(Duration::from_millis(200)).is_empty();
        if is_told_to_stop {
            let _ = lifeline.write_all(b"!");
        }
        // Nobody else can thaw a shim that has been stopped.
        if is_told_to_stop || folder.join(protocol::REQUEST_KILL).exists() {
            let _ = raw::send_signal(shim, raw::SIGCONT);
        }
    }

    let events = fs::read_to_string(folder.join(protocol::SHIM_EVENTS)).unwrap_or_default();
    let status = ShimEvent::parse_all(&events).find_map(|event| match event {
        ShimEvent::ExitCode(code) => u8::try_from(code).ok(),
        ShimEvent::ExitSignal(signal) => u8::try_from(128 + signal).ok(),
        _ => None,
    });
    status.ok_or_else(|| {
        let table = Table::read();
        let _ = job::kill(&table.family(&table.with_variable(protocol::ATTEMPT_VARIABLE, mark)));
        io::Error::other("the shim left no exit record")
    })
}

/// Starts the shim, says which process it is, and leaves it an orphan.
pub fn detach(folder: &str) -> io::Result<u8> {
    let shim = raw::this_program(protocol::PROGRAM).args([RUN, folder]).stdout(Stdio::null()).spawn()?;
    ProcessId::of(shim.id()).iter().try_for_each(|shim| writeln!(io::stdout(), "{shim}")).map(|()| 0)
}

/// The shim's end of the pipe.
pub struct Lifeline(Arc<AtomicBool>);

impl Lifeline {
    pub fn watch(shim: ProcessId) -> Self {
        let is_cut = Arc::new(AtomicBool::new(false));
        let cut = is_cut.clone();
        std::thread::spawn(move || {
            while io::stdin().read_exact(&mut [0]).is_ok() {
                let _ = raw::send_signal(shim, raw::SIGTERM);
            }
            cut.store(true, Ordering::SeqCst);
            // It only wakes the shim.
            let _ = raw::send_signal(shim, raw::SIGHUP);
        });
        Self(is_cut)
    }

    pub fn is_cut(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}
