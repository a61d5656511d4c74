//! Tests real Megatron-Bridge on two nodes, both on Docker hosts and on Slurm.

use super::*;

fn unattended(runtime: Runtime) -> Project {
    let project = bridge(runtime, "run");
    project.restart_at_once().configure(toml! { watchdog.stall_timeout = "15s" });
    project
}

fn assert_finishes_with_the_same_losses(project: &Project) {
    project.ok("wait");
    assert_eq!(&losses(&project.ok("logs").stdout), uninterrupted(false));
    project.assert_nothing_left();
}

/// Waits for the next attempt, and asserts that the old ranks were gone by the time its launch was journaled.
fn until_relaunched(project: &Project, attempt: usize, old_ranks: &[u64]) -> serde_json::Value {
    project.until_event("launching", attempt);
    assert!(!old_ranks.iter().any(|rank| is_alive(*rank)));
    project.until_attempt(attempt as u64)
}

#[test]
fn docker_hosts_as_root_stop_and_resume_together() {
    let project = bridge(Runtime::Hosts, "run");
    stop_and_resume(&project, 0.0, false);
    assert!(losses(&project.ok("logs --node 0").stdout).is_empty());
    project.ok("logs --node 0").says("successfully saved");
}

#[test]
fn slow_docker_hosts_as_root_get_over_a_lost_node_and_a_partition() {
    let project = unattended(Runtime::Hosts);
    let cluster = project.cluster();
    cluster.boot(&[2]);
    project.configure(toml! { docker.spares = [(HOSTS[2])] });
    project.ok("start -- checkpoint.save_interval=5");
    let is_held_for = |host: usize| {
        let hint = format!("--assume-dead {}", HOSTS[host]);
        project.until("the hold", |status| status["warnings"].to_string().contains(&hint))["attempt"].clone()
    };

    let ranks = rank_pids(&project.until_step(7));
    cluster.cut_the_power(1);
    assert_eq!(is_held_for(1), 1);
    project.ok(&format!("start --assume-dead {}", HOSTS[1]));
    assert_eq!(until_relaunched(&project, 2, &ranks)["nodes"][1], HOSTS[2]);
    assert_eq!(project.events("ended")[0]["end"]["failure"]["node"], HOSTS[1]);

    cluster.boot(&[1]);
    let ranks = rank_pids(&project.until_step(17));
    let heal = cluster.cut_off(0);
    assert_eq!(is_held_for(0), 2);
    eventually("the other node's end", || (!is_alive(ranks[1])).then_some(()));
    assert!(is_alive(ranks[0]) && project.status()["attempt"] == 2);
    heal();
    until_relaunched(&project, 3, &ranks);
    let ranks = rank_pids(&project.until_step(22));

    // Cut only the network. The host's shim is still reachable through the shared folders, and ends its job.
    let host = HOSTS.iter().position(|host| project.status()["nodes"][1] == *host).unwrap();
    cluster.plug(host, false);
    assert_ne!(until_relaunched(&project, 4, &ranks)["nodes"][1], HOSTS[host]);
    project.ok("wait");
    assert_eq!(&losses(&project.ok("logs").stdout), uninterrupted(false));
}

#[test]
fn slurm_as_root_saves_on_preemption_and_on_a_requeue() {
    let project = unattended(Runtime::Slurm);
    let slurm = |line: &str| project.cluster().slurm(line);
    let ranks = rank_pids(&project.start_training());
    slurm("sbatch --partition=urgent --nodes=2 --exclusive --wrap true");
    let ranks = rank_pids(&until_relaunched(&project, 2, &ranks));
    slurm("scontrol requeue $(squeue --noheader --format=%i)");
    until_relaunched(&project, 3, &ranks);
    for ended in &project.events("ended")[..2] {
        let receipt = &ended["end"]["receipt"];
        assert!(receipt["outcome"] == "saved" && receipt["steps_lost"] == 0, "{ended}");
    }
    assert_finishes_with_the_same_losses(&project);
}
