//! Picks the named numbers, such as the gradient norm and the learning rate, out of the lines that log a step.

use std::borrow::Cow;

/// The training loss, whatever the framework calls it. These three names are stored, so they never change.
pub const LOSS: &str = "loss";
pub const VALIDATION_LOSS: &str = "validation loss";
pub const TOKENS_PER_STEP: &str = "tokens per step";

/// The names that trainctl gives. A number that a job logs under one of them is not taken for it.
pub const OWN_NAMES: [&str; 3] = [LOSS, VALIDATION_LOSS, TOKENS_PER_STEP];

/// Takes the name and the value of a number.
pub type OnNumber<'a> = &'a mut dyn FnMut(&str, f64);

/// A number after one of these words is the step itself, or the device of a tensor.
const NO_METRICS: [&str; 5] = ["step", "global_step", "iter", "iteration", "cuda"];
/// What Python prints in front of some numbers.
const WRAPPERS: [&str; 3] = ["tensor(", "np.float64(", "np.float32("];

/// Reads fields such as `| grad norm: 1.5 | loss scale: 1.0 |`.
pub(super) fn in_fields(fields: &str, each: OnNumber<'_>) {
    for (name, value) in fields.split('|').filter_map(|field| field.rsplit_once(':')) {
        if let Ok(value) = value.trim_ascii().parse() {
            each(name.trim_ascii(), value);
        }
    }
}

/// Reads each word that a number follows, as in `lr=1e-4`, `'epoch': 0.5`, `tps: 1,234` and `memory 3.5GiB`. A unit
/// goes into the name, as in `memory (GiB)`.
///
/// Between bars or commas, a name may have several words, as in `| grad norm: 1.5 |`.
pub(super) fn in_text(text: &str, each: OnNumber<'_>) {
    let text = WRAPPERS.iter().fold(Cow::Borrowed(text), |text, wrapper| {
        if text.contains(wrapper) { text.replace(wrapper, " ").into() } else { text }
    });
    for (index, field) in text.split('|').flat_map(|field| field.split(", ")).enumerate() {
        // The first field may begin with anything, such as the logger's name.
        let parts = if index == 0 { None } else { field.trim().rsplit_once([' ', ':', '=']) };
        if let Some((name, value)) = parts.map(|(name, value)| (name.trim_end_matches([' ', ':', '=']), value))
            && is_a_name(name)
            && let Some(number) = number_with_unit(value)
        {
            report(name, number, each);
        } else {
            in_words(field, each);
        }
    }
}

fn is_a_name(name: &str) -> bool {
    let is_a_word = |word: &str| word.starts_with(|first: char| first.is_alphabetic() || first == '(');
    !name.contains([':', '=', '\'']) && name.split(' ').all(is_a_word)
}

fn report(name: &str, (value, unit): (f64, &str), each: OnNumber<'_>) {
    if !name.starts_with(char::is_alphabetic) || NO_METRICS.iter().any(|word| name.eq_ignore_ascii_case(word)) {
        return;
    }
    if unit.is_empty() { each(name, value) } else { each(&format!("{name} ({unit})"), value) }
}

fn in_words(text: &str, each: OnNumber<'_>) {
    let is_separator = |character: char| character.is_whitespace() || "=|;'\"(){}[]".contains(character);
    let mut previous = "";
    for word in text.split(is_separator).flat_map(split_after_name) {
        let word = word.trim_matches([',', ':']);
        if word.is_empty() {
            continue;
        }
        let name = std::mem::replace(&mut previous, word);
        if let Some(number) = number_with_unit(word) {
            previous = "";
            report(name, number, each);
        }
    }
}

/// Splits `lr:0.1` at its colon, and `0.1,loss` at its comma. A time of day and `1,234` stay whole.
fn split_after_name(word: &str) -> impl Iterator<Item = &str> {
    let has_list = word.split(',').skip(1).any(|rest| rest.starts_with(char::is_alphabetic));
    word.split(move |character| has_list && character == ',')
        .flat_map(|part| part.splitn(if part.starts_with(char::is_alphabetic) { 2 } else { 1 }, ':'))
}

fn number_with_unit(word: &str) -> Option<(f64, &str)> {
    if let Ok(value) = word.parse() {
        return Some((value, ""));
    }
    let digits = word.trim_end_matches(|character: char| character.is_alphabetic() || "%/".contains(character));
    let has_thousands = digits.split('.').next()?.split(',').skip(1).all(|group| group.len() == 3);
    has_thousands.then_some((digits.replace(',', "").parse().ok()?, &word[digits.len()..]))
}

#[cfg(test)]
mod tests {
    use crate::config::{FrameworkName, JobConfig};
    use crate::domain::framework::{self, Progress};

    fn numbers(framework: FrameworkName, line: &str) -> String {
        let mut job = JobConfig { framework, ..JobConfig::default() };
        job.patterns.step = Some(r"step\W+(\d+)".to_owned());
        job.patterns.loss = Some(r"loss\W+([0-9.]+)".to_owned());
        let mut found = Vec::new();
        let each = &mut |step, name: &str, value| found.push(format!("{step} {name}={value}"));
        framework::read_numbers(&*framework::for_job(&job).unwrap(), line, &mut Progress::default(), each);
        found.join(", ")
    }

    #[test]
    fn megatron_gives_every_field() {
        let line = "[default7]: [2026-01-02 03:04:05] iteration 7/ 20 | consumed samples:  56 | elapsed time per iteration \
                    (ms): 81.5 | learning rate: 1.0E-03 | lm loss: 3.9E+00 | z_loss: 2.0E-01 | grad norm: 1.25 |saving";
        let expected = "7 loss=3.9, 7 consumed samples=56, 7 elapsed time per iteration (ms)=81.5, \
                        7 learning rate=0.001, 7 z_loss=0.2, 7 grad norm=1.25";
        assert_eq!(numbers(FrameworkName::MegatronBridge, line), expected);
        let line = " validation loss at iteration 20 | lm loss value: 2.5E+00 | lm loss PPL: 1.2E+01 |";
        assert_eq!(numbers(FrameworkName::MegatronLm, line), "20 validation loss=2.5");
    }

    #[test]
    fn torchtitan_gives_its_units_and_no_placeholder() {
        let line = "[titan] 2026-01-02 03:04:05,678 - root - INFO - \x1b[31mstep: 10  \x1b[32mloss: -1.0000  grad_norm:  \
                    1.5  memory: 12.25GiB(15.50%)  tps: 11,234  tflops: 1,000.5  mfu: 41.20%\x1b[39m";
        let expected = "10 grad_norm=1.5, 10 memory (GiB)=12.25, 10 tps=11234, 10 tflops=1000.5, 10 mfu (%)=41.2";
        assert_eq!(numbers(FrameworkName::Torchtitan, line), expected);
    }

    #[test]
    fn verl_gives_wrapped_numbers() {
        let line = "(TaskRunner pid=9) step:3 - actor/pg_loss:np.float64(0.25) - actor/lr:1e-06 - critic/kl:nan";
        assert_eq!(
            numbers(FrameworkName::Verl, line),
            "3 loss=0.25, 3 actor/pg_loss=0.25, 3 actor/lr=0.000001, 3 critic/kl=NaN"
        );
    }

    #[test]
    fn any_other_trainer_gives_what_looks_like_a_name_and_a_number() {
        for line in [
            "INFO 12:30:01 step 4/100 loss 2.5 lr 1e-3 grad_norm 7",
            "2026-01-02 {'step': 4, 'loss': 2.5, 'lr': 0.001, 'grad_norm': 7.0}",
            "step=4,loss=2.5,lr=0.001,grad_norm=7",
            "step:4 | loss:2.5 | lr:1e-03 | grad_norm:7 | eta 0:05:00",
        ] {
            assert_eq!(numbers(FrameworkName::Generic, line), "4 loss=2.5, 4 lr=0.001, 4 grad_norm=7", "{line}");
        }
        let line = "step 4 | loss=5 | aux loss: 0.5 | grad norm 1, param norm: 30 | kl: tensor(0.25, device='cuda:0')";
        let expected = "4 loss=5, 4 aux loss=0.5, 4 grad norm=1, 4 param norm=30, 4 kl=0.25";
        assert_eq!(numbers(FrameworkName::Generic, line), expected);
    }
}
