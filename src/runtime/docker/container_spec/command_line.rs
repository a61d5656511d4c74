//! Shows a [`ContainerSpec`] as the equivalent `docker run` or `docker exec` command. trainctl never runs that command.

use super::{ContainerSpec, infiniband};
use crate::config::{BindMount, DockerConfig, Gpus};
use crate::runtime::docker::rendezvous;
use crate::runtime::variables::{self, Variables};
use crate::store::Snapshot;
use crate::text;

/// Returns the shell command for the first node, after comments on how the other nodes differ.
pub fn describe(snapshot: &Snapshot, settings: &DockerConfig, argv: &[String], mut env: Variables) -> String {
    let mut host_option = String::new();
    if let Some(first_host) = settings.hosts.first() {
        rendezvous::add_variables(&mut env, settings, 0, first_host);
        host_option = format!(" --host {}", text::shell_word(&first_host.to_string()));
    }
    let spec = ContainerSpec::new(snapshot, settings, env);

    let mut options = Options::default();
    if settings.container.is_none() {
        add_run_options(&spec, &mut options);
    }
    options.add_each("--user", &spec.user);
    options.add("--workdir", &snapshot.config.workdir.to_string_lossy());
    options.add_each("--env", variables::to_entries(&spec.env));
    options.add_each("--env", &snapshot.config.job.pass_env);

    let (subcommand, target) = match &settings.container {
        Some(name) => ("exec", name),
        None if settings.privileged => ("run --rm --privileged", &settings.image),
        None => ("run --rm", &settings.image),
    };
    let comments = comments_on_other_hosts(&spec);
    let target = text::shell_word(target);
    let command = text::shell_line(settings.entrypoint.iter().flatten().chain(argv));
    format!("{comments}docker{host_option} {subcommand} \\\n{}  {target} \\\n  {command}", options.text)
}

fn comments_on_other_hosts(spec: &ContainerSpec<'_>) -> String {
    let mut comments = String::new();
    let others: Vec<&str> = spec.settings.hosts.iter().skip(1).map(|host| host.name.as_str()).collect();
    if !others.is_empty() {
        comments += &format!("# And the same, with the next node ranks, on {}\n", others.join(", "));
    }
    // Whether another host has these devices only shows at the launch.
    if spec.has_infiniband && spec.config.is_remote() {
        comments += &format!("# A host that has no {} goes without it\n", infiniband::DEVICES);
    }
    comments
}

/// Adds the options that apply only to a new container.
fn add_run_options(spec: &ContainerSpec<'_>, options: &mut Options) {
    let settings = spec.settings;
    options.add("--network", &settings.network);
    options.add("--ipc", &settings.ipc);
    match &spec.gpus {
        Gpus::All => options.add("--gpus", "all"),
        Gpus::Only(ids) => options.add("--gpus", &format!("\"device={}\"", ids.join(","))),
        Gpus::None => {}
    }
    options.add_each("--runtime", &settings.runtime);
    options.add_each("--userns", &settings.userns);
    options.add_each("--uts", &settings.uts);
    options.add_each("--cap-add", &settings.cap_add);
    options.add_each("--security-opt", &settings.security_opt);
    options.add_each("--device", spec.all_devices());
    options.add_each("--shm-size", settings.shm_size);
    options.add_each("--hostname", spec.hostname());
    options.add_each("--group-add", &spec.groups);
    for (name, value) in &spec.ulimits {
        options.add("--ulimit", &format!("{name}={value}"));
    }
    for mount in &spec.mounts {
        // `--volume` needs the target even if it is the same as the source.
        let with_target = BindMount { target: Some(mount.target().to_owned()), ..mount.clone() };
        options.add("--volume", &with_target.to_string());
    }
    if settings.entrypoint.is_some() {
        // This clears the image's entry point. The configured one is shown as the start of the command.
        options.add("--entrypoint", "");
    }
}

/// Command-line options, each on a continued line of its own.
#[derive(Default)]
struct Options {
    text: String,
}

impl Options {
    fn add(&mut self, flag: &str, value: &str) {
        self.text += &format!("  {flag} {} \\\n", text::shell_word(value));
    }

    /// Adds the flag once for each value, so not at all for an empty list or `None`.
    fn add_each(&mut self, flag: &str, values: impl IntoIterator<Item = impl ToString>) {
        for value in values {
            self.add(flag, &value.to_string());
        }
    }
}
