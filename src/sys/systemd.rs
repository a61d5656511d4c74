//! Sends status notifications to systemd, and finds out why the systemd service is starting or stopping.
//!
//! If trainctl is not running under systemd, the notifications do nothing.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, Once, PoisonError};
use std::time::Instant;
use std::{env, fs, io};

use nix::sys::signal::{self, SigHandler, Signal};
use sd_notify::NotifyState;

use super::files;

/// Why the service is starting or stopping. It is stored as a word in the service's runtime directory.
#[derive(Clone, Copy)]
enum Trigger {
    /// A boot, a change of target, or a restart after a crash.
    Unattended,
    Shutdown,
    /// An operator ran `systemctl`.
    ByHand,
}

impl Trigger {
    fn as_str(self) -> &'static str {
        match self {
            Self::Unattended => "unattended",
            Self::Shutdown => "shutdown",
            Self::ByHand => "by-hand",
        }
    }
}

/// When the event loop last completed an iteration. It is `None` before and after the loop, when preparing data or
/// hashing a checkpoint may legitimately take hours.
static LAST_ITERATION: Mutex<Option<Instant>> = Mutex::new(None);

/// Notifies systemd that the service is ready, and starts a thread that pings systemd's watchdog. The pings stop if the
/// event loop stalls.
pub fn notify_ready() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        let Some(limit) = sd_notify::watchdog_enabled() else { return };
        std::thread::spawn(move || {
            loop {
                if LAST_ITERATION.lock().is_ok_and(|last| last.is_none_or(|last| last.elapsed() < limit / 2)) {
                    let _ = sd_notify::notify(&[NotifyState::Watchdog]);
                }
                std::thread::sleep(limit / 4);
            }
        });
    });
}

/// Records that the event loop has completed an iteration. After the last one, systemd is notified that the service is
/// stopping.
pub fn record_loop_iteration(is_continuing: bool) {
    *LAST_ITERATION.lock().unwrap_or_else(PoisonError::into_inner) = is_continuing.then(Instant::now);
    if !is_continuing {
        // The last checkpoint may still have to be hashed. A `systemctl start` during that time waits and then starts
        // the service again, whereas it would do nothing to a service that seemed to be running.
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
    }
}

/// Sets the line that `systemctl status` shows.
pub fn notify_status(line: &str) {
    let _ = sd_notify::notify(&[NotifyState::Status(&line.replace(char::is_control, " "))]);
}

/// Ignores SIGHUP until the supervisor installs its handler, so that `systemctl reload` does not cancel a preparation.
#[allow(unsafe_code)]
pub fn ignore_reloads() {
    // SAFETY: no handler is installed.
    let _ = unsafe { signal::signal(Signal::SIGHUP, SigHandler::SigIgn) };
}

/// The systemd that runs a service: the host's, or one user's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Manager {
    System,
    User,
}

impl Manager {
    /// Runs `systemctl` and returns its output, which is empty if it cannot be run.
    fn systemctl(self, arguments: &[&str]) -> String {
        let mut command = Command::new("systemctl");
        command.args((self == Self::User).then_some("--user")).args(arguments);
        let output = command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).output();
        output.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned()).unwrap_or_default()
    }

    fn unit_property(self, unit: &str, property: &str) -> String {
        self.systemctl(&["show", "--value", "--property", property, "--", unit])
    }
}

fn trigger_file() -> Option<PathBuf> {
    env::var_os("RUNTIME_DIRECTORY").map(|dir| Path::new(&dir).join("trainctl-occasion"))
}

/// Finds out why `unit` is starting or stopping, and stores the answer for the service to read.
///
/// systemd runs this before each start and stop. The host's systemd runs it as root, because the service's own user
/// could ask only through D-Bus.
pub fn record_trigger(manager: Manager, unit: &str) -> io::Result<()> {
    let trigger = detect_trigger(manager, unit);
    let file = trigger_file().ok_or_else(|| io::Error::other("the systemd service sets no RUNTIME_DIRECTORY"))?;
    if let Some(folder) = file.parent() {
        fs::create_dir_all(folder)?;
    }
    files::replace(&file, trigger.as_str().as_bytes(), files::READABLE)
}

fn detect_trigger(manager: Manager, unit: &str) -> Trigger {
    let wanted_by = manager.unit_property(unit, "WantedBy");
    let system_state = manager.systemctl(&["is-system-running"]);
    if system_state == "stopping" {
        return Trigger::Shutdown;
    }
    if manager.unit_property(unit, "NRestarts") != "0" {
        return Trigger::Unattended;
    }
    if matches!(system_state.as_str(), "initializing" | "starting") {
        // An operator may start the service before a slow boot is over. The boot is the cause only if the service is
        // enabled and has not been stopped since the boot began.
        if wanted_by.is_empty() || manager.unit_property(unit, "InactiveEnterTimestampMonotonic") != "0" {
            return Trigger::ByHand;
        }
        return Trigger::Unattended;
    }
    // `systemctl isolate multi-user.target` starts every enabled service, and the target has a job meanwhile.
    let has_job = |target| !matches!(manager.unit_property(target, "Job").as_str(), "" | "0");
    if wanted_by.split_whitespace().any(has_job) { Trigger::Unattended } else { Trigger::ByHand }
}

fn stored_trigger() -> Option<String> {
    fs::read_to_string(trigger_file()?).ok()
}

/// Whether an operator started the service, rather than a boot or a restart after a crash. It is also true if no
/// trigger has been stored.
pub fn is_started_by_hand() -> bool {
    stored_trigger().is_none_or(|trigger| trigger == Trigger::ByHand.as_str())
}

/// Whether the host is shutting down or rebooting, or a logout is ending the user's systemd that runs this service.
pub fn host_is_shutting_down() -> bool {
    if stored_trigger().is_some_and(|trigger| trigger == Trigger::Shutdown.as_str()) {
        return true;
    }
    sd_notify::booted().unwrap_or(false) && Manager::System.systemctl(&["is-system-running"]) == "stopping"
}
