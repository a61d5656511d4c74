//! The tutorial's commands print what the tutorial shows.
//!
//! The test follows the page from top to bottom. It runs the first `sh` block to set the run up, and applies each
//! `diff` block to `trainctl.toml`. It runs each `$ ` line of a `console` block, and compares the output with the lines
//! below it. To rewrite the page's output instead, run `UPDATE_DOCS=1 scripts/test --full real::docs`.

use std::fs;
use std::path::Path;

use regex::{Captures, Regex};

use crate::harness::*;

/// Real training cannot be held at a step, so the numbers that depend on its speed are not compared.
const TRAINING_FILTERS: &[(&str, &str)] = &[
    (r"\b(step +)[1-9]\d*", "${1}[step]"),
    (r"iter_\d+", "iter_[step]"),
    (r"(?m)^ *\d+(  complete)", "[step]$1"),
    (r"\d+ steps? would be lost", "[count] steps would be lost"),
    (r"(loss +)[\d.]+", "${1}[loss]"),
    (r"[\d.]+ s a step, [\d.]+k? tokens/s", "[seconds] s a step, [count] tokens/s"),
    // The supervisor may see the training loop begin before Bridge has logged its first step's number.
    (r"(training began) at step 0", "$1"),
    // A checkpoint contains its own path, whose length depends on the temporary folder.
    (r"[\d.]+ KiB", "[size]"),
];

#[test]
fn slow_the_tutorial_shows_real_output() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/start/tutorial.md");
    let page = fs::read_to_string(&path).unwrap();
    let is_updating = std::env::var("UPDATE_DOCS").is_ok_and(|value| value == "1");
    let project = set_up_the_small_recipe(&page);

    let blocks = Regex::new(r"(?ms)^```(console|diff)\n(.*?)^```$").unwrap();
    let updated_page = blocks.replace_all(&page, |block: &Captures| {
        let (language, shown) = (&block[1], &block[2]);
        if language == "diff" {
            edit_the_config(&project, shown);
            return block[0].to_owned();
        }
        let actual = run_the_commands(&project, shown);
        let is_the_same = filtered(shown, TRAINING_FILTERS) == filtered(&actual, TRAINING_FILTERS);
        assert!(is_the_same || is_updating, "the tutorial shows:\n{shown}\nbut the output is:\n{actual}");
        format!("```console\n{actual}```")
    });

    // The filters hide the step numbers, so check here that the second attempt went on from the first one's stop.
    let second_attempt = super::losses(&project.ok("logs --attempt 2").stdout);
    assert_eq!(second_attempt.keys().next(), Some(&(project.steps_on_disk()[0] + 1)));
    project.assert_nothing_left();
    if is_updating {
        fs::write(&path, updated_page.as_bytes()).unwrap();
    }
}

/// Runs the tutorial's first `sh` block from the top of the repository, with the project's folder as `~/my-run`.
fn set_up_the_small_recipe(page: &str) -> Project {
    let mut project = Project::anonymous();
    let script = page.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let mut shell = project.shell("sh");
    shell.args(["-ec", script]).current_dir(env!("CARGO_MANIFEST_DIR")).env("HOME", project.dir.parent().unwrap());
    shell.env("TRAINCTL_TEST_ENV", python_env());
    Running::spawn(shell).finish().exits(0);

    // Each later command gets a shell of its own, which needs trainctl and the same Python.
    let path = format!("{}:{}/bin:/usr/bin:/bin", project.binary().parent().unwrap().display(), python_env());
    project.env.push(("PATH".to_owned(), path));
    project
}

/// Applies a diff of one hunk, with no header, to `trainctl.toml`.
fn edit_the_config(project: &Project, diff: &str) {
    let without = |sign: char| -> String {
        let lines = diff.lines().filter(|line| !line.starts_with(sign));
        lines.map(|line| format!("{}\n", line.get(1..).unwrap_or_default())).collect()
    };
    let (config, before, after) = (project.read("trainctl.toml"), without('+'), without('-'));
    assert!(config.contains(&before), "the tutorial's diff:\n{diff}\ndoes not apply to:\n{config}");
    project.write("trainctl.toml", config.replacen(&before, &after, 1));
}

/// Runs the commands of a `console` block, and returns the block with the output that they really gave.
fn run_the_commands(project: &Project, block: &str) -> String {
    let mut actual = String::new();
    for command in block.lines().filter_map(|line| line.strip_prefix("$ ")) {
        let output = run_in_a_shell(project, command);
        actual += &format!("$ {command}\n{}", project.neutral(&output));
        wait_as_a_reader_would(project, command);
    }
    actual
}

/// Runs a command that must succeed, and returns its stdout and stderr in the order that a terminal shows them.
fn run_in_a_shell(project: &Project, command: &str) -> String {
    let mut shell = project.shell("sh");
    shell.args(["-c", &format!("exec {command} 2>&1")]);
    // A drill launches Bridge twice, which on a busy machine can take longer than `Running::finish` waits.
    let output = shell.output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "`{command}` failed with {}:\n{text}", output.status);
    text
}

/// After a launch, waits until the job has trained a few steps. After a stop, waits for the supervisor to exit.
fn wait_as_a_reader_would(project: &Project, command: &str) {
    if command == "trainctl start" {
        project.until("a few steps", |status| {
            status["steps_at_risk"].as_u64() >= Some(8)
                && status["tokens_per_second"].is_number()
                && status["stop_handler"] == "armed"
                && status["disk"].is_object()
        });
    } else if command == "trainctl graceful-stop" {
        project.until_at_rest();
    }
}
