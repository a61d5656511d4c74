//! Recognises a run's secrets in text without storing them, so that they can be hidden from its teammates.

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::sys::{self, user};
use crate::text;

/// A shorter value would be found all over the output.
const MIN_BYTES: usize = 6;

/// A salted hash of one secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SecretHash {
    bytes: usize,
    /// The sum of its bytes, which rules out most places in a text cheaply.
    sum: u64,
    salt: String,
    hash: String,
}

/// The values of the secret variables that a job with this config gets if this process launches it.
pub fn secret_variables(config: &Config) -> Vec<String> {
    let own = config.job.env.iter().map(|(name, value)| (name.clone(), value.0.clone()));
    let variables = user::variables().into_iter().chain(own);
    let is_secret =
        |(name, value): &(String, String)| config.job.pass_env.contains(name) || text::looks_secret(name, value);
    variables.filter(is_secret).map(|(_, value)| value).collect()
}

impl SecretHash {
    /// The secrets that a job with this config gets if this process launches it.
    pub fn all_of(config: &Config) -> Vec<Self> {
        let job = &config.job;
        let mut secrets = secret_variables(config);

        let arguments: Vec<String> = job.command.iter().flatten().chain(&job.args).map(|word| word.0.clone()).collect();
        for (word, shown) in arguments.iter().zip(Config::arguments_without_secrets(&arguments)) {
            if let Some((before, after)) = shown.split_once(text::HIDDEN) {
                let secret = word.strip_prefix(before).map(|rest| rest.strip_suffix(after).unwrap_or(rest));
                secrets.extend(secret.map(str::to_owned));
            }
        }
        // Text is searched line by line.
        secrets.iter().flat_map(|secret| secret.lines()).filter(|line| line.len() >= MIN_BYTES).map(Self::of).collect()
    }

    fn of(secret: &str) -> Self {
        let salt = sys::unique_token();
        Self {
            bytes: secret.len(),
            sum: secret.bytes().map(u64::from).sum(),
            hash: hash(&salt, secret.as_bytes()),
            salt,
        }
    }

    /// Replaces each of `secrets` in `line`. Those that overlap are replaced together.
    pub fn hide(secrets: &[Self], line: &[u8]) -> Vec<u8> {
        if secrets.is_empty() {
            return line.to_vec();
        }
        let mut sums = vec![0];
        for byte in line {
            sums.push(sums[sums.len() - 1] + u64::from(*byte));
        }
        let mut is_hidden = vec![false; line.len()];
        for secret in secrets {
            for (start, end) in (secret.bytes..=line.len()).enumerate() {
                if sums[end] - sums[start] == secret.sum && hash(&secret.salt, &line[start..end]) == secret.hash {
                    is_hidden[start..end].fill(true);
                }
            }
        }
        let marked: Vec<(u8, bool)> = line.iter().copied().zip(is_hidden).collect();
        let shown = |part: &[(u8, bool)]| match part {
            [(_, true), ..] => text::HIDDEN.as_bytes().to_vec(),
            _ => part.iter().map(|(byte, _)| *byte).collect(),
        };
        marked.chunk_by(|a, b| a.1 == b.1).flat_map(shown).collect()
    }
}

fn hash(salt: &str, bytes: &[u8]) -> String {
    blake3::Hasher::new().update(salt.as_bytes()).update(bytes).finalize().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_wherever_they_are_and_nothing_else_is() {
        let secrets = ["hunter2", "hunter2-long", "训练"].map(SecretHash::of);
        let hidden = SecretHash::hide(&secrets, "hunter2-long 2retnuh x训练=hunter2".as_bytes());
        assert_eq!(String::from_utf8(hidden).unwrap(), "# 2retnuh x#=#".replace('#', text::HIDDEN));
    }
}
