//! Whether the data can be prepared, is whole, suits the tokenizer, and reaches the job.

use super::Findings;
use crate::config::placeholders::{BLEND, BLEND_FILE, BLEND_PER_SPLIT, VALIDATION};
use crate::config::{Config, DataConfig};
use crate::data::indexed::Dataset;
use crate::data::prepare::DataPlan;
use crate::data::{Manifest, Prefix, Tokenizer, user_paths};
use crate::sys::parallel;

const SAMPLED_DOCUMENTS: u64 = 16;
const SAMPLED_TOKENS: u64 = 2048;

/// Returns the datasets that are there already, and their manifest if that is all of them.
pub fn check(
    config: &Config,
    plan: &DataPlan<'_>,
    is_all_there: bool,
    findings: &mut Findings,
) -> (Vec<Prefix>, Option<Manifest>) {
    findings.problems.extend(plan.problems.iter().map(in_words));
    findings.warnings.extend(plan.warnings.iter().cloned());
    check_that_the_job_gets_it(config, plan.data, findings);
    let is_converted = plan.to_do().is_ok_and(|to_do| to_do.is_empty());
    if !is_converted && !plan.shelf.method.is_empty() {
        findings.problems.extend(plan.rehearse().err().map(|error| format!("{error:#}")));
    }
    let checked = plan.datasets();
    let prefixes = checked.prefixes.clone();
    let manifest = match is_converted && is_all_there && plan.problems.is_empty() {
        true => plan.manifest(checked, None).map(|(manifest, _)| Some(manifest)),
        false => Err(checked.problems),
    };
    let manifest = manifest.map_err(|problems| findings.problems.extend(problems.iter().map(in_words))).ok().flatten();
    check_against_the_tokenizer(plan, &prefixes, findings);
    (prefixes, manifest)
}

fn in_words(problem: &anyhow::Error) -> String {
    format!("{problem:#}")
}

fn check_that_the_job_gets_it(config: &Config, data: &DataConfig, findings: &mut Findings) {
    let gets_both = config.mentions(BLEND_PER_SPLIT) || config.mentions(BLEND_FILE);
    if !gets_both && !config.mentions(BLEND) {
        findings.warnings.push(format!(
            "the job is not handed the data; unless its script finds it by itself, pass {BLEND_PER_SPLIT} or {BLEND}"
        ));
    }
    let is_named = |path: &std::path::PathBuf| {
        config.mentions(&path.strip_prefix(&config.workdir).unwrap_or(path).to_string_lossy())
    };
    if !gets_both && !config.mentions(VALIDATION) && !data.validation.iter().all(is_named) {
        // With the one and not the other, it would validate on a slice of the training data.
        if config.mentions(BLEND) { &mut findings.problems } else { &mut findings.warnings }.push(format!(
            "data.validation is never handed to the job; pass {BLEND_PER_SPLIT}, {BLEND_FILE} or {VALIDATION}"
        ));
    }
}

/// Only data that was indexed elsewhere can be another tokenizer's.
fn check_against_the_tokenizer(plan: &DataPlan<'_>, prefixes: &[Prefix], findings: &mut Findings) {
    let attached_job: Vec<&Prefix> =
        prefixes.iter().filter(|entry| plan.indexed.iter().any(|listed| listed.prefix == entry.prefix)).collect();
    let Some(path) = plan.data.tokenizer.as_ref().filter(|_| !attached_job.is_empty()) else { return };
    let tokenizer = match Tokenizer::load(path) {
        Ok(tokenizer) => tokenizer,
        Err(error) if path.exists() && !user_paths::has_failed(&error) => {
            return findings.warnings.push(format!("the data is not checked against its tokenizer: {error:#}"));
        }
        Err(error) => return findings.problems.push(format!("{error:#}")),
    };
    let eod = tokenizer.eod(plan.data.eod_token.as_deref(), "").ok().filter(|_| plan.data.append_eod);
    let compare = |(): &mut (), entry: &&Prefix| mismatch(&Dataset::open(&entry.prefix).ok()?, &tokenizer, eod);
    let found: Vec<(bool, String)> =
        parallel::map(&attached_job, parallel::cores().min(8), || (), compare).into_iter().flatten().collect();
    for (is_certain, list) in [(true, &mut findings.problems), (false, &mut findings.warnings)] {
        let mut alike = found.iter().filter(|(certain, _)| *certain == is_certain);
        let first = alike.next().map(|(_, first)| first);
        let more = Some(alike.count()).filter(|more| *more > 0).map(|more| format!(" ({more} more are like it)"));
        list.extend(first.map(|first| format!("{first}{}", more.unwrap_or_default())));
    }
}

/// From a sample, with whether it is certain.
pub fn mismatch(dataset: &Dataset, tokenizer: &Tokenizer, eod: Option<u32>) -> Option<(bool, String)> {
    let (name, size) = (dataset.prefix.display(), tokenizer.size());
    let count = dataset.documents.min(SAMPLED_DOCUMENTS);
    let sampled = (0..count).map(|index| dataset.document(dataset.documents / count * index, SAMPLED_TOKENS));
    let mut sampled = match sampled.collect::<anyhow::Result<Vec<Vec<i64>>>>() {
        Ok(sampled) => sampled,
        Err(error) => return Some((true, format!("{error:#}; check its mount"))),
    };
    sampled.retain(|ids| !ids.is_empty());
    let fix = "convert it with this tokenizer, or correct the tokenizer's path";
    if let Some(id) = sampled.iter().flatten().find(|id| !usize::try_from(**id).is_ok_and(|id| id < size)) {
        return Some((true, format!("{name} has the token id {id}, and the tokenizer has {size}; {fix}")));
    }
    if dataset.dtype.bytes < 4 && size > 1 << (8 * dataset.dtype.bytes) {
        return Some((
            true,
            format!("{name} holds {}, too narrow for a tokenizer of {size} tokens; {fix}", dataset.dtype.name),
        ));
    }
    // A tokenizer gives back its own ids for the text that they stand for.
    let (mut pairs, mut kept) = (0, 0);
    for ids in &sampled {
        let ids: Vec<u32> = ids.iter().filter_map(|id| u32::try_from(*id).ok()).collect();
        let again = tokenizer.encode(&tokenizer.decode(&ids).ok()?, false).ok()?;
        let again: std::collections::HashSet<&[u32]> = again.windows(2).collect();
        (pairs, kept) = (pairs + ids.len() - 1, kept + ids.windows(2).filter(|pair| again.contains(pair)).count());
    }
    if pairs >= 100 && kept * 10 < pairs * 9 {
        return Some((false, format!("{name} looks like another tokenizer's: its text encodes to other ids; {fix}")));
    }
    let eod =
        eod.filter(|eod| !sampled.is_empty() && sampled.iter().all(|ids| ids.last() != Some(&i64::from(*eod))))?;
    Some((
        false,
        format!(
            "the documents of {name} do not end in the tokenizer's EOD, {eod}; if that is meant, set data.append_eod = false"
        ),
    ))
}
