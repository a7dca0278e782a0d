//! A mixture of diagonal Gaussians that is symmetric under mirroring.
//!
//! The last values of a descriptor x may be odd: mirroring the photo flips their signs, giving x′.
//! Each Gaussian then explains either x or x′, with posteriors γₖ and γ′ₖ that sum to one over both
//! and over k. The two log-densities differ only in the sign of one term, so K Gaussians act as 2K
//! at the cost of K, and a photo and its mirror image have the same statistics.
//!
//! With d = x − μₖ, the statistics of component k are Σγ, Σγd and Σγd², over x and x′. Posteriors
//! below 1/64 of a descriptor's maximum are pruned.
//!
//! This is the expectation step for vocabularies: log-densities come from a matrix product, and the
//! posteriors are sparse. The step in `occluded.rs` is exact for rows of any scale, but slower.

use std::f32::consts::{LN_2, LOG2_E, TAU};

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::math::{as_vectors, as_vectors_mut, load_vector};
use veduta_kernels::matmul::{Matrix, PackedMatrix};
use veduta_kernels::{AlignedVec, LANES, Result, isa, pad_length, pad_rows, require, unpad_rows};

use crate::Mixture;
use crate::posteriors::{COMPONENTS_PER_WORD, Posteriors};
use crate::statistics::{BlockSums, Moments, Statistics, sum_blocks};

/// The mixture, prepared for computing posteriors.
pub struct Gaussians {
    pub(crate) weights: Vec<f32>,
    pub(crate) dimension: usize,
    /// `dimension` rounded up to a multiple of the SIMD width.
    pub(crate) padded_dimension: usize,
    /// μ and 1/σ, with shape (components, `padded_dimension`).
    pub(crate) means: AlignedVec,
    pub(crate) inverse_deviations: AlignedVec,
    /// x′ is the element-wise product of x and `signs`.
    pub(crate) signs: AlignedVec,
    /// The base-2 log-density's coefficients of (x², x_even), its coefficients of x_odd, and its
    /// constants.
    pub(crate) even_terms: PackedMatrix,
    pub(crate) odd_terms: PackedMatrix,
    pub(crate) constants: AlignedVec,
    /// For each flag word, the mask of the flags that are not padding.
    pub(crate) valid_flags: Vec<u64>,
}

/// For each component, its Σγ, and a row of Σγd followed by a row of Σγd².
pub(crate) struct MomentSums {
    pub counts: Vec<f32>,
    pub moments: AlignedVec,
}

impl Gaussians {
    /// Prepares `mixture`, which must have no occlusion, for descriptors whose last `odd_length`
    /// values are odd.
    pub fn new(mixture: &Mixture, odd_length: usize) -> Result<Self> {
        let weights = &mixture.weights;
        let component_count = mixture.component_count();
        let dimension = mixture.validate()?;
        require!(
            dimension > odd_length && mixture.occlusion.is_none() && component_count <= 1 << 16,
            "a vocabulary needs odd_length ({odd_length}) below its dimension ({dimension}), no \
             occlusion and at most 65,536 Gaussians"
        );
        let (padded_dimension, padding) =
            (pad_length(dimension), pad_length(dimension) - dimension);
        let means = pad_rows(&mixture.means, dimension);
        // With this deviation, the zero padding of a descriptor has density 1.
        let mut deviations = pad_rows(&mixture.deviations, dimension).into_owned();
        for row in deviations.chunks_mut(padded_dimension) {
            row[..padding].fill(1.0 / TAU.sqrt());
        }
        let (even_length, is_mirrored) = (padded_dimension - odd_length, odd_length > 0);
        let (mut even_terms, mut odd_terms, mut constants) = (vec![], vec![], vec![]);
        for ((means, deviations), weight) in means
            .chunks(padded_dimension)
            .zip(deviations.chunks(padded_dimension))
            .zip(weights)
        {
            let compute_linear_term =
                |index: usize| LOG2_E * means[index] / deviations[index].powi(2);
            even_terms.extend(
                deviations
                    .iter()
                    .map(|deviation| -0.5 * LOG2_E / deviation.powi(2)),
            );
            even_terms.extend((0..even_length).map(compute_linear_term));
            odd_terms.extend((even_length..padded_dimension).map(compute_linear_term));
            let terms = (0..padded_dimension).map(|index| {
                0.5 * compute_linear_term(index) * means[index]
                    + (TAU.sqrt() * deviations[index]).log2()
            });
            constants.push(weight.log2() - terms.sum::<f32>() - f32::from(is_mirrored));
        }
        constants.resize(pad_length(component_count), -1e30);
        let pack_terms = |values: &[f32], depth| {
            Matrix::new(values, component_count, depth)
                .map(|matrix| PackedMatrix::new(matrix.transpose()))
        };
        let compute_valid_flags = |first_component: usize| {
            let mask = (1 << COMPONENTS_PER_WORD.min(component_count - first_component)) - 1;
            mask | (mask * u64::from(is_mirrored)) << COMPONENTS_PER_WORD
        };
        let inverse_deviations: Vec<_> = deviations
            .iter()
            .map(|deviation| deviation.recip())
            .collect();
        Ok(Self {
            weights: weights.clone(),
            dimension,
            padded_dimension,
            means: AlignedVec::from_slice(&means),
            inverse_deviations: AlignedVec::from_slice(&inverse_deviations),
            signs: AlignedVec::from_slice(
                &[vec![1.0; even_length], vec![-1.0; odd_length]].concat(),
            ),
            even_terms: pack_terms(&even_terms, padded_dimension + even_length)?,
            odd_terms: pack_terms(&odd_terms, odd_length)?,
            constants: AlignedVec::from_slice(&constants),
            valid_flags: (0..component_count)
                .step_by(COMPONENTS_PER_WORD)
                .map(compute_valid_flags)
                .collect(),
        })
    }

    /// Runs the expectation step on the current rayon pool.
    pub fn compute_statistics(&self, descriptors: &[f32]) -> Result<Statistics> {
        let dimension = self.dimension;
        require!(
            descriptors.len().is_multiple_of(dimension),
            "descriptors need {dimension} values each"
        );
        let sums = sum_blocks(descriptors, dimension, |block| {
            let (mut sums, mut posteriors, mut log2_likelihood) =
                (self.create_zero_sums(), Posteriors::new(self), 0.0);
            for chunk in self.split_chunks(&pad_rows(block, dimension)) {
                self.accumulate_chunk(chunk, &mut posteriors, &mut sums);
                log2_likelihood += posteriors.compute_log2_likelihood();
            }
            BlockSums {
                log_likelihood: log2_likelihood * f64::from(LN_2),
                counts: sums.counts,
                moments: unpad_rows(sums.moments.to_vec(), dimension),
            }
        });
        let components = sums.moments.chunks(2 * dimension).zip(&sums.counts);
        let moments = components.flat_map(|(moments, &weight)| {
            let pairs = moments.iter().zip(&moments[dimension..]);
            pairs.map(move |(&first, &second)| Moments {
                weight,
                first,
                second,
            })
        });
        Ok(Statistics {
            log_likelihood: sums.log_likelihood,
            components: moments.collect(),
            counts: sums.counts,
            foreground: vec![],
        })
    }

    pub(crate) fn moment_count(&self) -> usize {
        2 * self.weights.len() * self.padded_dimension
    }

    pub(crate) fn create_zero_sums(&self) -> MomentSums {
        MomentSums {
            counts: vec![0.0; self.weights.len()],
            moments: AlignedVec::zeros(self.moment_count()),
        }
    }

    /// Splits padded `descriptors` into chunks of at most [`Posteriors::MAX_ROWS`] rows.
    pub(crate) fn split_chunks<'a>(&self, descriptors: &'a [f32]) -> std::slice::Chunks<'a, f32> {
        descriptors.chunks(Posteriors::MAX_ROWS * self.padded_dimension)
    }

    /// Adds the statistics of one chunk from [`Self::split_chunks`] to `sums`.
    pub(crate) fn accumulate_chunk(
        &self,
        chunk: &[f32],
        posteriors: &mut Posteriors,
        sums: &mut MomentSums,
    ) {
        posteriors.compute(self, chunk);
        dispatch!(isa::get_level(), simd => add_moments(simd, self, posteriors, sums));
    }
}

#[simd]
fn add_moments<S: Simd>(
    simd: S,
    mixture: &Gaussians,
    posteriors: &Posteriors,
    sums: &mut MomentSums,
) {
    let means = as_vectors(&mixture.means);
    let moments = as_vectors_mut(&mut sums.moments);
    let (counts, vectors_per_row) = (&mut sums.counts[..], mixture.padded_dimension / LANES);
    for (assignment, posterior, descriptor) in posteriors.iter() {
        let start = assignment.component() * vectors_per_row;
        counts[assignment.component()] += posterior;
        let (first_moments, second_moments) =
            moments[2 * start..][..2 * vectors_per_row].split_at_mut(vectors_per_row);
        let means = &means[start..][..vectors_per_row];
        let descriptor = &descriptor[..vectors_per_row];
        for vector in 0..vectors_per_row {
            let difference =
                load_vector(simd, &descriptor[vector]) - load_vector(simd, &means[vector]);
            let weighted = difference * posterior;
            (weighted + load_vector(simd, &first_moments[vector]))
                .store_slice(&mut first_moments[vector]);
            weighted
                .mul_add(difference, load_vector(simd, &second_moments[vector]))
                .store_slice(&mut second_moments[vector]);
        }
    }
}
