//! Runs the shim for one errand on a job that has no shim for a parent. See `shim/program/one_shot.rs`.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::docker::Engine;
use crate::shim::protocol::{ShimEvent, SignalRequest};
use crate::shim::{self, NodeFolder};
use crate::store::AttachedContainer;
use crate::sys::procfs::ProcessId;
use crate::sys::raw;

/// Takes a program of `$1` bytes from its input, runs it with the other arguments, and removes it.
const RUN_FROM_STDIN: &str = r#"
size=$1; shift; umask 077
for folder in /tmp /var/tmp /dev/shm; do
  program=$(mktemp "$folder/.trainctl.XXXXXX" 2>/dev/null) || continue
  if chmod 700 "$program" && [ -x "$program" ]; then
    head -c "$size" >"$program" && [ "$(wc -c <"$program")" -eq "$size" ] && "$program" "$@"
    status=$?; rm -f "$program"; exit $status
  fi
  rm -f "$program"
done
echo "it has no temporary folder from which a program may run"; exit 1
"#;

pub enum OneShot {
    OnHost(PathBuf),
    /// Through Docker, which lets a member of its group reach processes that are root's.
    InContainer(Box<Engine>, AttachedContainer),
}

impl OneShot {
    pub fn run(&self, verb: &str, arguments: Vec<String>) -> Result<String> {
        match self {
            Self::OnHost(program) => {
                let mut command = Command::new(program);
                command.arg(verb).args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
                let output = spawn_shim(&mut command)?.wait_with_output()?;
                if !output.status.success() {
                    bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
                }
                Ok(String::from_utf8_lossy(&output.stdout).into_owned())
            }
            Self::InContainer(engine, container) => {
                let head =
                    ["sh", "-c", RUN_FROM_STDIN, "sh", &shim::PROGRAM.len().to_string(), verb].map(str::to_owned);
                engine
                    .exec(&container.id, &container.user, [head.to_vec(), arguments].concat(), shim::PROGRAM)
                    .with_context(|| format!("cannot run trainctl's helper in container {}", container.name))
            }
        }
    }

    /// Looks for the ranks below `roots`, which are pids as the job sees them, and notes a change in `folder`.
    pub fn keep_survey(&self, folder: &NodeFolder, roots: &[ProcessId]) -> Result<()> {
        let arguments =
            std::iter::once(folder.path().to_string_lossy().into_owned()).chain(roots.iter().map(ProcessId::to_string));
        let known = ShimEvent::Surveyed(folder.report()?.survey);
        for event in ShimEvent::parse_all(&self.run("survey", arguments.collect())?).filter(|event| *event != known) {
            folder.append(&event)?;
        }
        Ok(())
    }

    /// `marker` is a path as the job sees it.
    pub fn signal(&self, folder: &NodeFolder, marker: &str, request: &SignalRequest) -> Result<()> {
        let said = self.run("signal", vec![marker.to_owned(), request.to_string()])?;
        ShimEvent::parse_all(&said).try_for_each(|event| Ok(folder.append(&event)?))
    }
}

/// In a session of its own, so that neither a Ctrl-C nor the supervisor's death reaches it.
pub fn spawn_shim(command: &mut Command) -> Result<Child> {
    raw::start_clean(command);
    let mut tries = 0;
    loop {
        match command.spawn() {
            // A child that another thread forked while the file was being written has it open for a moment.
            Err(error) if error.kind() == ErrorKind::ExecutableFileBusy && tries < 100 => tries += 1,
            other => {
                let program = command.get_program().display();
                return other.with_context(|| {
                    format!("cannot run {program}; if that disk is mounted noexec, move runtime_dir")
                });
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
