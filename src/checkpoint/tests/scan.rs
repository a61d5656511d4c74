//! What the supervisor's scan reports during and after a save.

use super::*;
use crate::domain::run::ScanRequest;

fn scanner(fixture: &TestFolder) -> Scanner {
    Scanner::new(
        fixture.folder.framework.clone(),
        CheckpointsConfig { dir: Some(fixture.folder.dir.clone()), ..Default::default() },
    )
}

fn afresh() -> ScanRequest {
    ScanRequest { recheck_all: true, ..ScanRequest::default() }
}

#[test]
fn a_scan_reports_the_problem_and_the_last_good_checkpoint() {
    let cases = [
        ("iter_0000020/__0_0.distcp", Some("short"), "5 bytes where .metadata says 100", 10),
        ("iter_0000020/run_config.yaml", Some(""), "run_config.yaml is empty", 10),
        (STATE_TRACKER, Some("state 10"), "not that of step 20", 20),
        (STATE_TRACKER, None, "latest_train_state.pt is missing", 20),
        (TEXT_TRACKER, Some(""), "holds no step", 20),
        (TEXT_TRACKER, Some("30"), "names step 30", 20),
    ];
    for (file, content, problem, fallback) in cases {
        let fixture = TestFolder::bridge(&[10, 20]);
        let mut scanner = scanner(&fixture);
        assert_eq!(scanner.scan(&ScanRequest::default()).good.unwrap().step, 20);
        fixture.change(file, content);
        let report = scanner.scan(&afresh());
        assert_eq!((report.good, report.fallback.unwrap().step), (None, fallback), "{file}");
        assert!(report.problem.as_ref().unwrap().contains(problem), "{:?}", report.problem);
    }
}

#[test]
fn a_save_under_way_is_measured_and_not_trusted() {
    let fixture = TestFolder::bridge(&[10, 20]);
    fixture.write("iter_0000030/__0_0.distcp", [0; 42]);
    let report = scanner(&fixture).scan(&ScanRequest { measure_bytes: true, ..afresh() });
    assert_eq!((report.good.unwrap().step, report.unfinished, report.bytes), (20, vec![30], 42));
}

#[test]
fn a_checkpoint_with_no_seal_counts_once_the_job_is_past_it() {
    let fixture = TestFolder::empty(Generic);
    for name in ["step-5/model.pt", "step-10.pt"] {
        fixture.write(name, "x");
    }
    let mut scanner = scanner(&fixture);
    let mut good = |step| {
        scanner.scan(&ScanRequest { assume_complete_through: Some(step), ..afresh() }).good.map(|good| good.step)
    };
    assert_eq!([good(4), good(9), good(10)], [None, Some(5), Some(10)]);
}

#[test]
fn a_text_tracker_that_has_overshot_is_ignored_until_the_next_save_is_complete() {
    let good = |fixture: &TestFolder| scanner(fixture).scan(&afresh()).good.map(|good| good.step);
    assert_eq!(good(&TestFolder::overshot(&[10, 20], 23)), Some(20));

    // The step in the text tracker has a save of its own in progress.
    let fixture = TestFolder::overshot(&[10, 20], 30);
    let files = SaveFormat::OldBridge.files(30);
    let mut seen = vec![good(&fixture)];
    for (name, bytes) in &files {
        fixture.write(name, bytes);
        seen.push(good(&fixture));
    }
    assert_eq!(seen, [vec![Some(20); files.len() - 2], vec![None, None, Some(30)]].concat());
}

#[test]
fn other_problems_are_still_reported_when_the_text_tracker_has_overshot() {
    let cases = [
        ("iter_0000020/__0_0.distcp", Some("short")),
        ("iter_0000020/run_config.yaml", None),
        (STATE_TRACKER, Some("state 10")),
        (STATE_TRACKER, Some("state 23")),
        (STATE_TRACKER, None),
        (TEXT_TRACKER, Some("13")),
    ];
    for (file, content) in cases {
        let fixture = TestFolder::overshot(&[10, 20], 23);
        fixture.change(file, content);
        let report = scanner(&fixture).scan(&afresh());
        assert!(report.good.is_none() && report.problem.is_some(), "{file} as {content:?}");
    }
    // Megatron-LM resumes by the text tracker.
    let mut fixture = TestFolder::overshot(&[10, 20], 23);
    fixture.folder.framework = TestFolder::empty(MegatronLm).folder.framework;
    assert_eq!(scanner(&fixture).scan(&afresh()).good, None);
}

#[test]
fn a_transient_read_error_is_not_blamed_on_the_checkpoint() {
    for file in ["iter_0000020/.metadata", "iter_0000020/run_config.yaml", TEXT_TRACKER, STATE_TRACKER] {
        let fixture = TestFolder::bridge(&[10, 20]);
        fixture.change(file, None);
        // Reading its first byte gives EIO.
        std::os::unix::fs::symlink("/proc/self/mem", fixture.path(file)).unwrap();
        let report = scanner(&fixture).scan(&afresh());
        assert_eq!(report.unreadable.map(|unreadable| unreadable.path), Some(fixture.path(file)));
        assert_eq!((report.good, report.fallback, report.problem), (None, None, None), "{file}");
    }
}
