//! Tests how trainctl interprets the exit of a job that nobody asked to stop.

use nix::sys::signal::Signal;

use crate::harness::Runtime::Process;
use crate::harness::*;

#[test]
fn a_crash_behind_tee_is_a_failure() {
    let project = Project::scripted(Process, &[]);
    let trainer = project.read("trainer.py");
    project.write("trainer.py", "import no_such_module");
    project
        .wrap("$TORCHRUN $JOB \"$@\" 2>&1 | tee copy.log")
        .run("start --foreground")
        .exits(4)
        .says("torchrun reported");

    project.write("trainer.py", trainer);
    project.start_training();
    project.write("crash", "1");
    assert_eq!(project.run("wait --json").exits(4).json()["exit_code"], 0);
}

#[test]
fn a_power_cut_in_the_last_save_is_no_finish() {
    let project = Project::scripted(Process, &["--steps=4"]);
    project.hold("save");
    project.start_training();
    project.until_held("save");
    project.processes().into_iter().for_each(|pid| send(pid, Signal::SIGKILL));
    project.run("wait").exits(4).says("before its save was complete");
    project.release("save");
    project.ok("start --foreground").says("finished at step 4");
}

#[test]
fn a_failure_after_the_last_save_is_reported_and_not_launched_again() {
    let project = Project::scripted(Process, &["--steps=3"]);
    project.wrap("$TORCHRUN $JOB \"$@\"; exit 7").run("start --foreground").exits(4).says("status 7");
    project.ok("start").says("has finished at step 3");
    assert_eq!(project.lines("launches").len(), 1);
}

#[test]
fn a_job_that_ignores_its_checkpoint_is_killed_before_it_saves() {
    let project = Project::scripted(Process, &["--steps=3"]);
    project.ok("start --foreground");
    project.run("start --foreground -- --steps=1000000 --no-load").exits(4).says("checkpoint.load");
    assert_eq!(project.read("ckpt/latest_checkpointed_iteration.txt"), "3");
    project.assert_nothing_left();
}

#[test]
fn leftovers_that_were_killed_are_named() {
    let project = Project::scripted(Process, &["--steps=3"]);
    project.wrap("sleep 1000 & $TORCHRUN $JOB \"$@\"").ok("start --foreground").says("which were killed: sleep");
    project.assert_nothing_left();
}
