//! The commands that start, watch and stop a job.
//!
//! The trainer is held between steps, and is let go only when the supervisor has seen everything that came before. So
//! the step numbers and the order of the events are the same however busy the machine is.

use super::*;

/// Lets the trainer go on from the point `from`, and waits until it is held at the point `to`.
fn advance(project: &Project, from: &str, to: &str) {
    project.write("held", "");
    project.hold(to);
    project.release(from);
    project.until_held(to);
}

/// A trainer that saves every 10 steps, and that waits after each launch until `begin_training` lets it go.
fn held_trainer(options: &[&str]) -> Project {
    let project = scripted(&[&["--steps=100", "--save-interval=10"], options].concat());
    project.hold("arm");
    project
}

/// Takes a trainer that has just been launched to the start of its loop. `attempt` counts from 1.
fn begin_training(project: &Project, attempt: usize) {
    if project.exists("rank1.lock") {
        project.remove("rank1.lock");
    }
    advance(project, "arm", "step");
    // Rank 1 makes this file once it is past the hold, which is put back below.
    eventually("rank 1", || project.exists("rank1.lock").then_some(()));
    project.until_event("training_began", attempt);
    project.until("the stop handler", |status| status["stop_handler"] == "armed" && rank_pids(status).len() == 2);
    project.hold("arm");
}

/// Trains to the next save, which is of `step`, and holds the trainer in the middle of that save.
fn train_into_save(project: &Project, step: u64) {
    advance(project, "step", "save");
    project.until_step(step);
}

/// Lets the save of `step` finish, and waits until the supervisor has verified it and recorded its checksums.
fn finish_save(project: &Project, step: u64) {
    advance(project, "save", "step");
    project.until("the checkpoint", |status| status["checkpoint_step"] == step);
    eventually("the checksums", || {
        project.events("checksums_recorded").iter().any(|event| event["step"] == step).then_some(())
    });
    project.until("the disk forecast", |status| status["disk"]["save_bytes"].is_u64());
}

/// Starts the run, and holds it after step 10, which it has saved.
fn start_and_train_ten_steps(project: &Project) {
    project.ok("start");
    begin_training(project, 1);
    train_into_save(project, 10);
    finish_save(project, 10);
}

/// Starts a command that stops a held trainer gracefully, and waits until the trainer has got the signal.
fn begin_stop(project: &Project, arguments: &str) -> Running {
    let command = project.spawn(arguments);
    eventually("the signal", || project.read("signals").contains("rank0").then_some(()));
    project.until_event("signalled", 1);
    command
}

/// Lets a signalled trainer do one more step, `step`, save it and exit. Returns the result of the stopping `command`.
fn finish_stop(project: &Project, command: Running, step: u64) -> Outcome {
    advance(project, "step", "exit");
    project.until("the checkpoint", |status| status["checkpoint_step"] == step);
    project.release("exit");
    command.finish()
}

#[test]
fn status_from_launch_to_stop() {
    let project = held_trainer(&[]);
    let mut transcript = Transcript::of(&project);
    transcript.run_status("status");
    transcript.run("start");
    project.until("both ranks and the disk", |status| rank_pids(status).len() == 2 && status["disk"].is_object());
    transcript.run_status("status");
    begin_training(&project, 1);
    train_into_save(&project, 10);
    finish_save(&project, 10);
    transcript.run_status("status");
    transcript.run_status("status --json");
    transcript.run("start");

    let stop = begin_stop(&project, "graceful-stop");
    transcript.run_status("status");
    transcript.record("graceful-stop", &finish_stop(&project, stop, 11));
    project.until_at_rest();
    transcript.run_status("status");
    transcript.run("graceful-stop");
    transcript.run("start");
    transcript.assert_snapshot("status_from_launch_to_stop");
}

#[test]
fn graceful_stop_as_json() {
    let project = held_trainer(&[]);
    start_and_train_ten_steps(&project);
    let mut transcript = Transcript::of(&project);
    let stop = begin_stop(&project, "graceful-stop --json");
    transcript.record("graceful-stop --json", &finish_stop(&project, stop, 11));
    project.until_at_rest();
    transcript.run_status("status --json");
    transcript.assert_snapshot("graceful_stop_as_json");
}

#[test]
fn restart() {
    let project = held_trainer(&[]);
    // Otherwise the output would depend on whether the stop's checkpoint had its checksums before the next launch.
    project.set("checkpoints.checksums = false");
    project.ok("start");
    begin_training(&project, 1);
    let mut transcript = Transcript::of(&project);
    transcript.run("restart --set job.script=missing.py");
    let restart = begin_stop(&project, "restart -- --steps=200");
    transcript.record("restart -- --steps=200", &finish_stop(&project, restart, 1));
    begin_training(&project, 2);
    transcript.run("events");
    transcript.assert_snapshot("restart");
}

#[test]
fn kill_after_a_bad_save() {
    let project = held_trainer(&["--short-saves", "20", "21"]);
    start_and_train_ten_steps(&project);
    train_into_save(&project, 20);
    advance(&project, "save", "step");
    project.until_event("save_went_bad", 1);
    let mut transcript = Transcript::of(&project);
    transcript.run_status("status");
    transcript.run("kill");
    project.until_at_rest();
    transcript.run_status("status");
    transcript.run("start");
    transcript.assert_snapshot("kill_after_a_bad_save");
}

#[test]
fn adoption() {
    let project = held_trainer(&[]);
    start_and_train_ten_steps(&project);
    project.kill_supervisor();
    let mut transcript = Transcript::of(&project);
    transcript.run_status("status");
    transcript.run("start");
    transcript.assert_snapshot("adoption");
}

#[test]
fn events_of_a_crash_a_restart_and_a_stop() {
    let project = held_trainer(&["--fail-at=14", "--faulty-launches=1", "--last-words=RuntimeError: NCCL timeout"]);
    project.restart_at_once();
    start_and_train_ten_steps(&project);
    project.release("step");
    project.until_event("launched", 2);
    begin_training(&project, 2);
    let mut transcript = Transcript::of(&project);
    transcript.run("explain");
    finish_stop(&project, begin_stop(&project, "graceful-stop"), 11).exits(0);
    project.until_at_rest();
    transcript.run("events");
    transcript.run("events --all");
    transcript.assert_snapshot("events_of_a_crash_a_restart_and_a_stop");
}

#[test]
fn failed_run() {
    let error = "--last-words=torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB";
    let project = held_trainer(&["--fail-at=14", error]);

    let mut transcript = Transcript::of(&project);
    transcript.run("explain");
    start_and_train_ten_steps(&project);
    project.release("step");
    project.until_at_rest();
    transcript.run_status("status");
    transcript.run("explain");
    transcript.run("explain --json");
    transcript.assert_snapshot("failed_run");
}

#[test]
fn finished_run() {
    let project = scripted(&["--steps=5"]);
    project.ok("start --foreground");
    let mut transcript = Transcript::of(&project);
    transcript.run_status("status");
    transcript.run("explain");
    transcript.run("start");
    transcript.assert_snapshot("finished_run");
}
