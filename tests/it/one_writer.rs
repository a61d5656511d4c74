//! Tests that two jobs never write to the same checkpoints, and that an unrelated process is never signalled.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use nix::sys::signal::Signal;
use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

on_each_runtime!(
    starts_at_once_launch_one_job,
    two_folders_that_share_checkpoints_launch_one_job,
    reused_pids_get_nobody_signalled
);

fn starts_at_once_launch_one_job(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    let starts: Vec<Running> = (0..4).map(|_| project.spawn("start")).collect();
    let mut codes: Vec<_> = starts.into_iter().map(|start| start.finish().code.unwrap()).collect();
    codes.sort_unstable();
    assert_eq!(codes, [0, 3, 3, 3]);
    project.until_step(3);
    assert_eq!(project.lines("launches").len(), 1);
}

/// Creates two projects with one checkpoint folder, which the second reaches through a symbolic link.
fn sharing_checkpoints(runtime: Runtime) -> [Project; 2] {
    let projects = [Project::scripted(runtime, &[]), Project::scripted(runtime, &[])];
    fs::create_dir(projects[0].dir.join("ckpt")).unwrap();
    std::os::unix::fs::symlink(projects[0].dir.join("ckpt"), projects[1].dir.join("ckpt")).unwrap();
    projects
}

fn two_folders_that_share_checkpoints_launch_one_job(runtime: Runtime) {
    let projects = sharing_checkpoints(runtime);
    let outcomes = projects.each_ref().map(|project| project.spawn("start")).map(Running::finish);
    let winner = outcomes.iter().position(|outcome| outcome.code == Some(0)).unwrap();
    let (first, second) = (&projects[winner], &projects[1 - winner]);
    assert!(
        outcomes[1 - winner].code == Some(1) && outcomes[1 - winner].stderr.contains("belongs to the run in"),
        "{outcomes:#?}"
    );

    // The folder stays claimed while the job runs, even without the supervisor or the run's state.
    let ranks = rank_pids(&first.until_step(3));
    first.kill_supervisor();
    second.run("start").exits(1).says("which is active");
    fs::remove_dir_all(first.dir.join(".runtime")).unwrap();
    second.run("start").exits(1).says("which is active");
    first.run("start --ignore-other-jobs").exits(1).says("which is active");
    assert!(!second.exists("launches") && first.lines("launches").len() == 1);

    let shim = parent_of(parent_of(ranks[0]));
    first.write("finish", "");
    eventually("the first job's end", || {
        (!is_alive(shim) && (runtime == Process || !docker(&["ps"]).contains(&first.containers()[0]))).then_some(())
    });
    second.ok("start").says(&format!("resuming from step {}", first.trained()));
}

fn reused_pids_get_nobody_signalled(runtime: Runtime) {
    reuse_every_pid_after_a_power_cut(&Project::scripted(runtime, &[]));
}

/// Simulates a power cut after which an unrelated process has every recorded pid. That process must not be signalled.
pub fn reuse_every_pid_after_a_power_cut(project: &Project) {
    let status = project.start_training();
    let bystander = bystander();
    project.kill_supervisor();
    // Kill the shim first, or it would record the job's exit.
    send(parent_of(parent_of(rank_pids(&status)[0])), Signal::SIGKILL);
    eventually("the job's death", || {
        let left = project.processes();
        left.iter().for_each(|pid| send(*pid, Signal::SIGKILL));
        left.is_empty().then_some(())
    });

    let log = std::path::Path::new(status["log_file"].as_str().unwrap());
    let private = project.dir.join(".runtime/trainctl");
    let pids = regex::Regex::new(r#"(PID=|_pid":|started |[01r]=|^)\d+"#).unwrap();
    for file in [
        project.dir.join(".runtime/active_training.txt"),
        private.join("cache.json"),
        private.join("supervisor.id"),
        log.with_file_name("shim.events"),
    ] {
        let text = fs::read_to_string(&file).unwrap();
        let rewritten = pids.replace_all(&text, format!("${{1}}{}", bystander.pid()));
        assert_ne!(rewritten, text);
        fs::write(file, rewritten.as_bytes()).unwrap();
    }

    let status = project.until_state("failed");
    assert!(status["supervisor_pid"].is_null() && rank_pids(&status).is_empty());
    project.run("graceful-stop").exits(3);
    project.run("kill").exits(3);
    project.assert_nothing_left();
    project.start_training();
    project.ok("kill");
    assert_untouched(bystander);
}

/// Starts a process that any signal kills. If it is still running later, it was not signalled.
fn bystander() -> Running {
    let mut sleep = Command::new("sleep");
    sleep.arg("1000");
    Running::spawn(sleep)
}

fn assert_untouched(mut bystander: Running) {
    assert!(bystander.is_running());
}

#[test]
fn another_launchers_file_is_kept_while_it_may_be_true_and_never_acted_on() {
    let project = Project::scripted(Process, &[]);
    let bystander = bystander();
    let theirs = format!("container=gone\nRANK_PID={0}\nSUPERVISOR_PID={0}\n", bystander.pid());
    project.write(".runtime/active_training.txt", &theirs);
    project.run("graceful-stop").exits(3).says("trainctl attach");
    project.run("attach").exits(3);
    project.ok("start").says("belongs to another launcher");
    project.ok("kill");
    assert_eq!(project.read(".runtime/active_training.txt"), theirs);
    assert_untouched(bystander);

    project.start_training();
    assert!(project.read(".runtime/active_training.txt").contains("RUN_NAME=scripted"));
    assert_eq!(project.read(".runtime/active_training.txt.previous"), theirs);
}

#[test]
fn another_hosts_claim_is_never_taken() {
    let project = Project::scripted(Process, &[]);
    project.write("ckpt.trainctl/owner.json", r#"{"format":1,"host":"node7","runtime_dir":"/r","attempt":"1-a"}"#);
    project.run("start").exits(1).says("on host node7").says("owner.json");
    assert!(project.read("ckpt.trainctl/owner.json").contains("node7") && !project.exists("launches"));
}

#[test]
fn a_job_on_another_host_is_not_taken_for_dead() {
    let project = Project::scripted(Process, &[]);
    let status = project.start_training();
    project.kill_supervisor();
    project.processes().into_iter().for_each(|pid| send(pid, Signal::SIGKILL));
    // Edit the journal to look as it would from a login node on a shared file system.
    let journal = project.read(".runtime/trainctl/journal.jsonl");
    project.write(
        ".runtime/trainctl/journal.jsonl",
        journal.replace(&status["ranks"][0]["node"].to_string(), "\"node7\""),
    );
    project.remove(".runtime/trainctl/cache.json");
    fs::write(std::path::Path::new(status["log_file"].as_str().unwrap()).with_file_name("boot"), "another").unwrap();

    assert_eq!(project.status()["state"], "training");
    for command in ["start", "graceful-stop", "kill"] {
        project.run(command).exits(3).says("on host node7");
    }
}

#[test]
fn a_job_whose_lock_cannot_be_read_is_not_taken_for_dead() {
    let project = Project::scripted(Process, &[]);
    let status = project.restart_at_once().start_training();
    let lock = std::path::Path::new(status["log_file"].as_str().unwrap()).with_file_name("shim.lock");
    // A link to itself fails like a broken mount, with an error other than "not found" or "permission denied".
    let [kept, broken] = ["kept", "broken"].map(|name| lock.with_extension(name));
    fs::hard_link(&lock, &kept).unwrap();
    std::os::unix::fs::symlink("shim.lock", &broken).unwrap();
    fs::rename(broken, &lock).unwrap();
    project.until("the warning", |status| status.to_string().contains("check its mount"));
    fs::rename(kept, &lock).unwrap();
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
    assert_eq!(project.lines("launches"), ["0"]);
}

#[test]
fn a_link_that_the_job_leaves_in_its_folder_is_not_written_through() {
    let project = Project::scripted(Process, &[]);
    let status = project.start_training();
    let folder = std::path::Path::new(status["log_file"].as_str().unwrap()).parent().unwrap();
    std::os::unix::fs::symlink(project.dir.join("not-yet"), folder.join("requests/kill")).unwrap();
    project.ok("kill");
    assert!(!project.exists("not-yet"));
    project.assert_nothing_left();
}

#[test]
fn a_launch_is_refused_while_something_writes_in_the_folder() {
    let project = Project::scripted(Process, &[]);
    project.write("ckpt/iter_0000005/shard", "");
    let mut writer = project.shell("sh");
    writer.args(["-c", "exec 3>>ckpt/iter_0000005/shard; echo open; exec sleep 1000"]);
    let writer = Running::spawn(writer);
    writer.until_it_says("open");
    project.run("start").exits(1).says(&format!("(pid {}) is writing", writer.pid()));
    drop(writer);
    project.start_training();
}

/// Whenever the supervisor dies, the next `start` either adopts the job or launches the only one.
#[test]
fn a_supervisor_killed_during_the_launch_never_leads_to_two_jobs() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..15 {
        let project = Project::scripted(Process, &[]);
        project.configure(toml! { [job] probe = false });
        let foreground = project.spawn("start --foreground");
        let journal = project.dir.join(".runtime/trainctl/journal.jsonl");
        while !journal.exists() && is_alive(foreground.pid()) {
            std::thread::yield_now();
        }
        // This sleep picks the moment of the crash. It does not wait for anything.
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..40_000)));
        drop(foreground);
        project.start_training();
        project.ok("kill");
        assert_eq!(project.lines("launches").len(), 1);
        project.assert_nothing_left();
    }
}

#[test]
fn as_root_no_other_user_can_hold_the_checkpoint_folders_locks() {
    let project = Project::scripted(Process, &["--save-interval=5"]);
    let locks = ["owner.lock", "checkpoints.lock"].map(|name| format!("ckpt.trainctl/{name}"));
    // The first release made the lock files world-writable, and changing the mode does not revoke an open descriptor.
    let hold = |lock: &String| {
        project.write(lock, "");
        fs::set_permissions(project.dir.join(lock), fs::Permissions::from_mode(0o666)).unwrap();
        let file = fs::File::open(project.dir.join(lock)).unwrap();
        file.lock().unwrap();
        file
    };
    let _held = locks.each_ref().map(hold);
    let project = project.owned_by_non_root();
    project.start_training();
    project.ok("graceful-stop");
    project.until_at_rest();
    let access =
        |lock: &String| project.dir.join(lock).metadata().map(|file| (file.uid(), file.mode() & 0o777)).unwrap();
    assert_eq!(locks.each_ref().map(access), [(54_321, 0o600); 2]);

    // Run as root's cron would, in a folder with no run whose owner trainctl could switch to.
    project.remove(&locks[1]);
    fs::remove_dir_all(project.dir.join(".runtime")).unwrap();
    let mut pin = Command::new(project.binary());
    let step = project.steps_on_disk()[0].to_string();
    pin.current_dir(&project.dir).args(["checkpoints", "pin", &step]);
    Running::spawn(pin).finish().exits(0);
    assert_eq!(access(&locks[1]), (54_321, 0o600));
}

#[test]
fn the_service_waits_for_a_supervisor_that_is_slow_to_let_go() {
    let project = Project::scripted(Runtime::Process, &[]);
    project.start_training();
    project.kill_supervisor();
    let lock = std::fs::File::open(project.dir.join(".runtime/trainctl/supervisor.lock")).unwrap();
    lock.lock().unwrap();
    let mut unit = project.spawn("service run");
    let_the_fault_last(2);
    assert!(unit.is_running());
    lock.unlock().unwrap();
    project.until("the unit to supervise", |status| status["supervisor_pid"] == unit.pid());
    project.ok("graceful-stop");
    unit.finish().exits(0);
}
