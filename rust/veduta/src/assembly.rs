//! Constructors of stages and scene models from fitted parameters.
//!
//! Each returns a new, validated value that shares every unchanged array with its inputs, so a
//! pretrained network is never copied. A model's identity is a checksum of its serialised form, so
//! the keys and tensor names written here are fixed, and scalars are taken as f64. Each tensor is
//! named by its path in the tree, such as `stages.0.head.weights`.

use serde_json::{Map, Value, json};
use veduta_kernels::require;
use veduta_kernels::rows::QUANTISATION_BLOCK_SIZE;

use crate::file::{Array, Document, Element, Tensor, Tensors};
use crate::head::{Weights, quantise_int8};
use crate::model::DIGEST_LENGTH;
use crate::ood::OodStatistics;
use crate::{Error, FeatureExtractor, Result, SceneModel, Stage, schema};

/// The score of a class that a stage was not trained on: far below any from ridge regression.
const ABSENT_CLASS_SCORE: f32 = -100.0;

/// scores = weights · vector + biases + offsets.
#[derive(Clone, Copy, Debug)]
pub struct HeadParameters<'a> {
    /// (classes, features).
    pub weights: &'a [f32],
    /// (classes).
    pub biases: &'a [f32],
    /// (classes): the calibration's correction for class imbalance.
    pub offsets: Option<&'a [f32]>,
}

/// The values of [`schema::Calibration`].
#[derive(Clone, Copy, Debug)]
pub struct CalibrationParameters {
    /// The factor on the scores in the softmax.
    pub inverse_temperature: f64,
    /// The confidence under which a prediction is uncertain.
    pub min_confidence: f64,
    /// The [structure](crate::Photo::measure_structure) up to which a photo is blank.
    pub min_structure: f64,
}

/// The parameters of [out-of-distribution detection](crate::ood).
#[derive(Clone, Copy, Debug)]
pub struct OodParameters<'a> {
    /// (features): the mean training vector.
    pub feature_mean: &'a [f32],
    /// The statistics, and a threshold for each class. With `None`, no photo is rejected.
    pub detector: Option<(OodStatistics<'a>, &'a [f32])>,
}

/// The provenance of a model. Prediction uses none of it.
#[derive(Clone, Debug, Default)]
pub struct TrainingRecord<'a> {
    /// Settings and metrics.
    pub summary: Map<String, Value>,
    /// (photos, 16): the start of each training photo's SHA-256.
    pub digests: &'a [u8],
    /// (photos): each photo's class, or −1 if it was pseudo-labelled.
    pub labels: &'a [i32],
}

impl Stage {
    /// Builds a stage on `extractor`, a document whose root is a [`schema::FeatureExtractor`].
    pub fn new(
        extractor: &Document,
        head: HeadParameters,
        calibration: CalibrationParameters,
        ood: OodParameters,
    ) -> Result<Self> {
        let features = FeatureExtractor::new(&extractor.parse("")?, &extractor.tensors)?;
        let shape = [head.biases.len(), features.length()];
        require!(
            shape[0] > 1 && head.weights.len() == shape[0] * shape[1],
            "expected at least two classes with {} weights each, not {} biases and {} weights",
            shape[1],
            shape[0],
            head.weights.len()
        );
        let mut tensors = Tensors::default();
        let content = json!({
            "features": copy_tree(&extractor.content, &extractor.tensors, "features", &mut tensors)?,
            "calibration": {
                "inverse_temperature": calibration.inverse_temperature,
                "min_confidence": calibration.min_confidence,
                "min_structure": calibration.min_structure,
            },
        });
        let mut document = Document { content, tensors };
        set_tensor(
            &mut document,
            "head.weights",
            Tensor::new(head.weights, &shape),
        );
        set_vector(&mut document, "head.biases", head.biases);
        if let Some(offsets) = head.offsets {
            set_vector(&mut document, "head.offsets", offsets);
        }
        if let Some((statistics, thresholds)) = ood.detector {
            document.content["novelty"] =
                json!({"$type": "familiarity", "score_spread": statistics.score_spread});
            set_vector(&mut document, "novelty.centres", statistics.centres);
            set_vector(&mut document, "novelty.spreads", statistics.spreads);
            set_vector(&mut document, "novelty.floors", thresholds);
        } else {
            document.content["novelty"] = json!({"$type": "mean similarity"});
            let thresholds = vec![f32::MIN; features.encoders().count()];
            set_vector(&mut document, "novelty.floors", &thresholds);
        }
        set_vector(&mut document, "novelty.mean", ood.feature_mean);
        let (saved, tensors) = (document.parse("")?, document.tensors.clone());
        Self::from_schema(&saved, &tensors, shape[0], features.into(), document)
    }

    /// Returns the stage with int8 weights, which take a quarter of the space. A stage that is
    /// already quantised is unchanged.
    pub fn quantise_head(&self) -> Result<Self> {
        let Weights::Float(weights) = &self.head.weights else {
            return Ok(self.clone());
        };
        let (class_count, feature_count) = (self.class_count(), self.features().length());
        let block_count = feature_count.div_ceil(QUANTISATION_BLOCK_SIZE);
        let (values, scales) = quantise_int8(weights, feature_count);
        let values = Tensor::new(&values, &[class_count, feature_count]);
        let scales = Tensor::new(&scales, &[class_count, block_count]);
        self.apply_edit(|document| {
            set_tensor(document, "head.weights", values);
            set_tensor(document, "head.steps", scales);
        })
    }

    /// Returns the stage that subtracts `feature_mean` from each vector before scoring it. The
    /// product of the weights and the mean moves into the biases, so call this after
    /// [`Self::quantise_head`]: the mean then cancels exactly, despite the rounding.
    pub fn centre_features(&self, feature_mean: &[f32]) -> Result<Self> {
        let feature_count = self.features().length();
        require!(
            feature_mean.len() == feature_count,
            "feature_mean has {} values; expected {feature_count}",
            feature_mean.len()
        );
        let head: schema::Head = self.document.parse("/head")?;
        let biases = self
            .document
            .tensors
            .get_array::<f32>(&head.biases, &[None])?;
        let shift_bias = |(class, &bias): (usize, &f32)| {
            let weights = self.head.dequantise_row(class);
            let terms = weights.iter().zip(feature_mean);
            let products = terms.map(|(&weight, &mean)| f64::from(weight) * f64::from(mean));
            (f64::from(bias) - products.sum::<f64>()) as f32
        };
        let biases: Vec<_> = biases.iter().enumerate().map(shift_bias).collect();
        self.apply_edit(|document| set_vector(document, "head.biases", &biases))
    }

    /// Returns the stage that defers a photo whose confidence is under `threshold` to the next.
    pub fn with_cascade_threshold(&self, threshold: f64) -> Result<Self> {
        self.apply_edit(|document| document.content["hand_over_below"] = threshold.into())
    }

    /// Returns the stage with a background class: a photo fits no class if `weights` · vector +
    /// `bias` exceeds every score.
    pub fn with_background(&self, weights: &[f32], bias: f64) -> Result<Self> {
        self.apply_edit(|document| set_background(document, weights, bias))
    }

    /// Returns the stage that flags every prediction of `classes` as uncertain.
    pub fn with_unseen_classes(&self, classes: &[usize]) -> Result<Self> {
        let class_count = self.class_count();
        require!(
            classes.iter().all(|&class| class < class_count),
            "there are only {class_count} classes"
        );
        self.apply_edit(|document| document.content["untaught"] = classes.into())
    }

    /// Returns the stage over `class_count` classes in which class i becomes `class_indices[i]`.
    /// It never predicts the other classes, and is confident from `min_confidence`.
    ///
    /// The stage may have one class more than `class_indices`. That last class becomes the
    /// background, which wins unless its odds against the best class are at most
    /// (1 − `min_confidence`) / `min_confidence`.
    pub fn expand_classes(
        &self,
        class_indices: &[usize],
        class_count: usize,
        min_confidence: f64,
    ) -> Result<Self> {
        let mapped_count = class_indices.len();
        require!(
            [mapped_count, mapped_count + 1].contains(&self.class_count()),
            "class_indices has {mapped_count} values for a stage of {} classes",
            self.class_count()
        );
        require!(
            class_indices.is_sorted_by(|left, right| left < right)
                && class_indices.iter().all(|&class| class < class_count),
            "class_indices must be increasing, and less than class_count ({class_count})"
        );
        require!(
            0.0 < min_confidence && min_confidence < 1.0,
            "min_confidence is {min_confidence}; expected a value between 0 and 1"
        );
        require!(
            self.unseen_classes.is_empty(),
            "a stage with unseen classes cannot be expanded"
        );
        let mapping = ClassMapping {
            class_indices,
            class_count,
        };
        let mut document = self.document.clone();
        mapping.remap_patch_classes(&mut document)?;
        document.content["head"] = json!({});
        match &self.head.weights {
            Weights::Float(values) => {
                set_tensor(
                    &mut document,
                    "head.weights",
                    mapping.scatter_rows(values, 0.0),
                );
            }
            Weights::Quantised { values, scales } => {
                set_tensor(
                    &mut document,
                    "head.weights",
                    mapping.scatter_rows(values, 0),
                );
                set_tensor(
                    &mut document,
                    "head.steps",
                    mapping.scatter_rows(scales, 1.0),
                );
            }
        }
        let biases = mapping.scatter_values(&self.head.biases, 1, ABSENT_CLASS_SCORE);
        set_vector(&mut document, "head.biases", &biases);
        if let Some(thresholds) = self.ood_detector.class_thresholds() {
            set_tensor(
                &mut document,
                "novelty.floors",
                mapping.scatter_rows(thresholds, 0.0),
            );
        }
        if let Some(&bias) = self.head.biases.get(mapped_count) {
            let log_odds = (min_confidence / (1.0 - min_confidence)).ln();
            let bias = f64::from(bias) + log_odds / self.calibration().inverse_temperature;
            set_background(&mut document, &self.head.dequantise_row(mapped_count), bias);
        }
        document.content["calibration"]["min_confidence"] = min_confidence.into();

        // Patch detectors carry their classes, so the extractor is rebuilt.
        let (saved, tensors) = (
            document.parse::<schema::Stage>("")?,
            document.tensors.clone(),
        );
        let features = FeatureExtractor::new(&saved.extractor, &tensors)?;
        Self::from_schema(&saved, &tensors, class_count, features.into(), document)
    }

    /// Returns the stage after `edit`, which must change neither its extractor nor its classes.
    fn apply_edit(&self, edit: impl FnOnce(&mut Document)) -> Result<Self> {
        let mut document = self.document.clone();
        edit(&mut document);
        let (saved, tensors) = (document.parse("")?, document.tensors.clone());
        let features = self.features().clone();
        Self::from_schema(&saved, &tensors, self.class_count(), features, document)
    }
}

impl SceneModel {
    /// Builds a model with a new identity. `classes` are strings, numbers or booleans, and
    /// `stages` are ordered cheapest first.
    pub fn from_stages(
        classes: Vec<Value>,
        stages: Vec<Stage>,
        training: TrainingRecord,
    ) -> Result<Self> {
        let shape = [training.labels.len(), DIGEST_LENGTH];
        require!(
            training.digests.len() == shape[0] * shape[1],
            "expected a digest of {DIGEST_LENGTH} bytes for each of {} labels",
            shape[0]
        );
        let mut document = Document {
            content: json!({
                "$type": "scene model",
                "classes": classes,
                "training": {"record": training.summary},
            }),
            tensors: Tensors::default(),
        };
        set_tensor(
            &mut document,
            "training.digests",
            Tensor::new(training.digests, &shape),
        );
        set_vector(&mut document, "training.labels", training.labels);
        set_stages(&mut document, &stages)?;
        document.assign_identity();
        Self::from_parts(document, |_| Ok(stages))
    }

    /// Returns the model with `stages` in place of its own. It keeps the classes, the training
    /// record and the identity, so that a model can be stored in parts and reassembled.
    pub fn with_stages(&self, stages: Vec<Stage>) -> Result<Self> {
        let mut content = self.document().content.clone();
        content["stages"].take();
        let mut document = extract_document(&content, &self.document().tensors)?;
        set_stages(&mut document, &stages)?;
        Self::from_parts(document, |_| Ok(stages))
    }

    /// Returns the model with an identity that is derived from its content and its current one.
    pub fn with_new_identity(&self) -> Result<Self> {
        let mut document = self.document().clone();
        document.assign_identity();
        Self::from_parts(document, |_| Ok(self.stages().to_vec()))
    }
}

/// The index of each of a stage's classes among `class_count` classes.
struct ClassMapping<'a> {
    class_indices: &'a [usize],
    class_count: usize,
}

impl ClassMapping<'_> {
    /// Returns `class_count` rows: row i of `values` at `class_indices[i]`, and `fill` elsewhere.
    fn scatter_values<T: Copy>(&self, values: &[T], row_length: usize, fill: T) -> Vec<T> {
        let mut scattered = vec![fill; self.class_count * row_length];
        for (row, class) in values.chunks(row_length).zip(self.class_indices) {
            scattered[class * row_length..][..row_length].copy_from_slice(row);
        }
        scattered
    }

    /// [`Self::scatter_values`] along the first axis of `array`.
    fn scatter_rows<T: Element>(&self, array: &Array<T>, fill: T) -> Tensor {
        let mut shape = array.tensor().shape().to_vec();
        shape[0] = self.class_count;
        let row_length = shape[1..].iter().product();
        Tensor::new(&self.scatter_values(array, row_length, fill), &shape)
    }

    fn remap_patch_classes(&self, stage: &mut Document) -> Result<()> {
        for encoder in stage
            .parse::<schema::FeatureExtractor>("/features")?
            .encoders
        {
            if let schema::Encoder::Patches(patches) = encoder {
                let classes = stage.tensors.get_array::<i32>(&patches.classes, &[None])?;
                let classes: Vec<_> = classes
                    .iter()
                    .map(|&class| Some(*self.class_indices.get(class as usize)? as i32))
                    .collect::<Option<_>>()
                    .ok_or_else(|| Error::invalid("a patch belongs to the background class"))?;
                let classes = Tensor::new(&classes, &[classes.len()]);
                stage.tensors.0.insert(patches.classes.name, classes);
            }
        }
        Ok(())
    }
}

/// Returns `tree` as a document that holds only the `tensors` that it names.
pub(crate) fn extract_document(tree: &Value, tensors: &Tensors) -> Result<Document> {
    let mut extracted = Tensors::default();
    Ok(Document {
        content: copy_tree(tree, tensors, "", &mut extracted)?,
        tensors: extracted,
    })
}

/// Returns a copy of `tree` for the position `path`. Its tensors from `source` are added to
/// `target` under their new paths.
fn copy_tree(tree: &Value, source: &Tensors, path: &str, target: &mut Tensors) -> Result<Value> {
    if let Some(name) = tree["$tensor"].as_str() {
        target.0.insert(path.into(), source.get(name)?.clone());
        return Ok(json!({"$tensor": path}));
    }
    let separator = if path.is_empty() { "" } else { "." };
    let mut copy_child =
        |key: &str, child| copy_tree(child, source, &format!("{path}{separator}{key}"), target);
    match tree {
        Value::Object(fields) => fields
            .iter()
            .map(|(key, child)| Ok((key.clone(), copy_child(key, child)?)))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, child)| copy_child(&index.to_string(), child))
            .collect(),
        scalar => Ok(scalar.clone()),
    }
}

/// Stores `tensor` at `path`, a sequence of object keys separated by dots.
fn set_tensor(document: &mut Document, path: &str, tensor: Tensor) {
    let field = path
        .split('.')
        .fold(&mut document.content, |tree, key| &mut tree[key]);
    *field = json!({"$tensor": path});
    document.tensors.0.insert(path.into(), tensor);
}

fn set_vector<T: Element>(document: &mut Document, path: &str, values: &[T]) {
    set_tensor(document, path, Tensor::new(values, &[values.len()]));
}

fn set_background(stage: &mut Document, weights: &[f32], bias: f64) {
    stage.content["background"] = json!({"bias": bias});
    set_vector(stage, "background.weights", weights);
}

fn set_stages(model: &mut Document, stages: &[Stage]) -> Result<()> {
    let class_count = model.content["classes"].as_array().map_or(0, Vec::len);
    let copy_stage = |(index, stage): (usize, &Stage)| {
        require!(
            stage.class_count() == class_count,
            "stage {index} has {} classes; expected {class_count}",
            stage.class_count()
        );
        let Document { content, tensors } = &stage.document;
        copy_tree(
            content,
            tensors,
            &format!("stages.{index}"),
            &mut model.tensors,
        )
    };
    model.content["stages"] = stages
        .iter()
        .enumerate()
        .map(copy_stage)
        .collect::<Result<_>>()?;
    Ok(())
}
