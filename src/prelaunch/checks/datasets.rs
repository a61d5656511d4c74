//! Checks that the data can be prepared, is complete, suits the tokenizer, and is passed to the job.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;

use super::Findings;
use crate::config::placeholders::{BLEND, BLEND_FILE, BLEND_PER_SPLIT, VALIDATION};
use crate::config::{Config, DataConfig};
use crate::data::indexed::Dataset;
use crate::data::prepare::DataPlan;
use crate::data::{Manifest, Prefix, Tokenizer, user_paths};
use crate::sys::parallel;

/// How many documents of a dataset are compared with the tokenizer, and how many tokens of each at most.
const SAMPLED_DOCUMENTS: u64 = 16;
const SAMPLED_TOKENS: u64 = 2048;
const MAX_THREADS: usize = 8;

/// Returns the datasets that exist already, and their manifest if no more are needed.
///
/// `has_all_sources` is false while a download or a preparation command has yet to run.
pub(super) fn check(
    config: &Config,
    plan: &DataPlan<'_>,
    has_all_sources: bool,
    findings: &mut Findings,
) -> (Vec<Prefix>, Option<Manifest>) {
    findings.add_errors(&plan.problems);
    findings.warnings.extend_from_slice(&plan.warnings);
    check_passed_to_job(config, plan.data, findings);
    let is_converted = plan.pending_groups().is_ok_and(|pending_groups| pending_groups.is_empty());
    if !is_converted
        && !plan.shard_store.options_digest.is_empty()
        && let Err(error) = plan.precheck()
    {
        findings.add_error(&error);
    }

    let mut datasets = plan.check_datasets();
    let prefixes = datasets.prefixes.clone();
    let mut manifest = None;
    if is_converted && has_all_sources && plan.problems.is_empty() && plan.apply_stored_filter(&mut datasets) {
        match plan.manifest(datasets, None) {
            Ok((complete, _warnings)) => manifest = Some(complete),
            Err(errors) => findings.add_errors(&errors),
        }
    } else {
        findings.add_errors(&datasets.problems);
    }
    check_against_tokenizer(plan, &prefixes, findings);
    (prefixes, manifest)
}

/// Checks that the job's arguments use the placeholders for the training data and for the validation data.
fn check_passed_to_job(config: &Config, data: &DataConfig, findings: &mut Findings) {
    // Either of these passes both.
    if config.job_mentions(BLEND_PER_SPLIT) || config.job_mentions(BLEND_FILE) {
        return;
    }
    let gets_training_data = config.job_mentions(BLEND);
    if !gets_training_data {
        findings.warnings.push(format!(
            "the data is not passed to the job; unless its script finds it by itself, pass {BLEND_PER_SPLIT} or {BLEND}"
        ));
    }
    let is_named =
        |path: &Path| config.job_mentions(&path.strip_prefix(&config.workdir).unwrap_or(path).to_string_lossy());
    if config.job_mentions(VALIDATION) || (data.holdout.is_none() && data.validation.iter().all(|path| is_named(path)))
    {
        return;
    }
    let key = if data.validation.is_empty() { "data.holdout" } else { "data.validation" };
    let finding = format!("{key} is never passed to the job; pass {BLEND_PER_SPLIT}, {BLEND_FILE} or {VALIDATION}");
    if gets_training_data {
        // The job would silently validate on a slice of the training data.
        findings.problems.push(finding);
    } else {
        findings.warnings.push(finding);
    }
}

/// Compares the datasets that the user has tokenized elsewhere with `data.tokenizer`. Those of trainctl's own making
/// cannot differ from it.
fn check_against_tokenizer(plan: &DataPlan<'_>, prefixes: &[Prefix], findings: &mut Findings) {
    let Some(path) = &plan.data.tokenizer else { return };
    let pretokenized: Vec<&Prefix> = prefixes
        .iter()
        .filter(|entry| plan.imported_datasets.iter().any(|listed| listed.prefix == entry.prefix))
        .collect();
    if pretokenized.is_empty() {
        return;
    }
    let tokenizer = match Tokenizer::load(path) {
        Ok(tokenizer) => tokenizer,
        Err(error) => {
            // The job may be able to use a kind of tokenizer that trainctl cannot load.
            if path.exists() && !user_paths::is_read_failure(&error) {
                findings.warnings.push(format!("the data is not checked against its tokenizer: {error:#}"));
            } else {
                findings.add_error(&error);
            }
            return;
        }
    };
    let eod = if plan.data.append_eod { tokenizer.eod_id(plan.data.eod_token.as_deref(), "").ok() } else { None };
    let compare =
        |(): &mut (), entry: &&Prefix| tokenizer_mismatch(&Dataset::open(&entry.prefix).ok()?, &tokenizer, eod);
    let mismatches = parallel::map(&pretokenized, parallel::cores().min(MAX_THREADS), || (), compare);

    let mut certain = Vec::new();
    let mut suspected = Vec::new();
    for (is_certain, message) in mismatches.into_iter().flatten() {
        if is_certain {
            certain.push(message);
        } else {
            suspected.push(message);
        }
    }
    push_first_with_count(&mut findings.problems, &certain);
    push_first_with_count(&mut findings.warnings, &suspected);
}

/// Adds the first of `messages` to `list`, with a count of the others.
fn push_first_with_count(list: &mut Vec<String>, messages: &[String]) {
    match messages {
        [] => {}
        [only] => list.push(only.clone()),
        [first, others @ ..] => list.push(format!("{first} ({} more are like it)", others.len())),
    }
}

/// Checks a sample of `dataset` for signs that it was made with another tokenizer.
///
/// Returns whether the mismatch is certain or only likely, and a message. With `eod`, documents should end in that
/// token.
pub fn tokenizer_mismatch(dataset: &Dataset, tokenizer: &Tokenizer, eod: Option<u32>) -> Option<(bool, String)> {
    let certain = |message| Some((true, message));
    let likely = |message| Some((false, message));
    let documents = match sample_documents(dataset) {
        Ok(documents) => documents,
        Err(error) => return certain(format!("{error:#}; check its mount")),
    };
    let name = dataset.prefix.display();
    let size = tokenizer.vocab_size();
    let fix = "convert it with this tokenizer, or correct the tokenizer's path";
    if let Some(id) = documents.iter().flatten().find(|id| !usize::try_from(**id).is_ok_and(|id| id < size)) {
        return certain(format!("{name} has the token id {id}, and the tokenizer has {size}; {fix}"));
    }
    if dataset.dtype.bytes < 4 && size > 1 << (8 * dataset.dtype.bytes) {
        let dtype = dataset.dtype.name;
        return certain(format!("{name} holds {dtype}, too narrow for a tokenizer of {size} tokens; {fix}"));
    }
    if !survives_round_trip(&documents, tokenizer)? {
        return likely(format!("{name} seems to come from another tokenizer: its text encodes to other ids; {fix}"));
    }
    if let Some(eod) = eod
        && !documents.is_empty()
        && documents.iter().all(|ids| ids.last() != Some(&i64::from(eod)))
    {
        return likely(format!(
            "the documents of {name} do not end in the tokenizer's EOD, {eod}; \
             if that is meant, set data.append_eod = false"
        ));
    }
    None
}

/// The token ids of some evenly spaced documents, leaving out any that are empty.
fn sample_documents(dataset: &Dataset) -> Result<Vec<Vec<i64>>> {
    let count = dataset.documents.min(SAMPLED_DOCUMENTS);
    let mut documents = Vec::new();
    for index in 0..count {
        let ids = dataset.document(dataset.documents / count * index, SAMPLED_TOKENS)?;
        if !ids.is_empty() {
            documents.push(ids);
        }
    }
    Ok(documents)
}

/// Whether decoding the documents and encoding them again gives nearly the same ids, as it does for the tokenizer that
/// made them. `None` if the tokenizer fails.
///
/// At least 90% of the pairs of adjacent ids must come back. A sample of fewer than 100 pairs always passes.
fn survives_round_trip(documents: &[Vec<i64>], tokenizer: &Tokenizer) -> Option<bool> {
    let mut pairs = 0;
    let mut surviving = 0;
    for ids in documents {
        let ids: Vec<u32> = ids.iter().filter_map(|id| u32::try_from(*id).ok()).collect();
        let encoded_again = tokenizer.encode(&tokenizer.decode(&ids).ok()?, false).ok()?;
        let new_pairs: HashSet<&[u32]> = encoded_again.windows(2).collect();
        pairs += ids.len() - 1;
        surviving += ids.windows(2).filter(|pair| new_pairs.contains(pair)).count();
    }
    Some(pairs < 100 || surviving * 10 >= pairs * 9)
}
