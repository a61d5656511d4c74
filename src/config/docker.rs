//! The `[docker]` table: the container that the job runs in.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::problems::Problems;
use super::{BindMount, Gpus, Host, Size};
use crate::text;

/// The resource limits that Docker knows.
const ULIMITS: [&str; 15] = [
    "core",
    "cpu",
    "data",
    "fsize",
    "locks",
    "memlock",
    "msgqueue",
    "nice",
    "nofile",
    "nproc",
    "rss",
    "rtprio",
    "rttime",
    "sigpending",
    "stack",
];

/// The `[docker]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DockerConfig {
    /// The image to run, which is required unless you set `container`. If it is missing, trainctl pulls it with the
    /// credentials that `docker login` stored.
    #[serde(default)]
    pub image: String,
    /// The name of a running container to use instead of `image`, as with `docker exec`. With `hosts`, each host needs
    /// a container of this name. trainctl never starts, stops or removes it. It must mount the run's folders at their
    /// own paths, and its user must be root or you.
    pub container: Option<String>,
    /// The machines to run on, in the order of their node ranks. `[user@]name[:port]` connects with your `ssh`, which
    /// must not prompt, and runs `docker system dial-stdio` there. `tcp://name[:port]` connects with TLS, on port 2376
    /// by default. `unix:///path/name.sock` is a socket that you forward to this machine, named after its node.
    #[serde(default)]
    pub hosts: Vec<Host>,
    /// A file that lists the machines instead of `hosts`, in lines such as `node1 slots=8`. The smallest number of
    /// slots is the default for `job.nproc_per_node`.
    pub hostfile: Option<PathBuf>,
    /// Machines that stand by, written like `hosts`. A spare takes over the node rank of a host that fails its checks,
    /// is lost or has a GPU fault, unless the spare's own GPUs are in use. `trainctl start` goes back to a listed host
    /// once it is healthy.
    #[serde(default)]
    pub spares: Vec<Host>,
    /// The folder with `ca.pem`, `cert.pem` and `key.pem`. It is required for `tcp://` hosts.
    pub tls: Option<PathBuf>,
    /// Runs the container as with `docker run --privileged`.
    #[serde(default)]
    pub privileged: bool,
    /// Linux capabilities to add, as with `docker run --cap-add`. Background saves with PyTorch's `expandable_segments`
    /// need `["SYS_PTRACE"]`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cap_add: Vec<String>,
    /// Security options, as with `docker run --security-opt`. The file in `seccomp=FILE` is relative to `workdir`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub security_opt: Vec<String>,
    /// More groups for the job's user, by number or by their names in the image.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group_add: Vec<String>,
    /// Set it to `"host"` to give the container the host's name. By default the container has a name of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uts: Option<String>,
    /// The container runtime, as with `docker run --runtime`. The default is the engine's.
    pub runtime: Option<String>,
    /// The user namespace, as with `docker run --userns`. Set it to `"host"` if the engine has `userns-remap` on.
    pub userns: Option<String>,
    /// Device nodes, or folders of them, to pass to the container. With NVIDIA they are added to the GPUs. With another
    /// accelerator they replace its usual device nodes. InfiniBand devices are added automatically.
    pub devices: Option<Vec<String>>,
    /// Folders or files of the host to mount. `workdir`, `checkpoints.dir`, the data and the tokenizer are always
    /// mounted at their own paths, so you need not list them.
    #[serde(default)]
    pub mounts: Vec<BindMount>,
    /// The GPUs that the container gets. A list holds their indices or UUIDs, as in `[0, 1]`.
    #[serde(default)]
    pub gpus: Gpus,
    /// Resource limits, as with `docker run --ulimit`. They are added to the defaults, `memlock = -1` and
    /// `stack = 67108864`. If the host refuses a default, trainctl drops it with a warning. With or without Docker, the
    /// job's soft limit on open files is raised to the hard limit, up to 524,288.
    #[serde(default)]
    pub ulimits: BTreeMap<String, i64>,
    /// The user that the job runs as, as with `docker run --user`, or `"self"` for whoever starts the run. The default
    /// is the image's user. A numeric user gets `HOME=/tmp` and a `USER` variable. Under rootless Docker, leave it out,
    /// since root in the container is already you.
    pub user: Option<String>,
    /// The network mode, as with `docker run --network`. A job on several nodes needs `"host"`.
    #[serde(default = "host")]
    pub network: String,
    /// The IPC mode, as with `docker run --ipc`. With `"host"`, the job uses the host's `/dev/shm`.
    #[serde(default = "host")]
    pub ipc: String,
    /// The size of the container's `/dev/shm`. It needs an `ipc` other than `"host"`. The default is Docker's, 64 MiB,
    /// which is too small for several ranks.
    pub shm_size: Option<Size>,
    /// Replaces the image's entrypoint, which otherwise runs in front of the job, as with `docker run`. Set it to `[]`
    /// to run without one.
    pub entrypoint: Option<Vec<String>>,
}

fn host() -> String {
    "host".to_owned()
}

impl DockerConfig {
    pub fn hosts_and_spares(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().chain(&self.spares)
    }

    /// Checks the keys that describe the container. Those that name hosts are checked in `cluster`.
    pub(super) fn check(&self, problems: &mut Problems) {
        let has_image_or_container = self.image.is_empty() == self.container.is_some();
        problems.require(
            has_image_or_container && !self.image.contains(char::is_whitespace),
            "docker.image must name an image, such as \"nvcr.io/nvidia/nemo:25.11\", or else docker.container a running container",
        );
        if let Some(name) = &self.container {
            problems.require(is_container_name(name), "docker.container must be a name from `docker ps`");
            problems.require(
                !self.has_creation_options(),
                "docker.container is used as it was created; remove ulimits, runtime, devices, entrypoint, \
                 privileged, cap_add, security_opt, group_add and uts",
            );
        }
        if let Some(mode) = &self.uts {
            problems.require(
                mode == "host",
                "docker.uts can only be \"host\"; leave it out to give the container its own name",
            );
        }
    }

    pub(super) fn check_ulimits(&self, problems: &mut Problems) {
        for name in self.ulimits.keys() {
            if !ULIMITS.contains(&name.as_str()) {
                let nearest = text::closest_match(name, ULIMITS).unwrap_or_default();
                problems.add(format!("docker.ulimits has no `{name}`. Did you mean `{nearest}`?"));
            }
        }
    }

    /// Whether a key is set that can only take effect when a container is created.
    fn has_creation_options(&self) -> bool {
        !self.ulimits.is_empty()
            || self.runtime.is_some()
            || self.devices.is_some()
            || self.entrypoint.is_some()
            || self.privileged
            || !self.cap_add.is_empty()
            || !self.security_opt.is_empty()
            || !self.group_add.is_empty()
            || self.uts.is_some()
    }
}

fn is_container_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character))
}
