//! `[metrics]`

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MetricsConfig {
    /// A port on loopback, or an address and a port.
    pub listen: Option<Listen>,
    /// For node_exporter's textfile collector.
    pub textfile: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen(pub SocketAddr);

impl MetricsConfig {
    pub(super) fn problem(&self) -> Option<String> {
        let problem = match &self.textfile {
            None if self.listen.is_none() => "[metrics] needs `listen`, such as 9464, or `textfile`",
            Some(file) if file.extension().is_none_or(|ending| ending != "prom") => {
                "node_exporter reads only names that end in .prom; correct metrics.textfile"
            }
            _ => return None,
        };
        Some(problem.to_owned())
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.trim().trim_start_matches("localhost").trim_start_matches(':').parse::<u16>();
        let address =
            port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.trim().parse::<SocketAddr>());
        let wrong = || format!("`{text}` is nothing to listen on; write a port, such as 9464, or \"0.0.0.0:9464\"");
        address.ok().filter(|address| address.port() != 0).map(Self).ok_or_else(wrong)
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
