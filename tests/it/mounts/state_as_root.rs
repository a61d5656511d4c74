//! Tests that a run's stored state survives faults in the file system that holds it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use nix::sys::stat::{major, minor};
use toml::toml;

use crate::harness::Runtime::{Docker, Process};
use crate::harness::*;

on_each_runtime!(the_shims_code_is_not_paged_from_the_mount, an_exit_status_outlasts_failed_writes);

const JOURNAL: &str = ".runtime/trainctl/journal.jsonl";

fn on_the_mount(runtime: Runtime, options: &[&str]) -> Project {
    Project::scripted_on(runtime, OnMount::Everything, Habits::Plain, &[&["--step-time=0.1"], options].concat())
}

/// Memory pressure can evict a mapped page at any time. If the page cannot be read back, the process gets SIGBUS.
fn the_shims_code_is_not_paged_from_the_mount(runtime: Runtime) {
    let project = on_the_mount(runtime, &[]);
    let before = project.start_training();
    let shim = parent_of(parent_of(rank_pids(&before)[0]));
    let device = project.mount().point.metadata().unwrap().dev();
    let device = format!(" {:02x}:{:02x} ", major(device), minor(device));
    let maps = fs::read_to_string(format!("/proc/{shim}/maps")).unwrap();
    assert!(command_line(shim).contains("shim") && !maps.contains(&device), "{maps}");
    project.mount().set(&["open,read EIO */trainctl-shim"]);
    project.assert_the_same_job_trains(&before);
    project.stop_with_every_step();
}

fn an_exit_status_outlasts_failed_writes(runtime: Runtime) {
    let project = on_the_mount(runtime, &["--status=7"]);
    project.wrap("$TORCHRUN $JOB \"$@\"; exit 7").start_training();
    project.mount().set(&["write EIO */shim.events"]);
    project.write("crash-once", "");
    eventually("a failed write", || (project.exists("exits") && project.mount().fired() > 0).then_some(()));
    let_the_fault_last(3);
    project.mount().heal();
    assert_eq!(project.until_event("exited", 1)["exit"]["code"], 7);
}

#[test]
fn slow_one_enoent_does_not_cut_the_journal() {
    let project = on_the_mount(Process, &[]);
    let before = project.start_training();
    project.save_now();
    project.kill_supervisor();
    let journal = project.read(JOURNAL);
    project.mount().set(&["open once:ENOENT */journal.jsonl"]);
    let mut first = project.spawn(&format!("supervise {}", project.path(".runtime").display()));
    let has_adopted = || project.read(JOURNAL).contains("\"adopted\"") || !project.read(JOURNAL).starts_with(&journal);
    eventually("the supervisor to act", || (!first.is_running() || has_adopted()).then_some(()));
    assert!(project.mount().fired() == 1 && project.read(JOURNAL).starts_with(&journal));
    assert!(matches!(project.run("start").code, Some(0 | 3)));
    project.assert_the_same_job_trains(&before);
    project.stop_with_every_step();
    assert!(project.read(JOURNAL).starts_with(&journal));
}

#[test]
fn a_stale_handle_of_the_journal_is_opened_again() {
    let project = on_the_mount(Process, &[]);
    project.restart_at_once().start_training();
    let saved = project.save_now();
    let journal = project.read(JOURNAL);
    project.mount().set(&["write,fsync stale */journal.jsonl"]);
    project.write("crash-once", "");
    project.until_attempt(2);
    project.stop_with_every_step();
    assert!(project.read(JOURNAL).starts_with(&journal));
    assert_eq!((project.launches(), project.events("ended").len()), (vec![0, saved], 2));
}

fn a_whole_life(part: OnMount, rule: &str) {
    let project = Project::scripted_on(Process, part, Habits::Plain, &["--step-time=0.1"]);
    project.configure(toml! { checkpoints.keep_last = 1 }).mount().set(&[rule]);
    project.ok("check");
    let before = project.start_training();
    project.save_now();
    let kept = project.save_now();
    project.run("start").exits(3);
    project.kill_supervisor_and_adopt("training", &rank_pids(&before));
    project.ok("restart");
    project.until_attempt(2);
    let restarted = project.numbers_in("saved")[2];
    let last = project.stop_with_every_step();
    project.ok("prune");
    assert_eq!(project.steps_on_disk(), [kept, last]);
    for line in [&format!("checkpoints pin {kept}"), "checkpoints verify --deep", &format!("rollback --to {kept}")] {
        project.ok(line);
    }
    project.ok("rollback --undo");
    project.ok("start");
    project.until_attempt(3);
    project.ok("kill");
    project.until_at_rest();
    project.assert_nothing_left();
    assert!(project.launches() == [0, restarted, last] && !project.exists("two-jobs"));
}

#[test]
fn a_whole_life_with_no_locks_sockets_or_links() {
    a_whole_life(OnMount::Everything, "flock ENOLCK *;mknod,symlink,link EPERM *");
}

#[test]
fn slow_a_whole_life_with_each_thing_missing_by_itself() {
    for rule in ["flock ENOLCK *", "flock ENOSYS *", "flock granted *", "mknod EPERM *", "symlink EPERM *"] {
        for part in [OnMount::Everything, OnMount::Checkpoints] {
            a_whole_life(part, rule);
        }
    }
}

#[test]
fn a_log_that_has_no_room_does_not_pass_for_no_steps_at_risk() {
    let project = Project::scripted(Process, &["--survives-log-errors"]);
    let _disk = SmallDisk::mount(project.dir.join("small"), "size=16m");
    project.configure(toml! { runtime_dir = "small/state" }).start_training();
    project.save_now();
    assert!(
        std::io::copy(&mut std::io::repeat(0), &mut fs::File::create(project.dir.join("small/filler")).unwrap())
            .is_err()
    );
    eventually("a failed print", || project.exists("log-errors").then_some(()));
    let status = project.until("an unknown risk", |status| status["steps_at_risk"].is_null());
    assert!(status["warnings"].to_string().contains("log"), "{status}");
    assert!(!project.ok("status").stdout.contains("steps would be lost"));
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
    project.until_at_rest();
}

#[test]
fn docker_passed_variables_outlast_the_supervisor_that_was_given_them() {
    let mut project = Project::scripted(Docker, &["--step-time=0.1"]);
    project.wrap("echo \"$MY_TOKEN\" >> tokens; exec $TORCHRUN $JOB \"$@\"");
    project.restart_at_once().configure(toml! { job.pass_env = ["MY_TOKEN"] });
    project.env = vec![("MY_TOKEN".to_owned(), "old".to_owned())];
    project.start_training();
    project.env[0].1 = "new".to_owned();
    project.ok("restart");
    project.env.clear();
    let crash_into = |attempt| {
        project.save_now();
        project.write("crash-once", "");
        project.until_attempt(attempt);
    };

    send(project.until_attempt(2)["supervisor_pid"].as_u64().unwrap(), Signal::SIGHUP);
    project.until_event("adopted", 1);
    crash_into(3);
    assert_eq!(project.lines("tokens"), ["old", "new", "new"]);
    project.kill_supervisor();
    project.ok("start").says("Adopted");
    crash_into(4);
    assert_eq!(project.lines("tokens"), ["old", "new", "new", "new"]);
    project.stop_with_every_step();
}

#[test]
fn another_hosts_supervisor_keeps_this_hosts_out_although_its_lock_does_not_show() {
    const RECORD: &str = ".runtime/trainctl/supervisor.host";
    let project = on_the_mount(Process, &[]);
    project.start_training();
    let mut record: serde_json::Value = serde_json::from_str(&project.read(RECORD)).unwrap();
    project.stop_with_every_step();
    assert!(!project.exists(RECORD));
    (record["host"], record["boot_id"]) = ("node-7".into(), "its boot".into());
    project.write(RECORD, record.to_string());
    project.run("start").exits(1).says("supervised on host node-7").says("supervisor.host");
    assert_eq!(project.launches().len(), 1);
    project.remove(RECORD);
    project.start_training();
    project.ok("kill");
}

#[test]
fn slow_a_kill_that_the_journal_could_not_take_still_holds_for_the_next_supervisor() {
    let project = on_the_mount(Process, &[]);
    project.restart_at_once().start_training();
    project.mount().set(&["write EIO */journal.jsonl"]);
    project.ok("kill");
    project.kill_supervisor();
    assert!(!project.read(JOURNAL).contains("stop_requested"));
    project.mount().heal();
    project.ok(&format!("supervise --adopt {}", project.path(".runtime").display()));
    assert!(project.read(JOURNAL).contains("stop_requested"));
    assert_eq!((project.status()["state"].as_str(), project.launches().len()), (Some("stopped"), 1));
}

#[test]
fn a_log_that_cannot_be_opened_is_not_shown_as_empty() {
    let project = Project::scripted_on(Process, OnMount::Everything, Habits::Plain, &["--steps=1"]);
    project.ok("start --foreground");
    project.until_at_rest();
    project.mount().set(&["open EIO */job.log"]);
    project.run("logs").exits(1).says("job.log");
}

#[test]
fn a_read_that_is_held_up_until_its_checkpoints_are_replaced_finds_the_new_ones() {
    let project =
        Project::scripted_on(Process, OnMount::Everything, Habits::Plain, &["--save-interval=10", "--steps=20"]);
    project.ok("start --foreground");
    project.until_at_rest();
    let rename = |from, to| std::fs::rename(project.on_disk(from), project.on_disk(to)).unwrap();
    rename("ckpt/iter_0000010", "coming");
    project.mount().set(&["opendir hang */iter_0000020"]);
    let list = project.spawn("checkpoints list --json");
    eventually("the hang", || (project.mount().fired() > 0).then_some(()));
    rename("ckpt/iter_0000020", "gone");
    rename("coming", "ckpt/iter_0000010");
    project.mount().heal();
    list.finish().says("iter_0000010");
}
