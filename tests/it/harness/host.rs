//! Polling, and access to the processes and the Docker engine of the machine that runs the tests.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// The system's Python, which has no PyTorch. Test containers have it too, because they mount `/usr`.
pub const PLAIN_PYTHON: &str = "/usr/bin/python3";
/// How long `eventually` waits. It is generous, since only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(240);

fn from_the_test_script(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run the tests with scripts/test"))
}

/// Returns the name of the tiny Docker image that `scripts/test` creates.
pub fn image() -> String {
    from_the_test_script("TRAINCTL_TEST_IMAGE")
}

/// Returns the folder of the Python environment that has Megatron.
pub fn python_env() -> String {
    from_the_test_script("TRAINCTL_TEST_ENV")
}

/// Returns the binary under test: the one that cargo built, unless `TRAINCTL_TEST_BINARY` names another.
pub fn trainctl() -> PathBuf {
    std::env::var_os("TRAINCTL_TEST_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_trainctl").into()).into()
}

/// Polls `check` until it returns a value, and returns that value. Panics after `PATIENCE`, with `what` in the message.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        let checked = Instant::now();
        if let Some(found) = check() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        // A check often runs `trainctl status`, which would take the CPU from a job that is starting. So checks are
        // rarer if they are costly, and as the wait goes on.
        std::thread::sleep(pause.max((checked.elapsed() * 5).min(Duration::from_millis(200))));
        let longest = (began.elapsed() / 20).clamp(Duration::from_millis(100), Duration::from_millis(400));
        pause = longest.min(pause * 3 / 2);
    }
}

/// Runs `docker`, asserts that it succeeds, and returns its trimmed stdout.
#[track_caller]
pub fn docker(arguments: &[&str]) -> String {
    let output = Command::new("docker").args(arguments).output().unwrap();
    assert!(output.status.success(), "docker {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Returns the gid that may use the Docker socket, or an arbitrary gid if there is no socket.
pub fn docker_group() -> u32 {
    fs::metadata("/var/run/docker.sock").map_or(54_321, |socket| socket.gid())
}

/// Sends a signal to a process, and ignores any error.
pub fn send(pid: u64, signal: Signal) {
    let _ = kill(Pid::from_raw(pid.try_into().unwrap()), signal);
}

/// Returns a field of `/proc/PID/stat`, counting from 0 after the process's name.
fn stat_field(pid: u64, index: usize) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(')')?.1.split_whitespace().nth(index)?.to_owned())
}

/// Returns whether a process is running. A zombie counts as running while its other threads are still exiting.
pub fn is_alive(pid: u64) -> bool {
    stat_field(pid, 0).is_some_and(|state| !["Z", "X"].contains(&state.as_str()))
        || stat_field(pid, 17).is_some_and(|threads| threads.parse::<u32>().unwrap() > 1)
}

/// Returns when a running process started, in clock ticks. This tells it from a later process with the same pid.
pub fn running_since(pid: u64) -> Option<String> {
    stat_field(pid, 19).filter(|_| is_alive(pid))
}

/// Returns the pid of a process's parent. Panics if the process is gone.
pub fn parent_of(pid: u64) -> u64 {
    try_parent_of(pid).unwrap()
}

/// Returns the pid of a process's parent, or `None` if the process is gone.
pub fn try_parent_of(pid: u64) -> Option<u64> {
    stat_field(pid, 1)?.parse().ok()
}

/// Returns every pid in `/proc`.
pub fn all_processes() -> impl Iterator<Item = u64> {
    fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Returns a process's arguments joined by spaces, or an empty string if the process is gone.
pub fn command_line(pid: u64) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()).replace('\0', " ")
}

/// Returns the running processes that work in `folder` or have it in their command line. For a test's temporary folder,
/// these are that test's own processes.
pub fn processes_in(folder: &Path) -> Vec<u64> {
    let belongs = |pid: &u64| {
        fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(folder))
            || command_line(*pid).contains(folder.to_str().unwrap())
    };
    all_processes().filter(belongs).filter(|pid| is_alive(*pid)).collect()
}
