//! Tests InfiniBand support, with a fake device node and a fake folder in `/sys`.

use super::*;

#[test]
fn a_job_with_a_rendezvous_of_its_own_is_warned_about_tcp_in_docker() {
    let mut project = Project::scripted(Runtime::Docker, &[]);
    project.script_a_tool("mthreads-gmi", "true");
    project.write("class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n");
    project.set("job.accelerator = 'mthreads'\ndocker = { gpus = 'all', mounts = ['/usr:ro', 'class:/sys/class:ro'] }");
    assert!(!project.ok("check").stdout.contains("TCP"));
    project.set("job.torchrun_args = ['--nnodes=2']\njob.env.MCCL_IB_HCA = 'none'");
    project.ok("check").says("MCCL would fall back to TCP");
    project.write("class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n");
    project.run("check --set job.env.MCCL_NET=IB").exits(1).says("no InfiniBand port is active");
    assert!(!project.ok("check --set job.env.MCCL_NET=Socket").stdout.contains("TCP"));
}

/// Moore Threads devices are requested by an environment variable, so an engine with no GPU accepts this job.
#[test]
fn slow_docker_hosts_as_root_get_infiniband_where_they_have_it_and_the_others_are_named() {
    let project = Project::scripted(Runtime::Hosts, &[]);
    let cluster = project.cluster();
    std::fs::create_dir(cluster.home(2)).unwrap();
    std::fs::write(cluster.home(2).join("has-infiniband"), "").unwrap();
    cluster.boot(&[2]);
    project.write("class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n");
    project.write("tools/libibverbs.so.1", "");
    let tools = project.dir.join("tools").display().to_string();
    std::os::unix::fs::symlink("/usr/bin/true", format!("{tools}/mthreads-gmi")).unwrap();
    project.configure(toml! {
        job = { accelerator = "mthreads", env = { PATH = (format!("{tools}:/usr/bin")), LD_LIBRARY_PATH = tools } }
        docker = { gpus = "all", hosts = [(HOSTS[2]), (HOSTS[0])], mounts = ["/usr:ro", "class:/sys/class:ro"] }
    });
    let warnings = project.ok("check --json").json()["warnings"].clone();
    let of_tcp: Vec<&str> = warnings
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str)
        .filter(|warning| warning.contains("TCP"))
        .collect();
    let is_named = |warning: &str| warning.starts_with(&format!("node {}: ", HOSTS[0])) && warning.contains("uverbs");
    assert!(of_tcp.len() == 1 && is_named(of_tcp[0]), "{warnings:#}");

    project.ok("start --dry-run").says("--device /dev/infiniband").says("goes without it");
    project.wrap("ls /dev/infiniband >seen-$NODE_RANK; $TORCHRUN $JOB \"$@\"").ok("start").says("fall back to TCP");
    project.until_step(3);
    assert_eq!((project.read("seen-0"), project.read("seen-1")), ("uverbs0\n".to_owned(), String::new()));
    project.ok("graceful-stop");
    project.assert_nothing_left();
}
