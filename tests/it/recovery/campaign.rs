//! Tests a seeded sequence of faults on a running job. `scripts/fault-campaign` runs a much longer one.
//!
//! After each fault, it checks that no good checkpoint was lost, that two jobs never ran at once, that nothing remains
//! of an ended attempt, and that a healthy job was not killed. At the end, every step must have been trained with the
//! learning rate and the skips that trainctl reports.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::Signal;

use super::*;

const STALL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Victim {
    Rank,
    Torchrun,
    Shim,
    Supervisor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill(Victim),
    Freeze(Victim),
    KillRankAndSupervisor,
    Stop,
    StopAndKillRank,
    Prune,
    DamageTheNewest,
    FillTheDisk,
    /// A request to the job, and a kill at some moment while it is being carried out.
    Steer(Option<Victim>),
}

const FAULTS: [Fault; 17] = {
    use {Fault::*, Victim::*};
    [
        Kill(Rank),
        Kill(Torchrun),
        Kill(Shim),
        Kill(Supervisor),
        Freeze(Rank),
        Freeze(Torchrun),
        Freeze(Shim),
        Freeze(Supervisor),
        KillRankAndSupervisor,
        Stop,
        StopAndKillRank,
        Prune,
        DamageTheNewest,
        FillTheDisk,
        Steer(None),
        Steer(Some(Rank)),
        Steer(Some(Supervisor)),
    ]
};

struct Campaign {
    /// Declared before `project`, so that it is unmounted before the project's folder is removed.
    _disk: SmallDisk,
    project: Project,
    random: Rng,
    /// The newest checkpoint that was good, and has not been damaged.
    safe: u64,
}

impl Campaign {
    /// Waits until the run is training, has a supervisor and has saved a new checkpoint.
    fn until_healthy(&mut self) -> Value {
        let since = self.project.status()["checkpoint_step"].as_u64().unwrap_or(0).max(self.safe);
        let status = self.project.until("health", |status| {
            let saved = status["checkpoint_step"].as_u64() > Some(since + 10);
            saved && status["state"] == "training" && rank_pids(status).len() == 2 && status["supervisor_pid"].is_u64()
        });
        self.safe = status["checkpoint_step"].as_u64().unwrap();
        status
    }

    fn until_replaced(&self, before: &Value) {
        self.project.until("another attempt", |status| status["attempt"].as_u64() > before["attempt"].as_u64());
    }

    fn pause(&mut self, most_millis: u64) {
        std::thread::sleep(Duration::from_millis(self.random.u64(..most_millis)));
    }

    fn start(&self) {
        // The stop may have restarted the supervisor, which may already have launched the job.
        assert!(matches!(self.project.run("start").code, Some(0 | 3)));
    }

    /// Injects a fault, and returns whether the job is expected to survive it.
    fn inject(&mut self, fault: Fault, status: &Value) -> bool {
        let ranks = rank_pids(status);
        let torchrun = parent_of(ranks[0]);
        let any_rank = ranks[self.random.usize(..2)];
        let pid = |victim| match victim {
            Victim::Rank => any_rank,
            Victim::Torchrun => torchrun,
            Victim::Shim => {
                Some(parent_of(torchrun)).filter(|pid| command_line(*pid).contains("trainctl-shim")).unwrap_or(0)
            }
            Victim::Supervisor => status["supervisor_pid"].as_u64().unwrap(),
        };
        let signal =
            |victim, signal| Some(pid(victim)).filter(|pid| *pid != 0).into_iter().for_each(|pid| send(pid, signal));
        self.pause(250);
        match fault {
            Fault::Kill(Victim::Shim) if self.project.runtime == Process => signal(Victim::Shim, Signal::SIGKILL),
            Fault::Kill(Victim::Supervisor) => {
                self.project.kill_supervisor();
                self.project.ok("start").says("Adopted");
            }
            Fault::Kill(victim) => {
                signal(victim, Signal::SIGKILL);
                self.until_replaced(status);
                return false;
            }
            // Only the first of the scripted ranks trains.
            Fault::Freeze(Victim::Rank) => {
                send(ranks[0], Signal::SIGSTOP);
                self.until_replaced(status);
                return false;
            }
            Fault::Freeze(victim) => {
                let (frozen, limit) =
                    (Instant::now(), if self.random.bool() { STALL_TIMEOUT * 3 / 2 } else { STALL_TIMEOUT / 8 });
                signal(victim, Signal::SIGSTOP);
                eventually("the thaw", || (frozen.elapsed() > limit).then_some(()));
                signal(victim, Signal::SIGCONT);
            }
            Fault::Prune => {
                drop([self.project.spawn("prune"), self.project.spawn("prune")].map(|prune| prune.finish().exits(0)))
            }
            Fault::KillRankAndSupervisor => {
                send(any_rank, Signal::SIGKILL);
                self.pause(200);
                self.project.kill_supervisor();
                self.start();
                self.until_replaced(status);
                return false;
            }
            Fault::Stop | Fault::StopAndKillRank => {
                let (trained, stop) = (self.project.trained(), self.project.spawn("graceful-stop --json"));
                if fault == Fault::StopAndKillRank {
                    self.pause(100);
                    send(any_rank, Signal::SIGKILL);
                }
                let receipt = stop.finish().json();
                if fault == Fault::Stop
                    || receipt["outcome"] == "saved" && self.project.status()["attempt"] == status["attempt"]
                {
                    self.safe = saved_step(&self.project, &receipt);
                    assert!(self.safe >= trained, "{receipt}");
                }
                self.project.assert_nothing_left();
                self.project.ok("start");
                return false;
            }
            Fault::DamageTheNewest => {
                self.project.ok("kill");
                self.project.until_at_rest();
                let good = self.project.checkpoints().into_iter().filter(|row| row["health"] == "complete");
                let good: Vec<u64> = good.map(|row| row["step"].as_u64().unwrap()).collect();
                let [.., before, newest] = good[..] else { panic!("too few checkpoints are kept: {good:?}") };
                assert!(newest >= self.safe);
                self.project.ok(&format!("checkpoints verify --deep {newest}"));
                if self.random.bool() {
                    self.project.rot(newest);
                } else {
                    fs::write(self.project.largest_shard(newest), "short").unwrap();
                }
                self.safe = before;
                self.project.ok("start").says(&format!("resuming from step {before}"));
                return false;
            }
            Fault::Steer(victim) => {
                let trained = self.project.trained();
                let first = trained + self.random.u64(40..80);
                let scale = format!("lr --scale {}", self.random.choice([0.25, 0.5, 1.0]).unwrap());
                let commands = [scale, format!("skip {first}-{}", first + 5), "save --json".to_owned()];
                let [lr, skip, save] = commands.map(|command| self.project.spawn(&command));
                self.pause(400);
                match victim {
                    Some(Victim::Supervisor) => self.project.kill_supervisor(),
                    Some(victim) => signal(victim, Signal::SIGKILL),
                    None => {}
                }
                lr.finish().exits(0);
                // On a busy machine the job may have reached these steps before the command has looked.
                assert!(matches!(skip.finish().code, Some(0 | 3)));
                let save = save.finish();
                if victim == Some(Victim::Rank) {
                    self.until_replaced(status);
                    return false;
                }
                assert!(save.exits(0).json()["step"].as_u64() >= Some(trained));
                self.start();
            }
            Fault::FillTheDisk => {
                let filler = self.project.dir.join("disk/filler");
                // Keep filling the disk, since pruning frees space.
                eventually("the run to give up", || {
                    let _ = fs::OpenOptions::new()
                        .create(true)
                        .append(true)
                        .open(&filler)
                        .map(|mut file| std::io::copy(&mut std::io::repeat(0), &mut file));
                    ["failed", "stopped"].contains(&self.project.status()["state"].as_str()?).then_some(())
                });
                assert_eq!(self.project.status()["failure"]["class"], "disk_full");
                self.project.until_at_rest();
                fs::remove_file(filler).unwrap();
                self.project.ok("start");
                return false;
            }
        }
        true
    }

    fn one_fault(&mut self, fault: Fault, before: &Value) -> Value {
        let (ranks, launches) = (rank_pids(before), self.project.lines("launches").len());
        // A long campaign goes through all of the machine's pids in about a minute.
        let job = [ranks[0], ranks[1], parent_of(ranks[0])].map(|pid| (pid, running_since(pid).unwrap()));
        let survives = self.inject(fault, before);
        let safe = self.safe;
        let after = self.until_healthy();
        assert_eq!(job.map(|(pid, since)| running_since(pid) == Some(since)), [survives; 3], "after {fault:?}");
        let resumed = self.project.lines("launches").split_off(launches);
        assert!(
            resumed.iter().all(|step| step.parse::<u64>().unwrap() >= safe),
            "after {fault:?}, {resumed:?} are before {safe}"
        );
        assert!(!self.project.exists("two-jobs"), "after {fault:?}");
        let trainers =
            self.project.processes().into_iter().map(command_line).filter(|line| line.contains(" -u trainer.py"));
        assert!(trainers.count() <= 4, "after {fault:?}, there is more than two ranks and their workers");
        after
    }
}

/// Puts several runs through their faults at the same time, since each of them mostly waits.
fn campaign(runtime: Runtime, seed: u64) {
    let number = |name, default| std::env::var(name).map_or(default, |number: String| number.parse().unwrap());
    let (rounds, first_seed) = (number("CAMPAIGN_ROUNDS", 1), number("CAMPAIGN_SEED", 0) * 1000 + seed);
    std::thread::scope(|scope| {
        for run in 0..number("CAMPAIGN_RUNS", 1) {
            scope.spawn(move || one_run(runtime, rounds, first_seed + 2 * run));
        }
    });
}

#[expect(clippy::print_stderr, reason = "the script shows what was injected")]
fn one_run(runtime: Runtime, rounds: u64, seed: u64) {
    let project = unattended(runtime, &["--save-time=0.05", "--steerable"]);
    let _disk = SmallDisk::mount(project.dir.join("disk"), "size=8m");
    std::os::unix::fs::symlink("disk/ckpt", project.dir.join("ckpt")).unwrap();
    project.configure(toml! {
        checkpoints = { dir = "disk/ckpt", keep_last = 3 }
        watchdog = { stall_timeout = (format!("{}s", STALL_TIMEOUT.as_secs())), floor = "4s" }
        stop.timeout = "1m"
    });
    project.ok("start");
    let mut campaign = Campaign { _disk, project, random: Rng::with_seed(seed), safe: 0 };
    let (mut status, mut injected) = (campaign.until_healthy(), BTreeMap::<Fault, u32>::new());
    for _ in 0..rounds {
        let mut faults = FAULTS;
        campaign.random.shuffle(&mut faults);
        for fault in faults {
            status = campaign.one_fault(fault, &status);
            *injected.entry(fault).or_default() += 1;
        }
    }
    campaign.project.ok("graceful-stop");
    campaign.project.assert_nothing_left();
    campaign.project.assert_trained_as_reported();
    let hangs = classes(&campaign.project).into_iter().filter(|class| class == "hang").count();
    assert_eq!(hangs, injected[&Fault::Freeze(Victim::Rank)] as usize, "a healthy job was taken for a hung one");
    eprintln!("{runtime:?}, seed {seed}: {} faults", injected.values().sum::<u32>());
}

#[test]
fn as_root_on_processes() {
    campaign(Process, 1);
}

#[test]
fn slow_as_root_in_docker() {
    campaign(Docker, 2);
}
