//! Finds the ranks among a job's processes, and distinguishes them from the launcher, wrapper shells and workers.
//!
//! The stop signal must reach a rank itself, because a launcher such as torchrun would kill the ranks without a save.
//! The shim compiles this file too, so it uses only the standard library.

use std::path::PathBuf;

use super::protocol::{ProbeReport, Survey};
use crate::sys::procfs::{Process, ProcessTable};

const LAUNCHERS: [&str; 4] = ["torchrun", "torch.distributed.run", "torch.distributed.launch", "ft_launcher"];
const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "busybox"];

/// Programs that start a job somewhere else. The job's processes are not their descendants, and a signal to one of
/// these programs reaches torchrun or nothing.
const CLIENTS: [&str; 7] = ["docker", "podman", "nerdctl", "kubectl", "ssh", "srun", "sbatch"];

fn is_client(process: &Process) -> bool {
    CLIENTS.contains(&process.comm.as_str())
}

/// Whether the process is a launcher of ranks, such as torchrun.
pub fn is_launcher(process: &Process) -> bool {
    runs_a_launcher(&process.arguments()) && is_python(process)
}

/// Whether a Python command line runs a launcher. Only the script or module counts, so `python train.py --launcher
/// torchrun` does not.
fn runs_a_launcher(arguments: &[String]) -> bool {
    let mut rest = arguments.iter().skip(1);
    while let Some(argument) = rest.next() {
        match argument.as_str() {
            "-c" => return false,
            // These options take a value.
            "-W" | "-X" => {
                rest.next();
            }
            // The module follows as the next argument, unless it is joined to the option.
            "-m" => {}
            option if option.starts_with('-') && !option.starts_with("-m") => {}
            program => return LAUNCHERS.contains(&base_name(program.strip_prefix("-m").unwrap_or(program))),
        }
    }
    false
}

pub fn is_python(process: &Process) -> bool {
    program_name(process).starts_with("python")
}

fn program_name(process: &Process) -> String {
    // Other users cannot read `exe`, so the command line is the fallback. `comm` is unreliable, since torch changes it.
    let exe = process.link("exe").map(|exe| exe.to_string_lossy().trim_end_matches(" (deleted)").to_owned());
    base_name(&exe.or_else(|| process.arguments().into_iter().next()).unwrap_or_default()).to_owned()
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Finds the launcher and the ranks among `members`, which are the processes of one job.
pub fn survey(table: &ProcessTable, members: &[&Process], probe: &ProbeReport) -> Survey {
    let launchers: Vec<&Process> = members.iter().copied().filter(|process| is_launcher(process)).collect();
    // A scheduler may have set a rank's variables for the launcher too, and for the shells above it.
    let ranked: Vec<&Process> = members
        .iter()
        .copied()
        .filter(|process| rank_of(process, probe).is_some() && !is_at_or_above_any(table, process, &launchers))
        .collect();

    // Workers inherit their rank's variables, so each rank is the family of a topmost process that has them.
    let mut candidates: Vec<(u32, &Process)> = Vec::new();
    for leader in topmost(table, &ranked) {
        let family = table.with_descendants(&[leader.id]);
        if let Some(rank) = rank_of(leader, probe)
            && let Some(trainer) = find_trainer(table, &family, probe)
        {
            candidates.push((rank, trainer));
        }
    }

    // With no launcher and no rank variables, the job is either a single process or runs elsewhere through a client.
    let mut client = None;
    if ranked.is_empty() && launchers.is_empty() {
        if !members.iter().any(|process| is_armed(process, probe)) {
            client = members.iter().find(|process| is_client(process));
        }
        if client.is_none()
            && let Some(trainer) = find_trainer(table, members, probe)
        {
            candidates.push((0, trainer));
        }
    }

    // A daemon that a rank has left behind has the rank's number too. Prefer the process below a launcher, and then the
    // oldest one.
    candidates.sort_by_key(|(rank, process)| {
        (*rank, !is_below_any(table, process, &launchers), process.id.start, process.id.pid)
    });
    candidates.dedup_by_key(|(rank, _)| *rank);

    Survey {
        client: client.map(|client| client.comm.clone()),
        launcher: topmost(table, &launchers).iter().map(|launcher| launcher.id).min_by_key(|id| (id.start, id.pid)),
        ranks: candidates.into_iter().map(|(rank, process)| (rank, process.id)).collect(),
    }
}

/// Returns the global rank that a process's environment gives it.
fn rank_of(process: &Process, probe: &ProbeReport) -> Option<u32> {
    match process.variable("LOCAL_RANK") {
        Some(local_rank) => process.variable("RANK").unwrap_or(local_rank).parse().ok(),
        // `setproctitle` wipes the environment that /proc shows, but the probe has reported the rank before that.
        None => probe.of(process.id.pid)?.rank,
    }
}

fn is_armed(process: &Process, probe: &ProbeReport) -> bool {
    probe.of(process.id.pid).is_some_and(|probed| !probed.armed.is_empty())
}

/// Returns the processes of `group` that have no ancestor in `group`.
fn topmost<'a>(table: &ProcessTable, group: &[&'a Process]) -> Vec<&'a Process> {
    group.iter().copied().filter(|process| !is_below_any(table, process, group)).collect()
}

fn is_below_any(table: &ProcessTable, process: &Process, group: &[&Process]) -> bool {
    table.ancestors(process).any(|ancestor| group.iter().any(|member| member.id == ancestor.id))
}

fn is_at_or_above_any(table: &ProcessTable, process: &Process, group: &[&Process]) -> bool {
    group.iter().any(|member| member.id == process.id || is_below_any(table, member, &[process]))
}

/// Picks the process that trains from among the processes of one rank. It prefers a process that is armed, then a
/// Python process, and then any process that is not a shell.
fn find_trainer<'a>(table: &ProcessTable, family: &[&'a Process], probe: &ProbeReport) -> Option<&'a Process> {
    best_trainer(table, family, |process| is_armed(process, probe))
        .or_else(|| best_trainer(table, family, is_python))
        .or_else(|| best_trainer(table, family, |process| !SHELLS.contains(&program_name(process).as_str())))
}

/// Picks the topmost process that `qualifies`. Of several, the one with the most memory is the trainer, and the others
/// are helpers such as a log filter or a monitor.
fn best_trainer<'a>(
    table: &ProcessTable,
    family: &[&'a Process],
    qualifies: impl Fn(&Process) -> bool,
) -> Option<&'a Process> {
    let qualified: Vec<&Process> =
        family.iter().copied().filter(|process| could_train(process) && qualifies(process)).collect();
    topmost(table, &qualified).into_iter().max_by_key(|process| process.resident_pages)
}

/// Rules out processes that can be mistaken for a trainer: workers, which become topmost when their rank dies, clients,
/// and a launcher, even one that is exiting and has lost its command line.
fn could_train(process: &Process) -> bool {
    let arguments = process.arguments();
    let is_spawned_worker = arguments.iter().any(|word| word.starts_with("from multiprocessing."));
    !(process.is_fork_without_exec
        || process.is_exiting
        || arguments.is_empty()
        || is_spawned_worker
        || is_client(process)
        || runs_a_launcher(&arguments))
}

/// Lists the files that `writer`'s stdout reaches. It follows a shell pipeline to its end, and includes the files that
/// each `tee` on the way writes.
pub fn output_files(table: &ProcessTable, writer: &Process) -> Vec<PathBuf> {
    const MAX_PIPELINE_LENGTH: usize = 8;
    let pipeline = std::iter::successors(table.get(writer.id.pid), |stage| next_in_pipeline(table, stage));
    let mut files = Vec::new();
    for stage in pipeline.take(MAX_PIPELINE_LENGTH) {
        if stage.comm == "tee" {
            // `tee` also has the script's own stderr open, which is not one of its outputs.
            let stderr = stage.link("fd/2");
            files.extend(stage.files_being_written().into_iter().filter(|file| Some(file) != stderr.as_ref()));
        }
        if let Some(stdout) = stage.link("fd/1") {
            files.push(stdout);
        }
    }
    // Pipes and sockets have names such as `pipe:[123]`.
    files.retain(|file| file.is_absolute());
    files
}

/// Returns the process whose stdin is the pipe that is `writer`'s stdout.
fn next_in_pipeline<'a>(table: &'a ProcessTable, writer: &Process) -> Option<&'a Process> {
    let pipe = writer.link("fd/1").filter(|output| output.to_string_lossy().starts_with("pipe:"))?;
    table.all().find(|reader| reader.link("fd/0").as_ref() == Some(&pipe))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_program_makes_a_launcher() {
        let launches = |line: &str| runs_a_launcher(&line.split(' ').map(String::from).collect::<Vec<_>>());
        assert!(launches("/opt/venv/bin/python /opt/venv/bin/torchrun --nproc-per-node=8 a.py"));
        assert!(launches("python -u -W ignore -m torch.distributed.run a.py"));
        assert!(launches("python -mtorch.distributed.run a.py"));
        assert!(!launches("python -u train.py --launcher torchrun"));
        assert!(!launches("python -c torchrun"));
    }
}
