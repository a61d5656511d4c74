//! Tests that this binary takes over runs that the released binary started. Set `TRAINCTL_RELEASED` to avoid building
//! that.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nix::sys::signal::Signal;

use crate::harness::*;

on_each_runtime!(
    slow_a_released_job_is_adopted_stopped_and_resumed,
    slow_a_released_supervisor_is_neither_doubled_nor_locked_out,
    slow_upgrading_a_live_supervisor_leaves_one,
    slow_a_restart_upgrades_a_released_supervisor_before_it_stops_the_job,
);

const RELEASED_COMMIT: &str = "05783e8";

static RELEASED: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("TRAINCTL_RELEASED").map(PathBuf::from).unwrap_or_else(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("released-{RELEASED_COMMIT}"));
        let build = r#"mkdir -p "$0"; git archive "$1" | tar -xC "$0"; cd "$0"
            cargo build --quiet --locked --target-dir target"#;
        let mut bash = Command::new("bash");
        bash.args(["-eo", "pipefail", "-c", build]).arg(&folder).arg(RELEASED_COMMIT);
        assert!(bash.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success());
        folder.join("target/debug/trainctl")
    })
});

/// Installs the binary that the project's commands use, by renaming a new file over it as a package manager does.
fn install(project: &Project, binary: impl AsRef<Path>) {
    fs::copy(binary, project.root().join("new")).unwrap();
    fs::rename(project.root().join("new"), project.root().join("trainctl")).unwrap();
}

/// Starts a run with the released binary. Returns the project and its status after a checkpoint, just before the
/// upgrade.
fn begun_by_the_release(runtime: Runtime) -> (Project, serde_json::Value) {
    let project = Project::scripted(runtime, &["--step-time=0.1"]);
    install(&project, &*RELEASED);
    project.restart_at_once().start_training();
    project.save_now();
    let before = project.status();
    install(&project, trainctl());
    (project, before)
}

fn stop_and_resume(project: &Project) {
    let step = project.stop_with_every_step();
    project.ok("start").says(&format!("resuming from step {step}"));
    project.until_attempt(2);
    project.stop_with_every_step();
    assert_eq!(project.launches(), [0, step]);
}

fn slow_a_released_job_is_adopted_stopped_and_resumed(runtime: Runtime) {
    let (project, before) = begun_by_the_release(runtime);
    project.kill_supervisor_and_adopt("training", &rank_pids(&before));
    project.assert_the_same_job_trains(&before);
    stop_and_resume(&project);
}

fn slow_a_released_supervisor_is_neither_doubled_nor_locked_out(runtime: Runtime) {
    let (project, before) = begun_by_the_release(runtime);
    project.run("start").exits(3);
    project.assert_the_same_job_trains(&before);
    assert_eq!(project.supervisors(), [before["supervisor_pid"].as_u64().unwrap()]);
    stop_and_resume(&project);
}

fn slow_upgrading_a_live_supervisor_leaves_one(runtime: Runtime) {
    let (project, before) = begun_by_the_release(runtime);
    send(before["supervisor_pid"].as_u64().unwrap(), Signal::SIGHUP);
    project.until_event("adopted", 1);
    project.assert_the_same_job_trains(&before);
    project.run("start").exits(3);
    // A leftover copy of the released binary must not become a second supervisor either.
    let mut old = project.shell(&*RELEASED);
    old.arg("start");
    Running::spawn(old).finish().exits(3);
    let [supervisor] = project.supervisors()[..] else { panic!("the supervisors are {:?}", project.supervisors()) };
    assert_eq!(fs::read_link(format!("/proc/{supervisor}/exe")).unwrap(), project.binary());
    assert_eq!(project.status()["supervisor_pid"], supervisor);

    let saved = project.save_now();
    project.write("crash-once", "");
    project.until_attempt(2);
    project.stop_with_every_step();
    assert_eq!((project.launches(), project.events("supervisor_started").len()), (vec![0, saved], 2));
}

fn slow_a_restart_upgrades_a_released_supervisor_before_it_stops_the_job(runtime: Runtime) {
    let project = Project::scripted(runtime, &["--step-time=0.1"]);
    install(&project, &*RELEASED);
    let before = project.start_training();
    // The release refuses a snapshot that has this key.
    project.set("job.freeze_code = true");
    let mut from_elsewhere = project.shell(trainctl());
    from_elsewhere.arg("restart");
    Running::spawn(from_elsewhere).finish().exits(3).says("left running").says("trainctl 0.1.0");
    project.assert_the_same_job_trains(&before);

    install(&project, trainctl());
    project.ok("restart").says("takes over first");
    project.until_attempt(2);
    project.stop_with_every_step();
}
