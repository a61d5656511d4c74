//! Formats text for people and for shells: safe terminal output, quoting, durations and numbers.

use std::borrow::Cow;
use std::time::Duration;

/// Replaces control characters with U+FFFD, so that text from a job or a file cannot act on the user's terminal.
/// Newlines and tabs are kept.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    Cow::Owned(text.replace(is_unsafe, "\u{fffd}"))
}

/// Removes escape sequences, such as those for colours. An unterminated one hides at most the rest of its line.
pub fn without_colours(text: &str) -> Cow<'_, str> {
    if !text.contains('\x1b') {
        return Cow::Borrowed(text);
    }
    text.split_inclusive('\n').flat_map(anstream::adapter::strip_str).collect()
}

/// Quotes `text` so that a shell reads it as one word with exactly that content. The result may span lines.
///
/// `shlex` is not used, because its quoting would change `active_training.txt`, which users' scripts parse. It would
/// also quote `--flag=value`, and double the backslash in the name of a systemd service such as `trainctl@my\x2drun`.
fn quote_exactly(text: &str) -> String {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "_-+=/.,:@%".contains(character);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Joins `words` into a command line for a shell to execute. The program receives each word unchanged.
pub fn shell_line_exact<'a>(words: impl IntoIterator<Item = &'a String>) -> String {
    words.into_iter().map(|word| quote_exactly(word)).collect::<Vec<_>>().join(" ")
}

/// Quotes `text` as one shell word for display. The result is safe to paste, but newlines and control characters are
/// replaced, so that it stays on one line.
pub fn shell_word(text: &str) -> String {
    quote_exactly(&printable(text).replace('\n', "\u{fffd}"))
}

/// Joins `words` into a command line for display. Use [`shell_line_exact`] for one that trainctl passes to a shell.
pub fn shell_line<'a>(words: impl IntoIterator<Item = &'a String>) -> String {
    words.into_iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
}

/// What is shown in place of a secret.
pub const HIDDEN: &str = "<hidden>";

/// Guesses whether a variable or a setting holds a secret. `HF_TOKEN`, `api_key` and a URL with a login do, and
/// `TOKENIZER_PATH` does not.
pub fn looks_secret(name: &str, value: &str) -> bool {
    const ENDINGS: [&str; 11] = [
        "TOKEN",
        "KEY",
        "SECRET",
        "PASS",
        "PASSWORD",
        "PASSWD",
        "CREDENTIAL",
        "CREDENTIALS",
        "AUTH",
        "WEBHOOK",
        "COOKIE",
    ];
    let name = name.to_uppercase();
    let mut words = name.split(|character: char| !character.is_ascii_alphabetic());
    let has_secret_name = words.any(|word| ENDINGS.iter().any(|ending| word.ends_with(ending)));
    let is_url_with_login = value.contains("://") && value.contains('@');
    has_secret_name || is_url_with_login
}

/// Returns the valid name that is most similar to a mistyped one.
pub fn closest_match<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored =
        valid.into_iter().map(|name| (strsim::jaro_winkler(&typed.to_lowercase(), &name.to_lowercase()), name));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// Formats a duration: `4.2s`, `3m 05s`, `7h 12m`, `3d 04h`.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..172_800 => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d {:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// Formats a number with three significant digits: `0.0213`, `4.50`, `812`, `24.1k`, `1.20M`.
pub fn format_number(number: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (unit, letter) = units.into_iter().find(|(unit, _)| number.abs() >= *unit).unwrap_or((1.0, ""));
    let scaled = number / unit;
    match [100.0, 10.0, 1.0, 0.1, 0.01, 0.001].iter().position(|least| scaled.abs() >= *least) {
        Some(decimals) if scaled.abs() < 1e3 => format!("{scaled:.decimals$}{letter}"),
        _ if number == 0.0 => "0".to_owned(),
        _ => format!("{number:.2e}"),
    }
}

/// Formats a number with its noun: `1 node`, `2 nodes`.
pub fn pluralize(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Formats a number with thousands separators: `1,234,567`.
pub fn with_thousands_separators(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", with_thousands_separators(number / 1000), number % 1000)
    }
}

/// Formats a list of checkpoint steps: `step 10`, `steps 10, 20 and 30`, `12 checkpoints from step 10 to 120`.
pub fn format_steps(steps: &[u64]) -> String {
    match steps {
        [] => "no step".to_owned(),
        [step] => format!("step {step}"),
        [first, .., last] if steps.len() > 6 => format!("{} checkpoints from step {first} to {last}", steps.len()),
        [most @ .., last] => {
            format!("steps {} and {last}", most.iter().map(u64::to_string).collect::<Vec<_>>().join(", "))
        }
    }
}

/// Replaces `NaN` and `Infinity` outside JSON's strings with `null`. They are invalid, but Python's `json` writes them.
pub fn with_null_for_nan(json: &str) -> String {
    let mut replaced = String::new();
    let mut rest = json;
    let mut in_string = false;
    while let Some(character) = rest.chars().next() {
        if !in_string
            && let Some(after) = ["NaN", "Infinity", "-Infinity"].iter().find_map(|word| rest.strip_prefix(word))
        {
            replaced.push_str("null");
            rest = after;
            continue;
        }
        if character == '"' {
            in_string = !in_string;
        }
        // A backslash is copied together with the character that it escapes.
        let length = rest.chars().take(if character == '\\' { 2 } else { 1 }).map(char::len_utf8).sum();
        replaced.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    replaced
}

/// Hashes the JSON form of `value` to 16 hex digits.
///
/// Digests name files and are stored, so the JSON form of a hashed value must not change.
pub fn digest(value: &impl serde::Serialize) -> String {
    let mut hasher = blake3::Hasher::new();
    // Serializing fails only for a path that is not UTF-8, and such a path is refused when it is first found.
    let _ = serde_json::to_writer(&mut hasher, value);
    short_hex(&hasher)
}

/// The first 16 hex digits of a hash.
pub fn short_hex(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..16].to_owned()
}

/// Joins `items` with commas. Those past the first `most` are only counted, as in `a, b, and 3 more`.
pub fn list_at_most(items: impl ExactSizeIterator<Item = String>, most: usize) -> String {
    let more = (items.len() > most).then(|| format!("and {} more", items.len() - most));
    items.take(most).chain(more).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_each_word_and_runs_none() {
        for word in ["", "a b", "it's", "$(touch x)`id`", "训练", "~", "*", "a;b", "\\"] {
            let script = format!("X={}; printf %s \"$X\"", shell_word(word));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), word);
        }
        assert!(!shell_word("a\nSTATE=x").contains('\n'));
    }

    #[test]
    fn a_line_that_is_executed_keeps_newlines_and_control_codes() {
        let words = ["printf", "%s|", "a\nb", "\x1b[2J\r\u{9b}", "'\n$(id)", ""].map(str::to_owned);
        let output = std::process::Command::new("sh").args(["-c", &shell_line_exact(&words)]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), words[2..].join("|") + "|");
        assert!(!shell_line(&words).contains(char::is_control));
    }

    #[test]
    fn secrets_are_recognised_by_whole_words() {
        assert!(
            ["HF_TOKEN", "logger.api_key", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY"]
                .iter()
                .all(|name| looks_secret(name, ""))
        );
        assert!(!looks_secret("TOKENIZERS_PARALLELISM", "false") && looks_secret("PROXY", "http://me:pw@proxy"));
    }

    #[test]
    fn control_codes_do_not_survive() {
        assert_eq!(printable("a\x1b[2Jb\u{9b}\n"), "a\u{fffd}[2Jb\u{fffd}\n");
    }
}
