//! Moore Threads' GPUs.

use serde_json::Value;

use super::{Access, Ask, Device, Silence, Terms, Vendor, numbers};
use crate::config::{Config, Gpus};

const IDLE_MEBIBYTES: u64 = 2048;

pub struct Mthreads;

impl Vendor for Mthreads {
    fn terms(&self) -> Terms {
        Terms {
            noun: "GPU",
            tool: "mthreads-gmi",
            report: &[],
            visible_variable: "MUSA_VISIBLE_DEVICES",
            infiniband_user: Some("MCCL"),
        }
    }

    fn inventory(&self, ask: Ask<'_>) -> Result<Option<Vec<Device>>, Silence> {
        let devices = match ask(&["-q", "--json"]).ok().and_then(|json| read_json(&json)) {
            Some(devices) => devices,
            None => read_table(&ask(&[])?),
        };
        // In some containers the tool prints nothing.
        Ok(Some(devices).filter(|devices| !devices.is_empty()))
    }

    fn access(&self, config: &Config) -> Access {
        let ids = match config.docker.as_ref().map(|docker| &docker.gpus) {
            Some(Gpus::Only(ids)) => ids.join(","),
            _ => "all".to_owned(),
        };
        Access { env: vec![("MTHREADS_VISIBLE_DEVICES".to_owned(), ids)], ..Access::default() }
    }
}

/// The tool has no word for health, but an IOMMU fault shows in these figures.
fn device(index: u64, used_mebibytes: u64, total: u64) -> Device {
    let is_sound = used_mebibytes <= total;
    Device {
        index: index.to_string(),
        used_mebibytes,
        is_busy: is_sound && used_mebibytes > IDLE_MEBIBYTES,
        fault: (!is_sound).then(|| "uses more memory than it has; look for an IOMMU fault in `dmesg`".to_owned()),
        ..Device::default()
    }
}

fn read_json(json: &str) -> Option<Vec<Device>> {
    let number = |value: &Value| numbers(&value.to_string()).next();
    let read = |gpu: &Value| {
        let memory = &gpu["FB Memory Usage"];
        let device = device(number(&gpu["Index"])?, number(&memory["Used"])?, number(&memory["Total"])?);
        Some(Device { load_percent: number(&gpu["Utilization"]["Gpu"]), ..device })
    };
    serde_json::from_str::<Value>(json).ok()?["GPU"].as_array()?.iter().map(read).collect()
}

/// `0    MTT S5000    |00000000:18:00.0    |0%    0MiB(81920MiB)`
fn read_table(table: &str) -> Vec<Device> {
    let read = |line: &str| {
        let (head, total) = line.split_once("MiB(")?;
        let device =
            device(head.split_whitespace().next()?.parse().ok()?, numbers(head).last()?, numbers(total).next()?);
        Some(Device { load_percent: head.split_once('%').and_then(|(before, _)| numbers(before).last()), ..device })
    };
    table.lines().filter_map(read).collect()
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
    fn json_is_preferred_the_table_stands_in_and_silence_is_unknown() {
        let json = r#"{"GPU": [{"Index": "5", "FB Memory Usage": {"Total": "81920MiB", "Used": "4000MiB"}}]}"#;
        assert_eq!(inventory(json, TABLE).unwrap(), [("5".into(), true, false)]);
        let of_the_table = [("0".into(), false, false), ("1".into(), true, false), ("2".into(), false, true)];
        assert_eq!(inventory(r#"{"GPU": [{"id": 0}]}"#, TABLE).unwrap(), of_the_table);
        assert_eq!(inventory("", ""), None);
    }
}
