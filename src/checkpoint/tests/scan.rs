use super::*;
use crate::domain::run::ScanRequest;

fn scanner(disk: &Disk) -> Scanner {
    Scanner::new(
        disk.folder.framework.clone(),
        CheckpointsConfig { dir: Some(disk.folder.dir.clone()), ..Default::default() },
    )
}

fn afresh() -> ScanRequest {
    ScanRequest { afresh: true, ..ScanRequest::default() }
}

#[test]
fn a_stop_is_told_what_is_wrong_and_which_checkpoint_is_the_last_good_one() {
    let cases = [
        ("iter_0000020/__0_0.distcp", Some("short"), "5 bytes where .metadata says 100", 10),
        ("iter_0000020/run_config.yaml", Some(""), "run_config.yaml is empty", 10),
        (STATE, Some("state 10"), "not that of step 20", 20),
        (STATE, None, "latest_train_state.pt is missing", 20),
        (TEXT, Some(""), "holds no step", 20),
        (TEXT, Some("30"), "names step 30", 20),
    ];
    for (file, content, problem, fallback) in cases {
        let disk = Disk::bridge(&[10, 20]);
        let mut scanner = scanner(&disk);
        assert_eq!(scanner.scan(&ScanRequest::default()).good.unwrap().step, 20);
        disk.change(file, content);
        let report = scanner.scan(&afresh());
        assert_eq!((report.good, report.fallback.unwrap().step), (None, fallback), "{file}");
        assert!(report.problem.as_ref().unwrap().contains(problem), "{:?}", report.problem);
    }
}

#[test]
fn a_save_under_way_is_measured_and_not_trusted() {
    let disk = Disk::bridge(&[10, 20]);
    disk.write("iter_0000030/__0_0.distcp", [0; 42]);
    let report = scanner(&disk).scan(&ScanRequest { measure: true, ..afresh() });
    assert_eq!((report.good.unwrap().step, report.unfinished, report.bytes), (20, vec![30], 42));
}

#[test]
fn a_checkpoint_with_no_seal_counts_once_the_job_is_past_it() {
    let disk = Disk::empty(Generic);
    ["step-5/model.pt", "step-10.pt"].into_iter().for_each(|name| disk.write(name, "x"));
    let mut scanner = scanner(&disk);
    let mut good =
        |step| scanner.scan(&ScanRequest { settled_through: Some(step), ..afresh() }).good.map(|good| good.step);
    assert_eq!([good(4), good(9), good(10)], [None, Some(5), Some(10)]);
}

#[test]
fn a_text_tracker_that_has_overshot_gives_way_until_the_next_save_is_whole() {
    let good = |disk: &Disk| scanner(disk).scan(&afresh()).good.map(|good| good.step);
    assert_eq!(good(&Disk::overshot(&[10, 20], 23)), Some(20));

    // The step that it names has a save of its own under way.
    let (disk, files) = (Disk::overshot(&[10, 20], 30), Format::OldBridge.files(30));
    let mut seen = vec![good(&disk)];
    for (name, bytes) in &files {
        disk.write(name, bytes);
        seen.push(good(&disk));
    }
    assert_eq!(seen, [vec![Some(20); files.len() - 2], vec![None, None, Some(30)]].concat());
}

#[test]
fn an_overshoot_excuses_nothing_else() {
    let cases = [
        ("iter_0000020/__0_0.distcp", Some("short")),
        ("iter_0000020/run_config.yaml", None),
        (STATE, Some("state 10")),
        (STATE, Some("state 23")),
        (STATE, None),
        (TEXT, Some("13")),
    ];
    for (file, content) in cases {
        let disk = Disk::overshot(&[10, 20], 23);
        disk.change(file, content);
        let report = scanner(&disk).scan(&afresh());
        assert!(report.good.is_none() && report.problem.is_some(), "{file} as {content:?}");
    }
    // Megatron-LM resumes by the text tracker.
    let mut disk = Disk::overshot(&[10, 20], 23);
    disk.folder.framework = Disk::empty(MegatronLm).folder.framework;
    assert_eq!(scanner(&disk).scan(&afresh()).good, None);
}

#[test]
fn a_read_that_fails_for_a_reason_that_may_pass_says_nothing_of_the_checkpoint() {
    for file in ["iter_0000020/.metadata", "iter_0000020/run_config.yaml", TEXT, STATE] {
        let disk = Disk::bridge(&[10, 20]);
        disk.change(file, None);
        // Reading its first byte gives EIO.
        std::os::unix::fs::symlink("/proc/self/mem", disk.path(file)).unwrap();
        let report = scanner(&disk).scan(&afresh());
        assert_eq!(report.unreadable.map(|unreadable| unreadable.path), Some(disk.path(file)));
        assert_eq!((report.good, report.fallback, report.problem), (None, None, None), "{file}");
    }
}
