//! The address of a machine with a Docker engine, and the hostfiles that list such machines.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::values::serde_as_text;

const DOCKER_TLS_PORT: u16 = 2376;

/// A machine with a Docker engine: one entry of `docker.hosts` or `docker.spares`.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// The name by which the other nodes reach it.
    pub name: String,
    pub transport: Transport,
}

/// How trainctl connects to a host's Docker engine.
#[derive(Clone, Debug, PartialEq)]
pub enum Transport {
    Ssh {
        user: Option<String>,
        port: Option<u16>,
    },
    Tls {
        port: u16,
    },
    /// A Unix socket that the user forwards to this machine. The socket's file is named after the node.
    Socket(PathBuf),
}

serde_as_text!(Host);

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            || format!("`{text}` is not a host; write it like \"node1\" or \"me@node1:22\", or as a tcp or unix URL");
        let (scheme, rest) = text.split_once("://").unwrap_or(("ssh", text));
        let (user, address) = match rest.split_once('@') {
            Some((user, address)) => (Some(user), address),
            None => (None, rest),
        };
        let (name, port) = match address.rsplit_once(':') {
            Some((name, port)) => (name, Some(port.parse().map_err(|_| invalid())?)),
            None => (address, None),
        };
        let (name, transport) = match scheme {
            "ssh" => (name, Transport::Ssh { user: user.map(str::to_owned), port }),
            "tcp" if user.is_none() => (name, Transport::Tls { port: port.unwrap_or(DOCKER_TLS_PORT) }),
            "unix" if rest.starts_with('/') => {
                let file_name = rest.rsplit('/').next().unwrap_or(rest);
                (file_name.trim_end_matches(".sock"), Transport::Socket(rest.into()))
            }
            _ => return Err(invalid()),
        };
        if !is_plain_name(name) || !user.is_none_or(is_plain_name) {
            return Err(invalid());
        }
        Ok(Self { name: name.to_owned(), transport })
    }
}

/// Whether a host's or a user's name is safe to pass to `ssh`, which could mistake other text for an option.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.transport {
            Transport::Ssh { user, port } => {
                let user = user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
                let port = port.map(|port| format!(":{port}")).unwrap_or_default();
                write!(f, "ssh://{user}{}{port}", self.name)
            }
            Transport::Tls { port } => write!(f, "tcp://{}:{port}", self.name),
            Transport::Socket(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

/// Parses an MPI-style hostfile, whose lines look like `node1 slots=8`.
///
/// Returns the hosts, and the smallest number of slots that any line gives.
pub fn parse_hostfile(text: &str) -> Result<(Vec<Host>, Option<u32>), String> {
    let mut hosts = Vec::new();
    let mut slot_counts = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        // With spaces around each `=`, every option is three words, however it was typed.
        let line = line.split('#').next().unwrap_or_default().replace('=', " = ");
        let words: Vec<&str> = line.split_whitespace().collect();
        let Some((host, options)) = words.split_first() else { continue };
        hosts.push(host.parse().map_err(|why| format!("line {number}: {why}"))?);
        for option in options.chunks(3) {
            let count = option.last().and_then(|count| count.parse::<u32>().ok());
            match (option, count) {
                (["slots", "=", _], Some(slots @ 1..)) => slot_counts.push(slots),
                (["max_slots" | "max-slots", "=", _], Some(_)) => {}
                _ => return Err(format!("line {number} is not like `node1 slots=8`")),
            }
        }
    }
    if hosts.is_empty() {
        return Err("it lists no host; write one line like `node1 slots=8` for each".to_owned());
    }
    Ok((hosts, slot_counts.into_iter().min()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_read_back_as_it_is_written() {
        for (text, name) in
            [("n1", "n1"), ("me@10.0.0.1:2222", "10.0.0.1"), ("tcp://n2", "n2"), ("unix:///run/n3.sock", "n3")]
        {
            let host: Host = text.parse().unwrap();
            assert_eq!((host.name.as_str(), host.to_string().parse()), (name, Ok(host.clone())));
        }
        for text in ["", "-oProxyCommand=x", "-l@n1", "a b", "n1:ssh", "http://n1", "tcp://me@n1", "unix://n1"] {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_hostfile_is_read_as_people_write_it() {
        let (hosts, slots) =
            parse_hostfile("# rack 1\r\nn1 slots=8\r\n\r\n\tn2\tslots = 4 max_slots=8 # slow\nn3").unwrap();
        assert_eq!(
            (hosts.iter().map(|host| host.name.as_str()).collect::<Vec<_>>(), slots),
            (vec!["n1", "n2", "n3"], Some(4))
        );
        for (text, cause) in
            [("n1\nn2 slot=8", "line 2"), ("n1 slots=0", "line 1"), ("n1 n2", "line 1"), ("# none", "no host")]
        {
            assert!(parse_hostfile(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
