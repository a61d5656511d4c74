//! Each line of `supervisor.log` says which run, attempt and node it is about.

use nix::sys::signal::Signal;
use regex::Regex;

use crate::harness::{Project, Runtime, rank_pids, send};

const LOG: &str = ".runtime/trainctl/supervisor.log";

/// The spans of each line whose message starts with `message`. The node's name, which is this host's, is left out.
fn spans_of(log: &str, message: &str) -> Vec<String> {
    let line = Regex::new(r"(?m)^\S+ (run\{.*?\}): (.*)$").unwrap();
    let node = Regex::new(r#"node\{name="[^"]+"\}"#).unwrap();
    let matching = line.captures_iter(log).filter(|parts| parts[2].starts_with(message));
    matching.map(|parts| node.replace(&parts[1], "node").into_owned()).collect()
}

#[test]
fn lines_name_their_run_attempt_and_node_across_two_attempts() {
    let project = Project::scripted(Runtime::Process, &[]);
    let status = project.restart_at_once().start_training();
    send(rank_pids(&status)[1], Signal::SIGKILL);
    project.until_attempt(2);
    project.ok("graceful-stop");
    project.assert_nothing_left();

    let log = project.read(LOG);
    let run = r#"run{name="scripted"}"#;
    let attempts = [1, 2].map(|number| format!("{run}:attempt{{number={number}}}"));
    let nodes = attempts.clone().map(|attempt| format!("{attempt}:node"));
    let first_line = log.lines().next().unwrap();
    assert!(first_line.contains(&format!(" {run}: ")) && first_line.ends_with("started scripted"), "{log}");
    for (number, attempt) in (1..).zip(&attempts) {
        assert_eq!(spans_of(&log, &format!("attempt {number} launched")), [attempt.as_str()], "{log}");
        assert_eq!(spans_of(&log, &format!("attempt {number} exited")), [attempt.as_str()], "{log}");
    }
    assert_eq!(spans_of(&log, "failed"), attempts[..1], "{log}");
    assert_eq!(spans_of(&log, "stopped"), attempts[1..], "{log}");

    // Each node has one line for its launch and one for its exit, however often it was polled.
    assert_eq!(spans_of(&log, "launched"), nodes, "{log}");
    assert_eq!(spans_of(&log, "exited with status"), nodes, "{log}");
    assert_eq!(log.matches(":node{").count(), 4, "{log}");

    assert_eq!(spans_of(&log, "").len(), log.lines().count(), "a line has no span: {log}");
    assert!(!log.contains('\x1b'), "{log:?}");
}

#[test]
fn a_command_that_polls_the_nodes_logs_nothing() {
    let project = Project::scripted(Runtime::Process, &[]);
    let status = project.start_training();
    project.kill_supervisor();
    let log = project.read(LOG);

    // With no supervisor, it is `status` itself that sees the node exit.
    send(rank_pids(&status)[1], Signal::SIGKILL);
    project.until_state("failed");
    assert_eq!(project.ok("status").stderr, "");
    assert_eq!(project.read(LOG), log);
}
