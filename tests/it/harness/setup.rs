//! Creating a project, and writing its config.

use super::*;

impl Project {
    /// Creates a project with no job and no config in a folder named `folder`, and starts what the runtime needs.
    pub fn empty(runtime: Runtime, folder: &str) -> Self {
        let root = tempfile::Builder::new().prefix("trainctl-test-").tempdir().unwrap();
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let dir = root.path().canonicalize().unwrap().join(folder);
        fs::create_dir_all(&dir).unwrap();
        let mut project = Self {
            runtime,
            dir,
            user: None,
            env: Vec::new(),
            base_config: Table::new(),
            cluster: None,
            idle_container: None,
            mount: None,
            root,
        };
        project.base_config = project.set_up_the_runtime();
        project
    }

    /// Creates a project whose job is the scripted trainer, with two ranks and these command-line options.
    pub fn scripted(runtime: Runtime, options: &[&str]) -> Self {
        Self::scripted_in(runtime, "run", options)
    }

    /// Like `scripted`, but names the project's folder.
    pub fn scripted_in(runtime: Runtime, folder: &str, options: &[&str]) -> Self {
        Self::empty(runtime, folder).with_the_scripted_trainer(options)
    }

    /// Copies the scripted trainer into an empty project, and writes a config that runs it with these options.
    pub fn with_the_scripted_trainer(self, options: &[&str]) -> Self {
        self.copy_in("tests/scripted");
        let checkpoints = self.base_config.get("checkpoints").map_or("ckpt", |keys| keys["dir"].as_str().unwrap());
        let args: Vec<&str> = ["{{checkpoints.dir}}"].iter().chain(options).copied().collect();
        self.configure(toml! {
            name = "scripted"
            [job]
            script = "trainer.py"
            python = PLAIN_PYTHON
            nproc_per_node = (2 / self.runtime.nodes())
            args = args
            [checkpoints]
            dir = checkpoints
        });
        self
    }

    /// Copies the contents of one of the repository's folders into the project's folder.
    pub fn copy_in(&self, folder: &str) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).join(".");
        assert!(Command::new("cp").arg("-r").arg(source).arg(self.on_disk("")).status().unwrap().success());
    }

    /// Merges keys into `trainctl.toml`, and creates the file if necessary. Automatic restarts are off unless a test
    /// turns them on.
    pub fn configure(&self, changes: Table) -> &Self {
        let mut config: Table = self.read("trainctl.toml").parse().unwrap();
        if config.is_empty() {
            config.clone_from(&self.base_config);
        }
        // Most tests check how a single attempt ends, so restarts are off by default.
        config.entry("restart").or_insert_with(|| toml! { max_without_progress = 0 }.into());
        merge(&mut config, changes);
        // `job.command` and `job.script` exclude each other.
        if let Some(job) = config["job"].as_table_mut().filter(|job| job.contains_key("command")) {
            job.remove("script");
        }
        self.write("trainctl.toml", config.to_string());
        self
    }

    /// Launches the job through a bash script. In `script`, `$TORCHRUN` stands for torchrun with its options, and
    /// `$JOB` for the job's Python file.
    pub fn wrap(&self, script: &str) -> &Self {
        let config: Table = self.read("trainctl.toml").parse().unwrap();
        let (python, job) = (config["job"]["python"].as_str().unwrap(), config["job"]["script"].as_str().unwrap());
        let options =
            if self.runtime.nodes() == 1 { " --standalone --local-addr=127.0.0.1 --nproc-per-node=2" } else { "" };
        let torchrun = format!("{python} -m torch.distributed.run{options}");
        self.write("launch.sh", script.replace("$TORCHRUN", &torchrun).replace("$JOB", job));
        self.configure(toml! { [job] command = ["bash", "launch.sh"] })
    }

    /// Gives the project to an ordinary user in the docker group, who then runs its commands. Does nothing unless the
    /// tests run as root.
    pub fn owned_by_non_root(mut self) -> Self {
        if nix::unistd::geteuid().is_root() {
            // ssh and Slurm need a user with a name, and 65534 is `nobody`.
            let (uid, gid) = (if self.cluster.is_some() { 65_534 } else { 54_321 }, docker_group());
            fs::copy(trainctl(), self.root.path().join("trainctl")).unwrap();
            assert!(
                Command::new("chown").args(["-R", &format!("{uid}:{gid}")]).arg(&self.dir).status().unwrap().success()
            );
            self.env.extend([
                ("HOME".to_owned(), self.dir.display().to_string()),
                ("USER".to_owned(), "member".to_owned()),
            ]);
            self.user = Some((uid, gid));
        }
        self
    }

    /// Fakes the program `name` with a shell script, which comes first on `PATH`.
    pub fn script_a_tool(&mut self, name: &str, script: &str) {
        self.write(&format!("bin/{name}"), format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(self.dir.join("bin").join(name), fs::Permissions::from_mode(0o755)).unwrap();
        self.env.push(("PATH".to_owned(), format!("{}/bin:/usr/bin:/bin", self.dir.display())));
    }

    /// Turns on automatic restarts, with a back-off of 100 ms.
    pub fn restart_at_once(&self) -> &Self {
        self.configure(toml! { restart = { max_without_progress = 3, backoff = "100ms" } })
    }
}

/// Merges `changes` into `into`. Tables are merged recursively, and other values are replaced.
pub(super) fn merge(into: &mut Table, changes: Table) {
    for (key, value) in changes {
        match (into.get_mut(&key), value) {
            (Some(toml::Value::Table(into)), toml::Value::Table(changes)) => merge(into, changes),
            (_, value) => {
                into.insert(key, value);
            }
        }
    }
}
