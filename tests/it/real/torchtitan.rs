//! Tests unmodified torchtitan 0.2.2 with two ranks.

use super::*;

const LAST: u64 = 24;

fn titan(flags: &str) -> Project {
    let project = Project::empty(Process, "run");
    project.copy_in("tests/rig");
    assert!(project.shell(python()).args(["titan_job.py", "--make-data"]).status().unwrap().success());
    let args = format!("--training.steps={LAST} --checkpoint.folder={{{{checkpoints.dir}}}} {flags}");
    project.configure(toml! {
        name = "titan"
        checkpoints.dir = "out/checkpoint"
        [job]
        framework = "torchtitan"
        script = "titan_job.py"
        python = (python())
        nproc_per_node = 2
        args = (args.split_whitespace().collect::<Vec<_>>())
        env = { STEP_SLEEP = "0.4", HF_HUB_OFFLINE = "1", HF_HOME = (project.dir.join("cache").display().to_string()) }
    });
    project
}

fn saving() -> Project {
    titan("--checkpoint.enable --checkpoint.interval=4 --checkpoint.keep_latest_k=0")
}

fn titans_losses(project: &Project) -> Losses {
    let line = regex::Regex::new(r"step: +(\d+) +\S+loss: +([\d.]+)").unwrap();
    line.captures_iter(&project.ok("logs").stdout)
        .map(|found| (found[1].parse().unwrap(), found[2].to_owned()))
        .collect()
}

fn stop_titan(project: &Project) -> u64 {
    let before = project.status()["step"].as_u64().unwrap();
    let receipt = project.ok("graceful-stop --json").json();
    let step = receipt["step"].as_u64().unwrap();
    assert!(receipt["outcome"] == "saved" && (before..LAST).contains(&step), "{receipt}");
    assert!(project.exists(&format!("out/checkpoint/step-{step}/.metadata")));
    project.assert_nothing_left();
    step
}

fn stop_both_ways_and_finish() -> Project {
    let project = saving();
    project.ok("start");
    project.until_step(2);
    let first = stop_titan(&project);
    assert_eq!(first % 4, 0);

    project
        .ok("start --set job.save_on_signal=true -- --checkpoint.interval=1000")
        .says(&format!("resuming from step {first}"));
    project.until_step(first + 1);
    let second = stop_titan(&project);
    assert_eq!((project.status()["exit_code"].as_u64(), titans_losses(&project).len() as u64), (Some(0), second));

    project.ok("start --foreground --set job.env.STEP_SLEEP=0").says(&format!("finished at step {LAST}"));
    project.ok("logs --attempt 3").says(&format!("Training starts at step {}", second + 1));
    project
}

#[test]
fn slow_it_is_stopped_both_ways_and_a_prune_keeps_what_can_be_resumed_from() {
    let project = stop_both_ways_and_finish();
    project.ok("prune --set checkpoints.keep_last=1");
    let steps: Vec<_> = project.checkpoints().iter().map(|checkpoint| checkpoint["step"].as_u64().unwrap()).collect();
    assert_eq!(steps, [LAST - 4, LAST]);
}

#[test]
fn slow_the_losses_are_an_uninterrupted_runs_and_it_goes_on_past_a_model_only_checkpoint() {
    let (project, straight) = (stop_both_ways_and_finish(), saving());
    straight.ok("start --foreground --set job.env.STEP_SLEEP=0");
    assert_eq!((titans_losses(&project), titans_losses(&straight).len() as u64), (titans_losses(&straight), LAST));

    project.ok("start --foreground --set job.env.STEP_SLEEP=0 -- --training.steps=26").says("finished at step 26");
    project.ok("logs --attempt 4").says(&format!("Training starts at step {}", LAST - 3));
    assert_eq!(project.steps_set_aside(), [LAST]);
}

#[test]
fn slow_a_job_that_never_saves_is_warned_of_and_not_stopped() {
    let project = titan("--training.steps=1000");
    project.ok("check").says("would never save").says("keep_latest_k");
    project.ok("start --set job.save_on_signal=true");
    project.until_step(1);
    project.run("graceful-stop").exits(1).says("--checkpoint.enable");
    project.until_step(project.status()["step"].as_u64().unwrap() + 1);
}
