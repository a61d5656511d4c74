//! Decides whether a container gets the host's InfiniBand devices. Without them NCCL uses TCP, and does not warn.

use std::path::Path;

use crate::config::{Config, DockerConfig};
use crate::runtime::accelerator;
use crate::runtime::variables::Variables;

/// The folder of InfiniBand's device nodes.
pub const DEVICES: &str = "/dev/infiniband";

/// Whether trainctl should add [`DEVICES`] to the devices that the user has listed. `env` is the job's environment.
pub fn should_add(config: &Config, settings: &DockerConfig, env: &Variables) -> bool {
    let Some(library) = accelerator::of(config).terms().infiniband_library else { return false };
    let wants_tcp = env.get(&format!("{library}_NET")).is_some_and(|net| net.eq_ignore_ascii_case("socket"));
    let is_given_already =
        settings.privileged || settings.devices.iter().flatten().any(|path| path.starts_with(DEVICES));
    if wants_tcp || is_given_already {
        return false;
    }
    // Another host's devices cannot be listed from here. If it has none, its engine refuses, and the launch is retried.
    config.is_remote() || Path::new(DEVICES).exists()
}
