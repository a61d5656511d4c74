//! Starts, signals and kills a job's processes.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::protocol::{self, ProbeReport, ShimEvent, ShimSpec, SignalRequest};
use crate::sys::procfs::Process;
use crate::sys::raw;

/// Starts the job's command with `variables` added to the shim's environment, and returns its pid. An error is a
/// message for the user.
pub fn spawn(folder: &Path, spec: &ShimSpec, variables: &[(&str, OsString)]) -> Result<u32, String> {
    let (program, arguments) = spec.argv.split_first().ok_or("the command is empty")?;
    env::set_current_dir(&spec.workdir).map_err(|error| format!("cannot enter workdir {}: {error}", spec.workdir))?;
    if let Some(script) = &spec.script
        && !Path::new(script).exists()
    {
        return Err(format!("the job cannot see {script}; correct job.script, or mount its folder where the job runs"));
    }

    // The output goes to a file rather than a pipe, so the job never blocks on it and needs no running reader.
    let open_log = || {
        let log = OpenOptions::new().append(true).open(folder.join(protocol::LOG));
        log.map_err(|error| format!("cannot open the job's log: {error}"))
    };
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(open_log()?).stderr(open_log()?);
    command.envs(variables.iter().cloned());
    if spec.probe {
        let mut path = folder.join(protocol::PROBE_DIR).into_os_string();
        if let Some(inherited) = env::var_os("PYTHONPATH").filter(|inherited| !inherited.is_empty()) {
            path.push(":");
            path.push(inherited);
        }
        command.env("PYTHONPATH", path);
    }
    raw::allow_many_open_files();
    let child = raw::start_clean(&mut command).spawn();
    child
        .map(|child| child.id())
        .map_err(|error| format!("cannot run {program}: {error}; {}", protocol::CANNOT_RUN_ADVICE))
}

/// Sends the stop signal, unless the file `marker` shows that it has already been sent. Reaching any one target counts
/// as success.
pub fn signal_once(request: &SignalRequest, marker: &Path) -> ShimEvent {
    // Any other failure to create the marker, such as a full disk, must not keep the job from saving.
    if File::create_new(marker).is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists) {
        return ShimEvent::Signalled;
    }
    let mut failures = Vec::new();
    for target in &request.targets {
        if let Err(error) = raw::send_signal(*target, request.signal) {
            failures.push(format!("pid {}: {error}", target.pid));
        }
    }
    if failures.len() < request.targets.len() {
        return ShimEvent::Signalled;
    }
    let _ = fs::remove_file(marker);
    ShimEvent::NotSignalled(failures.join("; "))
}

/// Sends SIGKILL to every process, and returns the first error. A process that is already gone is no error.
///
/// List parents before their children, so that no parent gets the chance to restart a child.
pub fn kill(processes: &[&Process]) -> io::Result<()> {
    let mut result = Ok(());
    for process in processes {
        if let Err(error) = raw::send_signal(process.id, raw::SIGKILL)
            && error.kind() != io::ErrorKind::NotFound
            && result.is_ok()
        {
            result = Err(error);
        }
    }
    result
}

/// Reads the probe's events. A file that starts with a zero byte is a bad read from a network file system.
pub fn read_probe(folder: &Path) -> io::Result<ProbeReport> {
    let bytes = fs::read(folder.join(protocol::PROBE_EVENTS))?;
    if bytes.first() == Some(&0) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(ProbeReport::parse(&String::from_utf8_lossy(&bytes)))
}
