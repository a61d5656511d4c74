//! The variables by which torchrun finds its peers on the other Docker hosts.

use crate::config::{DockerConfig, Host};
use crate::runtime::variables::Variables;
use crate::shim::protocol;

/// For a job on several hosts, adds this node's rank and the first host's address to `env`.
///
/// If the user has set `MASTER_ADDR`, that address is used.
pub fn add_variables(env: &mut Variables, settings: &DockerConfig, node_rank: usize, first_host: &Host) {
    if settings.hosts.len() > 1 {
        let master = env.get("MASTER_ADDR").unwrap_or(&first_host.name).clone();
        env.extend(protocol::rendezvous_variables("NODE_RANK", node_rank.to_string()));
        env.extend(protocol::rendezvous_variables("MASTER_ADDR", master));
    }
}
