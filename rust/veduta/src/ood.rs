//! Out-of-distribution (OOD) detection: whether a photo is unlike a stage's training photos.
//!
//! A photo of an unknown class has a low top score. For at least one encoder e, its vector x_e is
//! also unlike that encoder's mean training vector m_e. With s the class scores,
//!
//! ```text
//! z_e                   = (x_e·m_e − centre_e) / spread_e
//! in-distribution score = (max s − mean s) / score_spread − ½ ln Σ_e exp(−z_e)
//! ```
//!
//! The last term is a soft minimum. It has no lower bound, so a single encoder can reject a photo.
//! Each class has a threshold, which applies to the photos that are predicted as that class.

use std::ops::Range;

use veduta_kernels::rows::compute_row_products;

use crate::file::{Array, Tensors};
use crate::{FeatureExtractor, Result, schema};

/// The statistics of held-out photos that standardise the in-distribution score.
#[derive(Clone, Copy, Debug)]
pub struct OodStatistics<'a> {
    /// The mean of x_e·m_e for each encoder.
    pub centres: &'a [f32],
    /// Its standard deviation for each encoder.
    pub spreads: &'a [f32],
    /// The standard deviation of max s − mean s. It is saved as given, and applied as f32.
    pub score_spread: f64,
}

impl OodStatistics<'_> {
    /// Returns the in-distribution score of one photo from its class `scores` and its
    /// `similarities`, which are x_e·m_e for each encoder.
    pub fn compute_in_distribution_score(&self, scores: &[f32], similarities: &[f32]) -> f32 {
        let top_score = scores.iter().copied().fold(f32::MIN, f32::max);
        let score_margin = top_score - scores.iter().sum::<f32>() / scores.len() as f32;
        let encoder_penalty: f64 = similarities
            .iter()
            .zip(self.centres.iter().zip(self.spreads))
            .map(|(similarity, (centre, spread))| f64::from((centre - similarity) / spread).exp())
            .sum();
        score_margin / self.score_spread as f32 - encoder_penalty.ln() as f32 / 2.0
    }
}

#[derive(Clone)]
pub(crate) struct OodDetector {
    feature_mean: Array<f32>,
    /// One per class, or one per encoder if `statistics` is `None`.
    thresholds: Array<f32>,
    /// The centres, spreads and score spread of [`OodStatistics`].
    statistics: Option<(Array<f32>, Array<f32>, f32)>,
}

impl OodDetector {
    pub fn new(
        saved: &schema::OodDetector,
        features: &FeatureExtractor,
        class_count: usize,
        tensors: &Tensors,
    ) -> Result<Self> {
        let read_per_feature = |name| tensors.get_array(name, &[Some(features.length())]);
        let read_per_encoder = |name| tensors.get_array(name, &[Some(features.encoders().count())]);
        Ok(match saved {
            schema::OodDetector::MeanSimilarity {
                feature_mean: mean,
                thresholds: floors,
            } => Self {
                feature_mean: read_per_feature(mean)?,
                thresholds: read_per_encoder(floors)?,
                statistics: None,
            },
            schema::OodDetector::InDistributionScore {
                feature_mean: mean,
                centres,
                spreads,
                score_spread,
                thresholds: floors,
            } => Self {
                feature_mean: read_per_feature(mean)?,
                thresholds: tensors.get_array(floors, &[Some(class_count)])?,
                statistics: Some((
                    read_per_encoder(centres)?,
                    read_per_encoder(spreads)?,
                    *score_spread,
                )),
            },
        })
    }

    /// The threshold of each class, or `None` if the thresholds are per encoder.
    pub fn class_thresholds(&self) -> Option<&Array<f32>> {
        self.statistics.as_ref().map(|_| &self.thresholds)
    }

    /// Returns the threshold of `class` minus the in-distribution score of `vector`, in standard
    /// deviations. It is positive for an OOD photo, and infinite with per-encoder thresholds.
    pub fn compute_ood_margin(
        &self,
        features: &FeatureExtractor,
        vector: &[f32],
        scores: &[f32],
        class: usize,
    ) -> f32 {
        let compute_similarity = |(_, span): (_, Range<usize>)| {
            compute_row_products(&[&vector[span.clone()]], &self.feature_mean[span])[0]
        };
        let similarities: Vec<_> = features.encoders().map(compute_similarity).collect();
        if let Some((centres, spreads, score_spread)) = &self.statistics {
            let statistics = OodStatistics {
                centres,
                spreads,
                score_spread: f64::from(*score_spread),
            };
            self.thresholds[class] - statistics.compute_in_distribution_score(scores, &similarities)
        } else if similarities
            .iter()
            .zip(self.thresholds.iter())
            .any(|(similarity, threshold)| similarity < threshold)
        {
            f32::INFINITY
        } else {
            f32::NEG_INFINITY
        }
    }
}
