//! The port on which torchrun's ranks meet.

use crate::config::Config;
use crate::sys::holders;

const TORCHRUNS_OWN: u16 = 29_500;

pub fn taken(config: &Config) -> Option<String> {
    (!config.is_remote() && config.docker.iter().all(|docker| docker.network == "host")).then_some(())?;
    let port = fixed_port(config)?;
    Some(format!(
        "the rendezvous port {port} is taken by {}; end that, or give torchrun another --master-port",
        holders::of_port(port)?
    ))
}

/// `None` where torchrun picks a free one, or another host listens.
fn fixed_port(config: &Config) -> Option<u16> {
    let job = &config.job;
    let line = job.command.iter().flatten().chain(&job.torchrun_args).flat_map(|word| word.0.split(['=', ' ']));
    let words: Vec<String> = line.map(|word| word.replace('_', "-")).collect();
    let value = |flag: &str| words.iter().skip_while(|word| *word != flag).nth(1);
    let has = |text: &str| words.iter().any(|word| word.ends_with(text));
    if has("--standalone") || value("--node-rank").is_some_and(|rank| rank != "0") {
        return None;
    }
    let local = |endpoint: &String| {
        let (host, port) = endpoint.rsplit_once(':')?;
        ["localhost", "127.0.0.1", &crate::sys::host_name()].contains(&host).then(|| port.parse().ok())?
    };
    match (value("--rdzv-endpoint"), value("--master-port")) {
        (Some(endpoint), _) => local(endpoint),
        (_, Some(port)) => port.parse().ok(),
        _ if has("--master-addr") || has("--nnodes") && value("--rdzv-backend").is_none() => Some(TORCHRUNS_OWN),
        _ => job.env.get("MASTER_PORT").filter(|_| job.command.is_some())?.0.parse().ok(),
    }
}
