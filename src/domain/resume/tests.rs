//! Launches on a file system whose reads fail or lie for a while, in simulated time.

use std::collections::HashSet;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::domain::health::{self, CheckpointFacts, Flaw, HealthContext};
use crate::domain::run::SetAsideFrom;

const DIR: &str = "/ckpt";

/// A checkpoint folder, as it is or as one reading shows it.
#[derive(Clone, Debug, Default)]
struct Folder {
    saves: Vec<Save>,
    /// The step that both trackers name.
    tracked: Option<u64>,
    trackers_are_zeros: bool,
    hashed_steps: BTreeSet<u64>,
}

#[derive(Clone, Debug)]
struct Save {
    step: u64,
    flaw: Option<Flaw>,
    has_changed_bytes: bool,
}

fn path(step: u64) -> PathBuf {
    Path::new(DIR).join(format!("iter_{step}"))
}

fn complete(steps: &[u64]) -> Folder {
    let saves = steps.iter().map(|step| Save { step: *step, flaw: None, has_changed_bytes: false }).collect();
    Folder { saves, tracked: steps.last().copied(), ..Folder::default() }
}

fn having_saved(step: Option<u64>) -> ResumeContext {
    ResumeContext { checkpoint: step.map(|step| Checkpoint { step, path: path(step) }), ..ResumeContext::default() }
}

impl Folder {
    /// Up to five saves, of which some are damaged, and perhaps one more that never finished.
    fn random(random: &mut Rng) -> Self {
        let steps: Vec<u64> = (1..=random.u64(..=5)).map(|number| number * 10).collect();
        let mut folder = complete(&steps);
        for save in &mut folder.saves {
            let is_hashed = random.bool();
            if is_hashed {
                folder.hashed_steps.insert(save.step);
            }
            save.has_changed_bytes = is_hashed && random.u8(..8) == 0;
            save.flaw = (random.u8(..8) == 0).then(|| Flaw::Damaged("a shard is short".to_owned()));
        }
        let flaw = Some(Flaw::Unfinished(".metadata is missing".to_owned()));
        if random.bool() {
            folder.saves.push(Save { step: 55, flaw, has_changed_bytes: false });
        }
        folder
    }

    /// What a reading shows while the file system misbehaves.
    fn distorted(&self, random: &mut Rng) -> Self {
        let mut seen = self.clone();
        match random.u8(..8) {
            0 => seen.saves.clear(),
            1 => seen.saves.retain(|_| random.bool()),
            2 => seen.tracked = seen.tracked.and_then(|step| step.checked_sub(10)).filter(|step| *step > 0),
            3 => (seen.tracked, seen.trackers_are_zeros) = (None, true),
            4 => seen = Self::default(),
            _ => {}
        }
        for save in &mut seen.saves {
            match random.u8(..10) {
                0 => save.flaw = Some(Flaw::Unfinished(".metadata is missing".to_owned())),
                1 => save.flaw = Some(Flaw::Damaged("a shard is missing".to_owned())),
                2 => save.flaw = Some(Flaw::Zeros(path(save.step))),
                3 => save.flaw = Some(Flaw::Unknown { path: path(save.step), why: "stale".to_owned() }),
                4 => save.has_changed_bytes = true,
                _ => {}
            }
        }
        seen
    }

    /// The choice that one reading leads to, or `None` if a checkpoint could not be read.
    fn read(&self, resume_context: &ResumeContext) -> Option<(Choice, Risk)> {
        let entry = |Save { step, flaw, .. }: &Save| {
            let (health, exclusion) = health::judge_by_files(flaw.as_ref(), false);
            CatalogEntry {
                dir: CheckpointDir { step: *step, path: path(*step), ..CheckpointDir::default() },
                facts: CheckpointFacts { step: *step, health, exclusion, ..CheckpointFacts::default() },
                flaw: flaw.clone(),
                has_checksums: flaw.is_none() && self.hashed_steps.contains(step),
                sealed: flaw.is_none(),
                lacks_metadata: matches!(flaw, Some(Flaw::Unfinished(_))),
                ..CatalogEntry::default()
            }
        };
        let mut entries: Vec<CatalogEntry> = self.saves.iter().map(entry).collect();
        let named = self.saves.iter().position(|save| Some(save.step) == self.tracked);
        let exist = self.tracked.is_some() || self.trackers_are_zeros;
        let persistent = &TrackerState {
            has_text: exist,
            text_step: self.tracked,
            state_bytes: exist.then_some(1),
            has_zeros: self.trackers_are_zeros,
            by_text: named,
            by_state: named,
        };
        let non_persistent = &TrackerState::default();
        let context = HealthContext {
            rank_files_repeat: true,
            has_trackers: true,
            persistent,
            non_persistent,
            is_live: false,
            trained: None,
            saving: None,
            finished: None,
            open_for_writing: &HashSet::new(),
        };
        health::apply_context(&mut entries, &context);
        let compare = |save: &Save| (path(save.step), save.has_changed_bytes.then(|| "a shard has changed".to_owned()));
        let evidence = Evidence {
            dir: Path::new(DIR),
            dead_saves_are_recognisable: true,
            has_trackers: true,
            entries: &entries,
            persistent,
            non_persistent,
            trackers_are_inconsistent: exist && named.is_none(),
            saving: None,
            lasting_nan: None,
            hashed_steps: &self.hashed_steps,
            compared: &self.saves.iter().map(compare).collect(),
            resume_context,
            fresh: false,
        };
        let choice = choose(&evidence).ok()?;
        let doubt = Risk::of(&choice, &evidence);
        Some((choice, doubt))
    }
}

/// The choice that is acted on, and the second at which it is. A launch that gets no answer is made again.
fn launch(resume_context: &ResumeContext, mut shown_at: impl FnMut(u64) -> Folder) -> (Choice, u64) {
    let (mut patience, mut began) = (Confirmation::default(), 0);
    for second in 0..600 {
        let weigh = |(choice, doubt)| (patience.observe(Duration::from_secs(second - began), &choice, doubt), choice);
        match shown_at(second).read(resume_context).map(weigh) {
            Some((Wait::Over, choice)) => return (choice, second),
            Some((Wait::RecheckIn(pause), _)) => assert_eq!(pause, Duration::from_secs(1)),
            Some((Wait::GiveUp, _)) | None => (patience, began) = (Confirmation::default(), second + 1),
        }
    }
    panic!("it never made up its mind");
}

#[test]
fn reads_that_fail_or_lie_for_a_while_cost_no_checkpoint_that_the_run_knows_of() {
    let mut misled_at_first = 0;
    for seed in 0..5000 {
        let mut random = Rng::with_seed(seed);
        let folder = Folder::random(&mut random);
        let resume_context = having_saved(folder.tracked);
        let (truth, _) = folder.read(&resume_context).unwrap();
        let (lasts, is_steady) = (random.u64(1..=30), random.bool());
        let first = folder.distorted(&mut random);
        misled_at_first += usize::from(first.read(&resume_context).is_some_and(|(choice, _)| choice != truth));
        let (choice, second) = launch(&resume_context, |second| match second {
            _ if second >= lasts => folder.clone(),
            _ if is_steady || second == 0 => first.clone(),
            _ => folder.distorted(&mut random),
        });
        assert!(second <= lasts + 30, "seed {seed}");
        let Choice::Launch(truth) = truth else {
            // A look that hides a damaged checkpoint finds no better one.
            assert!(matches!(choice, Choice::Refuse(_)), "seed {seed}: {choice:?}");
            continue;
        };
        let Choice::Launch(chosen) = choice else { panic!("seed {seed}: {choice:?}") };
        assert_eq!(chosen.step(), truth.step(), "seed {seed}");
        let is_lost = |step: &u64| {
            chosen.to_set_aside.contains_key(&path(*step)) && !truth.to_set_aside.contains_key(&path(*step))
        };
        assert_eq!(folder.hashed_steps.iter().copied().chain(folder.tracked).find(is_lost), None, "seed {seed}");
    }
    assert!(misled_at_first > 1500, "{misled_at_first}");
}

#[test]
fn a_steady_answer_is_waited_on_for_as_long_as_it_could_cost() {
    let waited = |folder: &Folder, resume_context: &ResumeContext| launch(resume_context, |_| folder.clone()).1;
    let with = |step, flaw| {
        let mut folder = complete(&[10, 20]);
        folder.saves.retain(|save| save.step != step);
        folder.saves.push(Save { step, flaw: Some(flaw), has_changed_bytes: false });
        folder
    };
    let (known, good) = (having_saved(Some(20)), complete(&[10, 20]));
    assert_eq!(waited(&good, &known), 0);
    assert_eq!(waited(&Folder::default(), &having_saved(None)), 1);
    assert_eq!(waited(&with(30, Flaw::Unfinished(String::new())), &known), 1);
    let avoid = Some(SetAsideFrom { from: 20, why: "it failed twice".to_owned() });
    assert_eq!(waited(&good, &ResumeContext { avoid, ..known.clone() }), 1);
    assert_eq!(waited(&with(20, Flaw::Damaged(String::new())), &having_saved(None)), 30);
    assert_eq!(waited(&complete(&[10]), &known), 30);
    assert_eq!(waited(&Folder::default(), &known), 30);
}

#[test]
fn answers_that_never_settle_are_given_up_on() {
    let mut patience = Confirmation::default();
    let weigh = |second: u64| {
        patience.observe(Duration::from_secs(second), &Choice::Refuse((second / 5).to_string()), Risk::High)
    };
    assert_eq!((0..200).map(weigh).position(|wait| wait == Wait::GiveUp), Some(95));
}
