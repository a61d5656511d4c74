//! What differs between makers of accelerators: how their devices are listed, and how a container gets them.

mod ascend;
mod mthreads;
mod nvidia;

use std::io::ErrorKind;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::config::{Accelerator, BindMount, Config};
use crate::sys::child;

/// With persistence mode off, eight GPUs take many seconds to wake.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub trait Vendor: Sync {
    fn terms(&self) -> Terms;

    /// `None` where the tool answers, and nothing can be made of it.
    fn inventory(&self, ask: Ask<'_>) -> Result<Option<Vec<Device>>, Silence>;

    /// For a job that gets devices at all.
    fn access(&self, config: &Config) -> Access;
}

pub fn of(config: &Config) -> &'static dyn Vendor {
    match config.job.accelerator {
        Accelerator::Nvidia => &nvidia::Nvidia,
        Accelerator::Ascend => &ascend::Ascend,
        Accelerator::Mthreads => &mthreads::Mthreads,
    }
}

pub struct Terms {
    pub noun: &'static str,
    pub tool: &'static str,
    /// The tool's arguments for the report on a hang, where the idle device is often the one to blame.
    pub report: &'static [&'static str],
    /// Chooses among the devices that a process has.
    pub visible_variable: &'static str,
    /// The library of collectives, if it goes between nodes by InfiniBand. Its variables begin with this name.
    pub infiniband_user: Option<&'static str>,
}

/// Runs the maker's tool with these arguments, wherever the devices are.
pub type Ask<'a> = &'a dyn Fn(&[&str]) -> Result<String, Silence>;

#[derive(Debug, PartialEq)]
pub enum Silence {
    NoProgram,
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub index: String,
    pub uuid: Option<String>,
    pub used_mebibytes: u64,
    pub load_percent: Option<u64>,
    /// More is in use than an idle one has, whether or not its holder can be seen.
    pub is_busy: bool,
    pub holders: Vec<u32>,
    /// What keeps it from training, and the fix.
    pub fault: Option<String>,
    pub caution: Option<String>,
    /// What must finish before it can train, and the fix in case that never does.
    pub awaits: Option<String>,
}

/// What a container needs to reach the devices.
#[derive(Default)]
pub struct Access {
    /// Docker's own `--gpus`.
    pub by_request: bool,
    pub devices: Vec<String>,
    pub mounts: Vec<BindMount>,
    pub env: Vec<(String, String)>,
}

pub fn ask_here(tool: &str, arguments: &[&str]) -> Result<String, Silence> {
    let failed = |error: std::io::Error| match error.kind() {
        // The second is for a folder on PATH that this user may not search.
        ErrorKind::NotFound | ErrorKind::PermissionDenied => Silence::NoProgram,
        _ => Silence::Failed(format!("cannot be run: {error}")),
    };
    let output = tempfile::tempfile().map_err(|error| Silence::Failed(format!("has no file to answer in: {error}")))?;
    let mut command = Command::new(tool);
    command.args(arguments).stdin(Stdio::null());
    command.stdout(output.try_clone().map_err(failed)?).stderr(output.try_clone().map_err(failed)?);
    let status = command.spawn().and_then(|child| child::wait_within(child, PATIENCE)).map_err(failed)?;
    let status =
        status.ok_or_else(|| Silence::Failed(format!("has not answered in {} seconds", PATIENCE.as_secs())))?;
    let said = child::said_in(output).map_err(failed)?;
    if !status.success() {
        let first = said.lines().find(|line| !line.trim().is_empty());
        return Err(Silence::Failed(format!("fails: {}", first.unwrap_or("with no word"))));
    }
    Ok(said)
}

fn numbers(text: &str) -> impl Iterator<Item = u64> {
    text.split(|character: char| !character.is_ascii_digit()).filter_map(|digits| digits.parse().ok())
}
