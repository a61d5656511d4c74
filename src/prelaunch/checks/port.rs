//! Checks that torchrun's rendezvous port is free on this machine.

use crate::config::Config;
use crate::sys::{self, holders};

const TORCHRUN_DEFAULT_PORT: u16 = 29_500;

/// Returns a problem if the job needs a fixed port of this machine, and another process is listening on it.
pub fn find_conflict(config: &Config) -> Option<String> {
    // The port of another host is checked there. A container with a network of its own has all ports to itself.
    let uses_this_network = !config.is_remote() && config.docker.as_ref().is_none_or(|docker| docker.network == "host");
    if !uses_this_network {
        return None;
    }
    let port = fixed_port(config)?;
    let holder = holders::port_listener(port)?;
    Some(format!("the rendezvous port {port} is taken by {holder}; end that, or give torchrun another --master-port"))
}

/// The port that torchrun will listen on. `None` if it picks a free one, or if another machine hosts the rendezvous.
fn fixed_port(config: &Config) -> Option<u16> {
    let job = &config.job;
    let words = job.command.iter().flatten().chain(&job.torchrun_args).flat_map(|word| word.0.split(['=', ' ']));
    // torchrun takes both `--master_port` and `--master-port`.
    let words: Vec<String> = words.map(|word| word.replace('_', "-")).collect();
    let value_of = |flag: &str| words.iter().skip_while(|word| *word != flag).nth(1);
    let has = |flag: &str| words.iter().any(|word| word.ends_with(flag));

    if has("--standalone") || value_of("--node-rank").is_some_and(|rank| rank != "0") {
        None
    } else if let Some(endpoint) = value_of("--rdzv-endpoint") {
        port_if_local(endpoint)
    } else if let Some(port) = value_of("--master-port") {
        port.parse().ok()
    } else if has("--master-addr") || (has("--nnodes") && value_of("--rdzv-backend").is_none()) {
        Some(TORCHRUN_DEFAULT_PORT)
    } else if job.command.is_some() {
        job.env.get("MASTER_PORT")?.0.parse().ok()
    } else {
        None
    }
}

/// The port of a `HOST:PORT` whose host is this machine.
fn port_if_local(endpoint: &str) -> Option<u16> {
    let (host, port) = endpoint.rsplit_once(':')?;
    if ["localhost", "127.0.0.1", &sys::host_name()].contains(&host) { port.parse().ok() } else { None }
}
