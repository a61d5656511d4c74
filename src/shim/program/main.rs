//! The shim: a static program that is the parent of a job, and PID 1 of its container.
//!
//! `build.rs` compiles it with plain rustc, so it uses the standard library alone.

mod beacon;
mod events;
mod flight_recorder;
mod job;
mod one_shot;
mod parent;
mod scheduler_proxy;
mod segments;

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

/// Like Docker's own code for "the container could not run its command".
const SHIM_FAILED: u8 = 125;

/// These last as long as the job. Their file is in the run's folder, and a page that a mount fails to bring is fatal.
const LONG_LIVED: [&str; 4] = ["run", scheduler_proxy::RUN, "tether", "slurm-task"];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if arguments.first().is_some_and(|verb| LONG_LIVED.contains(&verb.as_str())) {
        sys::raw::run_from_memory(protocol::PROGRAM);
    }
    let result = match arguments.split_first() {
        Some((verb, [folder])) if verb == "run" => parent::run(Path::new(folder), false),
        Some((verb, [folder])) if verb == scheduler_proxy::RUN => parent::run(Path::new(folder), true),
        Some((verb, [folder])) if verb == scheduler_proxy::DETACH => scheduler_proxy::detach(folder),
        Some((verb, [folder, mark])) if verb == "tether" => scheduler_proxy::hold(Path::new(folder), mark, Vec::new()),
        Some((verb, [folder, mark])) if verb == "slurm-task" => {
            scheduler_proxy::hold_for_slurm(Path::new(folder), mark)
        }
        Some((verb, rest)) => one_shot::run(verb, rest).map(|()| 0),
        None => Err(io::Error::other("this program is started by trainctl")),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "trainctl-shim: {error}");
        SHIM_FAILED
    }))
}
