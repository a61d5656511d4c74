//! Picking numbers and words out of log lines, names and arguments.

use crate::config::Config;
pub use crate::text::without_colours;

/// As `str::split_once`, which takes several times as long to set its search up.
pub fn around<'a>(line: &'a str, marker: &str) -> Option<(&'a str, &'a str)> {
    let (first, bytes) = (*marker.as_bytes().first()?, line.as_bytes());
    let start = memchr::memchr_iter(first, bytes).find(|start| bytes[*start..].starts_with(marker.as_bytes()))?;
    Some((&line[..start], &line[start + marker.len()..]))
}

pub fn number_after(line: &str, marker: &str) -> Option<u64> {
    leading_number(around(line, marker)?.1)
}

pub fn leading_number(text: &str) -> Option<u64> {
    let text = text.trim_ascii_start();
    text[..text.bytes().position(|byte| !byte.is_ascii_digit()).unwrap_or(text.len())].parse().ok()
}

pub fn finite(number: &str) -> Option<f64> {
    number.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// Of a name that is `prefix` and digits, and nothing more.
pub fn step_in(name: &str, prefix: &str) -> Option<u64> {
    name.strip_prefix(prefix).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}

/// The job's command and arguments, with `key=value` as two words.
pub fn of_the_line(config: &Config) -> impl Iterator<Item = &str> {
    config.job.command.iter().flatten().chain(&config.job.args).flat_map(|word| word.0.splitn(2, '='))
}

/// The last value of a setting in the job's line, as `model.some_name=V` or `--some-name V`.
pub fn setting<'a>(config: &'a Config, name: &str) -> Option<&'a str> {
    let words: Vec<&str> = of_the_line(config).collect();
    let is_it = |key: &str| {
        key.rsplit('.').next().is_some_and(|key| key.trim_start_matches(['-', '+']).replace('-', "_") == name)
    };
    words.windows(2).rfind(|pair| is_it(pair[0])).map(|pair| pair[1]).filter(|value| !["null", "None"].contains(value))
}
