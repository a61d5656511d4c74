//! Warns if Megatron's own script would give the data other token ids than trainctl has.
//!
//! That script loads the tokenizer with `AutoTokenizer`, whose classes override some rules of `tokenizer.json`. Which
//! rules depends on the version of `transformers`, so a sample is tokenized with the job's own.

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::Prelaunch;
use crate::config::{Backend, HumanDuration, Scalar};
use crate::data::prepare::DataPlan;
use crate::data::{Tokenizer, user_paths};
use crate::runtime::Task;
use crate::store::{Snapshot, Store};
use crate::sys::files;

const TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(120));

/// What `auto_tokenizer.py` prints.
#[derive(Deserialize)]
struct Report {
    version: String,
    class: String,
    /// The positions of the documents whose ids differ.
    different: Vec<usize>,
}

impl Prelaunch<'_> {
    /// Call it once the data is prepared. The data is right in any case, so a failure is only a note.
    pub(super) fn compare_with_auto_tokenizer(&self, snapshot: &Snapshot) {
        if let Err(error) = self.try_comparison(snapshot) {
            let why = format!("{error:#}");
            let last_line = why.lines().last().unwrap_or_default().trim();
            self.sink.note(&format!("note: the token ids were not compared with AutoTokenizer's: {last_line}"));
        }
    }

    fn try_comparison(&self, snapshot: &Snapshot) -> Result<()> {
        let config = &snapshot.config;
        let Some((data, tokenizer)) = config.data.as_ref().and_then(|data| Some((data, data.tokenizer.as_ref()?)))
        else {
            return Ok(());
        };
        let file = Tokenizer::locate(tokenizer)?;
        // Without a config, no class is chosen. On other hosts, the job's Python is not at hand.
        let has_config = user_paths::exists(&file.with_file_name("tokenizer_config.json"))?;
        if !has_config || !file.ends_with("tokenizer.json") || !matches!(config.backend(), Backend::Local) {
            return Ok(());
        }
        self.sink.progress("comparing some token ids with AutoTokenizer's");
        let plan = DataPlan::of(config, data, &|_| false);
        let documents = plan.sample_documents()?;
        let staging = plan.open_staging()?;
        let path = staging.path().join("sample.json");
        let sample =
            json!({ "folder": file.parent(), "add_special_tokens": data.add_special_tokens, "documents": documents });
        files::replace(&path, sample.to_string().as_bytes(), files::READABLE)?;

        let script = [config.job.python(), "-c", include_str!("auto_tokenizer.py"), &path.to_string_lossy()];
        let mut task =
            Task::new("the comparison with AutoTokenizer", script.map(|word| Scalar(word.to_owned())).into(), TIMEOUT);
        task.env.push(("HF_HUB_OFFLINE", "1".to_owned()));
        // Preparing data creates neither the run's state nor its checkpoint folder.
        let temporary = tempfile::tempdir()?;
        let store = if self.store.private_dir().exists() {
            self.store.clone()
        } else {
            Store::new(temporary.path().to_owned())
        };
        let mut snapshot = snapshot.clone();
        snapshot.config.checkpoints.dir = snapshot.config.checkpoints.dir.filter(|dir| dir.exists());
        let output = task.run(&store, &snapshot, self.sink)?;

        let Some(report) = output.reports.last() else { return Ok(()) };
        let Report { version, class, different } = Report::deserialize(report)?;
        if let Some(first) = different.first().and_then(|position| documents.get(*position)) {
            self.sink.warn(&format!(
                "Megatron's preprocess_data.py would give other token ids for {} of {} sampled documents, such as {}. \
                 trainctl follows tokenizer.json, and transformers {version} loads it as a {class} with other rules. \
                 To get those ids, save the tokenizer with AutoTokenizer's `save_pretrained` and use that folder",
                different.len(),
                documents.len(),
                first.place
            ));
        }
        Ok(())
    }
}
