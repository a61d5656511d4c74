//! Megatron's rules for which layouts it accepts. Nearly all of them require one number to divide another.

use std::fmt;

use super::{Layout, Workload};

/// The kind of a rule, by what the layout has to divide.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleKind {
    /// The devices, the sequence, or the heads, width or experts of a layer.
    Shape,
    /// The layers, among the pipeline's stages and chunks.
    Layers,
    /// The global batch.
    Batch,
}

impl Workload {
    /// Returns how many extra layers make the pipeline's chunks equal, or `None` if that is not possible.
    ///
    /// Megatron can count the loss as a layer, and then the embedding too, so the answer is 0, 1 or 2.
    pub(super) fn extra_layers(&self, layout: &Layout) -> Option<u64> {
        let chunks = layout.pp * layout.vpp;
        let layers = self.model.layers;
        (0..=2).find(|extra| (layers + extra).is_multiple_of(chunks) && (*extra == 0 || layers > chunks))
    }

    /// Returns each rule that `layout` breaks, with a message.
    pub fn broken_rules(&self, layout: &Layout) -> Vec<(RuleKind, String)> {
        let mut broken = Vec::new();
        self.check_rules(layout, |rule, message| broken.push((rule, message.to_string())));
        broken
    }

    /// Whether `layout` breaks no rule.
    pub(super) fn accepts(&self, layout: &Layout) -> bool {
        let mut is_valid = true;
        self.check_rules(layout, |_, _| is_valid = false);
        is_valid
    }

    /// Calls `report` for each broken rule. The message is left unformatted, because a search checks many layouts and
    /// needs none of the messages.
    fn check_rules(&self, layout: &Layout, mut report: impl FnMut(RuleKind, fmt::Arguments<'_>)) {
        let Layout { tp, pp, vpp, cp, ep, micro_batch, sequence_parallel, .. } = *layout;
        let Self { model, devices, global_batch, sequence_length, .. } = self;

        let replica_size = tp * pp * cp;
        if !devices.is_multiple_of(replica_size) {
            report(
                RuleKind::Shape,
                format_args!("tp × pp × cp is {replica_size}, which does not divide {devices} devices"),
            );
        }
        if !model.heads.is_multiple_of(tp) {
            report(RuleKind::Shape, format_args!("tp={tp} does not divide {} heads", model.heads));
        }
        let kv_heads = model.kv_heads();
        if !kv_heads.is_multiple_of(tp) && !tp.is_multiple_of(kv_heads) {
            report(RuleKind::Shape, format_args!("tp={tp} does not divide {kv_heads} kv_heads"));
        }
        if model.has_dense_layers() && !model.ffn().is_multiple_of(tp) {
            report(RuleKind::Shape, format_args!("tp={tp} does not divide an ffn of {}", model.ffn()));
        }

        let pieces = 2 * cp;
        if cp > 1 && !sequence_length.is_multiple_of(pieces) {
            report(
                RuleKind::Shape,
                format_args!("2 × cp is {pieces}, which does not divide a sequence_length of {sequence_length}"),
            );
        }
        if sequence_parallel && !(sequence_length / cp).is_multiple_of(tp) {
            report(
                RuleKind::Shape,
                format_args!("tp × cp is {}, which does not divide a sequence_length of {sequence_length}", tp * cp),
            );
        }

        let experts = model.experts.unwrap_or(1);
        if !experts.is_multiple_of(ep) {
            report(RuleKind::Shape, format_args!("ep={ep} does not divide {} experts", model.experts.unwrap_or(0)));
        }
        if ep != 1 && !devices.is_multiple_of(ep * pp) {
            report(RuleKind::Shape, format_args!("ep × pp is {}, which does not divide {devices} devices", ep * pp));
        }
        if experts != 1 && tp != 1 && !sequence_parallel {
            report(RuleKind::Shape, format_args!("experts with tp={tp} need sequence_parallel"));
        }

        if vpp != 1 && pp <= 1 {
            report(RuleKind::Layers, format_args!("vpp={vpp} needs pp above 1"));
        }
        if self.extra_layers(layout).is_none() {
            report(
                RuleKind::Layers,
                format_args!("pp × vpp is {}, which does not divide {} layers", pp * vpp, model.layers),
            );
        }

        let dp = self.data_parallel(layout);
        if !global_batch.is_multiple_of(micro_batch * dp) {
            report(
                RuleKind::Batch,
                format_args!(
                    "micro_batch × dp is {micro_batch} × {dp}, which does not divide a global_batch of {global_batch}"
                ),
            );
        }
        let count = self.micro_batches(layout);
        if vpp != 1 && !count.is_multiple_of(pp) {
            report(RuleKind::Batch, format_args!("with vpp, pp={pp} must divide the {count} micro-batches of a step"));
        }
    }
}
