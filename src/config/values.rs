//! Parses the values that people write in a config, such as `30m`, `16GB`, `SIGINT` and `/ssd/tools:/tools:ro`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A string that the config may also give as an integer or a boolean, as in `OMP_NUM_THREADS = 8`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) if text.contains('\0') => {
                Err(D::Error::custom("text cannot hold a NUL character"))
            }
            toml::Value::String(text) => Ok(Self(text)),
            value @ (toml::Value::Integer(_) | toml::Value::Boolean(_)) => Ok(Self(value.to_string())),
            // A float would not reach the job as it was written: 3.10 would become 3.1.
            other => Err(D::Error::custom(format!("expected text, found {}; put it in quotes", other.type_str()))),
        }
    }
}

/// Implements `Deserialize` through a type's `FromStr`, and `Serialize` through its `Display`.
macro_rules! serde_as_text {
    ($($name:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text: $crate::config::values::Scalar = serde::Deserialize::deserialize(deserializer)?;
                text.0.parse().map_err(serde::de::Error::custom)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}
pub(super) use serde_as_text;

serde_as_text!(HumanDuration, Size, Count, ShardRanges, Signal, BindMount);

/// A duration with a unit, such as `90s` or `1h 30m`. The limit of ten years keeps arithmetic on it from overflowing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HumanDuration(pub Duration);

impl FromStr for HumanDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);
        // humantime reads a capital M as months, but somebody who writes `30M` means minutes.
        match humantime::parse_duration(&text.trim().to_lowercase()) {
            Ok(duration) if duration <= TEN_YEARS => Ok(Self(duration)),
            Ok(_) => Err(format!("`{text}` is too long; the limit is ten years")),
            Err(_) => Err(format!(
                "`{text}` is not a duration; write a number and a unit, such as \"90s\", \"30m\" or \"2h\""
            )),
        }
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// A number of bytes, written like `16GB` or `512MiB`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(Self(size.0)),
            Err(_) => Err(format!("`{text}` is not a size; write it like \"16GB\" or \"512MiB\"")),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A large positive number, written like `200B`, `1.5T`, `3e9` or `200_000`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count(pub u64);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.to_uppercase().replace(['_', ' '], "");
        let units = [('K', 1e3), ('M', 1e6), ('B', 1e9), ('G', 1e9), ('T', 1e12)];
        let (number, unit) = units
            .iter()
            .find_map(|(letter, unit)| Some((plain.strip_suffix(*letter)?, *unit)))
            .unwrap_or((&plain, 1.0));
        // Going through text rounds the number, and refuses one that is negative or too large. A cast would not.
        if let Ok(number) = number.parse::<f64>()
            && let Ok(count @ 1..) = format!("{:.0}", number * unit).parse::<u64>()
        {
            return Ok(Self(count));
        }
        Err(format!("`{text}` is not a count; write it like \"200B\" or \"1.5T\""))
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A set of shard numbers, written like `0-49`, `7` or `0-9,20-29`. A range includes both of its ends.
#[derive(Clone, Debug, PartialEq)]
pub struct ShardRanges(Vec<(u64, u64)>);

impl ShardRanges {
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|(first, last)| *first..=*last)
    }

    pub fn contains(&self, number: u64) -> bool {
        self.0.iter().any(|(first, last)| (*first..=*last).contains(&number))
    }
}

impl FromStr for ShardRanges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ranges = text.split(',').map(parse_range).collect::<Option<_>>();
        ranges.map(Self).ok_or_else(|| format!("`{text}` is not a range of shards; write it like \"0-49\""))
    }
}

/// Parses `3-7`, `3..7` or `3` into the first and the last number.
fn parse_range(text: &str) -> Option<(u64, u64)> {
    let (first, last) = text.split_once("..").or(text.split_once('-')).unwrap_or((text, text));
    let first = first.trim().parse().ok()?;
    let last = last.trim().parse().ok()?;
    (first <= last).then_some((first, last))
}

impl fmt::Display for ShardRanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|(first, last)| format!("{first}-{last}")).collect::<Vec<_>>().join(","))
    }
}

/// A signal that a job can catch and stop on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(i32);

impl Signal {
    pub const HUP: Self = Self(1);
    pub const INT: Self = Self(2);
    pub const TERM: Self = Self(15);
    const NAMES: [(i32, &str); 6] = [(2, "INT"), (15, "TERM"), (10, "USR1"), (12, "USR2"), (1, "HUP"), (3, "QUIT")];

    pub fn number(self) -> i32 {
        self.0
    }

    /// Returns `None` unless `number` is one of the signals that a job can stop on.
    pub fn from_number(number: i32) -> Option<Self> {
        Self::NAMES.iter().any(|(known, _)| *known == number).then_some(Self(number))
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.trim().to_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let known = Self::NAMES.iter().find(|(number, known)| *known == name || number.to_string() == name);
        known.map(|(number, _)| Self(*number)).ok_or_else(|| {
            format!("a job cannot stop on `{text}`; use SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGHUP or SIGQUIT")
        })
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = Self::NAMES.iter().find(|(number, _)| *number == self.0).map_or("", |(_, name)| name);
        write!(f, "SIG{name}")
    }
}

/// A path of the host that is mounted into a container, written like `/data` or `/host:/container:ro`.
#[derive(Clone, Debug, PartialEq)]
pub struct BindMount {
    /// The path on the host.
    pub source: PathBuf,
    /// The path in the container, or `None` if that is the same as on the host.
    pub target: Option<PathBuf>,
    pub read_only: bool,
}

impl BindMount {
    /// Mounts `path` at the same path in the container.
    pub fn at_same_path(path: &Path, read_only: bool) -> Self {
        Self { source: path.to_owned(), target: None, read_only }
    }

    /// The path in the container.
    pub fn target(&self) -> &Path {
        self.target.as_deref().unwrap_or(&self.source)
    }

    /// Translates a path in a container with these mounts to the path on the host. The innermost mount wins. Returns
    /// `None` if no mount covers the path.
    pub fn host_path(mounts: &[Self], path: &Path) -> Option<PathBuf> {
        let covering = mounts.iter().filter_map(|mount| Some((mount, path.strip_prefix(mount.target()).ok()?)));
        let (mount, rest) = covering.min_by_key(|(_, rest)| rest.components().count())?;
        Some(mount.source.join(rest).components().collect())
    }
}

impl FromStr for BindMount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (paths, read_only) = match text.rsplit_once(':') {
            Some((paths, mode @ ("ro" | "rw"))) => (paths, mode == "ro"),
            _ => (text, false),
        };
        let (source, target) = match paths.split_once(':') {
            Some((source, target)) => (source, Some(target)),
            None => (paths, None),
        };
        if source.is_empty() || target.is_some_and(|target| !target.starts_with('/') || target.contains(':')) {
            return Err(format!("`{text}` is not a mount; write \"/path\", \"/path:ro\" or \"/host:/container:ro\""));
        }
        Ok(Self { source: source.into(), target: target.map(PathBuf::from), read_only })
    }
}

impl fmt::Display for BindMount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.source.display())?;
        if let Some(target) = &self.target {
            write!(f, ":{}", target.display())?;
        }
        f.write_str(if self.read_only { ":ro" } else { "" })
    }
}

/// The values of `docker.gpus`: which GPUs a container gets.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Gpus {
    #[default]
    All,
    None,
    /// The GPUs with these indices or UUIDs. The list is never empty.
    Only(Vec<String>),
}

impl<'de> Deserialize<'de> for Gpus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = || D::Error::custom("expected \"all\", \"none\", or a list of GPUs such as [0, 1]");
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(word) if word == "all" => Ok(Self::All),
            toml::Value::String(word) if word == "none" => Ok(Self::None),
            list => match Vec::<Scalar>::deserialize(list).map_err(|_| expected())? {
                ids if ids.is_empty() => Ok(Self::None),
                ids => Ok(Self::Only(ids.into_iter().map(|id| id.0).collect())),
            },
        }
    }
}

impl Serialize for Gpus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::All => serializer.serialize_str("all"),
            Self::None => serializer.serialize_str("none"),
            Self::Only(ids) => ids.serialize(serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_and_m_is_minutes() {
        for (text, seconds) in [("90s", 90), ("30M", 1800), ("1h 30m", 5400), ("1.5h", 5400), ("7d", 604_800)] {
            assert_eq!(text.parse::<HumanDuration>().unwrap().0.as_secs(), seconds, "{text}");
        }
        assert!("30".parse::<HumanDuration>().unwrap_err().contains("a unit"));
        assert!("9999999999999999999s".parse::<HumanDuration>().is_err());
    }

    #[test]
    fn signals_that_cannot_be_caught_are_refused() {
        assert_eq!(["SIGINT", "int", "2"].map(|text| text.parse::<Signal>().unwrap()), [Signal::INT; 3]);
        assert!("SIGKILL".parse::<Signal>().is_err());
    }

    #[test]
    fn the_innermost_mount_gives_the_host_path() {
        let mounts =
            ["/ssd:/work", "/nfs/a b:/work/ckpt:ro", "/data:ro"].map(|text| text.parse::<BindMount>().unwrap());
        let host = |path: &str| BindMount::host_path(&mounts, Path::new(path));
        assert_eq!(host("/work/ckpt/iter_1"), Some("/nfs/a b/iter_1".into()));
        assert_eq!(host("/work/log"), Some("/ssd/log".into()));
        assert_eq!(host("/data"), Some("/data".into()));
        assert_eq!(host("/workspace"), None);
    }
}
