//! Recording everything that commands print, to compare it with a snapshot or with a page of the manual.

use std::fmt::Write;
use std::time::{Duration, Instant};

use regex::Regex;

use super::{Outcome, Project, Runtime, eventually};

/// Progress lines, which a terminal rewrites in place. Whether one is printed at all depends on timing.
const PROGRESS_LINES: &str = r"(?m)^(\[\d[\d.hms ]+\]|tokenizing:|reading step \d+:) .*\n";

/// Each pattern matches something that differs between two runs of the same commands, and comes with its replacement.
const FILTERS: &[(&str, &str)] = &[
    // Times and durations
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", "[timestamp]"),
    (r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "YYYY-MM-DD hh:mm:ss"),
    (r"\d{4}-\d\d-\d\d \d\d:\d\d", "YYYY-MM-DD hh:mm"),
    (r"\b(\d+\.\ds|\d+m \d\ds|\d+h \d\dm|\d+d \d\dh)\b", "[duration]"),
    (r#""seconds": [\d.e-]+"#, r#""seconds": [duration]"#),
    // Ids, the host and the user. A user with no name gets no `User=` line in a systemd service.
    (r"(?m)^User=.*\n", ""),
    (r"(attempts/\d+)-[0-9a-f]+", "$1-[id]"),
    (r"\b(pids?:? +)\d+( \d+)*", "${1}[pid]"),
    (r#"pid": \d+"#, r#"pid": [pid]"#),
    (r#"("node": |"nodes": \[\s+)"[^"]+""#, r#"${1}"[host]""#),
    // The disk. Some file systems do not count their inodes.
    (r"[\d.]+ \w*B( and \d+ inodes)? free", "[space] free"),
    (r"room for \d+ more saves(, or \[duration\])?", "room for [count] more saves"),
    (r#""(free_bytes|free_inodes|save_bytes|saves_by_\w+|saves_left|hours_left)": [^,\n]+"#, r#""$1": [disk]"#),
];

/// The scripted trainer is so fast that the supervisor sometimes measures its step time, and sometimes does not.
const STEP_TIME_FILTERS: &[(&str, &str)] = &[
    (r"(?m)^  throughput .*\n", ""),
    (r", \[duration\] left, until YYYY-MM-DD hh:mm", ""),
    (r"(if it died now) \(\[duration\]\)", "$1"),
    (r#""(seconds_per_step|tokens_per_second|seconds_left|finishes_at)": [^,\n]+"#, r#""$1": [estimate]"#),
];

/// Replaces times, pids, free space and the like in `text` with placeholders, and then applies `more_filters`.
pub fn filtered(text: &str, more_filters: &[(&str, &str)]) -> String {
    let mut text = text.to_owned();
    for (pattern, replacement) in FILTERS.iter().chain(more_filters) {
        text = Regex::new(pattern).unwrap().replace_all(&text, *replacement).into_owned();
    }
    text
}

impl Project {
    /// An empty folder named `my-run`, in which trainctl takes the user's name to be `you`.
    pub fn anonymous() -> Self {
        let mut project = Self::empty(Runtime::Process, "my-run");
        project.env.push(("SUDO_USER".to_owned(), "you".to_owned()));
        project
    }

    /// Returns `output` without progress lines, and as if the project's folder were in `/home/you`.
    pub fn neutral(&self, output: &str) -> String {
        let output = output.replace(self.dir.parent().unwrap().to_str().unwrap(), "/home/you");
        // The name of a systemd service contains the same path, escaped.
        let output = Regex::new(r"@\S*trainctl\\x2dtest\\x2d\w{6}").unwrap().replace_all(&output, "@home-you");
        Regex::new(PROGRESS_LINES).unwrap().replace_all(&output, "").into_owned()
    }
}

/// The commands that a test ran in one project, each with its exit status, stdout and stderr.
pub struct Transcript<'a> {
    project: &'a Project,
    text: String,
}

impl<'a> Transcript<'a> {
    /// Begins an empty transcript.
    pub fn of(project: &'a Project) -> Self {
        Self { project, text: String::new() }
    }

    /// Runs trainctl with these arguments, and records the result.
    pub fn run(&mut self, arguments: &str) {
        self.record(arguments, &self.project.run(arguments));
    }

    /// Runs `status` with these arguments, and records the result. `status` leaves out whatever the checkpoint folder
    /// does not answer within half a second, so on a busy machine it is run again until it finishes in less than that.
    pub fn run_status(&mut self, arguments: &str) {
        let outcome = eventually("a quick `status`", || {
            let began = Instant::now();
            let outcome = self.project.run(arguments);
            (began.elapsed() < Duration::from_millis(500)).then_some(outcome)
        });
        self.record(arguments, &outcome);
    }

    /// Records the result of a command that the test ran by itself.
    pub fn record(&mut self, arguments: &str, outcome: &Outcome) {
        writeln!(self.text, "$ trainctl {arguments}\n--- exit status {}", outcome.code.unwrap()).unwrap();
        for (name, output) in [("stdout", &outcome.stdout), ("stderr", &outcome.stderr)] {
            let output = self.project.neutral(output);
            if !output.is_empty() {
                write!(self.text, "--- {name}\n{output}").unwrap();
            }
        }
        self.text.push('\n');
    }

    /// Records the contents of a file in the project's folder.
    pub fn show_file(&mut self, file: &str) {
        self.text += &self.project.neutral(&format!("$ cat {file}\n{}\n", self.project.read(file)));
    }

    /// Compares the transcript with `tests/it/output/snapshots/NAME.snap`.
    pub fn assert_snapshot(self, name: &str) {
        let text = filtered(&self.text, STEP_TIME_FILTERS);
        insta::with_settings!(
            { snapshot_path => "../output/snapshots", prepend_module_to_snapshot => false, omit_expression => true },
            { insta::assert_snapshot!(name, text) }
        );
    }
}
