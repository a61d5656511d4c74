//! The curves of a run's GPUs, over all its attempts. Each point is a Unix time and a value.

use std::collections::BTreeMap;

use serde::Serialize;

use super::curve::{Curve, Point};
use super::history::RunHistory;
use crate::domain::device_sample::DeviceSample;
use crate::store::device_samples::DeviceSamples;
use crate::sys::reading::ReadError;

/// The devices share this many buckets for each quantity, so that a report on many nodes stays small.
const BUCKETS: usize = 2048;
const MIN_BUCKETS_PER_DEVICE: usize = 16;

/// One device, as `trainctl report --json` prints it.
#[derive(Serialize)]
pub struct DeviceReport {
    pub node: String,
    pub index: u32,
    pub use_percent: Vec<Point>,
    pub memory_mebibytes: Vec<Point>,
    pub celsius: Vec<Point>,
    pub watts: Vec<Point>,
    /// 1 while its clocks were held down, and 0 otherwise.
    pub throttled: Vec<Point>,
    /// For each reason for that, the share of the samples that had it.
    pub throttle_reasons: BTreeMap<&'static str, f64>,
}

#[derive(Default)]
struct DeviceCurves {
    curves: [Curve; 5],
    samples: u64,
    throttle_counts: BTreeMap<&'static str, u64>,
}

impl DeviceCurves {
    fn add(&mut self, at: u64, sample: &DeviceSample) {
        let reasons = sample.throttle_reasons();
        let throttled = reasons.as_ref().map(|reasons| f64::from(!reasons.is_empty()));
        let values = [sample.use_percent, sample.memory_mebibytes, sample.celsius, sample.watts, throttled];
        for (curve, value) in self.curves.iter_mut().zip(values) {
            if let Some(value) = value {
                curve.add(at, value);
            }
        }
        self.samples += 1;
        for reason in reasons.into_iter().flatten() {
            *self.throttle_counts.entry(reason).or_default() += 1;
        }
    }
}

/// Reads the samples of every attempt. A device is known by its host, since a spare may have replaced a node.
pub fn read(history: &RunHistory) -> Result<Vec<DeviceReport>, ReadError> {
    let mut hosts: BTreeMap<String, BTreeMap<u32, DeviceCurves>> = BTreeMap::new();
    for attempt in history.attempts.iter().map(|history| &history.attempt) {
        let mut names = BTreeMap::new();
        DeviceSamples::of(&history.store, &attempt.id()).read(|at, node, sample| {
            let name: &String = names.entry(node).or_insert_with(|| history.store.node_name(attempt, node));
            hosts.entry(name.clone()).or_default().entry(sample.index).or_default().add(at, &sample);
        })?;
    }
    let count: usize = hosts.values().map(BTreeMap::len).sum();
    let buckets = (BUCKETS / count.max(1)).max(MIN_BUCKETS_PER_DEVICE);
    let mut reports = Vec::new();
    for (node, devices) in hosts {
        for (index, DeviceCurves { curves, samples, throttle_counts }) in devices {
            let [use_percent, memory_mebibytes, celsius, watts, throttled] =
                curves.map(|curve| curve.thinned(buckets).points());
            let shares = throttle_counts.into_iter().map(|(reason, count)| (reason, count as f64 / samples as f64));
            let (node, throttle_reasons) = (node.clone(), shares.collect());
            reports.push(DeviceReport {
                node,
                index,
                use_percent,
                memory_mebibytes,
                celsius,
                watts,
                throttled,
                throttle_reasons,
            });
        }
    }
    Ok(reports)
}
