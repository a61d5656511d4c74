//! Tests GPUs that are not ready yet or have had a memory error, with a script that fakes `nvidia-smi`.

use nix::sys::signal::Signal;

use super::*;

const READY: &str = "Completed, Success, None";
const LATE: &str = "In Progress, N/A, None";
const MEMORY_ERROR: &str = "--last-words=RuntimeError: CUDA error: uncorrectable ECC error encountered";

/// A fake `nvidia-smi`. The file `states` holds the fabric's state, its status and the recovery action. Without that
/// file, it acts as an old driver. While the file `remapping` exists, the second GPU has a pending row remapping.
const NVIDIA_SMI: &str = r#"cd "$(dirname "$0")/.."
case $1 in
  *fabric*)
    echo >>asked
    states=$(cat states) || { echo 'Field "fabric.state" is not a valid field to query.'; exit 2; }
    printf 'GPU-a, %s\nGPU-b, %s\n' "$states" "$states" ;;
  --query-gpu=*) printf '0, GPU-a, 0, 0, 0\n1, GPU-b, 0, 0, 0\n' ;;
  --query-remapped-rows=*) [ ! -e remapping ] || echo 'GPU-b, 1, 0' ;;
esac"#;

fn on_gpus(options: &[&str]) -> Project {
    let mut project = unattended(Process, options);
    project.script_a_tool("nvidia-smi", NVIDIA_SMI);
    project
}

fn until_asked_again(project: &Project) {
    let before = project.lines("asked").len();
    eventually("two more questions", || (project.lines("asked").len() > before + 1).then_some(()));
}

#[test]
fn check_names_a_late_fabric_manager_and_start_waits_for_it() {
    let project = on_gpus(&["--steps=2"]);
    assert_eq!(project.ok("check --json").json()["warnings"], serde_json::json!([]));
    project.write("states", LATE);
    project.run("check").exits(1).says("GPUs 0, 1 are not ready yet").says("nvidia-fabricmanager").says("1 problem.");
    project.run("start --set job.script=gone.py").exits(1).says("not ready yet").says("gone.py");

    let start = project.spawn("start --foreground");
    start.until_it_says("the launch waits");
    assert!(!project.exists("launches"));
    project.write("states", READY);
    start.finish().exits(0).says("finished at step 2");
}

#[test]
fn a_late_fabric_manager_uses_up_no_restart_and_does_not_hold_up_a_stop() {
    let project = on_gpus(&[]);
    let ranks = rank_pids(&project.set("restart.max_without_progress = 1").start_training());
    project.write("states", LATE);
    send(ranks[0], Signal::SIGKILL);
    assert!(project.until_event("warning", 1)["message"].as_str().unwrap().contains("Fabric Manager"));
    until_asked_again(&project);
    assert_eq!((project.lines("launches").len(), project.events("ended").len()), (1, 1));
    project.write("states", READY);
    let saved = project.until_attempt(2)["checkpoint_step"].as_u64();

    let ranks =
        rank_pids(&project.until("progress", |status| status["checkpoint_step"].as_u64() > saved.max(Some(10))));
    project.write("states", LATE);
    send(ranks[0], Signal::SIGKILL);
    project.until_event("launching", 3);
    until_asked_again(&project);
    project.run("graceful-stop");
    project.run("wait").exits(3);
    project.assert_nothing_left();
    assert_eq!(project.lines("launches").len(), 2);
}

#[test]
fn a_memory_error_is_got_over_unless_the_driver_asks_for_a_reset() {
    let after_the_error = |states: Option<&str>| {
        let project = on_gpus(&["--steps=20", "--fail-at=13", "--faulty-launches=1", MEMORY_ERROR]);
        project.hold("step");
        project.ok("start");
        project.until_held("step");
        states.into_iter().for_each(|states| project.write("states", states));
        project.write("remapping", "");
        project.release("step");
        project
    };
    for states in [Some("Completed, Success, Drain and Reset"), None] {
        let project = after_the_error(states);
        project.ok("wait");
        assert_eq!(
            (classes(&project), project.lines("launches")),
            (vec!["gpu_ecc".into()], vec!["0".into(), "10".into()])
        );
        project.ok("events").says("GPU 1 has bad memory to retire");
    }
    let project = after_the_error(Some("Completed, Success, Reset"));
    project.run("wait").exits(4).says("nvidia-smi -r -i 1");
    assert_eq!((project.status()["failure"]["class"].as_str(), project.lines("launches").len()), (Some("gpu_ecc"), 1));
}

#[test]
fn a_memory_error_halts_the_run_where_no_driver_is_asked() {
    let project = on_gpus(&["--fail-at=13", MEMORY_ERROR]);
    project.run("start --foreground --set job.env.CUDA_VISIBLE_DEVICES=-1").exits(4).says("It will not be restarted");
    assert_eq!(project.lines("launches").len(), 1);
}
