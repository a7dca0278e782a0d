//! Detectors trained together with a classifier (after Parizi et al. 2015).
//!
//! A photo's feature vector f is the same as in scene models. With s the summed squared excess of
//! each detector in the whole photo and in each band, f_j = √(s_j / (R·Σs)) within each of the R
//! regions. Adam minimises the log loss of softmax(V·(f − mean f)) over both V and the detectors. V
//! is then discarded.
//!
//! With g = ∂loss/∂f, ∂loss/∂s_j = (g_j·f_j/s_j − Σ_k g_k·f_k / Σs) / 2. A window d with excess e
//! contributes 2e·d times that to its detector's gradient, with the odd part negated if its mirror
//! image matched. Few windows exceed the threshold, so the backward pass is sparse.
//!
//! Window dropout and label smoothing keep detectors from overfitting to individual photos.

use std::f32::consts::PI;

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rayon::prelude::*;
use veduta_kernels::int8::SIGNED_ZERO_POINT;
use veduta_kernels::math::{add_scaled, compute_hellinger_gains};
use veduta_kernels::matmul::{Matrix, matmul};
use veduta_kernels::rows::compute_row_products;
use veduta_kernels::{Adam, Monitor, Result, isa, require};

use crate::descriptors::DescriptorView;
use crate::detectors::prepend_band_totals;
use crate::pooling::{Activation, TILE_DETECTORS};
use crate::{Descriptors, Detectors};

const BATCH_SIZE: usize = 24;
const LABEL_SMOOTHING: f32 = 0.1;
/// The weight of each batch in the exponential moving average of the feature vectors.
const MEAN_UPDATE_RATE: f32 = 0.1;

/// The hyperparameters of [`train_detectors_jointly`].
#[derive(Clone, Copy, Debug)]
pub struct JointSettings {
    /// The number of passes over the photos.
    pub epoch_count: usize,
    /// The initial learning rate of the detectors, which start at unit norm. It follows a cosine
    /// decay to zero.
    pub learning_rate: f32,
    /// The initial learning rate of the classifier, for features of unit magnitude.
    pub head_learning_rate: f32,
    /// The fraction of windows dropped in each step.
    pub dropout: f32,
    /// The score above which a window contributes to the pooled sum.
    pub threshold: f32,
    /// The number of trailing descriptor values that change sign under mirroring.
    pub odd_length: usize,
}

/// Trains `detectors`, of shape (detectors, descriptor length), in place. All `photos` must have
/// projected descriptors and the same band count. Classes are weighted equally, and the result is
/// independent of the thread count.
pub fn train_detectors_jointly(
    detectors: &mut [f32],
    photos: &[&Descriptors],
    labels: &[usize],
    settings: &JointSettings,
    seed: u64,
    monitor: &Monitor,
) -> Result<()> {
    let get_shape = |photo: &&Descriptors| (photo.shape(), photo.windows().bands().len());
    require!(
        !photos.is_empty(),
        "joint training needs at least one photo"
    );
    let ((_, length), band_count) = get_shape(&photos[0]);
    require!(
        photos
            .iter()
            .all(|photo| get_shape(photo) == ((1, length), band_count))
            && detectors.len().is_multiple_of(length)
            && labels.len() == photos.len()
            && labels.iter().all(|&label| label < 1 << 16),
        "joint training needs one label below 65,536 per photo, and projected descriptors with \
         the same band count and the detectors' length"
    );
    let mut class_sizes = vec![0.0; labels.iter().max().map_or(0, |max_label| max_label + 1)];
    labels.iter().for_each(|&label| class_sizes[label] += 1.0);
    let feature_count = detectors.len() / length * (1 + band_count);
    let mut head = Head::new(class_sizes.len(), feature_count);
    let (mut optimiser, mut gradient) = (Adam::new(detectors.len()), vec![0.0; detectors.len()]);
    let (mut order, mut rng): (Vec<_>, _) =
        ((0..photos.len()).collect(), Pcg64::seed_from_u64(seed));
    let (step_count, mut step) = (settings.epoch_count * photos.len().div_ceil(BATCH_SIZE), 0);
    monitor.set_total_steps(step_count);
    for _ in 0..settings.epoch_count {
        order.shuffle(&mut rng);
        for batch in order.chunks(photos.len().div_ceil(photos.len().div_ceil(BATCH_SIZE))) {
            let bank =
                Detectors::new(Matrix::from_rows(detectors, length), 1, settings.odd_length)?;
            let seeded_photos: Vec<_> = batch
                .iter()
                .map(|&photo| (photos[photo], rng.random()))
                .collect();
            let forward_photo =
                |&(photo, seed): &(_, u64)| ForwardPass::run_forward(&bank, photo, settings, seed);
            let passes = seeded_photos
                .par_iter()
                .map(forward_photo)
                .collect::<Result<Vec<_>>>()?;
            let decay = (1.0 + (PI * step as f32 / step_count as f32).cos()) / 2.0;
            let targets: Vec<_> = batch
                .iter()
                .map(|&photo| (labels[photo], 1.0 / class_sizes[labels[photo]]))
                .collect();
            let derivatives =
                head.train_batch(&passes, &targets, decay * settings.head_learning_rate)?;
            let derivatives: Vec<_> = passes
                .par_iter()
                .zip(derivatives.par_chunks(feature_count))
                .map(|(pass, derivatives)| pass.compute_band_derivatives(derivatives))
                .collect();
            let tiles = gradient.par_chunks_mut(TILE_DETECTORS * length).enumerate();
            tiles.for_each(|(tile, gradient)| {
                gradient.fill(0.0);
                for (pass, derivatives) in passes.iter().zip(&derivatives) {
                    dispatch!(isa::get_level(), simd => {
                        accumulate_gradient(
                            simd, pass, derivatives, tile, settings.odd_length, gradient,
                        )
                    });
                }
            });
            optimiser.step(detectors, &gradient, decay * settings.learning_rate);
            step += 1;
            monitor.advance(1)?;
        }
    }
    Ok(())
}

/// One photo's forward pass.
struct ForwardPass<'a> {
    windows: DescriptorView<'a>,
    /// Indexed by tile of detectors.
    activations: Vec<Vec<Activation>>,
    sums: Vec<f32>,
    gains: Vec<f32>,
}

impl<'a> ForwardPass<'a> {
    fn run_forward(
        bank: &Detectors,
        photo: &'a Descriptors,
        settings: &JointSettings,
        seed: u64,
    ) -> Result<Self> {
        let mut rng = Pcg64::seed_from_u64(seed);
        let windows = photo
            .view()
            .retain(|| rng.random::<f32>() >= settings.dropout);
        let (band_sums, activations) = bank.compute_activations(&windows, settings.threshold)?;
        let sums = prepend_band_totals(band_sums, bank.detector_count());
        let gains = compute_hellinger_gains(&sums, sums.len() / bank.detector_count());
        Ok(Self {
            windows,
            activations,
            sums,
            gains,
        })
    }

    /// Converts ∂loss/∂f to 2·∂loss/∂s for each band's sums, including their contribution through
    /// the whole photo's sums.
    fn compute_band_derivatives(&self, derivatives: &[f32]) -> Vec<f32> {
        let detector_count = derivatives.len() / (1 + self.windows.bands.len());
        let mut sum_derivatives: Vec<_> = derivatives
            .iter()
            .zip(&self.gains)
            .map(|(derivative, gain)| derivative * gain)
            .collect();
        for (derivatives, sums) in sum_derivatives
            .chunks_exact_mut(detector_count)
            .zip(self.sums.chunks_exact(detector_count))
        {
            let normalisation_term =
                compute_row_products(&[derivatives], sums)[0] / sums.iter().sum::<f32>().max(1e-12);
            derivatives
                .iter_mut()
                .for_each(|derivative| *derivative -= normalisation_term);
        }
        let (photo_term, band_terms) = sum_derivatives.split_at(detector_count);
        band_terms
            .iter()
            .zip(photo_term.iter().cycle())
            .map(|(band_term, photo_term)| band_term + photo_term)
            .collect()
    }
}

/// Adds one photo's contribution to the `gradient` of one tile of detectors.
#[simd]
fn accumulate_gradient<S: Simd>(
    simd: S,
    pass: &ForwardPass,
    derivatives: &[f32],
    tile: usize,
    odd_length: usize,
    gradient: &mut [f32],
) {
    let DescriptorView {
        bytes,
        starts,
        scales,
        bands,
        shape: (_, length),
        ..
    } = &pass.windows;
    let (detector_count, even_length) = (derivatives.len() / bands.len(), length - odd_length);
    let (mut values, mut current_window) = (vec![0.0; *length], usize::MAX);
    for activation in &pass.activations[tile] {
        let (window, detector) = (activation.window as usize, usize::from(activation.detector));
        if std::mem::replace(&mut current_window, window) != window {
            for (value, &byte) in values.iter_mut().zip(&bytes[starts[window] as usize..]) {
                *value = (f32::from(byte) - f32::from(SIGNED_ZERO_POINT)) * scales[window];
            }
        }
        let derivative = derivatives
            [usize::from(activation.band) * detector_count + tile * TILE_DETECTORS + detector];
        let (even, odd) = gradient[detector * length..][..*length].split_at_mut(even_length);
        add_scaled(
            simd,
            even,
            derivative * activation.excess.abs(),
            &values[..even_length],
        );
        add_scaled(
            simd,
            odd,
            derivative * activation.excess,
            &values[even_length..],
        );
    }
}

/// The softmax classifier.
struct Head {
    weights: Vec<f32>,
    mean: Vec<f32>,
    optimiser: Adam,
}

impl Head {
    fn new(class_count: usize, feature_count: usize) -> Self {
        Self {
            weights: vec![0.0; class_count * feature_count],
            mean: vec![0.0; feature_count],
            optimiser: Adam::new(class_count * feature_count),
        }
    }

    /// Takes one optimiser step on a batch, where `targets` has each photo's class index and sample
    /// weight. Returns each photo's ∂loss/∂f.
    fn train_batch(
        &mut self,
        passes: &[ForwardPass],
        targets: &[(usize, f32)],
        learning_rate: f32,
    ) -> Result<Vec<f32>> {
        let (feature_count, class_count) = (self.mean.len(), self.weights.len() / self.mean.len());
        let products = passes
            .iter()
            .flat_map(|pass| pass.sums.iter().zip(&pass.gains));
        let mut vectors: Vec<_> = products.map(|(sum, gain)| sum * gain).collect();
        let batch_weight = MEAN_UPDATE_RATE.max(1.0 / (self.optimiser.step_count() + 1) as f32);
        self.mean
            .iter_mut()
            .for_each(|mean| *mean *= 1.0 - batch_weight);
        for vector in vectors.chunks_exact(feature_count) {
            self.mean
                .iter_mut()
                .zip(vector)
                .for_each(|(mean, value)| *mean += batch_weight / passes.len() as f32 * value);
        }
        for vector in vectors.chunks_exact_mut(feature_count) {
            vector
                .iter_mut()
                .zip(&self.mean)
                .for_each(|(value, mean)| *value -= mean);
        }

        let vectors = Matrix::from_rows(&vectors, feature_count);
        let weights = Matrix::from_rows(&self.weights, feature_count);
        let mut errors = matmul(vectors, weights.transpose())?;
        for (scores, &(label, weight)) in errors.chunks_exact_mut(class_count).zip(targets) {
            let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
            scores
                .iter_mut()
                .for_each(|score| *score = (*score - max_score).exp());
            let total: f32 = scores.iter().sum();
            for (class, error) in scores.iter_mut().enumerate() {
                let target = LABEL_SMOOTHING / class_count as f32
                    + f32::from(class == label) * (1.0 - LABEL_SMOOTHING);
                *error = weight * (*error / total - target);
            }
        }
        let errors = Matrix::from_rows(&errors, class_count);
        let derivatives = matmul(errors, weights)?;
        let gradient = matmul(errors.transpose(), vectors)?;
        // The vectors have unit norm, so their elements scale as 1/√`feature_count`.
        self.optimiser.step(
            &mut self.weights,
            &gradient,
            learning_rate / (feature_count as f32).sqrt(),
        );
        Ok(derivatives)
    }
}
