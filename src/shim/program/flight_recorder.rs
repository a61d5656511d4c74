//! Turns on PyTorch's flight recorder for the job, and asks it for dumps.
//!
//! The recorder keeps each rank's most recent collectives. A rank writes them to a file when a collective times out, or
//! when something is written to the rank's named pipe.

use std::env;
use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::protocol;
use crate::sys::raw;

const PIPE_VARIABLE: &str = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE";
// PyTorch has renamed these two settings, and a given version may know only one name of each.
const PREFIX_VARIABLES: [&str; 2] = ["TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];
const SIZE_VARIABLES: [&str; 2] = ["TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"];
const DEFAULT_BUFFER_ENTRIES: &str = "2000";
/// Where the ranks create their pipes. It is not the run's folder, because a network file system may not support pipes,
/// and a rank dies if it cannot create its pipe.
const PIPES_FOLDER: &str = "/tmp";
const O_NONBLOCK: i32 = 0o4_000;

/// The flight recorder's settings for one job.
pub struct FlightRecorder {
    /// The environment variables to add for the job. Variables that the user has set are left out.
    pub variables: Vec<(&'static str, OsString)>,
    /// The start of the path of each rank's pipe, which the rank's number and `.pipe` follow.
    pipe_stem: Option<PathBuf>,
}

impl FlightRecorder {
    /// Chooses settings that put the dumps in `folder`. A user can turn the recorder off by setting its buffer size to
    /// 0.
    pub fn new(folder: &Path) -> Self {
        let is_set = |name: &str| env::var_os(name).is_some();
        let size = SIZE_VARIABLES.iter().find_map(env::var_os).unwrap_or(DEFAULT_BUFFER_ENTRIES.into());
        if size == "0" {
            return Self { variables: Vec::new(), pipe_stem: None };
        }
        let pipe_stem = env::var_os(PIPE_VARIABLE).map(PathBuf::from).or_else(unused_pipe_stem);
        let prefix = PREFIX_VARIABLES.iter().find_map(env::var_os);
        let prefix = prefix.unwrap_or_else(|| folder.join(protocol::FLIGHT_RECORD).into());
        let mut variables = vec![
            (SIZE_VARIABLES[0], size),
            ("TORCH_NCCL_DUMP_ON_TIMEOUT", "1".into()),
            // Include finished collectives, because a rank that failed to join one has no active collective to show.
            ("TORCH_INCLUDE_ONLY_ACTIVE", "0".into()),
        ];
        variables.extend(PREFIX_VARIABLES.map(|name| (name, prefix.clone())));
        if let Some(stem) = &pipe_stem {
            variables.push((PIPE_VARIABLE, stem.into()));
        }
        variables.retain(|(name, _)| !is_set(name));
        Self { variables, pipe_stem }
    }

    /// Writes to each rank's pipe, and returns how many ranks were reached.
    pub fn ask_for_dumps(&self) -> usize {
        let ask = |pipe: &PathBuf| OpenOptions::new().write(true).custom_flags(O_NONBLOCK).open(pipe)?.write(b"1\n");
        self.pipes().iter().filter(|pipe| ask(pipe).is_ok()).count()
    }

    /// Removes the ranks' pipes after the job has exited, unless the user chose their location.
    pub fn remove_pipes(&self) {
        if self.variables.iter().any(|(name, _)| *name == PIPE_VARIABLE) {
            for pipe in self.pipes() {
                let _ = fs::remove_file(pipe);
            }
        }
    }

    /// Lists the pipes that the ranks have created.
    fn pipes(&self) -> Vec<PathBuf> {
        let Some(stem) = &self.pipe_stem else { return Vec::new() };
        // The user's stem may be relative to the job's working folder, which is also the shim's.
        let stem = Path::new(".").join(stem);
        let stem = stem.to_string_lossy();
        let Some((folder, prefix)) = stem.rsplit_once('/') else { return Vec::new() };
        let Ok(entries) = fs::read_dir(format!("{folder}/")) else { return Vec::new() };
        entries
            .flatten()
            .filter(|entry| rank_of_pipe(&entry.file_name().to_string_lossy(), prefix).is_some())
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_fifo()))
            .map(|entry| entry.path())
            .collect()
    }
}

fn rank_of_pipe(file_name: &str, prefix: &str) -> Option<u32> {
    file_name.strip_prefix(prefix)?.strip_suffix(".pipe")?.parse().ok()
}

/// Picks a random stem, which no other user can have taken. Returns `None` if a pipe cannot be created there.
fn unused_pipe_stem() -> Option<PathBuf> {
    let stem = Path::new(PIPES_FOLDER).join(format!("trainctl-{:016x}-", RandomState::new().hash_one(0)));
    raw::make_fifo(&stem).ok()?;
    fs::remove_file(&stem).ok()?;
    Some(stem)
}
