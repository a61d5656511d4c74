//! Generates `docs/reference/commands.md` from the commands' help texts. It is compiled only for tests.

use std::path::Path;

use clap::{Arg, Command};

use super::manual;

const PAGE: &str = "docs/reference/commands.md";
const WIDTH: usize = 120;

const INTRODUCTION: &str = "\
# Commands

<!-- This page is generated from the help texts in src/cli. To update it, run `UPDATE_DOCS=1 cargo test --lib docs`. -->

This page lists every command and option, with the same text as `--help`. Commands print results on stdout and progress
on stderr. [Exit statuses and JSON](output.md) describes what scripts can rely on. A `DURATION` is written as in `90s`,
`30m` or `12h`.
";

const GLOBAL_OPTIONS: &str = "\
## Global options

Every command accepts these options. You need no valid [config](config.md) to inspect or stop a run. While the scratch
run is the only active run, the commands that inspect or stop a run select it without `--scratch`.
";

fn page() -> String {
    let mut root = manual::command();
    root.build();
    let commands = visible_commands(&root, "");

    let mut page = format!("{INTRODUCTION}\n| Command | What it does |\n|---|---|\n");
    for (path, command) in &commands {
        let summary = command.get_about().map(ToString::to_string).unwrap_or_default();
        page += &format!("| [`{path}`](#trainctl-{}) | {} |\n", path.replace(' ', "-"), escape(&summary));
    }
    page += &format!("\n{GLOBAL_OPTIONS}\n");
    for option in root.get_arguments().filter(|option| option.is_global_set()) {
        page += &list_item(option);
    }
    for (path, command) in &commands {
        page += &section(path, command);
    }
    page
}

/// The commands below `parent` in the order of `--help`, each with its full name, such as `checkpoints list`.
fn visible_commands<'a>(parent: &'a Command, parent_path: &str) -> Vec<(String, &'a Command)> {
    let mut commands = Vec::new();
    for command in parent.get_subcommands() {
        if command.is_hide_set() || command.get_name() == "help" {
            continue;
        }
        let path = format!("{parent_path} {}", command.get_name()).trim_start().to_owned();
        commands.push((path.clone(), command));
        commands.extend(visible_commands(command, &path));
    }
    commands
}

fn section(path: &str, command: &Command) -> String {
    let usage = command.clone().render_usage().to_string();
    let usage: Vec<&str> = usage.trim_start_matches("Usage:").lines().map(str::trim).collect();
    let mut text = format!("\n## trainctl {path}\n\n```text\n{}\n```\n", usage.join("\n"));

    let description = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
    for paragraph in description.split("\n\n") {
        text += &format!("\n{}", wrap(&sentence(paragraph), ""));
    }

    let is_own = |argument: &&Arg| !argument.is_global_set() && !argument.is_hide_set() && argument.get_id() != "help";
    let arguments: String = command.get_arguments().filter(is_own).map(list_item).collect();
    if !arguments.is_empty() {
        text += &format!("\n{arguments}");
    }

    // A group such as `data` has its examples in the sections of its members.
    if !command.has_subcommands() {
        text += &format!("\n```sh\n{}\n```\n", manual::examples_of(path).join("\n"));
    }
    text
}

/// Describes one option or positional argument.
fn list_item(argument: &Arg) -> String {
    let help = argument.get_long_help().or(argument.get_help()).map(ToString::to_string).unwrap_or_default();
    // A default that is not a fixed value is written at the end of the help text, in the form that clap uses.
    let (help, mut default) = match help.strip_suffix(']').and_then(|help| help.rsplit_once("[default: ")) {
        Some((help, default)) => (help, Some(escape(default))),
        None => (help.as_str(), None),
    };

    let mut text = format!("- `{}`: {}", syntax(argument), sentence(help));
    for alias in argument.get_visible_aliases().unwrap_or_default() {
        text += &format!(" Alias: `--{alias}`.");
    }
    if argument.get_action().takes_values() {
        let values = argument.get_possible_values();
        let values: Vec<String> =
            values.iter().filter(|value| !value.is_hide_set()).map(|value| format!("`{}`", value.get_name())).collect();
        if !values.is_empty() {
            text += &format!(" Values: {}.", values.join(", "));
        }
        if let Some(value) = argument.get_default_values().first() {
            default = Some(format!("`{}`", value.to_string_lossy()));
        }
    }
    if let Some(variable) = argument.get_env() {
        text += &format!(" Environment variable: `{}`.", variable.to_string_lossy());
    }
    if let Some(default) = default {
        text += &format!(" Default: {default}.");
    }
    wrap(&text, "  ")
}

/// How the argument is written, as in `-n, --lines <N>`.
fn syntax(argument: &Arg) -> String {
    match argument.get_short() {
        Some(short) if argument.get_long().is_some() => format!("-{short}, {argument}"),
        _ if argument.is_last_set() => format!("-- {argument}"),
        _ => argument.to_string(),
    }
}

/// A help text as Markdown, with the full stop that clap leaves out.
fn sentence(help: &str) -> String {
    let text = escape(help.trim());
    if text.is_empty() || text.ends_with('.') { text } else { text + "." }
}

/// Escapes the characters that Markdown would interpret, except between backticks.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    let mut in_code = false;
    for character in text.chars() {
        if character == '`' {
            in_code = !in_code;
        } else if !in_code && "*<|".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

/// Breaks `text` into lines of at most [`WIDTH`] columns, and puts `indent` before each line but the first.
fn wrap(text: &str, indent: &str) -> String {
    let mut wrapped = String::new();
    let mut line = String::new();
    for word in text.split_whitespace() {
        if line.is_empty() {
            line += word;
        } else if line.chars().count() + 1 + word.chars().count() <= WIDTH {
            line += &format!(" {word}");
        } else {
            wrapped += &format!("{line}\n");
            line = format!("{indent}{word}");
        }
    }
    format!("{wrapped}{line}\n")
}

#[test]
fn the_command_reference_in_the_docs_is_up_to_date() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(PAGE);
    let expected = page();
    if std::env::var_os("UPDATE_DOCS").is_some_and(|value| value == "1") {
        std::fs::write(&path, &expected).unwrap();
    }
    let actual = std::fs::read_to_string(&path).unwrap();
    assert!(actual == expected, "{PAGE} is out of date; run `UPDATE_DOCS=1 cargo test --lib docs`");
}
