//! Adds examples to the commands' help, and generates shell completions and man pages from the commands.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};

use super::{Cli, command_groups, output};

/// Example command lines without the leading `trainctl`. Each is shown in the help of the command that it runs.
const EXAMPLES: &[&str] = &[
    "start",
    "start --dry-run",
    "start --scratch",
    "start --foreground -- train.train_iters=200000",
    "start -c anneal.toml --after main",
    "graceful-stop",
    "graceful-stop --at 06:00",
    "graceful-stop --cancel",
    "restart",
    "restart --timeout 1h -- train.train_iters=300000",
    "kill",
    "save",
    "save --pin",
    "lr --scale 0.5",
    "lr",
    "skip 12040-12045",
    "skip --clear",
    "status",
    "status --json",
    "runs",
    "top",
    "dashboard",
    "dashboard --listen 0.0.0.0:6116",
    "report -o night.html",
    "report --compare anneal baseline",
    "report --csv -o steps.csv",
    "metrics",
    "logs -f -n 100",
    "events",
    "wait --timeout 12h",
    "stacks",
    "explain",
    "explain job.log",
    "plan config.json --hardware H200 --devices 64 --global-batch 512 --sequence-length 8192",
    "plan --layout tp=4,pp=2",
    "check",
    "check --recipe",
    "check --burn-in 5m",
    "prepare --workers 32",
    "prepare --shard 3/8",
    "prewarm megatron-index",
    "data inspect out/c4_text_document",
    "data tokenize --input c4/ --output-prefix out/c4 --tokenizer-model tokenizer/ --append-eod",
    "data download allenai/c4 --include 'en/c4-validation.*' -o c4",
    "data at-step 12040",
    "data at-step 12040-12045 --json",
    "checkpoints list",
    "checkpoints verify --deep",
    "checkpoints verify s3://backups/moe-2b",
    "checkpoints copy 12000 --to s3://backups/moe-2b",
    "checkpoints fetch 12000",
    "checkpoints show 12000",
    "checkpoints pin 12000",
    "checkpoints unpin 12000",
    "prune --dry-run",
    "prune --set-aside",
    "rollback --to 12000",
    "rollback --to 12000 --skip 12040-12045",
    "rollback --undo",
    "fork --from 12000 --name ablation",
    "fork --from last --name anneal --weights-only",
    "export 12000 --to hf/12000",
    "drill",
    "attach --container train",
    "init --script pretrain.py --image nvcr.io/nvidia/nemo:25.11",
    "install",
    "install --cron",
    "install --user",
    "test-alerts",
    "demo",
    "schema",
    "completions bash",
    "completions zsh",
    "man-pages man/",
];

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell that will load the script
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManPagesArgs {
    /// The folder to write the pages to. It is created if it does not exist
    folder: PathBuf,
}

/// The definition of the whole command line, including the examples.
pub fn command() -> Command {
    command_groups::apply(with_examples(Cli::command(), ""))
}

/// The examples of the command at `path`, such as `checkpoints list`, and of the commands below it.
pub fn examples_of(path: &str) -> Vec<String> {
    let prefix = format!("{path} ");
    let matching = EXAMPLES.iter().filter(|example| **example == path || example.starts_with(&prefix));
    matching.map(|example| format!("trainctl {example}")).collect()
}

fn with_examples(parent: Command, parent_path: &str) -> Command {
    parent.mut_subcommands(|command| {
        let path = format!("{parent_path} {}", command.get_name());
        let path = path.trim_start();
        let examples: String = examples_of(path).iter().map(|example| format!("\n  {example}")).collect();
        with_examples(command, path).after_help(format!("Examples:{examples}"))
    })
}

pub fn completions(args: &CompletionsArgs) -> Result<()> {
    // clap_complete would offer the hidden commands too, so it gets a copy without them.
    let root = command();
    let visible = root.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut public = Command::new("trainctl").args(root.get_arguments()).subcommands(visible);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut public, "trainctl", &mut script);
    output::print(String::from_utf8_lossy(&script))
}

pub fn man_pages(ManPagesArgs { folder }: &ManPagesArgs) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command(), folder))
        .with_context(|| format!("cannot write to {}; name another folder", folder.display()))
}

#[cfg(test)]
mod tests {
    use regex::Regex;

    use super::*;

    fn visible_commands(parent: &Command) -> Vec<&Command> {
        let mut commands = Vec::new();
        for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
            commands.push(command);
            commands.extend(visible_commands(command));
        }
        commands
    }

    /// The text of the README and of every page under `docs/`.
    fn pages() -> Vec<String> {
        let root = env!("CARGO_MANIFEST_DIR");
        let docs = glob::glob(&format!("{}/docs/**/*.md", glob::Pattern::escape(root))).unwrap();
        let paths = docs.map(Result::unwrap).chain([PathBuf::from(root).join("README.md")]);
        paths.map(|path| std::fs::read_to_string(path).unwrap()).collect()
    }

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        for command in visible_commands(&command()) {
            assert!(command.get_after_help().unwrap().to_string().contains("trainctl"), "{}", command.get_name());
        }
        for example in EXAMPLES {
            command().try_get_matches_from(std::iter::once("trainctl").chain(example.split(' '))).unwrap();
        }
    }

    #[test]
    fn every_command_and_option_in_the_docs_exists() {
        let mut root = command();
        root.build();
        let code = Regex::new(r"(?s)```sh(.*?)```|`trainctl [^`]+`").unwrap();
        let command_line = Regex::new(r"(?m)(?:`|^(?:sudo )?)trainctl ([a-z-]+(?: [^`#\n]*)?)").unwrap();
        let mut checked = 0;
        for page in pages() {
            for found in code.find_iter(&page).flat_map(|code| command_line.captures_iter(code.as_str())) {
                assert_exists(&root, &found[1]);
                checked += 1;
            }
        }
        assert!(checked > 50);
    }

    /// Checks the command and the long options in `command_line`. What follows `--` belongs to the job.
    fn assert_exists(root: &Command, command_line: &str) {
        let words: Vec<&str> = command_line.split(" -- ").next().unwrap().split([' ', '[', ']']).collect();
        let command = root.find_subcommand(words[0]).unwrap_or_else(|| panic!("trainctl {command_line}"));
        let command = words.get(1).and_then(|word| command.find_subcommand(word)).unwrap_or(command);
        for long in words.iter().filter_map(|word| word.strip_prefix("--")).filter(|long| !long.is_empty()) {
            let exists = command.get_arguments().any(|option| option.get_long() == Some(long));
            assert!(exists, "the docs show `trainctl {command_line}`, but that command has no option --{long}");
        }
    }
}
