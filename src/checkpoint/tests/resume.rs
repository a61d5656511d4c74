use super::*;
use crate::checkpoint::resume;
use crate::domain::run::{Checkpoint, ResumeContext, ResumePoint};

fn prepare(disk: &Disk, resume_context: &ResumeContext) -> Result<ResumePoint, String> {
    resume::prepare(&disk.folder, resume_context, false, HashOptions::FULL, &drop).map_err(|error| format!("{error:#}"))
}

/// Also checks that the trackers leave the job no other choice.
#[track_caller]
fn resumed(disk: &Disk) -> Option<u64> {
    let step = prepare(disk, &ResumeContext::default()).unwrap().checkpoint.map(|checkpoint| checkpoint.step);
    let catalog = disk.catalog();
    let tracked =
        catalog.entries.iter().filter(|entry| entry.facts.tracked && entry.found.kind == CheckpointKind::Persistent);
    assert_eq!(tracked.map(|entry| entry.found.step).collect::<Vec<_>>(), Vec::from_iter(step));
    assert_eq!(catalog.tracker_problem, None);
    step
}

#[test]
fn a_death_at_any_point_of_a_save_resumes_from_a_whole_checkpoint() {
    for (format, before) in FORMATS.into_iter().flat_map(|format| [(format, Some(10)), (format, None)]) {
        let files = format.files(20);
        for written in 0..=files.len() {
            let disk = Disk::with(format, before.as_slice());
            files[..written].iter().for_each(|(name, bytes)| disk.write(name, bytes));
            disk.folder.follow(&disk.logging("saving checkpoint at iteration 20 to x")).unwrap();
            let resume_context = ResumeContext { began_at_step_0: true, ..ResumeContext::default() };
            let step = prepare(&disk, &resume_context).unwrap().checkpoint.map(|checkpoint| checkpoint.step);
            // The legacy format has only its tracker to show that it is whole.
            let missing = |(name, _): &(String, _)| name.starts_with("iter_") || format == Format::Legacy;
            let expected = if files[written..].iter().any(missing) { before } else { Some(20) };
            assert_eq!((step, resumed(&disk)), (expected, expected), "{format:?} after {written} files");
            assert_eq!(disk.steps().last().copied(), expected);
        }
    }
}

#[test]
fn lost_or_wrong_trackers_are_pointed_at_the_newest_good_checkpoint() {
    let cases: [&[(&str, Option<&str>)]; 7] = [
        &[(TEXT, None), (STATE, None)],
        &[(TEXT, Some("")), (STATE, Some(""))],
        &[(STATE, Some(""))],
        &[(TEXT, Some("10"))],
        &[(STATE, Some("state 10"))],
        &[(TEXT, Some("\u{feff}twenty"))],
        &[(TEXT, Some("30")), (STATE, Some("state 30"))],
    ];
    for changes in cases {
        let disk = Disk::bridge(&[10, 20]);
        changes.iter().for_each(|(file, content)| disk.change(file, *content));
        assert_eq!((resumed(&disk), disk.set_aside()), (Some(20), vec![]), "{changes:?}");
    }
}

#[test]
fn trackers_that_were_turned_back_together_are_obeyed_and_nothing_is_deleted() {
    let disk = Disk::bridge(&[20, 30, 10]);
    assert_eq!((resumed(&disk), disk.set_aside()), (Some(10), vec![20, 30]));
    rollback::undo(&disk.folder, None).unwrap();
    assert_eq!((resumed(&disk), disk.set_aside()), (Some(30), vec![]));
}

#[test]
fn it_falls_back_past_every_kind_of_damage() {
    let disk = Disk::bridge(&[10, 20, 30, 40]);
    disk.deep(20);
    disk.rot(20);
    disk.change("iter_0000030/__1_0.distcp", None);
    disk.change("iter_0000040/__1_0.distcp", Some("short"));
    assert_eq!((resumed(&disk), disk.set_aside()), (Some(10), vec![20, 30, 40]));
}

#[test]
fn with_none_good_it_refuses_and_moves_nothing_until_fresh() {
    let disk = Disk::bridge(&[10]);
    disk.change("iter_0000010/__1_0.distcp", Some("short"));
    assert!(prepare(&disk, &ResumeContext::default()).unwrap_err().contains("--fresh"));
    assert_eq!(disk.steps(), [10]);
    assert_eq!(
        resume::prepare(&disk.folder, &ResumeContext::default(), true, HashOptions::FULL, &drop).unwrap(),
        ResumePoint::default()
    );
    assert_eq!((resumed(&disk), disk.set_aside()), (None, vec![10]));
}

#[test]
fn an_only_checkpoint_whose_damage_the_launch_finds_is_no_reason_to_start_anew() {
    let disk = Disk::bridge(&[10]);
    disk.deep(10);
    disk.rot(10);
    [TEXT, STATE].into_iter().for_each(|tracker| disk.change(tracker, None));
    assert!(prepare(&disk, &ResumeContext::default()).unwrap_err().contains("--fresh"));
    assert_eq!(disk.steps(), [10]);
}

#[test]
fn putting_back_a_damaged_one_keeps_what_is_known_of_later_steps() {
    let disk = Disk::bridge(&[10, 20]);
    disk.change("iter_0000020/__1_0.distcp", Some("short"));
    assert_eq!(resumed(&disk), Some(10));
    [20, 30].into_iter().for_each(|step| disk.save(Format::Bridge, "", step));
    disk.folder.follow(&disk.logging(" validation loss at iteration 30 | lm loss value: 2.5E+00 | ")).unwrap();
    rollback::undo(&disk.folder, Some(1)).unwrap();
    assert_eq!(disk.catalog().ledger.notes.validation.get(&30), Some(&2.5));
}

#[test]
fn an_empty_folder_is_refused_where_a_tracker_or_the_journal_knows_of_a_checkpoint() {
    let disk = Disk::bridge(&[]);
    let checkpoint = Some(Checkpoint { step: 10, path: disk.path("iter_0000010") });
    assert!(
        prepare(&disk, &ResumeContext { checkpoint, ..ResumeContext::default() })
            .unwrap_err()
            .contains("saved step 10")
    );
    let checkpoint = Some(Checkpoint { step: 10, path: "/before/iter_0000010".into() });
    assert!(
        prepare(&disk, &ResumeContext { checkpoint, ..ResumeContext::default() })
            .unwrap_err()
            .contains("saved /before/")
    );
    disk.write(TEXT, "10");
    assert!(prepare(&disk, &ResumeContext::default()).unwrap_err().contains("a tracker there names one"));
}

#[test]
fn a_checkpoint_with_no_seal_is_not_resumed_if_the_job_died_in_it() {
    for (ended_at, expected) in [(None, 10), (Some(12), 10), (Some(10), 5), (Some(8), 5)] {
        let disk = Disk::empty(Generic);
        ["step-5.pt", "step-10.pt"].into_iter().for_each(|name| disk.write(name, "x"));
        let point = prepare(&disk, &ResumeContext { ended_at, ..ResumeContext::default() }).unwrap();
        assert_eq!(point.checkpoint.unwrap().step, expected, "{ended_at:?}");
    }
}

#[test]
fn a_check_that_is_called_off_moves_nothing() {
    let disk = Disk::bridge(&[10, 20]);
    disk.deep(20);
    let hash_options = HashOptions { is_cancelled: &|| true, ..HashOptions::FULL };
    assert!(resume::prepare(&disk.folder, &ResumeContext::default(), false, hash_options, &drop).is_err());
    assert_eq!((disk.steps(), resumed(&disk)), (vec![10, 20], Some(20)));
}

#[test]
fn release_is_where_a_run_begins_and_begins_again() {
    let disk = Disk::with(Format::Legacy, &[]);
    disk.write("release/mp_rank_00/model_optim_rng.pt", "weights");
    let tracker = || fs::read_to_string(disk.path(TEXT)).unwrap();
    assert_eq!((resumed(&disk), tracker().as_str()), (None, "release"));
    disk.save(Format::Legacy, "", 10);
    assert_eq!(resumed(&disk), Some(10));
    resume::prepare(&disk.folder, &ResumeContext::default(), true, HashOptions::FULL, &drop).unwrap();
    assert_eq!((disk.steps(), tracker().as_str()), (vec![0], "release"));
}

#[test]
fn a_non_persistent_checkpoint_wins_only_while_it_is_good_and_not_rolled_back() {
    let disk = Disk::bridge(&[10, 20]);
    [22, 24].into_iter().for_each(|step| disk.save(Format::Bridge, "non_persistent/", step));
    let transient = || {
        let step = prepare(&disk, &ResumeContext::default()).unwrap().non_persistent.map(|checkpoint| checkpoint.step);
        let tracker = fs::read_to_string(disk.path(&format!("non_persistent/{TEXT}"))).ok();
        assert_eq!(tracker, step.map(|step| step.to_string()));
        step
    };
    assert_eq!(transient(), Some(24));
    disk.change("non_persistent/iter_0000024/__1_0.distcp", None);
    assert_eq!(transient(), Some(22));
    rollback::to_step(&disk.folder, 20, HashOptions::FULL).unwrap();
    assert_eq!(transient(), None);
}

#[test]
fn an_undo_swaps_the_branches_with_their_pins_checksums_and_loader_state() {
    let disk = Disk::bridge(&[10, 20, 30]);
    disk.write("energon/iter_0000020/train_dataloader_dprank000.pt", "first");
    pins::pin(&disk.folder, 20).unwrap();
    disk.deep(20);
    rollback::to_step(&disk.folder, 10, HashOptions::FULL).unwrap();
    assert!(!disk.path("energon/iter_0000020").exists());
    [20, 25].into_iter().for_each(|step| disk.save(Format::Bridge, "", step));
    assert!(!disk.entry(20).facts.pinned && !disk.entry(20).has_checksums);

    rollback::undo(&disk.folder, None).unwrap();
    assert_eq!((resumed(&disk), disk.steps(), disk.set_aside()), (Some(30), vec![10, 20, 30], vec![20, 25]));
    assert!(disk.entry(20).facts.pinned && disk.deep(20) == Verdict::Intact);
    rollback::undo(&disk.folder, None).unwrap();
    assert_eq!((resumed(&disk), disk.set_aside()), (Some(25), vec![20, 30]));
}

#[test]
fn a_rollback_to_a_damaged_or_missing_step_names_the_choices_and_moves_nothing() {
    let disk = Disk::bridge(&[10, 20, 30]);
    disk.deep(20);
    disk.rot(20);
    for step in [20, 21] {
        let error = rollback::to_step(&disk.folder, step, HashOptions::FULL).err().unwrap().to_string();
        assert!(error.contains("steps 10 and 30"), "{error}");
    }
    assert_eq!(disk.steps(), [10, 20, 30]);
}

#[test]
fn a_text_tracker_that_has_overshot_is_put_right_and_is_no_rollback() {
    for state in ["state 20", "state 10"] {
        let disk = Disk::overshot(&[10, 20], 23);
        disk.write(STATE, state);
        assert_eq!((resumed(&disk), disk.set_aside()), (Some(20), vec![]), "{state}");
        assert_eq!(fs::read_to_string(disk.path(TEXT)).unwrap(), "20");
    }
}
