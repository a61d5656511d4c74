//! Spikes, collapses and NaNs on a made-up loss curve.

use super::*;

/// A noisy loss that falls from 11 toward 2, for steps 1 to 500.
fn trained() -> LossWatch {
    let (mut watch, mut random) = (LossWatch::default(), fastrand::Rng::with_seed(3));
    for step in 1..=500_u32 {
        watch.observe(step.into(), Some(2.0 + 9.0 / f64::from(step).sqrt() + 0.1 * random.f64()));
        assert_eq!(watch.bad, None, "at step {step}");
    }
    watch
}

fn after(mut watch: LossWatch, first: u64, losses: &[f64]) -> LossWatch {
    for (step, loss) in (first..).zip(losses) {
        watch.observe(step, loss.is_finite().then_some(*loss));
    }
    watch
}

fn bounds(watch: &LossWatch) -> Option<(Option<u64>, u64)> {
    watch.bad.as_ref().map(|bad| (bad.last_good, bad.since))
}

#[test]
fn a_spike_or_a_nan_lasts_until_three_good_losses() {
    for bad in [3.5, f64::NAN] {
        let watch = after(trained(), 501, &[bad, bad, 2.45, 2.45, bad, 2.45, 2.45]);
        assert_eq!(bounds(&watch), Some((Some(500), 501)));
        assert_eq!(bounds(&after(watch, 508, &[2.45])), None);
    }
}

#[test]
fn a_loss_that_creeps_up_or_settles_higher_is_bad() {
    let creeping: Vec<f64> = (1..40).map(|line| 2.45 * 1.02_f64.powi(line)).collect();
    assert!(after(trained(), 501, &creeping).bad.is_some());
    assert!(after(trained(), 501, &[[9.0].as_slice(), &[3.2; 200]].concat()).bad.is_some());
}

#[test]
fn going_back_is_no_recovery_until_the_job_is_past_the_trouble() {
    let resumed = after(after(trained(), 501, &[f64::NAN; 9]), 491, &[2.45; 10]);
    assert_eq!(bounds(&resumed), Some((Some(500), 501)));
    assert_eq!(bounds(&after(resumed, 501, &[2.45; 3])), None);
}

#[test]
fn a_spike_just_after_a_resume_or_a_recovery_is_seen() {
    assert_eq!(bounds(&after(trained(), 491, &[2.45, 9.0])), Some((Some(491), 492)));
    assert_eq!(bounds(&after(trained(), 501, &[9.0, 2.45, 2.45, 2.45, 9.0])), Some((Some(504), 505)));
}

#[test]
fn a_nan_lasts_from_its_third_logged_step_until_a_number_comes_past_it() {
    assert_eq!(after(trained(), 501, &[f64::NAN; 2]).lasting_nan(), None);
    let lasting = after(trained(), 510, &[f64::NAN; 3]);
    assert_eq!((lasting.lasting_nan(), lasting.last_jump), (Some(501), None));
    let resumed = after(lasting, 491, &[2.45; 10]);
    assert_eq!((resumed.lasting_nan(), after(resumed, 501, &[2.45]).lasting_nan()), (Some(501), None));
}

#[test]
fn a_spike_is_reported_if_it_is_tall_or_lasts() {
    let spike = |losses: &[f64]| after(trained(), 501, &[losses, &[2.45; 9]].concat()).last_jump.map(|jump| jump.since);
    assert_eq!([spike(&[3.2]), spike(&[3.2; 3]), spike(&[9.0])], [None, Some(501), Some(501)]);
}

#[test]
fn a_collapse_counts_like_a_spike() {
    for low in [0.0, 1e-4, 1.0, -3.0] {
        let watch = after(trained(), 501, &[low; 50]);
        let jump = watch.jump().unwrap();
        assert_eq!((bounds(&watch), jump.is_a_collapse), (Some((Some(500), 501)), true), "{low}");
        assert_eq!(jump.values.map(|values| (values.good_step, values.bad)), Some((500, Some(low))));
        assert_eq!(bounds(&after(watch, 551, &[2.45; 3])), None);
    }
    // One batch that is all padding.
    assert_eq!(after(trained(), 501, &[0.0, 2.45, 2.45, 2.45]).last_jump, None);
}

#[test]
fn a_collapse_that_creeps_is_dated_from_where_the_loss_had_halved() {
    let falling: Vec<f64> = (1..30).map(|line| 2.45 * 0.8_f64.powi(line)).collect();
    assert_eq!(bounds(&after(trained(), 501, &falling)), Some((Some(503), 504)));
}

#[test]
fn a_sparse_log_of_a_quick_start_and_a_loss_around_zero_are_no_collapse() {
    let start = [11.9, 7.4, 6.1, 5.2, 4.4, 3.9, 3.5, 3.2, 3.0, 2.9];
    assert_eq!(after(LossWatch::default(), 1, &start).bad, None);
    let policy = [0.02, -0.01, 0.03, 0.01, -0.02, 0.0, 0.0, -0.01, 0.0];
    assert_eq!(after(LossWatch::default(), 1, &policy).bad, None);
}

#[test]
fn what_was_learnt_during_a_long_spike_is_no_collapse() {
    let spiked = after(trained(), 501, &[9.0; 2000]);
    assert_eq!(after(spiked.clone(), 2501, &[1.0; 9]).bad, None);
    assert!(after(spiked, 2501, &[0.0; 9]).jump().is_some_and(|jump| jump.is_a_collapse));
}

#[test]
fn the_level_is_known_however_far_the_job_goes_back() {
    let long = after(trained(), 501, &vec![2.45; 200_000]);
    assert!(long.good.len() <= MAX_HISTORY);
    for step in [200_455, 199_000, 150_000, 100_000] {
        for watch in [long.clone(), long.up_to(step)] {
            assert_eq!(after(watch.clone(), step + 1, &[2.45; 3]).bad, None);
            for jump in [9.0, 0.0] {
                assert_eq!(after(watch.clone(), step + 1, &[jump; 3]).jump().map(|jump| jump.since), Some(step + 1));
            }
        }
    }
}

#[test]
fn a_resume_inherits_only_a_jump_that_its_checkpoint_is_in() {
    let watch = after(trained(), 501, &[9.0; 30]);
    assert_eq!((watch.up_to(500).jump(), watch.up_to(510).jump()), (None, watch.jump()));
    assert!(watch.jump().is_some());
}

#[test]
fn the_first_steps_of_fp16_are_soon_forgotten() {
    assert_eq!(bounds(&after(LossWatch::default(), 1, &[f64::NAN, f64::NAN, 11.0, 10.9, 10.7])), None);
}
