//! Tests resuming, pruning, hashing and the owner record on a mount that temporarily gives wrong answers.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

/// How long a fault lasts. It is longer than trainctl's delay before a re-check, so a single retry still hits the
/// fault.
const A_WHILE: Duration = Duration::from_millis(2500);

fn on_a_mount(options: &[&str]) -> Project {
    Project::scripted_on(Process, OnMount::Checkpoints, Habits::Plain, options)
}

/// Returns an unfinished, idle run that has saved steps 10, 20 and 30.
fn three_saves(keys: toml::Table) -> Project {
    let project = on_a_mount(&["--save-interval=10", "--step-time=0.001", "--exit-interval=30", "--best-at=10"]);
    project.configure(toml! { checkpoints = (keys) }).run("start --foreground");
    project.until_at_rest();
    assert_eq!(project.steps_on_disk(), [10, 20, 30]);
    project.hold("step");
    project
}

fn until_fired_since(project: &Project, before: u64) {
    eventually("a call that meets the fault", || (project.mount().fired() > before).then_some(()));
}

/// Returns the paths in `ckpt.trainctl` that match `pattern`, bypassing the mount.
fn state(project: &Project, pattern: &str) -> Vec<PathBuf> {
    let folder = glob::Pattern::escape(project.on_disk("ckpt.trainctl").to_str().unwrap());
    glob::glob(&format!("{folder}/{pattern}")).unwrap().flatten().collect()
}

fn a_launch_outlasts(faults: &[&[&str]], keys: toml::Table) {
    let project = three_saves(keys);
    for rules in faults {
        let (launches, fired) = (project.lines("launches").len(), project.mount().fired());
        project.mount().set(rules);
        let start = project.spawn("start");
        until_fired_since(&project, fired);
        std::thread::sleep(A_WHILE);
        assert_eq!((project.steps_on_disk(), state(&project, "set-aside/*")), (vec![10, 20, 30], vec![]), "{rules:?}");
        project.mount().heal();
        start.finish().exits(0);
        eventually("the launch", || (project.lines("launches").len() > launches).then_some(()));
        assert_eq!(project.lines("launches")[launches..], ["30"], "{rules:?}");
        assert_eq!(project.read("ckpt/latest_train_state.pt"), "step 30", "{rules:?}");
        project.ok("kill");
        project.until_at_rest();
        project.ok("checkpoints verify");
    }
    assert_eq!(project.steps_set_aside(), [0; 0]);
}

#[test]
fn slow_a_shard_that_looks_wrong_for_a_while_sets_no_checkpoint_aside() {
    let faults: [&[&str]; 6] = [
        &["getattr ENOENT */iter_0000030/__0_0.distcp"],
        &["getattr ESTALE */iter_0000030/__0_0.distcp"],
        &["getattr zeros */iter_0000030/__0_0.distcp"],
        &["read zeros */iter_0000030/__0_0.distcp"],
        &["read EIO */iter_0000030/__0_0.distcp"],
        &["read empty */iter_0000030/__0_0.distcp"],
    ];
    a_launch_outlasts(&faults, toml! { checksums = true });
}

#[test]
fn a_listing_or_a_tracker_that_looks_wrong_for_a_while_changes_no_launch() {
    let faults: [&[&str]; 7] = [
        &["readdir empty */ckpt"],
        &["readdir empty */ckpt", "getattr ENOENT */ckpt/*"],
        &["readdir empty */iter_0000030"],
        &["read zeros */latest_*"],
        &["read zeros */iter_0000030/@(.metadata|run_config.yaml)"],
        &["read zeros */train_state.pt"],
        &["read empty */@(latest_train_state.pt|train_state.pt)"],
    ];
    a_launch_outlasts(&faults, toml! { checksums = false });
}

#[test]
fn slow_damage_that_lasts_is_set_aside_after_half_a_minute() {
    let project = three_saves(toml! { checksums = true });
    project.write("ckpt/iter_0000030/__0_0.distcp", [0; 1000]);
    let began = Instant::now();
    project.ok("start").says("resuming from step 20");
    assert!(began.elapsed() > Duration::from_secs(30));
    assert_eq!((project.steps_set_aside(), project.events("verifying").len()), (vec![30], 2));
}

#[test]
fn a_stop_cancels_the_wait_for_a_checkpoint_that_looks_damaged() {
    let project = three_saves(toml! { checksums = false });
    project.remove("ckpt/iter_0000030/__0_0.distcp");
    let start = project.spawn("start");
    assert!(project.until_event("warning", 1)["message"].as_str().unwrap().contains("looked damaged or missing"));
    project.run("kill");
    start.finish().exits(1);
    assert_eq!((project.steps_on_disk(), project.lines("launches").len()), (vec![10, 20, 30], 1));
}

#[test]
fn a_stop_whose_checkpoint_looks_wrong_for_a_while_is_still_saved() {
    let project = on_a_mount(&[]);
    for rule in ["read zeros */.metadata", "read zeros */latest_*", "readdir empty */iter_*", "readdir empty */ckpt"] {
        project.ok("start");
        project.until_step(project.lines("trained").len() as u64 + 3);
        project.hold("save");
        let stop = project.spawn("graceful-stop --json");
        project.until_held("save");
        let fired = project.mount().fired();
        project.mount().set(&[rule]);
        project.release("save");
        until_fired_since(&project, fired);
        std::thread::sleep(A_WHILE);
        project.mount().heal();
        assert_eq!(saved_step(&project, &stop.finish().exits(0).json()), project.trained(), "{rule}");
        project.until_at_rest();
        project.remove("held");
    }
}

#[test]
fn a_prune_that_is_misled_keeps_the_pinned_the_best_and_their_checksums() {
    let project = three_saves(toml! { checksums = true });
    project.ok("checkpoints pin 20");
    let faults: [&[&str]; 9] = [
        &["readdir empty */pins"],
        &["readdir empty */pins", "getattr EIO */pins/*"],
        &["readdir empty */pins", "getattr EACCES */pins/*"],
        &["getattr,opendir ENOENT */pins?(/*)"],
        &["read zeros */@(losses.json|iter_0000010/.metadata)"],
        &["getattr zeros */iter_0000010/__0_0.distcp"],
        &["getattr ENOENT */iter_00000[13]0?(/*)"],
        &["readdir empty */ckpt"],
        &["readdir empty */iter_0000010"],
    ];
    for rules in faults {
        let fired = project.mount().fired();
        project.mount().set(rules);
        project.run("prune --set checkpoints.keep_last=1 --set checkpoints.keep_best=1");
        assert!(project.mount().fired() > fired, "{rules:?}");
        assert_eq!((project.steps_on_disk().len(), state(&project, "checksums/*").len()), (3, 3), "{rules:?}");
    }
    project.mount().heal();
    project.ok("prune --set checkpoints.keep_last=1").says("Removed step 10");
    assert_eq!(state(&project, "checksums/*").len(), 2);
}

#[test]
fn reclaiming_spares_what_is_set_aside_while_its_pin_cannot_be_read() {
    let project = three_saves(toml! { checksums = false });
    project.ok("checkpoints pin 30");
    project.ok("rollback --to 20");
    for fault in ["ENOENT", "EIO", "EACCES"] {
        project.mount().set(&[&format!("getattr {fault} */set-aside/*.pin")]);
        project.run("prune --set-aside").exits(1).says(".pin");
    }
    project.mount().heal();
    assert_eq!(project.steps_set_aside(), [30]);
}

#[test]
fn a_checkpoint_that_gives_no_answer_is_listed_as_unknown() {
    let project = three_saves(toml! { checksums = false });
    project.mount().set(&["read EIO */iter_0000010/.metadata", "getattr ENOENT */iter_0000020/*.distcp"]);
    let healths: Vec<_> = project.checkpoints().iter().map(|row| row["health"].clone()).collect();
    assert_eq!(healths, ["unknown", "unknown", "complete"]);
    let verified = project.run("checkpoints verify").exits(1).says("cannot read");
    assert!(!verified.stderr.contains("not good"), "{verified:?}");
}

#[test]
fn zeros_that_are_read_wrongly_are_neither_recorded_nor_held_against_a_checkpoint() {
    let project = three_saves(toml! { checksums = false });
    for rule in ["read zeros */__0_0.distcp", "read once:zeros */__0_0.distcp"] {
        project.mount().set(&[rule]);
        project.run("checkpoints verify --deep 30").exits(1).says("cannot read");
        assert_eq!(state(&project, "checksums/*"), [""; 0].map(PathBuf::from), "{rule}");
    }
    project.ok("checkpoints verify --deep 30").says("checksums recorded");
    for rule in ["read zeros */__0_0.distcp", "read once:zeros */__0_0.distcp"] {
        project.mount().set(&[rule]);
        project.run("checkpoints verify --deep 30").exits(1);
        assert_eq!(project.checkpoints()[2]["health"], "complete", "{rule}");
    }
    project.ok("checkpoints verify --deep 30").says("checksums match");

    let mut shard = fs::read(project.on_disk("ckpt/iter_0000030/__0_0.distcp")).unwrap();
    shard[0] ^= 1;
    project.write("ckpt/iter_0000030/__0_0.distcp", shard);
    project.run("checkpoints verify --deep 30").exits(1).says("has changed");
    assert_eq!(project.checkpoints()[2]["health"], "corrupt");
}

#[test]
fn a_hashing_that_fails_for_a_while_is_tried_again() {
    let project = on_a_mount(&["--save-interval=5", "--quick-steps=5", "--step-time=1000"]);
    project.mount().set(&["read EIO */__0_0.distcp"]);
    project.ok("start");
    until_fired_since(&project, 0);
    project.mount().heal();
    assert_eq!(project.until_event("checksums_recorded", 1)["step"], 5);
    assert_eq!(project.status()["warnings"], serde_json::json!([]));
}

#[test]
fn a_wrong_answer_about_free_space_stops_no_run_and_refuses_no_launch() {
    let project = on_a_mount(&["--save-interval=20"]);
    project.configure(toml! { checkpoints.keep_last = 2 }).ok("start");
    project.until("a forecast", |status| status["disk"]["save_bytes"].is_u64());
    project.mount().set(&["statfs zeros *"]);
    project.until_event("pruned", project.events("pruned").len() + 3);
    assert!(project.mount().fired() > 0 && project.events("stop_requested").is_empty());
    project.ok("restart");
    project.until_attempt(2);
    assert!(project.events("disk_low").is_empty());
}

#[test]
fn a_prune_that_fails_for_a_while_is_made_up_for_before_the_next_save() {
    let project = on_a_mount(&["--save-interval=5", "--quick-steps=15", "--step-time=1000"]);
    project.mount().set(&["rename EIO */iter_*"]);
    project.configure(toml! { checkpoints.keep_last = 1 }).ok("start");
    project.until_event("checksums_recorded", 3);
    until_fired_since(&project, 0);
    project.mount().heal();
    eventually("the prune", || (project.steps_on_disk() == [15]).then_some(()));
}

#[test]
fn a_mount_that_really_fills_up_ends_in_a_saved_checkpoint() {
    // The first four saves come at once. The fifth must be made by the stop, well within 30 seconds.
    let options = ["--save-interval=30", "--shard-size=1048576", "--quick-steps=120", "--step-time=0.7"];
    let project = Project::scripted(Process, &options);
    project.hold("step");
    let [disk, point] = ["disk", "mnt"].map(|name| project.root().join(name));
    let _disk = SmallDisk::mount(disk.clone(), "size=6m");
    let _mount = FaultyMount::new(&disk, &point, Habits::Plain);
    project.configure(toml! { checkpoints.dir = (point.join("ckpt").display().to_string()) }).ok("start");
    project.until("a forecast", |status| status["supervisor_pid"].is_u64() && status["disk"].is_object());
    project.release("step");
    let status = project.run("wait --json").exits(3).json();
    assert!(status["failure"]["class"] == "disk_full" && status["receipt"]["outcome"] == "saved", "{status}");
    assert_eq!((status["receipt"]["step"].as_u64(), project.checkpoints().len()), (Some(project.trained()), 5));
    project.until_at_rest();

    // Fill the disk. trainctl's trial write then fails too, so it has no reason to wait.
    assert!(fs::write(disk.join("theirs"), vec![1; 6 << 20]).is_err());
    // Leave just enough space for the owner record.
    let theirs = fs::File::options().write(true).open(disk.join("theirs")).unwrap();
    theirs.set_len(theirs.metadata().unwrap().len() - (12 << 10)).unwrap();
    let began = Instant::now();
    project.run("start").exits(1).says("no room for another save");
    assert!(began.elapsed() < Duration::from_secs(25));
}

/// Creates two runs that share a checkpoint folder, which holds the stale owner record of a third run.
fn rivals(rules: &[&str]) -> [Project; 2] {
    let projects = [on_a_mount(&[]), Project::scripted(Process, &[])];
    let dir = projects[0].path("ckpt").display().to_string();
    projects[1].configure(toml! { checkpoints.dir = (dir) });
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    let record = serde_json::json!({ "format": 1, "host": host, "runtime_dir": "/gone", "attempt": "1-a" });
    projects[0].write("ckpt.trainctl/owner.json", record.to_string());
    projects[0].mount().set(rules);
    projects
}

#[test]
fn with_no_working_locks_or_links_one_of_two_runs_replaces_a_dead_owner() {
    for lock in ["flock ENOSYS *", "flock ENOLCK *", "flock granted *"] {
        let rules = [lock, "link,symlink EPERM *", "rename_flags EINVAL *"];
        let [slow, quick] = rivals(&rules);
        // A second mount has a different path, so the host-local lock does not keep the two runs apart.
        let other = FaultyMount::new(&slow.mount().disk, &slow.root().join("other"), Habits::Plain);
        other.set(&rules);
        let dir = other.point.join("run/ckpt").display().to_string();
        quick.configure(toml! { checkpoints.dir = (dir) });
        slow.mount().set(&[&["close hang */owner.json"], &rules[..]].concat());
        let first = slow.spawn("start");
        eventually("the first to read the record", || state(&slow, "owner.turn/*").pop());
        let second = quick.spawn("start");
        eventually("the second to wait", || state(&slow, ".owner.turn-*").pop());
        slow.mount().set(&rules);
        first.finish().exits(0);
        second.finish().exits(1).says("which is active");
        slow.until_step(3);
        slow.ok("graceful-stop");
        slow.until_at_rest();
        assert!(!quick.exists("launches"), "{lock}");
        assert_eq!(state(&slow, "*owner.[tj]*"), [""; 0].map(PathBuf::from), "{lock}");
        // When there is no owner record to replace, the new one is created without a hard link.
        quick.ok("start").says("resuming");
        quick.ok("kill");
        quick.until_at_rest();
    }
}

#[test]
fn a_claim_whose_maker_died_holds_up_nobody() {
    let [dying, next] = rivals(&["flock ENOSYS *", "close hang */owner.json"]);
    let start = dying.spawn("start --foreground");
    eventually("its turn", || state(&dying, "owner.turn/*").pop());
    dying.processes().into_iter().for_each(|pid| send(pid, Signal::SIGKILL));
    dying.mount().set(&["flock ENOSYS *"]);
    start.finish();
    next.start_training();
    assert!(!dying.exists("launches") && state(&dying, "owner.turn").is_empty());
}

#[test]
fn a_claim_that_cannot_be_listed_for_a_moment_is_waited_for() {
    let [project, _] = rivals(&[]);
    let claim = "ckpt.trainctl/owner.turn/token,1,1,a-boot,another-host";
    project.write(claim, "");
    project.mount().set(&["readdir EINVAL */owner.turn"]);
    let start = project.spawn("start");
    eventually("a second try", || (project.mount().fired() >= 2).then_some(()));
    project.mount().heal();
    std::fs::remove_file(project.path(claim)).unwrap();
    start.finish().exits(0);
    project.until_step(1);
}

#[test]
fn with_no_locks_this_hosts_commands_still_take_turns() {
    let project = three_saves(toml! { checksums = false });
    project.mount().set(&["flock ENOLCK *", "rename hang */iter_0000010"]);
    let prune = project.spawn("prune --set checkpoints.keep_last=1");
    eventually("the first move", || (project.mount().fired() >= 3).then_some(()));
    let mut pin = project.spawn("checkpoints pin 20");
    std::thread::sleep(A_WHILE);
    assert!(pin.is_running());
    project.mount().heal();
    prune.finish().exits(0);
    pin.finish().exits(1).says("no checkpoint of step 20");
}

#[test]
fn a_rollback_that_saw_the_run_at_rest_does_not_stop_the_job_that_has_started_since() {
    let project = three_saves(toml! { checksums = false });
    project.ok("start");
    project.until_held("step");
    project.kill_supervisor();
    project.processes().into_iter().for_each(|pid| send(pid, Signal::SIGKILL));
    project.until_at_rest();

    let named_apart = project.root().join("slowctl");
    std::os::unix::fs::symlink(project.binary(), &named_apart).unwrap();
    let mut rollback = project.shell(&named_apart);
    rollback.args(["rollback", "--to=20", "--ignore-other-jobs"]);
    project.mount().set(&["open hang */latest_checkpointed_iteration.txt slowctl"]);
    let rollback = Running::spawn(rollback);
    until_fired_since(&project, 0);
    project.ok("start");
    project.mount().heal();
    rollback.finish().exits(3).says("the run is active");
    assert!(project.events("stop_requested").is_empty() && project.status()["supervisor_pid"].is_u64());
}
