//! Tests that checkpoints stay intact when a command is killed before any one of its changes to the disk.

use super::*;

/// Runs the command repeatedly, killing it one disk change later each time, until it completes. Calls `check` after
/// every run, and asserts that the command was killed `at_least` times.
fn killed_at_every_step(project: &Project, line: &str, at_least: u32, check: impl Fn()) {
    let (killer, restore) = (Killer::new(project), project.backup());
    for step in 1.. {
        let code = killer.run(project, line, step);
        check();
        if code.is_some() {
            return assert!(code == Some(0) && step > at_least, "{code:?} at step {step}");
        }
        restore();
    }
}

fn with_loader_state(project: Project) -> Project {
    for step in project.steps_on_disk() {
        project.write(&format!("ckpt/energon/iter_{step:07}/train_dataloader_dprank000.pt"), "state");
    }
    project.ok("checkpoints verify --accept 10 20 30 40 50");
    project
}

/// Asserts that every visible checkpoint still matches its recorded checksums.
fn assert_whole(project: &Project) {
    let rows = project.ok("checkpoints verify --deep --json").json();
    assert!(rows.as_array().unwrap().iter().all(|row| row["checksums"] == "matched"), "{rows}");
}

fn assert_nothing_is_lost(project: &Project) {
    assert_whole(project);
    let mut steps = [project.steps_on_disk(), project.steps_set_aside()].concat();
    steps.sort_unstable();
    assert_eq!(steps, [10, 20, 30, 40, 50]);
}

fn resumes_from(project: &Project) -> u64 {
    project.ok("start --foreground -- --steps=51 --save-interval=0");
    project.lines("launches").last().unwrap().parse().unwrap()
}

#[test]
fn a_prune_loses_no_kept_checkpoint_and_the_next_finishes_the_job() {
    let project = with_loader_state(five_saves(Process, &[]));
    keeping(&project, "keep_last = 2");
    project.ok("checkpoints pin 20");
    killed_at_every_step(&project, "prune", 30, || {
        assert_whole(&project);
        assert!([20, 40, 50].iter().all(|step| project.steps_on_disk().contains(step)));
        project.ok("prune --quiet");
        assert_eq!(project.steps_on_disk(), [20, 40, 50]);
        let left = project.shell("find").args(["ckpt", "ckpt.trainctl"]).output().unwrap().stdout;
        let left = String::from_utf8(left).unwrap();
        assert!(!["trash", "0000010", "0000030"].iter().any(|name| left.contains(name)), "{left}");
    });
}

#[test]
fn slow_a_rollback_happens_whole_or_not_at_all() {
    let project = with_loader_state(five_saves(Process, &[]));
    killed_at_every_step(&project, "rollback --to 30", 15, || {
        assert_nothing_is_lost(&project);
        let was_moved = project.steps_on_disk().len() < 5;
        let step = resumes_from(&project);
        assert!(step == 30 || step == 50 && !was_moved, "{step}");
    });
}

#[test]
fn slow_an_undo_is_finished_by_the_next_launch() {
    let project = with_loader_state(five_saves(Process, &[]));
    project.ok("rollback --to 30");
    killed_at_every_step(&project, "rollback --undo", 15, || {
        assert_nothing_is_lost(&project);
        let was_moved = project.steps_on_disk().len() > 3;
        let step = resumes_from(&project);
        assert!(step == 50 || step == 30 && !was_moved, "{step}");
        assert_whole(&project);
    });
}

#[test]
fn reclaiming_touches_only_what_was_set_aside() {
    let project = with_loader_state(five_saves(Process, &[]));
    project.ok("rollback --to 30");
    killed_at_every_step(&project, "prune --set-aside", 20, || {
        // Any checkpoints that are still listed as set aside can be restored intact.
        if !project.steps_set_aside().is_empty() {
            project.ok("rollback --undo");
        }
        assert_whole(&project);
        assert_eq!(project.steps_on_disk()[..3], [10, 20, 30]);
    });
}

#[test]
fn slow_a_launch_that_falls_back_ends_at_the_same_step() {
    let project = five_saves(Process, &[]);
    project.rot(50);
    project.remove("ckpt/iter_0000040/__0_0.distcp");
    killed_at_every_step(&project, "start --foreground -- --steps=51 --save-interval=0", 25, || {
        // If the killed supervisor had launched a job, that job was adopted or has finished.
        assert_eq!((resumes_from(&project), project.lines("launches").len()), (30, 2));
        assert_eq!(project.steps_set_aside(), [40, 50]);
    });
}
