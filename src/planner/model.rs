//! A transformer's shape, and the parameters that follow from it.

use serde::{Deserialize, Serialize};

use super::within;

const WIDEST: u64 = 1 << 22;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    pub layers: u64,
    pub hidden: u64,
    pub heads: u64,
    pub vocab: u64,
    pub ffn: Option<u64>,
    pub kv_heads: Option<u64>,
    pub head_dim: Option<u64>,
    #[serde(default = "yes")]
    pub gated_mlp: bool,
    #[serde(default)]
    pub tied_embeddings: bool,
    /// In every linear layer.
    #[serde(default)]
    pub bias: bool,
    #[serde(default)]
    pub qkv_bias: bool,
    /// Which has a bias, unlike RMSNorm.
    #[serde(default)]
    pub layer_norm: bool,
    #[serde(default)]
    pub qk_norm: bool,
    #[serde(default)]
    pub learned_positions: u64,
    pub experts: Option<u64>,
    pub top_k: Option<u64>,
    pub expert_ffn: Option<u64>,
    #[serde(default)]
    pub shared_expert_ffn: u64,
    /// The rest are dense.
    pub moe_layers: Option<u64>,
    pub latent: Option<Latent>,
}

/// Multi-latent attention. `head_dim` is then the part of a key that has no position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Latent {
    pub q_rank: Option<u64>,
    pub kv_rank: u64,
    pub rope_dim: u64,
    pub v_dim: u64,
}

/// Tensor parallelism divides one of its sides, or neither.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub inputs: f64,
    pub outputs: f64,
}

fn yes() -> bool {
    true
}

impl Matrix {
    fn new(inputs: f64, outputs: f64) -> Self {
        Self { inputs, outputs }
    }

    pub fn size(self) -> f64 {
        self.inputs * self.outputs
    }
}

impl Model {
    pub fn check(&self) -> Result<(), String> {
        within("layers", self.layers, 10_000)?;
        within("vocab", self.vocab, 1 << 26)?;
        let latent = self.latent.iter().flat_map(|it| {
            [
                ("q_rank", it.q_rank),
                ("kv_rank", Some(it.kv_rank)),
                ("rope_dim", Some(it.rope_dim)),
                ("v_dim", Some(it.v_dim)),
            ]
        });
        let sizes = [
            ("hidden", Some(self.hidden)),
            ("heads", Some(self.heads)),
            ("ffn", self.ffn),
            ("kv_heads", self.kv_heads),
            ("head_dim", self.head_dim),
            ("experts", self.experts),
            ("expert_ffn", self.expert_ffn),
            ("shared_expert_ffn", Some(self.shared_expert_ffn.max(1))),
            ("learned_positions", Some(self.learned_positions.max(1))),
        ];
        sizes
            .into_iter()
            .chain(latent)
            .filter_map(|(name, size)| Some(within(name, size?, WIDEST)))
            .try_for_each(|it| it.map(drop))?;
        match self.experts {
            Some(experts) => {
                within("top_k", self.top_k.ok_or("a model with experts needs top_k")?, experts)?;
                within("moe_layers", self.moe_layers.unwrap_or(1), self.layers)?;
            }
            None if self.top_k.or(self.expert_ffn).or(self.moe_layers).is_some() => {
                return Err("top_k, expert_ffn and moe_layers need experts".to_owned());
            }
            None => {}
        }
        match (self.heads, self.kv_heads()) {
            (heads, kv_heads) if !heads.is_multiple_of(kv_heads) => {
                Err(format!("kv_heads is {kv_heads}; it must divide heads, {heads}"))
            }
            (heads, _) if self.head_dim.is_none() && !self.hidden.is_multiple_of(heads) => {
                Err(format!("heads is {heads}; it must divide hidden, {}, or give head_dim", self.hidden))
            }
            _ => Ok(()),
        }
    }

    pub fn kv_heads(&self) -> u64 {
        self.kv_heads.unwrap_or(self.heads)
    }

    pub fn ffn(&self) -> u64 {
        self.ffn.unwrap_or(4 * self.hidden)
    }

    pub(super) fn expert_ffn(&self) -> f64 {
        self.expert_ffn.unwrap_or(self.ffn()) as f64
    }

    fn head_dim(&self) -> f64 {
        self.head_dim.unwrap_or(self.hidden / self.heads) as f64
    }

    pub(super) fn moe_share(&self) -> f64 {
        self.experts.map_or(0.0, |_| self.moe_layers.unwrap_or(self.layers) as f64 / self.layers as f64)
    }

    pub(super) fn top_k(&self) -> f64 {
        self.top_k.unwrap_or(0) as f64
    }

    /// Of all heads together: the queries, the keys, the values, and the result.
    pub(super) fn widths(&self) -> [f64; 4] {
        let (heads, size) = (self.heads as f64, self.head_dim());
        match self.latent {
            Some(Latent { rope_dim, v_dim, .. }) => {
                [size + rope_dim as f64, size + rope_dim as f64, v_dim as f64, v_dim as f64].map(|width| width * heads)
            }
            None => [heads, self.kv_heads() as f64, self.kv_heads() as f64, heads].map(|count| count * size),
        }
    }

    /// One rank's share.
    pub(super) fn attention(&self, tp: f64) -> impl Iterator<Item = Matrix> + Clone {
        let (hidden, [queries, keys, values, result]) = (self.hidden as f64, self.widths());
        let inwards = match self.latent {
            None => [(hidden, (queries + keys + values) / tp), (0.0, 0.0), (0.0, 0.0)],
            Some(Latent { q_rank, kv_rank, rope_dim, .. }) => [
                (hidden, (q_rank.unwrap_or(0) + kv_rank + rope_dim) as f64),
                (q_rank.map_or(hidden, |rank| rank as f64), queries / tp),
                (kv_rank as f64, (self.heads as f64 * self.head_dim() + values) / tp),
            ],
        };
        let all = inwards.into_iter().chain([(result / tp, hidden)]);
        all.filter(|(inputs, _)| *inputs > 0.0).map(|(inputs, outputs)| Matrix::new(inputs, outputs))
    }

    pub(super) fn mlp(&self, width: f64) -> [Matrix; 2] {
        let hidden = self.hidden as f64;
        [Matrix::new(hidden, self.gates() * width), Matrix::new(width, hidden)]
    }

    pub(super) fn gates(&self) -> f64 {
        if self.gated_mlp { 2.0 } else { 1.0 }
    }

    /// Of the MLP that every token passes, in an average layer.
    pub(super) fn dense_width(&self) -> f64 {
        (1.0 - self.moe_share()) * self.ffn() as f64 + self.moe_share() * self.shared_expert_ffn as f64
    }

    fn with_bias(&self, matrices: [Matrix; 2]) -> f64 {
        matrices.iter().map(|matrix| matrix.size() + if self.bias { matrix.outputs } else { 0.0 }).sum()
    }

    fn norm(&self, width: f64) -> f64 {
        if self.layer_norm { 2.0 * width } else { width }
    }

    /// One rank's share of an average layer, less its routed experts.
    pub(super) fn layer_parameters(&self, tp: f64) -> f64 {
        let (hidden, [queries, keys, values, _], share) = (self.hidden as f64, self.widths(), self.moe_share());
        let inner_norms = match self.latent {
            Some(latent) => self.norm((latent.q_rank.unwrap_or(0) + latent.kv_rank) as f64),
            None => 2.0 * self.norm(self.head_dim()),
        };
        let parts = [
            (true, self.attention(tp).map(Matrix::size).sum::<f64>() + 2.0 * self.norm(hidden)),
            (self.bias || self.qkv_bias, (queries + keys + values) / tp),
            (self.bias, hidden),
            (self.qk_norm, inner_norms),
            (true, (1.0 - share) * self.with_bias(self.mlp(self.ffn() as f64 / tp))),
            (self.shared_expert_ffn > 0, share * self.with_bias(self.mlp(self.shared_expert_ffn as f64 / tp))),
            (true, share * self.experts.unwrap_or(0) as f64 * (hidden + f64::from(u8::from(self.bias)))),
        ];
        parts.into_iter().filter(|(has, _)| *has).map(|(_, parameters)| parameters).sum()
    }

    /// Of an average layer.
    pub(super) fn expert_parameters(&self) -> f64 {
        self.moe_share() * self.experts.unwrap_or(0) as f64 * self.with_bias(self.mlp(self.expert_ffn()))
    }

    pub(super) fn embedding(&self) -> f64 {
        self.vocab as f64 * self.hidden as f64
    }

    pub fn parameters(&self) -> f64 {
        let (hidden, layers) = (self.hidden as f64, self.layers as f64);
        let ends =
            self.embedding() * if self.tied_embeddings { 1.0 } else { 2.0 } + self.learned_positions as f64 * hidden;
        (layers * (self.layer_parameters(1.0) + self.expert_parameters()) + ends + self.norm(hidden)).round()
    }

    /// Of one forward pass: in the layers' matrices, in attention over the whole sequence, and in the logits.
    pub(super) fn flops_per_token(&self, sequence_length: u64) -> [f64; 3] {
        let mlp = self.mlp(self.dense_width() + self.moe_share() * self.top_k() * self.expert_ffn());
        let (matrices, [queries, _, _, result]) =
            (self.attention(1.0).chain(mlp).map(Matrix::size).sum::<f64>(), self.widths());
        let layers = self.layers as f64;
        [2.0 * layers * matrices, 2.0 * layers * sequence_length as f64 * (queries + result), 2.0 * self.embedding()]
    }
}
