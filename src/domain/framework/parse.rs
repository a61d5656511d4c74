//! Helpers that pick numbers and settings out of log lines, file names and the job's command line.

use crate::config::Config;

/// Does what `str::split_once` does. That function takes several times as long to set up its search, which matters
/// when it runs on every line of a long log.
pub fn split_once<'a>(line: &'a str, marker: &str) -> Option<(&'a str, &'a str)> {
    let first_byte = *marker.as_bytes().first()?;
    let bytes = line.as_bytes();
    let start = memchr::memchr_iter(first_byte, bytes).find(|start| bytes[*start..].starts_with(marker.as_bytes()))?;
    Some((&line[..start], &line[start + marker.len()..]))
}

/// The whole number that follows the first `marker` in `line`.
pub fn number_after(line: &str, marker: &str) -> Option<u64> {
    let (_, rest) = split_once(line, marker)?;
    leading_number(rest)
}

/// The whole number at the start of `text`, after any spaces.
pub fn leading_number(text: &str) -> Option<u64> {
    let text = text.trim_ascii_start();
    let end = text.bytes().position(|byte| !byte.is_ascii_digit()).unwrap_or(text.len());
    text[..end].parse().ok()
}

/// Parses a number, and rejects NaN and infinity.
pub fn finite(number: &str) -> Option<f64> {
    number.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// The step in a file name that consists of `prefix` and digits, and nothing else.
pub fn step_in_name(name: &str, prefix: &str) -> Option<u64> {
    name.strip_prefix(prefix).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}

/// The job's command and arguments, with each `key=value` split into two words.
pub fn command_line_words(config: &Config) -> impl Iterator<Item = &str> {
    config.job.command.iter().flatten().chain(&config.job.args).flat_map(|word| word.0.splitn(2, '='))
}

/// The last value that the job's command line gives to `some_name`, as `model.some_name=V` or as `--some-name V`.
/// The values `null` and `None` count as unset.
pub fn setting<'a>(config: &'a Config, name: &str) -> Option<&'a str> {
    let words: Vec<&str> = command_line_words(config).collect();
    let has_the_name = |key: &str| {
        key.rsplit('.').next().is_some_and(|key| key.trim_start_matches(['-', '+']).replace('-', "_") == name)
    };
    let value = words.windows(2).rfind(|pair| has_the_name(pair[0]))?[1];
    if matches!(value, "null" | "None") { None } else { Some(value) }
}
