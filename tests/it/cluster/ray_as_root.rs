//! Tests the Ray runtime, with a real Ray head and a job that logs and saves like VeRL.

use super::*;

fn verl() -> Project {
    let project = Project::empty(Runtime::Ray, "run");
    project.copy_in("tests/rig");
    project.write("runtime_env.yaml", "working_dir: ./\r\nenv_vars:\r\n  GREETING: \"你好\"\r\n");
    project.configure(toml! {
        name = "verl"
        checkpoints.dir = "ckpt"
        ray.runtime_env = "runtime_env.yaml"
        [job]
        framework = "verl"
        command = [(format!("{}/bin/python", python_env())), "verl_job.py"]
        args = ["trainer.default_local_dir={{checkpoints.dir}}", "trainer.save_freq=5"]
    });
    project
}

fn until_past(project: &Project, attempt: u64, step: u64) -> Value {
    project.until("a step", |status| status["attempt"] == attempt && status["step"].as_u64() > Some(step))
}

fn ray(project: &Project, arguments: &[&str]) -> Outcome {
    let mut command = project.shell(format!("{}/bin/ray", python_env()));
    command
        .args(arguments)
        .env("RAY_API_SERVER_ADDRESS", RAY)
        .env("RAY_AUTH_MODE", "disabled")
        .env("HOME", project.cluster().home(0));
    Running::spawn(command).finish().exits(0)
}

#[test]
fn verl_is_adopted_stopped_after_a_checkpoint_pruned_and_resumed() {
    let project = verl();
    project.configure(toml! {
        checkpoints.keep_last = 1
        prepare = [{ name = "convert", command = ["sh", "-c", "echo $RAY_JOB_CONFIG_JSON_ENV_VAR >converted"], outputs = ["converted"] }]
    });
    project.run("check --set ray.nodes=4").exits(1).says("Ray has 1 live node");
    project.run("check --set job.accelerator=mthreads").exits(1).says("mthreads-gmi");
    project.ok("start");
    assert!(project.read("converted").contains("job_submission_id"));
    // Wait for two saves, because the save made by a stop does not push an older one out of `keep_last`.
    until_past(&project, 1, 10);
    project.kill_supervisor();
    project.ok("start").says("Adopted");
    project.ok("logs").says("greeting 你好");

    let before = project.status()["step"].as_u64().unwrap();
    let receipt = project.ok("graceful-stop --json").json();
    let step = receipt["step"].as_u64().unwrap();
    assert!(receipt["outcome"] == "saved" && step >= before && step.is_multiple_of(5), "{receipt}");
    project.assert_nothing_left();
    project.ok("prune");
    assert!(!project.exists("ckpt/global_step_5") && project.exists(&format!("ckpt/global_step_{step}")));

    project.ok(&format!("start --foreground -- trainer.total_training_steps={}", step + 5)).says("finished");
    project.ok("logs --attempt 2").says(&format!("Setting global step to {step}"));
}

#[test]
fn slow_verl_that_never_saves_is_warned_of_and_not_stopped() {
    let project = verl();
    project.configure(toml! { job.args = ["trainer.default_local_dir={{checkpoints.dir}}", "trainer.save_freq=-1"] });
    project.ok("check").says("would never save");
    project.ok("start");
    until_past(&project, 1, 1);
    project.run("graceful-stop").exits(1).says("trainer.save_freq");
    until_past(&project, 1, project.status()["step"].as_u64().unwrap());
    project.ok("kill");
}

#[test]
fn slow_a_lost_head_is_waited_for_and_a_token_is_asked_for_by_name() {
    let project = verl();
    project.restart_at_once().write("token", "right\n");
    project.configure(toml! { ray.token_file = "token" }).ok("start");
    until_past(&project, 1, 5);
    let cluster = project.cluster();
    cluster.cut_the_power(0);
    project.until("the warning", |status| status["warnings"].to_string().contains("cannot reach Ray"));
    assert_eq!(project.status()["attempt"], 1);

    std::fs::write(cluster.home(0).join("token"), "right").unwrap();
    cluster.boot(&[0]);
    until_past(&project, 2, 5);
    project.ok("logs --attempt 2").says("Setting global step to");
    project.ok("kill");
    project.write("token", "wrong");
    project.run("start").exits(1).says(RAY).says("refuses the token");
    assert!(!project.ok("events --json").stdout.contains("right"));
}

#[test]
fn slow_a_job_that_is_stopped_by_rays_own_command_saves_and_stays_stopped() {
    let project = unattended(Runtime::Ray);
    project.start_training();
    let jobs = ray(&project, &["job", "list"]).stdout;
    let id = regex::Regex::new(r"trainctl-scripted-1-[\w-]+").unwrap().find(&jobs).unwrap().as_str();
    ray(&project, &["job", "stop", id]);
    assert_eq!(saved_step(&project, &project.run("wait --json").exits(3).json()["receipt"]), project.trained());
    project.assert_nothing_left();
}
