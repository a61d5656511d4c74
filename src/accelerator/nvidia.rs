//! NVIDIA's GPUs.

use std::path::Path;

use super::{Access, Ask, Device, Silence, Terms, Vendor};
use crate::config::{Config, Gpus};

const IDLE_MEBIBYTES: u64 = 2048;

pub struct Nvidia;

impl Vendor for Nvidia {
    fn terms(&self) -> Terms {
        let report = &[
            "--query-gpu=index,utilization.gpu,memory.used,power.draw,temperature.gpu,clocks.sm,ecc.errors.uncorrected.volatile.total",
            "--format=csv",
        ];
        Terms { noun: "GPU", tool: "nvidia-smi", report, visible_variable: "CUDA_VISIBLE_DEVICES" }
    }

    fn inventory(&self, ask: Ask<'_>) -> Result<Option<Vec<Device>>, Silence> {
        let rows = |query: &str| {
            let cells = |line: &str| line.split(',').map(|cell| cell.trim().to_owned()).collect::<Vec<_>>();
            ask(&[query, "--format=csv,noheader,nounits"]).map(|said| said.lines().map(cells).collect::<Vec<_>>())
        };
        let gpus = rows("--query-gpu=index,uuid,memory.used,ecc.errors.uncorrected.volatile.total,utilization.gpu")?;
        // Older GPUs do not know this question.
        let remapped =
            rows("--query-remapped-rows=gpu_uuid,remapped_rows.pending,remapped_rows.failure").unwrap_or_default();
        let processes = std::cell::LazyCell::new(|| rows("--query-compute-apps=gpu_uuid,pid").unwrap_or_default());
        let device = |row: &Vec<String>| {
            let [index, uuid, used, errors, ..] = row.as_slice() else { return None };
            // In a container, the image's banner comes first.
            index.parse::<u32>().ok()?;
            let is_set = |column: usize| {
                let value = remapped.iter().find(|row| row[0] == *uuid).and_then(|row| row.get(column));
                value.is_some_and(|value| ["Yes", "1"].contains(&value.as_str()))
            };
            let is_silent = |value: &&String| ["ERR", "Error", "lost", "reset"].iter().any(|word| value.contains(word));
            let faults = [
                (
                    is_set(2),
                    "has run out of spare memory rows; have it replaced, and leave it out until then".to_owned(),
                ),
                ([used, errors].iter().any(is_silent), "does not answer; reset it or reboot".to_owned()),
                (is_set(1), format!("waits for a reset to retire bad memory; run `nvidia-smi -r -i {index}`")),
            ];
            let used_mebibytes = used.parse().unwrap_or(0);
            let is_busy = used_mebibytes > IDLE_MEBIBYTES;
            let on_it = is_busy.then(|| processes.iter()).into_iter().flatten().filter(|process| process[0] == *uuid);
            let errors = errors.parse::<u64>().ok().filter(|errors| *errors > 0);
            Some(Device {
                index: index.clone(),
                uuid: Some(uuid.clone()),
                used_mebibytes,
                load_percent: row.get(4).and_then(|load| load.parse().ok()),
                is_busy,
                holders: on_it.filter_map(|process| process.get(1)?.parse().ok()).collect(),
                fault: faults.into_iter().find_map(|(holds, fault)| holds.then_some(fault)),
                caution: errors
                    .map(|errors| format!("has had {errors} uncorrected memory errors since its last reset")),
            })
        };
        Ok(Some(gpus.iter().filter_map(device).collect()))
    }

    fn access(&self, config: &Config) -> Access {
        // A device node's number need not be its GPU's index, and another host's cannot be listed.
        let gets_all = !config.is_remote() && config.docker.as_ref().is_some_and(|docker| docker.gpus == Gpus::All);
        let devices = if gets_all { device_nodes(Path::new("/dev")) } else { Vec::new() };
        Access { by_request: true, devices, ..Access::default() }
    }
}

/// systemd knows only of the devices that Docker names, and takes the others away when it is reloaded.
fn device_nodes(folder: &Path) -> Vec<String> {
    let is_one = |name: &str| {
        let kind = name.strip_prefix("nvidia");
        kind.is_some_and(|kind| ["ctl", "-uvm", "-uvm-tools"].contains(&kind) || kind.parse::<u32>().is_ok())
    };
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let nodes = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_one));
    let mut nodes: Vec<String> = nodes.map(|entry| entry.path().display().to_string()).collect();
    nodes.sort();
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_are_those_of_the_gpus_and_their_driver() {
        let dev = tempfile::TempDir::new().unwrap();
        let wanted = ["nvidia-uvm", "nvidia0", "nvidia12", "nvidiactl"];
        for name in wanted.into_iter().chain(["nvidia-caps", "nvidia-nvswitch0", "nvme0", "nvidia"]) {
            std::fs::write(dev.path().join(name), "").unwrap();
        }
        assert_eq!(device_nodes(dev.path()), wanted.map(|name| dev.path().join(name).display().to_string()));
    }
}
