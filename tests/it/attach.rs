//! Tests attaching to a job that the user's own scripts launched, then stopping it and resuming it under trainctl.

use crate::harness::Runtime::{Docker, Process};
use crate::harness::*;

on_each_runtime!(
    attach_stop_and_start,
    with_no_config_and_the_log_in_a_file,
    an_old_bridge_is_ended_after_its_checkpoint,
    kill_ends_the_job,
    init_after_attach_writes_a_config_that_resumes_the_job,
);

fn launch(project: &Project, rest: &str) -> ExternalJob {
    let job = ExternalJob::launch(
        project,
        &format!("{PLAIN_PYTHON} -m torch.distributed.run --nproc-per-node=2 trainer.py {rest}"),
        "/workspace",
        &[],
    );
    eventually("steps", || (project.trained() > 2).then_some(()));
    job
}

fn attach_stop_and_start(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]).owned_by_non_root();
    let mut job = launch(&project, if runtime == Docker { "/workspace/ckpt" } else { "ckpt >train.log" });
    let theirs = format!("name: {}\n", job.container.clone().unwrap_or_default());
    project.write(".runtime/active_training.txt", &theirs);
    if nix::unistd::geteuid().is_root() {
        std::os::unix::fs::chown(project.dir.join(".runtime"), Some(54_321), None).unwrap();
    }
    project.run("start").exits(1).says("trainctl attach");

    let status = project.ok("attach --json").json();
    assert!(status["attached"] == true && status["container"].as_str() == job.container.as_deref(), "{status}");
    let status = project.until_step(project.trained() + 1);
    assert!(rank_pids(&status).into_iter().all(|pid| command_line(pid).contains("-u trainer.py")));
    assert_eq!(project.read(".runtime/active_training.txt"), theirs);
    project.kill_supervisor();

    let step = saved_step(&project, &project.ok("graceful-stop --json").json());
    assert_eq!((step, project.lines("signals")), (project.trained(), vec!["rank0 SIGINT".to_owned()]));
    eventually("their job's end", || (!job.is_running()).then_some(()));
    project.ok("start").says(&format!("resuming from step {step}"));
    project.until_step(step + 1);
    assert!(project.read(".runtime/active_training.txt").contains("RUN_NAME=scripted"));
}

fn with_no_config_and_the_log_in_a_file(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    project.remove("trainctl.toml");
    // The script keeps running after its job ends, as a long-lived container does.
    let mut job = launch(&project, "ckpt --signal=SIGTERM 2>&1 | tee train.log >/dev/null; sleep 1000");
    assert_eq!(project.ok("attach --json").json()["log_file"], project.dir.join("train.log").to_str().unwrap());
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
    assert!(project.lines("signals") == ["rank0 SIGTERM"] && job.is_running());
}

fn an_old_bridge_is_ended_after_its_checkpoint(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    let mut job = launch(
        &project,
        if runtime == Docker {
            "ckpt --old-bridge --save-interval=50"
        } else {
            "ckpt --old-bridge --save-interval=50 >log"
        },
    );
    project.ok("attach");
    assert!(project.until_event("no_handler", 1)["why"].as_str().unwrap().contains("0.5.1"));
    let before = project.trained();
    assert!(saved_step(&project, &project.ok("graceful-stop --json").json()) >= before);
    eventually("their job's end", || (!job.is_running()).then_some(()));
    assert_eq!(project.read("signals"), "");
}

#[test]
fn the_rules_of_the_configs_folder_do_not_prune_another() {
    let project = Project::scripted(Process, &[]);
    let _job = launch(&project, "theirs --save-interval=5 >train.log");
    project.set("checkpoints.keep_last = 1").ok("attach").says("but checkpoints.dir is");
    project.until_event("checkpoint_saved", 3);
    project.ok("graceful-stop");
    project.until_at_rest();
    assert!(project.exists("theirs/iter_0000005"));
}

fn kill_ends_the_job(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    let mut job = launch(&project, "ckpt; exit");
    match &job.container {
        Some(name) => project.ok(&format!("attach --container {name}")),
        None => project.ok(&format!("attach --pid {}", job.script.as_ref().unwrap().pid())),
    };
    project.ok("kill");
    eventually("their job's end", || (!job.is_running()).then_some(()));
    project.assert_nothing_left();
}

#[test]
fn with_no_log_a_checkpoint_of_this_job_vouches_for_the_handler() {
    let project = Project::scripted(Process, &[]);
    let _job = launch(&project, "ckpt --save-interval=100 >/dev/null");
    project.ok("attach").says("--log FILE");
    project.until("an armed handler", |status| status["stop_handler"] == "armed");
    let receipt = project.ok("graceful-stop --json").json();
    assert_eq!((saved_step(&project, &receipt), project.lines("signals").len()), (project.trained(), 1));
}

#[test]
fn a_job_that_crashes_is_not_restarted() {
    let project = Project::scripted(Process, &[]);
    let _job = launch(&project, "ckpt >log");
    project.ok("attach");
    project.write("crash", "1");
    project.run("wait").exits(4);
    project.assert_nothing_left();
    assert_eq!(project.lines("launches").len(), 1);
}

#[test]
fn a_job_in_another_folder_is_offered_but_not_taken() {
    let (mine, theirs) = (Project::scripted(Process, &[]), Project::scripted(Process, &[]));
    let job = launch(&theirs, "ckpt");
    mine.run("attach").exits(3).says(&format!("trainctl attach --pid {}", job.script.as_ref().unwrap().pid()));
    mine.run("graceful-stop").exits(3);
    let own_rank = rank_pids(&mine.start_training())[0];
    theirs.run(&format!("attach --pid {own_rank}")).exits(3).says("trainctl launched that job");
}

#[test]
fn an_attached_job_holds_its_checkpoint_folder() {
    let (project, rival) = (Project::scripted(Process, &[]), Project::scripted(Process, &[]));
    let _job = launch(&project, "ckpt >log");
    project.ok("attach");
    project.kill_supervisor();
    let start = format!("start --set checkpoints.dir={}/ckpt", project.dir.display());
    rival.run(&start).exits(1).says("did not launch");
    rival.run(&format!("{start} --ignore-other-jobs")).exits(1).says("belongs to the run in");
}

/// The container's own log is not the job's log, and the container is removed when the job ends.
#[test]
fn docker_exec_into_a_container_that_removes_itself() {
    let project = Project::scripted(Docker, &[]).owned_by_non_root();
    let parent = project.dir.parent().unwrap().to_str().unwrap();
    let name = format!("theirs-{}", parent.rsplit('/').next().unwrap());
    let waits = "echo banner; until ls /all/run/over-* 2>/dev/null; do sleep 0.05; done";
    docker(&[
        "run",
        "-d",
        "--rm",
        "--name",
        &name,
        "--network=none",
        "-v",
        "/usr:/usr:ro",
        "-v",
        &format!("{parent}:/all"),
        &image(),
        "bash",
        "-c",
        waits,
    ]);
    let job = ExternalJob { container: Some(name.clone()), script: None };
    let line = format!(
        "docker exec {name} bash -c 'cd /all/run; {PLAIN_PYTHON} -m torch.distributed.run --nproc-per-node=2 trainer.py ckpt' | tee log"
    );
    let mut script = project.shell("bash");
    script.args(["-c", &line]);
    let _script = Running::spawn(script);
    eventually("steps", || (project.trained() > 2).then_some(()));
    let began = jiff::Timestamp::now().as_second().to_string();

    // This user cannot see the job's working folder.
    project.run("start").exits(1).says(&format!("trainctl attach --container {name}"));
    project.ok("attach").says("--log FILE");
    project.ok("attach --log log");
    assert_eq!(docker(&["diff", &name]).matches(".trainctl").count(), 0);
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
    drop(job);
    // Copying into a container while Docker removes it can delete what is mounted there.
    let until = format!("{:.3}", jiff::Timestamp::now().as_duration().as_secs_f64());
    let events = docker(&["events", "--since", &began, "--until", &until, "--filter", &format!("container={name}")]);
    assert!(events.contains("exec_start") && !events.contains("extract-to-dir") && !events.contains("archive-path"));
}

#[test]
fn docker_run_in_the_command_is_not_signalled_and_the_advice_works() {
    let project = Project::scripted(Process, &[]);
    let name = format!("theirs-{}", project.dir.parent().unwrap().file_name().unwrap().display());
    let _job = ExternalJob { container: Some(name.clone()), script: None };
    let run = format!("docker run --rm --name {name} --network=none -v /usr:/usr:ro -v $PWD:$PWD -w $PWD {}", image());
    project.wrap(&format!("{run} $TORCHRUN $JOB \"$@\"")).ok("start").says("seems to call docker");
    project.until_event("no_handler", 1);
    project.run("graceful-stop").exits(1).says("through `docker`");
    project.ok("kill").says("trainctl attach");
    project.run("start").exits(1).says("trainctl attach");
    assert_eq!(project.read("signals"), "");

    project.ok("attach");
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
}

/// The job is launched as a user's script would: with the project at another path, and with variables of its own.
fn init_after_attach_writes_a_config_that_resumes_the_job(runtime: Runtime) {
    let mut project = Project::empty(runtime, "run");
    project.copy_in("tests/scripted");
    let folder = if runtime == Runtime::Docker { "/workspace" } else { project.dir.to_str().unwrap() };
    let line = format!(
        "export NCCL_DEBUG=WARN WINDOW_SIZE=4096 HF_TOKEN=hunter2-a; exec {PLAIN_PYTHON} -m torch.distributed.run --standalone \
         --nproc-per-node=2 trainer.py {folder}/out/ckpt --tag 'two words' --last-words '' >train.log 2>&1"
    );
    let mut job = ExternalJob::launch(&project, &line, "/workspace", &[]);
    eventually("a step", || (project.trained() > 0).then_some(()));
    project.ok("attach");
    project.until_step(3);
    project.ok("init").says("job.pass_env");

    let config: toml::Table = project.read("trainctl.toml").parse().unwrap();
    let args = toml::Value::from(vec!["{{checkpoints.dir}}", "--tag", "two words", "--last-words", ""]);
    assert!(config["job"]["args"] == args && config["job"]["script"].as_str() == Some("trainer.py"), "{config}");
    assert_eq!(config["job"]["env"]["NCCL_DEBUG"].as_str(), Some("WARN"));
    assert_eq!(config["job"]["env"]["WINDOW_SIZE"].as_str(), Some("4096"));
    assert_eq!(config["checkpoints"]["dir"].as_str(), Some("out/ckpt"));
    assert_eq!(config.contains_key("docker"), runtime == Runtime::Docker);
    assert!(!config.to_string().contains("hunter2") && config["job"]["pass_env"].to_string().contains("HF_TOKEN"));

    project.env.push(("HF_TOKEN".to_owned(), "hunter2-a".to_owned()));
    project.ok("restart");
    project.until_attempt(2);
    assert!(!job.is_running());
    assert_eq!(
        project.lines("launches"),
        ["0 two words".to_owned(), format!("{} two words", project.lines("saved")[0])]
    );
}

#[test]
fn a_job_that_has_yet_to_create_its_checkpoint_folder_gets_no_warning_about_the_disk() {
    let project = Project::scripted(Process, &[]);
    let _job = launch(&project, "ckpt");
    let _ = std::fs::remove_dir(project.dir.join("ckpt"));
    project.ok("attach");
    let status = project.until("the disk's figures", |status| !status["disk"].is_null());
    assert!(!project.exists("ckpt") && !status["warnings"].to_string().contains("free space"), "{status}");
}
