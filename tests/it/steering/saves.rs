//! Tests of `trainctl save`, `checkpoints.save_every`, and the save that a GPU's errors cause.

use super::*;

on_each_runtime!(a_save_holds_every_earlier_step_and_the_job_trains_on);

fn a_save_holds_every_earlier_step_and_the_job_trains_on(runtime: Runtime) {
    let project = steerable(runtime, &["--log-interval=7"]);
    let ranks = rank_pids(&project.start_training());
    let trained = project.trained();
    let receipt = project.ok("save --pin --json").json();
    let step = saved_step(&project, &receipt);
    assert!(step >= trained && receipt["seconds"].is_f64(), "{receipt}");
    assert_eq!(project.lines("saved"), [step.to_string()]);
    assert_eq!(project.checkpoints()[0]["pinned"], true);
    assert_eq!(rank_pids(&project.until_step(step + 10)), ranks);
    assert_eq!(project.read("signals"), "");
}

#[test]
fn two_requests_at_once_share_one_save() {
    let project = steerable(Process, &["--step-time=0.3"]);
    project.start_training();
    let trained = pause(&project);
    let saves = [project.spawn("save --json"), project.spawn("save --json")];
    let second = project.until_event("save_requested", 2);
    until_the_job_is_told(&project, second["request"].as_str().unwrap());
    project.release("step");
    assert_eq!(saves.map(|save| saved_step(&project, &save.finish().exits(0).json())), [trained + 1; 2]);
    assert_eq!(project.lines("saved").len(), 1);
}

#[test]
fn a_request_during_a_save_gets_a_later_one_and_a_request_during_a_stop_gets_the_stops() {
    let project = steerable(Process, &[]);
    project.start_training();
    project.hold("save");
    project.write("save-once", "");
    project.until_held("save");
    let (periodic, save) = (project.trained(), project.spawn("save --json"));
    project.until_event("save_requested", 1);
    project.release("save");
    assert!(saved_step(&project, &save.finish().exits(0).json()) > periodic);

    project.write("held", "");
    project.hold("save");
    let stop = project.spawn("graceful-stop --json");
    project.until_held("save");
    let save = project.spawn("save --json");
    project.until_event("save_requested", 2);
    project.release("save");
    let steps = [stop, save].map(|command| saved_step(&project, &command.finish().exits(0).json()));
    assert_eq!(steps, [project.trained(); 2]);
}

#[test]
fn a_save_is_made_once_wherever_the_supervisor_is_killed() {
    let project = steerable(Process, &[]);
    project.start_training();
    pause(&project);
    project.hold("save");
    let save = project.spawn("save --json");
    let request = project.until_event("save_requested", 1);
    project.kill_supervisor();
    until_the_job_is_told(&project, request["request"].as_str().unwrap());
    project.until("the next supervisor", |status| status["supervisor_pid"].is_u64());
    project.kill_supervisor();
    project.release("step");
    project.until_held("save");
    project.until("the next supervisor", |status| status["supervisor_pid"].is_u64());
    project.kill_supervisor();
    project.release("save");

    let step = saved_step(&project, &save.finish().exits(0).json());
    project.until_step(step + 30);
    assert_eq!((project.lines("saved"), project.events("save_requested").len()), (vec![step.to_string()], 1));
}

#[test]
fn a_save_that_times_out_fails_or_is_cut_short_is_not_called_saved() {
    let project = steerable(Process, &["--short-saves", "0", "1000000"]);
    project.start_training();
    pause(&project);
    let receipt = project.run("save --pin --timeout 300ms --json").exits(1).json();
    assert_eq!((&receipt["outcome"], &receipt["step"]), (&json!("still_running"), &Value::Null));
    project.release("step");
    project.run("save").exits(1).says("Not saved").says("is not good");

    project.write("held", "");
    project.hold("save");
    let save = project.spawn("save --json");
    project.until_held("save");
    project.ok("kill");
    assert_eq!(save.finish().exits(1).json()["outcome"], "lost");
    project.run("save").exits(3).says("nothing is running");
}

#[test]
fn saves_by_the_clock_do_not_push_periodic_checkpoints_out() {
    let project = steerable(Process, &["--save-interval=1000", "--quick-steps=2000"]);
    project.configure(toml! { [checkpoints] save_every = "300ms" keep_last = 2 });
    project.ok("start");
    project.until_event("save_ended", 5);
    project.ok("graceful-stop");
    project.ok("prune");
    let steps = project.steps_on_disk();
    assert_eq!((&steps[..2], steps.len()), (&[1000, 2000][..], 4), "{steps:?}");
    assert_eq!(project.events("save_requested")[0]["by"], "checkpoints.save_every");
}

#[test]
fn a_gpu_that_reports_new_errors_causes_one_save() {
    let mut project = steerable(Process, &[]);
    let errors = project.dir.join("errors");
    let script = format!(
        "case $1 in --query-gpu=index*) echo >> {0}.asked; echo \"0, GPU-a, 0, $(cat {0}), 0\"; echo '1, GPU-b, 0, 0, 0';; esac",
        errors.display()
    );
    project.script_a_tool("nvidia-smi", &script);
    project.write("errors", "1");
    project.configure(toml! { [watchdog] floor = "5s" stall_timeout = "off" });
    project.start_training();
    let asked_again = |times| {
        let asked = project.read("errors.asked").len();
        eventually("more polls", || (project.read("errors.asked").len() >= asked + times).then_some(()));
    };
    asked_again(3);
    assert_eq!(project.read("saved"), "", "an old error is no news");

    project.write("errors", "2");
    assert!(project.until_event("device_errors", 1)["message"].as_str().unwrap().contains("2 uncorrected"));
    assert_eq!(project.until_event("save_ended", 1)["receipt"]["outcome"], "saved");
    asked_again(3);
    assert_eq!(project.lines("saved").len(), 1);
}

#[test]
fn a_job_that_cannot_be_steered_is_refused_with_the_reason_and_left_alone() {
    let cases = [
        (vec!["--steerable", "--ranks-without-hook=1"], "", "only 1 of its 2 ranks"),
        (vec!["--steerable"], "--set job.probe=false", "job.probe = true"),
        (vec![], "--set job.framework=torchtitan", "only of Megatron-Bridge and Megatron-LM"),
        (vec![], "", "has not hooked"),
    ];
    for (options, overrides, reason) in cases {
        let project = Project::scripted(Process, &options);
        project.ok(format!("start {overrides}").trim());
        eventually("a step", || (project.lines("trained").len() > 3).then_some(()));
        if overrides.is_empty() {
            // Until the supervisor has seen a step, it records a change for later and refuses nothing.
            project.until_event("training_began", 1);
        }
        for command in ["lr --scale 0.5", "skip 900000-900001", "save"] {
            project.run(command).exits(3).says(reason);
        }
        let trained = project.trained();
        eventually("more steps", || (project.trained() > trained).then_some(()));
        let status = project.status();
        assert_eq!((&status["attempt"], &status["pending_changes"]), (&json!(1), &json!([])));
    }
    let project = Project::scripted(Process, &[]);
    project
        .run("check --set job.probe=false --set checkpoints.save_every=auto")
        .exits(2)
        .says("save_every cannot work");
    project.run("check --set checkpoints.save_every=500").exits(2).says("a number and a unit");
}
