//! Tests of `trainctl lr` and `trainctl skip`, and of how their changes last through crashes and rollbacks.

use super::*;

on_each_runtime!(a_crash_repeats_each_change_at_its_own_step);

fn a_crash_repeats_each_change_at_its_own_step(runtime: Runtime) {
    let project = steerable(runtime, &[]);
    project.start_training();
    project.ok("save");
    let halved = project.ok("lr --scale 0.5 --json").json()["step"].as_u64().unwrap();
    let first = pause(&project) + 40;
    let skip = project.spawn(&format!("skip {first}-{}", first + 9));
    until_the_job_is_told(&project, "\"skip\"");
    project.release("step");
    skip.finish().exits(0).says(&format!("the job skips steps {first}-{}", first + 9));
    project.until_step(first + 15);
    let before = project.lines("treated");
    // An upgrade replaces the supervisor in this way.
    send(project.status()["supervisor_pid"].as_u64().unwrap(), nix::sys::signal::Signal::SIGHUP);
    project.until_event("adopted", 1);

    project.write("crash-once", "");
    project.until_attempt(2);
    eventually("the same steps again", || {
        let again = project.lines("treated").into_iter().filter(|line| *line == format!("{} 0.5", first + 15));
        (again.count() == 2).then_some(())
    });
    project.ok("graceful-stop");
    let treated = project.assert_trained_as_reported();
    assert!(before.iter().zip(1..).zip(&treated).all(|((line, step), how)| *line == format!("{step} {how}")));
    let count = |how: &str| treated.iter().filter(|treated| *treated == how).count() as u64;
    assert_eq!((count("1.0"), count("skipped")), (halved - 1, 10));
    assert!(project.events("loss_went_bad").is_empty(), "a skipped step's loss of 0 is no collapse");
    project.ok("status").says("0.5 times the recipe's");
    project.ok("events").says(&format!("the learning rate is 0.5 times the recipe's from step {halved} on"));
}

#[test]
fn a_stopped_run_takes_changes_and_a_rollback_drops_the_later_rates_until_it_is_undone() {
    let project = steerable(Process, &["--save-interval=10", "--exit-interval=20"]);
    project.ok("skip 3-4").says("When the run is started");
    project.run("start --foreground");
    project.ok("lr --scale 0.25");
    assert_eq!(project.ok("lr --scale 0.5 --json").json()["lr_scale"], 0.5);
    project.run("skip 20-22").exits(3).says("rollback --to STEP --skip 20-22");
    project.run("skip 30-2000000").exits(2).says("past the run's last step");
    assert_eq!((project.status()["state"].as_str(), project.lines("launches").len()), (Some("stopped"), 1));
    project.run("start --foreground");
    let changed = json!([{ "step": 21, "scale": 0.5 }]);
    assert_eq!(project.ok("lr --json").json()["lr_changes"], changed);
    project.assert_trained_as_reported();
    let [before, after] = [20, 30].map(|step| project.ok(&format!("checkpoints show {step} --json")).json());
    assert_eq!((&before["lr_scale"], &after["lr_scale"]), (&json!(1.0), &json!(0.5)));
    assert_eq!(after["skipped"], json!([{ "first": 3, "last": 4 }]));

    assert_eq!(project.ok("rollback --to 30 --json").json()["dropped_rates"], json!([]));
    project.run("rollback --to 10 --skip 10-12").exits(2).says("an earlier one");
    project.ok("rollback --to 10").says("dropped 1 change of the learning rate (scale 0.5 from step 21)");
    assert_eq!(project.status()["lr_scale"], 1.0);
    project.ok("rollback --undo");
    assert_eq!(project.status()["lr_changes"], changed);

    project.ok("rollback --to 10 --skip 12-35").says("It will skip steps 12-35");
    project.run("start --foreground");
    project.ok("skip --clear");
    project.run("start --foreground");
    project.assert_trained_as_reported();
    let status = project.status();
    assert_eq!(status["skips"], json!([{ "first": 3, "last": 4 }, { "first": 12, "last": 20 }]));
    assert_eq!((&status["lr_changes"], &status["checkpoint_step"]), (&json!([]), &json!(40)));

    project.run("start --foreground --fresh").says("without the earlier learning rate scale and skipped steps");
    assert_eq!(project.assert_trained_as_reported(), ["1.0"; 20]);
    project.ok("rollback --undo");
    assert_eq!(project.status()["skips"], status["skips"]);
}

#[test]
fn a_change_that_the_job_applies_with_no_supervisor_is_not_lost_when_the_job_dies_too() {
    let project = steerable(Process, &[]);
    project.start_training();
    project.ok("save");
    pause(&project);
    let lr = project.spawn("lr --scale 0.5");
    until_the_job_is_told(&project, "0.5");
    drop(lr);
    project.kill_supervisor();
    project.release("step");
    let line = eventually("the change", || project.lines("treated").into_iter().find(|line| line.ends_with(" 0.5")));
    project.write("crash-once", "");
    project.until_state("failed");

    // Recording a change must not launch the restart that is due.
    project.ok("skip 900000-900001");
    project.until_at_rest();
    assert_eq!(project.lines("launches").len(), 1);
    project.ok("start");
    let step: u64 = line.split(' ').next().unwrap().parse().unwrap();
    project.until("the step again", |status| status["attempt"] == 2 && status["step"].as_u64() > Some(step));
    project.ok("graceful-stop");
    assert_eq!(project.status()["lr_changes"], json!([{ "step": step, "scale": 0.5 }]));
    project.assert_trained_as_reported();
}

#[test]
fn a_launch_that_cannot_apply_the_changes_fails_and_names_the_way_out() {
    let project = steerable(Process, &[]);
    project.start_training();
    project.ok("lr --scale 0.5");
    let saved = saved_step(&project, &project.ok("graceful-stop --json").json());

    project.run("start --set job.probe=false").exits(1).says("job.probe = true").says("lr --scale 1");
    project.ok("start -- --ranks-without-hook=1");
    let failure = project.run("wait --json").exits(4).json()["failure"]["message"].to_string();
    assert!(failure.contains("only 1 of its 2 ranks") && failure.contains("lr --scale 1"), "{failure}");
    assert_eq!(project.trained(), saved, "a step was trained at the wrong rate");

    // With no hook at all, only the supervisor can notice.
    project.write("trainctl.toml", project.read("trainctl.toml").replace("\"--steerable\"", "\"--tag=plain\""));
    project.ok("start");
    let status = project.run("wait --json").exits(4).json();
    assert!(status["failure"]["message"].to_string().contains("has not hooked"), "{status}");
    assert_eq!(status["checkpoint_step"], saved);

    project.ok("lr --scale 1");
    project.ok("start");
    assert_eq!(project.until_event("change_applied", 2)["step"], saved + 1);
    assert_eq!(project.status()["state"], "training");
}
