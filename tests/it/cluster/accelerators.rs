//! Tests support for Ascend and Moore Threads accelerators, with scripts that fake the vendors' tools.

use super::*;

fn on(accelerator: &str, tool: &str, output: &str) -> Project {
    let mut project = Project::scripted(Runtime::Process, &[]);
    project.script_a_tool(tool, &format!("cat '{}/devices'", project.dir.display()));
    project.write("devices", output);
    project.configure(toml! { job.accelerator = accelerator });
    project
}

fn npu(id: u32, health: &str) -> String {
    format!("| {id}  910B3 | {health} | 97.6  52  0 / 0 |\n| 0 | 0000:C1:00.0 | 0  0 / 0  3525 / 65536 |\n")
}

#[test]
fn npus_are_counted_and_judged_and_the_toolkit_is_sourced() {
    let project = on("ascend", "npu-smi", &npu(0, "OK"));
    project.write("set_env.sh", "export ASCEND_HOME_PATH=/cann");
    project.configure(toml! { job.source = ["set_env.sh"] });
    project.run("check").exits(1).says("the job gets 1 NPU");
    project.write("devices", npu(0, "OK") + &npu(1, "Alarm"));
    project.run("start").exits(1).says("NPU 1 reports its health as Alarm");
    project.write("devices", npu(0, "OK") + &npu(1, "OK"));
    project.run("check --set job.env.HCCL_SOCKET_IFNAME=nonesuch").exits(1).says("HCCL_SOCKET_IFNAME").says("lo");
    project.run("start --set job.source=['gone.sh']").exits(1).says("correct job.source");
    project.wrap("echo $ASCEND_HOME_PATH").ok("start --foreground");
    assert_eq!(project.ok("logs -n 1").stdout, "/cann\n");
}

#[test]
fn a_moore_threads_gpu_that_is_busy_is_refused_and_silence_is_a_warning() {
    let gpu = |id, used| format!("{id}    MTT S5000    |00000000:18:00.0    |0%    {used}MiB(81920MiB)\n");
    let project = on("mthreads", "mthreads-gmi", &(gpu(0, 0) + &gpu(1, 70_000)));
    project.run("check").exits(1).says("GPU 1 has 70000 MiB in use");
    project.write("devices", "");
    project.ok("check").says("mthreads-gmi lists no GPU");
    project.run("check --set job.env.MCCL_SOCKET_IFNAME=nonesuch").exits(1).says("MCCL_SOCKET_IFNAME");
}

#[test]
fn docker_gives_a_container_the_listed_devices_and_privileges() {
    let project = Project::scripted(Runtime::Docker, &[]);
    project.wrap("ls /dev/kmsg; grep CapEff /proc/self/status");
    let has_every_power = || {
        let log = project.ok("logs -n 2").stdout;
        assert!(log.starts_with("/dev/kmsg"), "{log}");
        log.contains("ffffffff")
    };
    project.ok("start --foreground --set docker.devices=['/dev/kmsg']");
    assert!(!has_every_power());
    // An engine that lacks a capability itself cannot start a privileged container.
    let privileged = project.run("start --foreground --set docker.privileged=true --set job.env.AGAIN=1");
    assert!(privileged.stderr.contains("unable to apply caps") || has_every_power(), "{privileged:?}");
}
