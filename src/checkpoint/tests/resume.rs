//! Which checkpoint a launch resumes from, and what a rollback and its undo move.

use super::*;
use crate::checkpoint::operations::resume;
use crate::domain::run::{Checkpoint, ResumeContext, ResumePoint};

fn prepare(fixture: &TestFolder, resume_context: &ResumeContext) -> Result<ResumePoint, String> {
    resume::prepare(&fixture.folder, resume_context, false, HashOptions::FULL_SPEED, &drop)
        .map_err(|error| format!("{error:#}"))
}

/// Prepares a launch, and returns the step that it resumes from. Also checks that the tracker files point at that step.
#[track_caller]
fn resumed(fixture: &TestFolder) -> Option<u64> {
    let step = prepare(fixture, &ResumeContext::default()).unwrap().checkpoint.map(|checkpoint| checkpoint.step);
    let catalog = fixture.catalog();
    let tracked =
        catalog.entries.iter().filter(|entry| entry.facts.tracked && entry.dir.kind == CheckpointKind::Persistent);
    assert_eq!(tracked.map(|entry| entry.dir.step).collect::<Vec<_>>(), Vec::from_iter(step));
    assert_eq!(catalog.tracker_problem, None);
    step
}

#[test]
fn a_death_at_any_point_of_a_save_resumes_from_a_whole_checkpoint() {
    for (format, before) in FORMATS.into_iter().flat_map(|format| [(format, Some(10)), (format, None)]) {
        let files = format.files(20);
        for written in 0..=files.len() {
            let fixture = TestFolder::with(format, before.as_slice());
            for (name, bytes) in &files[..written] {
                fixture.write(name, bytes);
            }
            fixture
                .folder
                .update_loss_history(&fixture.job_with_log("saving checkpoint at iteration 20 to x"))
                .unwrap();
            let resume_context = ResumeContext { began_at_step_0: true, ..ResumeContext::default() };
            let step = prepare(&fixture, &resume_context).unwrap().checkpoint.map(|checkpoint| checkpoint.step);
            // The legacy format has only its tracker to show that it is whole.
            let missing = |(name, _): &(String, _)| name.starts_with("iter_") || format == SaveFormat::Legacy;
            let expected = if files[written..].iter().any(missing) { before } else { Some(20) };
            assert_eq!((step, resumed(&fixture)), (expected, expected), "{format:?} after {written} files");
            assert_eq!(fixture.steps().last().copied(), expected);
        }
    }
}

#[test]
fn lost_or_wrong_trackers_are_pointed_at_the_newest_good_checkpoint() {
    let cases: [&[(&str, Option<&str>)]; 7] = [
        &[(TEXT_TRACKER, None), (STATE_TRACKER, None)],
        &[(TEXT_TRACKER, Some("")), (STATE_TRACKER, Some(""))],
        &[(STATE_TRACKER, Some(""))],
        &[(TEXT_TRACKER, Some("10"))],
        &[(STATE_TRACKER, Some("state 10"))],
        &[(TEXT_TRACKER, Some("\u{feff}twenty"))],
        &[(TEXT_TRACKER, Some("30")), (STATE_TRACKER, Some("state 30"))],
    ];
    for changes in cases {
        let fixture = TestFolder::bridge(&[10, 20]);
        for (file, content) in changes {
            fixture.change(file, *content);
        }
        assert_eq!((resumed(&fixture), fixture.set_aside_steps()), (Some(20), vec![]), "{changes:?}");
    }
}

#[test]
fn trackers_that_were_turned_back_together_are_obeyed_and_nothing_is_deleted() {
    let fixture = TestFolder::bridge(&[20, 30, 10]);
    assert_eq!((resumed(&fixture), fixture.set_aside_steps()), (Some(10), vec![20, 30]));
    rollback::undo(&fixture.folder, None).unwrap();
    assert_eq!((resumed(&fixture), fixture.set_aside_steps()), (Some(30), vec![]));
}

#[test]
fn a_launch_falls_back_past_every_kind_of_damage() {
    let fixture = TestFolder::bridge(&[10, 20, 30, 40]);
    fixture.hash(20);
    fixture.corrupt_shard(20);
    fixture.change("iter_0000030/__1_0.distcp", None);
    fixture.change("iter_0000040/__1_0.distcp", Some("short"));
    assert_eq!((resumed(&fixture), fixture.set_aside_steps()), (Some(10), vec![20, 30, 40]));
}

#[test]
fn with_no_good_checkpoint_a_launch_refuses_unless_it_is_fresh() {
    let fixture = TestFolder::bridge(&[10]);
    fixture.change("iter_0000010/__1_0.distcp", Some("short"));
    assert!(prepare(&fixture, &ResumeContext::default()).unwrap_err().contains("--fresh"));
    assert_eq!(fixture.steps(), [10]);
    assert_eq!(
        resume::prepare(&fixture.folder, &ResumeContext::default(), true, HashOptions::FULL_SPEED, &drop).unwrap(),
        ResumePoint::default()
    );
    assert_eq!((resumed(&fixture), fixture.set_aside_steps()), (None, vec![10]));
}

#[test]
fn a_launch_refuses_if_it_finds_the_only_checkpoint_corrupt() {
    let fixture = TestFolder::bridge(&[10]);
    fixture.hash(10);
    fixture.corrupt_shard(10);
    for tracker in [TEXT_TRACKER, STATE_TRACKER] {
        fixture.change(tracker, None);
    }
    assert!(prepare(&fixture, &ResumeContext::default()).unwrap_err().contains("--fresh"));
    assert_eq!(fixture.steps(), [10]);
}

#[test]
fn putting_back_a_damaged_one_keeps_what_is_known_of_later_steps() {
    let fixture = TestFolder::bridge(&[10, 20]);
    fixture.change("iter_0000020/__1_0.distcp", Some("short"));
    assert_eq!(resumed(&fixture), Some(10));
    for step in [20, 30] {
        fixture.save(SaveFormat::Bridge, "", step);
    }
    fixture
        .folder
        .update_loss_history(&fixture.job_with_log(" validation loss at iteration 30 | lm loss value: 2.5E+00 | "))
        .unwrap();
    rollback::undo(&fixture.folder, Some(1)).unwrap();
    assert_eq!(fixture.catalog().loss_history.steps.validation.get(&30), Some(&2.5));
}

#[test]
fn an_empty_folder_is_refused_where_a_tracker_or_the_journal_knows_of_a_checkpoint() {
    let fixture = TestFolder::bridge(&[]);
    let checkpoint = Some(Checkpoint { step: 10, path: fixture.path("iter_0000010") });
    assert!(
        prepare(&fixture, &ResumeContext { checkpoint, ..ResumeContext::default() })
            .unwrap_err()
            .contains("saved step 10")
    );
    let checkpoint = Some(Checkpoint { step: 10, path: "/before/iter_0000010".into() });
    assert!(
        prepare(&fixture, &ResumeContext { checkpoint, ..ResumeContext::default() })
            .unwrap_err()
            .contains("saved /before/")
    );
    fixture.write(TEXT_TRACKER, "10");
    assert!(prepare(&fixture, &ResumeContext::default()).unwrap_err().contains("a tracker file there names one"));
}

#[test]
fn a_checkpoint_with_no_seal_is_not_resumed_if_the_job_died_in_it() {
    for (ended_at, expected) in [(None, 10), (Some(12), 10), (Some(10), 5), (Some(8), 5)] {
        let fixture = TestFolder::empty(Generic);
        for name in ["step-5.pt", "step-10.pt"] {
            fixture.write(name, "x");
        }
        let point = prepare(&fixture, &ResumeContext { ended_at, ..ResumeContext::default() }).unwrap();
        assert_eq!(point.checkpoint.unwrap().step, expected, "{ended_at:?}");
    }
}

#[test]
fn a_cancelled_check_moves_nothing() {
    let fixture = TestFolder::bridge(&[10, 20]);
    fixture.hash(20);
    let hash_options = HashOptions { is_cancelled: &|| true, ..HashOptions::FULL_SPEED };
    assert!(resume::prepare(&fixture.folder, &ResumeContext::default(), false, hash_options, &drop).is_err());
    assert_eq!((fixture.steps(), resumed(&fixture)), (vec![10, 20], Some(20)));
}

#[test]
fn a_first_or_fresh_launch_starts_from_release() {
    let fixture = TestFolder::with(SaveFormat::Legacy, &[]);
    fixture.write("release/mp_rank_00/model_optim_rng.pt", "weights");
    let tracker = || fs::read_to_string(fixture.path(TEXT_TRACKER)).unwrap();
    assert_eq!((resumed(&fixture), tracker().as_str()), (None, "release"));
    fixture.save(SaveFormat::Legacy, "", 10);
    assert_eq!(resumed(&fixture), Some(10));
    resume::prepare(&fixture.folder, &ResumeContext::default(), true, HashOptions::FULL_SPEED, &drop).unwrap();
    assert_eq!((fixture.steps(), tracker().as_str()), (vec![0], "release"));
}

#[test]
fn a_non_persistent_checkpoint_wins_only_while_it_is_good_and_not_rolled_back() {
    let fixture = TestFolder::bridge(&[10, 20]);
    for step in [22, 24] {
        fixture.save(SaveFormat::Bridge, "non_persistent/", step);
    }
    let non_persistent_step = || {
        let step =
            prepare(&fixture, &ResumeContext::default()).unwrap().non_persistent.map(|checkpoint| checkpoint.step);
        let tracker = fs::read_to_string(fixture.path(&format!("non_persistent/{TEXT_TRACKER}"))).ok();
        assert_eq!(tracker, step.map(|step| step.to_string()));
        step
    };
    assert_eq!(non_persistent_step(), Some(24));
    fixture.change("non_persistent/iter_0000024/__1_0.distcp", None);
    assert_eq!(non_persistent_step(), Some(22));
    rollback::to_step(&fixture.folder, 20, HashOptions::FULL_SPEED).unwrap();
    assert_eq!(non_persistent_step(), None);
}

#[test]
fn an_undo_swaps_the_branches_with_their_pins_checksums_and_loader_state() {
    let fixture = TestFolder::bridge(&[10, 20, 30]);
    fixture.write("energon/iter_0000020/train_dataloader_dprank000.pt", "first");
    pins::pin(&fixture.folder, 20).unwrap();
    fixture.hash(20);
    rollback::to_step(&fixture.folder, 10, HashOptions::FULL_SPEED).unwrap();
    assert!(!fixture.path("energon/iter_0000020").exists());
    for step in [20, 25] {
        fixture.save(SaveFormat::Bridge, "", step);
    }
    assert!(!fixture.entry(20).facts.pinned && !fixture.entry(20).has_checksums);

    rollback::undo(&fixture.folder, None).unwrap();
    assert_eq!(
        (resumed(&fixture), fixture.steps(), fixture.set_aside_steps()),
        (Some(30), vec![10, 20, 30], vec![20, 25])
    );
    assert!(fixture.entry(20).facts.pinned && fixture.hash(20) == HashOutcome::Intact);
    rollback::undo(&fixture.folder, None).unwrap();
    assert_eq!((resumed(&fixture), fixture.set_aside_steps()), (Some(25), vec![20, 30]));
}

#[test]
fn a_rollback_to_a_damaged_or_missing_step_names_the_choices_and_moves_nothing() {
    let fixture = TestFolder::bridge(&[10, 20, 30]);
    fixture.hash(20);
    fixture.corrupt_shard(20);
    for step in [20, 21] {
        let error = rollback::to_step(&fixture.folder, step, HashOptions::FULL_SPEED).err().unwrap().to_string();
        assert!(error.contains("steps 10 and 30"), "{error}");
    }
    assert_eq!(fixture.steps(), [10, 20, 30]);
}

#[test]
fn a_text_tracker_that_has_overshot_is_repaired_and_nothing_is_set_aside() {
    for state in ["state 20", "state 10"] {
        let fixture = TestFolder::overshot(&[10, 20], 23);
        fixture.write(STATE_TRACKER, state);
        assert_eq!((resumed(&fixture), fixture.set_aside_steps()), (Some(20), vec![]), "{state}");
        assert_eq!(fs::read_to_string(fixture.path(TEXT_TRACKER)).unwrap(), "20");
    }
}
