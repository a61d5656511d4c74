//! Feeds damaged samples to each of trainctl's own parsers, none of which may panic, overflow or hang.
//!
//! `mutate` makes the damage, and the `.txt` files hold the samples. The damage is seeded, so a failure reproduces.
//! The reader of `.metadata` is fuzzed in its own module, and the files of `.runtime/` in `tests/it/released.rs`.

mod mutate;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::config::{self, CommandLine};
use crate::data::indexed::{self, Dataset, Documents, Dtype, Writer};
use crate::domain::failure::Classifier;
use crate::domain::framework::{self, Progress};
use crate::domain::loss_watch::LossWatch;
use crate::planner;
use crate::report::curve::Curve;
use crate::runtime::accelerator;
use crate::shim::protocol::{ProbeReport, ShimEvent};

/// Runs `parse` on `count` damaged copies of `sample`.
///
/// `parse` returns whether it understood its input. It must understand some copies and not others, since otherwise the
/// damage is too slight or too heavy to prove much.
#[track_caller]
fn fuzz(sample: impl AsRef<[u8]>, count: u64, parse: impl Fn(&[u8]) -> bool) {
    assert!(parse(sample.as_ref()), "the sample itself was not understood");
    let mut outcomes = Vec::new();
    for seed in mutate::seeds(count) {
        let damaged = mutate::mutate(sample.as_ref(), &mut fastrand::Rng::with_seed(seed));
        match catch_unwind(AssertUnwindSafe(|| parse(&damaged))) {
            Ok(was_understood) => outcomes.push(was_understood),
            Err(_) => panic!("seed {seed} gives:\n{}", String::from_utf8_lossy(&damaged)),
        }
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

#[track_caller]
fn fuzz_text(sample: &str, count: u64, parse: impl Fn(&str) -> bool) {
    fuzz(sample, count, |bytes| parse(&String::from_utf8_lossy(bytes)));
}

/// The name and the text of each sample in a file. A sample begins with a line `== NAME`.
fn samples(file: &str) -> impl Iterator<Item = (&str, &str)> {
    file.split("== ").skip(1).map(|part| part.split_once('\n').unwrap())
}

fn config_with(job: &str) -> config::Config {
    config::parse(&format!("name = 'n'\n[job]\nscript = 'a.py'\n{job}"), &[]).unwrap()
}

#[test]
fn logs() {
    for (name, sample) in samples(include_str!("logs.txt")) {
        let patterns = r"patterns = { step = 'step (\S+)/(\d+)', loss = 'loss (\S+)' }";
        let config = config_with(&format!("framework = '{name}'\n{}", if name == "generic" { patterns } else { "" }));
        let framework = framework::for_job(&config.job).unwrap();
        fuzz_text(sample, 1000, |log| {
            let mut progress = Progress::default();
            let mut losses = LossWatch::default();
            let mut curve = Curve::default();
            for line in log.lines() {
                let before = progress.loss_line;
                framework::read_line(&*framework, line, &mut progress);
                losses.follow(before, progress.loss_line);
                if let Some(step) = progress.step
                    && let Some(loss) = progress.loss
                {
                    curve.add(step, loss);
                }
            }
            let _ = (framework.handler_claim(&progress.declared), progress.tokens_per_step(), curve.points());
            // This state is cached as JSON, which must load again whatever numbers the log had.
            let stored = serde_json::to_string(&(&progress, &losses)).unwrap();
            serde_json::from_str::<(Progress, LossWatch)>(&stored).unwrap();
            progress.step == Some(12)
        });
    }
}

#[test]
fn logs_of_failures() {
    let framework = framework::for_job(&config_with("").job).unwrap();
    let classify = |log: &str| {
        let mut classifier = Classifier::new(&*framework, &[]).unwrap();
        for line in log.lines() {
            classifier.read_line(line);
        }
        classifier.conclude(true)
    };
    let (_, sample) = samples(include_str!("logs.txt")).next().unwrap();
    let failure = &sample[sample.find("torch.OutOfMemoryError").unwrap()..];
    fuzz_text(failure, 500, |log| classify(log).rank_codes == [1]);
    for (heading, sample) in samples(include_str!("../domain/failure/classify/kinds.txt")) {
        for seed in mutate::seeds(20) {
            let damaged = mutate::mutate(sample.as_bytes(), &mut fastrand::Rng::with_seed(seed));
            let finding = classify(&String::from_utf8_lossy(&damaged));
            assert_ne!(finding.class.to_string(), "none", "seed {seed} of {heading}");
        }
    }
}

#[test]
fn output_of_accelerator_tools() {
    for (name, sample) in samples(include_str!("accelerators.txt")) {
        let vendor = accelerator::of(&config_with(&format!("accelerator = '{name}'")));
        fuzz_text(sample, 2000, |output| {
            vendor.inventory(&|_| Ok(output.to_owned())).unwrap().is_some_and(|devices| devices.len() == 2)
        });
    }
}

#[test]
fn shim_and_probe_events() {
    let sample = "format 1\nstarted 7:100\nsurvey launcher=8:101 0=9:102 1=10:102\nsignalled\nexit-code 3\n";
    fuzz_text(sample, 2000, |events| {
        let _ = ProbeReport::parse(events).phase();
        ShimEvent::parse_all(events).count() == 5
    });
}

#[test]
fn indexed_datasets() {
    let folder = tempfile::TempDir::new().unwrap();
    let prefix = folder.path().join("a");
    let mut documents = Documents::default();
    for sequences in [vec![vec![1, 2], vec![3]], vec![], vec![vec![4; 48]]] {
        documents.push(sequences, Some(9), Dtype::U16).unwrap();
    }
    let mut writer = Writer::new(folder.path(), Dtype::U16, false).unwrap();
    writer.append(&documents).unwrap();
    writer.finish().unwrap().publish(&prefix).unwrap();
    let idx = indexed::file_of(&prefix, "idx");
    fuzz(std::fs::read(&idx).unwrap(), 3000, |bytes| {
        std::fs::write(&idx, bytes).unwrap();
        let Ok((summary, dataset)) = Dataset::open(&prefix).and_then(|dataset| Ok((dataset.check()?, dataset))) else {
            return false;
        };
        let lengths = (0..summary.documents).map(|index| dataset.document(index, u64::MAX).unwrap().len() as u64);
        assert_eq!(lengths.sum::<u64>(), summary.tokens);
        true
    });
}

#[test]
fn configs_and_hostfiles() {
    let configs = [
        include_str!("../../configs/moe-2b-8xh200.toml"),
        include_str!("../../configs/moe-2b-slurm.toml"),
        include_str!("../../configs/torchtitan-c4-ascend.toml"),
    ];
    for sample in configs {
        fuzz_text(sample, 500, |text| config::parse(text, &[]).map(|config| CommandLine::of(&config)).is_ok());
    }
    fuzz_text("n1 slots=8\nme@10.0.0.2:22 slots=8 # slow\n", 2000, |text| config::parse_hostfile(text).is_ok());
}

#[test]
fn models() {
    let hardware =
        planner::Hardware::of("H200", &planner::HardwareSpec { base: Some("H200".to_owned()), ..Default::default() })
            .unwrap();
    for (name, sample) in samples(include_str!("models.txt")) {
        fuzz_text(sample, 300, |text| {
            let Ok(input) = planner::input::read(name, text, &[]) else { return false };
            let workload = planner::Workload {
                model: input.model,
                hardware: input.hardware.unwrap_or_else(|| hardware.clone()),
                devices: input.devices.unwrap_or(4),
                global_batch: input.global_batch.unwrap_or(4),
                sequence_length: input.sequence_length.unwrap_or(64),
                fp8: false,
                stack: planner::SoftwareStack::default(),
            };
            workload.check().map(|()| workload.smallest(&[planner::Layout::default().sharding])).is_ok()
        });
    }
}
