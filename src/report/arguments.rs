//! Says what differs between two command lines, by naming each flag or key whose value has changed.
//!
//! Nothing is known about the program's options. So every word that follows a flag counts as one of its values, up to
//! the next flag or `key=value`.

use crate::text;

/// How much of a word is shown.
const MAX_WORD_CHARS: usize = 100;

/// One word of a command line.
pub struct Word<'a> {
    /// The word as the config has it. It is only ever compared, and never shown.
    pub actual: &'a str,
    /// The word as [`crate::config::Config::without_secrets`] has it.
    pub redacted: &'a str,
}

/// A flag with its values, a `key=value`, or a positional word.
struct Argument<'a> {
    /// The flag or the key. `None` for a positional word.
    name: Option<&'a str>,
    /// The values, fit to be shown.
    values: Vec<String>,
    /// The whole argument as it was written, fit to be shown.
    text: String,
    /// The words that it consists of, with their secrets.
    actual: Vec<&'a str>,
}

/// Describes the differences between two values of the config's `key`, such as `job.args: --lr 1e-4 -> 2e-4`.
pub fn changes(key: &str, old: &[Word<'_>], new: &[Word<'_>]) -> Vec<String> {
    let mut removed = parse(old);
    let mut added = Vec::new();
    for argument in parse(new) {
        if take_first(&mut removed, |old| old.actual == argument.actual).is_none() {
            added.push(argument);
        }
    }
    if removed.is_empty() && added.is_empty() {
        let is_same_order = old.iter().map(|word| word.actual).eq(new.iter().map(|word| word.actual));
        return if is_same_order { Vec::new() } else { vec![format!("{key} is in a different order")] };
    }

    let mut changes = Vec::new();
    let mut gained = Vec::new();
    for argument in added {
        match take_first(&mut removed, |old| old.name == argument.name) {
            Some(old) => changes.push(format!("{key}: {}", describe_change(&old, &argument))),
            None => gained.push(argument.text),
        }
    }
    if !gained.is_empty() {
        changes.push(format!("{key} gains {}", gained.join(" ")));
    }
    if !removed.is_empty() {
        let lost: Vec<String> = removed.into_iter().map(|argument| argument.text).collect();
        changes.push(format!("{key} loses {}", lost.join(" ")));
    }
    changes
}

/// Describes the change between two different arguments that have the same name, or that are both positional.
fn describe_change(old: &Argument<'_>, new: &Argument<'_>) -> String {
    match new.name {
        // The difference is in a secret, or beyond the part that is shown.
        name if old.text == new.text => format!("{} has another value", name.map_or(new.text.clone(), shorten)),
        Some(name) if !old.values.is_empty() && !new.values.is_empty() && old.values != new.values => {
            format!("{} {} -> {}", shorten(name), old.values.join(" "), new.values.join(" "))
        }
        _ => format!("{} -> {}", old.text, new.text),
    }
}

fn take_first<T>(items: &mut Vec<T>, matches: impl Fn(&T) -> bool) -> Option<T> {
    let index = items.iter().position(matches)?;
    Some(items.remove(index))
}

/// Groups the words into arguments. It goes by the redacted words, so that no part of a secret is taken for a name.
fn parse<'a>(words: &[Word<'a>]) -> Vec<Argument<'a>> {
    let mut arguments: Vec<Argument<'a>> = Vec::new();
    let mut last_takes_values = false;
    for word in words {
        if last_takes_values
            && let Some(flag) = arguments.last_mut()
            && flag.accepts(word.redacted)
        {
            flag.add_value(word.redacted, ' ');
            flag.actual.push(word.actual);
            continue;
        }
        let argument = Argument::starting_with(word);
        last_takes_values = is_flag(word.redacted) && argument.values.is_empty();
        arguments.push(argument);
    }
    arguments
}

impl<'a> Argument<'a> {
    fn starting_with(word: &Word<'a>) -> Self {
        let named =
            |name| Self { name: Some(name), values: Vec::new(), text: shorten(name), actual: vec![word.actual] };
        if let Some((name, separator, value)) = split_name_and_value(word.redacted) {
            let mut argument = named(name);
            argument.add_value(value, separator);
            argument
        } else if is_flag(word.redacted) {
            named(word.redacted)
        } else {
            Self { name: None, values: Vec::new(), text: shown_value("", word.redacted), actual: vec![word.actual] }
        }
    }

    /// Whether the word that follows this flag, or its values so far, is one more value.
    fn accepts(&self, word: &str) -> bool {
        // A secret may begin with a dash.
        let awaits_secret = self.values.is_empty() && text::looks_secret(self.name.unwrap_or_default(), "");
        if awaits_secret {
            return !word.starts_with("--");
        }
        word != "--" && !is_flag(word) && split_name_and_value(word).is_none()
    }

    fn add_value(&mut self, value: &str, separator: char) {
        let shown = shown_value(self.name.unwrap_or_default(), value);
        self.text.push(separator);
        self.text += &shown;
        self.values.push(shown);
    }
}

/// Whether the word starts with a dash, and is neither a negative number nor just dashes.
fn is_flag(word: &str) -> bool {
    let name = word.trim_start_matches('-');
    let starts_like_a_number = word.strip_prefix('-').is_some_and(|rest| {
        rest.starts_with(|first: char| first.is_ascii_digit() || first == '.') || rest.eq_ignore_ascii_case("inf")
    });
    word.starts_with('-') && !name.is_empty() && !starts_like_a_number
}

/// Splits `--flag=value`, `--flag value` in one word, or `key=value`. A key may have Hydra's prefixes, as in `+a.b=1`.
fn split_name_and_value(word: &str) -> Option<(&str, char, &str)> {
    let (name, value) = if is_flag(word) { word.split_once(['=', ' '])? } else { word.split_once('=')? };
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.-+~/@[]".contains(c));
    let separator = word[name.len()..].chars().next()?;
    is_name.then_some((name, separator, value))
}

/// Hides more than the redacted words do: every value of a flag whose name suggests a secret, and a URL with a
/// password.
fn shown_value(name: &str, value: &str) -> String {
    if text::looks_secret(name, value) { text::HIDDEN.to_owned() } else { shorten(value) }
}

fn shorten(word: &str) -> String {
    word.chars().take(MAX_WORD_CHARS).collect()
}
