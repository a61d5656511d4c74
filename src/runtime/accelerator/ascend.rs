//! Huawei's Ascend NPUs, which are listed by `npu-smi info`.

use std::path::Path;

use super::{Device, DeviceAccess, RunTool, ToolError, Vendor, VendorNames, numbers};
use crate::config::{BindMount, Config, Gpus};

/// A device with more memory in use than this counts as busy. The driver itself holds over 3 GiB of an idle 910B.
const MAX_IDLE_MEBIBYTES: u64 = 8192;
/// The device nodes that a container needs besides those of its NPUs.
const MANAGEMENT_NODES: [&str; 3] = ["/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"];
/// The driver's files, which a container mounts read-only.
const DRIVER_PATHS: [&str; 5] = [
    "/usr/local/dcmi",
    "/usr/local/bin/npu-smi",
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/version.info",
    "/etc/ascend_install.info",
];
/// Where some installations have the tool instead.
const ALTERNATIVE_TOOL_PATH: &str = "/usr/local/sbin/npu-smi";

/// The [`Vendor`] for Huawei's Ascend NPUs.
pub struct Ascend;

impl Vendor for Ascend {
    fn terms(&self) -> VendorNames {
        VendorNames {
            noun: "NPU",
            tool: "npu-smi",
            report_arguments: &["info"],
            visible_variable: "ASCEND_RT_VISIBLE_DEVICES",
            infiniband_library: None,
        }
    }

    fn inventory(&self, run_tool: RunTool<'_>) -> Result<Option<Vec<Device>>, ToolError> {
        let devices = parse_table(&run_tool(&["info"])?);
        Ok(if devices.is_empty() { None } else { Some(devices) })
    }

    fn device_access(&self, config: &Config) -> DeviceAccess {
        let Some(docker) = &config.docker else { return DeviceAccess::default() };
        let ids = match &docker.gpus {
            Gpus::Only(ids) => ids.clone(),
            _ => all_ids(config).iter().map(u32::to_string).collect(),
        };
        // Ascend's own container runtime adds the devices and the driver by itself.
        if docker.runtime.is_some() {
            let env = vec![("ASCEND_VISIBLE_DEVICES".to_owned(), ids.join(","))];
            return DeviceAccess { env, ..DeviceAccess::default() };
        }
        let npu_nodes = ids.iter().map(|id| format!("/dev/davinci{id}"));
        DeviceAccess {
            devices: npu_nodes.chain(MANAGEMENT_NODES.map(str::to_owned)).collect(),
            mounts: driver_paths(config).into_iter().map(|path| BindMount::at_same_path(path, true)).collect(),
            ..DeviceAccess::default()
        }
    }
}

fn driver_paths(config: &Config) -> Vec<&'static Path> {
    let mut paths = DRIVER_PATHS.map(Path::new).to_vec();
    // Another host's files cannot be checked from here, so it is assumed to have the usual ones.
    if !config.is_remote() {
        paths.push(Path::new(ALTERNATIVE_TOOL_PATH));
        paths.retain(|path| path.exists());
    }
    paths
}

/// The id of every NPU of a node. Where they cannot be listed, as on another host, one for each rank is assumed.
fn all_ids(config: &Config) -> Vec<u32> {
    let ids = if config.is_remote() { Vec::new() } else { local_ids() };
    if ids.is_empty() { (0..config.job.nproc_per_node.unwrap_or(1).min(64)).collect() } else { ids }
}

fn local_ids() -> Vec<u32> {
    let nodes = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let mut ids: Vec<u32> =
        nodes.filter_map(|node| node.file_name().to_str()?.strip_prefix("davinci")?.parse().ok()).collect();
    ids.sort_unstable();
    ids
}

/// Parses the output of `npu-smi info`: a table with two rows for each chip, and then a table of processes.
fn parse_table(output: &str) -> Vec<Device> {
    let (chip_table, process_table) = output.split_once("Process id").unwrap_or((output, ""));
    let chip_rows: Vec<Vec<&str>> = data_rows(chip_table).collect();
    chip_rows.chunks_exact(2).filter_map(|pair| parse_chip(&pair[0], &pair[1], process_table)).collect()
}

/// The first row is `CARD NAME | HEALTH | ...`, and the second is `CHIP [ID] | BUS | LOAD ... USED / TOTAL`.
fn parse_chip(first_row: &[&str], second_row: &[&str], process_table: &str) -> Option<Device> {
    let [card_cell, health, ..] = first_row else { return None };
    let [chip_cell, _, usage, ..] = second_row else { return None };
    let card = numbers(card_cell).next()?;
    let mut chip_numbers = numbers(chip_cell);
    let chip = chip_numbers.next()?;
    // If the card has HBM, its figures come last.
    let used_mebibytes = numbers(usage.rsplit_once('/')?.0).last()?;
    let processes = data_rows(process_table).filter(|row| numbers(row[0]).eq([card, chip]));
    let pids: Vec<u32> = processes.filter_map(|row| row.get(1)?.parse().ok()).collect();
    let health_message = format!("reports its health as {health}; see `npu-smi info -t health -i {card} -c {chip}`");
    Some(Device {
        // Only a card with several chips gives each chip an id of its own.
        index: chip_numbers.next().unwrap_or(card).to_string(),
        uuid: None,
        used_mebibytes,
        load_percent: numbers(usage).next(),
        is_busy: !pids.is_empty() || used_mebibytes > MAX_IDLE_MEBIBYTES,
        pids,
        fault: ["Alarm", "Critical", "UNKNOWN"].contains(health).then(|| health_message.clone()),
        warning: (*health != "OK").then_some(health_message),
        waits_for: None,
    })
}

/// The cells of each row that begins with a number, which leaves out headers and rules.
fn data_rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table
        .lines()
        .map(|line| line.split('|').skip(1).map(str::trim).collect::<Vec<_>>())
        .filter(|row| row.first().is_some_and(|cell| cell.starts_with(|first: char| first.is_ascii_digit())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ATLAS_A2: &str = "\
| npu-smi 24.1.rc1                 Version: 24.1.rc1                                             |
| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip                      | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+===========================+===============+====================================================+
| 2     910B3               | OK            | 97.6        52                0    / 0             |
| 0                         | 0000:C1:00.0  | 0           0    / 0          3525 / 65536         |
+===========================+===============+====================================================+
| 3     910B3               | Warning       | NA          50                0    / 0             |
| 0                         | 0000:C2:00.0  | 87          0    / 0          61234/ 65536         |
| 4     910B3               | Critical      | NA          50                0    / 0             |
| 0                         | 0000:81:00.0  | 0           0    / 0          0    / 65536         |
| NPU     Chip              | Process id    | Process name             | Process memory(MB)      |
| No running processes found in NPU 2                                                            |
| 3       0                 | 4242          | python                   | 57000                   |";

    #[test]
    fn each_chip_has_its_health_memory_and_processes() {
        let [idle, busy, broken] = parse_table(ATLAS_A2).try_into().unwrap();
        assert_eq!(
            idle,
            Device { index: "2".into(), used_mebibytes: 3525, load_percent: Some(0), ..Device::default() }
        );
        assert_eq!((busy.used_mebibytes, busy.is_busy, busy.pids, busy.fault), (61234, true, vec![4242], None));
        assert!(busy.warning.unwrap().contains("Warning") && broken.fault.unwrap().contains("-i 4 -c 0"));
    }

    #[test]
    fn a_card_with_two_chips_and_no_hbm_gives_two_devices() {
        let table = "| 8  310P3 | OK | NA  41  0 / 0 |\n| 0  6 | 0000:01:00.0 | 0  1801 / 44280 |\n"
            .repeat(2)
            .replacen("0  6", "1  7", 1);
        let devices = parse_table(&table);
        assert_eq!(
            devices.iter().map(|chip| (chip.index.as_str(), chip.used_mebibytes)).collect::<Vec<_>>(),
            [("7", 1801), ("6", 1801)]
        );
    }

    #[test]
    fn a_table_that_is_cut_anywhere_is_read_as_far_as_it_goes() {
        assert!((0..ATLAS_A2.len()).map(|cut| parse_table(&ATLAS_A2[..cut]).len()).is_sorted());
    }
}
