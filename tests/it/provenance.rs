//! Tests that a checkpoint can say what made it, and that an automatic restart runs the same code in the same image.

mod freezing;
mod images;

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::Runtime::{Docker, Process};
use crate::harness::*;

on_each_runtime!(each_checkpoint_names_its_own_attempt, an_attached_job_is_known_only_from_outside);

fn git(project: &Project, arguments: &str) -> String {
    let mut command = project.shell("git");
    command.args(["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]);
    command.args(arguments.split(' '));
    Running::spawn(command).finish().exits(0).stdout.trim().to_owned()
}

/// Commits everything in `folder`, which becomes a repository if it is none, and returns the commit.
fn commit(project: &Project, folder: &str) -> String {
    for arguments in ["init -q", "add -A", "commit -qm change"] {
        git(project, &format!("-C {folder} {arguments}"));
    }
    git(project, &format!("-C {folder} rev-parse HEAD"))
}

fn show(project: &Project, step: u64) -> Value {
    project.ok(&format!("checkpoints show {step} --json")).json()
}

fn stop(project: &Project) -> u64 {
    saved_step(project, &project.ok("graceful-stop --json").json())
}

/// Has the scripted trainer save without stopping, and returns the step.
fn save(project: &Project) -> u64 {
    let saves = project.lines("saved").len();
    project.write("save-once", "");
    eventually("the save", || project.lines("saved").get(saves)?.parse().ok())
}

/// Crashes the job, and waits until this attempt is training.
fn crash_into(project: &Project, attempt: u64) {
    project.write("crash-once", "");
    project.until_attempt(attempt);
}

fn append(project: &Project, file: &str, text: &str) {
    project.write(file, project.read(file) + text);
}

fn each_checkpoint_names_its_own_attempt(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    let first_commit = commit(project.restart_at_once(), ".");
    project.ok("start -- --tag=one");
    project.until_step(3);
    let first = save(&project);
    append(&project, "witness.py", "# edited\n");
    crash_into(&project, 2);
    let second = stop(&project);

    let (first, second) = (show(&project, first), show(&project, second));
    assert!(first["attempt"] == 1 && first["commit"] == first_commit && first["dirty"] == false, "{first}");
    assert!(second["attempt"] == 2 && second["commit"] == first_commit && second["dirty"] == true, "{second}");
    assert_eq!(second["args"], json!([project.dir.join("ckpt"), "--tag=one"]));
    let image_id = (runtime == Docker).then(|| docker(&["image", "inspect", "-f", "{{.Id}}", &image()]));
    assert_eq!(second["image_id"], json!(image_id));
    project.ok(&format!("checkpoints show {}", second["step"])).says("attempt  2 of scripted").says("uncommitted");
    project.ok(&format!("checkpoints show {} --diff", second["step"])).says("+# edited");
    project.run("checkpoints show 987654").exits(1).says("no checkpoint of step 987654");
}

#[test]
fn a_step_that_is_saved_twice_and_put_back_names_the_save_that_is_there() {
    let project = Project::scripted(Process, &["--save-interval=5", "--steps=15"]);
    let attempts = || [5, 10, 15].map(|step| show(&project, step)["attempt"].as_u64());
    project.ok("start --foreground");
    project.ok("rollback --to 5");
    project.ok("rollback --undo");
    assert_eq!(attempts(), [Some(1); 3]);

    project.ok("rollback --to 5");
    project.ok("start --foreground");
    assert_eq!(attempts(), [Some(1), Some(2), Some(2)]);
    project.ok("rollback --to 5");
    project.ok("start --foreground -- --steps=6 --no-saves 6 7");
    project.ok("rollback --undo");
    assert_eq!(attempts(), [Some(1), Some(2), Some(2)]);
}

#[test]
fn a_save_with_no_supervisor_is_known_even_without_the_runtime_folder() {
    let project = Project::scripted(Process, &[]);
    project.ok("start -- --tag=old");
    let ranks = rank_pids(&project.until_step(3));
    project.kill_supervisor();
    send(ranks[0], Signal::SIGINT);
    eventually("the job's end", || project.processes().is_empty().then_some(()));
    let step = project.trained();
    assert_eq!(show(&project, step)["attempt"], 1);

    fs::remove_dir_all(project.dir.join(".runtime")).unwrap();
    assert_eq!(show(&project, step)["args"][1], "--tag=old");
    project.ok(&format!("start --foreground -- --tag=new --steps={}", step + 2));
    assert_eq!([step, step + 2].map(|step| show(&project, step)["args"][1].clone()), ["--tag=old", "--tag=new"]);
}

#[test]
fn a_checkpoint_that_no_recorded_attempt_wrote_is_unknown() {
    let project = Project::scripted(Process, &[]);
    let train_by_hand = |steps: &str| {
        let mut command = project.shell(PLAIN_PYTHON);
        command.args(["trainer.py", "ckpt", "--no-worker", steps]);
        Running::spawn(command).finish().exits(0);
    };
    commit(&project, ".");
    train_by_hand("--steps=2");
    project.ok("start --foreground -- --steps=4");
    train_by_hand("--steps=6");

    assert_eq!(show(&project, 4)["attempt"], 1);
    for step in [2, 6] {
        let shown = show(&project, step);
        let fields = ["attempt", "commit", "dirty", "image_id", "args", "blend"];
        assert!(fields.iter().all(|field| shown.get(field) == Some(&Value::Null)), "{shown}");
        project.ok(&format!("checkpoints show {step}")).says("commit   unknown").says("no recorded attempt wrote it");
        project.run(&format!("checkpoints show {step} --diff")).exits(1).says("unknown");
    }
}

fn an_attached_job_is_known_only_from_outside(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    commit(&project, ".");
    let torchrun = format!("{PLAIN_PYTHON} -m torch.distributed.run --nproc-per-node=2");
    let line = format!("exec {torchrun} trainer.py ckpt --tag=api_key=hunter2 >log 2>&1");
    let _job = ExternalJob::launch(&project, &line, &project.dir.to_string_lossy(), &[]);
    // The kernel gives a process's start time only to the second.
    eventually("a second of training", || (project.trained() > 60).then_some(()));
    let before = save(&project);
    project.ok("attach");
    for shown in [before, stop(&project)].map(|step| show(&project, step)) {
        assert!(shown["attempt"] == 1 && shown["commit"].is_null() && shown["args"][0] == "ckpt", "{shown}");
        assert_eq!(shown["image_id"].is_string(), runtime == Docker);
        assert!(!shown.to_string().contains("hunter2"), "{shown}");
    }
}

#[test]
fn the_diff_has_new_files_and_submodules_and_no_secrets() {
    let mut project = Project::scripted(Process, &["--steps=1"]);
    project.env.push(("HF_TOKEN".to_owned(), "hunter2-env".to_owned()));
    project.write("../library/model.py", "WIDTH = 1\n");
    let library_commit = commit(&project, "../library");
    project.write(".gitignore", "local.py\n");
    project.write("tracked.env", "A=1\n");
    project.write("huge.py", "");
    commit(&project, ".");
    git(&project, "submodule add -q ../library library");
    commit(&project, ".");
    git(&project, "remote add origin https://me:hunter2@example.com/run.git");

    project.write("library/model.py", "WIDTH = 2\n");
    project.write("new.py", "RATE = 3\n");
    project.write("huge.py", "x = 1\n".repeat(300_000));
    for file in [".env", "tracked.env", "local.py", "secrets.py"] {
        project.write(file, "VALUE = 'hunter2'\n");
    }
    project.write("login.py", "login(key='hunter2')\nuse('hunter2-env')\n");
    project.set("job.env.DATABASE = 'hunter2'").ok("start --foreground -- --setting=api_key=hunter2");

    let shown = show(&project, 1);
    assert_eq!(shown["repositories"][0]["remote"], "https://example.com/run.git");
    assert!(
        shown["repositories"][1]["commit"] == library_commit && shown["repositories"][1]["dirty"] == true,
        "{shown}"
    );
    for (file, bytes) in project.files_in("ckpt.trainctl") {
        assert!(!String::from_utf8_lossy(&bytes).contains("hunter2"), "{}", file.display());
    }
    // The diff brings the edits back.
    let diff = project.ok("checkpoints show 1 --diff").says("the diff leaves out 4 of the changed files").stdout;
    project.write("../patch", diff);
    project.write("library/model.py", "WIDTH = 1\n");
    project.remove("new.py");
    project.remove("login.py");
    git(&project, "apply ../patch");
    assert_eq!([project.read("library/model.py"), project.read("new.py")], ["WIDTH = 2\n", "RATE = 3\n"]);
}

#[test]
fn without_a_working_git_the_commit_is_unknown_and_the_run_goes_on() {
    let mut project = Project::scripted(Process, &[]);
    project.ok("start --foreground -- --steps=1");
    project.ok("checkpoints show 1").says("commit   unknown").says("not in a git repository");
    git(&project, "init -q");
    project.ok("start --foreground -- --steps=2").says("has no commit yet");

    commit(&project, ".");
    project.env.push(("PATH".to_owned(), "/nowhere".to_owned()));
    project.ok("start --foreground -- --steps=3").says("cannot run git").says("YAML and JSON may be left out");
    let shown = show(&project, 3);
    assert!(shown["attempt"] == 3 && shown["commit"].is_null() && shown["dirty"].is_null(), "{shown}");
}

#[test]
fn as_root_another_users_repository_is_not_trusted_unasked() {
    let project = Project::scripted(Process, &["--steps=1"]);
    commit(&project, ".");
    std::os::unix::fs::chown(project.dir.join(".git"), Some(54_321), None).unwrap();
    project.ok("start --foreground").says("git config --global --add safe.directory");
    assert!(show(&project, 1)["commit"].is_null());
}

#[test]
fn an_edit_is_reported_at_the_next_crash_and_the_jobs_own_files_are_not() {
    let project = Project::scripted(Process, &[]);
    project.write("results.json", "1");
    project.write("gone.py", "");
    project.set("alert = [{ kind = 'command', command = ['sh', '-c', 'cat >>alerts'] }]");
    commit(project.restart_at_once(), ".");
    project.start_training();
    for written in ["results.json", "dump.yaml", "generated.py", "wandb/run/code/trainer.py", "trainctl.toml"] {
        append(&project, written, "\n");
    }
    crash_into(&project, 2);
    assert_eq!(project.events("code_changed"), [] as [Value; 0]);

    project.remove("generated.py");
    append(&project, "trainer.py", "# edited\n");
    project.remove("gone.py");
    project.write("new.py", "");
    crash_into(&project, 3);
    assert_eq!(project.until_event("code_changed", 1)["files"], json!(["gone.py", "trainer.py", "new.py"]));
    eventually("the alert", || project.read("alerts").contains("code_changed").then_some(()));

    project.ok("restart");
    project.until_attempt(4);
    crash_into(&project, 5);
    assert_eq!(project.events("code_changed").len(), 1);
}
