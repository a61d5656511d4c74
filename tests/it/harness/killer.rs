//! Kills a command just before one of its changes to the disk.

use std::path::PathBuf;
use std::process::Command;

use super::{Project, Running};

/// The `LD_PRELOAD` library in `tests/rig/kill_at.c`, which counts a process's changes to the disk and kills it at one.
pub struct Killer(PathBuf);

impl Killer {
    /// Compiles the library into the project's temporary folder.
    pub fn new(project: &Project) -> Self {
        let (library, source) =
            (project.dir.with_file_name("kill_at.so"), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig/kill_at.c"));
        assert!(
            Command::new("cc")
                .args(["-shared", "-fPIC", source, "-ldl", "-o"])
                .arg(&library)
                .status()
                .unwrap()
                .success()
        );
        Self(library)
    }

    /// Runs trainctl with the arguments in `line`, and kills it just before change number `change`. Returns `None` if
    /// it was killed, or its exit status if it finished first.
    pub fn run(&self, project: &Project, line: &str, change: u32) -> Option<i32> {
        let mut command = project.command(line);
        command.env("LD_PRELOAD", &self.0).env("KILL_AT", change.to_string());
        Running::spawn(command).finish().code
    }
}
