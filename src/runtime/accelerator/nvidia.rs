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
        Terms {
            noun: "GPU",
            tool: "nvidia-smi",
            report,
            visible_variable: "CUDA_VISIBLE_DEVICES",
            infiniband_user: Some("NCCL"),
        }
    }

    fn inventory(&self, ask: Ask<'_>) -> Result<Option<Vec<Device>>, Silence> {
        let rows = |query: &str| {
            let cells = |line: &str| line.split(',').map(|cell| cell.trim().to_owned()).collect::<Vec<_>>();
            ask(&[query, "--format=csv,noheader,nounits"]).map(|said| said.lines().map(cells).collect::<Vec<_>>())
        };
        let gpus = rows("--query-gpu=index,uuid,memory.used,ecc.errors.uncorrected.volatile.total,utilization.gpu")?;
        // Older GPUs and drivers do not know these questions, and one field that is unknown fails the whole of one.
        let remapped =
            rows("--query-remapped-rows=gpu_uuid,remapped_rows.pending,remapped_rows.failure").unwrap_or_default();
        let states = rows("--query-gpu=uuid,fabric.state,fabric.status,gpu_recovery_action")
            .or_else(|_| rows("--query-gpu=uuid,fabric.state,fabric.status"))
            .unwrap_or_default();
        let processes = std::cell::LazyCell::new(|| rows("--query-compute-apps=gpu_uuid,pid").unwrap_or_default());
        let device = |row: &Vec<String>| {
            let [index, uuid, used, errors, ..] = row.as_slice() else { return None };
            // In a container, the image's banner comes first.
            index.parse::<u32>().ok()?;
            let is_set = |column: usize| cell(&remapped, uuid, column).is_some_and(|it| ["Yes", "1"].contains(&it));
            let is_silent = |value: &&String| ["ERR", "Error", "lost", "reset"].iter().any(|word| value.contains(word));
            let health = Health {
                index,
                is_silent: [used, errors].iter().any(is_silent),
                uncorrected_errors: errors.parse().ok(),
                remapping_is_pending: is_set(1),
                remapping_has_failed: is_set(2),
                fabric_state: cell(&states, uuid, 1),
                fabric_status: cell(&states, uuid, 2),
                recovery_action: cell(&states, uuid, 3),
            };
            let used_mebibytes = used.parse().unwrap_or(0);
            let is_busy = used_mebibytes > IDLE_MEBIBYTES;
            let on_it = is_busy.then(|| processes.iter()).into_iter().flatten().filter(|process| process[0] == *uuid);
            Some(Device {
                index: index.clone(),
                uuid: Some(uuid.clone()),
                used_mebibytes,
                load_percent: row.get(4).and_then(|load| load.parse().ok()),
                is_busy,
                holders: on_it.filter_map(|process| process.get(1)?.parse().ok()).collect(),
                fault: health.fault(),
                caution: health.caution(),
                awaits: health.awaits(),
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

/// A value in the row of one GPU. `None` where it is not given, or is given as `N/A` or as some excuse in brackets.
fn cell<'a>(rows: &'a [Vec<String>], uuid: &str, column: usize) -> Option<&'a str> {
    let value = rows.iter().find(|row| row[0] == uuid)?.get(column)?.as_str();
    (!value.starts_with('[') && !["", "N/A", "Not Supported"].contains(&value)).then_some(value)
}

/// What the driver says of one GPU. What it does not say is unknown, and is never held against the GPU.
struct Health<'a> {
    index: &'a str,
    is_silent: bool,
    uncorrected_errors: Option<u64>,
    remapping_is_pending: bool,
    remapping_has_failed: bool,
    fabric_state: Option<&'a str>,
    fabric_status: Option<&'a str>,
    recovery_action: Option<&'a str>,
}

impl Health<'_> {
    fn fault(&self) -> Option<String> {
        let refusal =
            self.fabric_status.filter(|status| self.fabric_state == Some("Completed") && *status != "Success");
        Some(match self.recovery_action {
            _ if self.remapping_has_failed => {
                "has run out of spare memory rows; have it replaced, and leave it out until then".to_owned()
            }
            Some("Reboot") => "has had a fault for which its driver asks for a reboot; reboot the node".to_owned(),
            Some(action @ ("Reset" | "Drain P2P")) => format!(
                "has had a fault, and its recovery action is \"{action}\"; end what uses it, and run `nvidia-smi -r -i {}`",
                self.index
            ),
            _ if self.is_silent => "does not answer; reset it or reboot".to_owned(),
            _ => format!(
                "could not join the NVLink fabric ({}); see `journalctl -u nvidia-fabricmanager`, and reboot",
                refusal?
            ),
        })
    }

    /// After a contained memory error, the driver takes the bad page out of use and lets new work start.
    fn caution(&self) -> Option<String> {
        match self.recovery_action.filter(|action| *action != "None") {
            action if self.remapping_is_pending || action == Some("Drain and Reset") => Some(format!(
                "has bad memory to retire, and can train meanwhile; run `nvidia-smi -r -i {}` when it is next idle",
                self.index
            )),
            Some(action) => Some(format!("has the recovery action \"{action}\"; see `nvidia-smi -q`")),
            None => (self.uncorrected_errors.filter(|errors| *errors > 0))
                .map(|errors| format!("has had {errors} uncorrected memory errors since its last reset")),
        }
    }

    /// On a machine with NVSwitches, CUDA does not start until Fabric Manager has set the GPUs up.
    fn awaits(&self) -> Option<String> {
        let state = self.fabric_state.filter(|state| ["Not Started", "In Progress"].contains(state))?;
        Some(format!(
            "CUDA cannot start before Fabric Manager is done, and the fabric's state is \"{state}\"; \
             run `systemctl start nvidia-fabricmanager`, whose version must be the driver's"
        ))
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

    /// One GPU, whose driver knows as many of the fabric's state, its status and the recovery action as are given.
    fn gpu(known: &[&str], remapped: &str) -> Device {
        let ask = |arguments: &[&str]| {
            let fields = arguments[0].split(',').count() - 1;
            match arguments[0] {
                query if query.contains("remapped") => Ok(format!("GPU-a, {remapped}")),
                query if !query.contains("fabric") => Ok("0, GPU-a, 4, 0, 0".to_owned()),
                _ if fields > known.len() => Err(Silence::Failed("is not a valid field to query".to_owned())),
                _ => Ok(format!("GPU-a, {}", known[..fields].join(", "))),
            }
        };
        Nvidia.inventory(&ask).unwrap().unwrap().remove(0)
    }

    #[test]
    fn only_what_the_driver_says_is_held_against_a_gpu() {
        let cases: [(&[&str], &str, &str); 14] = [
            (&["Completed", "Success", "None"], "No, No", ""),
            (&[], "No, No", ""),
            (&["[N/A]", "[N/A]", "[N/A]"], "[N/A], [N/A]", ""),
            (&["Completed", "Not Supported", "N/A"], "0, 0", ""),
            (&["In Progress", "N/A"], "No, No", "awaits"),
            (&["Not Started", "[N/A]", "None"], "No, No", "awaits"),
            (&["Completed", "Insufficient Resources"], "No, No", "fault"),
            (&[], "1, 0", "caution"),
            (&["Completed", "Success", "Drain and Reset"], "No, No", "caution"),
            (&["Completed", "Success", "Recover IMEX Domain"], "No, No", "caution"),
            (&["Completed", "Success", "Reset"], "Yes, No", "fault"),
            (&["Completed", "Success", "Reboot"], "No, No", "fault"),
            (&["Completed", "Success", "Drain P2P"], "No, No", "fault"),
            (&["Completed", "Success", "None"], "No, Yes", "fault"),
        ];
        for (known, remapped, expected) in cases {
            let Device { fault, awaits, caution, .. } = gpu(known, remapped);
            let gravest = fault.map(|_| "fault").or(awaits.map(|_| "awaits")).or(caution.map(|_| "caution"));
            assert_eq!(gravest.unwrap_or_default(), expected, "{known:?}, {remapped}");
        }
    }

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
