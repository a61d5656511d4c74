//! Huawei's Ascend NPUs.

use std::path::Path;

use super::{Access, Ask, Device, Silence, Terms, Vendor, numbers};
use crate::config::{BindMount, Config, Gpus};

/// The driver itself holds over 3 GiB of an idle 910B.
const IDLE_MEBIBYTES: u64 = 8192;
const MANAGEMENT_NODES: [&str; 3] = ["/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"];
const DRIVER: [&str; 5] = [
    "/usr/local/dcmi",
    "/usr/local/bin/npu-smi",
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/version.info",
    "/etc/ascend_install.info",
];
const OTHER_TOOL: &str = "/usr/local/sbin/npu-smi";

pub struct Ascend;

impl Vendor for Ascend {
    fn terms(&self) -> Terms {
        Terms {
            noun: "NPU",
            tool: "npu-smi",
            report: &["info"],
            visible_variable: "ASCEND_RT_VISIBLE_DEVICES",
            infiniband_user: None,
        }
    }

    fn inventory(&self, ask: Ask<'_>) -> Result<Option<Vec<Device>>, Silence> {
        Ok(Some(read_table(&ask(&["info"])?)).filter(|devices| !devices.is_empty()))
    }

    fn access(&self, config: &Config) -> Access {
        let Some(docker) = &config.docker else { return Access::default() };
        let ids = match &docker.gpus {
            Gpus::Only(ids) => ids.clone(),
            _ => every_id(config).iter().map(u32::to_string).collect(),
        };
        // Ascend's own runtime brings the devices and the driver.
        if docker.runtime.is_some() {
            return Access { env: vec![("ASCEND_VISIBLE_DEVICES".to_owned(), ids.join(","))], ..Access::default() };
        }
        let driver = DRIVER.iter().chain((!config.is_remote()).then_some(&OTHER_TOOL)).map(Path::new);
        Access {
            devices: ids
                .iter()
                .map(|id| format!("/dev/davinci{id}"))
                .chain(MANAGEMENT_NODES.map(str::to_owned))
                .collect(),
            mounts: driver
                .filter(|path| config.is_remote() || path.exists())
                .map(|path| BindMount::in_place(path, true))
                .collect(),
            ..Access::default()
        }
    }
}

/// Another host's devices cannot be listed from here, and are taken to count from 0.
fn every_id(config: &Config) -> Vec<u32> {
    let nodes = std::fs::read_dir("/dev").into_iter().flatten().flatten().filter(|_| !config.is_remote());
    let mut ids: Vec<u32> =
        nodes.filter_map(|node| node.file_name().to_str()?.strip_prefix("davinci")?.parse().ok()).collect();
    ids.sort_unstable();
    if ids.is_empty() { (0..config.job.nproc_per_node.unwrap_or(1).min(64)).collect() } else { ids }
}

/// Each chip has two rows: `card name | health | ...`, then `chip [id] | bus | ... used / total`. Processes follow.
fn read_table(table: &str) -> Vec<Device> {
    let (chips, processes) = table.split_once("Process id").unwrap_or((table, ""));
    let chips: Vec<Vec<&str>> = rows(chips).collect();
    let read = |pair: &[Vec<&str>]| {
        let ([card, health, ..], [chip, _, usage, ..]) = (pair[0].as_slice(), pair[1].as_slice()) else { return None };
        let (card, mut ids) = (numbers(card).next()?, numbers(chip));
        let chip = ids.next()?;
        // HBM comes last, where the card has any.
        let used_mebibytes = numbers(usage.rsplit_once('/')?.0).last()?;
        let on_it = rows(processes).filter(|row| numbers(row[0]).eq([card, chip]));
        let holders: Vec<u32> = on_it.filter_map(|row| row.get(1)?.parse().ok()).collect();
        let state = format!("has the health {health}; see `npu-smi info -t health -i {card} -c {chip}`");
        Some(Device {
            index: ids.next().unwrap_or(card).to_string(),
            uuid: None,
            used_mebibytes,
            load_percent: numbers(usage).next(),
            is_busy: !holders.is_empty() || used_mebibytes > IDLE_MEBIBYTES,
            holders,
            fault: ["Alarm", "Critical", "UNKNOWN"].contains(health).then(|| state.clone()),
            caution: (*health != "OK").then_some(state),
            awaits: None,
        })
    };
    chips.chunks_exact(2).filter_map(read).collect()
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    let cells = |line| str::split(line, '|').skip(1).map(str::trim).collect::<Vec<_>>();
    table
        .lines()
        .map(cells)
        .filter(|row| row.first().is_some_and(|first| first.starts_with(|digit: char| digit.is_ascii_digit())))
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
    fn each_chip_has_its_health_memory_and_holders() {
        let [idle, busy, broken] = read_table(ATLAS_A2).try_into().unwrap();
        assert_eq!(
            idle,
            Device { index: "2".into(), used_mebibytes: 3525, load_percent: Some(0), ..Device::default() }
        );
        assert_eq!((busy.used_mebibytes, busy.is_busy, busy.holders, busy.fault), (61234, true, vec![4242], None));
        assert!(busy.caution.unwrap().contains("Warning") && broken.fault.unwrap().contains("-i 4 -c 0"));
    }

    #[test]
    fn a_card_with_two_chips_and_no_hbm_gives_two_devices() {
        let table = "| 8  310P3 | OK | NA  41  0 / 0 |\n| 0  6 | 0000:01:00.0 | 0  1801 / 44280 |\n"
            .repeat(2)
            .replacen("0  6", "1  7", 1);
        let devices = read_table(&table);
        assert_eq!(
            devices.iter().map(|chip| (chip.index.as_str(), chip.used_mebibytes)).collect::<Vec<_>>(),
            [("7", 1801), ("6", 1801)]
        );
    }

    #[test]
    fn a_table_that_is_cut_anywhere_is_read_as_far_as_it_goes() {
        assert!((0..ATLAS_A2.len()).map(|cut| read_table(&ATLAS_A2[..cut]).len()).is_sorted());
    }
}
