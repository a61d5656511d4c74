//! Tests the behaviour that is specific to one runtime or accelerator. `contract.rs` tests what all runtimes share.

mod accelerators;
mod docker_exec;
mod docker_hosts_as_root;
mod infiniband;
mod ray_as_root;
mod slurm_as_root;

use nix::sys::signal::Signal;
use serde_json::Value;
use toml::toml;

use crate::harness::*;

/// Creates a project that saves every 10 steps and restarts almost immediately.
fn unattended(runtime: Runtime) -> Project {
    let project = Project::scripted(runtime, &["--save-interval=10"]);
    project.restart_at_once();
    project
}

#[test]
fn the_login_shell_does_not_change_the_batch_job_and_what_will_never_start_is_reported() {
    let mut project = Project::scripted(Runtime::Process, &[]);
    let note_the_job =
        "case \"$*\" in *--test-only*) ;; *) echo \"[$SBATCH_CLUSTERS$MASTER_ADDR$SBATCH_QOS]\" >queued ;; esac";
    project.script_a_tool("sbatch", &format!("cd '{}'; {note_the_job}", project.dir.display()));
    project.script_a_tool("squeue", &format!("[ ! -e '{}/queued' ] || echo PENDING QOSMinGRES", project.dir.display()));
    project.script_a_tool("scancel", &format!("rm -f '{}/queued'", project.dir.display()));
    project.write("cgroup.conf", "# SignalChildrenProcesses=no\nSignalChildrenProcesses = Yes\n");
    let conf = project.dir.join("slurm.conf").display().to_string();
    let stray = [("SBATCH_CLUSTERS", "b"), ("MASTER_ADDR", "localhost"), ("SBATCH_QOS", "kept"), ("SLURM_CONF", &conf)];
    project.env.extend(stray.map(|(name, value)| (name.to_owned(), value.to_owned())));
    project.set("[slurm]").ok("start").says("SignalChildrenProcesses=yes");
    assert_eq!(project.lines("queued"), ["[kept]"]);
    project.until("the reason", |status| status.to_string().contains("will not start the job by itself (QOSMinGRES)"));
    project.ok("kill");
}

#[test]
fn a_step_that_slurm_holds_shows_why() {
    let mut project = Project::scripted(Runtime::Process, &[]);
    project.script_a_tool("sbatch", "true");
    project.script_a_tool("squeue", &format!("[ -e '{}/gone' ] || echo PENDING JobHeldAdmin", project.dir.display()));
    project.script_a_tool("scancel", &format!("touch '{}/gone'", project.dir.display()));
    let prepare = project.set("prepare = [{ name = 'convert', command = ['true'] }]\n[slurm]").spawn("prepare");
    prepare.until_it_says("by itself (JobHeldAdmin)");
    send(prepare.pid(), Signal::SIGINT);
    prepare.finish().exits(1);
    assert!(project.exists("gone"));
}
