//! Tests diagnosing a hung collective with real PyTorch's flight recorder.

use super::*;

const ABSENT: &str = "flight recorder: rank 2 did not join gloo:all_reduce number 20 of process group 1";

fn three_ranks(runtime: Runtime) -> Project {
    let project = bridge(runtime, "run");
    project.configure(toml! {
        [job]
        framework = "generic"
        script = "collectives_job.py"
        args = []
        nproc_per_node = 3
        patterns = { step = r"^step (\d+)", checkpoint = r"step-(\d+)" }
    });
    project
}

#[test]
fn slow_the_rank_that_did_not_join_is_named_before_a_hung_job_is_killed() {
    let project = three_ranks(Process);
    project.configure(toml! { watchdog.stall_timeout = "8s" }).run("start --foreground").exits(4);
    project.ok("explain").says("hang, in attempt 1").says(ABSENT).says("in which rank 1 waits");
    let report = &project.glob(".runtime/trainctl/attempts/*/node0/hang.txt")[0];
    assert!(fs::read_to_string(report).unwrap().contains(ABSENT));
    assert!(report.with_file_name("flight-recorder.2").exists());
    project.ok(&format!("explain {}", report.with_file_name("job.log").display())).says(ABSENT);
    assert!(!std::path::Path::new(&project.read("pipe")).exists());
}

#[test]
fn slow_docker_keeps_the_dumps_of_a_collective_that_timed_out() {
    let project = three_ranks(Docker);
    project.run("start --foreground -- --timeout").exits(4);
    project.ok("explain").says("nccl_timeout").says(ABSENT);
}
