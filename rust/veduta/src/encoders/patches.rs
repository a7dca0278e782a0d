//! Discriminative patches: linear detectors over windows, pooled into a vector.
//!
//! With a threshold t, a region's value for a detector is √Σ max(score − t, 0)² over its windows. That
//! is near the maximum for a rare patch, and counts the occurrences of a common one. The regions are
//! the whole photo and each band, and each is scaled to the same length.
//!
//! With max pooling, as in Yang et al. 2016, the value is the detector's best score, standardised.

use veduta_detect::{Descriptors, Detectors, prepend_band_totals};
use veduta_image::{Projection, WindowShape, hog};
use veduta_kernels::math::compute_hellinger_gains;
use veduta_kernels::matmul::{Matrix, PackedMatrix};
use veduta_kernels::require;

use super::{
    Attribution, Encoder, PatchDescription, PatchMatch, sum_evidence_by_item, validate_band_count,
};
use crate::file::{Array, Tensor, Tensors};
use crate::{Photo, Result, schema};

/// HOG's undirected orientations. Its first 27 channels are three groups of this size.
const ORIENTATION_COUNT: usize = 9;
/// The overlap above which non-maximum suppression merges two matches.
const MAX_MATCH_OVERLAP: f32 = 0.3;

pub(super) struct Patches {
    cells: schema::Cells,
    shape: WindowShape,
    whitening: Option<Whitening>,
    weights: Array<f32>,
    detectors: Detectors,
    pooling: Pooling,
    classes: Array<i32>,
    example_photos: Array<i32>,
    example_boxes: Array<f32>,
}

struct Whitening {
    directions: Array<f32>,
    projection: Projection,
    norm_floor: f32,
}

enum Pooling {
    Excess {
        threshold: f32,
    },
    Max {
        means: Array<f32>,
        deviations: Array<f32>,
    },
}

impl Patches {
    pub fn new(saved: &schema::Patches, tensors: &Tensors) -> Result<Self> {
        let weights = tensors.get_array::<f32>(&saved.detectors, &[None, None])?;
        let (count, matrix) = (
            Some(weights.axis_length(0)),
            Matrix::from_rows(&weights, weights.axis_length(1)),
        );
        let (whitening, detectors) = match &saved.whitening {
            None => (None, Detectors::new(matrix, saved.window, 0)?),
            Some(schema::Whitening {
                projection,
                norm_floor,
            }) => {
                let whitening = Whitening {
                    directions: tensors
                        .get_array(&projection.weights, &[None, Some(weights.axis_length(1))])?,
                    projection: projection.load(saved.window, tensors)?,
                    norm_floor: *norm_floor,
                };
                (
                    Some(whitening),
                    Detectors::new(matrix, 1, projection.odd_length)?,
                )
            }
        };
        let (pooling, bands) = match saved.pooling {
            schema::Pooling::Excess { threshold, bands } => (Pooling::Excess { threshold }, bands),
            schema::Pooling::Max {
                ref means,
                ref deviations,
            } => {
                let (means, deviations) = (
                    tensors.get_array(means, &[count])?,
                    tensors.get_array(deviations, &[count])?,
                );
                (Pooling::Max { means, deviations }, 1)
            }
        };
        validate_band_count(bands)?;
        let classes = tensors.get_array::<i32>(&saved.classes, &[count])?;
        require!(
            classes.iter().all(|&class| class >= 0),
            "a patch belongs to no class"
        );
        let example_photos = tensors.get_array(&saved.example_photos, &[count, None])?;
        Ok(Self {
            cells: saved.cells.clone(),
            shape: WindowShape {
                size: saved.window,
                stride: 1,
                band_count: bands,
            },
            example_boxes: tensors.get_array(
                &saved.example_boxes,
                &[count, Some(example_photos.axis_length(1)), Some(4)],
            )?,
            whitening,
            weights,
            detectors,
            pooling,
            classes,
            example_photos,
        })
    }

    fn compute_descriptors(&self, photo: &Photo) -> Result<Descriptors> {
        let windows = photo.extract_windows(&self.cells, self.shape)?;
        require!(
            !windows.boxes().is_empty(),
            "the cell grids are smaller than a patch"
        );
        Ok(match &self.whitening {
            Some(Whitening {
                projection,
                norm_floor,
                ..
            }) => Descriptors::from_projection(windows, projection, *norm_floor)?,
            None => Descriptors::from_windows(windows),
        })
    }

    /// Returns the window that maximises each detector. Whitened weights would look like noise.
    fn compute_templates(&self) -> Vec<f32> {
        let Some(Whitening { directions, .. }) = &self.whitening else {
            return self.weights.to_vec();
        };
        let (length, mut norms) = (
            directions.axis_length(1),
            vec![0.0; directions.axis_length(1)],
        );
        directions
            .iter()
            .enumerate()
            .for_each(|(index, value)| norms[index % length] += value * value);
        let rescale_weight = |(weight, norm): (&f32, &f32)| weight / norm.max(1e-12);
        let scaled: Vec<_> = self
            .weights
            .iter()
            .zip(norms.iter().cycle())
            .map(rescale_weight)
            .collect();
        PackedMatrix::new(Matrix::from_rows(directions, length).transpose())
            .multiply_to_vec(Matrix::from_rows(&scaled, length))
    }

    fn compute_orientation_weights(&self) -> Option<Tensor> {
        let schema::Cells::Pixels {
            kind: schema::PixelKind::Hog,
            ..
        } = self.cells
        else {
            return None;
        };
        let sum_orientations = |cell: &[f32; hog::CHANNELS]| -> [f32; ORIENTATION_COUNT] {
            std::array::from_fn(|bin| {
                (0..3)
                    .map(|group| cell[group * ORIENTATION_COUNT + bin])
                    .sum::<f32>()
                    .max(0.0)
            })
        };
        let orientation_weights: Vec<_> = self
            .compute_templates()
            .as_chunks()
            .0
            .iter()
            .flat_map(sum_orientations)
            .collect();
        Some(Tensor::new(
            &orientation_weights,
            &[
                self.classes.len(),
                self.shape.size,
                self.shape.size,
                ORIENTATION_COUNT,
            ],
        ))
    }
}

impl Encoder for Patches {
    fn family(&self) -> &'static str {
        "patches"
    }

    fn cells(&self) -> &schema::Cells {
        &self.cells
    }

    fn length(&self) -> usize {
        match self.pooling {
            Pooling::Excess { .. } => self.classes.len() * (1 + self.shape.band_count),
            Pooling::Max { .. } => self.classes.len(),
        }
    }

    fn compute_sums(&self, photo: &Photo) -> Result<Vec<f32>> {
        let (descriptors, count) = (self.compute_descriptors(photo)?, self.classes.len());
        match &self.pooling {
            Pooling::Excess { threshold } => Ok(prepend_band_totals(
                self.detectors.pool_excess(&descriptors, *threshold)?,
                count,
            )),
            Pooling::Max { means, .. } => {
                let best = self.detectors.find_best_in_photo(&descriptors)?.scores;
                Ok(best
                    .iter()
                    .zip(means.iter())
                    .map(|(score, mean)| score - mean)
                    .collect())
            }
        }
    }

    fn compute_gains(&self, sums: &[f32]) -> Vec<f32> {
        match &self.pooling {
            Pooling::Excess { .. } => compute_hellinger_gains(sums, 1 + self.shape.band_count),
            Pooling::Max { deviations, .. } => deviations
                .iter()
                .map(|deviation| 1.0 / (deviation * (sums.len() as f32).sqrt()))
                .collect(),
        }
    }

    fn compute_attribution(
        &self,
        photo: &Photo,
        sums: &[f32],
        weights: &[f32],
    ) -> Result<Attribution> {
        let (descriptors, count) = (self.compute_descriptors(photo)?, self.classes.len());
        let (windows, evidence) = (
            descriptors.windows().boxes(),
            sum_evidence_by_item(sums, weights, count),
        );
        let best = self.detectors.find_best_in_photo(&descriptors)?.windows;
        let best: Vec<_> = best
            .into_iter()
            .map(|window| windows[window.max(0) as usize])
            .collect();
        let matches = (0..count).map(|detector| PatchMatch {
            class: self.classes[detector] as usize,
            best_box: best[detector],
            evidence: evidence[detector],
        });
        let patches = Some(matches.collect());
        let Pooling::Excess { threshold } = self.pooling else {
            return Ok(Attribution {
                non_spatial_term: 0.0,
                boxes: best,
                contributions: evidence,
                patches,
                concepts: None,
            });
        };
        let (photo_weights, bands) = weights.split_at(count);
        let band_weights: Vec<_> = bands
            .iter()
            .zip(photo_weights.iter().cycle())
            .map(|(band_weight, photo_weight)| band_weight + photo_weight)
            .collect();
        let contributions =
            self.detectors
                .compute_attribution(&descriptors, threshold, &band_weights)?;
        Ok(Attribution {
            non_spatial_term: 0.0,
            boxes: windows.to_vec(),
            contributions,
            patches,
            concepts: None,
        })
    }

    fn find_matches(&self, photo: &Photo, detector: usize, limit: usize) -> Result<Vec<[f32; 4]>> {
        require!(
            detector < self.classes.len(),
            "there is no detector {detector}"
        );
        let (descriptors, threshold) = match self.pooling {
            Pooling::Excess { threshold } => (self.compute_descriptors(photo)?, threshold),
            Pooling::Max { .. } => return Ok(vec![]),
        };
        let length = self.weights.axis_length(1);
        let detector_weights =
            Matrix::from_rows(&self.weights[detector * length..][..length], length);
        let matches = self
            .detectors
            .with_weights(detector_weights)?
            .find_top_matches(&descriptors, limit, MAX_MATCH_OVERLAP)?;
        // A weaker match contributes under a quarter of the best one, and looks little like it.
        let best = matches.scores.first().copied().unwrap_or(threshold);
        let min_score = threshold.max(threshold.midpoint(best));
        let strong_matches = matches
            .windows
            .into_iter()
            .zip(matches.scores)
            .filter(|&(_, score)| score > min_score);
        Ok(strong_matches
            .map(|(window, _)| descriptors.windows().boxes()[window as usize])
            .collect())
    }

    fn describe_patches(&self) -> Option<PatchDescription> {
        Some(PatchDescription {
            classes: self.classes.clone(),
            example_photos: self.example_photos.clone(),
            example_boxes: self.example_boxes.clone(),
            orientation_weights: self.compute_orientation_weights(),
        })
    }
}
