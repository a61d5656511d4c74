//! What a prune and a reclaim delete, and what they must keep.

use std::os::unix::fs::symlink;

use super::*;
use crate::checkpoint::operations::{prune, reclaim, resume, trash};
use crate::checkpoint::reclaim::KeptBecause;
use crate::domain::run::{ResumeContext, SetAsideFrom};

fn keep_last(count: usize) -> CheckpointsConfig {
    CheckpointsConfig { keep_last: Some(count), ..CheckpointsConfig::default() }
}

/// Prunes with `keep_last = 1`, and returns the steps that are left.
fn pruned(fixture: &TestFolder, activity: &JobActivity) -> Vec<u64> {
    let errors = prune::prune(&fixture.folder, activity, &keep_last(1), HashOptions::FULL_SPEED).unwrap().errors;
    assert!(errors.is_empty(), "{errors:?}");
    assert!(trash::contents(&fixture.folder).unwrap().is_empty());
    fixture.steps()
}

#[test]
fn every_format_is_pruned_by_its_steps_whatever_the_files_times() {
    for format in FORMATS {
        let fixture = TestFolder::with(format, &[20, 10, 9_999_990, 10_000_000]);
        fixture.set_modified("iter_10000000", SystemTime::UNIX_EPOCH);
        assert_eq!(pruned(&fixture, &JobActivity::default()), [10_000_000], "{format:?}");
    }
}

/// With `most_recent_k`, this folder makes Bridge delete every real checkpoint.
#[test]
fn an_empty_folder_with_a_high_number_fills_no_quota() {
    let fixture = TestFolder::bridge(&[10, 20]);
    fs::create_dir(fixture.path("iter_0000500")).unwrap();
    assert_eq!(pruned(&fixture, &JobActivity::default()), [20, 500]);
}

#[test]
fn the_newest_checkpoint_is_verified_before_an_older_one_is_deleted() {
    let fixture = TestFolder::bridge(&[10, 20, 30]);
    fixture.hash(30);
    fixture.corrupt_shard(30);
    assert_eq!(pruned(&fixture, &JobActivity::default()), [20, 30]);
}

#[test]
fn links_referenced_checkpoints_and_other_files_are_kept() {
    let fixture = TestFolder::with(SaveFormat::TorchDist, &[10, 20, 30, 40, 50]);
    fixture.save(SaveFormat::TorchDist, "../elsewhere/", 5);
    symlink(fixture.path("../elsewhere/iter_0000005"), fixture.path("iter_0000005")).unwrap();
    symlink("iter_0000020", fixture.path("best")).unwrap();
    symlink(fixture.path("../elsewhere"), fixture.path("iter_0000010/inside")).unwrap();
    fixture.save(SaveFormat::TorchDist, "non_persistent/", 44);
    let others = ["iter_0000007/thesis.tex", "iter_0000010.bak/__0_0.distcp", "release/mp_rank_00/model_optim_rng.pt"];
    for name in others {
        fixture.write(name, "x");
    }
    let activity = JobActivity { named_entries: vec!["iter_0000030".to_owned()], ..JobActivity::default() };
    assert_eq!(pruned(&fixture, &activity), [0, 5, 7, 20, 30, 44, 50]);
    assert!(others.iter().all(|name| fixture.path(name).exists()) && fixture.entry(5).problem().is_none());
}

#[test]
fn what_either_tracker_names_and_what_is_being_loaded_stays() {
    let fixture = TestFolder::bridge(&[10, 20, 30, 40]);
    fixture.write(TEXT_TRACKER, "20");
    assert_eq!(pruned(&fixture, &JobActivity { loading: Some(10), ..RUNNING_JOB }), [10, 20, 40]);
}

#[test]
fn a_legacy_checkpoint_that_lacks_a_rank_replaces_none() {
    let fixture = TestFolder::with(SaveFormat::Legacy, &[10, 20, 30]);
    fs::remove_dir_all(fixture.path("iter_0000030/mp_rank_01")).unwrap();
    assert_eq!(pruned(&fixture, &JobActivity::default()), [20, 30]);
}

#[test]
fn loader_state_is_pruned_with_its_checkpoint() {
    let fixture = TestFolder::bridge(&[10, 20]);
    let state_of = |step: u64| format!("energon/iter_{step:07}/train_dataloader_dprank000.pt");
    for step in [10, 20, 30] {
        fixture.write(&state_of(step), "x");
    }
    fixture.write("evals/iter_0000010/scores.json", "x");
    pruned(&fixture, &RUNNING_JOB);
    assert_eq!([10, 20, 30].map(|step| fixture.path(&state_of(step)).exists()), [false, true, true]);
    assert!(fixture.path("evals/iter_0000010/scores.json").exists());
}

#[test]
fn a_checkpoint_with_no_seal_replaces_none_until_the_job_is_past_it() {
    let fixture = TestFolder::empty(Generic);
    for name in ["step-5.pt", "step-10.pt", "step-15.pt"] {
        fixture.write(name, "x");
    }
    assert_eq!(pruned(&fixture, &RUNNING_JOB), [10, 15]);
}

#[test]
fn reclaiming_spares_pins_and_what_may_be_the_last_good_checkpoint() {
    let fixture = TestFolder::bridge(&[10, 20, 30]);
    pins::pin(&fixture.folder, 30).unwrap();
    rollback::to_step(&fixture.folder, 10, HashOptions::FULL_SPEED).unwrap();
    let reclaim = || {
        let reclaimed =
            reclaim::reclaim(&fixture.folder, &JobActivity::default(), Some(HashOptions::FULL_SPEED)).unwrap();
        reclaimed.iter().map(|outcome| outcome.kept).collect::<Vec<_>>()
    };
    fixture.corrupt_shard(10);
    fixture.change("iter_0000010/__1_0.distcp", None);
    assert!(reclaim() == [Some(KeptBecause::NoOtherGoodCheckpoint), Some(KeptBecause::Pinned)]);
    fixture.save(SaveFormat::Bridge, "", 10);
    assert!(reclaim() == [None, Some(KeptBecause::Pinned)]);
    assert_eq!(fixture.set_aside_steps(), [30]);
}

#[test]
fn reclaiming_spares_a_suspect_that_may_be_the_last_whole_one() {
    let fixture = TestFolder::with(SaveFormat::Legacy, &[10, 20]);
    let avoid = Some(SetAsideFrom { from: 20, why: "it failed twice".to_owned() });
    let resume_context = ResumeContext { avoid, ..Default::default() };
    resume::prepare(&fixture.folder, &resume_context, false, HashOptions::FULL_SPEED, &drop).unwrap();
    fs::remove_dir_all(fixture.path("iter_0000010")).unwrap();
    reclaim::reclaim(&fixture.folder, &JobActivity::default(), Some(HashOptions::FULL_SPEED)).unwrap();
    assert_eq!(fixture.set_aside_steps(), [20]);
}

#[test]
fn a_text_tracker_that_has_overshot_does_not_make_a_later_save_complete() {
    let fixture = TestFolder::overshot(&[10, 20], 40);
    for step in [30, 40] {
        fixture.write(&format!("iter_{step:07}/{SHARD}"), "part");
    }
    assert_eq!(fixture.health_of_each(&RUNNING_JOB), [Complete, Complete, Writing, Writing]);
    assert_eq!((pruned(&fixture, &RUNNING_JOB), fixture.catalog().tracker_problem), (vec![20, 30, 40], None));
}
