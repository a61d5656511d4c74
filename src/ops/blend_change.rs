//! Tells the user what a resume with another blend will do to the order of the data.

use crate::checkpoint::provenance::Dataset;
use crate::config::Config;
use crate::data::user_paths;
use crate::domain::data_state::{DataState, Disruption};
use crate::domain::framework::optimizer::Difference;
use crate::text::with_thousands_separators;

/// A planned launch whose data differs from that of its checkpoint.
pub struct BlendChange<'a> {
    pub config: &'a Config,
    pub blend: Vec<Dataset>,
    /// Whether the datasets or their weights differ. If not, only `data.on_change` does.
    pub is_new: bool,
    /// The order in which the data was read up to the checkpoint, and the checkpoint's step.
    pub state: Option<&'a DataState>,
    pub step: u64,
}

impl BlendChange<'_> {
    pub fn continues(&self) -> bool {
        self.config.continues_data()
    }

    /// Whether the launch goes back to Megatron's own order, after `data.on_change` had replaced that.
    pub fn stops_continuing(&self) -> bool {
        !self.continues() && self.state.is_some_and(|state| state.is_continued)
    }

    /// Why the job cannot continue as it is asked to.
    pub fn obstacle(&self) -> Option<&'static str> {
        (self.continues() && self.state.is_none()).then_some(
            "the blend has changed, and data.on_change cannot continue, because what the job has read is not on \
             record. Run the earlier mix for a step with this trainctl and dataloader_type `single`, and then change it",
        )
    }

    pub fn difference(&self) -> Option<Difference> {
        if let Some(obstacle) = self.obstacle() {
            return Some(Difference { message: obstacle.to_owned(), is_serious: true });
        }
        let message = if self.continues() { self.replaced_datasets()? } else { self.disruption() };
        Some(Difference { message, is_serious: false })
    }

    fn replaced_datasets(&self) -> Option<String> {
        let tokens = self.state?.tokens_of_replaced_datasets(&self.config.blend.as_ref()?.contents, self.step)?;
        Some(format!(
            "some datasets are gone and others are new. If the new ones have the same documents, as after an edit of a \
             source or a change of data.dedupe or data.holdout, up to {} tokens will be read again",
            with_thousands_separators(tokens)
        ))
    }

    fn disruption(&self) -> String {
        let weighted = |dataset: &Dataset| {
            let weight = dataset.weight.or((self.blend.len() == 1).then_some(1.0))?;
            Some((weight, user_paths::real_prefix(&self.config.workdir.join(&dataset.prefix))))
        };
        let blend: Option<Vec<_>> = self.blend.iter().map(weighted).collect();
        let effect = match self.state.zip(blend).and_then(|(state, blend)| state.disruption(&blend, self.step)) {
            Some(Disruption { repeated, skipped }) => {
                let [repeated, skipped] = [repeated, skipped].map(with_thousands_separators);
                format!("repeat about {repeated} tokens and skip about {skipped}")
            }
            None => "repeat some data and skip some".to_owned(),
        };
        let cause = if self.is_new { "THE BLEND HAS CHANGED" } else { "data.on_change has been turned off" };
        let remedy = if self.config.data.is_some() && self.state.is_some() {
            "With data.on_change = \"continue\", each category goes on with what it has not read"
        } else {
            "If you did not intend that, restore the sources and their shares"
        };
        format!(
            "{cause} since the checkpoint. Megatron resumes by a count of samples, so in the new order it will \
             {effect}. {remedy}"
        )
    }
}
