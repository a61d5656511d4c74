//! Tests the behaviour that every runtime must have. Add a new runtime to `on_each_runtime!` below.

use nix::sys::signal::Signal;
use toml::toml;

use crate::harness::*;

on_each_runtime!([
    process: Process, docker: Docker, docker_exec: Exec,
    slow_docker_hosts_as_root: Hosts, slow_slurm_as_root: Slurm, slow_ray_as_root: Ray
] {
    stops_with_one_signal_to_the_rank_and_resumes,
    finds_the_rank_below_wrapping_shells,
    finishes_and_is_not_launched_again,
    reports_the_true_exit_status,
    kills_everything_even_what_escaped,
    a_killed_torchrun_leaves_no_ranks,
    a_torchrun_in_the_background_is_the_job,
    adopts_while_starting_training_and_stopping,
    settles_a_job_that_ended_with_no_supervisor,
    stops_and_kills_with_the_supervisor_dead,
    sigterm_to_the_shim_saves_and_resumes,
    sigterm_to_the_shim_saves_with_no_supervisor,
    a_frozen_shim_does_not_block_a_kill,
    a_missing_program_leaves_nothing,
    works_in_a_long_path_with_spaces_and_chinese,
    works_for_a_user_who_is_not_root,
    passes_arguments_and_variables_as_text,
});

/// The shim is the parent of torchrun, which is the parent of the ranks.
fn shim_of(status: &serde_json::Value) -> u64 {
    let shim = parent_of(parent_of(rank_pids(status)[0]));
    assert!(command_line(shim).contains("trainctl-shim run"));
    shim
}

fn stop_and_resume(project: &Project) {
    project.start_training();
    let step = saved_step(project, &project.ok("graceful-stop --json").json());
    assert_eq!(step, project.trained());
    assert_eq!(project.lines("signals"), ["rank0 SIGINT"]);
    project.assert_nothing_left();

    project.ok("start").says(&format!("resuming from step {step}"));
    assert_eq!(project.until_step(step + 1)["attempt"], 2);
    assert_eq!(project.lines("launches"), ["0".to_owned(), step.to_string()]);
}

fn stops_with_one_signal_to_the_rank_and_resumes(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    stop_and_resume(&project);
    for pid in rank_pids(&project.status()) {
        assert!(
            command_line(pid).contains("-u trainer.py")
                && command_line(parent_of(pid)).contains("torch.distributed.run")
        );
    }
}

fn finds_the_rank_below_wrapping_shells(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    project
        .write("rank.sh", format!("trap 'echo shell SIGINT >>signals' INT; {PLAIN_PYTHON} trainer.py \"$@\"; exit $?"));
    project.wrap("$TORCHRUN --no-python bash rank.sh \"$@\" 2>&1 | tee copy.log");
    stop_and_resume(&project);
}

fn finishes_and_is_not_launched_again(runtime: Runtime) {
    let project = Project::scripted(runtime, &["--steps=5"]);
    project.ok("start --foreground").says("finished at step 5");
    project.assert_nothing_left();
    project.ok("start").says("has finished");
    project.ok("start --foreground -- --steps=8");
    assert_eq!(project.lines("launches"), ["0", "5"]);
    assert_eq!(project.ok("wait --json").json()["checkpoint_step"], 8);
}

fn reports_the_true_exit_status(runtime: Runtime) {
    for (script, field, value) in
        [("echo oops; exit 42", "exit_code", 42), ("echo oops; kill -SEGV $$", "exit_signal", 11)]
    {
        let project = Project::scripted(runtime, &[]);
        project.wrap(script).run("start --foreground").exits(4).says("oops");
        let status = project.run("wait --json").exits(4).json();
        assert_eq!(
            (&status["state"], &status[field], &status["failure"]["class"]),
            (&"failed".into(), &value.into(), &"unknown".into())
        );
        project.assert_nothing_left();
    }
}

fn kills_everything_even_what_escaped(runtime: Runtime) {
    let project = Project::scripted(runtime, &["--save-interval=2"]);
    project.wrap("(env -i setsid sleep 1000 &); $TORCHRUN $JOB \"$@\"").start_training();
    project.hold("step");
    project.until_held("step");
    let receipt = project.ok("kill --json").json();
    assert_eq!(receipt["step"], project.trained() / 2 * 2);
    assert_eq!((project.status()["state"].as_str(), project.read("signals").as_str()), (Some("stopped"), ""));
    project.assert_nothing_left();
}

fn a_killed_torchrun_leaves_no_ranks(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    send(parent_of(rank_pids(&project.start_training())[0]), Signal::SIGKILL);
    assert_eq!(project.run("wait --json").exits(4).json()["failure"]["class"], "sigkill");
    project.assert_nothing_left();
}

fn a_torchrun_in_the_background_is_the_job(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    project.wrap("nohup $TORCHRUN $JOB \"$@\" &").start_training();
    // Train well past the time after which leftover processes would be killed.
    project.until_step(150);
    project.write("crash", "3");
    assert_eq!(project.run("wait --json").exits(4).json()["exit_code"], 1);
    project.assert_nothing_left();
}

fn adopts_while_starting_training_and_stopping(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    project.hold("arm");
    project.ok("start");
    let ranks = rank_pids(&project.until("both ranks", |status| rank_pids(status).len() == 2));
    project.kill_supervisor_and_adopt("starting", &ranks);
    project.release("arm");
    project.until_step(3);
    project.kill_supervisor_and_adopt("training", &ranks);
    project.hold("save");
    project.abandon_a_stop();
    project.kill_supervisor_and_adopt("stopping", &ranks);
    project.release("save");

    let status = project.run("wait --json").exits(3).json();
    let step = saved_step(&project, &status["receipt"]);
    assert_eq!((project.lines("signals"), status["exit_code"].as_u64()), (vec!["rank0 SIGINT".to_owned()], Some(0)));
    assert_eq!(project.ok("logs").stdout.matches("consumed samples").count() as u64, step);
    project.assert_nothing_left();
}

fn settles_a_job_that_ended_with_no_supervisor(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    project.wrap("$TORCHRUN $JOB \"$@\" || exit 42").start_training();
    project.kill_supervisor();
    project.write("crash", "1");
    let status = project.run("wait --json").exits(4).json();
    assert_eq!((status["exit_code"].as_u64(), status["step"].as_u64()), (Some(42), Some(project.trained())));
    assert_eq!(project.ok("logs").stdout.matches("consumed samples").count() as u64, project.trained());

    project.remove("crash");
    project.ok("start").says("exited with status 42");
    assert_eq!(project.until_step(1)["attempt"], 2);
    project.kill_supervisor();
    project.write("finish", "");
    project.until_state("finished");
    project.ok("start").says("has finished");
    assert_eq!(project.events("exited").iter().map(|event| event["exit"]["code"].clone()).collect::<Vec<_>>(), [42, 0]);
    project.assert_nothing_left();
}

fn stops_and_kills_with_the_supervisor_dead(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    project.start_training();
    project.kill_supervisor();
    project.write("trainctl.toml.good", project.read("trainctl.toml"));
    project.write("trainctl.toml", "this is [not a config");
    let step = saved_step(&project, &project.ok("graceful-stop --json").json());
    project.assert_nothing_left();

    project.ok("start -c trainctl.toml.good");
    project.until_step(step + 1);
    project.kill_supervisor();
    assert_eq!(project.ok("kill --json").json()["step"], step);
    project.assert_nothing_left();
}

fn sigterm_to_the_shim_saves_and_resumes(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    send(shim_of(&project.start_training()), Signal::SIGTERM);
    let step = saved_step(&project, &project.until_event("ended", 1)["end"]["receipt"]);
    project.until("the next attempt", |status| status["attempt"] == 2 && status["step"].as_u64() > Some(step));
    assert_eq!(
        (project.lines("launches"), project.lines("signals")),
        (vec!["0".to_owned(), step.to_string()], vec!["rank0 SIGINT".to_owned()])
    );
}

fn sigterm_to_the_shim_saves_with_no_supervisor(runtime: Runtime) {
    for probe in [true, false] {
        let project = Project::scripted(runtime, &[]);
        project.configure(toml! { [job] probe = probe }).start_training();
        let status = project.until("an armed handler", |status| status["stop_handler"] == "armed");
        let folder = std::path::Path::new(status["log_file"].as_str().unwrap()).parent().unwrap().to_owned();
        eventually("the supervisor's word", || (probe || folder.join("requests/armed").exists()).then_some(()));
        project.kill_supervisor();
        send(shim_of(&status), Signal::SIGTERM);
        assert_eq!(saved_step(&project, &project.until_state("stopped")["receipt"]), project.trained());
    }
}

fn a_frozen_shim_does_not_block_a_kill(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    send(shim_of(&project.start_training()), Signal::SIGSTOP);
    project.ok("kill");
    project.assert_nothing_left();
}

fn a_missing_program_leaves_nothing(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    project.run("start --set job.python=/no/python").exits(1).says("/no/python").says("job.python");
    project.run("start --set job.script=/no/train.py").exits(1).says("/no/train.py").says("job.script");
    project.assert_nothing_left();
    project.start_training();
}

fn works_in_a_long_path_with_spaces_and_chinese(runtime: Runtime) {
    let project = Project::scripted_in(runtime, &format!("训练 run's $HOME/{}", "deep/".repeat(30)), &[]);
    project.configure(toml! { name = "老妖 2B" });
    stop_and_resume(&project);
}

fn works_for_a_user_who_is_not_root(runtime: Runtime) {
    stop_and_resume(&Project::scripted(runtime, &[]).owned_by_non_root());
}

fn passes_arguments_and_variables_as_text(runtime: Runtime) {
    let mut project = Project::scripted(runtime, &[]);
    project.env.push(("PASSED".to_owned(), "from outside".to_owned()));
    project.wrap("printf '%s|' \"$@\" \"$ODD\" \"$PASSED\" \"$PWD\"; trap -p INT HUP QUIT TERM").configure(toml! {
        [job]
        args = ["a b", "", "$(touch pwned)", "*"]
        env = { ODD = "x;$PATH\n{{checkpoints.dir}}" }
        pass_env = ["PASSED"]
    });
    // Ignore signals as `nohup trainctl start &` does. The job must not inherit that, which `trap -p` would show.
    let mut command = project.shell("bash");
    command.args(["-c", "trap '' INT HUP; exec \"$0\" start --foreground"]).arg(project.binary());
    Running::spawn(command).finish().exits(0);
    let dir = project.dir.display();
    assert_eq!(
        project.ok("logs --node 0").stdout,
        format!("a b||$(touch pwned)|*|x;$PATH\n{dir}/ckpt|from outside|{dir}|")
    );
}
