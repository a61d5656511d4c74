//! How a checkpoint's health is judged from its files and its checksums.

use super::*;

#[test]
fn a_save_in_progress_is_never_called_corrupt_or_good_too_soon() {
    for format in FORMATS {
        let fixture = TestFolder::with(format, &[10]);
        let files = format.files(20);
        for (index, (name, bytes)) in files.iter().enumerate() {
            assert!(!fixture.health_of_each(&JobActivity::default()).contains(&Corrupt), "{format:?} before {name}");
            let catalog = Catalog::read(&fixture.folder, &RUNNING_JOB).unwrap();
            assert_eq!(
                catalog.facts().iter().filter(|facts| facts.is_good()).count(),
                1 + counts_as_saved(&files, index)
            );
            fixture.write(name, bytes);
        }
        assert_eq!(fixture.health_of_each(&RUNNING_JOB), [Complete, Complete], "{format:?}");
        assert_eq!(fixture.catalog().tracker_problem, None);
    }
}

/// Returns 1 if everything but the text tracker has been written, and the format has a state tracker, which takes
/// precedence. Returns 0 otherwise.
fn counts_as_saved(files: &[(String, Vec<u8>)], written: usize) -> usize {
    usize::from(written + 1 == files.len() && files[written - 1].0 == STATE_TRACKER)
}

#[test]
fn each_kind_of_damage_is_named() {
    let cases = [
        (SaveFormat::Bridge, SHARD, Some("short"), Corrupt, "5 bytes where .metadata says 100"),
        (SaveFormat::Bridge, SHARD, None, Corrupt, "__0_0.distcp is missing"),
        (SaveFormat::Bridge, ".metadata", Some("junk"), Corrupt, "cannot be understood"),
        (SaveFormat::Bridge, ".metadata", None, Corrupt, ".metadata is missing"),
        (SaveFormat::Bridge, "metadata.json", None, Corrupt, "metadata.json is missing"),
        (SaveFormat::Bridge, "train_state.pt", Some("PK\x03\x04 cut"), Incomplete, "cut short"),
        (SaveFormat::Bridge, "run_config.yaml", Some(""), Incomplete, "run_config.yaml is empty"),
        (SaveFormat::Bridge, "run_config.yaml", Some("checkpoint:\n  ckp"), Incomplete, "run_config.yaml is cut short"),
        (SaveFormat::Legacy, "mp_rank_01/model_optim_rng.pt", Some("PK"), Incomplete, "cut short"),
        (SaveFormat::OldBridge, "common.pt", None, Corrupt, "common.pt is missing"),
        (SaveFormat::FsdpDtensor, "__1_0.distcp", Some(""), Corrupt, "0 bytes"),
        (SaveFormat::TorchDist, "metadata.json", None, Incomplete, "metadata.json is missing"),
        (SaveFormat::Legacy, "mp_rank_01/model_optim_rng.pt", None, Incomplete, "mp_rank_01"),
    ];
    for (format, file, content, health, problem) in cases {
        let fixture = TestFolder::with(format, &[10, 20]);
        fixture.change(&format!("iter_0000010/{file}"), content);
        assert_eq!(fixture.health_of_each(&RUNNING_JOB), [health, Complete], "{format:?} {file}");
        assert!(fixture.entry(10).problem().unwrap().contains(problem), "{format:?} {file}");
    }
}

#[test]
fn an_async_save_counts_as_writing_until_the_log_confirms_it() {
    let fixture = TestFolder::bridge(&[10]);
    fixture.write(&format!("iter_0000020/{SHARD}"), "some");
    let log = "saving checkpoint at iteration 20 to x\n  scheduled an async checkpoint save at iteration 20 to x\n \
               iteration 27/ 99 | consumed samples: 1 | lm loss: 1.0 |";
    assert_eq!(fixture.health_of_each(&fixture.job_with_log(log)), [Complete, Writing]);
    assert_eq!(fixture.health_of_each(&JobActivity::default()), [Complete, Incomplete]);
}

#[test]
fn a_save_over_an_old_one_is_writing_although_the_old_metadata_fits() {
    let fixture = TestFolder::bridge(&[10, 20]);
    assert_eq!(
        fixture.health_of_each(&fixture.job_with_log("saving checkpoint at iteration 20 to x")),
        [Complete, Writing]
    );
}

#[test]
fn changed_bytes_make_a_checkpoint_corrupt_until_they_are_restored() {
    let fixture = TestFolder::bridge(&[10]);
    assert_eq!([fixture.hash(10), fixture.hash(10)], [HashOutcome::Recorded, HashOutcome::Intact]);
    fixture.corrupt_shard(10);
    assert_eq!(fixture.entry(10).facts.health, Complete);
    assert_eq!(fixture.hash(10), HashOutcome::Damaged(format!("{SHARD} has changed since it was saved")));
    assert_eq!(fixture.entry(10).facts.health, Corrupt);
    fixture.write(&format!("iter_0000010/{SHARD}"), [7; 100]);
    assert_eq!((fixture.hash(10), fixture.entry(10).facts.health), (HashOutcome::Intact, Complete));
}

#[test]
fn checksums_belong_to_a_save_and_not_to_its_step() {
    let fixture = TestFolder::bridge(&[10]);
    fixture.hash(10);
    fixture.write(&format!("iter_0000010/{SHARD}"), [1; 100]);
    assert!(matches!(fixture.hash(10), HashOutcome::Damaged(_)));
    for (name, _) in SaveFormat::Bridge.files(10) {
        fixture.set_modified(&name, SystemTime::now() + Duration::from_secs(5));
    }
    assert_eq!((fixture.entry(10).has_checksums, fixture.hash(10)), (false, HashOutcome::Recorded));
}

#[test]
fn loader_state_is_covered_and_what_a_user_adds_is_not() {
    let fixture = TestFolder::bridge(&[10]);
    let loader_state = "energon/iter_0000010/train_dataloader_dprank000.pt";
    for name in [loader_state, "iter_0000010/hf/config.json", "iter_0000010/notes.txt"] {
        fixture.write(name, "one");
    }
    fixture.hash(10);
    for name in ["iter_0000010/hf/config.json", "iter_0000010/notes.txt"] {
        fixture.write(name, "another");
    }
    assert_eq!(fixture.hash(10), HashOutcome::Intact);
    fixture.change(loader_state, None);
    assert!(fixture.entry(10).problem().unwrap().contains("train_dataloader_dprank000.pt is missing"));
}

#[test]
fn checksums_from_a_newer_trainctl_are_not_ignored() {
    let fixture = TestFolder::bridge(&[10]);
    fixture.write("../ckpt.trainctl/checksums/ckpt-iter_0000010.json", r#"{"format": 2}"#);
    assert!(fixture.entry(10).problem().unwrap().contains("newer trainctl"));
}
