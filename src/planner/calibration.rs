//! Tests that fit each GPU generation's efficiency constants to the published runs, and measure the planner's errors.
//!
//! The runs come in groups, by source. A group's error is measured with constants that were fitted without that group.
//! `cargo test --lib calibration -- --nocapture` prints the constants for `hardware.rs` and the tables for
//! `docs/contributing/measurements.md`.

#![expect(clippy::print_stdout, reason = "it is how the figures are brought up to date")]

use std::collections::BTreeMap;

use super::hardware::{Efficiency, Generation};
use super::published_runs::{self, PublishedRun};
use super::{Layout, Workload};

/// The penalty for a constant that is a factor of e from its starting value. It is added to the mean squared log error.
const REGULARIZATION: f64 = 0.01;
/// The factors by which the fit changes a constant, from coarse to fine.
const STRIDES: [f64; 5] = [1.2, 1.08, 1.03, 1.01, 1.003];
/// How often the fit tries every constant with each stride.
const SWEEPS: usize = 12;
/// The upper limit of each constant, in the order of [`as_array`].
const LIMITS: [f64; 7] = [0.95, 1.5, 0.95, 0.95, 0.95, 0.95, 0.95];

/// What a published figure measures.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    DenseTime,
    MoeTime,
    Memory,
}

impl Measure {
    const ALL: [Self; 3] = [Self::DenseTime, Self::MoeTime, Self::Memory];

    /// Its name in the tables of `measurements.md`.
    fn label(self) -> &'static str {
        match self {
            Self::DenseTime => "dense step time",
            Self::MoeTime => "MoE step time",
            Self::Memory => "memory",
        }
    }
}

/// A published run, with its workload and layout parsed.
struct Sample {
    row: PublishedRun,
    workload: Workload,
    layout: Layout,
}

impl Sample {
    /// Returns the relative error of the prediction that these constants give.
    fn error(&self, efficiency: Efficiency) -> f64 {
        let mut workload = self.workload.clone();
        workload.hardware.efficiency = efficiency;
        let published: f64 = self.row.text("value").parse().unwrap();
        let ratio = self.row.predict_for(&workload, &self.layout).unwrap() / published;
        // A throughput is inverted, so that the error is always that of the step time.
        if self.row.text("metric").contains("_per_") { 1.0 / ratio - 1.0 } else { ratio - 1.0 }
    }

    fn measure(&self) -> Measure {
        if self.row.text("metric").contains("memory") {
            Measure::Memory
        } else if self.workload.model.experts.is_some() {
            Measure::MoeTime
        } else {
            Measure::DenseTime
        }
    }

    fn group(&self) -> &str {
        self.row.text("group")
    }

    fn generation(&self) -> Generation {
        self.workload.hardware.generation.unwrap()
    }
}

/// Returns the rows that have this value in their `evidence` column.
fn samples(evidence: &str) -> Vec<Sample> {
    let rows = published_runs::read(include_str!("../../tests/data/published_runs.csv")).unwrap();
    let sample = |row: PublishedRun| {
        let mut workload = row.workload().unwrap();
        workload.hardware.efficiency = Efficiency::UNCALIBRATED;
        Sample { layout: row.layout(&workload).unwrap(), workload, row }
    };
    rows.into_iter().filter(|row| row.text("evidence") == evidence).map(sample).collect()
}

fn as_array(efficiency: Efficiency) -> [f64; 7] {
    let Efficiency { matmul, fp8, attention, memory, link, network, launch_ms } = efficiency;
    [matmul, fp8, attention, memory, link, network, launch_ms]
}

/// Fits a generation's constants to its dense step times by coordinate descent, without the group `left_out`.
///
/// Every group has the same weight, however many rows it has. Blackwell starts from Hopper's fitted constants.
fn fit(samples: &[Sample], generation: Generation, left_out: &str) -> Efficiency {
    let start = as_array(if generation == Generation::Blackwell {
        fit(samples, Generation::Hopper, left_out)
    } else {
        Efficiency::UNCALIBRATED
    });
    let is_used = |sample: &&Sample| {
        sample.generation() == generation && sample.measure() == Measure::DenseTime && sample.group() != left_out
    };
    let used: Vec<&Sample> = samples.iter().filter(is_used).collect();
    let groups: Vec<&[&Sample]> = used.chunk_by(|a, b| a.group() == b.group()).collect();
    let loss = |constants: [f64; 7]| {
        let square = |sample: &&Sample| sample.error(Efficiency::of(constants)).ln_1p().powi(2);
        let errors: f64 = groups.iter().map(|group| group.iter().map(square).sum::<f64>() / group.len() as f64).sum();
        let drift: f64 = constants.iter().zip(start).map(|(now, start)| (now / start).ln().powi(2)).sum();
        errors + REGULARIZATION * drift
    };

    let mut best = start;
    let mut best_loss = loss(start);
    for stride in STRIDES {
        for _ in 0..SWEEPS {
            for (index, limit) in LIMITS.into_iter().enumerate() {
                for factor in [stride, 1.0 / stride] {
                    let mut tried = best;
                    tried[index] = (tried[index] * factor).min(limit);
                    let tried_loss = loss(tried);
                    if tried_loss < best_loss {
                        best = tried;
                        best_loss = tried_loss;
                    }
                }
            }
        }
    }
    Efficiency::of(best.map(|constant| (constant * 1000.0).round() / 1000.0))
}

/// The mean of the absolute errors, in percent.
fn mean_percent(errors: &[f64]) -> f64 {
    100.0 * errors.iter().map(|error| error.abs()).sum::<f64>() / errors.len() as f64
}

/// The error of every run, predicted with constants that were fitted without the run's group.
#[derive(Default)]
struct CrossValidation {
    by_generation: BTreeMap<(Generation, Measure), Vec<f64>>,
    /// The ends of the table rows that `measurements.md` must contain.
    table: Vec<String>,
}

fn cross_validate(samples: &[Sample]) -> CrossValidation {
    let mut result = CrossValidation::default();
    let mut overall = BTreeMap::<Measure, Vec<f64>>::new();
    for group in samples.chunk_by(|a, b| a.group() == b.group()) {
        let name = group[0].group();
        let generation = group[0].generation();
        let fitted_without_group = fit(samples, generation, name);
        for measure in Measure::ALL {
            let errors = |efficiency| -> Vec<f64> {
                group
                    .iter()
                    .filter(|sample| sample.measure() == measure)
                    .map(|sample| sample.error(efficiency))
                    .collect()
            };
            let held_out = errors(fitted_without_group);
            let Some(worst) = held_out.iter().map(|error| 100.0 * error.abs()).reduce(f64::max) else { continue };
            let row = format!(
                "| {} | {} | {:.1}% | {worst:.1}% | {:.1}% |",
                measure.label(),
                held_out.len(),
                mean_percent(&held_out),
                mean_percent(&errors(generation.efficiency()))
            );
            println!("| {name} {row}");
            result.table.push(row);
            result.by_generation.entry((generation, measure)).or_default().extend(&held_out);
            overall.entry(measure).or_default().extend(&held_out);
        }
    }
    for ((generation, measure), errors) in &result.by_generation {
        println!("{generation:?}, {}: {:.1}% of {}", measure.label(), mean_percent(errors), errors.len());
    }
    for (measure, errors) in &overall {
        let row = format!("| {} | {} | {:.1}% |", measure.label(), errors.len(), mean_percent(errors));
        println!("| all {row}");
        result.table.push(row);
    }
    result
}

#[test]
fn the_closed_forms_of_korthikanti_et_al_are_met_exactly() {
    let samples = samples("formula_not_measured");
    assert!(samples.len() == 8 && samples.iter().all(|sample| sample.error(Efficiency::UNCALIBRATED).abs() < 1e-9));
}

#[test]
fn the_constants_and_the_stated_errors_are_those_of_the_calibration() {
    let samples = samples("measured");
    let mut stale = Vec::new();
    for generation in [Generation::Ampere, Generation::Hopper, Generation::Blackwell] {
        let fitted = as_array(fit(&samples, generation, ""));
        println!("{generation:?} => {fitted:?}");
        let shipped = as_array(generation.efficiency());
        if !fitted.iter().zip(shipped).all(|(new, old)| (new / old - 1.0).abs() < 0.02) {
            stale.push(format!("{generation:?}"));
        }
    }

    let CrossValidation { by_generation, table } = cross_validate(&samples);
    let page = include_str!("../../docs/contributing/measurements.md");
    stale.extend(table.into_iter().filter(|row| !page.contains(row)));

    for sample in &samples {
        let hardware = &sample.workload.hardware;
        let measured =
            |measure| Some(mean_percent(by_generation.get(&(sample.generation(), measure))?).round().max(1.0));
        let dense = hardware.mean_error(false).unwrap();
        let moe = hardware.mean_error(true).unwrap();
        if [dense.step_time, moe.step_time, dense.memory] != Measure::ALL.map(measured) {
            stale.push(format!("the error of {}", hardware.name));
        }
    }
    stale.dedup();
    assert_eq!(stale, [""; 0]);
}
