//! The `[metrics]` table: how the supervisor publishes metrics for Prometheus.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::problems::Problems;
use super::values::serde_as_text;

/// The `[metrics]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MetricsConfig {
    /// Where the supervisor serves `/metrics`: a port on loopback, such as `9464`, or an address and a port, such as
    /// `"0.0.0.0:9464"`. There is no authentication. The port closes when the run ends.
    pub listen: Option<ListenAddress>,
    /// A file that the supervisor rewrites every 5 seconds, for node_exporter's textfile collector. Its name must end
    /// in `.prom`. It keeps the last state after the run has ended.
    pub textfile: Option<PathBuf>,
}

impl MetricsConfig {
    pub(super) fn check(&self, problems: &mut Problems) {
        match &self.textfile {
            None => problems.require(self.listen.is_some(), "[metrics] needs `listen`, such as 9464, or `textfile`"),
            Some(file) => problems.require(
                file.extension().is_some_and(|extension| extension == "prom"),
                "node_exporter reads only names that end in .prom; correct metrics.textfile",
            ),
        }
    }
}

/// The address on which metrics are served. A bare port means that port on loopback.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ListenAddress(pub SocketAddr);

serde_as_text!(ListenAddress);

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let trimmed = text.trim();
        let address = match trimmed.trim_start_matches("localhost").trim_start_matches(':').parse::<u16>() {
            Ok(port) => Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, port))),
            Err(_) => trimmed.parse::<SocketAddr>(),
        };
        match address {
            Ok(address) if address.port() != 0 => Ok(Self(address)),
            _ => Err(format!("`{text}` is not a port or an address; write a port, such as 9464, or \"0.0.0.0:9464\"")),
        }
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
