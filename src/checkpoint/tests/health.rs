use super::*;

#[test]
fn at_no_point_of_a_save_is_it_called_corrupt_or_good_too_soon() {
    for format in FORMATS {
        let (disk, files) = (Disk::with(format, &[10]), format.files(20));
        for (index, (name, bytes)) in files.iter().enumerate() {
            assert!(!disk.healths(&JobActivity::default()).contains(&Corrupt), "{format:?} before {name}");
            let catalog = Catalog::read(&disk.folder, &LIVE).unwrap();
            assert_eq!(catalog.facts().iter().filter(|facts| facts.is_good()).count(), 1 + is_done(&files, index));
            disk.write(name, bytes);
        }
        assert_eq!(disk.healths(&LIVE), [Complete, Complete], "{format:?}");
        assert_eq!(disk.catalog().tracker_problem, None);
    }
}

/// All but the text tracker is there, and the state tracker is the one that counts.
fn is_done(files: &[(String, Vec<u8>)], written: usize) -> usize {
    usize::from(written + 1 == files.len() && files[written - 1].0 == STATE)
}

#[test]
fn each_kind_of_damage_is_named() {
    let cases = [
        (Format::Bridge, SHARD, Some("short"), Corrupt, "5 bytes where .metadata says 100"),
        (Format::Bridge, SHARD, None, Corrupt, "__0_0.distcp is missing"),
        (Format::Bridge, ".metadata", Some("junk"), Corrupt, "cannot be understood"),
        (Format::Bridge, ".metadata", None, Corrupt, ".metadata is missing"),
        (Format::Bridge, "metadata.json", None, Corrupt, "metadata.json is missing"),
        (Format::Bridge, "train_state.pt", Some("PK\x03\x04 cut"), Incomplete, "cut short"),
        (Format::Bridge, "run_config.yaml", Some(""), Incomplete, "run_config.yaml is empty"),
        (Format::Bridge, "run_config.yaml", Some("checkpoint:\n  ckp"), Incomplete, "run_config.yaml is cut short"),
        (Format::Legacy, "mp_rank_01/model_optim_rng.pt", Some("PK"), Incomplete, "cut short"),
        (Format::OldBridge, "common.pt", None, Corrupt, "common.pt is missing"),
        (Format::FsdpDtensor, "__1_0.distcp", Some(""), Corrupt, "0 bytes"),
        (Format::TorchDist, "metadata.json", None, Incomplete, "metadata.json is missing"),
        (Format::Legacy, "mp_rank_01/model_optim_rng.pt", None, Incomplete, "mp_rank_01"),
    ];
    for (format, file, content, health, problem) in cases {
        let disk = Disk::with(format, &[10, 20]);
        disk.change(&format!("iter_0000010/{file}"), content);
        assert_eq!(disk.healths(&LIVE), [health, Complete], "{format:?} {file}");
        assert!(disk.entry(10).problem().unwrap().contains(problem), "{format:?} {file}");
    }
}

#[test]
fn a_save_in_the_background_is_writing_until_its_line_however_far_the_job_has_trained() {
    let disk = Disk::bridge(&[10]);
    disk.write(&format!("iter_0000020/{SHARD}"), "some");
    let log = "saving checkpoint at iteration 20 to x\n  scheduled an async checkpoint save at iteration 20 to x\n \
               iteration 27/ 99 | consumed samples: 1 | lm loss: 1.0 |";
    assert_eq!(disk.healths(&disk.logging(log)), [Complete, Writing]);
    assert_eq!(disk.healths(&JobActivity::default()), [Complete, Incomplete]);
}

#[test]
fn a_save_over_an_old_one_is_writing_although_the_old_metadata_fits() {
    let disk = Disk::bridge(&[10, 20]);
    assert_eq!(disk.healths(&disk.logging("saving checkpoint at iteration 20 to x")), [Complete, Writing]);
}

#[test]
fn checksums_find_changed_bytes_and_the_finding_stays_until_they_are_back() {
    let disk = Disk::bridge(&[10]);
    assert_eq!([disk.deep(10), disk.deep(10)], [Verdict::Recorded, Verdict::Intact]);
    disk.rot(10);
    assert_eq!(disk.entry(10).facts.health, Complete);
    assert_eq!(disk.deep(10), Verdict::Damaged(format!("{SHARD} has changed since it was saved")));
    assert_eq!(disk.entry(10).facts.health, Corrupt);
    disk.write(&format!("iter_0000010/{SHARD}"), [7; 100]);
    assert_eq!((disk.deep(10), disk.entry(10).facts.health), (Verdict::Intact, Complete));
}

#[test]
fn checksums_belong_to_a_save_and_not_to_its_step() {
    let disk = Disk::bridge(&[10]);
    disk.deep(10);
    disk.write(&format!("iter_0000010/{SHARD}"), [1; 100]);
    assert!(matches!(disk.deep(10), Verdict::Damaged(_)));
    for (name, _) in Format::Bridge.files(10) {
        disk.set_modified(&name, SystemTime::now() + Duration::from_secs(5));
    }
    assert_eq!((disk.entry(10).has_checksums, disk.deep(10)), (false, Verdict::Recorded));
}

#[test]
fn loader_state_is_covered_and_what_a_user_adds_is_not() {
    let disk = Disk::bridge(&[10]);
    let loader_state = "energon/iter_0000010/train_dataloader_dprank000.pt";
    [loader_state, "iter_0000010/hf/config.json", "iter_0000010/notes.txt"]
        .into_iter()
        .for_each(|name| disk.write(name, "one"));
    disk.deep(10);
    ["iter_0000010/hf/config.json", "iter_0000010/notes.txt"].into_iter().for_each(|name| disk.write(name, "another"));
    assert_eq!(disk.deep(10), Verdict::Intact);
    disk.change(loader_state, None);
    assert!(disk.entry(10).problem().unwrap().contains("train_dataloader_dprank000.pt is missing"));
}

#[test]
fn a_newer_trainctls_record_is_not_overruled() {
    let disk = Disk::bridge(&[10]);
    disk.write("../ckpt.trainctl/checksums/ckpt-iter_0000010.json", r#"{"format": 2}"#);
    assert!(disk.entry(10).problem().unwrap().contains("newer trainctl"));
}
