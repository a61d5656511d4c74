//! Tests the behaviour that is specific to the Docker runtime.

mod privileges;
mod registry;

use serde_json::{Value, json};
use toml::toml;

use crate::harness::Runtime::Docker;
use crate::harness::*;
use registry::Registry;

fn inspect(status: &Value) -> Value {
    serde_json::from_str::<Value>(&docker(&["inspect", status["container"].as_str().unwrap()])).unwrap()[0].take()
}

/// An image that a test built, which is removed on drop.
struct Image(String);

impl Image {
    /// Builds an image from the test image's files and these Dockerfile instructions.
    fn with(project: &Project, instructions: &[&str]) -> Self {
        let name = project.dir.parent().unwrap().file_name().unwrap().to_str().unwrap().to_lowercase();
        docker(&["create", "--name", &name, &image(), "true"]);
        let changes = instructions.iter().flat_map(|instruction| ["--change", instruction]);
        docker(&["commit"].into_iter().chain(changes).chain([name.as_str(), &name]).collect::<Vec<_>>());
        docker(&["rm", &name]);
        Self(name)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = std::process::Command::new("docker").args(["rmi", "-f", &self.0]).output();
    }
}

#[test]
fn docker_gets_what_nvidias_images_need() {
    let project = Project::scripted(Docker, &[]);
    project.write("tools/hello", "");
    project.configure(toml! { [docker] mounts = ["/usr:ro", "tools:/tools:ro"] userns = "host" ulimits = { nofile = 4000 } [checkpoints] dir = "../elsewhere" });
    let status = project.start_training();
    let container = inspect(&status);
    let host = &container["HostConfig"];
    assert_eq!(
        (&host["IpcMode"], &host["NetworkMode"], &host["AutoRemove"]),
        (&json!("host"), &json!("host"), &json!(false))
    );
    assert_eq!(host["UsernsMode"], "host");
    assert!(
        container["Config"]["StopTimeout"].as_u64() >= Some(1800)
            && command_line(container["State"]["Pid"].as_u64().unwrap()).contains("trainctl-shim")
    );

    let limits = std::fs::read_to_string(format!("/proc/{}/limits", rank_pids(&status)[0])).unwrap();
    let limit = |name: &str| limits.split(name).nth(1).unwrap().split_whitespace().next().unwrap().to_owned();
    assert_eq!((limit("Max stack size"), limit("Max open files")), ("67108864".to_owned(), "4000".to_owned()));
    assert!(limit("Max locked memory") == "unlimited" || status["warnings"][0].as_str().unwrap().contains("memlock"));
    docker(&["exec", status["container"].as_str().unwrap(), "sh", "-c", "test -e /tools/hello && ! touch /tools/new"]);
    assert!(docker(&["logs", status["container"].as_str().unwrap()]).contains("trainctl logs"));
    project.ok("graceful-stop").says("/elsewhere/iter_");
}

#[test]
fn docker_is_asked_for_gpus_and_a_refusal_leaves_nothing() {
    let mut project = Project::scripted(Docker, &[]);
    project.script_a_tool("nvidia-smi", "echo '0, GPU-00, 0, 0'; echo '1, GPU-01, 0, 0'");
    project.configure(toml! { [docker] gpus = ["GPU-00", "GPU-01"] }).run("start").exits(1).says("Docker says");
    project.run("start --set docker.gpus=none --set docker.ulimits.nofile=99999999999").exits(1).says("docker.ulimits");
    project.assert_nothing_left();
}

#[test]
fn docker_keeps_the_images_entry_point_pythonpath_and_user() {
    let project = Project::scripted(Docker, &[]);
    project.write("entry.sh", "echo \"entered as $(id -u) with $PYTHONPATH\"; exec \"$@\"");
    let image = Image::with(&project, &["ENTRYPOINT [\"bash\", \"entry.sh\"]", "ENV PYTHONPATH=/theirs", "USER 4242"]);
    project.write("ckpt/.keep", "");
    project.shell("chmod").args(["777", ".", "ckpt"]).status().unwrap();
    project.configure(toml! { [docker] image = (image.0.as_str()) }).start_training();
    project.ok("logs").says("entered as 4242 with /.trainctl/probe:/theirs");
    project.ok("stacks").says("in train");
    saved_step(&project, &project.ok("graceful-stop --json").json());
    project.assert_nothing_left();
}

#[test]
fn docker_can_run_the_job_as_whoever_starts_it() {
    use std::os::unix::fs::MetadataExt;
    let project = Project::scripted(Docker, &["--steps=2"]).owned_by_non_root();
    project.ok("start --foreground --set docker.user=self");
    let owner = |path: &str| std::fs::metadata(project.dir.join(path)).unwrap().uid();
    assert_eq!(owner("ckpt/iter_0000002/.metadata"), owner("."));
}

#[test]
fn docker_runs_the_line_that_a_dry_run_prints() {
    let project = Project::scripted_in(Docker, "a b", &["--steps=2"]);
    // If the host refuses the default limit, trainctl continues without it, but the printed command would fail.
    let line = project.ok("start --dry-run --set docker.ulimits.memlock=65536").stdout;
    let mut shell = project.shell("sh");
    shell.args(["-c", &line]);
    Running::spawn(shell).finish().exits(0).says("[after training is done]");
}

#[test]
fn docker_gives_a_scratch_run_the_real_checkpoints_read_only() {
    let project = Project::scripted(Docker, &[]);
    project.write("ckpt/precious", "");
    project.wrap("rm ckpt/precious; touch \"$1/mine\"").ok("start --scratch --foreground");
    assert!(project.exists("ckpt/precious") && project.exists("ckpt.trainctl/scratch/mine"));
}

#[test]
fn docker_clears_the_scratch_checkpoints_that_its_root_wrote() {
    let project = Project::scripted(Docker, &["--steps=2"]).owned_by_non_root();
    (0..2).for_each(|_| drop(project.ok("start --scratch --foreground")));
    assert_eq!(project.lines("launches"), ["0", "0"]);
}

#[test]
fn docker_cannot_start_an_attempt_twice() {
    let project = Project::scripted(Docker, &[]);
    let name = project.start_training()["container"].as_str().unwrap().to_owned();
    project.kill_supervisor();
    docker(&["stop", &name]);
    docker(&["start", &name]);
    assert_eq!(docker(&["wait", &name]), "125");
    assert_eq!(
        (saved_step(&project, &project.status()["receipt"]), project.lines("launches").len()),
        (project.trained(), 1)
    );
}

#[test]
fn docker_kill_is_a_failure_with_no_leftovers() {
    let project = Project::scripted(Docker, &[]);
    docker(&["kill", project.start_training()["container"].as_str().unwrap()]);
    assert_eq!(project.run("wait --json").exits(4).json()["failure"]["class"], "sigkill");
    project.assert_nothing_left();
}

#[test]
fn docker_pulls_a_missing_image_with_its_login_and_shows_progress() {
    let mut project = Project::scripted(Docker, &["--steps=2"]);
    let registry = Registry::serve(&project);
    let name = Image(format!("{}/tiny", registry.address));
    project.configure(toml! { [docker] image = (name.0.as_str()) });
    project.env.push(("DOCKER_CONFIG".to_owned(), project.dir.join("docker").display().to_string()));
    project.run("start").exits(1).says("cannot be pulled").says("docker login");
    assert!(!project.exists(".runtime"));

    project.write(
        "docker/config.json",
        json!({ "auths": { &registry.address: { "auth": registry::LOGIN } } }).to_string(),
    );
    project.run(&format!("start --set docker.image={}/absent:1", registry.address)).exits(1).says("docker.image");
    project.ok("start --foreground").says("1 of 1 layers ready").says("finished at step 2");
}

#[test]
fn docker_is_found_by_its_context() {
    let mut project = Project::scripted(Docker, &[]);
    project.env.extend(
        [("DOCKER_CONFIG", project.dir.to_str().unwrap()), ("DOCKER_HOST", "")]
            .map(|(name, value)| (name.to_owned(), value.to_owned())),
    );
    let host = format!("unix://{}/rootless.sock", project.dir.display());
    for arguments in [&["create", "mine", "--docker", &format!("host={host}")][..], &["use", "mine"]] {
        assert!(project.shell("docker").arg("context").args(arguments).output().unwrap().status.success());
    }
    project.run("start").exits(1).says(&format!("cannot reach Docker at {host}"));
}

#[test]
fn as_root_a_docker_restart_saves_and_the_run_resumes() {
    let mut project = Project::scripted(Docker, &[]);
    let mut engine = PrivateEngine::start(&mut project);
    project.configure(toml! { watchdog.floor = "3s" }).start_training();
    engine.stop();
    let step = saved_step(&project, &project.until_state("restarting")["receipt"]);
    assert!(project.until_event("stalled", 1)["why"].to_string().contains("Docker"));
    engine.resume();
    project.until("the resumed job", |status| status["state"] == "training" && status["step"].as_u64() > Some(step));
    assert_eq!(project.lines("launches"), ["0".to_owned(), step.to_string()]);
    project.ok("kill");
}

#[test]
fn as_root_a_job_is_stopped_while_docker_is_dead() {
    let mut project = Project::scripted(Docker, &[]);
    let mut engine = PrivateEngine::start(&mut project);
    project.start_training();
    engine.crash();
    project.kill_supervisor();
    project.ok("start").says("Adopted");
    let step = saved_step(&project, &project.ok("graceful-stop --json").says("stays until Docker").json());
    project.run("start").exits(1).says("cannot reach Docker");

    engine.resume();
    project.ok("start").says(&format!("resuming from step {step}"));
    project.ok("kill");
    assert_eq!(engine.containers(), "");
}
