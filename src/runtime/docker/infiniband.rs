//! Whether a container is given the host's InfiniBand devices. Without them NCCL uses TCP, and does not warn.

use std::path::Path;

use crate::config::{self, Config};
use crate::runtime::{Variables, accelerator};

pub const DEVICES: &str = "/dev/infiniband";

/// Another host's devices cannot be listed, so it is always asked for them, and its engine refuses if there are none.
pub fn is_offered(config: &Config, settings: &config::DockerConfig, env: &Variables) -> bool {
    let Some(library) = accelerator::of(config).terms().infiniband_user else { return false };
    let wants_tcp = env.get(&format!("{library}_NET")).is_some_and(|net| net.eq_ignore_ascii_case("socket"));
    let is_settled = settings.privileged || settings.devices.iter().flatten().any(|path| path.starts_with(DEVICES));
    !wants_tcp && !is_settled && (config.is_remote() || Path::new(DEVICES).exists())
}
