//! Linear projection of windows to low-dimensional descriptors.
//!
//! A window x centred at (u, v), in fractions of the photo, becomes
//!
//! d = g·xᵀW + p₀ + (u − ½)·p₁ + (v − ½)·p₂,
//!
//! where the gain g is (‖x‖² + floor)^−½ if there is a contrast floor, and 1 otherwise.

use std::ops::Range;

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::int8::Int8Matrix;
use veduta_kernels::math::{as_vectors, as_vectors_mut, load_vector};
use veduta_kernels::matmul::{Matrix, split_range};
use veduta_kernels::{AlignedVec, LANES, Result, isa, pad_length, pad_rows, require, unpad_rows};

use crate::Windows;

/// Descriptors per chunk, chosen so that a chunk stays in the L1 cache.
const CHUNK_SIZE: usize = 48;

/// A learnt linear map from windows to descriptors.
pub struct Projection {
    weights: Int8Matrix,
    offsets: Vec<f32>,
    descriptor_length: usize,
    size_and_depth: (usize, usize),
    contrast_floor: Option<f32>,
}

impl Projection {
    /// `weights` is W in row-major order, for windows of `size × size` cells. `offsets` holds p₀,
    /// p₁ and p₂.
    pub fn new(
        weights: &[f32],
        offsets: &[f32],
        size: usize,
        contrast_floor: Option<f32>,
    ) -> Result<Self> {
        let descriptor_length = offsets.len() / 3;
        require!(
            descriptor_length > 0
                && offsets.len() == 3 * descriptor_length
                && weights.len().is_multiple_of(descriptor_length),
            "offsets must have three rows, each as long as a row of weights"
        );
        let depth = weights.len() / descriptor_length;
        require!(
            (1..=64).contains(&size) && depth > 0 && depth.is_multiple_of(size * size),
            "{depth} rows of weights do not match windows of {size}×{size} cells"
        );
        require!(
            contrast_floor.is_none_or(|floor| floor > 0.0),
            "contrast_floor must be positive"
        );
        let weights = pad_rows(weights, descriptor_length);
        Ok(Self {
            weights: Int8Matrix::new(
                Matrix::from_rows(&weights, pad_length(descriptor_length)),
                size,
            ),
            offsets: pad_rows(offsets, descriptor_length).into_owned(),
            descriptor_length,
            size_and_depth: (size, depth),
            contrast_floor,
        })
    }

    /// The number of values per descriptor.
    pub fn descriptor_length(&self) -> usize {
        self.descriptor_length
    }

    /// Calls `consume(band, range, descriptors)` on consecutive ranges of the windows. The
    /// descriptors are padded as by [`pad_rows`].
    pub fn for_each_chunk(
        &self,
        windows: &Windows,
        mut consume: impl FnMut(usize, Range<usize>, &[f32]),
    ) -> Result<()> {
        require!(
            windows.size_and_depth() == self.size_and_depth,
            "the size or depth of the windows does not match the projection"
        );
        let mut gains = vec![windows.quantisation_scale(); windows.boxes().len()];
        if let Some(floor) = self.contrast_floor {
            gains
                .iter_mut()
                .zip(windows.compute_energies())
                .for_each(|(gain, energy)| *gain /= (energy + floor).sqrt());
        }
        let padded_length = pad_length(self.descriptor_length);
        let mut buffer = AlignedVec::zeros(CHUNK_SIZE * padded_length);
        for (band, band_range) in windows.bands().iter().enumerate() {
            for range in split_range(band_range.clone(), CHUNK_SIZE) {
                let chunk = &mut buffer[..range.len() * padded_length];
                self.weights
                    .multiply(windows.rows(range.clone()), 0..padded_length, chunk);
                let (gains, boxes) = (&gains[range.clone()], &windows.boxes()[range.clone()]);
                dispatch!(isa::get_level(), simd =>
                    apply_gain_and_offset(simd, chunk, gains, boxes, &self.offsets));
                consume(band, range, chunk);
            }
        }
        Ok(())
    }

    /// Returns the descriptors of all `windows`, one per row.
    pub fn project_windows(&self, windows: &Windows) -> Result<Vec<f32>> {
        let mut descriptors =
            Vec::with_capacity(windows.boxes().len() * pad_length(self.descriptor_length));
        self.for_each_chunk(windows, |_, _, chunk| descriptors.extend_from_slice(chunk))?;
        Ok(unpad_rows(descriptors, self.descriptor_length))
    }
}

#[simd]
fn apply_gain_and_offset<S: Simd>(
    simd: S,
    chunk: &mut [f32],
    gains: &[f32],
    boxes: &[[f32; 4]],
    offsets: &[f32],
) {
    let vector_count = offsets.len() / (3 * LANES);
    for vector in 0..vector_count {
        let offsets = &as_vectors(offsets)[vector..];
        let (constant, x_slope, y_slope) = (
            load_vector(simd, &offsets[0]),
            load_vector(simd, &offsets[vector_count]),
            load_vector(simd, &offsets[2 * vector_count]),
        );
        for (row, (&gain, [left, top, right, bottom])) in gains.iter().zip(boxes).enumerate() {
            let offset = x_slope.mul_add(
                (left + right - 1.0) / 2.0,
                y_slope.mul_add((top + bottom - 1.0) / 2.0, constant),
            );
            let values = &mut as_vectors_mut(chunk)[row * vector_count + vector];
            load_vector(simd, values)
                .mul_add(gain, offset)
                .store_slice(values);
        }
    }
}
