//! Improved Fisher vectors (Perronnin et al. 2010), and the attribution of a linear score to
//! windows.
//!
//! With z = (x − μ)/σ, a region's raw vector f contains, for each Gaussian, Σγz/√π and then
//! Σγ(z² − 1)/√(2π). Its Fisher vector is sign(f)√|f|, scaled to unit L2 norm. The regions are the
//! whole photo and then, if there are several, each band.
//!
//! For a given photo, that equals f·|f|^−½/‖f‖₁^½: a fixed gain on each sum over descriptors. A
//! linear score therefore decomposes exactly into per-window contributions.

use fearless_simd::{dispatch, f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_image::{Projection, Windows};
use veduta_kernels::math::{add_scaled, as_vectors, as_vectors_mut, load_vector};
use veduta_kernels::{LANES, Result, isa, pad_rows, require, unpad_rows};

use crate::gaussians::{Gaussians, MomentSums};
use crate::posteriors::Posteriors;

/// A Fisher vector encoder: a projection, and a Gaussian mixture over the projected descriptors.
pub struct FisherVectors {
    projection: Projection,
    mixture: Gaussians,
}

impl FisherVectors {
    /// Fails unless `projection` and `mixture` have the same descriptor length.
    pub fn new(projection: Projection, mixture: Gaussians) -> Result<Self> {
        require!(
            projection.descriptor_length() == mixture.dimension,
            "the projection has {} dimensions, but the mixture has {}",
            projection.descriptor_length(),
            mixture.dimension
        );
        Ok(Self {
            projection,
            mixture,
        })
    }

    /// The number of features per region.
    pub fn region_length(&self) -> usize {
        2 * self.mixture.weights.len() * self.mixture.dimension
    }

    /// Returns Σγz and Σγ(z² − 1) for each region and Gaussian.
    pub fn compute_moments(&self, windows: &Windows) -> Result<Vec<f32>> {
        let (band_count, region_size) = (windows.bands().len(), self.mixture.moment_count());
        let first_band_region = usize::from(band_count > 1);
        let mixture = &self.mixture;
        let mut sums: Vec<_> = (0..band_count)
            .map(|_| mixture.create_zero_sums())
            .collect();
        let mut posteriors = Posteriors::new(mixture);
        self.projection
            .for_each_chunk(windows, |band, _, descriptors| {
                for chunk in mixture.split_chunks(descriptors) {
                    mixture.accumulate_chunk(chunk, &mut posteriors, &mut sums[band]);
                }
            })?;
        let mut moments = Vec::with_capacity((first_band_region + band_count) * region_size);
        moments.resize(first_band_region * region_size, 0.0);
        for band in &mut sums {
            dispatch!(isa::get_level(), simd => standardise_moments(simd, mixture, band));
            moments.extend_from_slice(&band.moments);
            if first_band_region > 0 {
                dispatch!(isa::get_level(), simd => {
                    add_scaled(simd, &mut moments[..region_size], 1.0, &band.moments)
                });
            }
        }
        Ok(unpad_rows(moments, self.mixture.dimension))
    }

    /// Returns the factors that map `moments` to Fisher vectors, with each region's L2 norm given
    /// by `norms`.
    pub fn compute_gains(&self, moments: &[f32], norms: &[f32]) -> Vec<f32> {
        let moments = pad_rows(moments, self.mixture.dimension);
        let region_size = self.mixture.moment_count();
        let mut gains = vec![0.0; moments.len()];
        for ((moments, gains), &norm) in moments
            .chunks_exact(region_size)
            .zip(gains.chunks_exact_mut(region_size))
            .zip(norms)
        {
            dispatch!(isa::get_level(), simd => {
                compute_region_gains(simd, &self.mixture, moments, norm, gains)
            });
        }
        unpad_rows(gains, self.mixture.dimension)
    }

    /// Returns each window's contribution to `weights · compute_moments(windows)`.
    pub fn compute_attribution(&self, windows: &Windows, weights: &[f32]) -> Result<Vec<f32>> {
        let (band_count, region_size) = (windows.bands().len(), self.mixture.moment_count());
        let first_band_region = usize::from(band_count > 1);
        let expected = (first_band_region + band_count) * self.region_length();
        require!(
            weights.len() == expected,
            "expected {expected} weights, not {}",
            weights.len()
        );
        let mut weights = pad_rows(weights, self.mixture.dimension).into_owned();
        let (photo_weights, band_weights) = weights.split_at_mut(region_size);
        for band in band_weights.chunks_exact_mut(region_size) {
            dispatch!(isa::get_level(), simd => add_scaled(simd, band, 1.0, photo_weights));
        }
        let mut attribution = vec![0.0; windows.boxes().len()];
        let mut posteriors = Posteriors::new(&self.mixture);
        self.projection.for_each_chunk(windows, |band, range, descriptors| {
            let weights = &weights[(first_band_region + band) * region_size..][..region_size];
            let attribution = attribution[range].chunks_mut(Posteriors::MAX_ROWS);
            for (chunk, attribution) in self.mixture.split_chunks(descriptors).zip(attribution) {
                posteriors.compute(&self.mixture, chunk);
                dispatch!(isa::get_level(), simd => {
                    accumulate_attribution(simd, &self.mixture, &posteriors, weights, attribution)
                });
            }
        })?;
        Ok(attribution)
    }
}

/// Converts Σγd and Σγd² to Σγz and Σγ(z² − 1), in place.
#[simd]
fn standardise_moments<S: Simd>(simd: S, mixture: &Gaussians, sums: &mut MomentSums) {
    let vectors_per_row = mixture.padded_dimension / LANES;
    let components = as_vectors_mut(&mut sums.moments).chunks_exact_mut(2 * vectors_per_row);
    let inverse_deviations = as_vectors(&mixture.inverse_deviations).chunks_exact(vectors_per_row);
    for ((moments, inverse_deviations), &count) in
        components.zip(inverse_deviations).zip(&sums.counts)
    {
        let (first_moments, second_moments) = moments.split_at_mut(vectors_per_row);
        for ((first, second), inverse_deviation) in first_moments
            .iter_mut()
            .zip(second_moments)
            .zip(inverse_deviations)
        {
            let inverse_deviation = load_vector(simd, inverse_deviation);
            (load_vector(simd, first) * inverse_deviation).store_slice(first);
            load_vector(simd, second)
                .mul_add(inverse_deviation * inverse_deviation, -count)
                .store_slice(second);
        }
    }
}

#[simd]
fn compute_region_gains<S: Simd>(
    simd: S,
    mixture: &Gaussians,
    moments: &[f32],
    norm: f32,
    gains: &mut [f32],
) {
    let (zero, mut total) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 0.0));
    for (index, (moments, gains)) in moments
        .chunks_exact(mixture.padded_dimension)
        .zip(gains.chunks_exact_mut(mixture.padded_dimension))
        .enumerate()
    {
        let scale = 1.0 / (mixture.weights[index / 2] * (1 + index % 2) as f32).sqrt();
        for (moments, gains) in as_vectors(moments).iter().zip(as_vectors_mut(gains)) {
            let magnitude = load_vector(simd, moments).abs() * scale;
            total += magnitude;
            magnitude
                .simd_gt(1e-12)
                .select(f32x16::splat(simd, scale) / magnitude.sqrt(), zero)
                .store_slice(gains);
        }
    }
    let inverse_norm = norm / total.reduce_sum().max(1e-12).sqrt();
    gains.iter_mut().for_each(|gain| *gain *= inverse_norm);
}

#[simd]
fn accumulate_attribution<S: Simd>(
    simd: S,
    mixture: &Gaussians,
    posteriors: &Posteriors,
    weights: &[f32],
    attribution: &mut [f32],
) {
    let vectors_per_row = mixture.padded_dimension / LANES;
    for (assignment, posterior, descriptor) in posteriors.iter() {
        let start = assignment.component() * vectors_per_row;
        let (first_weights, second_weights) =
            as_vectors(weights)[2 * start..].split_at(vectors_per_row);
        let mut sum = f32x16::splat(simd, 0.0);
        for vector in 0..vectors_per_row {
            let difference = load_vector(simd, &descriptor[vector])
                - load_vector(simd, &as_vectors(&mixture.means)[start + vector]);
            let z = difference
                * load_vector(
                    simd,
                    &as_vectors(&mixture.inverse_deviations)[start + vector],
                );
            sum = z
                .mul_add(z, -1.0)
                .mul_add(load_vector(simd, &second_weights[vector]), sum);
            sum = z.mul_add(load_vector(simd, &first_weights[vector]), sum);
        }
        attribution[assignment.row()] += posterior * sum.reduce_sum();
    }
}
