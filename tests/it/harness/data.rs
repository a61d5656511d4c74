//! Helpers for data preparation tests: small inputs, a trivial tokenizer, and reading the output back.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::Project;

/// The id of the byte tokenizer's end token.
const EOD: u16 = 256;

impl Project {
    /// Writes a tokenizer to the folder `tokenizer`. Each byte's token id is the byte's value, so output is easy to
    /// decode.
    pub fn write_byte_tokenizer(&self) {
        let is_printable = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
        let mut stand_ins = 256..;
        let letter = |byte: u32| {
            (char::from_u32(Some(byte).filter(is_printable).or_else(|| stand_ins.next()).unwrap()).unwrap(), byte)
        };
        let vocab: BTreeMap<char, u32> = (0..256).map(letter).collect();
        let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
        let end = json!({
            "id": EOD, "content": "<|end|>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        let model = json!({ "type": "BPE", "vocab": vocab, "merges": [] });
        let tokenizer = json!({ "version": "1.0", "added_tokens": [end], "pre_tokenizer": bytes, "decoder": bytes, "model": model });
        self.write("tokenizer/tokenizer.json", tokenizer.to_string());
        let config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>" });
        self.write("tokenizer/tokenizer_config.json", config.to_string());
    }

    /// Writes a JSON Lines file, with one row for each pair of `text` and `category`.
    pub fn write_rows(&self, file: &str, rows: &[(&str, &str)]) {
        let line = |(text, category): &(&str, &str)| format!("{}\n", json!({ "text": text, "category": category }));
        self.write(file, rows.iter().map(line).collect::<String>());
    }

    /// Decodes a dataset that the byte tokenizer produced, with `$` for each end token.
    pub fn text_of(&self, prefix: &str) -> String {
        let bytes = fs::read(self.dir.join(format!("{prefix}.bin"))).unwrap();
        let byte = |id: &[u8]| if u16::from_le_bytes([id[0], id[1]]) == EOD { b'$' } else { id[0] };
        String::from_utf8(bytes.chunks(2).map(byte).collect()).unwrap()
    }

    /// Returns the dataset entries of `prepared/manifest.json`.
    pub fn manifest(&self) -> Vec<Value> {
        serde_json::from_str::<Value>(&self.read("prepared/manifest.json")).unwrap()["prefixes"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Returns the contents of every file below `folder`, except hidden ones.
    pub fn files_in(&self, folder: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        fn below(path: &Path) -> Vec<(PathBuf, Vec<u8>)> {
            let Ok(entries) = fs::read_dir(path) else {
                return fs::read(path).map(|bytes| (path.to_owned(), bytes)).into_iter().collect();
            };
            let shown = entries.flatten().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
            shown.flat_map(|entry| below(&entry.path())).collect()
        }
        below(&self.dir.join(folder)).into_iter().collect()
    }

    /// Writes `recipe.py`, which builds a valid `config`, runs `code`, and calls `pretrain(config)` in a stub of
    /// Bridge. The stub prints `trained`, unless trainctl intercepts the call to read the config.
    pub fn write_a_recipe(&self, code: &str) {
        self.write("megatron/bridge/training/pretrain.py", "def pretrain(config): print('trained')");
        let beginning = "import os, sys
from types import SimpleNamespace as Table
from megatron.bridge.training.pretrain import pretrain
checkpoint = Table(save=sys.argv[1], load=sys.argv[1], save_interval=1)
config = Table(dataset=Table(), checkpoint=checkpoint, train=Table(exit_signal_handler=True, exit_signal=2, train_iters=1))";
        self.write("recipe.py", format!("{beginning}\n{code}\npretrain(config)"));
    }

    /// Merges TOML text into `trainctl.toml`.
    pub fn set(&self, keys: &str) -> &Self {
        self.configure(keys.parse().unwrap())
    }
}
