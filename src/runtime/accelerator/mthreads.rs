//! Moore Threads' GPUs, which are listed by `mthreads-gmi`.

use serde_json::Value;

use super::{Device, DeviceAccess, RunTool, ToolError, Vendor, VendorNames, numbers};
use crate::config::{Config, Gpus};

/// A device with more memory in use than this counts as busy.
const MAX_IDLE_MEBIBYTES: u64 = 2048;

/// The [`Vendor`] for Moore Threads' GPUs.
pub struct Mthreads;

impl Vendor for Mthreads {
    fn terms(&self) -> VendorNames {
        VendorNames {
            noun: "GPU",
            tool: "mthreads-gmi",
            report_arguments: &[],
            visible_variable: "MUSA_VISIBLE_DEVICES",
            infiniband_library: Some("MCCL"),
        }
    }

    /// Prefers the tool's JSON, and falls back to its table.
    fn inventory(&self, run_tool: RunTool<'_>) -> Result<Option<Vec<Device>>, ToolError> {
        let devices = match run_tool(&["-q", "--json"]).ok().and_then(|json| parse_json(&json)) {
            Some(devices) => devices,
            None => run_tool(&[])?.lines().filter_map(parse_table_row).collect(),
        };
        // In some containers the tool prints nothing, which does not mean that there are no devices.
        Ok(if devices.is_empty() { None } else { Some(devices) })
    }

    fn device_access(&self, config: &Config) -> DeviceAccess {
        let ids = match config.docker.as_ref().map(|docker| &docker.gpus) {
            Some(Gpus::Only(ids)) => ids.join(","),
            _ => "all".to_owned(),
        };
        DeviceAccess { env: vec![("MTHREADS_VISIBLE_DEVICES".to_owned(), ids)], ..DeviceAccess::default() }
    }
}

/// The tool does not report a device's health, but an IOMMU fault shows as more memory in use than the device has.
fn device(index: u64, used_mebibytes: u64, total_mebibytes: u64) -> Device {
    let is_faulty = used_mebibytes > total_mebibytes;
    Device {
        index: index.to_string(),
        used_mebibytes,
        is_busy: !is_faulty && used_mebibytes > MAX_IDLE_MEBIBYTES,
        fault: is_faulty.then(|| "uses more memory than it has; look for an IOMMU fault in `dmesg`".to_owned()),
        ..Device::default()
    }
}

/// Returns `None` unless every GPU in the JSON can be parsed.
fn parse_json(json: &str) -> Option<Vec<Device>> {
    serde_json::from_str::<Value>(json).ok()?["GPU"].as_array()?.iter().map(parse_json_gpu).collect()
}

fn parse_json_gpu(gpu: &Value) -> Option<Device> {
    // A value may be a string with a unit, such as "81920MiB".
    let number = |value: &Value| numbers(&value.to_string()).next();
    let memory = &gpu["FB Memory Usage"];
    let device = device(number(&gpu["Index"])?, number(&memory["Used"])?, number(&memory["Total"])?);
    Some(Device { load_percent: number(&gpu["Utilization"]["Gpu"]), ..device })
}

/// Parses a row such as `0    MTT S5000    |00000000:18:00.0    |0%    0MiB(81920MiB)`.
fn parse_table_row(row: &str) -> Option<Device> {
    let (head, total) = row.split_once("MiB(")?;
    let index = head.split_whitespace().next()?.parse().ok()?;
    let load_percent = head.split_once('%').and_then(|(before, _)| numbers(before).last());
    Some(Device { load_percent, ..device(index, numbers(head).last()?, numbers(total).next()?) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "\
    mthreads-gmi:2.4.1           Driver Version:5.1.0-server
ID   Name                 |PCIe                |%GPU  Mem
0    MTT S5000            |00000000:18:00.0    |0%    0MiB(81920MiB)
     Physical      P0     |16x(16x)            |48C   YES
1    MTT S5000            |00000000:2A:00.0    |99%   70000MiB(81920MiB)
2    MTT S5000            |00000000:3A:00.0    |0%    99999MiB(81920MiB)";

    fn inventory(json: &str, table: &str) -> Option<Vec<(String, bool, bool)>> {
        let devices = Mthreads.inventory(&|arguments| Ok(if arguments.is_empty() { table } else { json }.to_owned()));
        Some(devices.unwrap()?.into_iter().map(|gpu| (gpu.index, gpu.is_busy, gpu.fault.is_some())).collect())
    }

    #[test]
    fn json_is_preferred_to_the_table_and_no_output_means_unknown() {
        let json = r#"{"GPU": [{"Index": "5", "FB Memory Usage": {"Total": "81920MiB", "Used": "4000MiB"}}]}"#;
        assert_eq!(inventory(json, TABLE).unwrap(), [("5".into(), true, false)]);
        let from_table = [("0".into(), false, false), ("1".into(), true, false), ("2".into(), false, true)];
        assert_eq!(inventory(r#"{"GPU": [{"id": 0}]}"#, TABLE).unwrap(), from_table);
        assert_eq!(inventory("", ""), None);
    }
}
