//! Tests how `check` examines the machine. A script fakes `nvidia-smi`, since test machines have no GPU.

use std::os::unix::fs::symlink;

use super::*;
use crate::harness::Runtime::Docker;

const HEALTHY: &str = "0, GPU-aa, 4, 0\n1, GPU-bb, 4, 0";

fn with_gpus(gpus: &str, processes: &str, remapped: &str) -> Project {
    let answers = [("gpu", gpus), ("compute-apps", processes), ("remapped-rows", remapped)];
    with_nvidia_smi(&format!(
        "case $1 in {} esac",
        answers.map(|(query, answer)| format!("--query-{query}=*) echo '{answer}';;")).concat()
    ))
}

fn with_nvidia_smi(script: &str) -> Project {
    let mut project = Project::scripted(Process, &["--steps=2"]);
    project.script_a_tool("nvidia-smi", script);
    project
}

#[test]
fn gpus_must_be_there_healthy_and_free() {
    with_gpus(HEALTHY, "", "GPU-aa, No, No").ok("check").says("No problems were found");
    with_gpus("Copyright A, B, C, D\n0, GPU-aa, 4, [N/A]", "", "").run("check").exits(1).says("the job gets 1 GPU");
    with_gpus(HEALTHY, "", "").run("check --set job.env.CUDA_VISIBLE_DEVICES=1,2").exits(1).says("there is no GPU 2");
    let mut passing = with_gpus(HEALTHY, "", "");
    passing.env.push(("CUDA_VISIBLE_DEVICES".to_owned(), "1,2".to_owned()));
    passing.set("job.env.CUDA_VISIBLE_DEVICES = '0,1'").ok("check");
    passing.set("job.pass_env = ['CUDA_VISIBLE_DEVICES']").run("check").exits(1).says("there is no GPU 2");
    let sick = with_gpus("0, GPU-aa, 4, 3\n1, GPU-bb, 4, 0\n2, GPU-cc, 90000, 9", "", "GPU-bb, No, Yes");
    sick.run("check")
        .exits(1)
        .says("GPU 0 has had 3 uncorrected")
        .says("GPU 1 has run out of spare memory rows")
        .says("Found 1 problem.");
    with_nvidia_smi("echo Driver/library version mismatch; exit 18").run("start").exits(1).says("version mismatch");

    let busy = with_gpus("0, GPU-aa, 4, 0\n1, GPU-bb, 70000, 0", &format!("GPU-bb, {}", std::process::id()), "");
    busy.run("start").exits(1).says("GPU 1 has 70000 MiB in use").says(&format!("(pid {}", std::process::id()));
    busy.ok("start --foreground --ignore-other-jobs").says("warning: GPU 1");
}

#[test]
fn slow_an_nvidia_smi_that_hangs_is_a_finding() {
    with_nvidia_smi("exec sleep 1000").run("check").exits(1).says("has not answered in 30 seconds");
}

#[test]
fn a_port_that_is_taken_is_named_with_its_holder() {
    let (project, listener) = (Project::scripted(Process, &[]), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.local_addr().unwrap().port();
    project.set(&format!("job.torchrun_args = ['--master_port', '{port}']"));
    project.run("check").exits(1).says(&format!("port {port} is taken")).says(&format!("(pid {}", std::process::id()));
}

#[test]
fn docker_paths_room_and_rights_are_those_of_the_container() {
    let (project, outside) = (Project::scripted(Docker, &[]), Project::empty(Docker, "outside"));
    outside.write("recipe.py", "");
    symlink(outside.dir.join("recipe.py"), project.dir.join("linked.py")).unwrap();
    project.set(&format!(
        "[job]\nscript = 'linked.py'\npython = 'no-python'\nargs = ['--vocab={}']",
        outside.dir.display()
    ));
    project.set("[docker]\nipc = 'private'\nuser = '12345'");
    let report = project.run("check --json").exits(1).json();
    let said = |list: &str, text: &str| {
        report[list].as_array().unwrap().iter().any(|finding| finding.as_str().unwrap().contains(text))
    };
    assert!(
        ["linked.py; add it", "Permission denied", "64.0 MiB of shared memory", "no `no-python`"]
            .iter()
            .all(|text| said("problems", text)),
        "{report:#}"
    );
    assert!(said("warnings", "outside; add it") && project.files_in("ckpt").is_empty(), "{report:#}");
    project.assert_nothing_left();
}

#[test]
fn docker_data_behind_a_link_is_mounted() {
    let (project, outside) = (Project::scripted(Docker, &["--steps=2", "--tag={{data.blend}}"]), with_tokenizer());
    index(&outside, "a", &["text"]);
    symlink(&outside.dir, project.dir.join("data")).unwrap();
    project.set("[data]\nprefixes = ['data/a_text_document']\ntokenizer = 'data/tokenizer'");
    project
        .wrap("cat data/a_text_document.bin data/tokenizer/* >/dev/null && $TORCHRUN $JOB \"$@\"")
        .ok("start --foreground");
}

#[test]
fn as_root_a_checkpoint_disk_that_takes_no_write_is_found() {
    let project = Project::scripted(Process, &[]);
    let _disk = SmallDisk::mount(project.dir.join("ckpt"), "size=4k");
    project.run("check").exits(1).says("No space left on device");
}

#[test]
fn beside_its_own_live_run_it_finds_nothing_and_disturbs_nothing() {
    let mut project = with_gpus(HEALTHY, "", "");
    project.ok("start -- --steps=1000000");
    let ranks = rank_pids(&project.until_step(2));
    project.script_a_tool("nvidia-smi", &project.read("bin/nvidia-smi").replace(", 4,", ", 70000,"));
    project.ok("check");
    assert_eq!(rank_pids(&project.until_step(project.trained() + 2)), ranks);
    project.ok("restart");
}
