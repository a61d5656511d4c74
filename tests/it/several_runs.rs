//! Tests a family of runs: `extends`, `fork`, `start --after` and `runs`, and that each run keeps its own history.

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

on_each_runtime!([process: Process, slow_docker: Docker] {
    a_fork_trains_beside_its_parent_and_neither_touches_the_other
});

const SECOND: &str = "extends = 'trainctl.toml'\nname = 'second'\n[checkpoints]\ndir = 'ckpt-second'\n";

fn status_of(project: &Project, config: &str) -> Value {
    project.ok(&format!("status --json -c {config}")).json()
}

#[track_caller]
fn until_state_of(project: &Project, config: &str, state: &str) -> Value {
    eventually(state, || Some(status_of(project, config)).filter(|status| status["state"] == state))
}

/// The project's rows in `trainctl runs`, which is run in another folder.
fn runs(project: &Project) -> Vec<Value> {
    let mut command = project.command("runs --json");
    command.current_dir("/");
    let all = Running::spawn(command).finish().exits(0).json();
    let is_own =
        |run: &&Value| run["config"].as_str().is_some_and(|path| path.starts_with(project.root().to_str().unwrap()));
    all.as_array().unwrap().iter().filter(is_own).cloned().collect()
}

#[test]
fn each_run_in_a_folder_keeps_its_own_history() {
    let project = Project::scripted(Process, &["--steps=12"]);
    project.write("second.toml", SECOND);
    project.ok("start --foreground");
    assert_eq!(status_of(&project, "second.toml")["state"], "new");
    project.ok("start --foreground -c second.toml -- --steps=7");
    for (config, name, step) in [("trainctl.toml", "scripted", 12), ("second.toml", "second", 7)] {
        let status = status_of(&project, config);
        assert!(status["name"] == name && status["step"] == step && status["attempt"] == 1, "{status}");
        assert_eq!(project.ok(&format!("logs -c {config}")).stdout.matches("lm loss").count(), step);
    }
    let brief = |run: &Value| json!([run["name"], run["state"], run["step"], run["parent"]]);
    let listed: Vec<Value> = runs(&project).iter().map(brief).collect();
    assert_eq!(listed, [json!(["scripted", "finished", 12, null]), json!(["second", "finished", 7, null])]);
    project.ok("start").says("has finished at step 12");
}

#[test]
fn extends_merges_tables_and_names_each_mistake() {
    let project = Project::scripted(Process, &[]);
    project.configure(toml! { workdir = "." job.env = { KEPT = "base", CHANGED = "base" } });
    let child = SECOND.replace("trainctl.toml", "../trainctl.toml")
        + "[job]\nargs = ['{{checkpoints.dir}}']\nenv.CHANGED = '{{name}}'";
    project.write("stages/second.toml", format!("\u{feff}{}", child.replace('\n', "\r\n")));
    let shown = project.ok("start --dry-run -c stages/second.toml").says("KEPT=base").says("CHANGED=second");
    shown.says(project.dir.join("ckpt-second").to_str().unwrap());

    for (text, expected) in [
        ("extends = 'bad.toml'", "in a circle"),
        ("extends = 'missing.toml'", "missing.toml"),
        ("extends = 7", "extends"),
        ("extends = 'trainctl.toml'\nname = 'bad'", "checkpoints.dir"),
        ("extends = 'trainctl.toml'\n[job]\nscirpt = 'a.py'", "bad.toml"),
    ] {
        project.write("bad.toml", text);
        project.run("start -c bad.toml").exits(2).says(expected);
    }
    assert!(!project.exists("launches"));
}

fn a_fork_trains_beside_its_parent_and_neither_touches_the_other(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    project.set("checkpoints.keep_last = 1\n[[copy]]\nto = 'copies'\nevery = 1000000");
    let before = project.start_training();
    let step = project.save_now();
    let shard = std::fs::read(project.largest_shard(step)).unwrap();
    let forked = project.ok(&format!("fork --from {step} --name ablation --json")).json();
    assert!(forked["step"] == step && project.read("ablation.toml").contains("copies/{{name}}"), "{forked}");
    project.run(&format!("fork --from {step} --name ablation")).exits(3).says("another --name");
    project.run("fork --from 1 --name early").exits(1).says("no checkpoint of step 1");
    project.run(&format!("fork --from {step} --name ../up")).exits(2);

    // The parent prunes the step, and the fork still has it.
    let next = project.save_now();
    eventually("the pruning", || (project.steps_on_disk() == [next]).then_some(()));
    assert!(std::fs::read(project.dir.join(format!("ckpt-ablation/iter_{step:07}/__0_0.distcp"))).unwrap() == shard);
    let parents_files = project.files_in("ckpt");
    project.ok("start -c ablation.toml").says(&format!("resuming from step {step}"));
    until_state_of(&project, "ablation.toml", "training");
    assert_eq!(runs(&project).iter().map(|run| &run["parent"]).collect::<Vec<_>>(), [&json!("scripted"), &Value::Null]);

    let saved = project.ok("graceful-stop -c ablation.toml --json").json()["step"].as_u64().unwrap();
    project.ok("prune -c ablation.toml");
    project.ok(&format!("checkpoints show {saved} -c ablation.toml")).says(&format!("step {step} of scripted"));
    assert!(project.files_in("ckpt") == parents_files && project.exists(".runtime/active_training.txt"));
    project.assert_the_same_job_trains(&before);
    project.ok("graceful-stop");
    project.until_at_rest();
    project.assert_nothing_left();
}

#[test]
fn a_fork_from_a_step_to_come_holds_it_until_it_is_taken() {
    let project = Project::scripted(Process, &["--save-interval=10", "--steps=40"]);
    project.set("checkpoints.keep_last = 1");
    project.ok("fork --from 20 --name later").says("--after scripted");
    project.ok("start --foreground");
    project.ok("prune");
    assert_eq!(project.steps_on_disk(), [20, 40]);
    project.ok("start --foreground -c later.toml");
    project.ok("prune");
    assert_eq!((project.launches(), project.steps_on_disk()), (vec![0, 20], vec![40]));
}

#[test]
fn a_fork_keeps_the_rate_that_its_checkpoint_was_trained_with() {
    let project = Project::scripted(Process, &["--steerable"]);
    project.start_training();
    project.ok("lr --scale 0.5");
    let step = saved_step(&project, &project.ok("graceful-stop --json").json());
    project.ok("fork --from last --name on");
    project.ok(&format!("start --foreground -c on.toml -- --steps={}", step + 2));
    assert_eq!(project.lines("treated").last().unwrap(), &format!("{} 0.5", step + 2));
}

#[test]
fn a_fork_of_a_file_that_has_lost_its_checkpoints_table_is_refused() {
    let project = Project::scripted(Process, &[]);
    project.set("metrics.textfile = 'run.prom'").start_training();
    let step = project.save_now();
    let mut config: toml::Table = project.read("trainctl.toml").parse().unwrap();
    config.remove("checkpoints");
    project.write("trainctl.toml", config.to_string());
    project.run(&format!("fork --from {step} --name a")).exits(2).says("checkpoints.dir");
    assert!(!project.exists("a.toml"));
}

/// A project whose first run is training, and whose second is queued after it.
fn with_a_queued_run() -> Project {
    let project = Project::scripted(Process, &[]);
    project.write("second.toml", SECOND);
    project.wrap("echo $STAGE >>stages; $TORCHRUN $JOB \"$@\"").start_training();
    let mut queue = project.command("start -c second.toml --after scripted -- --steps=5");
    queue.env("STAGE", "second");
    Running::spawn(queue).finish().exits(0).says("Queued second");
    assert_eq!(status_of(&project, "second.toml")["after"], "scripted");
    project
}

#[test]
fn a_queued_run_waits_through_a_stop_and_a_power_cut() {
    let project = with_a_queued_run();
    project.run("start -c second.toml").exits(3).says("queued after scripted");
    project.run("start --after second").exits(3);
    let step = saved_step(&project, &project.ok("graceful-stop -c trainctl.toml --json").json());
    project.run("start --after second").exits(2).says("neither would ever start");
    project.processes().into_iter().for_each(|pid| send(pid, Signal::SIGKILL));
    project.until_at_rest();
    project.ok("status -c second.toml").says("nothing is waiting");

    project.ok(&format!("start -- --steps={}", step + 3));
    project.ok("wait -c second.toml");
    assert_eq!((project.launches(), project.exists("two-jobs")), (vec![0, step, 0], false));
    assert_eq!(status_of(&project, "second.toml")["checkpoint_step"], 5);
    assert_eq!(project.lines("stages"), ["", "", "second"]);
}

#[test]
fn a_stop_takes_a_run_out_of_the_queue() {
    let project = with_a_queued_run();
    project.run("start -c second.toml --after scriptd").exits(2).says("Did you mean scripted?");
    project.ok("graceful-stop -c second.toml").says("no longer queued");
    assert_eq!(project.status()["state"], "training");
    project.write("finish", "");
    project.ok("wait");
    project.until_at_rest();
    assert_eq!(project.launches(), [0]);
}

#[test]
fn a_queued_run_that_cannot_be_launched_says_so() {
    let project = with_a_queued_run();
    let alerts = Alerts::of(&project);
    project.write("second.toml", format!("{SECOND}[job]\ncommand = ['./gone.py']"));
    project.write("finish", "");
    assert!(alerts.until("halted", 1)["text"].as_str().unwrap().contains("gone.py"));
    project.run("wait -c second.toml").exits(4).says("gone.py");

    // The failed request is still there, but a start by hand is not the process that waited for it.
    let step = "touch began; until [ -e go ]; do sleep 0.05; done";
    let prepare = format!("prepare = [{{ name = 'slow', command = ['sh', '-c', '{step}'], outputs = ['go'] }}]");
    project.write("second.toml", format!("{prepare}\n{SECOND}"));
    project.remove("finish");
    let by_hand = project.spawn("start --foreground -c second.toml -- --steps=5");
    eventually("the preparation", || project.exists("began").then_some(()));
    project.run("start -c second.toml --after scripted").exits(3);
    project.write("go", "");
    by_hand.finish().exits(0);
    assert_eq!(status_of(&project, "second.toml")["checkpoint_step"], 5);
}

#[test]
fn a_queued_run_waits_until_the_last_hook_has_freed_its_gpu() {
    let project = Project::scripted(Process, &[]);
    let evaluate = "touch began; until [ -e go ]; do sleep 0.05; done; cp launches seen";
    project.configure(toml! { on_checkpoint = [{ name = "eval", command = ["sh", "-c", evaluate], gpus = [0] }] });
    project.write("second.toml", format!("on_checkpoint = []\n{SECOND}"));
    project.start_training();
    project.ok("start -c second.toml --after scripted -- --steps=5");
    project.write("finish", "");
    eventually("the hook", || project.exists("began").then_some(()));
    // Queueing it again gives it a second chance to begin too early.
    project.ok("start -c second.toml --after scripted -- --steps=5").says("Queued second");
    project.write("go", "");
    project.ok("wait -c second.toml");
    assert_eq!((project.lines("seen"), project.launches()), (vec!["0".to_owned()], vec![0, 0]));
}

#[test]
fn a_damaged_request_of_a_queued_run_does_not_fail_the_run_before_it() {
    let project = with_a_queued_run();
    project.write("finish", "");
    project.ok("wait -c second.toml");
    project.until_at_rest();
    let second = project.glob(".runtime/**/journal.jsonl").into_iter().max_by_key(|path| path.iter().count()).unwrap();
    std::fs::write(second.with_file_name("after.json"), "{").unwrap();
    project.ok("start -c trainctl.toml").says("queued after this one may not start");
}

#[test]
fn a_fork_s_parent_is_found_through_extends_from_another_folder() {
    let project = Project::scripted(Process, &["--save-interval=10", "--steps=10"]);
    project.set("workdir = '.'").ok("start --foreground");
    project.ok("fork --from last --name a");
    project.write("stages/b.toml", "extends = '../a.toml'\nname = 'b'\ncheckpoints.dir = 'ckpt-b'");
    project.ok("start --foreground -c stages/b.toml -- --steps=12");
    assert_eq!(project.launches(), [0, 10]);
}

#[test]
fn preparing_one_run_s_data_leaves_every_file_of_another_run() {
    let project = Project::scripted(Process, &["--tag={{data.blend_file}}"]);
    project.write_byte_tokenizer();
    project.write_rows("corpus/a.jsonl", &[("the first text", "web")]);
    project.set("[data]\nsources = ['corpus']\ntokenizer = 'tokenizer'\noutput = 'prepared'");
    project.write("second.toml", SECOND);
    project.start_training();
    let mut read_by_the_job = project.files_in("prepared");
    read_by_the_job
        .retain(|path, _| path.parent() != Some(&project.dir.join("prepared")) || path.extension().unwrap() != "json");
    assert!(read_by_the_job.len() >= 3);

    project.write_rows("corpus/a.jsonl", &[("another text", "web")]);
    project.ok("prepare -c second.toml --clean");
    let now = project.files_in("prepared");
    assert!(read_by_the_job.iter().all(|(path, bytes)| now.get(path) == Some(bytes)));
}

#[test]
fn a_queued_run_waits_for_the_run_that_was_named_and_takes_its_very_last_step() {
    let project = Project::scripted(Process, &["--steps=100"]);
    project.write("second.toml", SECOND);
    project.ok("fork --from last --name early");
    project.ok("start -c early.toml --after scripted -- --steps=101").says("not running");
    project.ok("start --foreground -c second.toml -- --steps=1");
    project.ok("graceful-stop -c early.toml").says("no longer queued");

    project.ok("start --foreground -- --exit-interval=10 --save-interval=10");
    assert_eq!(project.ok("fork --from last --name late --json").json()["step"], Value::Null);
    project.ok("start -c late.toml --after scripted -- --steps=102 --exit-interval=0");
    project.ok("start");
    project.ok("wait -c late.toml");
    assert_eq!(project.launches(), [0, 0, 10, 100]);
}

#[test]
fn no_run_takes_another_s_folder_or_loses_its_own_unnoticed() {
    let project = Project::scripted(Process, &["--save-interval=10", "--steps=30"]);
    project.ok("start --foreground");
    project.ok("fork --from 10 --name a");
    project.ok("start --foreground -c a.toml");
    project.write("b.toml", project.read("a.toml").replace("name = \"a\"", "name = \"b\""));
    for line in ["start -c b.toml", "prune -c b.toml --set checkpoints.keep_last=1"] {
        project.run(line).exits(2).says("checkpoint folder of the run a");
    }
    project.write("c.toml", "extends = 'a.toml'\nname = 'c'\ncheckpoints.dir = 'ckpt'");
    project.run("start -c c.toml").exits(2).says("checkpoint folder of scripted");

    project.ok("fork --from 10 --name d");
    std::fs::remove_dir_all(project.dir.join("ckpt-d")).unwrap();
    project.run("start -c d.toml").exits(1).says("has no checkpoint");
    assert_eq!(project.launches(), [0, 10]);

    project.ok("start -c a.toml -- --steps=1000000");
    project.run("lr --scale 0.5").exits(2).says("with -c");
}
