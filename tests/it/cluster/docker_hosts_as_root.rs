//! Tests running the job across several Docker hosts.

use super::*;

fn with_a_spare(project: Project) -> Project {
    project.cluster().boot(&[2]);
    project.configure(toml! { docker.spares = [(HOSTS[2])] });
    project
}

fn failure(project: &Project, attempt: usize) -> Value {
    project.until_event("ended", attempt)["end"]["failure"].clone()
}

#[test]
fn a_host_that_cannot_be_used_is_named_with_the_cause() {
    let project = Project::scripted(Runtime::Hosts, &[]);
    let refuses = |line: &str, node: usize, cause: &str| {
        let problems = project.run(&format!("{line} --json")).exits(1).json()["problems"].clone();
        let problems = problems.as_array().unwrap().iter().map(|problem| problem.as_str().unwrap());
        let is_named =
            |problem: &str| problem.split(": ").next().unwrap().contains(HOSTS[node]) && problem.contains(cause);
        assert!(problems.clone().any(is_named), "{cause}: {:#?}", problems.collect::<Vec<_>>());
    };
    project.ok("check");
    refuses("check --set job.env.NCCL_SOCKET_IFNAME=ib", 1, "choose among lo, eth0");
    refuses("check --set docker.gpus=all --set job.accelerator=ascend", 0, "install the accelerator's driver");
    refuses(&format!("check --set docker.hosts=['{}','{}']", HOSTS[0], HOSTS[2]), 2, "No route to host");
    for key in ["user", "key.pem", "cert.pem"] {
        std::fs::rename(project.dir.join(format!("keys/other-{key}")), project.dir.join("keys").join(key)).unwrap();
    }
    refuses("check", 0, "Permission denied (publickey");
    refuses("check", 1, "docker.tls");
    project.run("start").exits(1).says(HOSTS[0]).says(HOSTS[1]);
    project.assert_nothing_left();
}

#[test]
fn a_hostfile_gives_the_nodes_and_each_is_prewarmed_in_the_users_container() {
    let project = Project::scripted(Runtime::Hosts, &[]);
    let line = project.idle_container_arguments("theirs");
    (0..2).for_each(|host| drop(project.cluster().docker(host, &line.iter().map(String::as_str).collect::<Vec<_>>())));
    project.write("hostfile", format!("\u{feff}{} slots=1\r\n{} slots=1\r\n", HOSTS[1], HOSTS[0]));
    project.write("data.bin", "tokens");
    project.write(
        "trainctl.toml",
        project
            .read("trainctl.toml")
            .lines()
            .filter(|line| !line.starts_with("image") && !line.starts_with("mounts"))
            .collect::<Vec<_>>()
            .join("\n"),
    );
    project.configure(toml! {
        docker = { hosts = [], hostfile = "hostfile", container = "theirs" }
        prewarm = [{ kind = "command", command = ["sh", "-c", "grep -o '10.0.0.[12]$' /proc/net/fib_trie | sort -u >>warm"] }, { kind = "page-cache", paths = ["data.bin"] }]
    });
    let status = project.start_training();
    assert_eq!(status["nodes"], serde_json::json!([HOSTS[1], HOSTS[0]]));
    assert_eq!((&status["ranks"][0]["node"], &status["ranks"][1]["node"]), (&HOSTS[1].into(), &HOSTS[0].into()));
    let mut warm = project.lines("warm");
    warm.sort();
    assert_eq!(warm, HOSTS[..2]);
    project.ok("logs").says(&format!("[{}]  [now] iteration", HOSTS[1]));
    assert_eq!(project.ok(&format!("logs --node {}", HOSTS[0])).stdout, "");
    project.ok("stacks").says("Rank 1").says("trainer.py");
    saved_step(&project, &project.ok("graceful-stop --json").json());
    project.assert_nothing_left();
}

#[test]
fn the_node_at_fault_is_named_and_only_broken_hardware_takes_a_spare() {
    let project = with_a_spare(unattended(Runtime::Hosts));
    project.start_training();
    let faults = [
        ("ValueError: odd batch", "unknown", 1),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu_ecc", 2),
    ];
    for (attempt, (words, class, second_node)) in (1..).zip(faults) {
        project.until_step(project.trained() + 11);
        project.write("rank1-says", words);
        eventually("the rank's end", || {
            project.ok(&format!("logs --attempt {attempt}")).stdout.contains(words).then_some(())
        });
        project.remove("rank1-says");
        let failure = failure(&project, attempt);
        assert_eq!((&failure["node"], &failure["class"]), (&HOSTS[1].into(), &class.into()), "{failure}");
        assert_eq!(project.until_attempt(attempt as u64 + 1)["nodes"][1], HOSTS[second_node]);
    }
    assert!(!project.exists("two-jobs"));
}

#[test]
fn slow_a_node_that_is_cut_off_holds_the_relaunch_until_it_answers() {
    let project = with_a_spare(unattended(Runtime::Hosts));
    project.configure(
        toml! { watchdog = { stall_timeout = "3s", floor = "5s" } alert = [{ kind = "command", command = ["sh", "-c", "cat >>told"] }] },
    );
    project.start_training();
    project.until_step(12);
    let heal = project.cluster().cut_off(0);
    eventually("an alert", || project.read("told").contains(&format!("--assume-dead {}", HOSTS[0])).then_some(()));
    project.kill_supervisor();
    project.ok("start");
    project.run("graceful-stop --timeout 1s").exits(1);
    assert_eq!(project.lines("launches").len(), 1);
    heal();
    project.until_attempt(2);
    assert!(!project.exists("two-jobs"));
}

#[test]
fn slow_a_node_that_was_taken_for_dead_and_comes_back_trains_no_more() {
    let project = with_a_spare(unattended(Runtime::Hosts));
    let ranks = rank_pids(&project.start_training());
    project.run(&format!("start --assume-dead {}", HOSTS[1])).exits(3).says("its job is running");
    project.run("start --assume-dead nobody").exits(2).says(HOSTS[0]);
    let heal = project.cluster().cut_off(1);
    eventually("the operator's word", || {
        (project.run(&format!("start --assume-dead {}", HOSTS[1])).code == Some(0)).then_some(())
    });
    assert_eq!(project.until_attempt(2)["nodes"][1], HOSTS[2]);
    heal();
    eventually("the old rank's end", || (!is_alive(ranks[1])).then_some(()));
    saved_step(&project, &project.ok("graceful-stop --json").json());
}
