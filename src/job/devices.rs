//! Samples the job's GPUs on every node that can be asked cheaply, which means this host and Docker hosts.

use jiff::Timestamp;

use super::Job;
use super::node::{self, Node};
use crate::config::Config;
use crate::domain::device_sample::DeviceSample;
use crate::prelaunch::checks::devices;
use crate::runtime::accelerator::{self, ToolError};
use crate::store::device_samples::DeviceSamples;

impl Job {
    /// Adds one sample of each of the job's devices to the attempt's file. A node that does not answer is left out.
    pub fn record_devices(&self) {
        let config = &self.snapshot.config;
        if !devices::has_none_to_check(config) {
            let by_node = node::in_parallel(&self.nodes, |node| sample(config, node).unwrap_or_default());
            DeviceSamples::of(&self.store, &self.cursor.attempt_id).add(Timestamp::now(), &by_node);
        }
    }
}

fn sample(config: &Config, node: &Node) -> Option<Vec<DeviceSample>> {
    let vendor = accelerator::of(config);
    let tool = vendor.terms().tool;
    let run_tool = |arguments: &[&str]| {
        if !node.is_remote {
            return accelerator::run_tool_locally(tool, arguments);
        }
        let argv = std::iter::once(&tool).chain(arguments).map(|word| (*word).to_owned()).collect();
        let output = node.runtime().run_beside(argv).ok_or(ToolError::NotInstalled)?;
        output.map_err(|error| ToolError::Failed(format!("fails: {error:#}")))
    };
    if node.device_indexes.get().is_none() {
        let _ = node.device_indexes.set(devices::indexes_of_job(config, &run_tool)?);
    }
    let indexes = node.device_indexes.get()?;
    let mut samples = vendor.sample(&run_tool).ok()?;
    samples.retain(|sample| indexes.contains(&sample.index));
    samples.iter_mut().for_each(|sample| sample.index = devices::index_on_host(config, sample.index));
    Some(samples)
}
