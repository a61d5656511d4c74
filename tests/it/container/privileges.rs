//! Tests the config keys that give a container more privileges, and the check that asks for one of them.

use super::*;

#[test]
fn docker_gets_capabilities_groups_and_a_seccomp_profile() {
    let project = Project::scripted(Docker, &[]);
    let no_folders = json!({ "names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO" });
    project.write("profile.json", json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [no_folders] }).to_string());
    project
        .wrap("id -G; grep -E 'CapEff|NoNewPrivs' /proc/self/status; readlink /proc/self/ns/uts; mkdir /tmp/a; true");
    project.configure(toml! {
        [docker]
        cap_add = ["SYS_NICE"]
        security_opt = ["seccomp=profile.json", "no-new-privileges"]
        group_add = ["4321"]
        uts = "host"
    });
    project.ok("start --foreground");
    let hosts = std::fs::read_link("/proc/self/ns/uts").unwrap().display().to_string();
    let log = project.ok("logs").says(" 4321\n").says("NoNewPrivs:\t1").says(&hosts).says("not permitted").stdout;
    let capabilities = u64::from_str_radix(&log.split_once("CapEff:\t").unwrap().1[..16], 16).unwrap();
    assert_eq!(capabilities >> 23 & 1, 1, "{log}");

    let line = project.ok("start --dry-run");
    line.says("--cap-add SYS_NICE").says("seccomp=profile.json").says("--group-add 4321").says("--uts host");
    for (key, fix) in [
        ("cap_add=['SYS_NONE']", "correct docker.cap_add"),
        ("security_opt=['secomp=unconfined']", "correct docker.security_opt"),
        ("security_opt=['seccomp=gone.json']", "gone.json, the seccomp profile"),
        ("group_add=['nobody-here']", "docker.group_add as numbers"),
    ] {
        project.run(&format!("check --set docker.{key}")).exits(1).says(fix);
    }
    project.run("check --set docker.uts=private").exits(2).says("docker.uts");
    project.assert_nothing_left();
}

#[test]
fn docker_must_allow_pidfd_getfd_for_background_saves_of_expandable_segments() {
    let project = Project::scripted(Docker, &[]);
    let check = |options: &str, status: i32| project.run(format!("check --json {options}").trim()).exits(status).json();
    let is_silent = |options: &str| check(options, 0)["warnings"] == json!([]);
    assert!(is_silent("-- checkpoint.async_save=true"));

    project.set("job.env.PYTORCH_CUDA_ALLOC_CONF = 'expandable_segments:True'");
    let problem = check("-- checkpoint.async_save=true", 1)["problems"].to_string();
    assert!(problem.contains("EPERM") && problem.contains("docker.cap_add"), "{problem}");
    assert!(check("", 0)["warnings"][0].as_str().unwrap().starts_with("if the recipe turns async_save on"));
    assert!(is_silent("-- checkpoint.async_save=false"));
    assert!(is_silent("--set docker.cap_add=['SYS_PTRACE'] -- checkpoint.async_save=true"));

    // Here both settings appear only in the recipe.
    project.set("job = { script = 'recipe.py', env.PYTORCH_CUDA_ALLOC_CONF = '' }");
    project.write_a_recipe(
        "os.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'\nconfig.checkpoint.async_save = True",
    );
    assert_eq!(check("--recipe", 1)["problems"].to_string(), problem);
    assert!(is_silent("--recipe --set docker.cap_add=['SYS_PTRACE']"));
}
