//! The migration from format 1, whose content was a tree of Python objects.
//!
//! There, `{"$same": ".a.0"}` stood for an object that appears earlier, and the checksum was of the
//! tree as Python prints it with sorted keys. It also served as a model's identity, and still does.
//! A missing field becomes null here, which the schema then refuses.

use std::collections::BTreeMap;

use serde::Deserializer;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::{Document, Tensor, Tensors, compute_checksum, verify_checksum};
use crate::{Error, Result};

/// Far deeper than any tree that was written.
const MAX_DEPTH: usize = 32;

/// Verifies a format-1 file, and returns the same model or index in the current schema.
pub fn migrate_document(content: &RawValue, sha256: &str, tensors: Tensors) -> Result<Document> {
    let tree = RawTree::parse(content, 0)?;
    verify_checksum(&tree.to_python_json(""), &tensors, sha256)?;
    let root = tree.to_value();
    let mut migration = Migration {
        root: &root,
        old: &tensors,
        new: Tensors::default(),
        networks: Map::new(),
    };
    let content = match get_text(&root["$type"]) {
        "contour model" => migration.migrate_contour_model(),
        "scene index" => migration.migrate_index(&tree)?,
        _ => migration.migrate_model(&root, sha256)?,
    };
    let mut referenced = migration.new;
    copy_referenced_tensors(&content, &tensors, &mut referenced);
    Ok(Document {
        content,
        tensors: referenced,
    })
}

/// JSON with its numbers and text still as Python wrote them.
enum RawTree<'a> {
    Object(BTreeMap<String, RawTree<'a>>),
    List(Vec<RawTree<'a>>),
    Leaf(&'a str),
}

impl<'a> RawTree<'a> {
    fn parse(raw: &'a RawValue, depth: usize) -> Result<Self> {
        let (text, to_error) = (raw.get(), |_| Error::Unrecognised);
        let parse_child = |raw| Self::parse(raw, depth + 1);
        Ok(match text.as_bytes()[0] {
            _ if depth > MAX_DEPTH => return Err(Error::Unrecognised),
            b'{' => {
                let fields: BTreeMap<String, &RawValue> =
                    serde_json::from_str(text).map_err(to_error)?;
                Self::Object(
                    fields
                        .into_iter()
                        .map(|(key, raw)| Ok((key, parse_child(raw)?)))
                        .collect::<Result<_>>()?,
                )
            }
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(to_error)?;
                Self::List(items.into_iter().map(parse_child).collect::<Result<_>>()?)
            }
            _ => Self::Leaf(text),
        })
    }

    /// Formats the tree as Python's `json.dumps` does, without `prefix` in references.
    fn to_python_json(&self, prefix: &str) -> String {
        let format_field = |(key, value): (&String, &Self)| {
            let value = value.to_python_json(prefix);
            let is_name = key == "$tensor" || key == "$same";
            format!(
                "\"{key}\": {}",
                if is_name {
                    value.replacen(prefix, "", 1)
                } else {
                    value
                }
            )
        };
        match self {
            Self::Object(fields) => format!(
                "{{{}}}",
                fields
                    .iter()
                    .map(format_field)
                    .collect::<Vec<_>>()
                    .join(", ")
            ),
            Self::List(items) => format!(
                "[{}]",
                items
                    .iter()
                    .map(|item| item.to_python_json(prefix))
                    .collect::<Vec<_>>()
                    .join(", ")
            ),
            Self::Leaf(text) => (*text).into(),
        }
    }

    fn to_value(&self) -> Value {
        match self {
            Self::Object(fields) => fields
                .iter()
                .map(|(key, value)| (key.clone(), value.to_value()))
                .collect(),
            Self::List(items) => items.iter().map(Self::to_value).collect(),
            Self::Leaf(text) => serde_json::from_str(text)
                .unwrap_or_else(|_| json!({"$bytes": decode_escaped_bytes(text)})),
        }
    }
}

/// A file name that is not UTF-8. Python wrote each invalid byte b as the lone surrogate U+DC00 + b.
fn decode_escaped_bytes(text: &str) -> Vec<u8> {
    struct Wtf8;
    impl serde::de::Visitor<'_> for Wtf8 {
        type Value = Vec<u8>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("text")
        }

        fn visit_bytes<E>(self, mut rest: &[u8]) -> std::result::Result<Vec<u8>, E> {
            let mut bytes = vec![];
            loop {
                let (byte, tail) = match rest {
                    [0xED, high @ (0xB2 | 0xB3), low, tail @ ..] => (high << 6 | low & 0x3F, tail),
                    [byte, tail @ ..] => (*byte, tail),
                    [] => return Ok(bytes),
                };
                bytes.push(byte);
                rest = tail;
            }
        }
    }
    serde_json::Deserializer::from_str(text)
        .deserialize_bytes(Wtf8)
        .unwrap_or_default()
}

fn get_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn get_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns `new` with the `fields` of `old` added.
fn copy_fields(mut new: Value, old: &Value, fields: &[&str]) -> Value {
    fields
        .iter()
        .for_each(|&field| new[field] = old[field].clone());
    new
}

/// Copies the tensors that `content` refers to.
fn copy_referenced_tensors(content: &Value, old: &Tensors, referenced: &mut Tensors) {
    if let Some((name, tensor)) = old.0.get_key_value(get_text(&content["$tensor"])) {
        referenced.0.insert(name.clone(), tensor.clone());
    }
    let parts = content.as_object().into_iter().flat_map(Map::values);
    parts
        .chain(get_items(content))
        .for_each(|part| copy_referenced_tensors(part, old, referenced));
}

struct Migration<'a> {
    root: &'a Value,
    old: &'a Tensors,
    new: Tensors,
    /// The networks of the extractor that is being migrated.
    networks: Map<String, Value>,
}

impl<'a> Migration<'a> {
    fn resolve_reference(&self, value: &'a Value) -> &'a Value {
        match value["$same"].as_str() {
            Some(pointer) => self
                .root
                .pointer(&pointer.replace('.', "/"))
                .unwrap_or(&Value::Null),
            None => value,
        }
    }

    fn add_tensor(&mut self, name: String, tensor: Tensor) -> Value {
        self.new.0.insert(name.clone(), tensor);
        json!({"$tensor": name})
    }

    /// Splits a tensor of two rows into two tensors.
    fn split_rows(&mut self, stacked: &Value) -> Result<[Value; 2]> {
        let name = get_text(&stacked["$tensor"]);
        let rows = self
            .old
            .get(name)?
            .to_array::<f32>(name, &[Some(2), None])?;
        let length = rows.axis_length(1);
        Ok([0, 1].map(|row| {
            self.add_tensor(
                format!("{name}.{row}"),
                Tensor::new(&rows[row * length..][..length], &[length]),
            )
        }))
    }

    fn migrate_model(&mut self, old: &'a Value, identity: &str) -> Result<Value> {
        let features = self.migrate_extractor(&old["encoding"])?;
        if old["$type"] != "scene model" {
            return Ok(json!({"$type": old["$type"], "identity": identity, "features": features}));
        }
        let calibration = &old["calibration"];
        Ok(json!({
            "$type": "scene model",
            "identity": identity,
            "classes": old["classes"],
            "stages": [{
                "features": features,
                "head": copy_fields(json!({}), old, &["weights", "biases"]),
                "calibration": {
                    "inverse_temperature": calibration["sharpness"],
                    "min_confidence": calibration["threshold"],
                    "min_structure": calibration["least_structure"],
                },
                "novelty": {"$type": "mean similarity", "mean": old["mean"], "floors": calibration["least_likeness"]},
            }],
            "training": {"record": old["training"], "digests": old["training_digests"]},
        }))
    }

    fn migrate_extractor(&mut self, encoding: &'a Value) -> Result<Value> {
        let encoding = self.resolve_reference(encoding);
        let encoders = get_items(&encoding["encoders"])
            .iter()
            .map(|encoder| self.migrate_encoder(encoder));
        let encoders = encoders.collect::<Result<Vec<_>>>()?;
        let settings = [
            "area",
            "enlarge",
            "levels",
            "per_octave",
            "colour_gradients",
            "grey",
        ];
        Ok(json!({
            "preprocessing": copy_fields(json!({}), self.resolve_reference(&encoding["framing"]), &settings),
            "networks": std::mem::take(&mut self.networks),
            "encoders": encoders,
        }))
    }

    fn migrate_encoder(&mut self, old: &'a Value) -> Result<Value> {
        let old = self.resolve_reference(old);
        let space = self.resolve_reference(old.get("space").unwrap_or(old));
        let source = self.resolve_reference(space.get("source").unwrap_or(&old["sectors"]));
        let (cells, window) = (
            self.migrate_cells(source),
            source.get("window").unwrap_or(&json!(1)).clone(),
        );
        let basis = match self.resolve_reference(&space["basis"]) {
            Value::Null => Value::Null,
            basis => copy_fields(
                json!({}),
                basis,
                &["weights", "offsets", "odd_length", "contrast_floor"],
            ),
        };
        let is_default_name =
            |(index, name): (usize, &Value)| *name == format!("concept {}", index + 1);
        let names = if get_items(&old["names"])
            .iter()
            .enumerate()
            .all(is_default_name)
        {
            json!([])
        } else {
            old["names"].clone()
        };
        Ok(match get_text(&old["$type"]) {
            "fisher vectors" => {
                let mixture = copy_fields(
                    json!({}),
                    &old["mixture"],
                    &["weights", "means", "deviations"],
                );
                let new = json!({"cells": cells, "window": window, "projection": basis, "mixture": mixture});
                copy_fields(new, old, &["$type", "stride", "bands"])
            }
            "patches" => {
                let pooling = if old["threshold"].is_null() {
                    let [means, deviations] = self.split_rows(&old["standards"])?;
                    json!({"$type": "max", "means": means, "deviations": deviations})
                } else {
                    copy_fields(json!({"$type": "excess"}), old, &["threshold", "bands"])
                };
                let whitening = (!basis.is_null())
                    .then(|| json!({"projection": basis, "norm_floor": space["floor"]}));
                let new = json!({"cells": cells, "window": window, "whitening": whitening, "pooling": pooling});
                copy_fields(
                    new,
                    old,
                    &[
                        "$type",
                        "detectors",
                        "classes",
                        "example_photos",
                        "example_boxes",
                    ],
                )
            }
            "soft concepts" => json!({
                "$type": "soft concepts",
                "cells": cells,
                "projection": basis,
                "mixture": self.migrate_background(&old["background"])?,
                "temperature": old["softening"][0],
                "doubt": old["softening"][1],
                "doubt_width": old["softening"][2],
                "bands": old["bands"],
                "names": names,
            }),
            "concept tree" => {
                let migrate_level = |level: &Value| {
                    Ok(
                        json!({"mixture": self.migrate_background(&level["background"])?, "kept": level["kept"]}),
                    )
                };
                let levels = get_items(&old["levels"])
                    .iter()
                    .map(migrate_level)
                    .collect::<Result<Vec<_>>>()?;
                let varying = self.old.get(get_text(&old["varying"]["$tensor"]))?.bytes();
                let varying: Vec<_> = varying.iter().map(|&flag| flag != 0).collect();
                copy_fields(
                    json!({"cells": cells, "levels": levels, "varying": varying, "names": names}),
                    old,
                    &["$type", "tau"],
                )
            }
            "concept machines" => {
                let new = json!({"$type": "concept svms", "cells": cells, "names": names});
                copy_fields(new, old, &["support", "duals", "biases", "gamma"])
            }
            _ => copy_fields(json!({"cells": cells}), old, &["$type", "channels"]),
        })
    }

    fn migrate_cells(&mut self, source: &Value) -> Value {
        match get_text(&source["$type"]) {
            "pixel cells" => copy_fields(
                json!({"$type": "pixels"}),
                source,
                &["kind", "levels", "cell_size", "noise"],
            ),
            "backbone" => {
                let name = source["origin"].as_str().unwrap_or("network");
                self.networks.insert(
                    name.into(),
                    copy_fields(json!({}), source, &["graph", "mean", "deviation"]),
                );
                json!({"$type": "network", "name": name, "size": source["size"]})
            }
            _ => copy_fields(
                json!({}),
                source,
                &["$type", "side", "bins", "colour_weight", "texture_levels"],
            ),
        }
    }

    fn migrate_background(&mut self, old: &Value) -> Result<Value> {
        let mut new = copy_fields(
            json!({"means": old["prototypes"]}),
            old,
            &["weights", "deviations"],
        );
        if !old["foreground"].is_null() {
            let [means, deviations] = self.split_rows(&old["foreground"])?;
            new["occlusion"] = json!({"peculiarity": old["peculiarity"], "means": means, "deviations": deviations});
        }
        Ok(new)
    }

    fn migrate_contour_model(&self) -> Value {
        let arrays = [
            "features",
            "thresholds",
            "leaf_sizes",
            "leaf_classes",
            "leaf_counts",
        ];
        let new = json!({"trees": copy_fields(json!({}), self.root, &arrays), "record": self.root["recipe"]});
        copy_fields(new, self.root, &["$type", "tokens", "fast_trees"])
    }

    fn migrate_index(&mut self, tree: &RawTree) -> Result<Value> {
        let (root, embedding, catalogue) =
            (self.root, &self.root["embedding"], &self.root["catalogue"]);
        let mut model = Value::Null;
        if let RawTree::Object(fields) = tree
            && let Some(model_tree @ RawTree::Object(_)) = fields.get("model")
        {
            // The embedded model keeps the identity that it had as a separate file.
            let tensors = self.old.0.iter().filter_map(|(name, tensor)| {
                Some((name.strip_prefix("model.")?.into(), tensor.clone()))
            });
            model = self.migrate_model(
                &root["model"],
                &compute_checksum(
                    &model_tree.to_python_json("model."),
                    &Tensors(tensors.collect()),
                ),
            )?;
        }
        let features = if embedding["model"].is_null() {
            self.migrate_extractor(&embedding["encoding"])?
        } else {
            Value::Null
        };
        let mut directories = vec![];
        for directory in get_items(&catalogue["folders"]) {
            let raw_bytes = get_items(&directory["$bytes"])
                .iter()
                .filter_map(Value::as_u64)
                .map(|byte| byte as u8);
            directories.extend(get_text(directory).bytes().chain(raw_bytes).chain([0]));
        }
        let directories = self.add_tensor(
            "catalogue.folders".into(),
            Tensor::new(&directories, &[directories.len()]),
        );
        let new = json!({
            "model": model,
            "features": features,
            "embedding": copy_fields(json!({}), embedding, &["gains", "centre", "projection", "anchors", "neighbourhoods"]),
            "catalogue": copy_fields(json!({"folders": directories}), catalogue, &["folder_numbers", "names", "stamps"]),
        });
        Ok(copy_fields(
            new,
            root,
            &["$type", "vectors", "concept_sectors", "seed"],
        ))
    }
}
