//! The proxy that Slurm or Ray runs as its task, in place of the job.
//!
//! These schedulers send SIGTERM to every descendant of their task, which would kill torchrun and the ranks without a
//! save. So the proxy starts the shim as an orphan, outside that tree of processes, and keeps a pipe to it:
//!
//! - When the proxy receives a signal to stop, it writes a byte to the pipe, and the shim stops the job with a save.
//! - When the proxy is killed, the pipe closes and the shim kills the job. So the job never outlives its task.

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
use crate::sys::procfs::{ProcessId, ProcessTable};
use crate::sys::raw::{self, Waker};

/// The command of the intermediate process, which starts the shim and exits.
pub const DETACH: &str = "detach";
/// The command of a shim whose stdin is the pipe from the proxy.
pub const RUN: &str = "run-tethered";

/// Runs the proxy as one task of `srun`. Every task gets the same arguments, so each works out its own node's folder
/// and rendezvous variables from Slurm's environment.
pub fn run_slurm_task(first_node_folder: &Path, attempt_id: &str) -> io::Result<u8> {
    let variable = |name: &str| env::var(name).map_err(|_| io::Error::other(format!("Slurm has not set {name}")));
    let mut folder = first_node_folder.to_owned();
    let mut variables = Vec::new();
    if variable("SLURM_NNODES")? != "1" {
        let index = variable("SLURM_NODEID")?;
        folder.set_file_name(protocol::node_folder_name(&index));
        // srun runs on the first node, so the launch node's address is the master's.
        let master = variable("MASTER_ADDR").or_else(|_| variable("SLURM_LAUNCH_NODE_IPADDR"))?;
        variables =
            [protocol::rendezvous_variables("NODE_RANK", index), protocol::rendezvous_variables("MASTER_ADDR", master)]
                .concat();
    }
    if !folder.join(protocol::CLAIM).exists() {
        fs::write(folder.join(protocol::HOST), variable("SLURMD_NODENAME")?)?;
    }
    run(&folder, attempt_id, variables)
}

/// Starts the shim with `variables` added, and relays stop signals to it. Returns the job's exit status once no process
/// of the job is left.
pub fn run(folder: &Path, attempt_id: &str, variables: Vec<(String, String)>) -> io::Result<u8> {
    if folder.join(protocol::CLAIM).exists() {
        return Err(io::Error::other(protocol::ALREADY_CLAIMED_MESSAGE));
    }
    let mut waker = Waker::new(&[raw::SIGTERM, raw::SIGINT, raw::SIGHUP])?;
    let mut command = raw::this_program(protocol::PROGRAM);
    command.arg(DETACH).arg(folder).envs(variables).env(protocol::ATTEMPT_VARIABLE, attempt_id);
    let mut intermediate = raw::start_clean(&mut command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut pipe_to_shim = intermediate.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let output = intermediate.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    intermediate.wait()?;

    let mut lines = BufReader::new(output).lines().map_while(Result::ok);
    let shim = lines.find_map(|line| ProcessId::parse(&line));
    let _ = writeln!(io::stdout(), "The job's output goes to {}", folder.join(protocol::LOG).display());
    while let Some(shim) = shim
        && shim.is_alive()
    {
        let received_signal = !waker.wait(Duration::from_millis(200)).is_empty();
        if received_signal {
            let _ = pipe_to_shim.write_all(b"!");
        }
        // The shim may have been suspended by SIGSTOP, and only this process is in a position to resume it.
        if received_signal || folder.join(protocol::REQUEST_KILL).exists() {
            let _ = raw::send_signal(shim, raw::SIGCONT);
        }
    }

    if let Some(status) = recorded_exit_status(folder) {
        return Ok(status);
    }
    // The shim died early, so whatever remains of the job has to be killed from here.
    let table = ProcessTable::read();
    let _ = job::kill(&table.with_descendants(&table.with_variable(protocol::ATTEMPT_VARIABLE, attempt_id)));
    Err(io::Error::other("the shim left no exit record"))
}

/// Returns the job's exit status from the shim's events, in the form that a shell would report.
fn recorded_exit_status(folder: &Path) -> Option<u8> {
    let events = fs::read_to_string(folder.join(protocol::SHIM_EVENTS)).ok()?;
    ShimEvent::parse_all(&events).find_map(|event| match event {
        ShimEvent::ExitCode(code) => u8::try_from(code).ok(),
        ShimEvent::ExitSignal(signal) => u8::try_from(128 + signal).ok(),
        _ => None,
    })
}

/// Starts the shim, prints its process id and returns. The shim becomes an orphan when this process exits.
pub fn detach(folder: &str) -> io::Result<u8> {
    let shim = raw::this_program(protocol::PROGRAM).args([RUN, folder]).stdout(Stdio::null()).spawn()?;
    if let Some(shim) = ProcessId::of(shim.id()) {
        writeln!(io::stdout(), "{shim}")?;
    }
    Ok(0)
}

/// The shim's end of the pipe from the proxy.
pub struct ProxyPipe(Arc<AtomicBool>);

impl ProxyPipe {
    /// Starts a thread that reads the pipe, and sends `shim` a SIGTERM for each byte that arrives.
    pub fn watch(shim: ProcessId) -> Self {
        let is_closed = Arc::new(AtomicBool::new(false));
        let closed = is_closed.clone();
        std::thread::spawn(move || {
            while io::stdin().read_exact(&mut [0]).is_ok() {
                let _ = raw::send_signal(shim, raw::SIGTERM);
            }
            closed.store(true, Ordering::SeqCst);
            // SIGHUP has no meaning to the shim, and only wakes its loop.
            let _ = raw::send_signal(shim, raw::SIGHUP);
        });
        Self(is_closed)
    }

    /// Whether the proxy has exited.
    pub fn is_closed(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}
