//! Runs the shim's program once inside a running container, which need not have any of trainctl's files mounted.

use anyhow::{Context, Result};

use super::engine::Engine;
use crate::runtime::one_shot::OneShot;
use crate::shim;
use crate::store::AttachedContainer;

/// A shell script that reads a program of `$1` bytes from its input, runs it with the other arguments, and removes it.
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

/// Runs the shim's program with `docker exec`. This lets a member of the docker group reach processes that root owns.
pub struct InContainer {
    pub engine: Engine,
    pub container: AttachedContainer,
}

impl OneShot for InContainer {
    fn run(&self, subcommand: &str, arguments: Vec<String>) -> Result<String> {
        let size = shim::PROGRAM.len().to_string();
        let mut argv = ["sh", "-c", RUN_FROM_STDIN, "sh", &size, subcommand].map(str::to_owned).to_vec();
        argv.extend(arguments);
        self.engine
            .exec(&self.container.id, &self.container.user, argv, shim::PROGRAM)
            .with_context(|| format!("cannot run trainctl's helper in container {}", self.container.name))
    }
}
