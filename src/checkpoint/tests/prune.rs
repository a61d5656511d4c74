use std::os::unix::fs::symlink;

use super::*;
use crate::checkpoint::reclaim::Kept;
use crate::checkpoint::{prune, reclaim};

fn keep_last(count: usize) -> CheckpointsConfig {
    CheckpointsConfig { keep_last: Some(count), ..CheckpointsConfig::default() }
}

/// Returns the steps that are left.
fn pruned(disk: &Disk, activity: &JobActivity) -> Vec<u64> {
    let errors = prune::prune(&disk.folder, activity, &keep_last(1), HashOptions::FULL).unwrap().errors;
    assert!(errors.is_empty(), "{errors:?}");
    assert!(trash::contents(&disk.folder).unwrap().is_empty());
    disk.steps()
}

#[test]
fn every_format_is_pruned_by_its_steps_whatever_the_files_times() {
    for format in FORMATS {
        let disk = Disk::with(format, &[20, 10, 9_999_990, 10_000_000]);
        disk.set_modified("iter_10000000", SystemTime::UNIX_EPOCH);
        assert_eq!(pruned(&disk, &JobActivity::default()), [10_000_000], "{format:?}");
    }
}

/// With `most_recent_k`, this folder makes Bridge delete every real checkpoint.
#[test]
fn an_empty_folder_with_a_high_number_fills_no_quota() {
    let disk = Disk::bridge(&[10, 20]);
    fs::create_dir(disk.path("iter_0000500")).unwrap();
    assert_eq!(pruned(&disk, &JobActivity::default()), [20, 500]);
}

#[test]
fn the_newest_is_read_against_its_checksums_before_an_older_one_goes() {
    let disk = Disk::bridge(&[10, 20, 30]);
    disk.deep(30);
    disk.rot(30);
    assert_eq!(pruned(&disk, &JobActivity::default()), [20, 30]);
}

#[test]
fn what_is_not_a_plain_checkpoint_of_the_runs_stays() {
    let disk = Disk::with(Format::TorchDist, &[10, 20, 30, 40, 50]);
    disk.save(Format::TorchDist, "../elsewhere/", 5);
    symlink(disk.path("../elsewhere/iter_0000005"), disk.path("iter_0000005")).unwrap();
    symlink("iter_0000020", disk.path("best")).unwrap();
    symlink(disk.path("../elsewhere"), disk.path("iter_0000010/inside")).unwrap();
    disk.save(Format::TorchDist, "non_persistent/", 44);
    let others = ["iter_0000007/thesis.tex", "iter_0000010.bak/__0_0.distcp", "release/mp_rank_00/model_optim_rng.pt"];
    others.into_iter().for_each(|name| disk.write(name, "x"));
    let activity = JobActivity { named: vec!["iter_0000030".to_owned()], ..JobActivity::default() };
    assert_eq!(pruned(&disk, &activity), [0, 5, 7, 20, 30, 44, 50]);
    assert!(others.iter().all(|name| disk.path(name).exists()) && disk.entry(5).problem().is_none());
}

#[test]
fn what_either_tracker_names_and_what_is_being_loaded_stays() {
    let disk = Disk::bridge(&[10, 20, 30, 40]);
    disk.write(TEXT, "20");
    assert_eq!(pruned(&disk, &JobActivity { loading: Some(10), ..LIVE }), [10, 20, 40]);
}

#[test]
fn a_legacy_checkpoint_that_lacks_a_rank_replaces_none() {
    let disk = Disk::with(Format::Legacy, &[10, 20, 30]);
    fs::remove_dir_all(disk.path("iter_0000030/mp_rank_01")).unwrap();
    assert_eq!(pruned(&disk, &JobActivity::default()), [20, 30]);
}

#[test]
fn loader_state_shares_its_checkpoints_fate() {
    let disk = Disk::bridge(&[10, 20]);
    let state_of = |step: u64| format!("energon/iter_{step:07}/train_dataloader_dprank000.pt");
    [10, 20, 30].into_iter().for_each(|step| disk.write(&state_of(step), "x"));
    disk.write("evals/iter_0000010/scores.json", "x");
    pruned(&disk, &LIVE);
    assert_eq!([10, 20, 30].map(|step| disk.path(&state_of(step)).exists()), [false, true, true]);
    assert!(disk.path("evals/iter_0000010/scores.json").exists());
}

#[test]
fn a_checkpoint_with_no_seal_replaces_none_until_the_job_is_past_it() {
    let disk = Disk::empty(Generic);
    ["step-5.pt", "step-10.pt", "step-15.pt"].into_iter().for_each(|name| disk.write(name, "x"));
    assert_eq!(pruned(&disk, &LIVE), [10, 15]);
}

#[test]
fn reclaiming_spares_pins_and_what_may_be_the_last_good_checkpoint() {
    let disk = Disk::bridge(&[10, 20, 30]);
    pins::pin(&disk.folder, 30).unwrap();
    rollback::to_step(&disk.folder, 10, HashOptions::FULL).unwrap();
    let reclaim = || {
        let reclaimed = reclaim::reclaim(&disk.folder, &JobActivity::default(), Some(HashOptions::FULL)).unwrap();
        reclaimed.iter().map(|one| one.kept).collect::<Vec<_>>()
    };
    disk.rot(10);
    disk.change("iter_0000010/__1_0.distcp", None);
    assert!(reclaim() == [Some(Kept::NoOtherGoodOne), Some(Kept::Pinned)]);
    disk.save(Format::Bridge, "", 10);
    assert!(reclaim() == [None, Some(Kept::Pinned)]);
    assert_eq!(disk.set_aside(), [30]);
}

#[test]
fn reclaiming_spares_a_suspect_that_may_be_the_last_whole_one() {
    let disk = Disk::with(Format::Legacy, &[10, 20]);
    let avoid = Some(crate::domain::run::SetAsideFrom { from: 20, why: "it failed twice".to_owned() });
    let resume_context = crate::domain::run::ResumeContext { avoid, ..Default::default() };
    crate::checkpoint::resume::prepare(&disk.folder, &resume_context, false, HashOptions::FULL, &drop).unwrap();
    fs::remove_dir_all(disk.path("iter_0000010")).unwrap();
    reclaim::reclaim(&disk.folder, &JobActivity::default(), Some(HashOptions::FULL)).unwrap();
    assert_eq!(disk.set_aside(), [20]);
}

#[test]
fn a_text_tracker_that_has_overshot_vouches_for_no_later_save() {
    let disk = Disk::overshot(&[10, 20], 40);
    [30, 40].into_iter().for_each(|step| disk.write(&format!("iter_{step:07}/{SHARD}"), "part"));
    assert_eq!(disk.healths(&LIVE), [Complete, Complete, Writing, Writing]);
    assert_eq!((pruned(&disk, &LIVE), disk.catalog().tracker_problem), (vec![20, 30, 40], None));
}
