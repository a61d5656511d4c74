//! Running trainctl and other programs in a project's folder.

use nix::sys::signal::{SigHandler, Signal, signal};

use super::*;

impl Project {
    /// Returns the path of the trainctl binary: the project's own copy if there is one, or else [`trainctl`].
    pub fn binary(&self) -> PathBuf {
        let copy = self.root.path().join("trainctl");
        if copy.exists() { copy } else { trainctl() }
    }

    /// Builds a command that runs `program` in the project's folder, with the project's user and environment.
    pub fn shell(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.dir).env_remove("TRAINCTL_CONFIG").envs(self.env.clone()).stdin(Stdio::null());
        // `nohup` makes the tests ignore SIGHUP, and commands would inherit that.
        // SAFETY: `signal` may be called between fork and exec, and no handler is installed.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGHUP, SigHandler::SigDfl).map(drop)?)) };
        if let Some((uid, gid)) = self.user {
            command.uid(uid).gid(gid);
        }
        command
    }

    /// Builds a trainctl command. `arguments` is split at spaces, with no quoting.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.shell(self.binary());
        command.args(arguments.split(' '));
        command
    }

    /// Starts trainctl with these arguments, and does not wait for it.
    pub fn spawn(&self, arguments: &str) -> Running {
        Running::spawn(self.command(arguments))
    }

    /// Runs trainctl with these arguments, and waits for it to exit with any status.
    pub fn run(&self, arguments: &str) -> Outcome {
        self.spawn(arguments).finish()
    }

    /// Runs trainctl with these arguments, and asserts that it exits with 0.
    #[track_caller]
    pub fn ok(&self, arguments: &str) -> Outcome {
        self.run(arguments).exits(0)
    }
}
