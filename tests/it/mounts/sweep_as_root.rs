//! The fault sweep: it tests combinations of a kind of file, a call, a fault and a phase of the run, and checks the
//! same invariants in each.
//!
//! Each phase first runs with no fault, to find which calls touch which files. The cases are sampled from those.
//! `SWEEP_COUNT`, `SWEEP_SEED` and `SWEEP_AT_ONCE` control the sample, and `SWEEP_CASE` names cases to run instead.
#![expect(clippy::print_stderr, reason = "with --nocapture it shows how far a long sweep is")]

mod cases;
mod invariants;
mod trial;

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use cases::{Case, PHASES};
use trial::Trial;

/// The variable that passes the template run to a child process, which runs a single case.
const TEMPLATE: &str = "SWEEP_TEMPLATE";
const FIRED: &str = "faults met: ";
/// The script that runs one case. The shell stays as PID 1 to reap orphans, and trainctl's host-local records go to a
/// private tmpfs.
const HOST: &str = r#"mkdir -p -m 700 /var/tmp/trainctl-0 && mount -t tmpfs -o mode=700 host /var/tmp/trainctl-0 &&
    "$0" --exact mounts::sweep_as_root::a_seeded_sample_keeps_the_promises --nocapture; exit $?"#;

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |number| number.parse().unwrap())
}

fn each<T: Sync, R: Send>(items: &[T], at_once: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (queue, results) = (Mutex::new(items.iter().enumerate()), Mutex::new(BTreeMap::new()));
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|threads| {
        for _ in 0..at_once {
            threads.spawn(|| {
                while let Some((index, item)) = next() {
                    let result = work(item);
                    results.lock().unwrap().insert(index, result);
                }
            });
        }
    });
    results.into_inner().unwrap().into_values().collect()
}

/// Runs one case, and returns how many faults were injected or why the case failed. The case gets its own pid and mount
/// namespaces, because trainctl would otherwise spend most of its time scanning the other cases' processes and mounts.
fn run_apart(template: &Path, case: &Case) -> Result<u64, String> {
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", HOST]);
    command.arg(env::current_exe().unwrap()).env(TEMPLATE, template).env("SWEEP_CASE", case.to_string());
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    let fired = said.lines().find_map(|line| line.strip_prefix(FIRED)?.parse().ok());
    if let Some(fired) = fired
        && output.status.success()
    {
        eprintln!("held: {case}, with {fired} faults");
        return Ok(fired);
    }
    eprintln!("FAILED: {case}\n{said}");
    Err(said.lines().skip_while(|line| !line.contains("panicked")).nth(1).unwrap_or("see above").to_owned())
}

fn sweep(count: usize, seed: usize) {
    let template = trial::template();
    let named = env::var("SWEEP_CASE").ok();
    let cases: Vec<Case> = match &named {
        Some(names) => names.split(',').map(Case::named).collect(),
        None => {
            let possible = cases::possible(each(&PHASES, PHASES.len(), |phase| Trial::census(&template.dir, *phase)));
            eprintln!("{} combinations can occur", possible.len());
            cases::draw(&possible, setting("SWEEP_COUNT", count), setting("SWEEP_SEED", seed) as u64)
        }
    };
    let results = each(&cases, setting("SWEEP_AT_ONCE", 20), |case| run_apart(&template.dir, case));
    let fired = results.iter().filter(|result| result.as_ref().is_ok_and(|fired| *fired > 0)).count();
    let failures: Vec<String> = (cases.iter().zip(&results))
        .filter_map(|(case, result)| Some((case, result.as_ref().err()?)))
        .map(|(case, why)| format!("SWEEP_CASE={case} scripts/test sweep_as_root\n    {why}"))
        .collect();
    let (broken, idle) = (failures.len(), cases.len() - failures.len() - fired);
    eprintln!("{} cases: {fired} held under their fault, {idle} never met it, {broken} failed", cases.len());
    assert!(failures.is_empty(), "{broken} of {} cases failed:\n{}", cases.len(), failures.join("\n"));
    assert!(named.is_some() || fired * 2 > cases.len(), "only {fired} of {} cases met their fault", cases.len());
}

#[test]
fn a_seeded_sample_keeps_the_promises() {
    let Some(template) = env::var_os(TEMPLATE) else { return sweep(40, 1) };
    eprintln!("{FIRED}{}", Trial::run(template.as_ref(), &Case::named(&env::var("SWEEP_CASE").unwrap())));
}

#[test]
fn slow_a_larger_sample_keeps_the_promises() {
    sweep(300, 2);
}
