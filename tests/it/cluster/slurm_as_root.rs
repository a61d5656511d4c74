//! Tests the Slurm runtime on a real Slurm controller with two nodes.

use super::*;

const TAKE_BOTH_NODES: &str = "sbatch --parsable --partition=urgent --nodes=2 --exclusive --wrap 'sleep 999'";

#[test]
fn scancel_ends_in_a_checkpoint_and_the_run_stays_stopped() {
    let project = unattended(Runtime::Slurm);
    assert_eq!(project.start_training()["nodes"], serde_json::json!(["n1", "n2"]));
    // Otherwise the job could save and exit on the first node's signal before Slurm reaches the second node.
    project.hold("step");
    project.until_held("step");
    project.cluster().slurm("scancel --me");
    eventually("a signal on each node", || (project.lines("signals").len() == 2).then_some(()));
    project.release("step");
    let status = project.run("wait --json").exits(3).json();
    assert_eq!(saved_step(&project, &status["receipt"]), project.trained());
    let mut signals = project.lines("signals");
    signals.sort();
    assert_eq!(signals, ["rank0 SIGINT", "rank1 SIGINT"]);
    project.assert_nothing_left();
}

#[test]
fn a_job_in_the_queue_is_adopted_and_can_be_cancelled() {
    let project = unattended(Runtime::Slurm);
    project.run("start --set slurm.partition=none").exits(1).says("nvalid partition").says("[slurm]");
    let other = project.cluster().slurm(TAKE_BOTH_NODES);
    project.ok("start").says("waits in the queue");
    project.kill_supervisor();
    project.ok("start").says("Adopted");
    assert_eq!(project.status()["queued"], true);
    assert_eq!(project.ok("graceful-stop --json").json()["outcome"], "nothing_to_save");
    assert_eq!(project.cluster().slurm("squeue --noheader --format=%i"), other);
    assert!(!project.exists("launches"));
}

#[test]
fn slow_a_job_that_slurm_requeues_with_no_supervisor_saves_and_never_runs_twice() {
    let project = unattended(Runtime::Slurm);
    project.start_training();
    project.kill_supervisor();
    let slurm = |line: &str| project.cluster().slurm(line);
    let job = slurm("squeue --noheader --format=%i");
    slurm(&format!("scontrol requeue {job}"));
    let state = || slurm(&format!("squeue --noheader --states=all --jobs={job} --format=%T"));
    eventually("the requeue", || (state() == "PENDING").then_some(()));
    slurm(&format!("scontrol update job={job} StartTime=now"));
    eventually("its second end", || (state() == "FAILED").then_some(()));
    assert_eq!(project.lines("launches"), ["0"]);

    let step = project.trained();
    project.ok("start");
    project.until_attempt(2);
    assert_eq!(project.lines("launches"), ["0".to_owned(), step.to_string()]);
}

#[test]
fn slow_the_time_limit_ends_in_a_checkpoint_and_the_run_goes_on() {
    let project = unattended(Runtime::Slurm);
    project.configure(toml! { slurm = { time = "2m", save_before = "59s" } }).start_training();
    let receipt = project.until_event("ended", 1)["end"]["receipt"].clone();
    assert_eq!((&receipt["outcome"], &receipt["steps_lost"]), (&"saved".into(), &0.into()));
    project.until_attempt(2);
    assert_eq!(project.lines("launches")[1], receipt["step"].to_string());
}

#[test]
fn slow_a_save_that_the_grace_cuts_short_is_resumed_from_the_one_before() {
    let project = unattended(Runtime::Slurm);
    project.configure(toml! { slurm.partition = "brief" }).start_training();
    project.until_step(12);
    project.hold("save");
    project.until_held("save");
    let other = project.cluster().slurm(TAKE_BOTH_NODES);
    assert_eq!(project.until_event("ended", 1)["end"]["receipt"]["outcome"], "lost");
    let good = project.trained() - 10;
    project.release("save");
    project.cluster().slurm(&format!("scancel {other}"));
    project.until_attempt(2);
    assert_eq!(project.lines("launches"), ["0".to_owned(), good.to_string()]);
    assert!(!project.exists("two-jobs"));
}

#[test]
fn a_held_job_raises_an_alert_and_runs_once_it_is_released() {
    let project = unattended(Runtime::Slurm);
    project.configure(toml! {
        slurm.sbatch_args = ["--hold"]
        watchdog.floor = "2s"
        alert = [{ kind = "command", command = ["sh", "-c", "cat >>told"] }]
    });
    let _start = project.spawn("start");
    eventually("an alert", || project.read("told").contains("JobHeldUser").then_some(()));
    project.cluster().slurm("scontrol release $(squeue --noheader --format=%i)");
    project.until_event("moves_again", 1);
}

#[test]
fn slow_a_suspended_job_is_no_hang_and_goes_on_once_it_is_resumed() {
    let project = unattended(Runtime::Slurm);
    project.configure(toml! {
        watchdog = { stall_timeout = "20s", floor = "20s" }
        alert = [{ kind = "command", command = ["sh", "-c", "cat >>told"] }]
    });
    let ranks = rank_pids(&project.start_training());
    // With cgroups, Slurm would also freeze these processes. The test cluster has none, so the test freezes them.
    let job: Vec<u64> = ranks.iter().flat_map(|rank| [*rank, parent_of(*rank), parent_of(parent_of(*rank))]).collect();
    project.cluster().slurm("scontrol suspend $(squeue --noheader --format=%i)");
    job.iter().for_each(|pid| send(*pid, Signal::SIGSTOP));
    eventually("an alert, later than a hang's", || project.read("told").contains("has suspended").then_some(()));
    job.iter().for_each(|pid| send(*pid, Signal::SIGCONT));
    project.cluster().slurm("scontrol resume $(squeue --noheader --format=%i)");
    project.until_step(project.trained() + 3);
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
    assert_eq!(project.lines("launches"), ["0"]);
}

#[test]
fn slow_scancel_during_a_save_that_outlasts_the_grace_leaves_the_run_stopped() {
    let project = unattended(Runtime::Slurm);
    project.start_training();
    project.until_step(12);
    project.hold("save");
    project.until_held("save");
    project.cluster().slurm("scancel --me");
    let status = project.run("wait --json").json();
    assert_eq!((&status["attempt"], &status["receipt"]["outcome"]), (&1.into(), &"lost".into()), "{status}");
    project.until_at_rest();
    assert_eq!(project.cluster().slurm("squeue --noheader"), "");
}

#[test]
fn the_batch_script_keeps_a_newline_and_a_control_code_in_a_path() {
    let project = Project::scripted_in(Runtime::Slurm, "two\nlines\u{7}", &["--steps=2"]);
    project.ok("start --foreground").says("finished at step 2");
}
