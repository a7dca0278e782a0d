//! One stage of a model: a feature extractor, a linear head, and the calibration of its scores.

use std::sync::Arc;

use veduta_kernels::math::find_first_argmax;
use veduta_kernels::require;
use veduta_kernels::rows::compute_row_products;

use crate::file::{Array, Document, Tensors};
use crate::head::Head;
use crate::ood::OodDetector;
use crate::schema::{self, Calibration};
use crate::{FeatureExtractor, Photo, Result};

/// A photo between two classes also has a low top score. A low-confidence prediction is therefore
/// reported as out of distribution only if its OOD margin exceeds this.
const LOW_CONFIDENCE_OOD_MARGIN: f32 = 1.0;
const MAX_INVERSE_TEMPERATURE: f64 = 1e12;

/// The reason why a prediction is uncertain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// The photo is nearly uniform, or noise.
    Blank,
    /// The background class scores higher than every class.
    NoClass,
    /// The predicted class did not occur in the distillation sample.
    UntaughtClass,
    /// The photo is out of distribution.
    Unfamiliar,
    /// The confidence is under the calibrated threshold.
    CloseCall,
}

impl std::fmt::Display for Doubt {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Blank => "blank",
            Self::NoClass => "fits no class",
            Self::UntaughtClass => "untaught class",
            Self::Unfamiliar => "unfamiliar",
            Self::CloseCall => "close call",
        })
    }
}

/// The prediction for one photo. Classes are indices into
/// [`SceneModel::classes`](crate::SceneModel::classes).
#[derive(Clone, Debug)]
pub struct Answer {
    /// The class with the highest score.
    pub class: usize,
    /// The class with the second highest score.
    pub runner_up: usize,
    /// The decision value of each class.
    pub scores: Vec<f32>,
    /// The calibrated probability of each class.
    pub probabilities: Vec<f64>,
    /// Why the prediction is uncertain, or `None` if it is confident.
    pub doubt: Option<Doubt>,
    /// The index of the stage that made the prediction.
    pub stage: usize,
}

impl Answer {
    /// The probability of `class`.
    pub fn confidence(&self) -> f64 {
        self.probabilities[self.class]
    }
}

/// A complete classifier. It is immutable, and clones share their arrays.
#[derive(Clone)]
pub struct Stage {
    /// The serialised form: a [`schema::Stage`].
    pub(crate) document: Document,
    features: Arc<FeatureExtractor>,
    pub(crate) head: Head,
    calibration: Calibration,
    pub(crate) ood_detector: OodDetector,
    /// The weights and bias of the background class.
    background: Option<(Array<f32>, f32)>,
    pub(crate) unseen_classes: Vec<usize>,
    cascade_threshold: f64,
}

impl Stage {
    /// Validates `saved`, whose extractor is `features` and whose serialised form is `document`.
    pub(crate) fn from_schema(
        saved: &schema::Stage,
        tensors: &Tensors,
        class_count: usize,
        features: Arc<FeatureExtractor>,
        document: Document,
    ) -> Result<Self> {
        for encoder in &saved.extractor.encoders {
            if let schema::Encoder::Patches(patches) = encoder {
                let classes = tensors.get_array::<i32>(&patches.classes, &[None])?;
                require!(
                    classes.iter().all(|&class| (class as usize) < class_count),
                    "a patch belongs to no class"
                );
            }
        }
        require!(
            (0.0..MAX_INVERSE_TEMPERATURE).contains(&saved.calibration.inverse_temperature),
            "the temperature is out of range"
        );
        let background = saved.background.as_ref().map(|background| -> Result<_> {
            let weights = tensors.get_array(&background.weights, &[Some(features.length())])?;
            Ok((weights, background.bias))
        });
        Ok(Self {
            document,
            background: background.transpose()?,
            head: Head::new(&saved.head, class_count, features.length(), tensors)?,
            calibration: saved.calibration,
            ood_detector: OodDetector::new(&saved.ood_detector, &features, class_count, tensors)?,
            unseen_classes: saved.unseen_classes.clone(),
            cascade_threshold: saved.cascade_threshold,
            features,
        })
    }

    /// The feature extractor.
    pub fn features(&self) -> &Arc<FeatureExtractor> {
        &self.features
    }

    /// The number of classes that the head scores.
    pub fn class_count(&self) -> usize {
        self.head.biases.len()
    }

    /// The temperature, and the thresholds on confidence and structure.
    pub fn calibration(&self) -> &Calibration {
        &self.calibration
    }

    /// The head's (classes, features) weights, dequantised.
    pub fn weights(&self) -> Vec<f32> {
        (0..self.class_count())
            .flat_map(|class| self.head.dequantise_row(class))
            .collect()
    }

    /// Returns the (vectors, classes) scores of encoded photos.
    pub fn compute_scores(&self, vectors: &[&[f32]]) -> Result<Vec<f32>> {
        self.head.compute_scores(vectors)
    }

    /// Returns the calibrated probabilities for the `scores` of one photo.
    pub fn compute_probabilities(&self, scores: &[f32]) -> Vec<f64> {
        let top_score = f64::from(scores.iter().copied().fold(f32::MIN, f32::max));
        let inverse_temperature = self.calibration.inverse_temperature;
        let odds: Vec<_> = scores
            .iter()
            .map(|&score| (inverse_temperature * (f64::from(score) - top_score)).exp())
            .collect();
        let total: f64 = odds.iter().sum();
        odds.iter().map(|odds| odds / total).collect()
    }

    /// Returns the prediction for each of `photos`, whose feature vectors are `vectors`.
    pub(crate) fn predict_batch(
        &self,
        stage_index: usize,
        photos: &[&Photo],
        vectors: &[&[f32]],
    ) -> Result<Vec<Answer>> {
        let scores = self.compute_scores(vectors)?;
        photos
            .iter()
            .zip(vectors)
            .zip(scores.chunks_exact(self.class_count()))
            .map(|((photo, vector), scores)| self.predict_photo(stage_index, photo, vector, scores))
            .collect()
    }

    fn predict_photo(
        &self,
        stage_index: usize,
        photo: &Photo,
        vector: &[f32],
        scores: &[f32],
    ) -> Result<Answer> {
        let class = find_first_argmax(scores);
        let probabilities = self.compute_probabilities(scores);
        let mut other_scores = scores.to_vec();
        other_scores[class] = f32::NEG_INFINITY;

        let is_low_confidence = probabilities[class] < self.calibration.min_confidence;
        let ood_margin =
            self.ood_detector
                .compute_ood_margin(&self.features, vector, scores, class);
        let is_background = self.background.as_ref().is_some_and(|(weights, bias)| {
            compute_row_products(&[vector], weights)[0] + bias > scores[class]
        });
        let doubt = if photo.measure_structure()? <= self.calibration.min_structure {
            Some(Doubt::Blank)
        } else if is_background {
            Some(Doubt::NoClass)
        } else if self.unseen_classes.contains(&class) {
            Some(Doubt::UntaughtClass)
        } else if ood_margin > LOW_CONFIDENCE_OOD_MARGIN {
            Some(Doubt::Unfamiliar)
        } else if is_low_confidence {
            Some(Doubt::CloseCall)
        } else {
            (ood_margin > 0.0).then_some(Doubt::Unfamiliar)
        };
        Ok(Answer {
            class,
            runner_up: find_first_argmax(&other_scores),
            scores: scores.to_vec(),
            probabilities,
            doubt,
            stage: stage_index,
        })
    }

    /// Returns whether the next stage, if there is one, should replace `answer`.
    pub(crate) fn should_defer(&self, answer: &Answer) -> bool {
        matches!(answer.doubt, Some(Doubt::Unfamiliar | Doubt::NoClass))
            || answer.confidence() < self.cascade_threshold
    }
}
