//! Tests that secrets are not exposed, and that only a run's owner and root can control it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

on_each_runtime!(secrets_reach_the_job_and_nothing_else);

fn files_below(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().flat_map(|entry| files_below(&entry.path())).collect(),
        Err(_) => path.is_file().then(|| path.to_owned()).into_iter().collect(),
    }
}

fn secrets_reach_the_job_and_nothing_else(runtime: Runtime) {
    let mut project = Project::scripted(runtime, &[]);
    project.env.push(("INHERITED".to_owned(), "hunter2-a".to_owned()));
    project.wrap("echo $INHERITED $HF_TOKEN $DB_URL >seen; $TORCHRUN $JOB \"$@\"");
    project.configure(toml! { [job] pass_env = ["INHERITED"] env = { HF_TOKEN = "hunter2-b" } });
    let start = "start --set job.env.DB_URL=db://me:hunter2-c@db";
    let mut said = vec![
        project.ok(&format!("{start} --dry-run")),
        project.ok(&format!("{start} --dry-run --json")),
        project.ok(start),
    ];
    project.until_step(3);
    project.env[0].1 = "hunter2-a-rotated".to_owned();
    said.extend(["restart", "status --json", "events --json", "logs"].map(|command| project.ok(command)));
    project.until("the next attempt", |status| status["attempt"] == 2 && status["state"] == "training");

    assert_eq!(project.read("seen"), "hunter2-a-rotated hunter2-b db://me:hunter2-c@db\n");
    assert!(!format!("{said:?}").contains("hunter2"));
    assert!(project.processes().into_iter().all(|pid| !command_line(pid).contains("hunter2")));
    for file in [".runtime", "ckpt.trainctl"].iter().flat_map(|folder| files_below(&project.dir.join(folder))) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).into_owned();
        let is_private_snapshot =
            file.parent().unwrap().ends_with("snapshots") && fs::metadata(&file).unwrap().mode() & 0o077 == 0;
        assert!(
            !text.contains("hunter2-a") && (is_private_snapshot || !text.contains("hunter2")),
            "{}",
            file.display()
        );
    }
}

#[test]
fn as_root_the_owner_and_root_control_the_run_and_nobody_else() {
    let project = Project::scripted(Process, &[]).owned_by_non_root();
    let mut permissive = project.shell("sh");
    permissive.args(["-c", "umask 0; exec \"$0\" start"]).arg(project.binary());
    Running::spawn(permissive).finish().exits(0);
    project.until_step(3);
    let as_user = |uid: u32, line: &str| {
        let mut command = project.command(line);
        command.uid(uid);
        Running::spawn(command).finish()
    };
    for line in ["graceful-stop", "kill", "restart", "start", "logs"] {
        as_user(54_322, line).exits(1).says("belongs to uid 54321");
    }
    assert_eq!(fs::metadata(project.dir.join(".runtime/trainctl")).unwrap().mode() & 0o777, 0o700);

    project.kill_supervisor();
    as_user(0, "graceful-stop").exits(0);
    assert!(files_below(&project.dir.join(".runtime")).iter().all(|file| fs::metadata(file).unwrap().uid() == 54_321));
    project.ok("start").says("resuming");
}

#[test]
fn a_restart_that_is_dropped_leaves_its_variables_out_of_the_next_attempt() {
    let mut project = Project::scripted(Process, &["--no-handler", "--save-interval=100000"]);
    project.env.push(("TOKEN".to_owned(), "the launcher's".to_owned()));
    project.wrap("echo $TOKEN >>seen; $TORCHRUN $JOB \"$@\"").configure(toml! { job.pass_env = ["TOKEN"] });
    let ranks = rank_pids(&project.restart_at_once().start_training());
    project.env[0].1 = "a visitor's".to_owned();
    project.run("restart --timeout 1s").exits(1).says("this request is cancelled");
    send(ranks[0], nix::sys::signal::Signal::SIGKILL);
    project.until_attempt(2);
    assert_eq!(project.lines("seen"), ["the launcher's"; 2]);
}

#[test]
fn git_does_not_pick_up_a_snapshot() {
    let project = Project::scripted(Process, &["--steps=1"]);
    project.set("job.env.HF_TOKEN = 'hunter2'").ok("start --foreground");
    let mut git = project.shell("sh");
    git.args(["-ec", "git init -q; git add -A; git ls-files"]);
    let added = Running::spawn(git).finish().exits(0).says("trainer.py");
    assert!(!added.stdout.contains(".runtime/trainctl/"), "{added:?}");
}

#[test]
fn a_passed_variable_with_an_ordinary_name_is_hidden_in_the_provenance() {
    let mut project = Project::scripted(Process, &["--steps=1", "--tag=hunter2-a"]);
    project.env.push(("INHERITED".to_owned(), "hunter2-a".to_owned()));
    project.set("job.pass_env = ['INHERITED']").ok("start --foreground");
    project.ok("checkpoints show 1").says("--tag=<hidden>");
}
