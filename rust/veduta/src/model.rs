//! The scene model: class names, and a cascade of stages.

use std::collections::HashSet;
use std::path::Path;

use serde_json::Value;
use veduta_image::{ImageView, paint_boxes};
use veduta_kernels::require;

use crate::assembly::extract_document;
use crate::encoders::Attribution;
use crate::file::Document;
use crate::schema::{self, Content};
use crate::{Answer, Error, FeatureExtractor, Photo, Result, Stage};

/// The number of bytes of each training photo's SHA-256 that a model stores.
pub(crate) const DIGEST_LENGTH: usize = 16;

/// A fitted scene classifier. It is `Sync`: share one among threads, with a few photos for each.
pub struct SceneModel {
    document: Document,
    identity: String,
    classes: Vec<String>,
    stages: Vec<Stage>,
}

/// The attribution of one photo's score: the contributions of all `parts`, plus `bias`, sum to `score`.
#[derive(Debug)]
pub struct Explanation {
    /// The model's prediction.
    pub answer: Answer,
    /// The class that is explained.
    pub class: usize,
    /// The decision value of `class`, minus that of `versus` if one was given.
    pub score: f32,
    /// The non-spatial term of `score`.
    pub bias: f32,
    /// The family and attribution of each encoder of the stage that made the prediction.
    pub parts: Vec<(&'static str, Attribution)>,
}

impl Explanation {
    /// The contribution to `score` of each pixel of a `width` × `height` map, in row-major order.
    pub fn evidence_map(&self, width: usize, height: usize) -> Result<Vec<f32>> {
        let (boxes, contributions): (Vec<_>, Vec<_>) = self
            .parts
            .iter()
            .map(|(_, part)| (&part.boxes[..], &part.contributions[..]))
            .unzip();
        let (boxes, contributions) = (boxes.concat(), contributions.concat());
        Ok(paint_boxes(&boxes, &contributions, width, height)?)
    }
}

impl SceneModel {
    /// Opens a file that `veduta train` wrote, in this release or an earlier one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_document(&Document::open(path)?).map_err(Error::into_file_error)
    }

    /// Validates the scene model in `document`. The model shares the document's arrays.
    pub fn from_document(document: &Document) -> Result<Self> {
        let tensors = &document.tensors;
        Self::from_parts(document.clone(), |saved| {
            let load_stage = |(index, stage): (usize, &schema::Stage)| {
                let features = FeatureExtractor::new(&stage.extractor, tensors)?.into();
                let serialised = extract_document(&document.content["stages"][index], tensors)?;
                Stage::from_schema(stage, tensors, saved.classes.len(), features, serialised)
            };
            saved.stages.iter().enumerate().map(load_stage).collect()
        })
    }

    /// Validates `document`, apart from its stages, which `get_stages` then supplies.
    pub(crate) fn from_parts(
        document: Document,
        get_stages: impl FnOnce(&schema::SceneModel) -> Result<Vec<Stage>>,
    ) -> Result<Self> {
        let Content::SceneModel(saved) = document.parse("")? else {
            return Err(Error::WrongKind {
                actual: document.kind().into(),
                expected: "scene model".into(),
            });
        };
        let class_count = saved.classes.len();
        let distinct_classes: HashSet<_> = saved.classes.iter().collect();
        require!(
            class_count > 1 && distinct_classes.len() == class_count,
            "a model needs at least two different classes"
        );
        let mut preprocessings = saved
            .stages
            .iter()
            .map(|stage| &stage.extractor.preprocessing);
        let first_preprocessing = preprocessings.next();
        require!(
            first_preprocessing.is_some_and(|first| preprocessings.all(|other| other == first)),
            "a model needs stages, all with one preprocessing"
        );
        let tensors = &document.tensors;
        let digests =
            tensors.get_array::<u8>(&saved.training.digests, &[None, Some(DIGEST_LENGTH)])?;
        if let Some(labels) = &saved.training.labels {
            let labels =
                tensors.get_array::<i32>(labels, &[Some(digests.len() / DIGEST_LENGTH)])?;
            let valid_labels = -1..class_count as i32;
            require!(
                labels.iter().all(|label| valid_labels.contains(label)),
                "a training photo has no class"
            );
        }
        let classes = saved.classes.iter().map(parse_class_name);
        Ok(Self {
            classes: classes.collect::<Result<_>>()?,
            stages: get_stages(&saved)?,
            identity: saved.identity,
            document,
        })
    }

    /// The serialised form, which [`Document::to_bytes`] turns into a file.
    pub fn document(&self) -> &Document {
        &self.document
    }

    /// The digest that identifies this model. Saving or migrating does not change it.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// The class names, in the order of the scores.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// The stages of the cascade, cheapest first.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// The preprocessing of every stage, which also bounds the resolution that a decoder needs.
    pub fn preprocessing(&self) -> &schema::Preprocessing {
        self.stages[0].features().preprocessing()
    }

    /// Preprocesses upright sRGB or grey pixels of any size.
    pub fn prepare(&self, image: ImageView) -> Result<Photo> {
        Photo::new(image, self.preprocessing())
    }

    /// Returns the prediction for one photo.
    pub fn classify(&self, photo: &Photo) -> Result<Answer> {
        Ok(self.classify_batch(&[photo])?.remove(0))
    }

    /// Returns the same predictions as [`Self::classify`]. Batches of about eight photos are
    /// fastest, because they amortise reading the weights.
    pub fn classify_batch(&self, photos: &[&Photo]) -> Result<Vec<Answer>> {
        self.run_cascade(0, photos)
    }

    /// Classifies `photos` with the stages from `stage_index` on.
    fn run_cascade(&self, stage_index: usize, photos: &[&Photo]) -> Result<Vec<Answer>> {
        let stage = &self.stages[stage_index];
        let vectors = photos
            .iter()
            .map(|photo| stage.features().encode_photo(photo))
            .collect::<Result<Vec<_>>>()?;
        let vectors: Vec<_> = vectors.iter().map(Vec::as_slice).collect();
        let mut answers = stage.predict_batch(stage_index, photos, &vectors)?;
        if stage_index + 1 < self.stages.len() {
            let (deferred_answers, deferred_photos): (Vec<_>, Vec<&Photo>) = answers
                .iter_mut()
                .zip(photos)
                .filter(|(answer, _)| stage.should_defer(answer))
                .unzip();
            let replacements = self.run_cascade(stage_index + 1, &deferred_photos)?;
            for (answer, replacement) in deferred_answers.into_iter().zip(replacements) {
                *answer = replacement;
            }
        }
        Ok(answers)
    }

    /// Attributes the score of `class`, by default the predicted one, or its margin over `versus`.
    /// The stage that makes the prediction also supplies the attribution.
    pub fn explain(
        &self,
        photo: &Photo,
        class: Option<usize>,
        versus: Option<usize>,
    ) -> Result<Explanation> {
        let class_count = self.classes.len();
        require!(
            class
                .into_iter()
                .chain(versus)
                .all(|class| class < class_count),
            "there are only {class_count} classes"
        );
        let mut stage_index = 0;
        let (stage, factors, answer) = loop {
            let stage = &self.stages[stage_index];
            let factors = stage.features().compute_factors(photo)?;
            let answer = stage
                .predict_batch(stage_index, &[photo], &[&factors.to_vector()])?
                .remove(0);
            stage_index += 1;
            if stage_index == self.stages.len() || !stage.should_defer(&answer) {
                break (stage, factors, answer);
            }
        };
        let class = class.unwrap_or(answer.class);
        let mut weights = stage.head.dequantise_row(class);
        let mut bias = stage.head.biases[class];
        let mut score = answer.scores[class];
        if let Some(versus) = versus {
            for (weight, other) in weights.iter_mut().zip(stage.head.dequantise_row(versus)) {
                *weight -= other;
            }
            bias -= stage.head.biases[versus];
            score -= answer.scores[versus];
        }
        let parts = stage
            .features()
            .compute_attributions(photo, &factors, &weights)?;
        bias += parts
            .iter()
            .map(|(_, part)| part.non_spatial_term)
            .sum::<f32>();
        Ok(Explanation {
            answer,
            class,
            score,
            bias,
            parts,
        })
    }
}

fn parse_class_name(class: &Value) -> Result<String> {
    match class {
        Value::String(name) => Ok(name.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(class.to_string()),
        _ => match serde_json::from_value::<Vec<u8>>(class["$bytes"].clone()) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into()),
            Err(_) => Err(Error::invalid("a class is neither text nor a number")),
        },
    }
}
