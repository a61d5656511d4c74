//! A job that the user's own script launched without trainctl, for tests of attaching.

use std::process::Command;

use super::{Project, Running, Runtime, docker, image};

/// A job that was launched without trainctl. Dropping it removes the container or kills the script.
pub struct ExternalJob {
    /// The container's name, if the job runs in Docker.
    pub container: Option<String>,
    /// The bash process, if the job runs on the host.
    pub script: Option<Running>,
}

impl ExternalJob {
    /// Runs a bash command line in the project's folder, on the host for `Runtime::Process` and otherwise in a new
    /// container. The container has the project's folder at `seen_at`, and the `read_only` folders at their own paths.
    pub fn launch(project: &Project, line: &str, seen_at: &str, read_only: &[&str]) -> Self {
        if project.runtime == Runtime::Process {
            let mut command = project.shell("bash");
            command.args(["-c", line]);
            return Self { container: None, script: Some(Running::spawn(command)) };
        }
        let name = format!("theirs-{}", project.dir.parent().unwrap().file_name().unwrap().display());
        let mut mounts = vec![format!("--volume={}:{seen_at}", project.dir.display())];
        mounts.extend(["/usr"].iter().chain(read_only).map(|path| format!("--volume={path}:{path}:ro")));
        let image = image();
        let options = ["run", "-d", "--name", &name, "--network=host", "--ipc=host", "-w", seen_at];
        docker(
            &options
                .into_iter()
                .chain(mounts.iter().map(String::as_str))
                .chain([&image, "bash", "-c", line])
                .collect::<Vec<_>>(),
        );
        Self { container: Some(name), script: None }
    }

    /// Returns whether the container or the script is still running.
    pub fn is_running(&mut self) -> bool {
        match &self.container {
            Some(name) => docker(&["inspect", "-f", "{{.State.Running}}", name]) == "true",
            None => self.script.as_mut().unwrap().is_running(),
        }
    }
}

impl Drop for ExternalJob {
    fn drop(&mut self) {
        if let Some(name) = &self.container {
            let _ = Command::new("docker").args(["rm", "-f", name]).output();
        }
    }
}
