//! Fits each generation's efficiencies to the published runs, and judges each group by a fit that has not seen it.
//!
//! `cargo test --lib calibration -- --nocapture` prints the constants and the table that the docs have.

use std::collections::BTreeMap;

use super::hardware::{Efficiency, Generation};
use super::rows::{self, Row};
use super::{Layout, Workload};

/// How much a constant that is a factor e from its start weighs, against the mean square of the log errors.
const PULL: f64 = 0.01;

struct Run {
    row: Row,
    job: Workload,
    layout: Layout,
}

impl Run {
    fn error(&self, efficiency: Efficiency) -> f64 {
        let mut job = self.job.clone();
        job.hardware.efficiency = efficiency;
        let ratio = self.row.predict_for(&job, &self.layout).unwrap() / self.row.text("value").parse::<f64>().unwrap();
        // Of the step's time, whichever way up the row has it.
        if self.row.text("metric").contains("_per_") { 1.0 / ratio - 1.0 } else { ratio - 1.0 }
    }

    fn kind(&self) -> &'static str {
        match (self.row.text("metric").contains("memory"), self.job.model.experts) {
            (true, _) => "memory",
            (false, None) => "dense step time",
            (false, Some(_)) => "MoE step time",
        }
    }
}

fn runs(evidence: &str) -> Vec<Run> {
    let rows = rows::read(include_str!("../../tests/data/published_runs.csv")).unwrap();
    let run = |row: Row| {
        let mut job = row.job().unwrap();
        job.hardware.efficiency = Efficiency::USUAL;
        Run { layout: row.layout(&job).unwrap(), job, row }
    };
    rows.into_iter().filter(|row| row.text("evidence") == evidence).map(run).collect()
}

fn as_array(it: Efficiency) -> [f64; 7] {
    [it.matmul, it.fp8, it.attention, it.memory, it.link, it.network, it.launch]
}

/// By coordinate descent. Each group weighs the same, and Blackwell starts from Hopper.
fn fit(runs: &[Run], generation: Generation, left_out: &str) -> Efficiency {
    let start = as_array(if generation == Generation::Blackwell {
        fit(runs, Generation::Hopper, left_out)
    } else {
        Efficiency::USUAL
    });
    let is_used = |run: &&Run| {
        run.job.hardware.generation == Some(generation)
            && run.kind() == "dense step time"
            && run.row.text("group") != left_out
    };
    let used: Vec<&Run> = runs.iter().filter(is_used).collect();
    let groups: Vec<&[&Run]> = used.chunk_by(|a, b| a.row.text("group") == b.row.text("group")).collect();
    let loss = |constants: [f64; 7]| {
        let square = |run: &&Run| run.error(Efficiency::of(constants)).ln_1p().powi(2);
        let errors: f64 = groups.iter().map(|group| group.iter().map(square).sum::<f64>() / group.len() as f64).sum();
        errors + PULL * constants.iter().zip(start).map(|(now, start)| (now / start).ln().powi(2)).sum::<f64>()
    };
    let (mut best, mut least) = (start, loss(start));
    for stride in [1.2_f64, 1.08, 1.03, 1.01, 1.003] {
        for (index, factor) in (0..7 * 12).flat_map(|index| [(index % 7, stride), (index % 7, 1.0 / stride)]) {
            let mut tried = best;
            tried[index] = (tried[index] * factor).min(if index == 1 { 1.5 } else { 0.95 });
            if let Some(lower) = Some(loss(tried)).filter(|loss| *loss < least) {
                (best, least) = (tried, lower);
            }
        }
    }
    Efficiency::of(best.map(|constant| (constant * 1000.0).round() / 1000.0))
}

fn mean(errors: &[f64]) -> f64 {
    100.0 * errors.iter().map(|error| error.abs()).sum::<f64>() / errors.len() as f64
}

#[test]
fn the_closed_forms_of_korthikanti_et_al_are_met_exactly() {
    let runs = runs("formula_not_measured");
    assert!(runs.len() == 8 && runs.iter().all(|run| run.error(Efficiency::USUAL).abs() < 1e-9));
}

#[test]
#[expect(clippy::print_stdout, reason = "it is how the figures are brought up to date")]
fn the_constants_and_the_stated_errors_are_those_of_the_calibration() {
    let (runs, mut stale) = (runs("measured"), Vec::new());
    for generation in [Generation::Ampere, Generation::Hopper, Generation::Blackwell] {
        let fitted = as_array(fit(&runs, generation, ""));
        println!("{generation:?} => {fitted:?}");
        let is_close =
            fitted.iter().zip(as_array(generation.efficiency())).all(|(new, old)| (new / old - 1.0).abs() < 0.02);
        stale.extend((!is_close).then(|| format!("{generation:?}")));
    }

    let (mut table, mut pooled) = (Vec::new(), BTreeMap::<(String, &str), Vec<f64>>::new());
    for group in runs.chunk_by(|a, b| a.row.text("group") == b.row.text("group")) {
        let (name, generation) = (group[0].row.text("group"), group[0].job.hardware.generation.unwrap());
        let unseen = fit(&runs, generation, name);
        for kind in ["dense step time", "MoE step time", "memory"] {
            let errors = |efficiency| {
                group.iter().filter(|run| run.kind() == kind).map(|run| run.error(efficiency)).collect::<Vec<_>>()
            };
            let (left_out, shipped) = (errors(unseen), errors(generation.efficiency()));
            let Some(worst) = left_out.iter().map(|error| 100.0 * error.abs()).reduce(f64::max) else { continue };
            table.push(format!(
                "| {kind} | {} | {:.1}% | {worst:.1}% | {:.1}% |",
                left_out.len(),
                mean(&left_out),
                mean(&shipped)
            ));
            println!("| {name} {}", table[table.len() - 1]);
            for key in [format!("{generation:?}"), "all".to_owned()] {
                pooled.entry((key, kind)).or_default().extend(&left_out);
            }
        }
    }
    pooled.iter().for_each(|((of, kind), errors)| println!("{of}, {kind}: {:.1}% of {}", mean(errors), errors.len()));
    table.extend(
        pooled
            .iter()
            .filter(|((of, _), _)| of == "all")
            .map(|((_, kind), errors)| format!("| {kind} | {} | {:.1}% |", errors.len(), mean(errors))),
    );
    stale.extend(
        table.into_iter().filter(|line| !include_str!("../../docs/contributing/measurements.md").contains(line)),
    );

    for Run { job, .. } in &runs {
        let measured =
            |kind| Some(mean(pooled.get(&(format!("{:?}", job.hardware.generation?), kind))?).round().max(1.0));
        let (dense, moe) = (job.hardware.error(false).unwrap(), job.hardware.error(true).unwrap());
        if [dense.step_time, moe.step_time, dense.memory]
            != ["dense step time", "MoE step time", "memory"].map(measured)
        {
            stale.push(format!("the error of {}", job.hardware.name));
        }
    }
    stale.dedup();
    assert_eq!(stale, [""; 0]);
}
