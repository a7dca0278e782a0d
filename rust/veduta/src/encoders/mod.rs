//! Encoders map a photo to a feature vector, and attribute a linear score to locations.
//!
//! Every feature of every encoder is a sum over locations in the photo, times a gain.
//!
//! ```text
//! vector_j = gain_j · Σ_p term_jp
//! ```
//!
//! The gains are the encoder's normalisation, such as a square root and unit length. For a given
//! photo they are constants, so a score w · vector decomposes exactly: location p contributes
//! Σ_j w_j·gain_j·term_jp.
//!
//! Boxes are left, top, right and bottom, in fractions of the photo.

use veduta_image::Projection;
use veduta_kernels::require;
use veduta_mixture::{HistogramPart, Mixture, Occlusion};

use crate::file::{Array, Tensor, Tensors};
use crate::{Error, Photo, Result, schema};

pub mod attention;
pub mod concept_svms;
pub mod concept_tree;
pub mod fisher;
pub mod mean_cells;
mod occurrences;
pub mod patches;
pub mod soft_concepts;

/// The interface through which the head, the reports and search use an encoder.
pub trait Encoder: Send + Sync {
    /// The display name of its evidence: "texture", "patches", "concepts" or "network".
    fn family(&self) -> &'static str;

    /// The feature map that it reads.
    fn cells(&self) -> &schema::Cells;

    /// The length of its vector, whose L2 norm is about 1. With patches or concepts, the vector's
    /// shape is (spatial regions, patches or concepts).
    fn length(&self) -> usize;

    /// Returns each feature's sum over the photo.
    fn compute_sums(&self, photo: &Photo) -> Result<Vec<f32>>;

    /// Returns the normalisation factor of each of `sums`.
    fn compute_gains(&self, sums: &[f32]) -> Vec<f32>;

    /// Decomposes `weights · sums` into the contributions of locations.
    fn compute_attribution(
        &self,
        photo: &Photo,
        sums: &[f32],
        weights: &[f32],
    ) -> Result<Attribution>;

    /// Describes its patch detectors, if it has any.
    fn describe_patches(&self) -> Option<PatchDescription> {
        None
    }

    /// Returns the boxes of up to `limit` non-overlapping matches of a detector, best first.
    fn find_matches(
        &self,
        _photo: &Photo,
        _detector: usize,
        _limit: usize,
    ) -> Result<Vec<[f32; 4]>> {
        Err(Error::invalid("this encoder has no patches"))
    }

    /// Its background concepts, if it has any.
    fn vocabulary(&self) -> Option<&dyn Vocabulary> {
        None
    }
}

/// Background concepts, with which an encoder labels a grid of sectors.
pub trait Vocabulary: Send + Sync {
    /// Describes the concepts, for display.
    fn describe_concepts(&self) -> ConceptDescription;

    /// Returns each sector's most probable concept.
    fn label_sectors(&self, photo: &Photo) -> Result<SectorLabels>;

    /// Returns the salience of each pixel's colour at the working size, from 0 to 1, under
    /// `concept` or else under the concept of its sector.
    fn back_project(&self, _photo: &Photo, _concept: Option<usize>) -> Result<Vec<f32>> {
        Err(Error::invalid("only a concept tree has back-projections"))
    }
}

/// One encoder's part of a score, decomposed by box. If the encoder has patches or concepts, the
/// same total is also decomposed by patch or concept.
#[derive(Debug, Default)]
pub struct Attribution {
    /// The locations.
    pub boxes: Vec<[f32; 4]>,
    /// The contribution of each of `boxes`.
    pub contributions: Vec<f32>,
    /// The term that belongs to no location, and counts as bias.
    pub non_spatial_term: f32,
    /// The decomposition by patch detector.
    pub patches: Option<Vec<PatchMatch>>,
    /// The decomposition by concept.
    pub concepts: Option<ConceptEvidence>,
}

/// A patch detector in one photo.
#[derive(Clone, Copy, Debug)]
pub struct PatchMatch {
    /// The class that it was learnt for.
    pub class: usize,
    /// The box of its best match.
    pub best_box: [f32; 4],
    /// The total contribution of its matches.
    pub evidence: f32,
}

/// A vocabulary in one photo.
#[derive(Debug)]
pub struct ConceptEvidence {
    /// The concept of each sector.
    pub sectors: SectorLabels,
    /// The total contribution of each concept.
    pub evidence: Vec<f32>,
}

/// The concepts of a grid of sectors that covers the photo, row by row.
#[derive(Debug)]
pub struct SectorLabels {
    /// Rows and columns.
    pub shape: [usize; 2],
    /// Each sector's concept.
    pub labels: Vec<usize>,
    /// Each sector's fit to its concept, on an encoder-specific scale. Higher is better.
    pub fit_scores: Vec<f32>,
    /// The quadtree level at which each sector was labelled, or 0 without a quadtree.
    pub levels: Vec<usize>,
}

/// The training examples of patch detectors. Each array has one row per detector.
pub struct PatchDescription {
    /// The class of each.
    pub classes: Array<i32>,
    /// Indices of training photos, padded with −1.
    pub example_photos: Array<i32>,
    /// The box in each of those photos.
    pub example_boxes: Array<f32>,
    /// For HOG detectors, the positive weights by row, column and orientation.
    pub orientation_weights: Option<Tensor>,
}

/// The parameters of a concept vocabulary, for display.
#[derive(Clone, Default)]
pub struct ConceptDescription {
    /// The number of concepts.
    pub concept_count: usize,
    /// One name per concept, or empty if the concepts are unnamed.
    pub names: Vec<String>,
    /// The histograms of hue, saturation, value and gradients; none for a network's concepts.
    pub parts: Vec<HistogramPart>,
    /// With `parts`: the prototype histograms, one row per concept.
    pub prototypes: Vec<f32>,
    /// For a concept tree: the salience of each bin of each prototype.
    pub peculiarity: Vec<f32>,
    /// For a concept tree: whether each bin varies between photos.
    pub varying_bins: Vec<bool>,
    /// For a concept tree: the level of each concept.
    pub levels: Vec<usize>,
}

/// Validates and packs `encoder`. No other function matches on the encoder type.
pub(crate) fn load_encoder(
    encoder: &schema::Encoder,
    tensors: &Tensors,
) -> Result<Box<dyn Encoder>> {
    use schema::Encoder as Kind;
    Ok(match encoder {
        Kind::FisherVectors(saved) => Box::new(fisher::FisherVectors::new(saved, tensors)?),
        Kind::Patches(saved) => Box::new(patches::Patches::new(saved, tensors)?),
        Kind::SoftConcepts(saved) => Box::new(soft_concepts::SoftConcepts::new(saved, tensors)?),
        Kind::ConceptTree(saved) => Box::new(concept_tree::ConceptTree::load(saved, tensors)?),
        Kind::ConceptSvms(saved) => Box::new(concept_svms::ConceptSvms::load(saved, tensors)?),
        Kind::MeanCells(saved) => Box::new(mean_cells::MeanCells::new(saved)),
        Kind::AttentionPooling(saved) => {
            Box::new(attention::AttentionPooling::new(saved, tensors)?)
        }
    })
}

/// Returns the gains that scale `sums` to unit L2 norm.
fn compute_unit_gains(sums: &[f32]) -> Vec<f32> {
    let norm = sums.iter().map(|sum| sum * sum).sum::<f32>().sqrt();
    vec![1.0 / norm.max(1e-12); sums.len()]
}

/// Returns the contribution of each of `count` patches or concepts to `weights · sums`.
fn sum_evidence_by_item(sums: &[f32], weights: &[f32], count: usize) -> Vec<f32> {
    let mut evidence = vec![0.0; count];
    for (index, (sum, weight)) in sums.iter().zip(weights).enumerate() {
        evidence[index % count] += sum * weight;
    }
    evidence
}

impl schema::Projection {
    /// Returns the projection, packed for windows of `window` × `window` cells.
    pub fn load(&self, window: usize, tensors: &Tensors) -> Result<Projection> {
        let weights = tensors.get_array(&self.weights, &[None, None])?;
        let offsets = tensors.get_array(&self.offsets, &[Some(3), Some(weights.axis_length(1))])?;
        Ok(Projection::new(
            &weights,
            &offsets,
            window,
            self.contrast_floor,
        )?)
    }
}

impl schema::Mixture {
    /// Returns the validated parameters.
    pub fn load(&self, tensors: &Tensors) -> Result<Mixture> {
        let weights = tensors.get_array::<f32>(&self.weights, &[None])?;
        let means = tensors.get_array::<f32>(&self.means, &[Some(weights.len()), None])?;
        let matrix_shape = [Some(weights.len()), Some(means.axis_length(1))];
        let read_values = |name, shape: &[_]| {
            tensors
                .get_array::<f32>(name, shape)
                .map(|array| array.to_vec())
        };
        let occlusion = self.occlusion.as_ref().map(|saved| -> Result<_> {
            Ok(Occlusion {
                peculiarity: read_values(&saved.peculiarity, &matrix_shape)?,
                means: read_values(&saved.means, &matrix_shape[1..])?,
                deviations: read_values(&saved.deviations, &matrix_shape[1..])?,
            })
        });
        let mixture = Mixture {
            weights: weights.to_vec(),
            means: means.to_vec(),
            deviations: read_values(&self.deviations, &matrix_shape)?,
            occlusion: occlusion.transpose()?,
        };
        mixture.validate()?;
        Ok(mixture)
    }
}

fn validate_band_count(bands: usize) -> Result<()> {
    require!(
        (1..=64).contains(&bands),
        "there are {bands} bands; use 1 to 64"
    );
    Ok(())
}
