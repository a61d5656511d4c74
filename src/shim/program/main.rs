//! The shim: a static program that is the parent of a job, and PID 1 if the job runs in a container.
//!
//! The first argument selects what it does:
//!
//! - `run FOLDER` starts the job and serves the supervisor's requests until the job has exited. See [`parent`], which
//!   uses [`job`], [`events`], [`heartbeat`], [`flight_recorder`] and [`shared_memory`].
//! - `tether` and `slurm-task` are what Ray and Slurm run. They start the shim through `detach` and `run-tethered`. See
//!   [`scheduler_proxy`].
//! - The other commands do one thing to a job that has no shim as its parent, and exit. See [`one_shot`].
//!
//! `build.rs` compiles the shim with plain rustc, so it uses only the standard library.

mod events;
mod flight_recorder;
mod heartbeat;
mod job;
mod one_shot;
mod parent;
mod scheduler_proxy;
mod shared_memory;

#[expect(dead_code, reason = "shared with the supervisor, which uses the other half")]
#[path = "../protocol.rs"]
mod protocol;
#[path = "../roles.rs"]
mod roles;

#[path = "../../sys"]
mod sys {
    #[expect(dead_code, reason = "shared with the supervisor, which uses the rest")]
    pub mod procfs;
    pub mod raw;
}

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use parent::StartedBy;

/// The exit status if the shim itself fails. Docker uses the same status if it cannot run a container.
const SHIM_FAILED: u8 = 125;

/// The commands that run for as long as the job does. They run from memory, because the executable is in the run's
/// folder, and a page that a failing mount cannot deliver would kill the process.
const LONG_RUNNING_COMMANDS: [&str; 4] = ["run", scheduler_proxy::RUN, "tether", "slurm-task"];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if arguments.first().is_some_and(|command| LONG_RUNNING_COMMANDS.contains(&command.as_str())) {
        sys::raw::run_from_memory(protocol::PROGRAM);
    }
    let result = match arguments.split_first() {
        Some((command, [folder])) if command == "run" => parent::run(Path::new(folder), StartedBy::Supervisor),
        Some((command, [folder])) if command == scheduler_proxy::RUN => {
            parent::run(Path::new(folder), StartedBy::SchedulerProxy)
        }
        Some((command, [folder])) if command == scheduler_proxy::DETACH => scheduler_proxy::detach(folder),
        Some((command, [folder, attempt_id])) if command == "tether" => {
            scheduler_proxy::run(Path::new(folder), attempt_id, Vec::new())
        }
        Some((command, [folder, attempt_id])) if command == "slurm-task" => {
            scheduler_proxy::run_slurm_task(Path::new(folder), attempt_id)
        }
        Some((command, rest)) => one_shot::run(command, rest).map(|()| 0),
        None => Err(io::Error::other("this program is started by trainctl")),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "trainctl-shim: {error}");
        SHIM_FAILED
    }))
}
